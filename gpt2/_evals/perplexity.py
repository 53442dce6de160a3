"""Loss and perplexity, on a corpus or on the answers of questions and chats.

With them come bits per byte, which compare between tokenizers as nats a token do not.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import IGNORED
from gpt2._data.chat import packing
from gpt2._data.chat.example_files import Example, Input
from gpt2._data.tokens.corpus import Corpus
from gpt2._evals.scorer import Report, Scorer
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError


def bits_per_byte(loss: float, tokens: int, text_bytes: float) -> float:
    """Convert a mean loss in nats a token to bits a byte."""
    return loss * tokens / math.log(2) / text_bytes


class ByteCounter:
    """Counts the UTF-8 bytes that tokens stand for. The ids around a document stand for none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._length = functools.cache(self._look_up)
        self._has_failed = False

    def count(self, arrays_of_ids: Iterable[NDArray[Any]]) -> float:
        """The bytes that these ids stand for, or NaN for token files that have no tokenizer."""
        total = 0.0
        for ids in arrays_of_ids:
            tokens, counts = np.unique(ids, return_counts=True)
            total += float(counts @ [self._length(token) for token in tokens.tolist()])
        return total

    def _look_up(self, token: int) -> float:
        tokenizer = self._tokenizer
        try:
            if self._has_failed or token >= tokenizer.vocab_size:
                return math.nan
            if token in (tokenizer.end_of_text, *tokenizer.start_ids):
                return 0
            return tokenizer.byte_length(token)
        except UserError:  # its files cannot be fetched, and trying again would only take time
            self._has_failed = True
            return math.nan


def _rows(corpus: Corpus, window: int, vocab_size: int) -> Iterator[NDArray[Any]]:
    """Yield windows in which every token is a target once, except the first of each shard."""
    for shard in corpus:
        tokens = shard.open()
        for start in range(0, shard.count - 1, window):
            shard.check(row := tokens[start : start + window + 1], vocab_size)
            yield row


def of_corpus(
    scorer: Scorer, counter: ByteCounter, corpus: Corpus, limit: int | None, report: Report
) -> dict[str, float]:
    """The metrics on a corpus's first `limit` windows, or on all. Windows do not overlap."""
    rows = itertools.islice(_rows(corpus, scorer.window, scorer.model.config.vocab_size), limit)
    losses, counts, done, text_bytes = list[float](), list[int](), 0, 0.0
    while some := list(itertools.islice(rows, max(scorer.batch_tokens // scorer.window, 1))):
        losses += [-x.log_probability for x in scorer.score([(row[:1], row[1:]) for row in some])]
        counts += [len(row) - 1 for row in some]
        text_bytes += counter.count(row[1:] for row in some)
        done += sum(counts[-len(some) :])
        bounds = corpus.tokens(), limit and limit * scorer.window
        report(done, min(filter(None, bounds), default=0))
    if not done:
        raise UserError(f"{corpus.name} is too short: it needs two tokens")
    return _metrics(losses, counts, text_bytes)


def of_examples(
    scorer: Scorer, counter: ByteCounter, found: Input, limit: int | None, report: Report
) -> dict[str, float]:
    """The metrics on the scored tokens of the first `limit` examples, or of all."""
    examples = (found.validation or found.training)[:limit]
    T = packing.row_length_for(examples, scorer.window)
    packed = packing.PackedRows(examples, T, seed=0)
    size = min(max(scorer.batch_tokens // T, 1), len(packed))
    network = scorer.network_for(size, T)
    losses, counts, text_bytes = list[float](), list[int](), 0.0
    for start in range(0, len(packed), size):
        count = min(size, len(packed) - start)
        batch = packing.batch_of(packed.rows(start, count)).padded(size)
        log_probabilities_BT, _ = scorer.target_scores(network, batch)
        is_scored_BT = batch.targets_BT != IGNORED
        losses += (-log_probabilities_BT).sum(1, where=is_scored_BT)[:count].tolist()
        counts += is_scored_BT.sum(1)[:count].tolist()
        text_bytes += counter.count([batch.targets_BT[is_scored_BT]])
        report(start + count, len(packed))
    return _metrics(losses, counts, text_bytes) | {"examples": len(examples)}


def of_pairs(
    scorer: Scorer, counter: ByteCounter, found: Input, limit: int | None, report: Report
) -> dict[str, float]:
    """The metrics on the chosen answers, and the share of them that are likelier than the other."""
    pairs = (found.validation or found.training)[:limit]
    sides = [side for pair in pairs for side in pair.sides]
    scores = scorer.score(
        [(x.ids[: x.last_answer.start], x.ids[x.last_answer]) for x in sides], report
    )
    chosen_P, rejected_P = np.array([x.log_probability for x in scores]).reshape(-1, 2).T
    answers = [pair.ids[pair.last_answer] for pair in pairs]
    metrics = _metrics((-chosen_P).tolist(), list(map(len, answers)), counter.count(answers))
    return metrics | {
        "pairs": len(pairs),
        "chosen_is_likelier": share_above_zero(chosen_P - rejected_P),
    }


def share_above_zero(margins_P: NDArray[Any]) -> float:
    """A tie counts as half. So does a margin that only rounding has moved from 0."""
    return float((1 + np.sign(margins_P.round(3))).sum() / 2 / max(len(margins_P), 1))


def share_of_exact_answers(scorer: Scorer, examples: Sequence[Example]) -> float:
    """The share of the examples whose last answer a greedy model would write, token for token.

    It would if each of the answer's tokens is the likeliest, which one forward pass shows.
    """
    pairs = [(x.ids[: x.last_answer.start], x.ids[x.last_answer]) for x in examples]
    return sum(score.greedy for score in scorer.score(pairs)) / len(pairs)


def _metrics(losses: list[float], counts: list[int], text_bytes: float) -> dict[str, float]:
    """The metrics from each row's summed loss and token count. Rows are taken as independent."""
    done = sum(counts)
    loss = sum(losses) / done
    spread = np.square(np.array(losses) - loss * np.array(counts)).sum()
    error = math.sqrt(spread * len(counts) / max(len(counts) - 1, 1)) / done
    metrics = {
        "loss": loss,
        "loss_stderr": error,
        "perplexity": math.exp(min(loss, 700)),
        "tokens": done,
    }
    if text_bytes > 0:
        metrics["bits_per_byte"] = bits_per_byte(loss, done, text_bytes)
    return metrics
