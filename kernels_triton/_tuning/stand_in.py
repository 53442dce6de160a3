"""A stand-in for a GPU's driver, under which the real launchers compile for any target on a CPU.

Arrays are meta tensors. Triton binds, specialises and compiles as usual and checks shared memory;
the launch itself is only recorded. This cannot share a process with the interpreter.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget


@dataclass(frozen=True)
class Target:
    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int
    processors: int


TARGETS = {
    "sm_75": Target("cuda", 75, 32, 64 * 1024, 40),  # T4
    "sm_80": Target("cuda", 80, 32, 163 * 1024, 108),  # A100
    "sm_89": Target("cuda", 89, 32, 99 * 1024, 20),  # RTX 4050
    "sm_90": Target("cuda", 90, 32, 227 * 1024, 132),  # H100
    "sm_100": Target("cuda", 100, 32, 227 * 1024, 148),  # B200
    "sm_120": Target("cuda", 120, 32, 99 * 1024, 170),  # RTX 5090
    "gfx90a": Target("hip", "gfx90a", 64, 64 * 1024, 110),  # one die of an MI250X
    "gfx942": Target("hip", "gfx942", 64, 64 * 1024, 304),  # MI300X
    "gfx1100": Target("hip", "gfx1100", 32, 64 * 1024, 48),  # RX 7900 XTX
}


@dataclass(frozen=True)
class Launch:
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, int, int]


class Driver:
    """The part of Triton's driver interface that compiling and launching call."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.utils = self
        self.launches: list[Launch] = []

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.target.backend, self.target.arch, self.target.warp_size)

    def get_current_device(self) -> Target:
        return self.target  # Triton keys its kernels by this, so it must differ between targets

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_current_stream(self, device: Target) -> int:
        return 0

    def get_device_properties(self, device: Target) -> dict[str, int]:
        return {"max_shared_mem": device.shared_bytes, "multiprocessor_count": device.processors}

    def load_binary(self, *_: Any) -> tuple[Any, ...]:
        return object(), 0, 0, 0, 1024  # module, function, registers, spills, most threads

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, *_: Any) -> None:
            self.launches.append(Launch(_compiled(source.fn, metadata), (x, y, z)))

        return launch


def _compiled(function: Any, metadata: Any) -> Any:
    kernels = function.device_caches[triton.runtime.driver.active.get_current_device()][0]
    return next(kernel for kernel in kernels.values() if kernel.metadata is metadata)


_driver_for = functools.cache(Driver)  # a compiled kernel keeps the launcher of its first driver


@contextlib.contextmanager
def driving(driver: Driver) -> Iterator[None]:
    """Inside the block, Triton takes `driver` for the GPU's."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled while TRITON_INTERPRET is set")
    previous = triton.runtime.driver._active  # `active` would demand a real GPU
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(previous)


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[list[Launch]]:
    """Inside the block, kernels compile for `target`. Yields the growing list of launches."""
    driver = _driver_for(target)
    driver.launches = []
    with driving(driver):
        yield driver.launches
