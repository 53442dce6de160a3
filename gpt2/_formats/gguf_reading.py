"""The model in a GGUF file. This undoes `gguf_model.py`, and llama.cpp's own converter."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._formats import gguf_model
from gpt2._formats.conventions import LABELS, SAMPLING_NUMBERS
from gpt2._formats.gguf_file import GGUFFile
from gpt2._formats.gguf_tokenizer import ENDS
from gpt2._formats.hf_families import family_of
from gpt2._model.architecture import ARCHITECTURES, ModelConfig
from gpt2._model.narrow_matrix import Grid
from gpt2._model.spec import Spec
from gpt2._model.transformer import specs
from gpt2.errors import UserError, explained

# What the name of an architecture settles.
_BLOCKS = {
    **dict.fromkeys(("llama", "qwen2", "granite"), ARCHITECTURES["llama"]),
    "smollm3": ARCHITECTURES["llama"] | {"rotary_pattern": "RRRN"},
    **ARCHITECTURES,
    "gptneox": {"tied_head": False},  # llama.cpp ties no head of that class
}
# Our fields by their keys, which follow the name of the architecture.
_FIELDS = {
    "block_count": "n_layer",
    "context_length": "context",
    "embedding_length": "n_embd",
    "feed_forward_length": "mlp_width",
    "attention.head_count": "n_head",
    "attention.head_count_kv": "n_kv_head",
    "attention.key_length": "head_size",
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "rope.freq_base": "rotary_base",
    "rope.scaling.original_context_length": "rotary_original_context",
    "use_parallel_residual": "parallel_residual",
} | {key: field for field, key in gguf_model.GRANITE_KEYS.items()}
# Which biases a model has, by whether its queries, its attention's output and its MLP have one.
_BIASES = {(0, 0, 0): "none", (1, 0, 0): "qkv", (1, 1, 0): "attention", (0, 0, 1): "mlp"}
_ROPE_FACTORS = "rope_freqs.weight"
# The grid that holds each quantised type as it is. Matrices of other types are held in floats.
_GRIDS = {
    "Q2_K": Grid(4, 16, has_offsets=True),
    "Q3_K": Grid(4, 16),
    "Q4_0": Grid(4),
    "Q4_1": Grid(4, has_offsets=True),
    "Q4_K": Grid(4, has_offsets=True),
    "Q5_0": Grid(5),
    "Q5_1": Grid(5, has_offsets=True),
    "Q5_K": Grid(5, has_offsets=True),
    "Q6_K": Grid(6, 16),
    "Q8_0": Grid(8),
    "IQ4_NL": Grid(8),
    "IQ4_XS": Grid(8),
}


class GGUFModel:
    """A file's architecture, after a check of every tensor's name and shape."""

    def __init__(self, file: GGUFFile) -> None:
        self._file, self._name = file, str(file.keys.get("general.architecture"))
        self._keys = {key.removeprefix(f"{self._name}."): x for key, x in file.keys.items()}
        for mark, what in ((".ssm_", "Mamba layers"), ("_exps", "experts")):
            if any(mark in name for name in file.tensors):
                raise UserError(f"{file.path} has {what}, which are not supported")
        if self._name not in _BLOCKS:
            raise UserError(
                f"{file.path} holds a {self._name}; only {', '.join(_BLOCKS)} are known"
            )
        with explained(f"{file.path} describes no model that is supported: "):
            self.config = self._with_rope_factors(self._config())

        unused = file.tensors.keys() - {_ROPE_FACTORS}
        for spec in specs(self.config):
            for name, shape in gguf_model.shapes_of(self.config, spec).items():
                if (found := file.shape_of(name)) != shape:
                    raise UserError(f"{name} in {file.path} has shape {found}, and not {shape}")
                unused.discard(name)
        if unused:
            raise UserError(f"{file.path} holds {min(unused)}, for which {self._name} has no place")

    def _config(self) -> ModelConfig:
        keys, tensors = self._keys, self._file.tensors
        fields: dict[str, Any] = dict.fromkeys(("n_layer", "n_head", "n_embd"), 0)
        for key in _FIELDS.keys() & keys.keys():  # a list has a value for each layer
            fields[_FIELDS[key]] = (
                min(keys[key], default=0) if type(keys[key]) is list else keys[key]
            )
        fields |= {"tied_head": "output.weight" not in tensors} | _BLOCKS[self._name]
        fields["vocab_size"] = self._file.shape_of("token_embd.weight")[0]
        if "blk.0.attn_q.weight" in tensors:
            biased = [f"blk.0.{x}.bias" in tensors for x in ("attn_q", "attn_output", "ffn_up")]
            fields["biases"] = _BIASES.get((biased[0], biased[1], biased[2]), "all")
        if keys.get("rope.scaling.type", "none") != "none" and keys.get("rope.scaling.factor"):
            fields["rotary_scaling_kind"] = keys["rope.scaling.type"]
            fields |= {"rotary_scaling": keys["rope.scaling.factor"], "rotary_high_turns": 32}
        if keys.get("rope.scaling.finetuned") is False and self._name == "granite":
            raise UserError("it has no positions at all")
        plain = ModelConfig(**fields)

        if self._name != "gpt2":
            rotated = keys.get("rope.dimension_count", plain.head_dim)
            fields["rotary_fraction"] = math.ceil(1e6 * rotated / plain.head_dim) / 1e6
        if self._name == "gemma3" and keys.get("attention.sliding_window"):
            period = keys.get("attention.sliding_window_pattern", 6)
            fields["window_pattern"] = "S" * min(period - 1, plain.n_layer) + "L"
            fields["sliding_window"] = keys["attention.sliding_window"]
            fields["sliding_rotary_base"] = keys.get("rope.freq_base_swa", 10000)
        if self._name == "gemma3" and plain.n_layer == 62:  # as in `gguf_model.py`
            fields["query_scalar"] = plain.n_embd // plain.n_head
        return ModelConfig(**fields)

    def _with_rope_factors(self, config: ModelConfig) -> ModelConfig:
        """A file has Llama 3's scaling only as its results, so its settings are searched for."""
        if _ROPE_FACTORS not in self._file.tensors:
            return config
        factors_R = self._file.read(_ROPE_FACTORS)
        for context in (8192, *(2**power for power in range(20))):
            scaled = dataclasses.replace(
                config, rotary_scaling=float(factors_R.max()), rotary_original_context=context
            )
            ours_R = gguf_model.rope_scaling_factors(scaled).get(_ROPE_FACTORS, np.ones(1))
            if len(factors_R) == config.rotary_pairs and np.allclose(ours_R, factors_R, 1e-4):
                return scaled
        raise UserError(f"its {_ROPE_FACTORS} are not those of Llama 3's usual scaling")

    def read(self, spec: Spec) -> NDArray[Any]:
        parts = list(map(self._file.read, gguf_model.shapes_of(self.config, spec)))
        if len(parts) < 3:  # only separate queries, keys and values are in another order
            return np.concatenate(parts)
        if self._name in gguf_model.ROTATES_NEIGHBOURS:
            parts[:2] = [
                gguf_model.swap_within_heads(part, self.config.rotary_pairs, 2)
                for part in parts[:2]
            ]
        return family_of(self.config).to_ours(spec, parts)

    def grids(self) -> dict[str, Grid]:
        """For each quantised matrix, the smallest grid that holds all its parts as they are."""
        grids = {}
        for spec in specs(self.config):
            types = map(self._file.type_of, gguf_model.shapes_of(self.config, spec))
            if len(spec.shape) == 2 and None not in (parts := list(map(_GRIDS.get, types))):
                bits, groups, offsets, _ = zip(*filter(None, parts), strict=True)
                grids[spec.name] = Grid(max(bits), min(groups), any(offsets), is_exact=True)
        return grids


def generation_config_in(keys: dict[str, Any]) -> dict[str, Any]:
    """A file's end tokens, sampling and labels, as a generation_config.json would have them."""
    ends = [keys.get(f"tokenizer.ggml.{kind}_token_id") for kind in ENDS]
    ends += keys.get("tokenizer.ggml.eos_token_ids", [])
    stored: dict[str, Any] = {"eos_token_id": [end for end in ends if end is not None]}
    for name in SAMPLING_NUMBERS:
        if (key := f"general.sampling.{gguf_model.SAMPLING_KEYS.get(name, name)}") in keys:
            stored[name] = round(keys[key], 6)
    if "temperature" in stored:
        stored["do_sample"] = stored["temperature"] > 0
    if gguf_model.LABELS_KEY in keys:
        stored[LABELS] = keys[gguf_model.LABELS_KEY]
    return stored
