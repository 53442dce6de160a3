"""Widening a frozen matrix that is stored in 16, 8 or 4 bits a weight.

Each row is padded to whole groups of 32 weights, and its bytes are held as int32 words.

16 bits: a weight is a bf16, and there are no scales.
 8 bits: a weight is a signed byte times its group's scale.
 4 bits: byte i of a group's 16 holds weight i in its upper half and weight i + 16 in its lower
         half. The upper half is signed, and the lower is counted from -8.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows

_GROUP = 32


def _weights(words_NW: Array, scales_NP: Array | None, bits: int) -> Array:
    if scales_NP is None:  # a bf16 is the upper half of an fp32
        return (words_NW.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    codes = words_NW.view(np.int8).reshape(*scales_NP.shape, _GROUP * bits // 8)
    if bits == 4:
        codes = np.concatenate([codes >> 4, (codes & 15) - 8], -1)
    return np.asarray(codes * scales_NP[..., None]).reshape(len(words_NW), -1)


def widen(
    out_NC: Array, words_FW: Array, scales_FP: Array | None,
    *, bits: int, rows_N: Array | None = None, mean_row_C: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC` with the matrix, or with its `rows_N`, plus any `mean_row_C`.

    As in an embedding, a row that lies outside the matrix gives zeros.
    """

    def block(some: slice) -> None:
        rows = some if rows_N is None else rows_N[some].clip(0, len(words_FW) - 1)
        weights = _weights(words_FW[rows], None if scales_FP is None else scales_FP[rows], bits)
        out_NC[some] = weights[:, : out_NC.shape[1]]
        if mean_row_C is not None:
            out_NC[some] += mean_row_C
        if rows_N is not None:
            out_NC[some][rows != rows_N[some]] = 0

    over_rows(block, out_NC)
