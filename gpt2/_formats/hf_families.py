"""The model classes of transformers that we support: their config.json and tensor layouts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpt2._model.architecture import ARCHITECTURES, ModelConfig
from gpt2._model.spec import Spec
from gpt2._settings import Biases, Gelu
from gpt2.errors import UserError

Stored = dict[str, Any]  # the content of a config.json

_GELUS: dict[str, Gelu] = {"gelu_new": "tanh", "gelu": "erf"}  # exports use these two names
_GELUS |= {"gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_python": "erf"}
_GELUS |= {"gelu_python_tanh": "tanh", "gelu_accurate": "tanh"}


class Family(ABC):
    """One `model_type` of transformers."""

    model_type: ClassVar[str]
    model_class: ClassVar[str]
    prefix: ClassVar[str]  # of all names but the head's; older files leave it out
    # For each of our fields that is a plain key of config.json: that key, and its default.
    keys: ClassVar[dict[str, tuple[str, Any]]]
    # Keys that would change the mathematics, with the one value at which they do not.
    fixed: ClassVar[Stored]
    # Other spellings of keys, each with the spelling that we read.
    aliases: ClassVar[dict[str, str]] = {}
    is_rotary: ClassVar[bool] = True

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @classmethod
    def read(cls, stored: Stored, origin: str) -> ModelConfig:
        """The architecture that a config.json describes. Raises UserError if we lack it."""
        if cls.is_rotary:
            stored = _with_rope_parameters(stored, origin)
        stored = stored | {key: stored[x] for x, key in cls.aliases.items() if x in stored}
        for key, wanted in (cls.fixed | {"is_causal": True, "quantization_config": None}).items():
            if stored.get(key, wanted) != wanted:
                raise _unsupported(origin, stored, key, wanted)
        fields = {field: stored.get(*key) for field, key in cls.keys.items()}
        fields |= cls._other_fields(stored, origin)
        try:
            return ModelConfig(**fields)
        except UserError as error:
            raise UserError(f"the config.json of {origin} describes no model: {error}") from error

    @classmethod
    @abstractmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        """The fields of a ModelConfig that are not a plain copy of one key."""

    def describe(self) -> Stored:
        """The config.json of our architecture."""
        plain = {key: getattr(self.config, field) for field, (key, _) in self.keys.items()}
        named = {"model_type": self.model_type, "architectures": [self.model_class]}
        return named | plain | self._other_keys()

    @abstractmethod
    def _other_keys(self) -> Stored:
        """The reverse of `_other_fields`."""

    @abstractmethod
    def expressible(self) -> list[str]:
        """The fields of our config whose values this class of transformers can represent."""

    def plain_name(self, stored: str) -> str:
        """A stored tensor's name, without the model's prefix and those that wrappers add.

        DistributedDataParallel adds "module", and torch.compile "_orig_mod".
        """
        parts = [part for part in stored.split(".") if part not in ("module", "_orig_mod")]
        name = ".".join(parts).removeprefix(self.prefix)
        return "lm_head.weight" if name == "embed_out.weight" else name

    @abstractmethod
    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the stored tensors that make up one of our parameters."""

    @abstractmethod
    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """One of our parameters, from the stored tensors in the order of `tensors`."""

    @abstractmethod
    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        """The reverse of `to_ours`."""


def _unsupported(origin: str, stored: Stored, key: str, supported: Any) -> UserError:
    return UserError(f"{origin} has {key} = {stored[key]}; only {supported} is supported")


def _read_gelu(stored: Stored, origin: str, key: str, default: str) -> Gelu:
    name = stored.get(key, default)
    if not isinstance(name, str) or name not in _GELUS:
        raise _unsupported(origin, stored, key, "GELU")
    return _GELUS[name]


def _gelu_name(config: ModelConfig) -> str:
    return next(name for name, form in _GELUS.items() if form == config.gelu)


def _unless_default_width(mlp_width: Any, width: Any) -> Any:
    """The MLP's width, or None for the default of 4 * `width`, so that it equals a preset."""
    return None if isinstance(width, int) and mlp_width == 4 * width else mlp_width


def _with_rope_parameters(stored: Stored, origin: str) -> Stored:
    """The config with the RoPE settings at its top level, whichever section had them."""
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"the rope_parameters of {origin} should be an object, not {rope!r}")
    return stored | rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}


def _renamed(spec: Spec, names: dict[str, str]) -> tuple[str, str]:
    """A parameter's module name, translated by `names`, and "weight" or "bias"."""
    module, _, kind = spec.name.rpartition(".")
    return ".".join(names.get(part, part) for part in module.split(".", 2)), kind


class GPT2(Family):
    model_type, model_class, prefix = "gpt2", "GPT2LMHeadModel", "transformer."
    keys: ClassVar = {
        "n_layer": ("n_layer", 12),
        "n_head": ("n_head", 12),
        "n_embd": ("n_embd", 768),
        "vocab_size": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
    }
    fixed: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    aliases: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    is_rotary = False

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        return {
            "gelu": _read_gelu(stored, origin, "activation_function", "gelu_new"),
            "mlp_width": _unless_default_width(stored.get("n_inner"), stored.get("n_embd", 768)),
        }

    def _other_keys(self) -> Stored:
        return {
            "activation_function": _gelu_name(self.config),
            "n_inner": self.config.mlp_dim,
            "n_ctx": self.config.context,  # llama.cpp's converter reads it
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }

    def expressible(self) -> list[str]:
        return [*self.keys, "gelu", "mlp_width"]

    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """GPT-2 stores a block's matrices transposed, as (inputs, outputs)."""
        name = spec.name if spec.name == "lm_head.weight" else self.prefix + spec.name
        return {name: spec.shape[::-1] if spec.name.startswith("h.") else spec.shape}

    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return tensors[0].T if spec.name.startswith("h.") else tensors[0]

    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        return [values.T if spec.name.startswith("h.") else values]


_NEOX_NAMES = {
    "wte": "embed_in",
    "ln_f": "final_layer_norm",
    "h": "layers",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}


class NeoX(Family):
    model_type, model_class, prefix = "gpt_neox", "GPTNeoXForCausalLM", "gpt_neox."
    keys: ClassVar = {
        "n_layer": ("num_hidden_layers", 44),
        "n_head": ("num_attention_heads", 64),
        "n_embd": ("hidden_size", 6144),
        "vocab_size": ("vocab_size", 50432),
        "context": ("max_position_embeddings", 2048),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "tied_head": ("tie_word_embeddings", False),
        "rotary_fraction": ("rotary_pct", 0.25),
        "rotary_base": ("rotary_emb_base", 10000),
        "parallel_residual": ("use_parallel_residual", True),
    }
    fixed: ClassVar = {"rope_type": "default"}
    aliases: ClassVar = {"partial_rotary_factor": "rotary_pct", "rope_theta": "rotary_emb_base"}

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        if stored.get("rotary_pct") == 0:
            raise UserError(f"{origin} has no positions at all, which is not supported")
        width = stored.get("hidden_size", 6144)
        return {
            "gelu": _read_gelu(stored, origin, "hidden_act", "gelu"),
            "mlp_width": _unless_default_width(stored.get("intermediate_size"), width),
            "biases": "all" if stored.get("attention_bias", True) else "mlp",
        }

    def _other_keys(self) -> Stored:
        return {"hidden_act": _gelu_name(self.config), "intermediate_size": self.config.mlp_dim}

    def expressible(self) -> list[str]:
        return [*self.keys, "gelu", "mlp_width"]

    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        module, kind = _renamed(spec, _NEOX_NAMES)
        name = "embed_out.weight" if module == "lm_head" else f"{self.prefix}{module}.{kind}"
        return {name: spec.shape}

    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """transformers orders the rows of QKV as (H, 3, D), and we as (3, H, D)."""
        if spec.stacked == 1:
            return tensors[0]
        return _swap_row_groups(tensors[0], self.config.n_head, 3)

    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        return [values if spec.stacked == 1 else _swap_row_groups(values, 3, self.config.n_head)]


def _swap_row_groups(values: NDArray[Any], outer: int, inner: int) -> NDArray[Any]:
    """Reorder rows that run as (outer, inner, ...), so that they run as (inner, outer, ...)."""
    return values.reshape(outer, inner, -1).swapaxes(0, 1).reshape(values.shape)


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
_LLAMA3_SCALING = {
    "rotary_scaling": "factor",
    "rotary_original_context": "original_max_position_embeddings",
    "rotary_low_turns": "low_freq_factor",
    "rotary_high_turns": "high_freq_factor",
}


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
        fields = cls.block | {"biases": cls.biases[switches]}
        if stored["rope_type"] == "default":
            return fields
        if stored["rope_type"] != "llama3":
            raise _unsupported(origin, stored, "rope_type", "default or llama3")
        for field, key in _LLAMA3_SCALING.items():
            if key not in stored:
                raise UserError(f"{origin} has rope_type = llama3, and lacks its {key}")
            fields[field] = stored[key]
        return fields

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
            scaling = {key: getattr(config, field) for field, key in _LLAMA3_SCALING.items()}
            stored["rope_scaling"] = {"rope_type": "llama3"} | scaling
        return stored

    def expressible(self) -> list[str]:
        config, fields = self.config, [*self.keys, *_LLAMA3_SCALING]
        fields += [name for name, value in self.block.items() if getattr(config, name) == value]
        return [*fields, "biases"] if config.biases in self.biases.values() else fields

    def _rows_of_parts(self, spec: Spec) -> dict[str, int]:
        """The separate linear layers that one of ours fuses, with each one's output size."""
        part = spec.shape[0] // spec.stacked
        if ".c_attn." in spec.name:
            return {"q_proj": self.config.queries_per_key * part, "k_proj": part, "v_proj": part}
        return {"gate_proj": part, "up_proj": part}

    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        module, kind = _renamed(spec, _LLAMA_NAMES)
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
            first = _swap_row_groups(first, self.config.kv_heads, self.config.queries_per_key)
        return np.concatenate([first, *others]) if others else first

    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        if spec.stacked == 1:
            return [values]
        ends = np.cumsum(list(self._rows_of_parts(spec).values()))
        first, *others = np.split(values, ends[:-1])
        if ".c_attn." in spec.name:
            first = _swap_row_groups(first, self.config.queries_per_key, self.config.kv_heads)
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
            raise _unsupported(origin, stored, "layer_types", "full_attention")
        return super()._other_fields(stored, origin)


class Qwen3(Qwen2):
    """Llama, with a norm on queries and keys, and never a bias in the MLP."""

    model_type, model_class = "qwen3", "Qwen3ForCausalLM"
    keys: ClassVar = Qwen2.keys | {"head_size": ("head_dim", 128)}
    block: ClassVar = ARCHITECTURES["qwen3"]
    biases: ClassVar[dict[tuple[bool, bool], Biases]] = {
        (attention, mlp): "attention" if attention else "none" for attention, mlp in Llama.biases
    }


FAMILIES = {family.model_type: family for family in (GPT2, NeoX, Llama, Qwen2, Qwen3)}


def family_of(config: ModelConfig) -> Family:
    """The class of transformers nearest to this architecture. See `require_expressible`."""
    if config.mlp == "gelu":
        return NeoX(config) if config.rotary_fraction else GPT2(config)
    if config.qk_norm:
        return Qwen3(config)
    return Qwen2(config) if config.biases == "qkv" else Llama(config)


def require_expressible(config: ModelConfig, program: str = "transformers") -> None:
    """Refuse an architecture that no class of transformers has. The error names `program`."""
    family = family_of(config)
    problems = config.options_beyond(family.expressible())
    if isinstance(family, Llama):  # it also lacks some of GPT-2's own choices
        needs = {
            "--norm layernorm": config.norm == "layernorm",
            "learned positions": not config.rotary_fraction,
            "--biases all": "biases" not in family.expressible(),
            "heads that do not divide the width": (
                family.model_type == "llama" and config.n_embd % config.n_head != 0
            ),
        }
        problems += [problem for problem, is_there in needs.items() if is_there]
    if problems:
        raise UserError(
            f"{program} has no such model: the nearest is {family.model_class}, which cannot "
            f"have {problems[0]}"
        )
