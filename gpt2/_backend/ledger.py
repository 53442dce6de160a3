"""A backend that counts allocations without making them, by which a run's memory is planned."""

import dataclasses
import math
from typing import Any, cast

import numpy as np

from gpt2._backend.choice import ITEMSIZES, Backend
from gpt2._backend.interface import Array, Kernels


def gigabytes(size: float) -> str:
    """A number of bytes as text, such as 1.25 GB."""
    return f"{size / 1e9:,.2f} GB" if size >= 1e7 else f"{size / 1e6:.2f} MB"


def placeholder(shape: tuple[int, ...]) -> Array:
    """An array that takes no memory, and can still be sliced and reshaped."""
    return np.broadcast_to(np.int8(0), shape)


class Ledger:
    """Stands in for the kernels while a model is built. The model cannot run on it."""

    def __init__(self) -> None:
        self._bytes = 0

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        self._bytes += math.prod(shape) * ITEMSIZES[dtype]
        return placeholder(shape)

    def upload(self, out: Array, values: Any) -> None:
        """Drop the values, since there is nowhere to put them."""

    def backend(self, dtype: str) -> Backend:
        return Backend(cast(Kernels, self), "plan", "nothing", dtype)

    def in_place_of(self, backend: Backend) -> Backend:
        """A copy of `backend` whose allocations go to this ledger."""
        return dataclasses.replace(backend, kernels=cast(Kernels, self))

    def take(self) -> int:
        """The bytes that have been asked for since the last call."""
        taken, self._bytes = self._bytes, 0
        return taken
