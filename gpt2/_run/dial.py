"""Planning a run that has `--minutes`. The plan has ordinary settings, and no longer the minutes.

The formulas of `dial_rule.py` size the model, from the speed of a product and the amount of text.
Then a few steps of that model are timed, which settles how many there is time for. All timing ends
before the run begins, so the same settings always give the same bits.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

from gpt2._data.files.datasets import DATASETS
from gpt2._data.source import BatchSource
from gpt2._data.tokens.holding_out import inputs_of
from gpt2._data.tokens.new_tokenizer import sample_of
from gpt2._data.tokens.opener import Opener
from gpt2._formats.checkpoint import Checkpoint
from gpt2._model.presets import PRESETS
from gpt2._model.transformer import parameter_count
from gpt2._ranks.world import World
from gpt2._run import dial_rule as rule
from gpt2._run import duration, layout
from gpt2._run.checkpoints.output import Output
from gpt2._run.kinds import kind_of_run
from gpt2._run.plan import RunPlan, open_batches, plan_run
from gpt2._run.run import Run, StartingPoint
from gpt2._settings import as_typed_flags, given_in
from gpt2._tokenizer.tokenizers import ByteTokenizer, open_tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError

_PYTHON_SECONDS = 1.0  # to start the interpreter, import the modules, and exit
_LOADING_SECONDS = 2.0  # for kernels that are already compiled; any more is put down to compiling
LEAST_SHARE = 0.25  # of the time goes to the steps, however long the start has taken
_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.05, 30.0

# Measured on two cores with a solid-state disk, for each parameter: loading it and writing two
# samples with it, and saving it with the optimizer's state.
_SECONDS_TO_USE, _SECONDS_TO_SAVE = 3e-8, 3e-8


class Clock:
    """The time that a command has left."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds - _PYTHON_SECONDS
        self.is_late = False

    def seconds_for_steps(self, other_seconds: float = 0.0) -> float:
        left = self._deadline - time.monotonic() - other_seconds
        self.is_late = left < LEAST_SHARE * self.seconds
        return max(left, LEAST_SHARE * self.seconds)

    def excuse_compiling(self, seconds: float) -> None:
        """Move the deadline by the time spent compiling, which happens only once on a machine."""
        self._deadline += max(seconds - _LOADING_SECONDS, 0)

    @contextlib.contextmanager
    def excusing_compilation(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.excuse_compiling(time.monotonic() - start)


def time_a_step(plan: RunPlan, batches: BatchSource, clock: Clock) -> float:
    """The mean seconds of a step, on a model that is then thrown away. All ranks call it."""
    world = plan.mesh.world
    unused_folder = Output(TrainConfig(), world, contextlib.ExitStack())
    with plan.explaining_lack_of_memory():
        run = Run(StartingPoint(plan, None, unused_folder, None, Opener()))

        def seconds_of_one() -> float:
            start, batch = time.monotonic(), batches.training_batch(run.log.steps_done + 1)
            world.meet()
            run.take_step(batch, plan.rows_per_step, lr=0.0)
            run.log.read()
            return time.monotonic() - start

        # The first step compiles the kernels, and a GPU then records its graphs.
        first_steps = [seconds_of_one() for _ in range(3 if plan.backend.gpu else 1)]
        allowed, timed = min(_TIMED_SHARE * clock.seconds, _MOST_TIMED_SECONDS), list[float]()
        while world.broadcast(sum(timed) < allowed):
            timed.append(seconds_of_one())
    seconds = sum(timed) / len(timed)
    clock.excuse_compiling(sum(first_steps) - len(first_steps) * seconds)
    return float(world.broadcast(seconds))


def validation_in_steps(plan: RunPlan, batches: BatchSource, is_last: bool) -> float:
    """How many steps take as long as one validation."""
    # A forward pass is a third of a step, or half of one whose frozen weights get no gradient.
    forward_share = 1 / 2 if plan.settings.lora_rank else 1 / 3
    own_rows = sum(len(batch) for batch in batches.validation_batches(is_last))
    return own_rows * plan.mesh.data.size / plan.rows_per_step * forward_share


def seconds_around_the_steps(plan: RunPlan) -> float:
    """An estimate for loading the model, sampling from it and saving it."""
    saving = 0 if plan.settings.lora_rank else _SECONDS_TO_SAVE
    return parameter_count(plan.architecture) * (_SECONDS_TO_USE + saving)


_USUAL_WIDTH = 100  # for the speed, which is needed before the model has been chosen
_FINE_TUNING_EPOCHS = 3
# A validation scores at most this share of the tokens that the run trains on.
_USUALLY_VALIDATED, _LAST_VALIDATED = 0.1, 0.3
_PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
_WORK_TO_FINE_TUNE = 2e13  # some twenty steps of that model
_WORK_TO_RIVAL = 1e19  # about that of GPT-2's own size on FineWeb


def plan_with_dial(
    config: TrainConfig,
    opener: Opener,
    checkpoint: Checkpoint | None = None,
    *,
    world: World | None = None,
    dry: bool = False,
) -> RunPlan:
    """`plan_run`, for a config that may have `minutes`. A `dry` plan estimates a step's time."""
    if config.minutes is None:
        return plan_run(config, opener, checkpoint, world=world, dry=dry)
    world, clock = world or World(), Clock(60 * config.minutes)
    given = {name: value for name, value in given_in(config).items() if name != "minutes"}
    with clock.excusing_compilation():
        backend = layout.backend_for(config, world, dry, None)
        speed = min(world.gather(duration.work_per_second(backend, _USUAL_WIDTH)))
    speed *= config.world_size or world.size

    budget, chosen = None, given
    if config.model in PRESETS and kind_of_run(config, opener) == "text":
        chosen = _settings_that_are_implied(config, given) | given
        text_bytes, characters = _measure_text(config, chosen.get("tokenizer"), opener)
        work = speed * world.broadcast(clock.seconds_for_steps())
        budget = rule.Budget(work, text_bytes, characters)
        chosen = rule.sizes(budget, chosen)
    chosen = chosen | {"steps": 1}
    plan = plan_run(_config_of(chosen), opener, world=world, dry=dry, backend=backend)
    if plan.shortfall and not dry:
        raise UserError(plan.shortfall)
    plan, batches = open_batches(plan, opener)
    if dry:
        step_seconds = duration.seconds_of_a_step(plan)
    else:
        batches.check()
        step_seconds = time_a_step(plan, batches, clock)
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
    """Advise a pretrained model if that beats random weights. Examples give no `budget`."""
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
    """The tokenizer and row length that a named preset or dataset brings with it."""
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
    config: TrainConfig, tokenizer_name: str | None, opener: Opener
) -> tuple[float, int]:
    """About how many bytes the text has, and its common characters, from its first shards."""
    tokenizer = open_tokenizer(tokenizer_name) if tokenizer_name else ByteTokenizer()
    sizes, sample = [], ""
    for patterns in (inputs := inputs_of(config)):
        whole, _ = opener.open(patterns, tokenizer)
        sizes += whole.sizes()
        if tokenizer_name is None and all(source.is_text for source in whole.sources):
            sample += "".join(sample_of(whole, rule.SAMPLE_BYTES / len(inputs)))
    known = sum(size.tokens for size in sizes if size.is_exact)
    guessed = sum(size.tokens for size in sizes if not size.is_exact)  # at four bytes a token
    text_bytes = known * rule.bytes_per_token(tokenizer.vocab_size) + 4 * guessed
    return max(text_bytes, 1), rule.common_characters(sample)


def _length(plan: RunPlan, batches: BatchSource, clock: Clock, step_seconds: float) -> rule.Choices:
    """The steps that there is time for, and the sizes of the validations that go with them."""
    steps = clock.seconds_for_steps(seconds_around_the_steps(plan)) / step_seconds
    sizes = {}
    if plan.settings.val_every:
        sizes = _validation_sizes(plan, steps)
        batches.plan = dataclasses.replace(batches.plan, **sizes)
        usual, last = (validation_in_steps(plan, batches, x) for x in (False, True))
        every = plan.config.val_every or max(steps / 4, 10)
        left = min((steps - last) / (1 + usual / every), steps - last - usual)
        steps = max(left, LEAST_SHARE * steps)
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
    """The steps of an epoch: an estimate, unless the run would reach the end of its data."""
    rows = batches.rows_per_epoch_roughly()
    if steps * plan.rows_per_step > rows:
        rows = batches.rows_per_epoch()
    return max(rows, 1) / plan.rows_per_step


def _command(plan: RunPlan, settings: dict[str, Any]) -> str:
    """The command for the same run, with all that followed from this machine spelt out."""
    flags = settings | plan.backend.settings | {"batch_size": plan.settings.batch_size}
    flags = {
        name: value for name, value in flags.items() if name not in ("out", "resume", "overwrite")
    }
    return f"python -m gpt2.train {as_typed_flags(flags)}"
