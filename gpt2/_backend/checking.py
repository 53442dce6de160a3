"""Kernels that check their own calls. `_run/self_check.py` builds a small model on them.

Importing this module imports torch and Triton.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.cuda import empty_cache
from triton.errors import TritonError

import kernels_ref
from gpt2._backend import tile_store
from gpt2._backend.choice import Backend
from gpt2._backend.guard import explaining_failures
from gpt2.errors import DeviceError
from kernels_triton._support import tiles
from kernels_triton._support.graphs import can_be_recorded
from kernels_triton._support.tiles import as_if_rows
from kernels_triton._tuning.comparing import Comparison

__all__ = [
    "CheckedKernels",
    "WrongResultError",
    "as_if_rows",
    "can_be_recorded",
    "empty_cache",
    "store_tiles",
    "versions",
]


class WrongResultError(DeviceError):
    """A kernel has failed its check. `has_new_tiles` says whether other tiles are left to try."""

    def __init__(self, message: str, has_new_tiles: bool) -> None:
        super().__init__(message)
        self.has_new_tiles = has_new_tiles


class CheckedKernels:
    """Stands in for a backend's kernels, and checks the first call of each kind.

    A checked call runs twice, and must repeat its bits. With `against_twins`, it must also give
    what its twin gives for the same arguments. So a fault is found in the kernel that has it.
    """

    def __init__(self, backend: Backend, *, against_twins: bool) -> None:
        self._backend, self._against_twins = backend, against_twins
        self.checked: set[str] = set()  # each kind of call: its kernel, shapes, types and options

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._backend.kernels, name)
        if name in kernels_ref.memory.__all__:
            return kernel

        def call(*args: Any, **kwargs: Any) -> None:
            signature = inspect.signature(getattr(kernels_ref, name))
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            kind = f"{name}({', '.join(f'{key}={_describe(x)}' for key, x in arguments.items())})"
            if kind in self.checked:
                kernel(**arguments)
            else:
                self.checked.add(kind)
                self._check(name, kernel, arguments, kind)

        return call

    def _check(
        self, name: str, kernel: Callable[..., None], arguments: dict[str, Any], kind: str
    ) -> None:
        twin = getattr(kernels_ref, name) if self._against_twins else None
        # PyTorch's attention does not promise to repeat the bits of its backward.
        is_masked = any(arguments.get(mask) is not None for mask in ("positions_BT", "seeds_BH"))
        repeats = is_masked or not (
            self._backend.library_attention and name == "attention_backward"
        )
        with tiles.forced({}) as chosen:
            try:
                with explaining_failures(name):  # a crash may show only when results are read
                    problem = Comparison(arguments, twin).problem(kernel, twice=repeats)
            except DeviceError as error:
                if not isinstance(error.__cause__, TritonError):  # the GPU may now be unusable
                    raise
                problem = f"an error ({error.__cause__})"
        if problem is not None:
            message = f"the kernel {name} gave {problem}\n  call: {kind}\n  tiles: {chosen}"
            raise WrongResultError(message, has_new_tiles=tiles.use_portable(chosen))


def _describe(argument: Any) -> str:
    if torch.is_tensor(argument):
        return f"{str(argument.dtype).removeprefix('torch.')}{list(argument.shape)}"
    return repr(argument)


def versions() -> dict[str, Any]:
    """The versions and tuned tiles that, with the card and the shapes, decide the machine code."""
    return {
        "versions": f"torch {torch.__version__}, {tiles.fingerprint()}",
        "toolkit": torch.version.hip or torch.version.cuda,
        "tiles": tiles.measured(),
    }


def store_tiles(gpu_name: str) -> None:
    """Make later commands on this kind of card use the tiles that are in use now."""
    tile_store.save(gpu_name, tiles.fingerprint(), tiles.measured())
