"""Estimating how long a run takes, from its arithmetic and this machine's speed.

The unit is *work*: the FLOPs that large matrix products would get done in the same time, with the
compiled kernels in bf16.
"""

import dataclasses
import functools

from gpt2._backend import hardware
from gpt2._backend.choice import Backend
from gpt2._model.architecture import ModelConfig
from gpt2._model.transformer import flops_per_token, parameter_count
from gpt2._run.plan import RunPlan
from gpt2.config import TrainConfig

# Measured on CPUs, a step gets 0.9 * width / (width + 170) of the speed of a large product. The
# narrower a model is, the more of its time goes to norms, activations and small products.
_BEST_SHARE, _HALF_SPEED_WIDTH = 0.9, 170
# The faster the products are beside the rest, the wider a model must be to get half their speed.
# The figure for int8 follows from that of bf16, whose products take twice as long.
_HALF_SPEED_WIDTHS = {("cpu", "float32"): 60, ("cpu", "int16"): 85, ("cpu", "int8"): 400}
_HALF_SPEED_WIDTHS |= {("numpy", "float32"): 260}
_GPUS_SHARE = 0.7  # of the speed that these formulas give: so it is for `d12` on an H200
_UPDATE_WORK = 400  # for each parameter: an update is limited by memory, and not by arithmetic
_NEWTON_SCHULZ_FLOPS = 27  # for each parameter of a block, times the width


def work_per_second(backend: Backend, width: int) -> float:
    """For a model of about this width, from a known card's peak or else a timed product."""
    is_for_another_machine = not backend.is_on_host and backend.name != "triton"
    dtype = "float32" if is_for_another_machine else backend.dtype
    speed = backend.peak_flops or _product_flops(dataclasses.replace(backend, dtype=dtype))
    kind = dtype if backend.products == "float" else backend.products
    half_speed_width = _HALF_SPEED_WIDTHS.get((backend.name, kind), _HALF_SPEED_WIDTH)
    return speed * (width + _HALF_SPEED_WIDTH) / (width + half_speed_width)


@functools.cache
def _product_flops(backend: Backend) -> float:
    with backend.rounding(backend.products):
        return hardware.product_flops(backend.kernels, backend.dtype)


def work_of_a_step(model: ModelConfig, config: TrainConfig, seq_len: int, tokens: int) -> float:
    """The work of a step of so many tokens."""
    flops, parameters = float(flops_per_token(model, seq_len) * tokens), parameter_count(model)
    if config.lora_rank:  # frozen weights need neither a gradient nor an update
        flops, parameters = flops * 2 / 3, 0
    if config.recompute == "block":
        flops *= 4 / 3
    if config.optimizer == "muon":
        flops += _NEWTON_SCHULZ_FLOPS * model.n_embd * 12 * model.n_layer * model.n_embd**2
    share = _BEST_SHARE * model.n_embd / (model.n_embd + _HALF_SPEED_WIDTH)
    return flops / share + _UPDATE_WORK * parameters


def seconds_of_a_step(plan: RunPlan) -> float:
    settings, model = plan.settings, plan.architecture
    work = work_of_a_step(model, settings, settings.seq_len, plan.tokens_per_step)
    speed = work_per_second(plan.backend, model.n_embd) * plan.mesh.everyone.size
    return work / speed / (_GPUS_SHARE if plan.backend.peak_flops else 1)


def in_words(seconds: float) -> str:
    """A rounded duration, as in "40 seconds" and "2.5 hours"."""
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{float(f'{seconds / size:.2g}'):,g} {unit}"
    return f"{max(round(seconds), 2)} seconds"
