"""Device memory, transfers that do not stall the GPU, and graph capture."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kernels_triton._support import device, graphs

# torch keeps pinned memory for reuse, so only batch-sized uploads go through it, not weights.
_MAX_PINNED_BYTES = 1 << 21


def zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    """A new array of zeros. `dtype` is a name such as "bfloat16" or "int32"."""
    where = device.current().torch_device
    return torch.zeros(shape, dtype=getattr(torch, dtype), device=where)


def clear(out: Tensor) -> None:
    """Overwrite `out` with zeros."""
    out.zero_()


def upload(out: Tensor, values: NDArray[Any]) -> None:
    """Overwrite `out` with host values, rounded to its type. `values` may be reused at once."""
    source = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if not out.is_cuda:
        out.copy_(source)
    elif source.nbytes <= _MAX_PINNED_BYTES:
        out.copy_(source.pin_memory(), non_blocking=True)
    else:
        out.copy_(source.to(out.device))  # rounding on the device is far quicker than on the host


def download(array: Tensor) -> NDArray[Any]:
    """A host copy, after all queued work. 16-bit floats come back as fp32."""
    host = array.to("cpu", copy=True)
    return (host.float() if host.dtype in (torch.bfloat16, torch.float16) else host).numpy()


class Snapshot:
    """An array's values at this point of the queue, on their way to the host."""

    def __init__(self, array: Tensor) -> None:
        self._host = torch.empty(array.shape, dtype=array.dtype, pin_memory=array.is_cuda)
        self._host.copy_(array, non_blocking=True)
        self._taken = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if array.is_cuda else None
        if self._event is not None:
            self._event.record()

    def ready(self) -> bool:
        """Whether `values` would return without waiting."""
        return self._event is None or self._event.query()

    def values(self) -> NDArray[Any]:
        if self._event is not None:
            self._event.synchronize()
        return self._host.numpy()

    def seconds_since(self, earlier: "Snapshot") -> float:
        """Time between the two snapshots, by the device's clock."""
        if self._event is None or earlier._event is None:
            return self._taken - earlier._taken
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


def snapshot(array: Tensor) -> Snapshot:
    """Start copying a small fp32 or int32 array to the host, without waiting for it."""
    return Snapshot(array)


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """A quicker `work`, which must always make the same launches on the same buffers.

    The first call runs `work`, which compiles its kernels, then records it as CUDA or HIP graphs
    while the GPU is still busy. Later calls replay them. If recording fails, it logs a warning,
    and later calls run `work`.
    """
    if not graphs.can_be_recorded():
        return work
    pieces: list[graphs.Call] = []

    def run() -> None:
        for piece in pieces:
            piece()
        if not pieces:
            pieces.extend(graphs.recorder(torch.cuda.current_device()).run_and_record(work))

    return run


def between_graphs(call: Callable[[], None]) -> None:
    """For work under `capture`: make this call on the host, at this point of every replay."""
    graphs.call_between(call)


def free_bytes() -> int | None:
    """Device memory that new arrays can take, or None where they live in host memory."""
    if not device.current().is_gpu:
        return None
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached
