"""Scoring the log-probabilities of continuations, in batches of similar length."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._inference.room import bytes_beside_weights, require_room
from gpt2._model.model import Model
from gpt2._model.predictions import padded_length, target_scores
from gpt2._model.transformer import Transformer
from gpt2.errors import UserError

SCORED_TOKENS = 2048  # in one batch, on a CPU or beside training

Report = Callable[[int, int], None]  # called with the progress, and the total or 0


def silent(done: int, total: int) -> None:
    """A `Report` that shows nothing."""


def share_with_error(name: str, share: float, count: int) -> dict[str, float]:
    """A share of `count` examples as the metric `name`, with its standard error."""
    return {name: share, f"{name}_stderr": math.sqrt(share * (1 - share) / max(count - 1, 1))}


@dataclass(frozen=True)
class Score:
    log_probability: float  # summed over the continuation
    greedy: bool  # whether each of its tokens was the likeliest


@dataclass(frozen=True)
class _Row:
    request: int
    tokens: NDArray[Any]
    scored: int  # how many of the last tokens are scored


class Scorer:
    """Scores continuations, seeing at most `window` tokens. All ranks must make the same calls."""

    def __init__(
        self,
        model: Model,
        window: int,
        batch_tokens: int = SCORED_TOKENS,
        should_stop: Callable[[], bool] = lambda: False,  # True ends early, with partial scores
        requires_finite: bool = False,  # a run goes on after a bad validation, but `evaluate` stops
    ) -> None:
        self.model, self.window, self.batch_tokens = model, window, batch_tokens
        self._should_stop, self._requires_finite = should_stop, requires_finite
        self._networks: dict[tuple[int, int], Transformer] = {}

    def _rows(self, request: int, context: ArrayLike, continuation: ArrayLike) -> Iterator[_Row]:
        """A request's rows. A long context is cut, and a long continuation takes several rows."""
        tokens = np.concatenate([context, continuation], dtype=np.int64, casting="unsafe")
        if not np.size(context):
            raise ValueError("a continuation needs at least one token before it")
        if tokens.min() < 0 or tokens.max() >= self.model.config.vocab_size:
            raise UserError(
                f"token id {tokens.max()} is beyond the model's vocabulary of "
                f"{self.model.config.vocab_size}: the data is for another tokenizer"
            )
        for start in range(np.size(context), len(tokens), self.window):
            stop = min(start + self.window, len(tokens))
            yield _Row(request, tokens[max(stop - self.window - 1, 0) : stop], stop - start)

    def _length(self, row: _Row) -> int:
        return min(padded_length(len(row.tokens) - 1), self.window)

    def score(
        self, requests: Sequence[tuple[ArrayLike, ArrayLike]], report: Report = silent
    ) -> list[Score]:
        """Score each request: a pair of a context's ids and its continuation's."""
        mesh = self.model.mesh
        rows = [row for index, pair in enumerate(requests) for row in self._rows(index, *pair)]
        own = sorted(rows, key=self._length, reverse=True)[mesh.data.rank :: mesh.data.size]
        totals_2R = np.zeros((2, len(requests)))  # log-probabilities, and tokens not ranked first
        done, total = 0, sum(map(self._length, own))
        for length, group in itertools.groupby(own, self._length):
            for size in self._score_same_length(list(group), length, totals_2R):
                done += size * length
                report(done, total)
        return [
            Score(value, not misses) for value, misses in mesh.data.summed(totals_2R).T.tolist()
        ]

    def _require_room(self, length: int) -> None:
        """Refuse a row that would not fit in memory, as a modern model's whole context may not."""
        size = bytes_beside_weights(self.model, lambda model: model.for_inference(1, length))
        subject = f"scoring a window of {length:,} tokens needs"
        require_room(size, self.model.backend.free_bytes(), subject, "lower --seq-len")

    def network_for(self, size: int, length: int) -> Transformer:
        """The model's buffers for batches of this shape. Only the latest shape is kept."""
        if (size, length) not in self._networks:
            self._networks.clear()
            # With several ranks the model is in training, on rows this long.
            if length > self.batch_tokens and self.model.mesh.everyone.size == 1:
                self._require_room(length)
            self._networks[size, length] = self.model.for_inference(size, length)
        return self._networks[size, length]

    def target_scores(
        self, network: Transformer, batch: Batch
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each target's log-probability, and whether it was the likeliest token."""
        log_probabilities_BT, is_greedy_BT = target_scores(self.model, network, batch)
        is_finite_BT = np.isfinite(log_probabilities_BT) | (batch.targets_BT == IGNORED)
        if self._requires_finite and not is_finite_BT.all():
            raise self.model.backend.logits_error()
        return log_probabilities_BT, is_greedy_BT

    def _score_same_length(
        self, rows: list[_Row], length: int, totals_2R: NDArray[Any]
    ) -> Iterator[int]:
        """Add these rows' scores to `totals_2R`, and yield the size of each finished batch."""
        batches = math.ceil(len(rows) / max(self.batch_tokens // length, 1))
        size = math.ceil(len(rows) / batches)
        network = self.network_for(size, length)
        for start in range(0, len(rows), size):
            if self._should_stop():
                return
            some = rows[start : start + size]
            batch = Batch(np.zeros((size, length), int), np.full((size, length), IGNORED))
            for index, row in enumerate(some):
                count = len(row.tokens) - 1
                batch.inputs_BT[index, :count] = row.tokens[:-1]
                batch.targets_BT[index, count - row.scored : count] = row.tokens[-row.scored :]
            log_probabilities_BT, is_greedy_BT = self.target_scores(network, batch)
            for index, row in enumerate(some):
                scored_T = batch.targets_BT[index] != IGNORED
                totals_2R[0, row.request] += log_probabilities_BT[index, scored_T].sum()
                totals_2R[1, row.request] += np.count_nonzero(~is_greedy_BT[index, scored_T])
            yield len(some)
