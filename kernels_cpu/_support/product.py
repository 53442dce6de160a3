"""The matrix product behind every linear layer: out = epilogue(scale * a @ b), with fp32 sums.

A task computes one block of `out`. It copies its columns of `b` into panels, which stay in the L2
cache while strips of 32 rows of `a` pass by. As soon as a tile's sums are complete, the epilogue
adds the bias, applies any GELU and rounds. Every sum runs in the order of its terms, so the size of
the blocks changes no bit, and may follow the number of threads.
"""

import functools
import math

import numpy as np

from kernels_cpu._support.activations import gelu_and_slope
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.panels import (
    copy_rows,
    depth_multiple,
    fill_panels,
    multiply_and_fetch,
    padded,
    panel_into_rows,
    prepare_tiles,
    rows_into_panel,
)
from kernels_cpu._support.threads import (
    Array,
    kernel,
    or_nothing,
    tasks,
    team,
    thread_of,
    workspace,
)
from kernels_cpu._support.vectors import LANES, full, load, load_whole, rounded, store
from kernels_cpu._tiles.tile import SIDE
from kernels_ref._support.blocks import numpy_type

# The epilogues, in terms of x = scale * a @ b, and of `other`, which has the shape of `out`.
PLAIN = 0  # out = x + bias + beta * other
GELU = 1  # other = x;  out = gelu(x + bias)
GELU_SLOPE = 2  # out = x * gelu'(other + bias), whose column sums are kept for each strip

_DEPTH_BYTES = 2048  # of a row of `a` at a time
_PANEL_BYTES = 576 << 10  # of a task's panels: a good part of an L2 cache
_MOST_COLUMNS = 768
_MOST_ROWS = 1024  # of a block whose sums must wait for the next part of the depth
_LEAST_SHARED_WORK = 1 << 19  # multiplications; a smaller product is left to one thread
NO_TOTALS = np.empty((1, 0), np.float32)
_TRANSPOSED_STRIPS = 8  # of a transposed `a` are copied together, to read whole cache lines


@inlined
def finish_tile(
    out_SS: Array, other_SS: Array, sums_SS: Array, bias_S: Array, totals_S: Array,
    scale: float, beta: float, epilogue: int, erf: bool,
) -> None:  # fmt: skip
    """The epilogue of a tile. At a matrix's edge, `out_SS` has fewer rows or columns."""
    for n in range(0, out_SS.shape[1], LANES):
        bias, total = load(bias_S, n), full(0.0)
        if epilogue == PLAIN:
            for i in range(len(out_SS)):
                x = load_whole(sums_SS[i], n) * scale + bias
                store(out_SS[i], n, x + beta * load(other_SS[i], n) if beta else x)
        elif epilogue == GELU:
            for i in range(len(out_SS)):
                x = load_whole(sums_SS[i], n) * scale
                store(other_SS[i], n, x)
                # GELU sees what is stored, as it does in backward and in recomputation.
                store(out_SS[i], n, gelu_and_slope(rounded(x, other_SS) + bias, erf)[0])
        else:
            for i in range(len(out_SS)):
                slope = gelu_and_slope(load(other_SS[i], n) + bias, erf)[1]
                x = load_whole(sums_SS[i], n) * scale * slope
                store(out_SS[i], n, x)
                total += x
            store(totals_S, n, total)


@kernel
def _product(
    worker: int, out_GMN: Array, other_GMN: Array, a_G: Array, b_G: Array, bias_N: Array,
    totals_SN: Array, a_is_transposed: bool, b_is_transposed: bool,
    scale: float, beta: float, epilogue: int, erf: bool, block_rows: int,
    all_panels: Array, all_sums: Array, all_strips: Array, all_spares: Array,
) -> None:  # fmt: skip
    """`a_G` holds G matrices as (M, K), or transposed as (K, M); `b_G` as (K, N), or as (N, K)."""
    thread, (G, M, N) = thread_of(worker), out_GMN.shape
    panels, sums = all_panels[thread], all_sums[thread]
    strip, spares = all_strips[thread], all_spares[thread]
    K = a_G.shape[1] if a_is_transposed else a_G.shape[2]
    block_columns, block_depth = len(panels) * SIDE, panels.shape[1]
    down, across = -(-M // block_rows), -(-N // block_columns)

    for task in tasks(worker, G * down * across):
        prepare_tiles(panels)
        g, top = task // (down * across), task // across % down * block_rows
        left = task % across * block_columns
        bottom, right = min(top + block_rows, M), min(left + block_columns, N)
        a, b, panel_count = a_G[g], b_G[g], -(-(right - left) // SIDE)

        for start in range(0, K, block_depth):
            stop = min(start + block_depth, K)
            depth = padded(stop - start, depth_multiple(panels))
            if b_is_transposed:
                for p in range(panel_count):
                    columns = b[left + p * SIDE : left + (p + 1) * SIDE, start:stop]
                    if len(columns) < SIDE or (stop - start) % SIDE:
                        copy_rows(strip, columns, SIDE)
                        columns = strip
                    rows_into_panel(panels[p], columns, padded(depth, SIDE))
            else:
                fill_panels(panels, b[start:stop, left:right])

            for m in range(top, bottom, SIDE):
                if a_is_transposed:
                    spare = (m - top) // SIDE % len(spares)
                    if spare == 0:
                        fill_panels(spares, a[start:stop, m : min(m + len(spares) * SIDE, bottom)])
                    panel_into_rows(spares[spare], strip, padded(depth, SIDE))
                    rows = strip
                else:
                    rows = a[m : m + SIDE, start:stop]
                    if len(rows) < SIDE or depth > stop - start:
                        copy_rows(strip, rows, SIDE)
                        rows = strip

                place = m - top if block_depth < K else 0
                for n in range(left, right, SIDE):
                    p, here = (n - left) // SIDE, (g, slice(m, m + SIDE), slice(n, n + SIDE))
                    out, other, own = out_GMN[here], other_GMN[here], sums[p, place:]
                    multiply_and_fetch(own, rows, panels[p], depth, start > 0, out, other)
                    if stop == K:
                        totals = totals_SN[m // SIDE if len(totals_SN) > 1 else 0, n:]
                        finish_tile(out, other, own, bias_N[n:], totals, scale, beta, epilogue, erf)


def _even_part(size: int, parts: int) -> int:
    """A part's size, in whole tiles."""
    return math.ceil(size / parts / SIDE) * SIDE


@functools.lru_cache(1024)
def _blocks(
    G: int, M: int, N: int, K: int, itemsize: int, a_is_transposed: bool, threads: int
) -> tuple[int, int, int]:
    """The rows, columns and depth of a block."""
    # Each block across copies a transposed `a` anew, so there they are shallower and wider.
    depth_bytes = _DEPTH_BYTES // 2 if a_is_transposed else _DEPTH_BYTES
    depth = _even_part(K, math.ceil(K * itemsize / depth_bytes))
    across = math.ceil(N / min(_PANEL_BYTES // (depth * itemsize) // SIDE * SIDE, _MOST_COLUMNS))
    down = math.ceil(M / _MOST_ROWS) if depth < K else 1
    while True:
        rows, columns = _even_part(M, down), _even_part(N, across)
        count = G * math.ceil(M / rows) * math.ceil(N / columns)
        is_balanced = count % threads == 0 or count >= 8 * threads
        if is_balanced or rows * columns * K <= _LEAST_SHARED_WORK or rows == columns == SIDE:
            return rows, columns, depth
        if rows >= columns:
            down += 1
        else:
            across += 1


def _by_rows(matrices: Array) -> tuple[Array, bool]:
    """The matrices or their transposes, whichever have contiguous rows; and which that is."""
    if matrices.strides[2] == matrices.itemsize:
        return matrices, False
    if matrices.strides[1] == matrices.itemsize:
        return matrices.mT, True
    return np.ascontiguousarray(matrices), False


def product(
    out_GMN: Array,
    a_GMK: Array,
    b_GKN: Array,
    *,
    scale: float = 1.0,
    bias_N: Array | None = None,
    beta: float = 0.0,
    other_GMN: Array | None = None,
    epilogue: int = PLAIN,
    erf: bool = False,
    totals_SN: Array | None = None,
) -> None:
    """G products at once. `other` is `out` unless it is given."""
    (G, M, N), K, dtype = out_GMN.shape, a_GMK.shape[2], a_GMK.dtype
    if a_GMK.shape != (G, M, K) or b_GKN.shape != (G, K, N):
        raise ValueError(f"{a_GMK.shape} times {b_GKN.shape} does not give {out_GMN.shape}")
    (a_G, a_is_transposed), (b_G, b_is_transposed) = _by_rows(a_GMK), _by_rows(b_GKN)
    rows, columns, depth = _blocks(G, M, N, K, dtype.itemsize, a_is_transposed, team().size)
    _product(
        out_GMN, out_GMN if other_GMN is None else other_GMN, a_G, b_G,
        or_nothing(bias_N, dtype), NO_TOTALS if totals_SN is None else totals_SN,
        a_is_transposed, b_is_transposed, scale, beta, epilogue, erf, rows,
        workspace("panels", dtype, columns // SIDE, depth, SIDE),
        workspace("sums", np.float32, columns // SIDE, rows if depth < K else SIDE, SIDE),
        # The extra columns keep the rows from falling into the same sets of the L1 cache.
        workspace("strip", dtype, SIDE, depth + SIDE),
        workspace("spares", dtype, _TRANSPOSED_STRIPS, depth, SIDE),
    )  # fmt: skip


@functools.cache
def is_tile_right(dtype: str) -> bool:
    """Whether a product of small integers, which is exact in any type, equals NumPy's."""
    a_MK, b_KN = np.random.default_rng(0).integers(-1, 2, (2, 70, 70))
    out_1MN = np.ones((1, 70, 70), numpy_type(dtype))
    product(out_1MN, a_MK.astype(dtype)[None], b_KN.astype(dtype)[None], beta=1.0)
    return np.array_equal(out_1MN[0], 1 + a_MK @ b_KN)
