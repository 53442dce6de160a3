"""Llama in transformers, and the classes that descend from it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.hf_family import (
    Family,
    Stored,
    read_gelu,
    renamed,
    require,
    section,
    swap_row_groups,
    unsupported,
)
from gpt2._model.architecture import ARCHITECTURES, GRANITE, ROTARY_SCALING, ModelConfig
from gpt2._model.spec import Spec
from gpt2._settings import Biases
from gpt2.errors import UserError

_LLAMA_NAMES = {
    "wte": "embed_tokens",
    "ln_f": "norm",
    "h": "layers",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "self_attn",
    "mlp.c_fc": "mlp",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.c_proj": "mlp.down_proj",
    "attn.q_norm": "self_attn.q_norm",
    "attn.k_norm": "self_attn.k_norm",
}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# For each kind of scaling: our fields, and their keys.
_SCALINGS = {
    "linear": {"rotary_scaling": "factor"},
    "llama3": {
        "rotary_scaling": "factor",
        "rotary_original_context": _ORIGINAL_CONTEXT,
        "rotary_low_turns": "low_freq_factor",
        "rotary_high_turns": "high_freq_factor",
    },
    "yarn": {
        "rotary_scaling": "factor",
        "rotary_original_context": _ORIGINAL_CONTEXT,
        "rotary_low_turns": "beta_slow",
        "rotary_high_turns": "beta_fast",
    },
}
_LAYER_TYPES = {"sliding_attention": "S", "full_attention": "L"}
_OF_THE_WHOLE_GEMMA = ("tie_word_embeddings", "quantization_config")


def _read_scaling(stored: Stored, origin: str, context: int) -> dict[str, Any]:
    if (kind := stored["rope_type"]) == "default":
        return {}
    if kind not in list(_SCALINGS):
        raise unsupported(origin, stored, "rope_type", "default, linear, llama3 or yarn")
    defaults = {_ORIGINAL_CONTEXT: context, "beta_slow": 1, "beta_fast": 32}
    fields = {"rotary_scaling_kind": kind}
    for field, key in _SCALINGS[kind].items():
        fields[field] = stored.get(key) or defaults.get(key)
        if fields[field] is None:
            raise UserError(f"{origin} has rope_type = {kind}, and lacks its {key}")
    if kind == "yarn":
        require(origin, stored, {"truncate": True, "mscale_all_dim": None})
        fields["rotary_magnitude"] = stored.get("attention_factor")
        if fields["rotary_scaling"] == 1 and fields["rotary_magnitude"] not in (None, 1):
            raise unsupported(origin, stored, "attention_factor", "1, with a factor of 1,")
    return fields


def _all_but_each(stored: Stored, origin: str, key: str, default: int, letters: str) -> str:
    """The pattern in which each nth layer has the second of two letters."""
    period = stored.get(key, default)
    if type(period) is not int or not 0 < period <= 1024:
        raise unsupported(origin, stored, key, "a number from 1 to 1024")
    return letters[0] * (period - 1) + letters[1]


def _layer_types(config: ModelConfig) -> list[str]:
    layers = range(config.n_layer)
    return ["sliding_attention" if config.window_of(n) else "full_attention" for n in layers]


class Llama(Family):
    model_type, model_class, prefix = "llama", "LlamaForCausalLM", "model."
    keys: ClassVar[dict[str, tuple[str, Any]]] = {
        "n_layer": ("num_hidden_layers", 32),
        "n_head": ("num_attention_heads", 32),
        "n_kv_head": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "n_embd": ("hidden_size", 4096),
        "mlp_width": ("intermediate_size", 11008),
        "vocab_size": ("vocab_size", 32000),
        "context": ("max_position_embeddings", 2048),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tied_head": ("tie_word_embeddings", False),
        "rotary_base": ("rope_theta", 10000),
    }
    fixed: ClassVar[Stored] = {"hidden_act": "silu", "partial_rotary_factor": 1}
    options: ClassVar[tuple[str, ...]] = ("rotary_scaling", *ROTARY_SCALING)
    names: ClassVar = _LLAMA_NAMES
    block: ClassVar = ARCHITECTURES["llama"]
    # Which biases the model has, by whether its config has attention_bias and mlp_bias.
    biases: ClassVar[dict[tuple[bool, bool], Biases]] = {
        (False, False): "none",
        (True, False): "attention",
        (False, True): "mlp",
        (True, True): "all",
    }

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        switches = bool(stored.get("attention_bias")), bool(stored.get("mlp_bias"))
        scaling = _read_scaling(stored, origin, stored.get(*cls.keys["context"]))
        return cls.block | {"biases": cls.biases[switches]} | scaling

    @classmethod
    def _pattern(cls, stored: Stored, origin: str, key: str, letters: dict[Any, str]) -> str:
        """The shortest letters that, repeated, say what a list with an entry per layer does."""
        listed, layers = stored[key], stored.get(*cls.keys["n_layer"])
        is_whole = isinstance(listed, list) and type(layers) is int and len(listed) >= layers > 0
        if not is_whole or any(entry not in list(letters) for entry in listed):
            raise unsupported(origin, stored, key, f"one of {list(letters)} for each layer")
        whole = "".join(letters[entry] for entry in listed[:layers])
        return next(whole[:n] for n in range(1, layers + 1) if whole.startswith(whole[n:]))

    @classmethod
    def _windows(cls, stored: Stored, origin: str, window: Any, pattern: str) -> dict[str, Any]:
        """The fields of the sliding windows. `pattern` holds unless the config lists its layers."""
        if stored.get("layer_types") is not None:
            pattern = cls._pattern(stored, origin, "layer_types", _LAYER_TYPES)
        if window is None or "S" not in pattern:
            return {}
        return {"sliding_window": window, "window_pattern": pattern}

    def _other_keys(self) -> Stored:
        """These are the keys of transformers 4, which version 5 reads too."""
        config = self.config
        stored: Stored = {
            "hidden_act": "silu",
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_dim,
            "intermediate_size": config.mlp_dim,
            "attention_bias": config.has_projection_bias,
            "mlp_bias": config.has_mlp_biases,
        }
        if config.rotary_scaling != 1:
            kind = config.rotary_scaling_kind
            scaling = {key: getattr(config, field) for field, key in _SCALINGS[kind].items()}
            if kind == "yarn" and config.rotary_magnitude is not None:
                scaling["attention_factor"] = config.rotary_magnitude
            stored["rope_scaling"] = {"rope_type": kind} | scaling
        return stored

    def expressible(self) -> list[str]:
        config, fields = self.config, super().expressible()
        fields += [name for name, value in self.block.items() if getattr(config, name) == value]
        return [*fields, "biases"] if config.biases in self.biases.values() else fields

    def _rows_of_parts(self, spec: Spec) -> dict[str, int]:
        """The separate linear layers that one of ours fuses, with each one's output size."""
        part = spec.shape[0] // spec.stacked
        if ".c_attn." in spec.name:
            return {"q_proj": self.config.queries_per_key * part, "k_proj": part, "v_proj": part}
        return {"gate_proj": part, "up_proj": part}

    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        module, kind = renamed(spec, self.names)
        if module != "lm_head":
            module = self.prefix + module
        if spec.stacked == 1:
            return {f"{module}.{kind}": spec.shape}
        parts = self._rows_of_parts(spec).items()
        return {f"{module}.{part}.{kind}": (rows, *spec.shape[1:]) for part, rows in parts}

    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """transformers orders the rows of the queries as (H, G, D), and we as (G, H, D)."""
        first, *others = tensors
        if ".c_attn." in spec.name:
            first = swap_row_groups(first, self.config.kv_heads, self.config.queries_per_key)
        return np.concatenate([first, *others]) if others else first

    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        if spec.stacked == 1:
            return [values]
        ends = np.cumsum(list(self._rows_of_parts(spec).values()))
        first, *others = np.split(values, ends[:-1])
        if ".c_attn." in spec.name:
            first = swap_row_groups(first, self.config.queries_per_key, self.config.kv_heads)
        return [first, *others]


class Qwen2(Llama):
    """Llama, with biases on queries, keys and values whatever the config says."""

    model_type, model_class = "qwen2", "Qwen2ForCausalLM"
    keys: ClassVar = Llama.keys | {
        "n_kv_head": ("num_key_value_heads", 32),
        "mlp_width": ("intermediate_size", 22016),
        "vocab_size": ("vocab_size", 151936),
        "context": ("max_position_embeddings", 32768),
    }
    fixed: ClassVar = Llama.fixed | {"use_sliding_window": False}
    biases: ClassVar[dict[tuple[bool, bool], Biases]] = dict.fromkeys(Llama.biases, "qkv")

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        kinds = stored.get("layer_types") or []
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            raise unsupported(origin, stored, "layer_types", "full_attention")
        return super()._other_fields(stored, origin)


class Qwen3(Qwen2):
    """Llama, with a norm on queries and keys, and never a bias in the MLP."""

    model_type, model_class = "qwen3", "Qwen3ForCausalLM"
    keys: ClassVar = Qwen2.keys | {"head_size": ("head_dim", 128)}
    block: ClassVar = ARCHITECTURES["qwen3"]
    biases: ClassVar[dict[tuple[bool, bool], Biases]] = {
        (attention, mlp): "attention" if attention else "none" for attention, mlp in Llama.biases
    }


class Mistral(Llama):
    """Llama, with a sliding window in every layer, and never a bias."""

    model_type, model_class = "mistral", "MistralForCausalLM"
    keys: ClassVar = Llama.keys | {
        "n_kv_head": ("num_key_value_heads", 8),
        "mlp_width": ("intermediate_size", 14336),
        "context": ("max_position_embeddings", 131072),
    }
    biases: ClassVar[dict[tuple[bool, bool], Biases]] = dict.fromkeys(Llama.biases, "none")
    options = (*Llama.options, "sliding_window", "window_pattern")

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        # Only Ministral's layers differ.
        windows = cls._windows(stored, origin, stored.get("sliding_window", 4096), "S")
        return super()._other_fields(stored, origin) | windows

    def _other_keys(self) -> Stored:
        return super()._other_keys() | {"sliding_window": self.config.sliding_window}


class SmolLM3(Llama):
    """Llama, with layers that have no positions. Any layer may have a sliding window."""

    model_type, model_class = "smollm3", "SmolLM3ForCausalLM"
    keys: ClassVar = Llama.keys | {
        "n_layer": ("num_hidden_layers", 36),
        "n_head": ("num_attention_heads", 16),
        "n_kv_head": ("num_key_value_heads", 4),
        "n_embd": ("hidden_size", 2048),
        "vocab_size": ("vocab_size", 128256),
        "context": ("max_position_embeddings", 32768),
        "tied_head": ("tie_word_embeddings", True),
        "rotary_base": ("rope_theta", 2000000),
    }
    options = (*Mistral.options, "rotary_pattern")

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        if stored.get("no_rope_layers") is None:
            rotary = _all_but_each(stored, origin, "no_rope_layer_interval", 4, "RN")
        else:  # in spite of its name, it has 1 for a layer that does rotate
            rotary = cls._pattern(stored, origin, "no_rope_layers", {1: "R", 0: "N"})
        slides = stored.get("use_sliding_window")
        usual = rotary.replace("R", "L").replace("N", "S") if slides else "L"
        windows = cls._windows(stored, origin, stored.get("sliding_window"), usual)
        return super()._other_fields(stored, origin) | windows | {"rotary_pattern": rotary}

    def _other_keys(self) -> Stored:
        config = self.config
        return super()._other_keys() | {
            "no_rope_layers": [int(config.rotates(layer)) for layer in range(config.n_layer)],
            "layer_types": _layer_types(config),
            "sliding_window": config.sliding_window,
            "use_sliding_window": config.sliding_window is not None,
            "pad_token_id": None,  # its default may lie beyond the vocabulary
        }


class Granite(Llama):
    """Llama, with four constant factors."""

    model_type, model_class = "granite", "GraniteForCausalLM"
    keys: ClassVar = Llama.keys | {name: (name, 1.0) for name in GRANITE}

    def _other_keys(self) -> Stored:
        factor = self.config.attention_multiplier or self.config.head_dim**-0.5
        return super()._other_keys() | {"attention_multiplier": factor}


class DenseGraniteHybrid(Granite):
    """Granite 4's class, where it has neither Mamba layers nor experts. It exports as Granite."""

    model_type = "granitemoehybrid"
    keys: ClassVar = Granite.keys | {"mlp_width": ("shared_intermediate_size", 1024)}
    names: ClassVar = _LLAMA_NAMES | {
        "mlp.c_fc": "shared_mlp",
        "mlp.c_proj": "shared_mlp.output_linear",
    }
    biases: ClassVar = Qwen3.biases

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        kinds = stored.get("layer_types") or stored.get("layers_block_type") or ["mamba"]
        if any(kind not in ("attention", "full_attention") for kind in kinds):
            raise UserError(f"{origin} has Mamba layers, and only attention is supported")
        if stored.get("num_local_experts", 8):
            raise UserError(
                f"{origin} is a mixture of experts, and only dense models are supported"
            )
        if stored.get("position_embedding_type") != "rope":
            raise UserError(f"{origin} has no positions at all, which is not supported")
        return super()._other_fields(stored, origin)

    def _rows_of_parts(self, spec: Spec) -> dict[str, int]:
        is_mlp = ".c_fc." in spec.name
        return {"input_linear": spec.shape[0]} if is_mlp else super()._rows_of_parts(spec)


class Gemma3(Llama):
    """Gemma 3's text model. Each of its norms stores its weight less 1."""

    model_type, model_class = "gemma3_text", "Gemma3ForCausalLM"
    keys: ClassVar = Llama.keys | {
        "n_layer": ("num_hidden_layers", 26),
        "n_head": ("num_attention_heads", 8),
        "n_kv_head": ("num_key_value_heads", 4),
        "head_size": ("head_dim", 256),
        "n_embd": ("hidden_size", 2304),
        "mlp_width": ("intermediate_size", 9216),
        "vocab_size": ("vocab_size", 262208),
        "context": ("max_position_embeddings", 131072),
        "tied_head": ("tie_word_embeddings", True),
        "rotary_base": ("rope_theta", 1000000),
        "query_scalar": ("query_pre_attn_scalar", 256),
    }
    fixed: ClassVar[Stored] = {
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
        "partial_rotary_factor": 1,
    }
    names: ClassVar = _LLAMA_NAMES | {
        "ln_1_post": "post_attention_layernorm",
        "ln_2": "pre_feedforward_layernorm",
        "ln_2_post": "post_feedforward_layernorm",
    }
    options = (*Mistral.options, "gelu", "sliding_rotary_base")
    block: ClassVar = ARCHITECTURES["gemma3"]
    biases: ClassVar = Qwen3.biases

    @classmethod
    def _flattened(cls, stored: Stored, origin: str) -> Stored:
        """transformers 5 has a section of RoPE settings for each kind of layer."""
        if "text_config" in stored:
            outer = {key: stored[key] for key in _OF_THE_WHOLE_GEMMA if key in stored}
            stored = section(stored, "text_config", origin) | outer
        by_kind = section(stored, "rope_parameters", origin)
        sliding = section(by_kind, "sliding_attention", origin)
        require(f"the sliding_attention of {origin}", sliding, {"rope_type": "default"})
        full = section(by_kind, "full_attention", origin) | section(stored, "rope_scaling", origin)
        local_base = sliding.get("rope_theta", stored.get("rope_local_base_freq", 10000))
        return super()._flattened(stored | {"rope_scaling": full}, origin) | {
            "rope_local_base_freq": local_base,
            "use_bidirectional_attention": bool(stored.get("use_bidirectional_attention")),
        }

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        usual = _all_but_each(stored, origin, "sliding_window_pattern", 6, "SL")
        if fields := cls._windows(stored, origin, stored.get("sliding_window", 4096), usual):
            fields["sliding_rotary_base"] = stored["rope_local_base_freq"]
        fields["gelu"] = read_gelu(stored, origin, "hidden_activation", "gelu_pytorch_tanh")
        return super()._other_fields(stored, origin) | fields

    def _other_keys(self) -> Stored:
        config, stored = self.config, super()._other_keys()
        del stored["hidden_act"], stored["mlp_bias"]
        return stored | {
            "hidden_activation": "gelu_pytorch_tanh" if config.gelu == "tanh" else "gelu",
            "query_pre_attn_scalar": config.query_scalar or config.head_dim,
            "layer_types": _layer_types(config),
            "sliding_window": config.sliding_window or config.context,
            "rope_local_base_freq": config.sliding_rotary_base or config.rotary_base,
        }

    def expressible(self) -> list[str]:
        fields = super().expressible()
        if self.config.sliding_window and not self.config.sliding_rotary_base:
            fields.remove("rotary_scaling")  # the sliding layers would be scaled too
        return fields

    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        values = super().to_ours(spec, tensors)
        return values + 1 if spec.mean == 1 else values

    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        return super().to_theirs(spec, values - 1 if spec.mean == 1 else values)
