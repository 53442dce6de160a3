"""Warnings for settings that the user has given, and that do nothing in this run."""

import logging
from collections.abc import Sequence

from gpt2._config_files import warn_of_short_rows
from gpt2._model.architecture import INITIALISATION, ROTARY_SCALING
from gpt2._run.plan import RunPlan
from gpt2._settings import flag
from gpt2.config import ModelOptions, TrainConfig

log = logging.getLogger(__name__)

_FOR_TEXT = ("text_field", "document_separator", "token_dtype", "split", "cache_limit")


def warn_of_idle_flags(plan: RunPlan) -> None:
    """For a new run. Those about reading files are left to the opener, which knows the files."""
    given, settings, model = plan.config, plan.settings, plan.architecture
    if settings.dpo_beta and plan.additions.has_dropout:
        log.warning("Dropout adds noise to DPO's margins, so DPO is usually run without it.")
    is_partial, has_muon = settings.lora_rank or settings.freeze, settings.optimizer == "muon"
    # Each row has a condition, the flags that do nothing under it, and that condition in words.
    table: list[tuple[object, Sequence[str], str]] = [
        (plan.source.weights, [*INITIALISATION, "vocab_multiple"], "the model is already trained"),
        (
            not model.rotary_fraction,
            ["rotary_base", "sliding_rotary_base", "rotary_pattern", "rotary_scaling"],
            "positions are learned unless --rotary-fraction is given",
        ),
        (model.rotary_scaling == 1, ROTARY_SCALING, "--rotary-scaling is 1"),
        (not model.sliding_window, ["window_pattern", "sliding_rotary_base"], "no window slides"),
        (not is_partial, ["frozen_dtype"], "no weight is frozen without --lora-rank or --freeze"),
        (model.mlp == "swiglu", ["gelu"], "the MLP's activation is swiglu"),
        (
            settings.lr_schedule == "constant",
            ["warmup_steps", "decay_steps"],
            "the learning rate is constant",
        ),
        (
            given.total_batch_size,
            ["micro_batches"],
            "--total-batch-size decides how many there are",
        ),
        (plan.pace, ["decay_steps"], "with --minutes the rate falls until the time is up"),
        (given.val_tokens, ["val_steps"], "--val-tokens is given too"),
        (not settings.val_every, ["val_data", "hellaswag"], "--val-every is 0"),
        (not settings.hellaswag, ["hellaswag_data"], "--hellaswag is not given"),
        (not settings.lora_rank, ["lora_alpha", "lora_targets"], "--lora-rank is not given"),
        (settings.lora_rank, ["embedding_lr_factor"], "LoRA freezes the embedding"),
        (settings.local_steps, ["reduce_dtype"], "with --local-steps no gradients are sent"),
        (
            settings.local_steps and "zero" not in plan.source.recipe.others,
            ["zero"],
            "with --local-steps each rank has an optimizer of its own",
        ),
        (not settings.local_steps, ["outer_lr", "outer_momentum"], "--local-steps is not given"),
        (plan.examples, _FOR_TEXT, "the data is questions and answers"),
        (given.muon_lr is not None, ["muon_lr_factor"], "--muon-lr is given too"),
        (not has_muon, ["muon_lr", "muon_lr_factor", "muon_momentum"], "--optimizer is not muon"),
        (
            plan.backend.name != "triton",
            ["self_check"],
            "it checks the Triton kernels, which this run does not use",
        ),
    ]
    reasons = {name: reason for holds, names, reason in table if holds for name in names}
    for name, reason in reasons.items():
        usual = getattr(TrainConfig, name), getattr(ModelOptions, name, None)
        if getattr(given, name) and getattr(given, name) not in usual:
            log.warning("%s has no effect: %s.", flag(name), reason)

    if given.context and not given.seq_len and settings.seq_len < model.context:
        warn_of_short_rows(settings.seq_len)
    is_resized = given.vocab_size is not None and plan.source.weights is None
    if is_resized and plan.tokenizer.name == "byte" and model.vocab_size > 384:
        log.warning(
            "The byte tokenizer has 257 tokens, so text will use no more of the model's %s. "
            "`gpt2 tokenizer` makes a tokenizer of that size.", f"{model.vocab_size:,}",
        )  # fmt: skip
