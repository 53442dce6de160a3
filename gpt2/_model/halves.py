"""A small model's batch in two halves, which two cores work through side by side under NumPy.

A small model's arrays are too small to share out one operation at a time: waking a thread takes as
long as the operation. So each core makes a whole pass over half of the rows, with activations and
gradients of its own, and the gradients are added up at the end. On two cores of a Zen 3
that makes the steps of `tiny` and of `nanogpt-cpu` 1.27 times as fast (medians of seven alternating
rounds). The compiled kernels have quicker threads, and do without it.

Whether a batch is halved depends on shapes alone. One core does the halves in turn, and gets the
same bits.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.model import Model
from gpt2._model.transformer import NO_REDUCER, Reducer, Transformer, parameter_count
from gpt2._settings import Recompute

# Past these sizes BLAS and the twins use every core by themselves, which is more than two.
_MOST_PARAMETERS = 4_000_000
_MOST_STREAM_ELEMENTS = 1 << 19
_LEAST_STREAM_ELEMENTS = 1 << 15  # with fewer, the two threads mostly wait for Python's lock


def is_worth_halving(model: Model, B: int, T: int) -> bool:
    has_threads = model.backend.is_on_host and model.backend.side_by_side is not None
    if not has_threads or model.mesh.everyone.size > 1 or B < 2:
        return False
    is_small = parameter_count(model.config) <= _MOST_PARAMETERS
    return (
        is_small and _LEAST_STREAM_ELEMENTS <= B * T * model.config.n_embd <= _MOST_STREAM_ELEMENTS
    )


class Halves:
    """Two Transformers over the same weights, which a training step uses as it would one."""

    def __init__(self, model: Model, B: int, T: int, recompute: Recompute) -> None:
        self._backend, self._cut = model.backend, B // 2
        other = copy.copy(model)
        other.parameters = model.parameters.with_own_gradients()
        self._first = model.build(Transformer, self._cut, T, recompute)
        self._second = other.build(Transformer, B - self._cut, T, recompute)
        self.halves = [self._first, self._second]
        self._buckets = list(zip(model.parameters.buckets, other.parameters.buckets, strict=True))

    def _on_both(self, work: Callable[[Transformer], Any]) -> list[Any]:
        assert self._backend.side_by_side is not None
        return self._backend.side_by_side(work, self.halves)

    @property
    def head_launches(self) -> tuple[int, bool]:
        return self._first.head_launches

    def set_weights(self, weights_BT: NDArray[Any]) -> None:
        self._first.set_weights(weights_BT[: self._cut])
        self._second.set_weights(weights_BT[self._cut :])

    def set_batch(self, batch: Batch) -> None:
        self._first.set_batch(batch[: self._cut])
        self._second.set_batch(batch[self._cut :])

    def forward(self) -> None:
        self._on_both(Transformer.forward)

    def losses(self) -> Array:
        return np.concatenate(self._on_both(Transformer.losses))

    def loss_and_head_backward(self, dloss_1: Array, accumulate: bool) -> Array:
        def work(half: Transformer) -> Array:
            return half.loss_and_head_backward(dloss_1, accumulate and half is self._first)

        return np.concatenate(self._on_both(work))

    def backward(self, accumulate: bool, reducer: Reducer = NO_REDUCER) -> None:
        """There is no other rank to send gradients to, so the `reducer` has nothing to do."""
        self._on_both(lambda half: half.backward(accumulate and half is self._first))
        for bucket, other in self._buckets:
            if bucket.grads is not None:
                np.add(bucket.grads, other.grads, out=bucket.grads)
