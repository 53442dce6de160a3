"""The update: clip the gradient, decide whether to skip the step, and apply each group's rule.

All of its state and all of its decisions stay on the device, so the host never waits for them.

It works on buckets (`_model/parameters.py`). A bucket is one module's parameters in a flat array:
`master` has the weights in fp32, `rounded` their 16-bit copy if the model computes in one, and
`owned` is the slice that this rank updates, which on one device is all of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._model.lora import is_frozen
from gpt2._model.model import Model
from gpt2._model.parameters import Bucket, ParameterGroup
from gpt2._model.spec import Spec
from gpt2._train.averaging import MovingAverage
from gpt2._train.muon import Muon, is_block_matrix
from gpt2.config import TrainConfig

_LOSS_SCALE_INTERVAL = 1000  # the fp16 loss scale doubles after this many clean updates in a row
_OUTLIER_WINDOW = 128  # the steps that an outlier is compared with, as in llm.c


def parameter_groups(config: TrainConfig) -> list[ParameterGroup]:
    """Which rule updates which parameters, and at what rate."""
    is_sharded, groups = bool(config.zero), []
    usual_rule = "adamw" if config.optimizer == "muon" else config.optimizer
    if config.lora_rank or config.freeze:
        groups.append(ParameterGroup(None, partial(is_frozen, config)))
    if config.optimizer == "muon":
        groups.append(ParameterGroup("muon", is_block_matrix, muon_factor(config), is_sharded))
    if config.embedding_lr_factor != 1:
        factor = config.embedding_lr_factor
        groups.append(ParameterGroup(usual_rule, _is_token_embedding, factor, is_sharded))
    return [*groups, ParameterGroup(usual_rule, is_sharded=is_sharded)]


def muon_factor(config: TrainConfig) -> float:
    """Muon's rate over AdamW's. Both follow one schedule."""
    if config.muon_lr is None or not config.lr:
        return config.muon_lr_factor
    return config.muon_lr / config.lr


def _is_token_embedding(spec: Spec) -> bool:
    return spec.name == "wte.weight"


class Rule(Protocol):
    """The optimizer of one parameter group, such as AdamW. It is built as `Rule(model, ...)`."""

    # Its state, such as Adam's moments, laid out like each bucket's `master` and saved by name.
    state: dict[str, dict[Bucket, Array]]

    def apply(self, lr_1: Array, plan_3: Array) -> None:
        """Update the weights.

        `plan_3` holds the factor that unscales and clips the gradient, and Adam's two bias
        corrections. A factor of 0 means that the update is skipped.
        """


class AdamW:
    """Adam with decoupled weight decay, as in PyTorch. The formula is in `kernels_ref/adamw.py`."""

    def __init__(self, model: Model, buckets: list[Bucket], config: TrainConfig) -> None:
        self.kernels, self.buckets, self.config = model.kernels, buckets, config
        self.m = model.parameters.zeros_like_masters(buckets)  # the gradient's running mean
        self.v = model.parameters.zeros_like_masters(buckets)  # and that of its square
        self.state = {"moment_m": self.m, "moment_v": self.v}

    def apply(self, lr_1: Array, plan_3: Array) -> None:
        config = self.config
        for bucket in self.buckets:
            self.kernels.adamw_update(
                bucket.master, bucket.rounded, self.m[bucket], self.v[bucket],
                bucket.grads[bucket.owned], lr_1, plan_3,
                decayed=bucket.within_owned(bucket.decayed).stop,
                beta1=config.beta1, beta2=config.beta2, eps=config.eps,
                weight_decay=config.weight_decay or 0.0,
            )  # fmt: skip


class Lamb(AdamW):
    """Adam's direction, scaled for each tensor by the norm of its weights over that direction's.

    The norms are those of the whole tensor, whichever ranks hold its parts.
    """

    def __init__(self, model: Model, buckets: list[Bucket], config: TrainConfig) -> None:
        super().__init__(model, buckets, config)  # it keeps the same two moments
        self.mesh, self.is_sharded = model.mesh, buckets[0].group.is_sharded

        # Each tensor has P partial sums for each of its two norms. P follows from the whole model,
        # so that it is the same on all ranks.
        places = [(bucket, spec, place) for bucket in buckets for spec, place in bucket.places()]
        largest = max(model.config.vocab_size, model.config.mlp_dim) * model.config.n_embd
        shape = len(places), 2, _partial_sums(largest, most=512)
        self.squares = self.kernels.zeros(shape, model.backend.full_dtype)

        self.owned_parts: list[tuple[Bucket, slice, Array, float]] = []
        for (bucket, spec, place), squares_2P in zip(places, self.squares, strict=True):
            part = bucket.within_owned(place)
            weight_decay = (config.weight_decay or 0.0) if spec.decays else 0.0
            if part.start < part.stop:
                self.owned_parts.append((bucket, part, squares_2P, weight_decay))

    def apply(self, lr_1: Array, plan_3: Array) -> None:
        config = self.config
        self.kernels.clear(self.squares)
        for bucket, part, squares_2P, weight_decay in self.owned_parts:
            self.kernels.lamb_moments(
                squares_2P, self.m[bucket][part], self.v[bucket][part],
                bucket.grads[bucket.owned][part], bucket.master[part], plan_3,
                beta1=config.beta1, beta2=config.beta2, eps=config.eps, weight_decay=weight_decay,
            )  # fmt: skip

        # A tensor that every rank has whole is counted several times, but in both norms alike.
        self.mesh.tensor.sum(self.squares)
        if self.is_sharded:
            self.mesh.data.sum(self.squares)

        for bucket, part, squares_2P, weight_decay in self.owned_parts:
            rounded = None if bucket.rounded is None else bucket.rounded[part]
            self.kernels.lamb_update(
                bucket.master[part], rounded, self.m[bucket][part], self.v[bucket][part],
                squares_2P, lr_1, plan_3, eps=config.eps, weight_decay=weight_decay,
            )  # fmt: skip


RULES: dict[str, Callable[[Model, list[Bucket], TrainConfig], Rule]] = {
    "adamw": AdamW,
    "lamb": Lamb,
    "muon": Muon,
}


class Status:
    """The few numbers that describe a step, on the device.

    The floats lie side by side in `array`, so that one copy brings them all to the host.
    """

    SIZE = 10

    def __init__(self, array: Array, scored_tokens_1: Array = None) -> None:
        self.array = array
        self.scored_tokens_1 = scored_tokens_1  # over all ranks
        self.grad_squares_1 = array[0:1]  # the sum of the squares of the gradient
        self.loss_1 = array[1:2]
        self.grad_norm_1 = array[2:3]
        self.dloss_1 = array[3:4]  # what backward starts from: the loss scale over the tokens
        self.loss_scale_1 = array[4:5]  # lifts small fp16 gradients above 0; in other types it is 1
        self.z_scores_2 = array[5:7]  # of the loss and of the gradient norm
        self.plan_3 = array[7:10]  # see `Rule.apply`

        # Views of adjacent fields, which one all-reduce or one launch takes together.
        self.grad_squares_and_loss_2 = array[0:2]
        self.loss_and_grad_norm_2 = array[1:3]


class Optimizer:
    """Updates a model's weights from the gradients in its buckets.

    `tokens` is the number of tokens in a step. It sets the first loss scale in fp16.
    """

    def __init__(self, model: Model, config: TrainConfig, tokens: int) -> None:
        backend, zeros = model.backend, model.kernels.zeros
        self.kernels, self.mesh, self.config = model.kernels, model.mesh, config
        self._parameters = model.parameters
        self.buckets, self._dtype = model.parameters.trained, backend.full_dtype

        self.rules: dict[ParameterGroup, Rule] = {}
        for group in model.parameters.groups:
            buckets = [bucket for bucket in self.buckets if bucket.group is group]
            if buckets and group.rule is not None:
                self.rules[group] = RULES[group.rule](model, buckets, config)
        self.average = MovingAverage(model, config.ema) if config.ema else None
        self._lrs = zeros((len(self.rules),), self._dtype)

        self.status = Status(zeros((Status.SIZE,), self._dtype), zeros((1,), "int32"))
        self._counters = zeros((3, 1), "int32")
        self.updates_1, self._clean_updates_1, self._outlier_steps_1 = self._counters
        self._outlier_window_2W = zeros((2, _OUTLIER_WINDOW), self._dtype)

        self._counted_grads = [part for part in map(self._counted_part, self.buckets) if len(part)]
        longest = max(map(len, self._counted_grads), default=1)
        rows = max(len(self._counted_grads), 1)
        self._partial_squares = zeros((rows, _partial_sums(longest, most=1024)), self._dtype)

        # The fp16 loss scale starts at 512 to 1,024 times the tokens. That undoes the mean over
        # tokens, and lifts the logits' gradients, which start near 1 / 50,257, well above fp16's
        # least normal number, 1 / 16,384. The matrix units of AMD's MI250X take any less as 0.
        self.scales_loss = backend.dtype == "float16"
        self.set_loss_scale(2.0 ** (tokens.bit_length() + 9) if self.scales_loss else 1.0)

    def update(self) -> None:
        """Clip and apply the gradients, unless they or the loss are not finite, or are outliers."""
        kernels, config, status = self.kernels, self.config, self.status

        # Each rank sums a part of the squares. All get the total, so they clip and skip alike.
        for partials_P, grads in zip(self._partial_squares, self._counted_grads, strict=False):
            kernels.sum_squares(partials_P, grads)
        kernels.total(status.grad_squares_1, self._partial_squares.reshape(-1))
        self.mesh.everyone.sum(status.grad_squares_and_loss_2)

        kernels.plan_update(
            status.plan_3, status.grad_norm_1, self.updates_1,
            status.grad_squares_1, status.loss_1, status.loss_scale_1,
            max_norm=config.grad_clip, beta1=config.beta1, beta2=config.beta2,
        )  # fmt: skip
        # This comes first, so that skipping an outlier does not lower the scale.
        if self.scales_loss:
            kernels.adjust_loss_scale(
                status.loss_scale_1, self._clean_updates_1, status.plan_3,
                interval=_LOSS_SCALE_INTERVAL,
            )  # fmt: skip
        if config.skip_loss_z or config.skip_grad_z:
            kernels.skip_outliers(
                status.plan_3, status.z_scores_2, self._outlier_window_2W, self._outlier_steps_1,
                status.loss_and_grad_norm_2,
                loss_limit=config.skip_loss_z, norm_limit=config.skip_grad_z,
            )  # fmt: skip

        for index, rule in enumerate(self.rules.values()):
            rule.apply(self._lrs[index : index + 1], status.plan_3)
        self._parameters.finish_update()

    def _counted_part(self, bucket: Bucket) -> Array:
        """The gradients that this rank adds to the norm, so that each parameter counts once."""
        share = self.mesh.data.own(len(bucket.grads))
        if bucket.is_copy:
            return bucket.grads[:0]
        if self.mesh.tensor.rank > 0:  # rank 0 counts the tensors that all ranks have whole
            return bucket.grads[share.start : min(share.stop, bucket.divided.stop)]
        return bucket.grads[share]

    def set_lr(self, lr: float) -> None:
        with np.errstate(over="ignore"):  # an absurd rate becomes infinite, and the run diverges
            lrs = np.array([lr * group.lr_factor for group in self.rules], self._dtype)
        self.kernels.upload(self._lrs, lrs)

    def set_loss_scale(self, scale: float) -> None:
        self.kernels.upload(self.status.loss_scale_1, np.array([scale], self._dtype))

    def state(self) -> dict[str, dict[Bucket, Array]]:
        """The state of all the rules and of any moving average, by name and by bucket."""
        merged: dict[str, dict[Bucket, Array]] = dict(self.average.state) if self.average else {}
        for rule in self.rules.values():
            for name, arrays in rule.state.items():
                merged.setdefault(name, {}).update(arrays)
        return merged

    def counters(self) -> dict[str, Any]:
        """The optimizer's scalars, which a checkpoint stores beside its state."""
        download = self.kernels.download
        updates, clean_updates, outlier_steps = download(self._counters).ravel().tolist()
        return {
            "updates": updates,  # Adam's t
            "loss_scale": download(self.status.loss_scale_1).item() if self.scales_loss else None,
            "clean_updates": clean_updates,  # since the loss scale last changed
            "outlier_window": download(self._outlier_window_2W).tolist(),
            "outlier_steps": outlier_steps,  # how many steps have entered that window
        }

    def set_counters(self, saved: dict[str, Any]) -> None:
        counts = [[saved["updates"]], [saved["clean_updates"]], [saved["outlier_steps"]]]
        self.kernels.upload(self._counters, np.array(counts, np.int32))
        self.kernels.upload(self._outlier_window_2W, np.array(saved["outlier_window"], self._dtype))
        if self.scales_loss and saved["loss_scale"] is not None:
            self.set_loss_scale(saved["loss_scale"])


@dataclass(frozen=True)
class UpdateReport:
    """A step's loss and gradient norm, and whether its update was applied, on the host."""

    loss: float
    grad_norm: float
    loss_scale: float  # for the next step
    applied: bool  # False if the loss or the gradient was not finite, or was an outlier
    loss_z: float  # the z-scores are 0 unless outliers are skipped and their window is full
    grad_norm_z: float

    @staticmethod
    def of(values: NDArray[Any]) -> "UpdateReport":
        """Read a host copy of `Status.array`."""
        status = Status(values)
        loss_z, grad_norm_z = status.z_scores_2.tolist()
        return UpdateReport(
            loss=status.loss_1.item(),
            grad_norm=status.grad_norm_1.item(),
            loss_scale=status.loss_scale_1.item(),
            applied=bool(status.plan_3[0] != 0),
            loss_z=loss_z,
            grad_norm_z=grad_norm_z,
        )


def _partial_sums(elements: int, most: int) -> int:
    """How many GPU programs share a sum of this many elements. `most` fills the largest GPU."""
    return min(4 * math.ceil(elements / 16384), most)
