"""LoRA adapters as Hugging Face's PEFT stores them, and its names for the adapted layers."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.checkpoint import Base
from gpt2._formats.hf_families import GPT2, VISION, family_of
from gpt2._formats.hf_family import require
from gpt2._formats.tensor_file import TensorFiles, for_storing
from gpt2._io.files import json_bytes
from gpt2._model.architecture import ModelConfig
from gpt2._model.lora import Lora, Part, is_adapter, parts_of
from gpt2._model.spec import Spec, WeightReader
from gpt2._model.transformer import specs
from gpt2.errors import UserError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_SHA256 = "base_sha256"  # our key in the metadata of that file

# Options of PEFT that change the arithmetic, unless they are empty or off.
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "use_qalora",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
)
# PEFT's other initialisations of an adapter also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


class _Layer(NamedTuple):
    """One of transformers' linear layers in a block."""

    module: str
    weight: Spec
    part: Part
    rows: NDArray[Any]  # for each of its outputs, the row within our part

    def tensor(self, letter: str) -> str:
        return f"base_model.model.{self.module}.lora_{letter}.weight"


def _layers(config: ModelConfig) -> Iterator[_Layer]:
    family = family_of(config)
    for weight in specs(config):
        if parts := parts_of(weight, config):
            # Converting a column of row numbers reveals how the export reorders the rows.
            column = dataclasses.replace(weight, shape=(weight.shape[0], 1))
            orders = family.to_theirs(column, np.arange(weight.shape[0])[:, None])
            for part, name, order in zip(parts, family.tensors(weight), orders, strict=True):
                rows = order.ravel() - part.rows.start
                yield _Layer(name.removesuffix(".weight"), weight, part, rows)


def _is_named(module: str, name: str) -> bool:
    return f".{module}".endswith(f".{name}")


def parts_named(names: Sequence[str], config: ModelConfig) -> frozenset[str]:
    """The parts that PEFT would adapt for these `target_modules`. With none, all of them."""
    names = [each for name in names for each in name.split(",") if each] or ["all"]
    layers, found = list(_layers(config)), set[str]()
    for name in names:
        is_all = name in ("all", "all-linear")
        parts = [layer.part.name for layer in layers if is_all or _is_named(layer.module, name)]
        if not parts:
            known = dict.fromkeys(layer.module.rpartition(".")[2] for layer in layers)
            raise UserError(
                f"--lora-targets {name} is no linear layer of this model's blocks: choose among "
                f"{', '.join(known)}, or all"
            )
        found.update(parts)
    return frozenset(found)


def _by_token(config: ModelConfig) -> dict[str, Spec]:
    """The embedding and any untied head, by the names of their modules in transformers."""
    family, weights = family_of(config), [spec for spec in specs(config) if spec.by_token]
    return {name.removesuffix(".weight"): x for x in weights for name in family.tensors(x)}


def _rows_tensor(module: str) -> str:
    """PEFT's name for the trained tokens' rows. It says "delta", but they are whole rows."""
    return f"base_model.model.{module}.token_adapter.trainable_tokens_delta"


def trained_tokens(stored: dict[str, Any], origin: str) -> list[int]:
    """The tokens whose rows the adapters replace, in the order in which those are stored."""
    given = stored.get("trainable_token_indices") or []
    first, *others = given.values() if isinstance(given, dict) else [given]
    are_ids = isinstance(first, list) and all(type(x) is int and 0 <= x < 2**21 for x in first)
    if not are_ids or len(set(first)) < len(first) or any(each != first for each in others):
        raise UserError(f"the trainable_token_indices of {origin} must be one list of token ids")
    return list(first)


def read(
    stored: dict[str, Any], weights: Path, config: ModelConfig, origin: str
) -> tuple[Lora, Callable[[WeightReader], WeightReader]]:
    """Open PEFT's adapters for a base with this `config`.

    Returns their settings, and a function that adds them to a reader of the base's weights.
    """
    require(origin, stored, {"peft_type": "LORA", "bias": "none"})
    refused = [key for key in _UNSUPPORTED if stored.get(key)]
    if stored.get("init_lora_weights", True) not in _PLAIN_INITS:
        refused.append("init_lora_weights")
    if refused:
        raise UserError(
            f"{origin} has {refused[0]} = {stored[refused[0]]}, which is not supported: PEFT's "
            "merge_and_unload makes a plain model of it"
        )
    rank, alpha = stored.get("r", 8), stored.get("lora_alpha", 8)
    are_numbers = type(rank) is int and type(alpha) in (int, float)
    if not (are_numbers and rank > 0 and 0 < alpha < math.inf):
        raise UserError(f"the r and the lora_alpha of {origin} must be numbers above 0")
    if stored.get("use_rslora"):
        alpha *= math.sqrt(rank)

    files = TensorFiles([weights], lambda name: name.replace(".language_model.", "."))
    layers = [layer for layer in _layers(config) if layer.tensor("A") in files.names]
    tokens = trained_tokens(stored, origin)
    lora = Lora(rank, alpha, frozenset(layer.part.name for layer in layers), tuple(sorted(tokens)))
    sources = {}
    for layer in layers:
        a, b = lora.declare(layer.weight, layer.part)
        files.require(layer.tensor("A"), a.shape)
        files.require(layer.tensor("B"), b.shape)
        sources[a.name] = layer.tensor("A"), np.arange(rank)
        sources[b.name] = layer.tensor("B"), np.argsort(layer.rows)
    frozen = {}
    for module, weight in _by_token(config).items():
        for rows in lora.declare_rows(weight):
            frozen[rows.name] = weight
            if weight.name == "wte.weight" or _rows_tensor(module) in files.names:
                files.require(_rows_tensor(module), rows.shape)
                sources[rows.name] = _rows_tensor(module), np.argsort(tokens)
    of_the_text_model = {name for name in files.names if not any(x in name for x in VISION)}
    if others := sorted(of_the_text_model - {name for name, _ in sources.values()}):
        raise UserError(
            f"{weights} holds {others[0]}, which is no adapter on a linear layer of the base "
            "model's blocks: PEFT's merge_and_unload makes a plain model of it"
        )
    if not layers:
        raise UserError(f"{weights} holds no adapters")

    def read_unmerged(read_base: WeightReader, spec: Spec) -> NDArray[Any]:
        if not is_adapter(spec):
            return read_base(spec)
        if spec.name not in sources:  # only the embedding's rows were trained, and not the head's
            return np.zeros(spec.shape, np.float32)
        name, rows = sources[spec.name]
        values = np.asarray(files.read(name)[rows])
        if spec.name in frozen:
            values -= read_base(frozen[spec.name])[list(lora.tokens)]
        return values

    return lora, lambda read_base: functools.partial(read_unmerged, read_base)


def write(
    folder: Path,
    config: ModelConfig,
    lora: Lora,
    read: WeightReader,
    dtype: str,
    base: Base,
    beside_vision: bool = False,
) -> None:
    """Fill a folder with what `PeftModel.from_pretrained` reads.

    A text model has longer names if it lies `beside_vision`, that is, beside a vision tower.
    """
    from safetensors.numpy import save

    layers, tensors = [layer for layer in _layers(config) if layer.part.name in lora.targets], {}
    for layer in layers:
        a, b = lora.declare(layer.weight, layer.part)
        tensors[layer.tensor("A")] = for_storing(read(a), a.name, dtype)
        tensors[layer.tensor("B")] = for_storing(read(b)[layer.rows], b.name, dtype)
    for module, weight in _by_token(config).items():
        for rows in lora.declare_rows(weight):
            whole_rows = read(weight)[list(lora.tokens)] + read(rows)
            tensors[_rows_tensor(module)] = for_storing(whole_rows, rows.name, dtype)
    prefix = "model.language_model." if beside_vision else "model."
    tensors = {
        re.sub(r"(?<=^base_model.model.)model\.", prefix, name): x for name, x in tensors.items()
    }
    (folder / WEIGHTS).write_bytes(save(tensors, {"format": "pt", BASE_SHA256: base.sha256}))

    modules = sorted({layer.module.rpartition(".")[2] for layer in layers})
    if beside_vision or parts_named(modules, config) != lora.targets:  # short names match more
        modules = [re.sub(r"^model\.", prefix, layer.module) for layer in layers]
    stored: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
        "fan_in_fan_out": isinstance(family_of(config), GPT2),
    }
    if lora.tokens:
        by_module = {name.rpartition(".")[2]: list(lora.tokens) for name in _by_token(config)}
        stored["trainable_token_indices"] = by_module
    (folder / CONFIG).write_bytes(json_bytes(stored))
