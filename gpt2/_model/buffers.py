"""Where activations live. They are allocated once, and every step writes into the same arrays.

A layer claims each buffer that it needs. It gets one of its own for an activation that must last
until the backward pass. Any other is shared: all who claim the same name take turns in one array,
which is as large as the largest claim. To learn those sizes, the layers are built twice, and the
first time nothing is allocated.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._backend.ledger import placeholder
from gpt2._settings import Recompute

_Layers = TypeVar("_Layers")

# What it would take to compute an activation again in the backward pass:
#   "checkpoint"  It cannot be done. This is the residual stream as it enters a block or the head.
#   "costly"      A matrix product or attention.
#   "cheap"       One pass over another activation, as for the output of GELU.
Cost = Literal["checkpoint", "costly", "cheap"]

# Which activations each layer keeps, by `--recompute`. None is for a model with no backward pass.
_KEPT: dict[Recompute | None, tuple[Cost, ...]] = {
    "none": ("checkpoint", "costly", "cheap"),
    "cheap": ("checkpoint", "costly"),
    "block": ("checkpoint",),
    None: (),
}


class Buffers:
    """Hands out arrays. With `float32` one is in full precision, and not in the model's type."""

    def __init__(self, backend: Backend, recompute: Recompute | None) -> None:
        self._backend, self.recompute = backend, recompute
        self._is_measuring = True
        self._claims: dict[str, tuple[int, str]] = {}  # each name's largest size, and its type
        self._shared: dict[str, Array] = {}
        self._constants: dict[str, Array] = {}

    def build(self, make_layers: Callable[[], _Layers]) -> _Layers:
        """Call `make_layers` once to measure its scratch, and again to give it real arrays."""
        make_layers()
        self._is_measuring = False
        for name, (size, dtype) in self._claims.items():
            self._shared[name] = self._backend.kernels.zeros((size,), dtype)
        return make_layers()

    def activation(self, name: str, cost: Cost, *shape: int, float32: bool = False) -> Array:
        """An array for values that backward needs. Layers share it if they will be recomputed."""
        if cost not in _KEPT[self.recompute]:
            return self.scratch(name, *shape, float32=float32)
        return self._new(shape, self._dtype(float32))

    def scratch(self, name: str, *shape: int, float32: bool = False) -> Array:
        """An array that layers share. Its values last until the next one writes to this name."""
        size, dtype = math.prod(shape), self._dtype(float32)
        largest, claimed_dtype = self._claims.get(name, (0, dtype))
        if dtype != claimed_dtype:
            raise ValueError(f'the buffer "{name}" is claimed as {claimed_dtype} and as {dtype}')
        if self._is_measuring:
            self._claims[name] = max(largest, size), dtype
            return placeholder(shape)
        if size > largest:
            raise ValueError(f'the buffer "{name}" has {largest} elements, and cannot hold {shape}')
        return self._shared[name][:size].reshape(shape)

    def backward_scratch(self, name: str, *shape: int) -> Array:
        """Scratch that only backward uses. A model with no backward pass gets None."""
        return None if self.recompute is None else self.scratch(name, *shape)

    def token_ids(self, *shape: int) -> Array:
        return self._new(shape, "int32")

    def constant(self, name: str, compute: Callable[[], NDArray[Any]]) -> Array:
        """A table of integers, or in full precision, that is computed once, on the host."""
        if self._is_measuring:
            return placeholder(())
        if name not in self._constants:
            values = compute()
            dtype = "int32" if values.dtype.kind == "i" else self._backend.full_dtype
            self._constants[name] = self._backend.copy_of(values, dtype)
        return self._constants[name]

    def _dtype(self, float32: bool) -> str:
        return self._backend.full_dtype if float32 else self._backend.dtype

    def _new(self, shape: tuple[int, ...], dtype: str) -> Array:
        if self._is_measuring:
            return placeholder(shape)
        return self._backend.kernels.zeros(shape, dtype)
