"""Answering every record of a file."""

import dataclasses
import logging
import os
from pathlib import Path

from gpt2._backend.choice import select_backend
from gpt2._data.chat import record_files
from gpt2._data.tokens.opener import Opener
from gpt2._inference.loaded_model import ANSWERS_AT_ONCE, LoadedModel
from gpt2._inference.questions import GENERATED, AnswerFile, QuestionReader
from gpt2._io.background import Progress, Watcher
from gpt2._settings import DType, FrozenDType, KernelChoice, Name, as_text
from gpt2.config import DataConfig, SampleConfig
from gpt2.errors import UserError

__all__ = ["generate"]

_log = logging.getLogger(__name__)

_DEFAULTS = SampleConfig(max_tokens=512, temperature=0)


def generate(
    model: Name,
    data: Name,
    out: str | os.PathLike[str],
    *,
    template: bool | None = None,
    system: str | None = None,
    batch_size: int = ANSWERS_AT_ONCE,
    overwrite: bool = False,
    reading: DataConfig = DataConfig(),  # noqa: B008  (it is frozen)
    tokenizer: Name | None = None,
    base_model: Name | None = None,
    kernels: KernelChoice = "auto",
    dtype: DType | None = None,
    frozen_dtype: FrozenDType | None = None,
    require_gpu: bool = False,
    watcher: Watcher | None = None,
    **sampling: object,
) -> int:
    """Write each record to `out` with the model's answer, as "generated". Returns their number.

    The arguments are the command's flags, and `sampling` takes fields of a SampleConfig, such as
    `max_tokens`. Called again, it goes on after the answers that `out` has.
    """
    if dataclasses.replace(_DEFAULTS, **sampling).num_samples != 1:  # type: ignore[arg-type]
        raise UserError("each record gets one answer: leave num_samples at 1")
    if batch_size < 1:
        raise UserError(f"--batch-size must be at least 1, not {batch_size}")
    backend = select_backend(kernels, dtype=dtype, require_gpu=require_gpu)
    loaded = LoadedModel(model, tokenizer, backend, base_model, frozen_dtype)
    config = loaded.sample_config(_DEFAULTS, sampling)
    if template is None and system is None and loaded.chat_format.template.is_plain:
        template = False

    path, pattern = Path(out).expanduser(), as_text(data)
    reading = record_files.with_columns_of_run(reading, loaded.source.settings, [pattern])
    with Opener(loaded.tokenizer, loaded.model.config.vocab_size, reading, watcher) as opener:
        paths = [(each, name) for each, name, _ in record_files.files_of(pattern, opener)]
        if not paths:
            raise UserError(f"{pattern} holds no questions")
        if path.exists() and any(path.samefile(each) for each, _ in paths):
            raise UserError(f"{out} holds the questions: write the answers to another file")
        questions = QuestionReader(loaded, opener, template, system).read(paths)
    if taken := next((each for each in questions if GENERATED in each.record), None):
        raise UserError(f'{taken.where} has a field "{GENERATED}" already: rename it')

    identity = loaded.source.identity
    origin = {
        "model": identity().sha256 if identity else as_text(model),
        "way of asking": [template, system, reading.prompt_field, reading.text_field],
        "chat template": loaded.chat_format.template.source,
        "type of the weights": frozen_dtype,
        "tokenizer": tokenizer and as_text(tokenizer),
        **{f"value of {name}": value for name, value in dataclasses.asdict(config).items()},
    }
    answers = AnswerFile(path, [each.record for each in questions], origin, overwrite)
    if answers.done:
        _log.info("%s has %s answers already, which stay.", out, f"{answers.done:,}")
    watch = watcher or (lambda progress: None)
    prompts = {
        number: each.prompt for number, each in enumerate(questions) if number >= answers.done
    }
    try:
        watch(Progress("answering", answers.done, len(questions), in_bytes=False))
        for answer in loaded.answers(prompts, config, batch_size):
            answers.append(answer)
            watch(Progress("answering", answers.done, len(questions), in_bytes=False))
    finally:
        watch(None)
    return len(questions)
