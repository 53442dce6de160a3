"""Widening a frozen matrix that is stored in 16, 8 or 4 bits a weight. The twin has the layout."""

import numpy as np

from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, full, load, nearest_whole, store


@kernel
def _widen(
    worker: int, out_NC: Array, codes_FX: Array, scales_FP: Array, bits: int, rows_N: Array,
    mean_row_C: Array,
) -> None:  # fmt: skip
    N, C = out_NC.shape
    for block in tasks(worker, block_count(N, C)):
        for n in rows_of(block, N, C):
            row = rows_N[n] if len(rows_N) else n
            for c in range(0, C, 2 * LANES):  # a group is two vectors
                first = second = full(0.0)
                if 0 <= row < len(codes_FX):
                    if bits == 4:  # a byte is 16 * first + second + 8
                        both = load(codes_FX[row], c >> 1)
                        first = nearest_whole((both - 7.5) * (1 / 16))
                        second = both - 16.0 * first - 8.0
                    else:
                        first, second = load(codes_FX[row], c), load(codes_FX[row], c + LANES)
                    if len(scales_FP):
                        scale = scales_FP[row, c >> 5]
                        first, second = first * scale, second * scale
                    if len(mean_row_C):
                        first += load(mean_row_C, c)
                        second += load(mean_row_C, c + LANES)
                store(out_NC[n], c, first)
                store(out_NC[n], c + LANES, second)


def widen(
    out_NC: Array, words_FW: Array, scales_FP: Array | None,
    *, bits: int, rows_N: Array | None = None, mean_row_C: Array | None = None,
) -> None:  # fmt: skip
    _widen(
        out_NC, words_FW.view(np.uint16 if bits == 16 else np.int8),
        or_nothing(scales_FP, np.float32, 2), bits, or_nothing(rows_N, np.int32),
        or_nothing(mean_row_C, np.float32),
    )  # fmt: skip
