"""Training with few messages, by DiLoCo (Douillard and others, 2023).

Each data-parallel rank has a replica of the model, and takes a round of steps alone. Then the
replicas average how far they have moved. That change is the gradient of an outer optimizer, SGD
with Nesterov momentum, which moves the shared weights that all start the next round from.
"""

from collections.abc import Sequence

from gpt2._backend.interface import Array
from gpt2._model.model import Model
from gpt2._model.parameters import Bucket
from gpt2._ranks.group import Group
from gpt2.config import TrainConfig


class OuterOptimizer:
    def __init__(self, model: Model, replicas: Group, config: TrainConfig) -> None:
        self._model, self._replicas, self._config = model, replicas, config
        self._buckets: Sequence[Bucket] = model.parameters.trained
        self._shared = model.parameters.zeros_like_masters(self._buckets)
        self._momentum = model.parameters.zeros_like_masters(self._buckets)
        self.state: dict[str, dict[Bucket, Array]] = {"outer_momentum": self._momentum}
        self.is_in_round = False  # if it is, the model's weights are this replica's own

    def begin_round(self) -> None:
        for bucket in self._buckets:
            self._shared[bucket][...] = bucket.master
        self.is_in_round = True

    def end_round(self) -> None:
        """Average the replicas' changes, in bf16 and in the gradients' memory, and apply them."""
        kernels, beta, lr = self._model.kernels, self._config.outer_momentum, self._config.outer_lr
        waits = []
        for bucket in self._buckets:
            change = bucket.grads
            change[...] = self._shared[bucket]
            change -= bucket.master
            waits.append(self._replicas.start_sum(change, in_16_bits=True))

        for bucket, wait in zip(self._buckets, waits, strict=True):
            wait()
            change, momentum, master = bucket.grads, self._momentum[bucket], bucket.master
            change *= 1 / self._replicas.size
            momentum *= beta
            momentum += change
            master[...] = self._shared[bucket] - lr * (change + beta * momentum)
            if bucket.rounded is not None:
                bucket.rounded[...] = master
            kernels.clear(change)
        self._model.parameters.finish_update()
        self.is_in_round = False
