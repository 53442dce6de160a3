"""Dropout's masks, by the hash of `kernels_ref/_support/dropout.py`."""

from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.threads import Array
from kernels_cpu._support.vectors import Vector, full, if_less, lane_numbers

_GOLDEN, _FIRST, _SECOND = 0x9E3779B9, 0x7FEB352D, 0x846CA68B


def threshold_for(seeds: Array | None, rate: float) -> int:
    """An element is dropped if its hash is below this. With no seeds, none is."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate}")
    return 0 if seeds is None else int(rate * 2**32)


@inlined
def _multiplied(bits: Vector) -> Vector:
    bits *= _FIRST
    return (bits ^ (bits >> 15)) * _SECOND


@inlined
def _hashed(bits: Vector) -> Vector:
    bits = _multiplied(bits ^ (bits >> 16))
    return bits ^ (bits >> 16)


@inlined
def dropout_factors(seed: int, lines: Vector, columns: Vector, threshold: int) -> Vector:
    """What dropout multiplies by: 0, or 1 / (1 - rate)."""
    bits = _multiplied(_hashed(lines * _GOLDEN + seed) ^ _hashed(columns + _GOLDEN))
    return if_less(bits, threshold, 0.0, 2.0**32 / (2**32 - threshold))


@inlined
def dropped(x: Vector, seeds_B: Array, n: int, N: int, c: int, threshold: int) -> Vector:
    """Dropout on a vector that starts at row n and column c of a stream of N rows."""
    if threshold == 0:
        return x
    T = N // len(seeds_B)
    return x * dropout_factors(seeds_B[n // T], full(n % T), lane_numbers() + c, threshold)
