"""Writing any model that `--model` opens in Hugging Face's formats, in llm.c's or as GGUF."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from gpt2._formats import (
    gguf_model,
    gguf_tokenizer,
    hf_families,
    huggingface,
    llmc_files,
    ollama,
    peft,
    run_folder,
)
from gpt2._formats.conventions import conventions_of
from gpt2._formats.sources import ModelSource, open_model
from gpt2._io import files
from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import Spec, WeightReader
from gpt2._model.transformer import specs
from gpt2._settings import DType, Name, as_given, as_text
from gpt2._tokenizer.tokenizer_files import FILE_NAMES
from gpt2._tokenizer.tokenizers import Tokenizer, open_tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError, explained, require_library

__all__ = ["export"]

_log = logging.getLogger(__name__)

_LLMC_TOKENIZER = "gpt2_tokenizer.bin"  # the name that llm.c looks for
_FORMATS: dict[str, Literal["hf", "llmc", "gguf"]] = {".bin": "llmc", ".gguf": "gguf"}  # by suffix
_WITHOUT_TOKENIZER = ". --tokenizer none exports without one"
_FILES_OF_AN_EXPORT = (
    "config.json", peft.CONFIG, peft.WEIGHTS, huggingface.GENERATION_CONFIG,
    "model*.safetensors*", *FILE_NAMES,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Job:
    path: Path
    source: ModelSource
    config: ModelConfig
    dtype: str
    tokenizer: Name | None


def export(
    model: Name,
    out: str | os.PathLike[str],
    *,
    format: Literal["hf", "llmc", "gguf", "peft"] | None = None,
    dtype: DType | Literal["q8_0", "q4_0"] = "float32",
    tokenizer: Name | None = None,
    base_model: Name | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a folder for "hf" or "peft", or two files for "llmc" or "gguf". Returns the paths.

    "peft" holds a model's LoRA adapters alone, and the other formats have them merged in. Only
    `overwrite` replaces an earlier export. A `tokenizer` of "none" leaves it out. By default, the
    format is "gguf" or "llmc" if `out` ends in .gguf or .bin, and otherwise "hf".
    """
    format = format or _FORMATS.get(Path(out).suffix.lower(), "hf")
    dtypes = [*get_args(DType), *gguf_model.QUANTISED] if format == "gguf" else get_args(DType)
    if format not in _WRITERS or dtype not in dtypes:
        raise UserError(f"cannot export as {format} in {dtype}")
    if format == "gguf":
        require_library("--format gguf", "gguf")
    path = Path(out).expanduser().resolve()
    _require_free(path, out, format in ("hf", "peft"), overwrite)
    source = open_model(as_text(model), as_text(base_model) if base_model else None)
    if overwrite and source.is_read_from(path):
        raise UserError(f"{out} holds weights that {model} needs: export to another place")
    # Other programs would use every position that a file declares, also those that are random.
    config = dataclasses.replace(
        source.config, context=source.trained_length or source.config.context
    )
    if config.mlp == "gelu":  # GPT-2's formats have every bias, so missing ones become zeros
        config = dataclasses.replace(config, biases="all")
    written = _WRITERS[format](_Job(path, source, config, dtype, tokenizer))
    if source.weights is None:
        _log.warning("%s is a preset, so its weights are random.", model)
    return written


def _require_free(path: Path, as_typed: object, is_folder: bool, overwrite: bool) -> None:
    if files.is_new_folder(path) if is_folder else not os.path.lexists(path):
        return
    is_export = path.is_file()
    if is_folder:
        is_export = path.is_dir() and run_folder.content_of(path) in ("model", "adapters")
    if not (is_export and overwrite):
        remedy = f"give {as_given('out')} a new {'or empty folder' if is_folder else 'file'}"
        if is_export:
            remedy += f", or replace it with {as_given('overwrite', is_switch=True)}"
        raise UserError(f"{as_typed} already exists: {remedy}")


@contextlib.contextmanager
def _hf_folder(job: _Job) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A temporary folder, which becomes the export after the block, and its generation config.

    It already holds that and the tokenizer's files.
    """
    hf_families.require_expressible(job.config)
    contents, generation_config = {}, job.source.generation_config
    with explained(after=_WITHOUT_TOKENIZER):
        if chosen := _tokenizer_of(job):
            contents = huggingface.tokenizer_files(job.config, chosen)
            generation_config = conventions_of(chosen, generation_config).generation_config
    if generation_config:
        contents[huggingface.GENERATION_CONFIG] = files.json_bytes(generation_config)
    with files.filling(job.path, outdated=_FILES_OF_AN_EXPORT) as folder:
        for name, content in contents.items():
            (folder / name).write_bytes(content)
        yield folder, generation_config


def _write_hf(job: _Job) -> list[Path]:
    if job.config.biases == "qkv":
        with explained(after=_WITHOUT_TOKENIZER):
            chosen = _tokenizer_of(job)
        # AutoTokenizer splits any Qwen2's text in Qwen's way. A Llama can hold the same weights.
        if chosen and not huggingface.splits_as_qwen(chosen):
            job = dataclasses.replace(
                job, config=dataclasses.replace(job.config, biases="attention")
            )
    with _hf_folder(job) as (folder, generation_config):
        read = _reader_for_export(job.source)
        huggingface.write(folder, job.config, read, job.dtype, generation_config)
    return [job.path]


def _write_peft(job: _Job) -> list[Path]:
    source = job.source
    if source.lora is None or source.unmerged is None or source.base is None:
        raise UserError(
            "--format peft is for LoRA adapters on a trained model, and this model has none: use "
            "--format hf"
        )
    if source.settings.get("frozen_dtype") == "int4":
        raise UserError(
            "these adapters were trained on weights that are rounded to int4, and PEFT would put "
            "them onto the original ones: use --format hf"
        )
    base = source.base()
    if base.model_type == "granitemoehybrid" and any(".mlp." in x for x in source.lora.targets):
        raise UserError(
            "this Granite has one layer for its MLP's gate and up, to which PEFT cannot give two "
            "adapters: use --format hf"
        )
    with _hf_folder(job) as (folder, generation_config):
        assert base.identity is not None
        identity = base.identity()
        if identity.revision is None and run_folder.content_of(Path(identity.name)) != "model":
            _log.warning(
                "PEFT cannot open the base, %s. Export that as hf, and load the adapters onto it.",
                identity.name,
            )
        if base.config.vocab_size < job.config.vocab_size:
            _log.warning(
                "The model has new tokens: call resize_token_embeddings(%d) on the base before "
                "PEFT loads the adapters.", job.config.vocab_size,
            )  # fmt: skip
        if generation_config.get("eos_token_id") != base.generation_config.get("eos_token_id"):
            _log.warning(
                "PEFT takes the base's end tokens, with which the model may not stop: give it the "
                "%s of this export.", huggingface.GENERATION_CONFIG,
            )  # fmt: skip
        read = source.unmerged()
        beside_vision = base.model_type == hf_families.WITH_VISION
        peft.write(folder, job.config, source.lora, read, job.dtype, identity, beside_vision)
    return [job.path]


def _write_gguf(job: _Job) -> list[Path]:
    gguf_model.require_runnable(job.config)
    vocabulary, modelfile = None, None
    with explained(after=_WITHOUT_TOKENIZER):
        if chosen := _tokenizer_of(job):
            conventions = conventions_of(chosen, job.source.generation_config)
            vocabulary = gguf_tokenizer.vocabulary_of(chosen, job.config.vocab_size, conventions)
            modelfile = ollama.modelfile(job.path.name, chosen, vocabulary)
    with files.replacing(job.path) as temporary:
        read = _reader_for_export(job.source)
        gguf_model.write(temporary, job.config, read, job.dtype, vocabulary)
    if modelfile is None:
        return [job.path]
    return [job.path, _write_beside(job.path, f"{job.path.stem}.Modelfile", modelfile, ollama.MARK)]


def _write_llmc(job: _Job) -> list[Path]:
    llmc_files.require_expressible(job.config, job.dtype)
    with explained(after=_WITHOUT_TOKENIZER):
        chosen = _tokenizer_of(job)
        content = llmc_files.tokenizer_file(chosen) if chosen else None
    with files.replacing(job.path) as temporary, temporary.open("wb") as file:
        llmc_files.write_model(file, job.config, _reader_for_export(job.source), job.dtype)
    return (
        [job.path, _write_beside(job.path, _LLMC_TOKENIZER, content, content)]
        if content
        else [job.path]
    )


_WRITERS = {"hf": _write_hf, "peft": _write_peft, "gguf": _write_gguf, "llmc": _write_llmc}


def _reader_for_export(source: ModelSource) -> WeightReader:
    """A reader of the weights that has zeros for missing biases, and only the wanted positions."""
    read, present = source.reader(TrainConfig.seed), {x.name: x for x in specs(source.config)}

    def read_one(spec: Spec) -> NDArray[Any]:
        if spec.name not in present:
            return np.zeros(spec.shape, np.float32)
        return read(present[spec.name])[: spec.shape[0]]

    return read_one


def _tokenizer_of(job: _Job) -> Tokenizer | None:
    source, name = job.source, job.tokenizer
    if name == "none":
        return None
    tokenizer = open_tokenizer(as_text(name)) if name else source.tokenizer
    tokenizer.files()
    if max(tokenizer.size_without_added, tokenizer.end_of_text + 1) > source.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{source.config.vocab_size:,}: pass the --tokenizer that it was trained with"
        )
    return tokenizer


def _write_beside(model_path: Path, name: str, content: bytes, mark: bytes) -> Path:
    """Write a file beside the model's. It takes another name if one without `mark` has its own."""
    first = model_path.with_name(name)
    stem = model_path.stem + ("_tokenizer" if name == _LLMC_TOKENIZER else "")
    numbered = (first.with_stem(f"{stem}_{n}") for n in itertools.count(1))
    for path in itertools.chain([first], numbered):
        is_small_file = path.is_file() and path.stat().st_size < 2**28
        if not path.exists() or (is_small_file and files.read_small(path).startswith(mark)):
            files.write_bytes(path, content)
            break
    return path
