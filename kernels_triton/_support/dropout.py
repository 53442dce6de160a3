"""Dropout's masks, which are never stored. `kernels_ref/_support/dropout.py` explains the hash."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support.launch import Sizes


def checked_rate(seeds: Tensor | None, rate: float) -> float:
    """Check dropout's rate. With no seeds return 0, so that unused rates compile no new kernel."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate}")
    return 0.0 if seeds is None else float(rate)


def row_length(seeds_B: Tensor | None, N: int) -> int | None:
    """How many of a stream's N tokens share each seed."""
    if seeds_B is None:
        return None
    if N % Sizes().check(torch.int32, seeds_B=seeds_B)["B"]:
        raise ValueError(f"{len(seeds_B)} seeds do not divide {N} tokens into rows")
    return N // len(seeds_B)


@triton.jit
def _multiplied(bits: tl.tensor) -> tl.tensor:
    bits = tl.mul(bits, 0x7FEB352D, sanitize_overflow=False)
    return tl.mul(bits ^ (bits >> 15), 0x846CA68B, sanitize_overflow=False)


@triton.jit
def _hashed(bits: tl.tensor) -> tl.tensor:
    bits = _multiplied(bits ^ (bits >> 16))
    return bits ^ (bits >> 16)


@triton.jit
def is_kept(
    seeds: tl.tensor, lines: tl.tensor, columns: tl.tensor, RATE: tl.constexpr
) -> tl.tensor:
    GOLDEN: tl.constexpr = 0x9E3779B9
    steps = tl.mul(lines.to(tl.uint32), GOLDEN, sanitize_overflow=False)
    line_bits = _hashed(tl.add(seeds.to(tl.uint32), steps, sanitize_overflow=False))
    column_bits = _hashed(tl.add(columns.to(tl.uint32), GOLDEN, sanitize_overflow=False))
    return _multiplied(line_bits ^ column_bits) >= int(RATE * 4294967296)


@triton.jit
def dropped(
    x: tl.tensor, seeds: tl.tensor, rows: tl.tensor, columns: tl.tensor, N: tl.tensor,
    T: tl.tensor, RATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dropout on a tile of the stream. `rows` is a column of numbers, and `columns` a row."""
    if seeds is not None:
        tokens = tl.minimum(rows, N - 1).to(tl.int32)
        kept = is_kept(tl.load(seeds + tokens // T), tokens % T, columns, RATE)
        x = tl.where(kept, x * (1 / (1 - RATE)), 0.0)
    return x
