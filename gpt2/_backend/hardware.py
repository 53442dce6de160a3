"""What is known of this machine without importing torch, and GPUs' peak rates."""

import contextlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from gpt2._backend.interface import Kernels

# Vendors' dense 16-bit matrix peaks in TFLOP/s, with fp32 accumulation. The first match counts.
# An MI250X shows as two GPUs, so its figure is for one die.
_PEAK_TFLOPS = {
    "GH200": 989, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989,
    "A100": 312, "Tesla T4": 65, "RTX 4090": 165, "RTX 3090": 71,
    "MI300X": 1307, "MI250X": 191, "MI210": 181,
}  # fmt: skip
_OTHER_CHIPS = ("Laptop", "MIG", " Ti", "RTX A1000")  # names that contain one of those above


def peak_flops(gpu_name: str) -> float | None:
    """The card's peak in FLOP/s for bf16 or fp16, if it is a known one."""
    if any(mark in gpu_name for mark in _OTHER_CHIPS):
        return None
    return next((peak * 1e12 for name, peak in _PEAK_TFLOPS.items() if name in gpu_name), None)


def gpu_vendor() -> str | None:
    """Whose GPU driver is installed. This saves a machine with none the import of torch."""
    nvidia_files = Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1")
    if any(path.exists() for path in nvidia_files) or shutil.which("nvidia-smi"):
        return "NVIDIA"
    if Path("/dev/kfd").exists() or any(map(shutil.which, ("rocminfo", "amd-smi", "hipInfo"))):
        return "AMD"
    return None


def missing_build_tool() -> str | None:
    """Triton compiles a small C launcher for each kernel. What that lacks here, with the remedy."""
    if sys.platform == "win32":  # triton-windows brings its own compiler
        return None
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc, or point CC at one"
    folders = sysconfig.get_config_var("INCLUDEPY") or "", sysconfig.get_path("include")
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return "Triton needs Python.h: install Python's headers (on Debian, python3-dev)"
    return None


def free_host_bytes() -> int:
    """Main memory that a new process could take, swap included."""
    import psutil

    memory, swap = psutil.virtual_memory(), 0
    with contextlib.suppress(RuntimeError, OSError):  # Windows' performance counters may be off
        swap = psutil.swap_memory().free
    # macOS makes room when it is asked, by compressing other programs and by growing its swap.
    on_demand = memory.total * 3 // 4 if sys.platform == "darwin" else 0
    return int(max(memory.available + swap, on_demand))


def product_flops(kernels: Kernels, dtype: str) -> float:
    """The FLOP/s of a matrix product on this device, timed for a moment."""
    size = 1024
    out, x, weight = (kernels.zeros((size, size), dtype) for _ in range(3))
    x[...] = weight[...] = 1  # memory that was never written is slow to read on some processors
    marker, seconds = kernels.zeros((1,), "int32"), []
    for _ in range(5):
        before = kernels.snapshot(marker)
        kernels.linear_forward(out, x, weight)
        seconds.append(kernels.snapshot(marker).seconds_since(before))
    return 2 * size**3 / min(seconds)
