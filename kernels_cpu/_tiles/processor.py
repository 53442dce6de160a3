"""The processor that Numba compiles for: this one, unless NUMBA_CPU_NAME names another."""

import functools
import os

import llvmlite.binding
import numba
from numba.core.codegen import get_host_cpu_features


def name() -> str:
    """LLVM's name for it, such as znver4, sapphirerapids or neoverse-v2."""
    return str(numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name())


# LLVM aborts on our tiles for the Snapdragon X, whose instructions it describes only in part.
if name() == "oryon-1":
    os.environ["NUMBA_CPU_NAME"] = "neoverse-n1"
    numba.config.reload_config()


@functools.cache
def features() -> frozenset[str]:
    listed = numba.config.CPU_FEATURES
    listed = get_host_cpu_features() if listed is None else listed
    return frozenset(word[1:] for word in listed.split(",") if word.startswith("+"))


def register_lanes() -> int:
    """How many fp32 numbers one of its SIMD registers holds."""
    if "avx512f" in features():
        return 16
    return 8 if "avx" in features() else 4
