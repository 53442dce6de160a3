"""Attention for rows in which several texts follow one copy of the start that they share.

That is the prompt of DPO's two answers, or a system message that all examples have. A later text's
positions go on from the start's: 0 1 2, 3 4 5, 3 4. So the linear layers, which take nearly all of
the time, see the start once. Attention needs each text whole. A lookup copies the start in front of
each, and another moves the results back.

T counts the tokens of a row, and M those that the same row has room for with the copies.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import Attention, Norm, by_token

_PADDING = 32  # the rest of a longer row is documents of this length, which cost next to nothing


class PromptCopies:
    """The lookups of one micro-batch, which all blocks share. A negative index gives zeros."""

    def __init__(self, setup: LayerSetup) -> None:
        self._kernels, B, M = setup.backend.kernels, setup.B, setup.additions.row_growth * setup.T
        self.positions_BM = setup.buffers.token_ids(B, M)
        self.sources_BM = setup.buffers.token_ids(B, M)  # the token that each place holds
        self.originals_BM = setup.buffers.token_ids(B, M)  # the same, but -1 in a copy
        self.places_BT = setup.buffers.token_ids(B, setup.T)  # where each token goes

    def set_positions(self, positions_BT: NDArray[Any]) -> None:
        (B, T), M = positions_BT.shape, self.sources_BM.shape[1]
        positions_N, tokens_N = positions_BT.ravel(), np.arange(B * T)
        # The first token of a later text has as many tokens copied before it as its position.
        copied_N = np.where(positions_N == np.roll(positions_N, 1) + 1, 0, positions_N)
        places_N = tokens_N // T * M + tokens_N % T + copied_N.reshape(B, T).cumsum(1).ravel()
        starts_N = np.maximum.accumulate(np.where(positions_N == 0, tokens_N, 0))

        originals = np.full(B * M, -1)
        originals[places_N] = tokens_N
        sources = originals.copy()
        for token in np.flatnonzero(copied_N):
            place, count = places_N[token], copied_N[token]
            sources[place - count : place] = starts_N[token] + np.arange(count)
        padding = (sources < 0).reshape(B, -1).cumsum(1).ravel() - 1
        positions = np.where(sources < 0, padding % _PADDING, positions_N[sources])
        for array, values in (
            (self.positions_BM, positions),
            (self.sources_BM, sources),
            (self.originals_BM, originals),
            (self.places_BT, places_N),
        ):
            self._kernels.upload(array, values.astype(np.int32).reshape(B, -1))


class SharedPromptAttention(Attention):
    def __init__(self, name: str, setup: LayerSetup, norm: Norm, copies: PromptCopies) -> None:
        super().__init__(name, setup, norm)
        self._copies, buffers, (B, M) = copies, setup.buffers, copies.sources_BM.shape
        qkv_3HD, out_HD = self.qkv_BT3HD.shape[2:], self.attended_BTHD.shape[2:]
        self._lse_BHM = buffers.activation("whole lse", "costly", B, out_HD[0], M, float32=True)
        self._qkv_BM3HD = buffers.scratch("whole qkv", B, M, *qkv_3HD)
        self._dqkv_BM3HD = buffers.scratch("whole dqkv", B, M, *qkv_3HD)
        self._out_BMHD = buffers.scratch("whole attended", B, M, *out_HD)
        self._dout_BMHD = buffers.scratch("whole dattended", B, M, *out_HD)
        self._sums_BT3HD = buffers.scratch("summed dqkv", *self.qkv_BT3HD.shape, float32=True)

    def _look_up(self, out: Array, indices: Array, x: Array) -> None:
        self.kernels.embedding_forward(by_token(out), indices, by_token(x), None)

    def _attend(self) -> None:
        self._look_up(self._qkv_BM3HD, self._copies.sources_BM, self.qkv_BT3HD)
        self.kernels.attention_forward(
            self._out_BMHD, self._lse_BHM, self._qkv_BM3HD, **self._mask(self._copies.positions_BM)
        )
        self._look_up(self.attended_BTHD, self._copies.places_BT, self._out_BMHD)

    def _attend_backward(self, dbias_3HD: Array | None, accumulate: bool) -> None:
        copies = self._copies
        self._look_up(self._qkv_BM3HD, copies.sources_BM, self.qkv_BT3HD)
        self._look_up(self._out_BMHD, copies.sources_BM, self.attended_BTHD)
        self._look_up(self._dout_BMHD, copies.originals_BM, self.dattended_BTHD)
        self.kernels.attention_backward(
            self._dqkv_BM3HD, dbias_3HD, self._dout_BMHD, self._out_BMHD, self._lse_BHM,
            self._qkv_BM3HD, accumulate=accumulate, **self._mask(copies.positions_BM),
        )  # fmt: skip

        # A token's gradient is the sum of what reaches it and its copies, as in an embedding.
        self.kernels.clear(self._sums_BT3HD)
        self.kernels.embedding_backward(
            by_token(self._sums_BT3HD), by_token(self._dqkv_BM3HD), copies.sources_BM
        )
        self.dqkv_BT3HD[...] = self._sums_BT3HD
