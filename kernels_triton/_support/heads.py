"""Tiles of rows of one attention head, for the kernels of `attention_kernels.py`.

A tile's width must be a power of two, so a head of 86 would be padded to 128. Held as a tile of 64
and a tail of 32, it needs a quarter fewer products. So a head is a tuple of one or two tiles.

`HEAD` is a tuple of constants: the head's size, the first tile's width, the tail's or 0, and the
`WHOLE` and `TMA` of `window.py`.
"""

import triton
import triton.language as tl

from kernels_triton._support.window import load_window, store_window


@triton.jit
def zero_head(ROWS: tl.constexpr, HEAD: tl.constexpr) -> tl.tuple:
    head: tl.tuple = (tl.zeros([ROWS, HEAD[1]], tl.float32),)
    if HEAD[2]:
        head = head[0], tl.zeros([ROWS, HEAD[2]], tl.float32)
    return head


@triton.jit
def load_head(
    source: tl.tensor, batch: tl.tensor, row: tl.tensor, column: tl.tensor, T: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, HEAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    D: tl.constexpr = HEAD[0]
    FIRST: tl.constexpr = HEAD[1]
    first = load_window(source, batch, row, column, T, D, WIDTH, ROWS, FIRST, HEAD[3], HEAD[4])
    head: tl.tuple = (first,)
    if HEAD[2]:
        column += FIRST
        tail = load_window(source, batch, row, column, T, D - FIRST, WIDTH, ROWS, HEAD[2], False, 0)
        head = first, tail
    return head


@triton.jit
def store_head(
    target: tl.tensor, head: tl.tuple, DTYPE: tl.constexpr, batch: tl.tensor, row: tl.tensor,
    column: tl.tensor, T: tl.tensor, WIDTH: tl.constexpr, HEAD: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(len(head)):
        store_window(
            target, head[i].to(DTYPE), batch, row, column + i * HEAD[1], T, HEAD[0] - i * HEAD[1],
            WIDTH, HEAD[3], HEAD[4],
        )  # fmt: skip


@triton.jit
def store_column_sums(
    partials: tl.tensor, head: tl.tuple, batch: tl.tensor, start: tl.tensor, column: tl.tensor,
    T: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's share of the QKV bias gradient."""
    if partials is not None:
        part = batch.to(tl.int64) * tl.cdiv(T, ROWS) + start // ROWS
        for i in tl.static_range(len(head)):
            d = i * head[0].shape[1] + tl.arange(0, head[i].shape[1])
            tl.store(partials + part * WIDTH + column + d, tl.sum(head[i], 0), d < D)


@triton.jit
def scaled(head: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result: tl.tuple = (head[0] * factor,)
    if len(head) == 2:
        result = result[0], head[1] * factor
    return result


@triton.jit
def dot_heads(left: tl.tuple, right: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """left @ right.T"""
    product = tl.dot(left[0], right[0].T, input_precision=PRECISION)
    if len(left) == 2:
        product = tl.dot(left[1], right[1].T, product, input_precision=PRECISION)
    return product


@triton.jit
def add_weighted(
    sums: tl.tuple, weights: tl.tensor, head: tl.tuple, PRECISION: tl.constexpr
) -> tl.tuple:
    """sums + weights @ head"""
    rounded = weights.to(head[0].dtype)
    result: tl.tuple = (tl.dot(rounded, head[0], sums[0], input_precision=PRECISION),)
    if len(head) == 2:
        result = result[0], tl.dot(rounded, head[1], sums[1], input_precision=PRECISION)
    return result
