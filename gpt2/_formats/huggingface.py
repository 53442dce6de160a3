"""A Hugging Face model: `config.json`, safetensors files, and its tokenizer's files."""

import math
from pathlib import Path

from gpt2._data.tokenizers import Tokenizer
from gpt2._formats.hf_families import FAMILIES, family_of
from gpt2._formats.tensor_file import for_storing, numpy_type, open_tensors
from gpt2._io import hub
from gpt2._io.files import json_bytes, read_json
from gpt2._model.architecture import ModelConfig
from gpt2._model.sizes import specs
from gpt2._model.spec import Spec, WeightReader
from gpt2.errors import UserError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 4 * 10**9  # a shard is in host memory while it is written


def read_config(source: Path | str) -> ModelConfig:
    stored = read_json(hub.fetch(source, "config.json"))
    if (family := FAMILIES.get(kind := str(stored.get("model_type", "gpt2")))) is None:
        raise UserError(
            f"{source} has model_type = {kind}; only {' and '.join(FAMILIES)} are known"
        )
    return family.read(stored, str(source))


def _weight_files(source: Path | str) -> list[Path]:
    try:
        found = hub.fetch(source, _SINGLE, _INDEX)
    except hub.MissingFileError as error:
        raise UserError(
            f"{error}. A pytorch_model.bin is a pickle, which is never opened here: "
            "transformers' save_pretrained writes it anew as safetensors"
        ) from error
    if found.name == _SINGLE:
        return [found]
    by_tensor = read_json(found).get("weight_map")
    names = list(by_tensor.values()) if isinstance(by_tensor, dict) else []
    if not names or not all(isinstance(n, str) and n == Path(n).name for n in names):
        raise UserError(f"{found} should have a weight_map from tensors to the files beside it")
    return [hub.fetch(source, name) for name in sorted(set(names))]


def read_weights(source: Path | str, config: ModelConfig) -> WeightReader:
    family = family_of(config)
    names = {spec: family.name(spec).removeprefix(family.prefix) for spec in specs(config)}
    shapes = {name: family.shape(spec) for spec, name in names.items()}
    read = open_tensors(_weight_files(source), shapes, family.prefix)
    return lambda spec: family.convert(spec, read(names[spec]), to_ours=True)


def _write_weights(folder: Path, config: ModelConfig, read: WeightReader, dtype: str) -> None:
    from safetensors.numpy import save

    family, shards = family_of(config), list[list[Spec]]()
    room = total = 0
    for spec in specs(config):
        size = math.prod(spec.shape) * numpy_type(dtype).itemsize
        if size > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(spec)
        room, total = room - size, total + size
    by_tensor: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else _SINGLE
        )
        converted = ((spec, family.convert(spec, read(spec), to_ours=False)) for spec in shard)
        tensors = {family.name(spec): for_storing(x, spec.name, dtype) for spec, x in converted}
        (folder / name).write_bytes(save(tensors, {"format": "pt"}))
        by_tensor |= dict.fromkeys(tensors, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": by_tensor}
        (folder / _INDEX).write_bytes(json_bytes(index))


def write(
    folder: Path, config: ModelConfig, read: WeightReader, dtype: str, tokenizer: Tokenizer | None
) -> None:
    """Fill an empty folder with what transformers' `from_pretrained` reads."""
    end = tokenizer.end_of_text if tokenizer else None
    stored = family_of(config).describe() | {
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end),
        **dict.fromkeys(("dtype", "torch_dtype"), dtype),  # its names in versions 5 and 4
    }
    files = {"config.json": json_bytes(stored)}
    if tokenizer is not None:
        kind = "GPT2Tokenizer" if "vocab.json" in tokenizer.files() else "PreTrainedTokenizerFast"
        about = {"tokenizer_class": kind, "model_max_length": config.context}
        about |= dict.fromkeys(
            ("bos_token", "eos_token"), tokenizer.decode([tokenizer.end_of_text])
        )
        files |= {"tokenizer_config.json": json_bytes(about), **tokenizer.files()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    _write_weights(folder, config, read, dtype)
