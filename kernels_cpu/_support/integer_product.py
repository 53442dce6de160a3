"""The product of a linear layer, in integers while a training step asks for them.

Each operand is rounded once, by all threads, into memory that they share. A third kernel then
multiplies block by block, scales each stretch's sums, and ends with the epilogue of `product.py`.
A product whose rounded operands would not stay in the L3 cache goes in parts. Those follow from
the shapes alone, so the bits never depend on the number of threads.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from kernels_cpu import _tiles
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.panels import multiply_and_fetch, prepare_tiles
from kernels_cpu._support.product import NO_TOTALS, PLAIN, finish_tile, product
from kernels_cpu._support.rounding import Operand
from kernels_cpu._support.threads import Array, kernel, nothing, tasks, team, thread_of, workspace
from kernels_cpu._support.vectors import LANES, as_bits, full, load_whole, store_whole, to_floats
from kernels_cpu._tiles.tile import SIDE
from kernels_ref._rounding import STRETCH, TURN, rounded_product

_MOST_BYTES = 12 << 20  # of a part's two rounded operands
_BLOCK = 128  # or half of that, where the threads would get too few
_LEAST_PART = 1024  # rows, columns or terms

_products = ContextVar("products", default="float")


@contextlib.contextmanager
def rounding(products: str) -> Iterator[None]:
    """Within the block, this thread's linear layers multiply in "int16", "int8" or "float"."""
    before = _products.set(products)
    try:
        yield
    finally:
        _products.reset(before)


def integers_for(*sides: int) -> str | None:
    """The integers that a product of this shape takes now, or None if it takes floats."""
    products = _products.get()
    return None if products == "float" or min(sides) < _tiles.least_side() else products


@inlined
def _add_scaled(
    sums_SS: Array,
    whole_SS: Array,
    of_rows_2S: Array,
    of_columns_2S: Array,
    offset: int,
    adds: bool,
) -> None:
    """An `offset` on the codes of `a` has added so many times each column's codes to its sums."""
    for half in range(0, SIDE, LANES):
        scales, excess = (
            load_whole(of_columns_2S[0], half),
            load_whole(of_columns_2S[1], half) * offset,
        )
        for i in range(SIDE):
            x = to_floats(as_bits(load_whole(whole_SS[i], half))) - excess
            before = load_whole(sums_SS[i], half) if adds else full(0.0)
            store_whole(sums_SS[i], half, before + x * (scales * of_rows_2S[0, i]))


@kernel
def _multiply(
    worker: int, out_MN: Array, other_MN: Array, a_SMK: Array, a_scales_S2M: Array,
    b_PKS: Array, b_scales_S2N: Array, bias_N: Array, totals_SN: Array, offset: int,
    scale: float, beta: float, epilogue: int, erf: bool, block: int,
    all_sums: Array, all_wholes: Array,
) -> None:  # fmt: skip
    """A task is a square block of `out`, whose operands and sums fit in the L2 cache."""
    thread, (M, N), stretches = thread_of(worker), out_MN.shape, len(a_SMK)
    sums, whole_SS, across = all_sums[thread], all_wholes[thread], -(-N // block)

    for task in tasks(worker, -(-M // block) * across):
        prepare_tiles(a_SMK)
        top, left = task // across * block, task % across * block
        for s in range(stretches):
            depth = min(STRETCH, b_PKS.shape[1] - s * STRETCH)
            for m in range(top, min(top + block, M), SIDE):
                for n in range(left, min(left + block, N), SIDE):
                    here = slice(m, m + SIDE), slice(n, n + SIDE)
                    out, other, panel = out_MN[here], other_MN[here], b_PKS[n >> 5, s * STRETCH :]
                    multiply_and_fetch(whole_SS, a_SMK[s, m:], panel, depth, False, out, other)
                    own = sums[(n - left) >> 5, m - top :] if stretches > 1 else whole_SS
                    of_rows, of_columns = a_scales_S2M[s, :, m:], b_scales_S2N[s, :, n:]
                    _add_scaled(own, whole_SS, of_rows, of_columns, offset, s > 0)
                    if s == stretches - 1:
                        totals = totals_SN[m // SIDE if len(totals_SN) > 1 else 0, n:]
                        finish_tile(out, other, own, bias_N[n:], totals, scale, beta, epilogue, erf)


@functools.lru_cache(1024)
def _parts(M: int, N: int, K: int, itemsize: int, cuts_depth: bool) -> list[tuple[slice, ...]]:
    """Each part's columns, terms and rows. The longest side is halved until a part is small."""
    sizes, part = (N, K, M), [N, K, M]
    while (part[0] + part[2]) * part[1] * itemsize > _MOST_BYTES:
        side = max((0, 1, 2) if cuts_depth else (0, 2), key=part.__getitem__)
        if part[side] <= _LEAST_PART:
            break
        part[side] = math.ceil(part[side] / 2 / STRETCH) * STRETCH
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(sizes, part, strict=True)
    ]
    return list(itertools.product(*cuts))


def integer_product(
    out_MN: Array, a_MK: Array, b: Operand,
    *, scale: float = 1.0, bias_N: Array | None = None, beta: float = 0.0,
    other_MN: Array | None = None, epilogue: int = PLAIN, erf: bool = False,
    totals_SN: Array | None = None,
) -> None:  # fmt: skip
    """One product, with the options of `product`."""
    (M, N), K, integers = out_MN.shape, a_MK.shape[1], b.integers
    if (len(a_MK), *b.x_LK.shape) != (M, N, K):
        raise ValueError(f"{a_MK.shape} times {b.x_LK.T.shape} does not give {out_MN.shape}")
    a, no_bias = Operand(a_MK, integers, is_left=True), nothing(a_MK.dtype)
    other_MN = out_MN if other_MN is None else other_MN
    # Parts of the depth add up in `out`, which must then be a plain sum in fp32.
    cuts_depth = epilogue == PLAIN and out_MN.dtype == np.float32
    for columns, terms, rows in _parts(M, N, K, b.itemsize, cuts_depth):
        out, adds = out_MN[rows, columns], terms.start > 0
        block = _BLOCK if out.size >= 16 * team().size * _BLOCK**2 else _BLOCK // 2
        _multiply(
            out, out if adds else other_MN[rows, columns],
            *a.rounded(rows, terms), *b.rounded(columns, terms),
            no_bias if adds or bias_N is None else bias_N[columns],
            NO_TOTALS if totals_SN is None else totals_SN[rows.start // SIDE :, columns],
            a.offset, scale / TURN if integers == "int8" else scale, 1.0 if adds else beta,
            epilogue, erf, block,
            workspace("sums", np.float32, _BLOCK // SIDE, _BLOCK, SIDE),
            workspace("wholes", np.float32, SIDE, SIDE),
        )  # fmt: skip


def layer_product(
    out_MN: Array, a_MK: Array, b_KN: Array, other_MN: Array | None = None, **options: Any
) -> None:
    """One of a linear layer's three products, in floats or in integers."""
    if integers := integers_for(*out_MN.shape, len(b_KN)):
        integer_product(out_MN, a_MK, Operand(b_KN.T, integers), other_MN=other_MN, **options)
    else:
        other_GMN = None if other_MN is None else other_MN[None]
        product(out_MN[None], a_MK[None], b_KN[None], other_GMN=other_GMN, **options)


@functools.cache
def is_integer_tile_right(integers: str, dtype: str) -> bool:
    """Whether a product of two stretches is its twin's. One wrong code would be 10 times as far."""
    a_MK, b_NK = np.random.default_rng(0).normal(size=(2, 40, STRETCH + 70)).astype(dtype)
    out_MN = np.empty((40, 40), np.float32)
    integer_product(out_MN, a_MK, Operand(b_NK, integers))
    return np.allclose(out_MN, rounded_product(a_MK, b_NK.T, integers), rtol=0, atol=1e-4)
