"""One training step: forward, backward, reduce, update.

Nothing here reads a value back from the device. So the host only queues work, and a GPU replays
each part as a recorded graph. The results stay in `optimizer.status` until someone asks for them.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpt2._data.batch import Batch
from gpt2._model.model import Model
from gpt2._model.transformer import NO_REDUCER, Reducer, Transformer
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


class Loss:
    """A loss in place of cross-entropy. Unlike that, it computes on the host, and waits for it."""

    def terms(self, batch: Batch) -> int:
        """The loss is a mean of terms, such as tokens or pairs. How many these rows have."""
        return batch.scored_tokens

    def backward(self, step: "Step", batch: Batch, first_row: int, accumulate: bool) -> float:
        """After a micro-batch's forward pass, go back through the head. Returns its terms' sum."""
        raise NotImplementedError


class Step:
    """Takes training steps on this rank's rows. `step_for` in `_parallel/drivers.py` makes one."""

    def __init__(
        self,
        model: Model,
        network: Transformer,
        optimizer: Optimizer,
        reducer: Reducer,
        shape: StepShape,
    ) -> None:
        self.model, self.network, self.optimizer = model, network, optimizer
        self.reducer, self.shape = reducer, shape

        # Each of these is the function itself, or on a GPU its CUDA graph. None of them holds
        # `self`, since that cycle would keep a dropped model in memory.
        self._forward = model.captured(network.forward)
        loss = partial(_mean_loss, model, network, optimizer.status)
        self.cross_entropy_backward = model.captured(
            loss, varies_with=lambda: network.head_launches
        )
        self._backward = model.captured(network.backward)
        self._update = model.captured(optimizer.update)

    def run(self, batch: Batch, lr: float, loss: Loss | None = None) -> None:
        """Update the weights once, by the gradient of the batch's mean loss."""
        with self.model.backend.rounding(self.model.backend.products):  # see `--products`
            self._compute_gradients(batch, loss)
        self.optimizer.set_lr(lr)
        self._update()

    def _compute_gradients(self, batch: Batch, loss: Loss | None) -> None:
        # A batch that is too large for memory goes through in micro-batches, whose gradients add
        # up. The ranks begin to sum theirs during the last one.
        size = self.shape.batch_size
        for index, micro_batch in enumerate(batch.split(size)):
            accumulate = index > 0
            is_last = index == batch.count(size) - 1
            self.network.set_batch(micro_batch)
            self._forward()
            self._loss_and_head_backward(batch, index, loss)
            self._backward(accumulate, self.reducer if is_last else NO_REDUCER)
        self.reducer.finish()

    def _loss_and_head_backward(self, batch: Batch, index: int, loss: Loss | None) -> None:
        """Add the share of micro-batch `index` to the step's loss, and go back through the head."""
        if index == 0:
            self._count_terms(batch.scored_tokens if loss is None else loss.terms(batch))
        if loss is None:
            self.cross_entropy_backward(index > 0)
            return
        kernels, status, size = self.model.kernels, self.optimizer.status, self.shape.batch_size
        before = kernels.download(status.loss_1).copy() if index else 0
        total = loss.backward(self, batch.micro_batch(index, size), index * size, index > 0)
        count = np.maximum(kernels.download(status.scored_tokens_1), 1)
        mean_1 = before + total / count / self.model.mesh.tensor.size
        kernels.upload(status.loss_1, mean_1.astype(self.model.backend.full_dtype))

    def _count_terms(self, own: int) -> None:
        """Put on the device how many terms the step's loss is the mean of, over all ranks.

        Call it after the first forward pass. An earlier all-reduce would queue behind ZeRO's
        all-gathers, and the first layer would then wait for the last layer's weights.
        """
        kernels, status = self.model.kernels, self.optimizer.status
        kernels.upload(status.scored_tokens_1, np.array([own], np.int32))
        self.model.mesh.data.sum(status.scored_tokens_1)
        # `total` computes scale * sum(x) / count. The gradient of the mean by each term is
        # 1 / count, and fp16 scales that up: dloss = loss_scale / count.
        kernels.total(status.dloss_1, status.loss_scale_1, count_1=status.scored_tokens_1)


def _mean_loss(model: Model, network: Transformer, status: Status, accumulate: bool) -> None:
    """Add a micro-batch's share to the step's mean cross-entropy, and go back through the head."""
    losses_N = network.loss_and_head_backward(status.dloss_1, accumulate)
    # The update sums this over all ranks, of which the tensor-parallel ones have the same losses.
    share, count_1 = 1 / model.mesh.tensor.size, status.scored_tokens_1
    model.kernels.total(status.loss_1, losses_N, share, accumulate, count_1=count_1)
