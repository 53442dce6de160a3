"""Loss and perplexity on a corpus, in windows that do not overlap."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.tokens.corpus import Corpus
from gpt2._evals.scorer import Report, Scorer
from gpt2.errors import UserError


def _rows(corpus: Corpus, window: int, vocab_size: int) -> Iterator[NDArray[Any]]:
    """Every token is a target once, but the first of each shard."""
    for shard in corpus:
        tokens = shard.open()
        for start in range(0, shard.count - 1, window):
            shard.check(row := tokens[start : start + window + 1], vocab_size)
            yield row


def evaluate(
    scorer: Scorer, corpus: Corpus, limit: int | None = None, report: Report | None = None
) -> dict[str, float]:
    """On the first `limit` windows, or on all. The standard error treats windows as independent."""
    rows = itertools.islice(_rows(corpus, scorer.window, scorer.model.config.vocab_size), limit)
    losses, counts, done = list[float](), list[int](), 0
    while some := list(itertools.islice(rows, max(scorer.batch_tokens // scorer.window, 1))):
        losses += [-x.log_probability for x in scorer.score([(row[:1], row[1:]) for row in some])]
        counts += [len(row) - 1 for row in some]
        done += sum(counts[-len(some) :])
        if report:
            bounds = corpus.tokens(), limit and limit * scorer.window
            report(done, min(filter(None, bounds), default=0))
    if not done:
        raise UserError(f"{corpus.name} is too short: it needs two tokens")
    return metrics_of(losses, counts)


def metrics_of(losses: list[float], counts: list[int]) -> dict[str, float]:
    """From the summed loss of each row, and its number of scored tokens."""
    done = sum(counts)
    loss = sum(losses) / done
    spread = np.square(np.array(losses) - loss * np.array(counts)).sum()
    error = math.sqrt(spread * len(counts) / max(len(counts) - 1, 1)) / done
    return {
        "loss": loss,
        "loss_stderr": error,
        "perplexity": math.exp(min(loss, 700)),
        "tokens": done,
    }
