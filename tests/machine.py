"""What this machine can test."""

import os
import platform
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
HAS_TRITON = find_spec("triton") is not None
HAS_TORCH = find_spec("torch") is not None
HAS_NUMBA = find_spec("numba") is not None
if HAS_TORCH:
    import torch
ON_GPU = HAS_TRITON and torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
HAS_BF16 = not ON_GPU or bool(torch.version.hip) or torch.cuda.get_device_capability() >= (8, 0)
DTYPES = ["float32", "float16", *(["bfloat16"] if HAS_BF16 else [])]
# With these variables, Numba compiles as for a laptop that has no AVX-512.
AS_AVX2 = {"NUMBA_CPU_NAME": "skylake", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_numba = pytest.mark.skipif(not HAS_NUMBA, reason="needs Numba")
needs_emulator = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"),
    reason="needs g++, and Linux on x86-64",
)
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


def real_file(name):
    """A file that another program wrote, from the folder that GPT2_TEST_DATA names."""
    if not os.environ.get("GPT2_TEST_DATA"):
        pytest.skip(f"needs {name} in the folder that GPT2_TEST_DATA names")
    return Path(os.environ["GPT2_TEST_DATA"], name)


def slow_but(quick, values):
    """Parameters for a test, all of which are marked as slow but those in `quick`."""
    return [v if v in quick else pytest.param(v, marks=pytest.mark.slow) for v in values]
