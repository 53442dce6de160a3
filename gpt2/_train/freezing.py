"""Which weights a run trains: `--freeze`, and LoRA's flags."""

import logging

from gpt2._formats import peft
from gpt2._formats.sources import ModelSource
from gpt2._model.architecture import ModelConfig
from gpt2._model.lora import Lora, is_frozen, is_named, is_named_by_freeze, parts_of
from gpt2._model.transformer import specs
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


def check_freezing(config: TrainConfig, model: ModelConfig) -> None:
    weights = specs(model)
    for pattern in config.freeze:
        if not any(is_named(spec.name, pattern) for spec in weights):
            last = model.n_layer - 1
            raise UserError(
                f"--freeze {pattern} matches no weight. They have names such as wte.weight, "
                f"h.0.attn.c_attn.weight, h.{last}.mlp.c_proj.weight and ln_f.weight, and a "
                "pattern may be such as wte, 'h.[0-5]' or '*.mlp'"
            )
    if not config.lora_rank and all(is_frozen(config, spec) for spec in weights):
        raise UserError("--freeze matches every weight, so there is nothing to train")


def lora_for(config: TrainConfig, model: ModelConfig, source: ModelSource) -> Lora | None:
    """The adapters that the flags ask for. The source's own are the default, at the same rank."""
    if not config.lora_rank:
        return None
    if config.lora_rank > model.n_embd:
        raise UserError(f"--lora-rank must be at most the model's width of {model.n_embd}")
    earlier = source.lora if source.lora and source.lora.rank == config.lora_rank else None
    if earlier is not None and not config.lora_targets:
        targets = earlier.targets
    else:
        targets = peft.parts_named(config.lora_targets, model)
    for weight in specs(model):
        if is_named_by_freeze(config, weight):
            targets -= {part.name for part in parts_of(weight, model)}
    if not targets:
        raise UserError(
            "--freeze matches every layer of --lora-targets, so nothing would be trained"
        )
    alpha = config.lora_alpha or (earlier.alpha if earlier else config.lora_rank)
    lora = Lora(config.lora_rank, alpha, targets, earlier.tokens if earlier else ())
    if source.lora not in (None, lora):
        log.info("%s has other adapters. They are merged in, and new ones start.", config.model)
    return lora
