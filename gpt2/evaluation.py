"""Scoring a model on data and on tasks."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt2._data.chat.example_files import ExampleReader
from gpt2._data.chat.record_files import DataKind, kind_of, use_columns_of_run
from gpt2._data.tokens.corpus import describe_inputs
from gpt2._data.tokens.opener import Opener
from gpt2._evals import exact_match, hellaswag, perplexity
from gpt2._evals.perplexity import ByteCounter
from gpt2._evals.scorer import SCORED_TOKENS, Report, Scorer
from gpt2._formats.conventions import LABELS
from gpt2._inference.loaded_model import LoadedModel
from gpt2._io.background import Progress, Watcher
from gpt2._settings import DType, FrozenDType, KernelChoice, Name, as_text, as_texts
from gpt2.config import DataConfig
from gpt2.errors import UserError, require_library

__all__ = ["evaluate", "harness_model"]

_log = logging.getLogger(__name__)

_GPU_BATCH_TOKENS = 16384

_FORGE_TASKS = [
    "sciq",
    "arc_easy",
    "arc_challenge",
    "piqa",
    "openbookqa",
    "mmlu_college_physics",
    "mmlu_college_chemistry",
    "mmlu_college_medicine",
    "mmlu_college_computer_science",
    "mmlu_sociology",
]
_OLD_MMLU = "hendrycksTest-"


def evaluate(
    model: Name,
    *,
    tasks: str | Sequence[str] = (),
    task_data: Mapping[str, Name] | None = None,
    data: Name | Sequence[Name] = (),
    limit: int | None = None,
    seq_len: int | None = None,
    generate: bool = False,
    max_tokens: int | None = None,
    out: str | os.PathLike[str] | None = None,
    tokenizer: Name | None = None,
    base_model: Name | None = None,
    reading: DataConfig = DataConfig(),  # noqa: B008  (it is frozen)
    kernels: KernelChoice = "auto",
    dtype: DType | None = None,
    frozen_dtype: FrozenDType | None = None,
    require_gpu: bool = False,
    watcher: Watcher | None = None,
) -> dict[str, dict[str, Any]]:
    """Metrics by task, and those of `data` under "data". The arguments are the command's flags."""
    tasks, data = as_texts(tasks), as_texts(data) if data else []
    files = {_task_names([name])[0]: as_text(path) for name, path in (task_data or {}).items()}
    names = _task_names(tasks) or list(files)
    others = [name for name in names if name != hellaswag.NAME]
    if not names and not data:
        raise UserError("there is nothing to evaluate on: pass --tasks or --data")
    if unused := files.keys() - names:
        raise UserError(f"--task-data names {unused.pop()}, which is not among --tasks")
    for name, count in (("--limit", limit), ("--max-tokens", max_tokens)):
        if count is not None and count < 1:
            raise UserError(f"{name} must be at least 1, not {count}")
    answers_path = Path(out).expanduser() if out else None
    if answers_path and answers_path.exists() and not exact_match.are_answers(answers_path):
        raise UserError(f"{out} exists, and holds no earlier answers: give --out a new file")
    if others:
        require_library(others[0], "lm_eval")
    if any(_OLD_MMLU in name for name in tasks):
        _log.warning(
            "hendrycksTest is now mmlu, which scores the answer's letter and not its text: the "
            "results are not comparable with older ones."
        )
    loaded = LoadedModel(model, tokenizer, base_model, kernels, dtype, frozen_dtype, require_gpu)
    scorer = _scorer(loaded, seq_len)
    results: dict[str, dict[str, Any]] = {}
    watch = watcher or (lambda progress: None)
    try:
        with Opener(reading, watcher) as opener:
            use_columns_of_run(opener, loaded.source.columns, data)
            kind = kind_of(data, opener)
            generate = generate or (
                kind == "examples" and LABELS in loaded.source.generation_config
            )
            if (out or max_tokens) and not generate:
                raise UserError(
                    "--out and --max-tokens are for the answers of --generate: add that"
                )
            if generate and kind != "examples":
                raise UserError(
                    "--generate needs questions and answers in --data: --prompt-field and "
                    "--completion-field name their fields"
                )
            examples = []
            if hellaswag.NAME in names:
                examples = hellaswag.load(files.get(hellaswag.NAME), opener, loaded.tokenizer)
            if data:
                report = _reporter(watch, "the data")
                results["data"] = _loss_on_data(
                    loaded, scorer, opener, data, kind, limit, seq_len, report
                )
            if generate:
                questions = exact_match.questions_in(loaded, opener, data, limit)
                report = _reporter(watch, "the answers")
                matches = exact_match.evaluate(loaded, questions, max_tokens, answers_path, report)
                results["data"] |= matches
        if examples:
            report = _reporter(watch, hellaswag.NAME)
            results[hellaswag.NAME] = hellaswag.evaluate(scorer, examples[:limit], report)
        if others:
            from gpt2._evals import harness

            adapter = harness.HarnessModel(loaded, scorer, _reporter(watch, ", ".join(others)))
            results |= harness.run_tasks(adapter, others, files, limit)
    except hellaswag.UnavailableError as error:
        raise UserError(f"{error} with --task-data hellaswag=PATH") from error
    finally:
        watch(None)
    return results


def harness_model(
    model: Name,
    *,
    tokenizer: Name | None = None,
    kernels: KernelChoice = "auto",
    dtype: DType | None = None,
    frozen_dtype: FrozenDType | None = None,
    require_gpu: bool = False,
) -> Any:
    """An `lm_eval.api.model.LM`, to pass as the `model` of `lm_eval.simple_evaluate`."""
    require_library("harness_model", "lm_eval")
    from gpt2._evals.harness import HarnessModel

    loaded = LoadedModel(model, tokenizer, None, kernels, dtype, frozen_dtype, require_gpu)
    return HarnessModel(loaded, _scorer(loaded, None))


def _loss_on_data(
    loaded: LoadedModel,
    scorer: Scorer,
    opener: Opener,
    data: list[str],
    kind: DataKind,
    limit: int | None,
    seq_len: int | None,
    report: Report,
) -> dict[str, float]:
    """Loss and perplexity on `--data`, or on the validation split that comes with it."""
    notice = "Scoring only the validation data that comes with it."
    counter = ByteCounter(loaded.tokenizer)
    words = loaded.tokenizer, loaded.model.config.vocab_size
    if kind != "text":
        reader = ExampleReader(opener, words[0], kind == "pairs", words[1], scorer.window, seq_len)
        found = reader.read(data)
        _log.info("Read %s: %s.", found.name, ", ".join(map(str, found.forms)))
        if found.validation:
            _log.info(notice)
        if kind == "examples":
            return perplexity.of_examples(scorer, counter, found, limit, report)
        _log.info("The loss is that of the chosen answers.")
        return perplexity.of_pairs(scorer, counter, found, limit, report)
    whole, validation = opener.open(data, *words)
    opener.warn_of_idle_flags()
    if validation:
        _log.info(notice)
    metrics = perplexity.of_corpus(scorer, counter, validation or whole, limit, report)
    for line in describe_inputs(validation or whole):
        _log.info("Read %s.", line)
    return metrics


def _scorer(loaded: LoadedModel, seq_len: int | None) -> Scorer:
    if seq_len is not None and not 0 < seq_len <= loaded.model.config.context:
        raise UserError(f"--seq-len must be from 1 to {loaded.model.config.context}")
    batch_tokens = _GPU_BATCH_TOKENS if loaded.model.backend.gpu else SCORED_TOKENS
    return Scorer(loaded.model, seq_len or loaded.window, batch_tokens, requires_finite=True)


def _reporter(watch: Watcher, name: str) -> Report:
    return lambda done, total: watch(Progress(f"scoring {name}", done, total or None, False))


def _task_names(given: Sequence[str]) -> list[str]:
    """The harness's names for these tasks, each once. `forge` stands for FORGE's ten tasks."""
    names = [name for each in given for name in each.split(",") if name]
    names = [task for name in names for task in (_FORGE_TASKS if name == "forge" else [name])]
    return list(dict.fromkeys(name.replace(_OLD_MMLU, "mmlu_") for name in names))
