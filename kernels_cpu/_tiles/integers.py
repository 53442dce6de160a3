"""The tiles for int16 and int8. Their sums are 32-bit integers, so all give the same ones."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kernels_cpu._tiles.plain import BLOCKS, NARROW_BLOCKS
from kernels_cpu._tiles.tile import (
    NUMBER,
    SIDE,
    WORD,
    Operands,
    Tile,
    call,
    in_registers,
    offset,
)

_WORDS, _BYTES = ir.VectorType(WORD, 4), ir.VectorType(ir.IntType(8), 16)  # of an Arm register


def _vpmaddwd(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[sums.type.count]
    halves = ir.VectorType(ir.IntType(16), 2 * sums.type.count)
    a, b = builder.bitcast(a, halves), builder.bitcast(b, halves)
    return builder.add(sums, call(builder, f"llvm.x86.{name}", sums.type, a, b))


def _vpmaddwd_on_bytes(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """The even bytes and then the odd ones are widened to 16 bits. Those of `a` have no sign."""
    halves = ir.VectorType(ir.IntType(16), 2 * sums.type.count)
    a, b, eight = builder.bitcast(a, halves), builder.bitcast(b, halves), halves([8] * halves.count)
    for upper_a, upper_b in ((builder.shl(a, eight), builder.shl(b, eight)), (a, b)):
        sums = _vpmaddwd(builder, sums, builder.lshr(upper_a, eight), builder.ashr(upper_b, eight))
    return sums


def avx2(bits: int, lanes: int) -> Tile:
    """Bytes are no faster here than int16. They serve a run that began on another processor."""
    if bits == 16:
        return Tile("AVX2 int16", in_registers(_vpmaddwd, lanes, *NARROW_BLOCKS[lanes], WORD))
    emit = in_registers(_vpmaddwd_on_bytes, lanes, *NARROW_BLOCKS[lanes], WORD)
    return Tile("AVX2 int8", emit, a_offset=128)


def vnni(bits: int, lanes: int) -> Tile:
    """AVX512-VNNI, or in 8 lanes AVX-VNNI. `vpdpbusd` takes the bytes of `a` without a sign."""
    name = f"llvm.x86.avx512.{'vpdpwssd' if bits == 16 else 'vpdpbusd'}.{32 * lanes}"

    def multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return call(builder, name, sums.type, sums, a, b)

    emit = in_registers(multiply_add, lanes, *BLOCKS[lanes], WORD)
    return Tile(f"VNNI int{bits}", emit, a_offset=128 if bits == 8 else 0)


def portable(bits: int) -> Tile:
    """For any processor, and slower than fp32: shifts take each word's numbers apart."""

    def multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
        for place in range(0, 32, bits):
            up, down = _WORDS([place] * 4), _WORDS([32 - bits] * 4)
            factors = [builder.ashr(builder.shl(words, up), down) for words in (a, b)]
            sums = builder.add(sums, builder.mul(*factors))
        return sums

    return Tile(f"portable int{bits}", in_registers(multiply_add, 4, *NARROW_BLOCKS[4], WORD))


def _on_arm(builder: Any, name: str, sums: Any, a: Any, b: Any) -> Any:
    a, b = builder.bitcast(a, _BYTES), builder.bitcast(b, _BYTES)
    return call(builder, f"llvm.aarch64.neon.{name}.v4i32.v16i8", _WORDS, sums, a, b)


def _sdot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return _on_arm(builder, "sdot", sums, b, a)


def _emit_i8mm(builder: Any, given: Operands) -> None:
    """`smmla` takes two steps of two rows and of two columns, and gives 2 by 2 sums.

    A block is 8 rows by 8 columns, and so 4 by 4 registers.
    """

    def at(start: Any, count: int, *terms: tuple[Any, Any]) -> Any:
        kind = ir.VectorType(WORD, count).as_pointer()
        return builder.bitcast(offset(builder, start, *terms), kind)

    def loop(stop: Any, stride: int) -> Any:
        return cgutils.for_range_slice(builder, NUMBER(0), stop, NUMBER(stride))

    def mixed(first: Any, second: Any, *lanes: int) -> Any:
        return builder.shuffle_vector(first, second, _WORDS(lanes))

    with loop(NUMBER(SIDE), 8) as (left, _), loop(NUMBER(SIDE), 8) as (top, _):
        sums = [
            [cgutils.alloca_once_value(builder, _WORDS(None)) for _ in range(4)] for _ in range(4)
        ]
        a = offset(builder, given.a, (top, given.a_stride))
        with loop(given.steps, 2) as (step, _):
            panel, columns = offset(builder, given.panel, (step, 4 * SIDE), (left, 4)), []
            for j in (0, 4):
                steps = [builder.load(at(panel, 4, (k * SIDE + j, 4)), align=4) for k in (0, 1)]
                columns += [mixed(*steps, 0, 4, 1, 5), mixed(*steps, 2, 6, 3, 7)]
            for i, of_rows in enumerate(sums):
                places = [at(a, 2, (2 * i + row, given.a_stride), (step, 4)) for row in (0, 1)]
                rows = mixed(*(builder.load(place, align=4) for place in places), 0, 1, 2, 3)
                for total, pair in zip(of_rows, columns, strict=True):
                    builder.store(_on_arm(builder, "smmla", builder.load(total), rows, pair), total)

        corner = offset(builder, given.sums, (top, 4 * SIDE), (left, 4))
        for i in range(8):
            for j in (0, 2):
                first, squares = i % 2 * 2, map(builder.load, sums[i // 2][j : j + 2])
                row = mixed(*squares, first, first + 1, first + 4, first + 5)
                builder.store(row, at(corner, 4, (i * SIDE + 2 * j, 4)), align=4)


SDOT = Tile("Arm sdot", in_registers(_sdot, 4, *BLOCKS[4], WORD))
I8MM = Tile("Arm i8mm", _emit_i8mm)
