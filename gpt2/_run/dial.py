"""Planning a run that has `--minutes`. The plan has ordinary settings, and a `Pace`.

The formulas of `dial_rule.py` size a new model, from the speed of a product and the amount of text.
`going_on.py` has the rules for a model that we have trained before. The steps are only an estimate,
which `pace.py` corrects as the run goes.
"""

import dataclasses
import math
from typing import Any

from gpt2._data.files.datasets import DATASETS
from gpt2._data.source import BatchSource
from gpt2._data.tokens.holding_out import inputs_of
from gpt2._data.tokens.new_tokenizer import sample_of
from gpt2._data.tokens.opener import Opener
from gpt2._formats.checkpoint import Checkpoint
from gpt2._formats.sources import ModelSource, open_model
from gpt2._model.lora import USUAL_RANK
from gpt2._model.presets import PRESETS
from gpt2._model.transformer import parameter_count
from gpt2._ranks.world import World
from gpt2._run import dial_rule as rule
from gpt2._run import duration, going_on, layout
from gpt2._run.kinds import kind_of_run
from gpt2._run.pace import Pace
from gpt2._run.plan import RunPlan, open_batches, plan_run, source_of, with_data_of_run
from gpt2._settings import given_in
from gpt2._tokenizer.tokenizers import ByteTokenizer, open_tokenizer
from gpt2._train.schedules import share_of_schedule, with_aim
from gpt2.config import TrainConfig
from gpt2.errors import UserError

_USUAL_WIDTH = 128  # for the speed, which is needed before the model has been chosen
_FINE_TUNING_EPOCHS = 3
# A validation scores at most this share of the tokens that the run trains on.
_USUALLY_VALIDATED, _LAST_VALIDATED = 0.1, 0.3
# Measured on two cores with a solid-state disk, for each parameter.
_SECONDS_TO_LOAD, _SECONDS_TO_SAMPLE, _SECONDS_TO_SAVE = 1e-8, 2e-8, 3e-8
# With time for fewer tokens than these, we choose LoRA, whose steps are faster. The number is a
# judgement: we have not measured where training all the weights overtakes it.
_TOKENS_FOR_ALL = 1_000_000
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
    """`plan_run`, for a config that may have `minutes`. The plan may begin a resumed run again."""
    if config.minutes is None:
        return plan_run(config, opener, checkpoint, world=world, dry=dry)

    # The work that there is time for.
    world, pace = world or World(), Pace(60 * config.minutes)
    source = source_of(config, checkpoint)
    earlier = source.settings if checkpoint else None
    backend = layout.backend_for(config, world, dry, earlier)
    pace.seconds_compiling = backend.seconds_compiling
    usual = layout.products_for(config, backend, world, earlier, _USUAL_WIDTH)
    speed = min(world.gather(duration.work_per_second(usual, _USUAL_WIDTH)))
    work = speed * (config.world_size or world.size) * world.broadcast(pace.seconds_for_steps())

    # The model and its batch.
    given = {name: value for name, value in given_in(config).items() if name != "minutes"}
    budget, chosen, news = None, given, []
    if source.weights is None and kind_of_run(config, opener) == "text":
        budget, chosen = _sized(given, work, opener)
    elif world.size == 1 and (again := going_on.settings_to_begin_again(config, source)):
        larger = _sized(again, work, opener)
        if going_on.is_outgrown(source, *larger):
            (budget, chosen), given = larger, again
            checkpoint, opener.saved, source = None, None, open_model(TrainConfig.model)
            news.append("this much time suits a larger model, so training begins again with one")
    if source.settings and checkpoint is None and _has_its_kind_of_data(config, source, opener):
        chosen = going_on.settings_to_keep(source, work, given)

    # The first way to train it that fits in memory.
    done = checkpoint.manifest.step if checkpoint else 0
    ways = _ways_to_fine_tune(source, given, work) if source.weights and not checkpoint else [{}]
    kind, length = None, {"steps": source.settings["steps"] if done else 1}
    for way in ways:
        opener.config = new = _config_of((given if "lora_rank" in way else chosen) | way | length)
        plan = plan_run(
            new, opener, checkpoint, world=world, dry=dry, backend=backend, source=source, kind=kind
        )
        if not plan.shortfall:
            break
        kind = plan.kind
    if plan.shortfall and not dry:
        raise UserError(plan.shortfall)
    if budget and not given.keys() & {"model", "n_layer", "n_embd"}:
        plan = dataclasses.replace(plan, given_to_minutes=sorted(given))

    # The steps, which depend on the data too.
    plan, batches = open_batches(dataclasses.replace(plan, pace=pace, news=news), opener, done)
    if not dry:
        batches.check()
    return _with_steps(plan, batches, pace, budget, chosen)


def _with_steps(
    plan: RunPlan,
    batches: BatchSource,
    pace: Pace,
    budget: rule.Budget | None,  # None unless the model has just been sized
    chosen: rule.Choices,
) -> RunPlan:
    """The plan with the steps that the time and the data allow, and the rates that suit those."""
    world, done, news = plan.mesh.world, batches.plan.steps_done, list(plan.news)
    step_seconds = world.broadcast(duration.seconds_of_a_step(plan))
    later = world.broadcast(_length(plan, batches, pace, step_seconds, done))

    steps_per_epoch = _steps_per_epoch(plan, batches, later["steps"])
    pace.most_steps = _most_steps(plan, steps_per_epoch, done, is_new=budget is not None)
    if later["steps"] > pace.most_steps:
        news.append(
            "the data is too small to use the time, so the run will end early: more data, and "
            "not more time, is what would make this model better"
        )
    steps = later["steps"] = min(later["steps"], pace.most_steps)
    if plan.settings.dpo_beta and steps - done < steps_per_epoch:
        pace.most_steps = steps  # the starting model scores only the pairs that these steps meet
    later |= _going_on(plan, done, steps) if done else _from_the_start(plan, steps)
    if budget:
        sizes = plan.architecture.n_embd, plan.settings.total_batch_size
        later |= rule.rates(budget, chosen, *sizes, steps, steps / steps_per_epoch)
        plan = dataclasses.replace(plan, notes=_reasons(budget, later))
    if plan.source.weights is None:
        news += _advice_on_fine_tuning(budget)
    return dataclasses.replace(plan.with_settings(**later), news=news)


def _sized(given: rule.Choices, work: float, opener: Opener) -> tuple[rule.Budget, rule.Choices]:
    """The sizes of a new model, for this much work on its text."""
    opener.config = config = _config_of(given)
    chosen = _settings_that_are_implied(config, given) | given
    budget = rule.Budget(work, *_measure_text(config, chosen.get("tokenizer"), opener))
    return budget, rule.sizes(budget, chosen)


def _ways_to_fine_tune(source: ModelSource, given: rule.Choices, work: float) -> list[rule.Choices]:
    """Changes to the settings, each of which needs less memory than the one before."""
    ways: list[rule.Choices] = [{}, {"recompute": "block"}]
    if not (given.keys() & {"lora_rank", "freeze", "optimizer", "lr"} or source.lora):
        few_tokens = duration.work_of_a_step(source.config, TrainConfig(), 256, _TOKENS_FOR_ALL)
        adapted = [way | {"lora_rank": min(USUAL_RANK, source.config.n_embd)} for way in ways]
        is_better = source.grids or (work < few_tokens and not source.settings)
        ways = adapted if is_better else ways + adapted
    is_partial = source.lora or any((given | ways[-1]).get(x) for x in ("lora_rank", "freeze"))
    if is_partial and not source.grids:
        ways.append(ways[-1] | {"frozen_dtype": "int8"})
    ways.append(ways[-1] | {"batch_size": 1})
    return [{name: x for name, x in way.items() if name not in given} for way in ways]


def _has_its_kind_of_data(config: TrainConfig, source: ModelSource, opener: Opener) -> bool:
    """Whether a run that starts from another trains on text, examples or pairs as that did."""
    opener.config = config
    before = "examples" if source.data.examples_sha256 else "text"
    before = "pairs" if source.settings.get("dpo_beta") else before
    return (
        not config.data or kind_of_run(with_data_of_run(config, source, opener), opener) == before
    )


def _most_steps(plan: RunPlan, steps_per_epoch: float, done: int, is_new: bool) -> int:
    """After more steps than these, the model would only learn its data by heart."""
    source = plan.source
    if plan.examples or not (is_new or going_on.is_from_scratch(source)):
        return done + math.ceil(_FINE_TUNING_EPOCHS * steps_per_epoch)
    most = math.ceil(rule.MOST_EPOCHS * steps_per_epoch)
    if not done and source.settings.get("data") == plan.stored_settings()["data"]:
        most -= source.steps_done * source.settings["total_batch_size"] // plan.tokens_per_step
    if most <= done:
        raise UserError(
            f"this model has read its text {rule.MOST_EPOCHS} times, and more time would only make "
            "it learn that by heart. More text is what it needs: name the old and the new in --data"
        )
    return most


def _from_the_start(plan: RunPlan, steps: int) -> rule.Choices:
    """The intervals do not divide the steps, or the end might come just after one."""
    config, later = plan.config, {"aims": (0, 0, steps)}
    every = {"val_every": max(math.ceil(0.29 * steps), 10), "sample_every": math.ceil(0.6 * steps)}
    is_open = {name for name in every if getattr(config, name) is None}
    return later | {name: every[name] for name in is_open if getattr(plan.settings, name)}


def _going_on(plan: RunPlan, done: int, steps: int) -> rule.Choices:
    """The rate goes back up to where it would be in a run that had all these steps at once."""
    settings = plan.settings
    place = min(share_of_schedule(settings, done), done / steps)
    return {
        "aims": with_aim(settings, done, steps, place),
        "decay_steps": settings.decay_steps or (None if settings.aims else settings.steps),
    }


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


def _length(
    plan: RunPlan, batches: BatchSource, pace: Pace, step_seconds: float, done: int
) -> rule.Choices:
    """The last step that there should be time for, and the sizes of its validations."""
    parameters, settings = parameter_count(plan.architecture), plan.settings
    seconds = pace.seconds_for_steps() - parameters * _SECONDS_TO_LOAD
    if settings.dpo_beta:  # the starting model scores each pair first
        seconds /= 1.5
    pace.most_steps = done + max(int(seconds / step_seconds), 1)
    pace.seconds_to_save = 0 if settings.lora_rank else parameters * _SECONDS_TO_SAVE
    pace.costs["sample"] = parameters * _SECONDS_TO_SAMPLE / step_seconds
    sizes = {}
    if settings.val_every:
        sizes = {} if done else _validation_sizes(plan, pace.most_steps)
        batches.plan = dataclasses.replace(batches.plan, **sizes)
        usual, last = (sum(map(len, batches.validation_batches(x))) for x in (False, True))
        # A forward pass is about half of a step, since it multiplies in floats.
        pace.costs["validation"] = usual * plan.mesh.data.size / plan.rows_per_step / 2
        pace.last_validation = 1 if last == usual else 1 + last / max(usual, 1)
    if not done:
        settings = plan.with_settings(**_from_the_start(plan, pace.most_steps)).settings
        seconds -= pace.costs["validation"] * step_seconds  # that of step 0
    return {"steps": pace.last_step(settings, done, step_seconds, seconds)} | sizes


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
    """The steps of an epoch: an estimate, unless the run might reach the end of its data."""
    rows = batches.rows_per_epoch_roughly()
    if steps * plan.rows_per_step > rows / 2:
        rows = batches.rows_per_epoch()
    return max(rows, 1) / plan.rows_per_step
