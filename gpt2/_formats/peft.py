"""LoRA adapters as Hugging Face's PEFT stores them, and its names for the adapted layers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.hf_families import GPT2, NeoX, family_of
from gpt2._formats.tensor_file import TensorFiles, for_storing
from gpt2._io.files import json_bytes
from gpt2._model.architecture import ModelConfig
from gpt2._model.lora import Lora, Part, parts_of
from gpt2._model.sizes import specs
from gpt2._model.spec import Spec, WeightReader
from gpt2.errors import UserError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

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
    "trainable_token_indices",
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
    """The parts that PEFT would adapt for these `target_modules`. With none, its default ones."""
    defaults = {GPT2: ["c_attn"], NeoX: ["query_key_value"]}
    names = [each for name in names for each in name.split(",") if each]
    names = names or defaults.get(type(family_of(config)), ["q_proj", "v_proj"])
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


def read(
    stored: dict[str, Any], weights: Path, config: ModelConfig, origin: str
) -> tuple[Lora, WeightReader]:
    """Open PEFT's adapters for a base with this `config`: their settings, and a reader of them."""
    for key, allowed in (("peft_type", "LORA"), ("bias", "none")):
        if stored.get(key, allowed) != allowed:
            raise UserError(f"{origin} has {key} = {stored[key]}; only {allowed} is supported")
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

    files = TensorFiles([weights])
    layers = [layer for layer in _layers(config) if layer.tensor("A") in files]
    lora = Lora(rank, alpha, frozenset(layer.part.name for layer in layers))
    sources = {}
    for layer in layers:
        a, b = lora.declare(layer.weight, layer.part)
        files.require(layer.tensor("A"), a.shape)
        files.require(layer.tensor("B"), b.shape)
        sources[a.name] = layer.tensor("A"), np.arange(rank)
        sources[b.name] = layer.tensor("B"), np.argsort(layer.rows)
    if others := sorted(set(files.names()) - {name for name, _ in sources.values()}):
        raise UserError(
            f"{weights} holds {others[0]}, which is no adapter on a linear layer of the base "
            "model's blocks: PEFT's merge_and_unload makes a plain model of it"
        )
    if not layers:
        raise UserError(f"{weights} holds no adapters")

    def read_matrix(spec: Spec) -> NDArray[Any]:
        name, rows = sources[spec.name]
        return np.asarray(files.read(name)[rows])

    return lora, read_matrix


def write(
    folder: Path,
    config: ModelConfig,
    lora: Lora,
    read: WeightReader,
    dtype: str,
    base_name: str,
    revision: str | None,
) -> None:
    """Fill a folder with what `PeftModel.from_pretrained` reads."""
    from safetensors.numpy import save

    layers, tensors = [layer for layer in _layers(config) if layer.part.name in lora.targets], {}
    for layer in layers:
        a, b = lora.declare(layer.weight, layer.part)
        tensors[layer.tensor("A")] = for_storing(read(a), a.name, dtype)
        tensors[layer.tensor("B")] = for_storing(read(b)[layer.rows], b.name, dtype)
    (folder / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))

    modules = sorted({layer.module.rpartition(".")[2] for layer in layers})
    if parts_named(modules, config) != lora.targets:  # the short names would match more layers
        modules = [layer.module for layer in layers]
    stored = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
        "fan_in_fan_out": isinstance(family_of(config), GPT2),
    }
    (folder / CONFIG).write_bytes(json_bytes(stored))
