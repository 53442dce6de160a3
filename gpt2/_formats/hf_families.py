"""Hugging Face's GPT-2 and GPT-NeoX: their config.json, and their tensors' names and layouts."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from numpy.typing import NDArray

from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import Spec
from gpt2._settings import Gelu
from gpt2.errors import UserError

_GELUS: dict[str, Gelu] = {"gelu_new": "tanh", "gelu": "erf"}  # those that we write come first
_GELUS |= {"gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_python": "erf"}
_GELUS |= {"gelu_python_tanh": "tanh", "gelu_accurate": "tanh"}


class Family(ABC):
    prefix: ClassVar[str]  # of all names but the head's; older files leave it out
    # Keys of config.json: for our fields, with their defaults; and those that must have one value.
    keys: ClassVar[dict[str, tuple[str, Any]]]
    fixed: ClassVar[dict[str, Any]]
    activation: ClassVar[tuple[str, str]]
    mlp_width: ClassVar[str]
    written: ClassVar[dict[str, Any]]

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @classmethod
    def read(cls, stored: dict[str, Any], origin: str) -> ModelConfig:
        gelu = stored.get(*cls.activation)
        for key, wanted in (cls.fixed | {"is_causal": True, "quantization_config": None}).items():
            if stored.get(key, wanted) != wanted:
                raise UserError(f"{origin} has {key} = {stored[key]}; only {wanted} is supported")
        if not isinstance(gelu, str) or gelu not in _GELUS:
            raise UserError(f"{origin} has {cls.activation[0]} = {gelu}; only GELU is supported")
        fields = {field: stored.get(*key) for field, key in cls.keys.items()}
        try:
            config = ModelConfig(**fields, gelu=_GELUS[gelu])
        except UserError as error:
            raise UserError(f"the config.json of {origin} describes no model: {error}") from error
        if (width := stored.get(cls.mlp_width)) not in (None, config.mlp_width):
            raise UserError(f"{origin} has {cls.mlp_width} = {width}; only 4 widths is supported")
        return config

    def describe(self) -> dict[str, Any]:
        stored = {key: getattr(self.config, field) for field, (key, _) in self.keys.items()}
        gelu = next(name for name, form in _GELUS.items() if form == self.config.gelu)
        return (
            self.written
            | stored
            | {self.activation[0]: gelu, self.mlp_width: self.config.mlp_width}
        )

    def plain_name(self, stored: str) -> str:
        """A stored tensor's name without what only says how the model was held when it was saved.

        DistributedDataParallel adds "module", and torch.compile "_orig_mod".
        """
        parts = [part for part in stored.split(".") if part not in ("module", "_orig_mod")]
        name = ".".join(parts).removeprefix(self.prefix)
        return "lm_head.weight" if name == "embed_out.weight" else name

    @abstractmethod
    def name(self, spec: Spec) -> str: ...

    def shape(self, spec: Spec) -> tuple[int, ...]:
        return spec.shape

    @abstractmethod
    def convert(self, spec: Spec, values: NDArray[Any], *, to_ours: bool) -> NDArray[Any]: ...


class GPT2(Family):
    prefix, activation, mlp_width = "transformer.", ("activation_function", "gelu_new"), "n_inner"
    keys: ClassVar = {
        "n_layer": ("n_layer", 12), "n_head": ("n_head", 12), "n_embd": ("n_embd", 768),
        "vocab_size": ("vocab_size", 50257), "context": ("n_positions", 1024),
        "norm_eps": ("layer_norm_epsilon", 1e-5), "tied_head": ("tie_word_embeddings", True),
    }  # fmt: skip
    fixed: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    written: ClassVar = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
    } | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)

    @classmethod
    def read(cls, stored: dict[str, Any], origin: str) -> ModelConfig:
        """transformers also knows GPT-2's sizes by the names that other models have for them."""
        aliases = {
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        }
        renamed = {aliases[key]: value for key, value in stored.items() if key in aliases}
        return super().read(stored | renamed, origin)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"n_ctx": self.config.context}  # llama.cpp's converter reads it

    def name(self, spec: Spec) -> str:
        return spec.name if spec.name == "lm_head.weight" else self.prefix + spec.name

    def shape(self, spec: Spec) -> tuple[int, ...]:
        """A block's matrices are (inputs, outputs)."""
        return spec.shape[::-1] if spec.name.startswith("h.") else spec.shape

    def convert(self, spec: Spec, values: NDArray[Any], *, to_ours: bool) -> NDArray[Any]:
        return values.T if spec.name.startswith("h.") else values


def rope_parameters(stored: dict[str, Any], origin: str) -> dict[str, Any]:
    """The settings of rotary positions, under whichever of their names a config has them."""
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"the rope_parameters of {origin} should be an object, not {rope!r}")
    return rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}


_NEOX_NAMES = {
    "wte": "embed_in", "ln_f": "final_layer_norm", "h": "layers", "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm", "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense", "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}  # fmt: skip


class NeoX(Family):
    prefix, activation, mlp_width = "gpt_neox.", ("hidden_act", "gelu"), "intermediate_size"
    keys: ClassVar = {
        "n_layer": ("num_hidden_layers", 44), "n_head": ("num_attention_heads", 64),
        "n_embd": ("hidden_size", 6144), "vocab_size": ("vocab_size", 50432),
        "context": ("max_position_embeddings", 2048), "norm_eps": ("layer_norm_eps", 1e-5),
        "tied_head": ("tie_word_embeddings", False), "rotary_fraction": ("rotary_pct", 0.25),
        "rotary_base": ("rotary_emb_base", 10000),
        "parallel_residual": ("use_parallel_residual", True),
    }  # fmt: skip
    fixed: ClassVar = {"attention_bias": True, "rope_type": "default"}
    written: ClassVar = {"model_type": "gpt_neox", "architectures": ["GPTNeoXForCausalLM"]}

    @classmethod
    def read(cls, stored: dict[str, Any], origin: str) -> ModelConfig:
        """transformers 5 writes the rotary settings under new names, and reads the old ones too."""
        newer = stored | rope_parameters(stored, origin)
        for old, new in (
            ("rotary_pct", "partial_rotary_factor"),
            ("rotary_emb_base", "rope_theta"),
        ):
            if new in newer:
                newer[old] = newer[new]
        config = super().read(newer, origin)
        if not config.rotary_fraction:
            raise UserError(f"{origin} has no positions at all, which is not supported")
        return config

    def name(self, spec: Spec) -> str:
        module, _, kind = spec.name.rpartition(".")
        if module == "lm_head":
            return "embed_out.weight"
        parts = [_NEOX_NAMES.get(part, part) for part in module.split(".", 2)]
        return f"{self.prefix}{'.'.join(parts)}.{kind}"

    def convert(self, spec: Spec, values: NDArray[Any], *, to_ours: bool) -> NDArray[Any]:
        """The rows of QKV run as (H, 3, D) there, and as (3, H, D) here."""
        if spec.stacked == 1:
            return values
        order = (self.config.n_head, 3) if to_ours else (3, self.config.n_head)
        return values.reshape(*order, -1).swapaxes(0, 1).reshape(spec.shape)


FAMILIES: dict[str, type[Family]] = {"gpt2": GPT2, "gpt_neox": NeoX}


def family_of(config: ModelConfig) -> Family:
    """The class of transformers that computes this architecture. Raises UserError if none does."""
    family = NeoX if config.rotary_fraction else GPT2
    if beyond := config.options_beyond([*family.keys, "gelu"]):
        positions = "rotary" if config.rotary_fraction else "learned"
        raise UserError(f"transformers has no model with {positions} positions and {beyond[0]}")
    return family(config)
