"""What the kernels run on: a GPU, a stand-in for one, or Triton's interpreter."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton

from kernels_triton._support import interpreter

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    interpreter.repair()


@dataclass(frozen=True)
class Device:
    """The properties of a device by which launchers choose their tiles and grids."""

    torch_device: torch.device
    arch: str  # "sm_90", "gfx942" or "interpreter"
    processors: int  # streaming multiprocessors, or AMD's compute units
    capability: int = 0  # NVIDIA's compute capability, as in 90; 0 elsewhere
    is_gpu: bool = False  # whether torch.cuda serves it, with graphs and memory of its own

    @property
    def has_matrix_instructions(self) -> bool:
        """Triton emits none for NVIDIA cards before Ampere, which also lack bf16."""
        return not 0 < self.capability < 80

    @property
    def has_descriptors(self) -> bool:
        """Whether tensor descriptors drive a copy engine. Elsewhere they become narrow loads."""
        return self.capability >= 90 or INTERPRETED


_INTERPRETER = Device(torch.device("cpu"), "interpreter", processors=2)
_pretended: list[Device] = []


def current() -> Device:
    """The device that the next launch goes to."""
    if _pretended:
        return _pretended[-1]
    if INTERPRETED:
        return _INTERPRETER
    driver = triton.runtime.driver.active
    return _describe(driver, driver.get_current_device())


@contextlib.contextmanager
def pretending(*, processors: int) -> Iterator[None]:
    """In the block, launchers size their grids for this many processors."""
    _pretended.append(dataclasses.replace(current(), processors=processors))
    try:
        yield
    finally:
        _pretended.pop()


@functools.cache
def _describe(driver: Any, index: Any) -> Device:
    target = driver.get_current_target()
    processors = driver.utils.get_device_properties(index)["multiprocessor_count"]
    where = driver.get_active_torch_device()
    is_gpu = where.type == "cuda"  # AMD's cards have that type too
    if target.backend == "cuda":
        return Device(where, f"sm_{target.arch}", processors, target.arch, is_gpu)
    return Device(where, target.arch, processors, is_gpu=is_gpu)


@functools.cache
def blas_widens(where: torch.device, dtype: torch.dtype) -> bool:
    """Whether BLAS writes fp32 from 16-bit operands. CPUs and older ROCm builds cannot."""
    operand = torch.zeros(16, 16, dtype=dtype, device=where)
    out = torch.zeros_like(operand, dtype=torch.float32)
    try:
        torch.mm(operand.t(), operand, out_dtype=torch.float32, out=out)
        torch.addmm(out, operand.t(), operand, out_dtype=torch.float32, out=out)
    except RuntimeError:  # NotImplementedError is one too
        return False
    return True


def dot_precision(dtype: torch.dtype) -> str:
    """fp32 products follow torch's TF32 switch; Triton's own default would be TF32 always."""
    wanted = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if wanted and current().capability >= 80 else "ieee"
