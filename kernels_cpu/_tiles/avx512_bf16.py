"""The tile for AVX512-BF16, whose `vdpbf16ps` adds two products to each of 16 sums."""

from typing import Any

from kernels_cpu._tiles.tile import Tile, call, in_registers


def _multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, a, b)


TILE = Tile("AVX512-BF16", in_registers(_multiply_add, 16, 2, [8] * 4), depth_multiple=2)
