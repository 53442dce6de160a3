"""One training step: forward, backward, reduce, update.

Nothing here reads a value back from the device. So the host only queues work, and a GPU replays
each part as a recorded graph. The results stay in `optimizer.status` until someone asks for them.
"""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.halves import Halves, is_worth_halving
from gpt2._model.model import Model
from gpt2._model.transformer import Reducer, Transformer
from gpt2._settings import Recompute
from gpt2._train.optimizer import Optimizer, Status


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """How one data-parallel rank's rows go through the model."""

    batch_size: int  # rows in a micro-batch
    seq_len: int
    micro_batches: int = 1  # in a usual step
    recompute: Recompute = "none"
    reduces_in_16_bits: bool = False


class Step:
    """Takes training steps on this rank's rows."""

    def __init__(
        self, model: Model, optimizer: Optimizer, shape: StepShape, reducer: Reducer
    ) -> None:
        self.model, self.optimizer, self.shape, self.reducer = model, optimizer, shape, reducer
        B, T = shape.batch_size, shape.seq_len
        self.network: Transformer | Halves
        if is_worth_halving(model, B, T):  # only for a small model on a CPU
            self.network = Halves(model, B, T, shape.recompute)
        else:
            self.network = model.build(Transformer, B, T, shape.recompute)

        # Calling one of these calls the function that it is made from, or replays its graph.
        self._forward = model.captured(self.network.forward)
        network = self.network  # A function that held `self` would keep a dropped model alive.
        loss = partial(mean_loss, model, network, optimizer.status)
        self._loss = model.captured(loss, varies_with=lambda: network.head_rows)
        self._backward = model.captured(self.network.backward)
        self._update = model.captured(optimizer.update)

    def run(self, batch: Batch, lr: float) -> None:
        """Update the weights once, by the gradient of the batch's mean loss."""
        # A batch that is too large for memory goes through in pieces, whose gradients add up.
        size = self.shape.batch_size
        for index, micro_batch in enumerate(batch.split(size)):
            accumulate = index > 0
            is_last = index == batch.count(size) - 1
            self.network.set_batch(micro_batch)
            self._forward()
            if index == 0:
                count_scored_tokens(self.model, self.optimizer.status, batch)
            self._loss(accumulate)  # this also goes back through the head
            self._backward(accumulate, self.reducer if is_last else None)

        self.reducer.finish()  # now the gradients are summed over all ranks
        self.optimizer.set_lr(lr)
        self._update()


class _HasLoss(Protocol):
    def loss_and_head_backward(self, dloss_1: Array, accumulate: bool) -> Array: ...


def mean_loss(model: Model, network: _HasLoss, status: Status, accumulate: bool) -> None:
    """Add a micro-batch's share to the step's mean loss, and go back through the head."""
    kernels, count_1 = model.kernels, status.scored_tokens_1
    # `total` computes scale * sum(x) / count. The gradient of the mean by each token's loss is
    # 1 / count, and fp16 scales that up: dloss = loss_scale / count.
    kernels.total(status.dloss_1, status.loss_scale_1, count_1=count_1)
    losses_N = network.loss_and_head_backward(status.dloss_1, accumulate)
    # The update sums this over all ranks, of which the tensor-parallel ones have the same losses.
    kernels.total(status.loss_1, losses_N, 1 / model.mesh.tensor.size, accumulate, count_1=count_1)


def count_scored_tokens(model: Model, status: Status, batch: Batch) -> None:
    """Put on the device how many tokens the step's loss is the mean of, over all ranks.

    Call it after a forward pass. Messages go in order, so before one this sum would queue behind
    ZeRO's gathers, and the first layer would wait for the last layer's weights.
    """
    model.kernels.upload(status.scored_tokens_1, np.array([batch.scored_tokens], np.int32))
    model.mesh.data.sum(status.scored_tokens_1)
