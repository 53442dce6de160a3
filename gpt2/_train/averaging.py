"""`--ema`: an exponential moving average of the weights, which is less noisy than the latest ones.

The steps go on from the latest weights. Everything else uses the average: validation, samples, and
the model in a checkpoint. The model has room for one of the two, so they trade places.
"""

import numpy as np

from gpt2._backend.interface import Array
from gpt2._model.model import Model


class MovingAverage:
    """Keeps the average beside the latest weights. All ranks make the same calls."""

    def __init__(self, model: Model, decay: float) -> None:
        self._kernels, self._parameters, self._decay = model.kernels, model.parameters, decay
        self._dtype, buckets = model.backend.full_dtype, model.parameters.trained
        self._aside = model.parameters.zeros_like_masters(buckets)  # the set not in the model
        self._is_in_model = True
        self.state = {"unaveraged": self._aside}  # a checkpoint's model is the average
        largest = max((len(bucket.master) for bucket in buckets), default=0)
        self._scratch = self._kernels.zeros((largest,), self._dtype)
        self._share_1 = self._kernels.zeros((1,), self._dtype)

    def start(self) -> None:
        """Before the first step, the average is the weights that have been loaded."""
        for bucket, aside in self._aside.items():
            aside[...] = bucket.master

    def put_in_model(self, is_wanted: bool) -> None:
        """Give the model the average, or else the latest weights."""
        if is_wanted == self._is_in_model:
            return
        self._parameters.wait_for(*(bucket.module for bucket in self._aside))
        for bucket, aside in self._aside.items():
            scratch = self._scratch[: len(aside)]
            scratch[...] = aside
            aside[...] = bucket.master
            bucket.master[...] = scratch
            if bucket.rounded is not None:
                bucket.rounded[...] = scratch
        self._parameters.finish_update()
        self._is_in_model = is_wanted

    def update(self, step: int, plan_3: Array) -> None:
        """average = (1 - share) * average + share * weights, unless the plan skips this step."""
        # The divisor is Adam's bias correction, which keeps the starting weights out.
        share = (1 - self._decay) / (1 - self._decay**step)
        self._kernels.upload(self._share_1, np.array([share], self._dtype))
        for bucket, average in self._aside.items():
            # This kernel computes w = (1 - lr * weight_decay) * w - lr * scale * direction.
            self._kernels.muon_update(
                average, None, bucket.master, self._share_1, plan_3, scale=-1.0, weight_decay=1.0
            )
