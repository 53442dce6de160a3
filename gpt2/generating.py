"""Answering every record of a file."""

import contextlib
import dataclasses
import itertools
import logging
import os
from pathlib import Path

from gpt2._data.chat import record_files
from gpt2._data.tokens.opener import Opener
from gpt2._inference.answer_files import AnswerFile, fields_for
from gpt2._inference.loaded_model import ANSWERS_AT_ONCE, LoadedModel
from gpt2._inference.questions import QuestionReader
from gpt2._io import files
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
    loaded = LoadedModel(model, tokenizer, base_model, kernels, dtype, frozen_dtype, require_gpu)
    config = loaded.sample_config(_DEFAULTS, sampling)
    if template is None and system is None and loaded.chat_format.template.is_plain:
        template = False

    path, patterns = Path(out).expanduser(), [as_text(data)]
    with Opener(reading, watcher) as opener:
        record_files.use_columns_of_run(opener, loaded.source.columns, patterns)
        sources, reading = record_files.files_of(patterns, opener), opener.config
        if path.exists() and any(path.samefile(opener.path_of(each)) for each in sources):
            raise UserError(f"{out} holds the questions: write the answers to another file")
        reader = QuestionReader(loaded, opener, template, system)
        questions = reader.read(sources)
    reader.account.report(_log.warning)
    for question, name in itertools.product(questions, added := fields_for(loaded)):
        if name in question.record:
            raise UserError(f'{question.where} has a field "{name}" already: rename it')

    identity = loaded.source.identity
    origin = {
        "model": identity().sha256 if identity else as_text(model),
        "way of asking": [template, system, reading.prompt_field, reading.text_field],
        "chat template": loaded.chat_format.template.source,
        "type of the weights": frozen_dtype,
        "tokenizer": tokenizer and as_text(tokenizer),
        **{f"value of {name}": value for name, value in dataclasses.asdict(config).items()},
    }
    watch = watcher or (lambda progress: None)
    taken = f"another process is writing {out}: stop it"
    with files.locked(path.with_name(f".{path.name}.lock"), taken), contextlib.ExitStack() as stack:
        stack.callback(watch, None)
        answers = AnswerFile(path, [each.record for each in questions], added, origin, overwrite)
        if answers.done:
            _log.info("%s has %s answers already, which stay.", out, f"{answers.done:,}")
        left = list(enumerate(questions))[answers.done :]
        written = loaded.answers({n: x.prompt for n, x in left if x.prompt}, config, batch_size)
        for number, question in left:
            watch(Progress("answering", number, len(questions), in_bytes=False))
            answers.append(next(written) if question.prompt else None)
    return len(questions)
