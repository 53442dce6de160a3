"""Host memory behind the interface that a GPU needs. Here all work is done when a call returns."""

import math
import time
from collections.abc import Callable

import numpy as np

from kernels_ref._support.blocks import Array, numpy_type

__all__ = [
    "Snapshot",
    "between_graphs",
    "capture",
    "clear",
    "download",
    "free_bytes",
    "snapshot",
    "upload",
    "zeros",
]

_CACHE_LINE = 64  # NumPy aligns to 16 bytes, so that each AVX-512 access would touch two lines


def zeros(shape: tuple[int, ...], dtype: str) -> Array:
    """A new array of zeros. `dtype` is a name such as "float32" or "int32"."""
    size = math.prod(shape) * numpy_type(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def clear(out: Array) -> None:
    """Overwrite `out` with zeros."""
    out.fill(0)


def upload(out: Array, values: Array) -> None:
    """Overwrite `out` with host values, rounded to its type."""
    out[...] = values


def download(array: Array) -> Array:
    """A copy that later kernels leave alone. The bf16 of `kernels_cpu` becomes fp32."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array.copy()


class Snapshot:
    """An array's values at one moment."""

    def __init__(self, array: Array) -> None:
        self._values = array.copy()
        self._taken = time.perf_counter()

    def ready(self) -> bool:
        return True

    def values(self) -> Array:
        return self._values

    def seconds_since(self, earlier: "Snapshot") -> float:
        return self._taken - earlier._taken


def snapshot(array: Array) -> Snapshot:
    """Record a small array and the time."""
    return Snapshot(array)


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """`work` itself: a CPU has no launches to save."""
    return work


def between_graphs(call: Callable[[], None]) -> None:
    """A CPU has no graphs, so the call is simply made."""
    call()


def free_bytes() -> int | None:
    """None, which says that arrays live in host memory."""
    return None
