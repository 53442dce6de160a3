"""Widening a frozen matrix that is stored in 4 to 16 bits a weight. The twin has the layout."""

import numpy as np

from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import (
    LANES,
    Vector,
    full,
    lane_numbers,
    load,
    nearest_whole,
    store,
    to_floats,
)


@inlined
def _sixteen_bits(bytes_X: Array, at: int) -> Vector:
    return to_floats(
        full((bytes_X[at] & 255) + 256 * bytes_X[at + 1]) >> lane_numbers() << 31 >> 31
    )


@inlined
def _group(codes_X: Array, group: int, bits: int) -> tuple[Vector, Vector]:
    if bits >= 8:
        return load(codes_X, 32 * group), load(codes_X, 32 * group + LANES)
    both = load(codes_X, 4 * bits * group)  # a byte is 16 * first + second + 8
    first = nearest_whole((both - 7.5) * (1 / 16))
    second = both - 16.0 * first - 8.0
    for at in range(4 * bits * group + 16, 4 * bits * (group + 1), 4):
        first = 2.0 * first + _sixteen_bits(codes_X, at)
        second = 2.0 * second + _sixteen_bits(codes_X, at + 2)
    return first, second


@kernel
def _widen(
    worker: int, out_NC: Array, codes_FX: Array, scales_FP: Array, offsets_FP: Array, bits: int,
    rows_N: Array, mean_row_C: Array,
) -> None:  # fmt: skip
    N, C = out_NC.shape
    shift = 4 if scales_FP.shape[1] > (C + 31) // 32 else 5  # from a column to its scale
    for block in tasks(worker, block_count(N, C)):
        for n in rows_of(block, N, C):
            row = rows_N[n] if len(rows_N) else n
            for c in range(0, C, 2 * LANES):  # a group is two vectors
                first = second = full(0.0)
                if 0 <= row < len(codes_FX):
                    first, second = _group(codes_FX[row], c >> 5, bits)
                    left, right = c >> shift, (c + LANES) >> shift
                    if len(scales_FP):
                        first, second = first * scales_FP[row, left], second * scales_FP[row, right]
                    if len(offsets_FP):
                        first += offsets_FP[row, left]
                        second += offsets_FP[row, right]
                    if len(mean_row_C):
                        first += load(mean_row_C, c)
                        second += load(mean_row_C, c + LANES)
                store(out_NC[n], c, first)
                store(out_NC[n], c + LANES, second)


def widen(
    out_NC: Array, words_FW: Array, scales_FP: Array | None, offsets_FP: Array | None = None,
    *, bits: int, rows_N: Array | None = None, mean_row_C: Array | None = None,
) -> None:  # fmt: skip
    _widen(
        out_NC, words_FW.view(np.uint16 if bits == 16 else np.int8),
        or_nothing(scales_FP, np.float32, 2), or_nothing(offsets_FP, np.float32, 2), bits,
        or_nothing(rows_N, np.int32), or_nothing(mean_row_C, np.float32),
    )  # fmt: skip
