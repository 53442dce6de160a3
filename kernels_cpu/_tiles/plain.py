"""Tiles for any processor, made of fp32 multiply-adds: one for fp32, and one that widens bf16."""

from typing import Any

from kernels_cpu._tiles.tile import Tile, in_registers

# By a register's lanes: how many registers wide a block of sums is, and its bands of rows. AVX-512
# and Arm have 32 registers, and AVX2 has 16.
BLOCKS = {16: (2, [11, 11, 10]), 8: (2, [6] * 4 + [4] * 2), 4: (4, [4] * 8)}
# For tiles that need spare registers, as widening does.
NARROW_BLOCKS = {16: (2, [8] * 4), 8: (2, [4] * 8), 4: (4, [4] * 8)}


def _multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    a, b = builder.bitcast(a, sums.type), builder.bitcast(b, sums.type)
    return builder.fadd(sums, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def _widening_multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """bf16 is the upper half of an fp32, so a shift and a mask take a word's two numbers apart."""
    sixteen, upper = (a.type([x] * a.type.count) for x in (16, 0xFFFF0000))
    sums = _multiply_add(builder, sums, builder.shl(a, sixteen), builder.shl(b, sixteen))
    return _multiply_add(builder, sums, builder.and_(a, upper), builder.and_(b, upper))


def float32(lanes: int) -> Tile:
    return Tile("fp32", in_registers(_multiply_add, lanes, *BLOCKS[lanes]))


def widened(lanes: int) -> Tile:
    emit = in_registers(_widening_multiply_add, lanes, *NARROW_BLOCKS[lanes])
    return Tile("widened bf16", emit, depth_multiple=2)
