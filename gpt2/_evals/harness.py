"""An adapter for EleutherAI's lm-evaluation-harness, which only this module imports."""

import contextlib
import difflib
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from gpt2._data.files.records import read_records
from gpt2._evals.scorer import Report, Scorer, silent
from gpt2._inference.loaded_model import LoadedModel
from gpt2._io.files import reading
from gpt2._io.text import read_text
from gpt2.config import SampleConfig
from gpt2.errors import UserError

_SPLIT = "examples"


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Our model, as the `model` argument of `lm_eval.simple_evaluate`."""

    def __init__(self, model: LoadedModel, scorer: Scorer, report: Report = silent) -> None:
        super().__init__()
        self._model, self._scorer, self._report = model, scorer, report
        self._seeds = itertools.count()

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.end_of_text

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        tokenizer = self._model.tokenizer
        start = () if add_special_tokens is False else tokenizer.start_ids
        return [*start, *tokenizer.encode(string).tolist()]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Tokenise as the harness does, unless the continuation merges into the context.

        It would then have no token of its own, and so a probability of 1. It is encoded separately
        instead.
        """
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        if continuation and not continuation_ids:
            return self.tok_encode(context), self.tok_encode(continuation, False)
        return context_ids, continuation_ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context or [self.eot_token_id], rest) for _, context, rest in requests]
        return [(x.log_probability, x.greedy) for x in self._scorer.score(pairs, self._report)]

    def loglikelihood_rolling(self, requests: Sequence[Any], *_: Any, **__: Any) -> list[float]:
        pairs = [
            ([self.eot_token_id], self.tok_encode(request.args[0], False)) for request in requests
        ]
        return [score.log_probability for score in self._scorer.score(pairs, self._report)]

    def generate_until(self, requests: Sequence[Any], *_: Any, **__: Any) -> list[str]:
        texts = []
        for request in requests:
            texts.append(self._generate(*request.args[:2]))
            self._report(len(texts), len(requests))
        return texts

    def _generate(self, context: str, options: Mapping[str, Any]) -> str:
        options = normalize_gen_kwargs(dict(options))
        config = SampleConfig(
            max_tokens=options["max_gen_toks"],
            temperature=float(options.get("temperature", 1.0)) if options["do_sample"] else 0.0,
            top_k=int(options.get("top_k") or 0),
            top_p=float(options.get("top_p") or 1.0),
            min_p=float(options.get("min_p") or 0.0),
            stop=tuple(stop for stop in options["until"] if stop),
            seed=next(self._seeds),
        )
        (answer,) = self._model.answers({0: self._model.plain_prompt(context)}, config)
        return answer.text


def _examples(path: Path) -> list[dict[str, Any]]:
    """A task's examples in a local file. PIQA keeps its labels in a second file beside them."""
    with reading(path), path.open("rb") as file:
        examples = [record for _, record in read_records(file, str(path))]
    if not examples:
        raise UserError(f"{path} holds no examples")
    beside = path.with_name(f"{path.stem}-labels.lst")
    if "label" not in examples[0] and beside.exists():
        labels = read_text(beside).split()
        if len(labels) != len(examples) or not all(label.isdecimal() for label in labels):
            raise UserError(f"{beside} should have a number for each of {len(examples)} examples")
        return [x | {"label": int(label)} for x, label in zip(examples, labels, strict=True)]
    return examples


def _local_task(manager: Any, name: str, path: Path, folder: Path) -> str:
    """Write a copy of a task's definition that reads local examples, and return its path."""
    if name not in manager.all_subtasks:
        raise UserError(f"--task-data needs a single task, and {name} is a group of them")
    lines = [json.dumps(example, default=str) + "\n" for example in _examples(path)]
    (examples := folder / f"{name}.jsonl").write_text("".join(lines), encoding="ascii")
    task = {
        "include": str(manager.task_index[name].yaml_path),
        "task": name,
        "dataset_path": "json",
        "dataset_name": None,
        "test_split": _SPLIT,
        "num_fewshot": 0,
        "fewshot_config": None,
        "dataset_kwargs": {"data_files": {_SPLIT: str(examples)}, "cache_dir": str(folder)},
        **dict.fromkeys(("training_split", "validation_split", "fewshot_split")),
    }
    (definition := folder / f"{name}.yaml").write_text(json.dumps(task), encoding="ascii")
    return str(definition)


def run_tasks(
    model: HarnessModel, names: Sequence[str], data: Mapping[str, str], limit: int | None
) -> dict[str, dict[str, float]]:
    """Run the harness, and return each task's metrics. Tasks are zero-shot by default."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    manager = TaskManager()
    for name in (name for name in names if name not in manager.all_tasks):
        close = difflib.get_close_matches(name, manager.all_tasks, 3)
        hint = f"; try {', '.join(close)}" if close else ""
        raise UserError(f"the harness has no task {name}{hint}")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        tasks = [
            _local_task(manager, name, Path(data[name]).expanduser(), Path(folder))
            if name in data
            else name
            for name in names
        ]
        try:
            found = simple_evaluate(
                model, tasks=tasks, limit=limit, task_manager=manager, log_samples=False
            )
        except UserError:
            raise
        except Exception as error:  # of any of the libraries that fetch, parse and format examples
            remedy = "With no network, pass --task-data NAME=PATH"
            if data:
                remedy = "--task-data needs the fields of the task's own dataset, labels included"
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise UserError(f"the harness failed with {cause}. {remedy}") from error
    return {
        task: {
            key.removesuffix(",none"): float(value)
            for key, value in metrics.items()
            if "," in key and not isinstance(value, str)
        }
        for task, metrics in found["results"].items()
    }
