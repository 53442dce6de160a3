"""A Hugging Face model: `config.json`, safetensors files, and its tokenizer's files."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import numpy_type
from gpt2._formats.hf_families import FAMILIES, VISION, WITH_VISION, family_of
from gpt2._formats.tensor_file import TensorFiles, for_storing
from gpt2._io import hub
from gpt2._io.files import json_bytes, read_json
from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import WeightReader
from gpt2._model.transformer import specs
from gpt2._tokenizer.tokenizer_files import WHOLE
from gpt2._tokenizer.tokenizers import Tokenizer, parsed_files
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
GENERATION_CONFIG = "generation_config.json"
_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # older files hold these
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_QWEN_SPLITS = rb"?\\p{L}+|\\p{N}| ?"  # a part of the pattern in its tokenizer.json
_SHARD_BYTES = 4 * 10**9  # a shard is in host memory while it is written


def read_config(source: Path | str) -> ModelConfig:
    """The architecture of a model in a folder or on the Hub."""
    stored = read_json(hub.fetch(source, "config.json"))
    if (family := FAMILIES.get(kind := str(stored.get("model_type", "gpt2")))) is None:
        if any(stored.get(key) for key in ("num_local_experts", "num_experts")):
            kind += ", a mixture of experts"
        raise UserError(f"{source} has model_type = {kind}; only {', '.join(FAMILIES)} are known")
    config = family.read(stored, str(source))
    if kind == WITH_VISION:
        log.info("%s also has a vision tower. Only its text model is used.", source)
    # A folder's weights are cheap to look at, and may show that the config is wrong about its head.
    if (
        config.tied_head
        and is_folder_of_weights(source)
        and _has_own_head(_open_weights(source, config), config)
    ):
        log.warning(
            "The config of %s ties its head to its embedding, but the two differ. As in "
            "transformers, the head is used.",
            source,
        )
        return dataclasses.replace(config, tied_head=False)
    return config


def model_type_of(source: Path | str) -> str:
    return str(read_json(hub.fetch(source, "config.json")).get("model_type", "gpt2"))


def is_folder_of_weights(source: Path | str) -> bool:
    return isinstance(source, Path) and any((source / name).exists() for name in (_SINGLE, _INDEX))


def read_generation_config(source: Path | str, path: Path | None) -> dict[str, Any]:
    """The generation_config.json at `path`. With none, transformers takes config.json's tokens."""
    if path is None:
        stored = read_json(hub.fetch(source, "config.json"))
        return {key: stored[key] for key in ("eos_token_id", "pad_token_id") if key in stored}
    try:
        stored = read_json(path)
    except UserError as error:
        log.warning("Ignoring the model's generation config: %s.", error)
        return {}
    about_the_file = ("_from_model_config", "transformers_version")
    return {key: value for key, value in stored.items() if key not in about_the_file}


def weight_files(source: Path | str) -> list[Path]:
    """The paths of a model's safetensors files, which are downloaded if need be."""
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


def _open_weights(source: Path | str, config: ModelConfig) -> TensorFiles:
    return TensorFiles(weight_files(source), family_of(config).plain_name)


def _embedding_name(config: ModelConfig) -> str:
    family = family_of(config)
    (name,) = family.tensors(specs(config)[0])
    return family.plain_name(name)


def _has_own_head(stored: TensorFiles, config: ModelConfig) -> bool:
    """Whether the files hold both a head and an embedding, with different values."""
    names = _HEAD, _embedding_name(config)
    if not all(name in stored.names for name in names):
        return False
    for name in names:
        stored.require(name, (config.vocab_size, config.n_embd))
    return not np.array_equal(stored.read(names[0]), stored.read(names[1]))


def read_weights(source: Path | str, config: ModelConfig) -> WeightReader:
    """A reader of a model's weights, after checking every tensor's name and shape."""
    family, stored = FAMILIES[model_type_of(source)](config), _open_weights(source, config)
    names = {
        spec.name: list(map(family.plain_name, family.tensors(spec))) for spec in specs(config)
    }
    if config.tied_head and _embedding_name(config) not in stored.names and _HEAD in stored.names:
        names["wte.weight"] = [_HEAD]  # of two tied tensors, safetensors keeps either one
    if config.tied_head and isinstance(source, str) and _has_own_head(stored, config):
        raise UserError(
            f"the config of {source} ties its head to its embedding, but the two differ: download "
            "the model and pass its folder, which opens with the head that it has"
        )
    for spec in specs(config):
        for name, shape in zip(names[spec.name], family.tensors(spec).values(), strict=True):
            stored.require(name, shape)
    unused = stored.names - {_HEAD, *(name for each in names.values() for name in each)}
    if unused := {x for x in unused if not (x.endswith(_BUFFERS) or x.startswith(VISION))}:
        log.warning(
            "The config.json of %s has no place for %d of its tensors, which are left out: %s%s.",
            source, len(unused), ", ".join(sorted(unused)[:4]), " and more" * (len(unused) > 4),
        )  # fmt: skip
    return lambda spec: family.to_ours(spec, [stored.read(name) for name in names[spec.name]])


def _write_weights(folder: Path, config: ModelConfig, read: WeightReader, dtype: str) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory
    from safetensors.numpy import save

    family = family_of(config)
    by_name = {spec.name: spec for spec in specs(config)}
    shards = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda spec: math.prod(spec.shape) * numpy_type(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    weight_map: dict[str, str] = {}
    for file, names in shards.filename_to_tensors.items():
        tensors: dict[str, NDArray[Any]] = {}
        for spec in (by_name[name] for name in names):
            parts = [for_storing(x, spec.name, dtype) for x in family.to_theirs(spec, read(spec))]
            tensors |= dict(zip(family.tensors(spec), parts, strict=True))
        (folder / file).write_bytes(save(tensors, {"format": "pt"}))
        weight_map |= dict.fromkeys(tensors, file)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": weight_map}
        (folder / _INDEX).write_bytes(json_bytes(index))


def write(
    folder: Path, config: ModelConfig, read: WeightReader, dtype: str, tokens: dict[str, Any]
) -> None:
    """Write the model for `from_pretrained`. `tokens` has the ids of its start and its ends."""
    stored = family_of(config).describe()
    stored |= {"dtype": dtype, "torch_dtype": dtype}  # its names in transformers 5 and 4
    stored |= {key: tokens.get(key) for key in ("bos_token_id", "eos_token_id")}
    (folder / "config.json").write_bytes(json_bytes(stored))
    _write_weights(folder, config, read, dtype)


def tokenizer_files(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files for transformers' AutoTokenizer, by name."""
    own = parsed_files(tokenizer)
    in_one_file = family_of(config).model_type in ("qwen2", "mistral")  # as AutoTokenizer needs
    files = own.for_export(tokenizer.decode([tokenizer.end_of_text]), config.context, in_one_file)
    if own.is_overruled_by_class():
        log.info(
            "Load the tokenizer from this export. The original names the class %s, under which "
            "transformers 5 splits some text in another way than the model was trained on.",
            own.class_name,
        )
    return files


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    return _QWEN_SPLITS in tokenizer.files().get(WHOLE, b"")
