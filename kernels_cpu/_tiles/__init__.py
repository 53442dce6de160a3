"""The innermost loop of a matrix product, for each instruction set. See `tile.py`."""

import functools

from kernels_cpu._tiles import amx, bf16, plain, processor
from kernels_cpu._tiles.tile import Tile

# On Arm, LLVM lists few of a processor's features, and takes the others from its name.
_ARM_SERVERS_WITH_BF16 = ("neoverse-v", "neoverse-n2", "neoverse-n3", "grace")


@functools.cache
def for_float32() -> Tile:
    return plain.float32(processor.register_lanes())


@functools.cache
def for_bfloat16() -> Tile:
    features = processor.features()
    if "amx-bf16" in features and amx.is_permitted():
        return amx.TILE
    if "avx512bf16" in features:
        return bf16.AVX512
    if "bf16" in features or processor.name().startswith(_ARM_SERVERS_WITH_BF16):
        return bf16.ARM
    return plain.widened(processor.register_lanes())


def describe(dtype: str) -> str:
    """This processor, and the tile that it multiplies this type with."""
    tile = for_float32() if dtype == "float32" else for_bfloat16()
    return f"{processor.name()}, with the {tile.name} tile"


def is_bfloat16_faster() -> bool:
    """Whether this processor multiplies faster in bf16 than in fp32, by its published peak.

    Having the instruction is not enough. Intel's `vdpbf16ps` has half the peak of its fp32, and
    Apple's `bfdot` 0.6 of it. On AMD's Zen 4 and 5 and on Arm's Neoverse cores, bf16 has twice.
    """
    tile, name = for_bfloat16(), processor.name()
    if tile is bf16.AVX512:
        return name.startswith("znver")
    if tile is bf16.ARM:
        return name.startswith(_ARM_SERVERS_WITH_BF16)
    return tile is amx.TILE
