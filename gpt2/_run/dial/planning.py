"""Planning a run that has `--minutes`. The plan has ordinary settings, and no longer the minutes.

The formulas of `rule.py` size the model, from the speed of a matrix product and the amount of text.
Then a few steps of that model are timed, which settles how many there is time for. All timing ends
before the run begins, so the same settings always give the same bits.
"""

import dataclasses
import math
import shlex
from typing import Any

from gpt2._data.files.datasets import DATASETS
from gpt2._data.source import BatchSource
from gpt2._data.tokens.feed import open_inputs
from gpt2._data.tokens.new_tokenizer import sample_of
from gpt2._data.tokens.opener import Opener, without_notices
from gpt2._formats.checkpoint import Checkpoint
from gpt2._io.background import Watcher
from gpt2._model.presets import PRESETS
from gpt2._ranks.world import World
from gpt2._run import duration, layout
from gpt2._run.batches import open_batches, opener_for
from gpt2._run.dial import rule, timing
from gpt2._run.kinds import kind_of_run
from gpt2._run.plan import RunPlan, plan_run
from gpt2._settings import as_flags, given_in
from gpt2._tokenizer.tokenizers import ByteTokenizer, open_tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError

_USUAL_WIDTH = 100  # for the speed, which is needed before the model has been chosen
_FINE_TUNING_EPOCHS = 3
# A validation scores at most this share of the tokens that the run trains on.
_USUALLY_VALIDATED, _LAST_VALIDATED = 0.1, 0.3
_PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
_WORK_TO_FINE_TUNE = 2e13  # some twenty steps of that model
_WORK_TO_RIVAL = 1e19  # about that of GPT-2's own size on FineWeb


def plan_with_dial(
    config: TrainConfig,
    checkpoint: Checkpoint | None = None,
    *,
    world: World | None = None,
    dry: bool = False,
    opens_data: bool = True,
    watcher: Watcher | None = None,
) -> RunPlan:
    """`plan_run`, for a config that may have `minutes`. A `dry` plan estimates a step's time."""
    if config.minutes is None:
        return plan_run(
            config, checkpoint, world=world, dry=dry, opens_data=opens_data, watcher=watcher
        )
    world, clock = world or World(), timing.Clock(60 * config.minutes)
    given = {name: value for name, value in given_in(config).items() if name != "minutes"}
    with clock.excusing_compilation():
        backend = layout.backend_for(config, world, dry, None)
        speed = min(world.gather(duration.work_per_second(backend, _USUAL_WIDTH)))
    speed *= config.world_size or world.size

    budget, chosen = None, given
    if config.model in PRESETS and kind_of_run(config) == "text":
        chosen = _settings_that_are_implied(config, given) | given
        text_bytes, characters = _measure_text(config, chosen.get("tokenizer"), watcher)
        work = speed * world.broadcast(clock.seconds_for_steps())
        budget = rule.Budget(work, text_bytes, characters)
        chosen = rule.sizes(budget, chosen)
    chosen = chosen | {"steps": 1}
    plan = plan_run(_config_of(chosen), world=world, dry=dry, watcher=watcher, backend=backend)
    if plan.shortfall and not dry:
        raise UserError(plan.shortfall)
    with without_notices(), opener_for(plan, watcher) as opener:
        plan, batches = open_batches(plan, opener, None)
        if dry:
            step_seconds = duration.seconds_of_a_step(plan)
        else:
            batches.check()
            step_seconds = timing.time_a_step(plan, batches, clock)
        if plan.settings.dpo_beta:  # the starting model scores each pair first
            step_seconds *= 1.5
        length = world.broadcast(_length(plan, batches, clock, step_seconds))
        most_epochs = rule.MOST_EPOCHS if budget else _FINE_TUNING_EPOCHS
        steps_per_epoch = _steps_per_epoch(plan, batches, length["steps"])

    steps = min(length["steps"], math.ceil(most_epochs * steps_per_epoch))
    epochs = steps / steps_per_epoch
    notes = [
        f"a step {'should take' if dry else 'takes'} {step_seconds:.2g} seconds, so {steps:,} of "
        f"them take {duration.in_words(steps * step_seconds)}, and make {epochs:.2g} epochs"
    ]
    if steps < length["steps"]:
        notes.append(
            f"the data is too small to use the time: after {most_epochs} epochs the model would "
            "only learn it by heart, so the run ends early"
        )
    elif clock.is_late:
        notes.append("starting has used most of the time, so the run will take longer")
    later = length | {"steps": steps}
    if budget:
        sizes = plan.architecture.n_embd, plan.settings.total_batch_size
        later |= rule.rates(budget, chosen, *sizes, steps, epochs)
        notes = [*_reasons(budget, later), *notes]
    plan = plan.with_settings(**later)
    if config.model in PRESETS:
        notes += _advice_on_fine_tuning(budget)
    notes.append(f"to repeat this run exactly: {_command(plan, chosen | later)}")
    return dataclasses.replace(plan, notes=notes)


def _reasons(budget: rule.Budget, rates: rule.Choices) -> list[str]:
    lines = [
        f"the vocabulary, sizes and rates below suit {_megabytes(budget.text_bytes)} of text, and "
        f"the {budget.work:.1e} FLOPs that this machine has time for"
    ]
    if budget.nanochats_share > 0.1:
        lines.append("at this size they lean on nanochat's published rules, which we have not run")
    if "ema" in rates:
        lines.append("the text is read many times, so the weights decay strongly, and are averaged")
    return lines


def _advice_on_fine_tuning(budget: rule.Budget | None) -> list[str]:
    """For a model that starts from random weights. It has no budget if the data is examples."""
    if budget is None:
        return [
            "a model that starts from random weights can learn little from questions and answers: "
            f"add --model {_PRETRAINED}-Instruct (270 MB)"
        ]
    if budget.work > _WORK_TO_FINE_TUNE and budget.useful_work < _WORK_TO_RIVAL:
        return [
            "for English or code, fine-tuning would give a better model in the same time: "
            f"add --model {_PRETRAINED} (270 MB)"
        ]
    return []


def _config_of(settings: dict[str, Any]) -> TrainConfig:
    return TrainConfig(**settings, stated=frozenset(settings))


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e6:.2g} MB"


def _settings_that_are_implied(config: TrainConfig, given: rule.Choices) -> rule.Choices:
    """A preset that the user names brings its tokens and rows, and a named dataset its tokens."""
    implied: rule.Choices = {}
    if "model" in given:
        preset = PRESETS[config.model]
        context = config.context or preset.recipe.seq_len or preset.config.context
        implied = {"tokenizer": preset.tokenizer, "seq_len": context}
    for name in config.data:
        if name in DATASETS and DATASETS[name].tokenizer:
            implied["tokenizer"] = DATASETS[name].tokenizer
    if config.new_tokenizer:
        implied.pop("tokenizer", None)
    return implied


def _measure_text(
    config: TrainConfig, tokenizer_name: str | None, watcher: Watcher | None
) -> tuple[float, int]:
    """About how many bytes the text has, and its common characters, from its first shards."""
    tokenizer = open_tokenizer(tokenizer_name) if tokenizer_name else ByteTokenizer()
    sizes, sample = [], ""
    with without_notices(), Opener(tokenizer, 2**32, config, watcher) as opener:
        inputs = open_inputs(opener, config)
        for whole, _ in inputs:
            sizes += whole.sizes()
            if tokenizer_name is None and all(source.is_text for source in whole.sources):
                sample += "".join(sample_of(whole, rule.SAMPLE_BYTES / len(inputs)))
    known = sum(size.tokens for size in sizes if size.is_exact)
    guessed = sum(size.tokens for size in sizes if not size.is_exact)  # at four bytes a token
    text_bytes = known * rule.bytes_per_token(tokenizer.vocab_size) + 4 * guessed
    return max(text_bytes, 1), rule.common_characters(sample)


def _length(
    plan: RunPlan, batches: BatchSource, clock: timing.Clock, step_seconds: float
) -> rule.Choices:
    """The steps that there is time for, and the sizes of the validations that go with them."""
    steps = clock.seconds_for_steps(timing.seconds_around_the_steps(plan)) / step_seconds
    sizes = {}
    if plan.settings.val_every:
        sizes = _validation_sizes(plan, steps)
        batches.plan = dataclasses.replace(batches.plan, **sizes)
        usual, last = (timing.validation_in_steps(plan, batches, x) for x in (False, True))
        every = plan.config.val_every or max(steps / 4, 10)
        left = min((steps - last) / (1 + usual / every), steps - last - usual)
        steps = max(left, timing.LEAST_SHARE * steps)
    # With a multiple of four, the fourth validation is also the last.
    return {"steps": max(round(steps), 1) if steps < 40 else 4 * round(steps / 4)} | sizes


def _validation_sizes(plan: RunPlan, steps: float) -> rule.Choices:
    """Limits that keep a short run from spending its time on validations."""
    config, settings, sizes = plan.config, plan.settings, {}
    if config.val_tokens or config.val_steps:
        return {}
    if config.whole_val_tokens is None and settings.whole_val_tokens:
        sizes["whole_val_tokens"] = math.ceil(_LAST_VALIDATED * steps) * settings.total_batch_size
    tokens = math.ceil(_USUALLY_VALIDATED * steps) * settings.total_batch_size
    if tokens < settings.val_tokens:
        sizes["val_tokens"] = tokens
    return sizes


def _steps_per_epoch(plan: RunPlan, batches: BatchSource, steps: int) -> float:
    """It is exact wherever the run would reach the end of its data."""
    rows = batches.rows_per_epoch_roughly()
    if steps * plan.rows_per_step > rows:
        rows = batches.rows_per_epoch()
    return max(rows, 1) / plan.rows_per_step


def _command(plan: RunPlan, settings: dict[str, Any]) -> str:
    """The command for the same run, with all that followed from this machine spelt out."""
    by_machine = {"kernels": plan.backend.name, "dtype": plan.backend.dtype}
    flags = settings | by_machine | {"batch_size": plan.settings.batch_size}
    flags = {
        name: value for name, value in flags.items() if name not in ("out", "resume", "overwrite")
    }
    return f"python -m gpt2.train {shlex.join(as_flags(flags))}"
