"""A loss that is a function of the user's, from a chunk of logits to its loss and its gradient.

The function runs in NumPy on the host. So the logits travel there and their gradient back, and a
GPU cannot replay this part of the step as a graph.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._model.centring import restore_input_gradient, restore_logits
from gpt2._model.halves import Halves
from gpt2._model.head import Head
from gpt2._train.step import Loss, Step
from gpt2.errors import UserError

# Is given logits (N, V), targets (N) and, if it takes a third argument, their places (N).
LossFunction = Callable[..., tuple[ArrayLike, ArrayLike]]

_CHUNK_LOGITS = 1 << 24  # the function is likely to make several copies of them


class OwnLoss(Loss):
    """The mean of the user's loss over scored targets. This rank's rows start at `first_row`."""

    def __init__(self, function: LossFunction, first_row: int) -> None:
        if not callable(function):
            raise UserError("loss must be a function of logits and targets")
        self._function, self._first_row = function, first_row
        parameters = inspect.signature(function).parameters.values()
        self._arguments = 3 if sum(x.default is x.empty for x in parameters) >= 3 else 2

    def backward(self, step: Step, batch: Batch, first_row: int, accumulate: bool) -> float:
        networks = step.network.halves if isinstance(step.network, Halves) else [step.network]
        dloss = step.model.kernels.download(step.optimizer.status.dloss_1).item()
        targets_N, total = batch.targets_BT.ravel(), 0.0
        first_place = (self._first_row + first_row) * batch.targets_BT.shape[1]
        places_N = first_place + np.arange(len(targets_N))
        for network in networks:
            head, N = network.head, network.setup.N
            size = max(min(head.chunk_rows, _CHUNK_LOGITS // step.model.config.vocab_size), 1)
            for start in range(0, N, size):
                rows = slice(start, min(start + size, N))
                adds = accumulate or start > 0
                total += self._chunk(step, head, rows, targets_N[rows], places_N[rows], dloss, adds)
            head.norm_backward(network.dstream_NC, accumulate)
            targets_N, places_N, accumulate = targets_N[N:], places_N[N:], False  # see `Halves`
        return total

    def _chunk(
        self,
        step: Step,
        head: Head,
        rows: slice,
        targets_N: NDArray[Any],
        places_N: NDArray[Any],
        dloss: float,
        accumulate: bool,
    ) -> float:
        """Go through the head's linear layer and back. Returns the sum of the chunk's losses."""
        model, is_scored_N = step.model, targets_N != IGNORED
        normed_NC, own = head.norm.out_NC[rows], slice(head.own_ids.start, head.own_ids.stop)
        own_NV = head.logits(normed_NC)
        logits_NV = np.zeros((len(targets_N), model.config.vocab_size), model.backend.full_dtype)
        logits_NV[:, own] = model.kernels.download(own_NV)[:, : len(head.own_ids)]
        logits_NV = head.ranks.summed(logits_NV)
        restore_logits(logits_NV, normed_NC, model.parameters)

        loss, dlogits_NV = 0.0, np.zeros(own_NV.shape, logits_NV.dtype)
        if is_scored_N.any():
            loss, scored_NV = self._call(
                *(x[is_scored_N] for x in (logits_NV, targets_N, places_N))
            )
            dlogits_NV[is_scored_N, : len(head.own_ids)] = dloss * scored_NV[:, own]
        model.kernels.upload(own_NV, dlogits_NV)
        head.backward(head.dnormed_NC[rows], own_NV, normed_NC, accumulate)
        restore_input_gradient(head.dnormed_NC[rows], dlogits_NV, model.parameters)
        return loss

    def _call(self, *arguments: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        result, shape = self._function(*arguments[: self._arguments]), arguments[0].shape
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (
            is_pair and np.shape(result[0]) in ((), shape[:1]) and np.shape(result[1]) == shape
        ):
            raise UserError(
                f"loss must return each target's loss, as {shape[:1]}, and the gradient of their "
                f"sum by the logits, as {shape}"
            )
        return float(np.sum(np.asarray(result[0]), dtype=np.float64)), np.asarray(result[1])
