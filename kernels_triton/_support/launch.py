"""What every launcher needs: compiler options, argument checks, grids and scratch memory."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from kernels_triton._support import device
from kernels_triton._support.tile_table import Tile

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a function that is launched. Its helpers take plain `triton.jit`.

    It lets the compiler fuse a multiplication with an addition. The tiles and the tolerances count
    on that, and Triton has announced that 3.10 will no longer do it unasked.
    """
    return triton.heuristics({"enable_fp_fusion": lambda arguments: True})(triton.jit(function))


class Sizes(dict[str, int]):
    """Checks tensors against the shape suffixes of their names, and learns each letter's size.

    After `sizes.check(dtype, x_NC=x, weight_C=weight)`, `sizes["C"]` is the width. A digit in a
    suffix is that very size. A kernel trusts its pointers, so nothing is launched unchecked.
    """

    def __init__(self, *, allows_strides: bool = False) -> None:
        self._allows_strides = allows_strides

    def check(self, dtype: torch.dtype, **tensors: Tensor | None) -> "Sizes":
        if dtype not in (*FLOATS, torch.int32):
            raise TypeError(f"the kernels compute in bf16, fp16 or fp32, not in {dtype}")
        expected_device = device.current().torch_device
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if tensor.dtype != dtype:
                raise TypeError(f"{name} must be {dtype}, but is {tensor.dtype}")
            if tensor.device != expected_device:
                raise ValueError(f"{name} must be on {expected_device}, but is on {tensor.device}")
            if not tensor.is_contiguous() and not self._allows_strides:
                raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
            self._match(name, tuple(tensor.shape))
        return self

    def with_packed(self, qkv: Tensor) -> "Sizes":
        """Learn G, H and D from packed QKV, whose last axes are (G + 2, H, D), before any check.

        G heads of queries share each of the H heads of keys. From here on, the 3 in a suffix means
        G + 2, and an H in a suffix that has no 3 or 2 counts all the H * G heads of queries.
        """
        if qkv.ndim < 4 or qkv.shape[-3] < 3:
            raise ValueError(f"packed QKV must end in (3 or more, H, D), not {tuple(qkv.shape)}")
        self["3"], self["H"], self["D"] = qkv.shape[-3:]
        self["G"] = self["3"] - 2
        return self

    def _size_of(self, letter: str, letters: str, actual: int) -> int:
        if letter.isdigit():
            return self.get(letter, int(letter))
        if letter == "H" and "G" in self and letters.isalpha():
            return self["H"] * self["G"]
        return self.setdefault(letter, actual)

    def _match(self, name: str, shape: tuple[int, ...]) -> None:
        letters = name.rpartition("_")[2]
        if len(letters) != len(shape) or 0 in shape:
            raise ValueError(f"{name} needs {len(letters)} non-empty axes, but has shape {shape}")
        expected = tuple(
            self._size_of(letter, letters, size)
            for letter, size in zip(letters, shape, strict=True)
        )
        if shape != expected:
            raise ValueError(f"{name} must have shape {expected}, but has {shape}")


def count_tiles(tile: Tile, rows: int, columns: int) -> int:
    """How many tiles cover a matrix of this size."""
    return int(triton.cdiv(rows, tile["ROWS"]) * triton.cdiv(columns, tile["COLUMNS"]))


def take_programs(tile: Tile, blocks: int, across: int = 1) -> int:
    """How many programs share `blocks` blocks of rows, in a kernel that loops over them.

    There are just enough to fill the GPU, if the grid is also `across` tiles wide. This takes
    `programs_per_processor` out of `tile`, since it is no argument of the kernel.
    """
    resident = device.current().processors * tile.pop("programs_per_processor")
    return min(max(resident // across, 1), blocks)


_scratch: dict[tuple[str, int, torch.dtype, torch.device], Tensor] = {}
_fresh = contextvars.ContextVar("fresh scratch", default=False)


@contextlib.contextmanager
def fresh_scratch() -> Iterator[None]:
    """In the block, scratch comes from torch's allocator, which is safe on any stream or thread."""
    token = _fresh.set(True)
    try:
        yield
    finally:
        _fresh.reset(token)


def scratch(name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Uninitialised memory that is the launcher's until it returns.

    It is never freed, because a captured graph keeps its address. Sizes round up to a power of
    two, so that ever-changing shapes hold at most twice the largest. Launches that share a device
    must therefore share a stream.
    """
    if _fresh.get():
        return torch.empty(shape, dtype=dtype, device=device.current().torch_device)
    count = math.prod(shape)
    key = (name, triton.next_power_of_2(count), dtype, device.current().torch_device)
    if key not in _scratch:
        _scratch[key] = torch.empty(key[1], dtype=dtype, device=key[3])
    return _scratch[key][:count].view(shape)
