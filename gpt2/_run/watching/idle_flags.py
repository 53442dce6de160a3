"""Warnings for settings that the user has given, and that do nothing in this run."""

import logging

from gpt2._config_files import warn_of_short_rows
from gpt2._model.architecture import INITIALISATION, ROTARY_SCALING
from gpt2._run.plan import RunPlan
from gpt2._settings import flag
from gpt2.config import TrainConfig

log = logging.getLogger(__name__)


def warn_of_idle_flags(plan: RunPlan) -> None:
    """For a new run. Those about reading files are left to the opener, which knows the files."""
    given, settings, model = plan.config, plan.settings, plan.architecture
    if settings.dpo_beta and plan.additions.has_dropout:
        log.warning("Dropout adds noise to DPO's margins, so DPO is usually run without it.")
    reasons = {}
    if plan.source.weights is not None:
        for name in (*INITIALISATION, "vocab_multiple"):
            reasons[name] = "the model is already trained"
    if not model.rotary_fraction:
        for name in ("rotary_base", "sliding_rotary_base", "rotary_pattern", "rotary_scaling"):
            reasons[name] = "positions are learned unless --rotary-fraction is given"
    if model.rotary_scaling == 1:
        reasons |= dict.fromkeys(ROTARY_SCALING, "--rotary-scaling is 1")
    if model.sliding_window is None:
        reasons["window_pattern"] = reasons["sliding_rotary_base"] = "no window slides"
    if not (settings.lora_rank or settings.freeze):
        reasons["frozen_dtype"] = "no weight is frozen without --lora-rank or --freeze"
    if model.mlp == "swiglu":
        reasons["gelu"] = f"the MLP's activation is {model.mlp}"
    if settings.lr_schedule == "constant":
        reasons["warmup_steps"] = reasons["decay_steps"] = "the learning rate is constant"
    if given.total_batch_size is not None:
        reasons["micro_batches"] = "--total-batch-size decides how many there are"
    if given.val_tokens is not None:
        reasons["val_steps"] = "--val-tokens is given too"
    if not settings.val_every:
        reasons["val_data"] = reasons["hellaswag"] = "--val-every is 0"
    if not settings.hellaswag:
        reasons["hellaswag_data"] = "--hellaswag is not given"
    if not settings.lora_rank:
        reasons["lora_alpha"] = reasons["lora_targets"] = "--lora-rank is not given"
    else:
        reasons["embedding_lr_factor"] = "LoRA freezes the embedding"
    if settings.local_steps:
        reasons["reduce_dtype"] = "with --local-steps no gradients are sent"
        if "zero" not in plan.source.recipe.others:
            reasons["zero"] = "with --local-steps each rank has an optimizer of its own"
    else:
        reasons["outer_lr"] = reasons["outer_momentum"] = "--local-steps is not given"
    reasons |= dict.fromkeys(plan.kind.idle_flags, "the data is questions and answers")
    if given.muon_lr is not None:
        reasons["muon_lr_factor"] = "--muon-lr is given too"
    if settings.optimizer != "muon":
        for name in ("muon_lr", "muon_lr_factor", "muon_momentum"):
            reasons[name] = "--optimizer is not muon"
    if plan.backend.name != "triton":
        reasons["self_check"] = "it checks the Triton kernels, which this run does not use"
    for name, reason in reasons.items():
        if getattr(given, name) and getattr(given, name) != getattr(TrainConfig, name):
            log.warning("%s has no effect: %s.", flag(name), reason)

    if given.context and not given.seq_len and settings.seq_len < model.context:
        warn_of_short_rows(settings.seq_len)
    is_resized = given.vocab_size is not None and plan.source.weights is None
    if is_resized and plan.tokenizer.name == "byte" and model.vocab_size > 384:
        log.warning(
            "The byte tokenizer has 257 tokens, so text will use no more of the model's %s. "
            "`gpt2 tokenizer` makes a tokenizer of that size.", f"{model.vocab_size:,}",
        )  # fmt: skip
