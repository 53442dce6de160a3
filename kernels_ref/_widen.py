"""Widening a frozen matrix that is stored in 16, 8, 6, 5 or 4 bits a weight.

Each row is padded to whole groups of 32 weights, and its bytes are held as int32 words. Below 16
bits a weight is a signed code times a scale, plus any offset. A group has one scale and offset, or
one for each of its halves.

16 bits: a weight is a bf16, and there are no scales.
 8 bits: a code is a byte.
 4 bits: byte i of a group's 16 holds code i in its upper half and code i + 16 in its lower half.
         The upper half is signed, and the lower is counted from -8.
 5 or 6: those 16 bytes hold the codes' highest four bits. A word follows for each lower bit.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows

_GROUP = 32


def _codes(words_NW: Array, bits: int) -> Array:
    if bits == 16:  # a bf16 is the upper half of an fp32
        return (words_NW.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    codes = stored = words_NW.view(np.int8).reshape(len(words_NW), -1, _GROUP * bits // 8)
    if bits < 8:
        codes = np.concatenate([stored[..., :16] >> 4, (stored[..., :16] & 15) - 8], -1)
        for start in range(16, 4 * bits, 4):
            word = stored[..., start : start + 4].view(np.uint8)
            codes = 2 * codes + np.unpackbits(word, -1, bitorder="little").view(np.int8)
    return codes


def widen(
    out_NC: Array, words_FW: Array, scales_FP: Array | None, offsets_FP: Array | None = None,
    *, bits: int, rows_N: Array | None = None, mean_row_C: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC` with the matrix, or with its `rows_N`, plus any `mean_row_C`.

    As in an embedding, a row that lies outside the matrix gives zeros.
    """

    def block(some: slice) -> None:
        rows = some if rows_N is None else rows_N[some].clip(0, len(words_FW) - 1)
        weights = _codes(words_FW[rows], bits)
        if scales_FP is not None:
            weights = weights.reshape(*scales_FP[rows].shape, -1) * scales_FP[rows, :, None]
        if offsets_FP is not None:
            weights += offsets_FP[rows, :, None]
        out_NC[some] = weights.reshape(len(weights), -1)[:, : out_NC.shape[1]]
        if mean_row_C is not None:
            out_NC[some] += mean_row_C
        if rows_N is not None:
            out_NC[some][rows != rows_N[some]] = 0

    over_rows(block, out_NC)
