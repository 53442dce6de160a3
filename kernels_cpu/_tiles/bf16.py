"""The tiles for AVX-512's `vdpbf16ps` and Arm's `bfdot`, which add two products to each sum."""

from typing import Any

from llvmlite import ir

from kernels_cpu._tiles.tile import Tile, call, in_registers


def _vdpbf16ps(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, a, b)


def _bfdot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    # llvmlite has no type for bf16. LLVM still reads this older form of the intrinsic, on bytes.
    a, b = (builder.bitcast(words, ir.VectorType(ir.IntType(8), 16)) for words in (a, b))
    return call(builder, "llvm.aarch64.neon.bfdot.v4f32.v16i8", sums.type, sums, b, a)


AVX512 = Tile("AVX512-BF16", in_registers(_vdpbf16ps, 16, 2, [8] * 4), depth_multiple=2)
ARM = Tile("Arm bf16", in_registers(_bfdot, 4, 4, [4] * 8), depth_multiple=2)
