"""The tile for Arm's bf16 extension, whose `bfdot` adds two products to each of 4 sums."""

from typing import Any

from llvmlite import ir

from kernels_cpu._tiles.tile import Tile, call, in_registers


def _multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    # llvmlite has no type for bf16. LLVM still reads this older form of the intrinsic, on bytes.
    a, b = (builder.bitcast(words, ir.VectorType(ir.IntType(8), 16)) for words in (a, b))
    return call(builder, "llvm.aarch64.neon.bfdot.v4f32.v16i8", sums.type, sums, b, a)


TILE = Tile("Arm bf16", in_registers(_multiply_add, 4, 4, [4] * 8), depth_multiple=2)
