"""The innermost loop of a matrix product, for each instruction set, and which of them is fastest.

Having an instruction does not promise speed, so the tables here go by each processor's published
peaks. They never go by a timing, which would let the same command give other bits on another day.
"""

import functools

from kernels_cpu._tiles import amx, bf16, integers, plain, processor
from kernels_cpu._tiles.tile import Tile

# On Arm, LLVM lists few of a processor's features, and takes the others from its name.
_NEWER_ARM_SERVERS = ("neoverse-v", "neoverse-n2", "neoverse-n3", "grace")  # have bf16 and i8mm
_ARM_WITH_SDOT = (
    "neoverse",
    "apple-m",
    "cortex-x",
    "cortex-a76",
    "cortex-a78",
    "cortex-a71",
)
# In these, `vpmaddwd` has no more than fp32's peak.
_SLOW_IN_INT16 = ("znver1", "znver2", "bdver4", "haswell", "broadwell", "gracemont")


@functools.cache
def for_type(dtype: str) -> Tile:
    """This processor's tile for "float32", "bfloat16", "int16" or "int8"."""
    if dtype == "float32":
        return plain.float32(processor.register_lanes())
    return _for_bfloat16() if dtype == "bfloat16" else _for_integers(8 if dtype == "int8" else 16)


def _for_bfloat16() -> Tile:
    features = processor.features()
    if "amx-bf16" in features and amx.is_permitted():
        return amx.BFLOAT16
    if "avx512bf16" in features:
        return bf16.AVX512
    if "bf16" in features or processor.name().startswith(_NEWER_ARM_SERVERS):
        return bf16.ARM
    return plain.widened(processor.register_lanes())


def _for_integers(bits: int) -> Tile:
    features, name = processor.features(), processor.name()
    if bits == 8 and "amx-int8" in features and amx.is_permitted():
        return amx.INT8
    if "avx512vnni" in features or "avxvnni" in features:
        return integers.vnni(bits, 16 if "avx512vnni" in features else 8)
    if "avx2" in features:
        return integers.avx2(bits, 16 if "avx512bw" in features else 8)
    if bits == 8 and name.startswith(_NEWER_ARM_SERVERS):
        return integers.I8MM
    if bits == 8 and ("dotprod" in features or name.startswith(_ARM_WITH_SDOT)):
        return integers.SDOT
    return integers.portable(bits)


def is_bfloat16_faster() -> bool:
    """Whether this processor multiplies faster in bf16 than in fp32.

    Intel's `vdpbf16ps` has half the peak of its fp32, and Apple's `bfdot` 0.6 of it. On AMD's Zen 4
    and 5 and on Arm's Neoverse cores, bf16 has twice.
    """
    tile, name = for_type("bfloat16"), processor.name()
    if tile is bf16.AVX512:
        return name.startswith("znver")
    if tile is bf16.ARM:
        return name.startswith(_NEWER_ARM_SERVERS)
    return tile is amx.BFLOAT16


def fast_integers() -> list[str]:
    """The integers in which this processor trains sooner than in floats, the narrowest first.

    Apple's BLAS has a matrix unit for fp32. Where bf16 is fast, int16 has no higher a peak.
    """
    name, features = processor.name(), processor.features()
    fast = []
    if not for_type("int8").name.startswith(("AVX2", "portable")) and not name.startswith("apple"):
        fast.append("int8")
    if "avx2" in features and name not in _SLOW_IN_INT16 and not is_bfloat16_faster():
        fast.append("int16")
    return fast


@functools.cache
def least_side() -> int:
    """A product with a shorter side than this would spend more on rounding than it saves."""
    return 1024 if for_type("bfloat16") is amx.BFLOAT16 else 96


def least_width() -> int:
    """A narrower model reaches a loss sooner in floats, which are harder to beat in bf16."""
    return max(least_side(), 256) if is_bfloat16_faster() else least_side()
