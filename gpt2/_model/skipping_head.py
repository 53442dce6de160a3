"""A head that skips the tokens that are not scored, such as prompts and padding.

It moves the scored tokens together, runs the plain head on those, and moves the results back. Both
moves are lookups, as in an embedding, where a negative index gives zeros.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import IGNORED
from gpt2._model.head import Head
from gpt2._model.layer_setup import LayerSetup

_STEPS = 16  # `rows_computed` takes only this many values, because a GPU records a graph for each


class SkippingHead(Head):
    def __init__(self, setup: LayerSetup) -> None:
        super().__init__(setup)
        buffers, N, C = setup.buffers, setup.N, setup.config.n_embd
        self._sources_1N, self._places_1N = buffers.token_ids(1, N), buffers.token_ids(1, N)
        self._picked_NC = buffers.scratch("dhidden", N, C)
        self._dpicked_NC = buffers.scratch("dstream", N, C)  # free until the norm's backward
        self._picked_losses_N = buffers.scratch("scored losses", N, float32=True)

    def set_targets(self, targets_BT: NDArray[Any]) -> None:
        targets_N = targets_BT.astype(np.int32).ravel()
        N, scored = len(targets_N), np.flatnonzero(targets_N != IGNORED)
        unit = math.ceil(N / _STEPS)
        self.rows_computed = max(math.ceil(len(scored) / unit), 1) * unit
        if self.rows_computed > N * 7 // 8:  # moving the tokens would cost more than it saves
            self.rows_computed, self._sources_N = N, np.arange(N, dtype=np.int32)
        else:
            sources_N, places_N = np.full((2, N), -1, np.int32)
            sources_N[: len(scored)], places_N[scored] = scored, np.arange(len(scored))
            self.kernels.upload(self._sources_1N, sources_N[None])
            self.kernels.upload(self._places_1N, places_N[None])
            targets_N = np.where(sources_N < 0, IGNORED, targets_N[sources_N])
            self._sources_N = sources_N
        super().set_targets(targets_N)

    def set_weights(self, weights_BT: NDArray[Any] | None) -> None:
        super().set_weights(None if weights_BT is None else weights_BT.ravel()[self._sources_N])

    def classify(self, losses_N: Array, normed_NC: Array) -> None:
        if self.rows_computed == len(normed_NC):
            super().classify(losses_N, normed_NC)
            return
        super().classify(self._picked_losses_N, self._pick(normed_NC))
        self._put_back(losses_N[:, None], self._picked_losses_N[:, None])

    def classify_and_backward(
        self, losses_N: Array, dnormed_NC: Array, normed_NC: Array, dloss_1: Array, accumulate: bool
    ) -> None:
        if self.rows_computed == len(normed_NC):
            super().classify_and_backward(losses_N, dnormed_NC, normed_NC, dloss_1, accumulate)
            return
        super().classify_and_backward(
            self._picked_losses_N, self._dpicked_NC, self._pick(normed_NC), dloss_1, accumulate
        )
        self._put_back(losses_N[:, None], self._picked_losses_N[:, None])
        self._put_back(dnormed_NC, self._dpicked_NC)

    def _pick(self, normed_NC: Array) -> Array:
        picked_NC, sources_1N = self._picked_NC[: self.rows_computed], self._sources_1N
        self.kernels.embedding_forward(picked_NC, sources_1N[:, : len(picked_NC)], normed_NC, None)
        return picked_NC

    def _put_back(self, out_NC: Array, picked_NC: Array) -> None:
        picked_NC = picked_NC[: self.rows_computed]
        self.kernels.embedding_forward(out_NC, self._places_1N, picked_NC, None)
