"""More minutes for a model of ours: `--resume --minutes M`, and `--model RUN --minutes M`.

The model goes on as a run with all the time at once would have, from the rate that this would have
had by now. But if the new time suits a much larger model, the run begins again with that.
"""

import json
import math

from gpt2._formats.sources import ModelSource
from gpt2._model.presets import PRESETS
from gpt2._run.dial_rule import Budget, Choices
from gpt2._run.duration import work_of_a_step
from gpt2._settings import LENGTHS, OnResume, given_in, settings_of, values_of
from gpt2.config import TrainConfig

# The loss falls by about 2.5% with each doubling of the work. So beginning again with twice the
# work that is done ends 1.5% above a run that had both at once, and going on would end no lower.
_OUTGROWING_WORK = 2

_LEAST_STEPS = 100  # a model's own batch shrinks, if the time has no room for so many
_LEAST_RATE = 0.1  # of a run's peak
_KEPT = (
    "optimizer", "lr_schedule", "final_lr_frac", "weight_decay", "embedding_lr_factor",
    "muon_lr_factor", "muon_momentum", "beta1", "beta2", "eps", "grad_clip", "ema", "recut",
    "dropout", "attention_dropout", "seq_len", "lora_rank", "lora_alpha", "lora_targets", "freeze",
)  # fmt: skip


def _settings_of(source: ModelSource) -> TrainConfig:
    known = source.settings.keys() & {*_KEPT, "total_batch_size"}
    return TrainConfig(**{name: source.settings[name] for name in known})


def _work_of_a_step(source: ModelSource) -> float:
    own = _settings_of(source)
    return work_of_a_step(source.config, own, own.seq_len or 1, own.total_batch_size or 1)


def _work_done(source: ModelSource) -> float:
    return source.steps_done * _work_of_a_step(source)


def is_outgrown(source: ModelSource, budget: Budget, sizes: Choices) -> bool:
    """Whether a new model of these sizes, which suit the new time, would end better."""
    is_larger = sizes["n_layer"] > source.config.n_layer or sizes["n_embd"] > source.config.n_embd
    return is_larger and budget.useful_work > _OUTGROWING_WORK * _work_done(source)


def is_from_scratch(source: ModelSource) -> bool:
    return source.settings.get("model") in PRESETS


def settings_to_begin_again(config: TrainConfig, source: ModelSource) -> Choices | None:
    """What the user has asked for, then and now. None unless `--minutes` sized the model."""
    is_other_work = config.lora_rank or config.freeze or (config.data and not config.resume)
    if source.given_to_minutes is None or is_other_work:
        return None
    if config.resume and config.model == source.settings["model"]:  # it has the run's own settings
        now = json.loads(json.dumps(values_of(config)))
        changed = {name for name, value in now.items() if value != source.settings.get(name)}
        given = {name: getattr(config, name) for name in changed | {*source.given_to_minutes}}
    else:
        declared = [settings_of(TrainConfig)[name] for name in source.given_to_minutes]
        portable = [x for x in declared if x.section != "hardware"]
        lasting = [x.name for x in portable if x.on_resume is not OnResume.FORGET]
        given = {name: source.settings[name] for name in lasting} | given_in(config)
    return {name: value for name, value in given.items() if name not in ("model", *LENGTHS)}


def settings_to_keep(source: ModelSource, work: float, given: Choices) -> Choices:
    """How the model has learnt so far, for a new run with this much work, under what is `given`."""
    own = _settings_of(source)
    if given.get("lora_rank", own.lora_rank) != own.lora_rank or "optimizer" in given:
        return given  # then its rates would not suit
    kept = {name: x for name, x in source.settings.items() if name in _KEPT and x is not None}
    factor = max(work / (work + _work_done(source)), _LEAST_RATE)
    if not given.keys() & {"total_batch_size", "batch_size", "micro_batches", "seq_len"}:
        rows = (own.total_batch_size or 1) // kept["seq_len"]
        fewer = max(int(rows * min(work / _work_of_a_step(source) / _LEAST_STEPS, 1)), 1)
        kept["total_batch_size"] = fewer * kept["seq_len"]
        factor *= math.sqrt(fewer / rows)
    for name in ("lr", "muon_lr"):
        if source.settings.get(name):
            kept[name] = float(f"{source.settings[name] * factor:.2g}")
    if given.get("local_steps"):
        kept.pop("ema", None)
    # With the same seed, a text that is read only in part would give the same rows again.
    return kept | {"seed": source.settings["seed"] + 1, "warmup_steps": 10} | given
