"""Writing any model that `--model` opens in Hugging Face's formats, in llm.c's or as GGUF."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from gpt2._extras import require_library
from gpt2._formats import gguf_model, gguf_tokenizer, hf_families, huggingface, llmc_files, peft
from gpt2._formats.sources import ModelSource, open_model
from gpt2._io import files
from gpt2._model.architecture import ModelConfig
from gpt2._model.sizes import specs
from gpt2._model.spec import WeightReader
from gpt2._settings import DType, Name, as_text
from gpt2._tokenizer.tokenizers import Tokenizer, open_tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError

__all__ = ["export"]

_log = logging.getLogger(__name__)

_LLMC_TOKENIZER = "gpt2_tokenizer.bin"  # the name that llm.c looks for


def export(
    model: Name,
    out: str | os.PathLike[str],
    *,
    format: Literal["hf", "llmc", "gguf", "peft"] = "hf",
    dtype: DType | Literal["q8_0"] = "float32",
    tokenizer: Name | None = None,
) -> list[Path]:
    """Write a folder for "hf" or "peft", two files for "llmc" or one for "gguf". Returns the paths.

    "peft" holds a model's LoRA adapters alone, and the other formats have them merged in. Nothing
    is overwritten. A `tokenizer` of "none" leaves it out.
    """
    dtypes = [*get_args(DType), "q8_0"] if format == "gguf" else get_args(DType)
    if format not in _WRITERS or dtype not in dtypes:
        raise UserError(f"cannot export as {format} in {dtype}")
    if format == "gguf":
        require_library("--format gguf", "gguf")
    path = Path(out).expanduser().resolve()
    if format in ("hf", "peft"):
        files.require_new_folder(path, out)
    elif os.path.lexists(path):
        raise UserError(f"{out} already exists: give --out a new file")
    source = open_model(as_text(model))
    config = source.config
    if config.mlp == "gelu":  # GPT-2's formats have every bias, so missing ones become zeros
        config = dataclasses.replace(config, biases="all")
    written = _WRITERS[format](path, source, config, dtype, tokenizer)

    if source.weights is None:
        _log.warning("%s is a preset, so its weights are random.", model)
    elif source.trained_length < source.config.context:
        _log.warning(
            "This model was trained on %d of its %d positions, and writes nonsense past them.",
            source.trained_length,
            source.config.context,
        )
    return written


@contextlib.contextmanager
def _checked_tokenizer(source: ModelSource, name: Name | None) -> Iterator[Tokenizer | None]:
    """The tokenizer to export, or None. Errors in the block suggest `--tokenizer none`."""
    try:
        yield None if name == "none" else _loaded_tokenizer(source, name)
    except UserError as error:
        raise UserError(f"{error}. --tokenizer none exports without one") from error


@contextlib.contextmanager
def _hf_folder(
    path: Path, source: ModelSource, config: ModelConfig, tokenizer: Name | None
) -> Iterator[tuple[Path, Tokenizer | None]]:
    """A temporary folder that holds the tokenizer's files, and becomes `path` after the block."""
    hf_families.require_expressible(config)
    with _checked_tokenizer(source, tokenizer) as chosen:
        contents = huggingface.tokenizer_files(config, chosen) if chosen else {}
    with files.filling(path) as folder:
        for name, content in contents.items():
            (folder / name).write_bytes(content)
        yield folder, chosen


def _write_hf(
    path: Path, source: ModelSource, config: ModelConfig, dtype: str, tokenizer: Name | None
) -> list[Path]:
    with _hf_folder(path, source, config, tokenizer) as (folder, chosen):
        huggingface.write(folder, config, _with_zeros_for_missing(source), dtype, chosen)
    return [path]


def _write_peft(
    path: Path, source: ModelSource, config: ModelConfig, dtype: str, tokenizer: Name | None
) -> list[Path]:
    if source.lora is None or source.unmerged is None or source.base is None:
        raise UserError(
            "--format peft is for LoRA adapters on a trained model, and this model has none: use "
            "--format hf"
        )
    with _hf_folder(path, source, config, tokenizer) as (folder, _):
        identity = source.base().identity
        assert identity is not None
        base = identity()
        if base.revision is None and not Path(base.name, "config.json").exists():
            _log.warning(
                "PEFT cannot open the base, %s. Export that as hf, and load the adapters onto it.",
                base.name,
            )
        peft.write(folder, config, source.lora, source.unmerged(), dtype, base.name, base.revision)
    return [path]


def _write_gguf(
    path: Path, source: ModelSource, config: ModelConfig, dtype: str, tokenizer: Name | None
) -> list[Path]:
    gguf_model.require_runnable(config)
    with _checked_tokenizer(source, tokenizer) as chosen:
        vocabulary = gguf_tokenizer.vocabulary_of(chosen, config.vocab_size) if chosen else None
    with files.replacing(path) as temporary:
        gguf_model.write(temporary, config, _with_zeros_for_missing(source), dtype, vocabulary)
    return [path]


def _write_llmc(
    path: Path, source: ModelSource, config: ModelConfig, dtype: str, tokenizer: Name | None
) -> list[Path]:
    llmc_files.require_expressible(config, dtype)
    with _checked_tokenizer(source, tokenizer) as chosen:
        content = llmc_files.tokenizer_file(chosen) if chosen else None
    with files.replacing(path) as temporary, temporary.open("wb") as file:
        llmc_files.write_model(file, config, _with_zeros_for_missing(source), dtype)
    return [path, _write_llmc_tokenizer(path, content)] if content else [path]


_WRITERS = {"hf": _write_hf, "peft": _write_peft, "gguf": _write_gguf, "llmc": _write_llmc}


def _with_zeros_for_missing(source: ModelSource) -> WeightReader:
    """A reader of the model's weights that gives zeros for the biases that it lacks."""
    read, present = source.reader(TrainConfig.seed), {spec.name for spec in specs(source.config)}
    return lambda spec: read(spec) if spec.name in present else np.zeros(spec.shape, np.float32)


def _loaded_tokenizer(source: ModelSource, name: Name | None) -> Tokenizer:
    tokenizer = open_tokenizer(as_text(name)) if name else source.tokenizer
    tokenizer.files()
    if max(tokenizer.size_without_added, tokenizer.end_of_text + 1) > source.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{source.config.vocab_size:,}: pass the --tokenizer that it was trained with"
        )
    return tokenizer


def _write_llmc_tokenizer(model_path: Path, content: bytes) -> Path:
    """Write the tokenizer under llm.c's own name for it, unless another one has that name."""
    numbered = (f"{model_path.stem}_tokenizer_{n}.bin" for n in itertools.count(1))
    for name in itertools.chain([_LLMC_TOKENIZER], numbered):
        path = model_path.with_name(name)
        if not path.exists():
            files.write_bytes(path, content)
            break
        is_same_size = path.is_file() and path.stat().st_size == len(content)
        if is_same_size and files.read_small(path) == content:
            break
    return path
