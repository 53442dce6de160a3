"""GPT-2 and GPT-NeoX in transformers, and which of all the classes fits an architecture."""

from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from gpt2._formats.hf_family import Family, Stored, gelu_name, read_gelu, renamed, swap_row_groups
from gpt2._formats.hf_llamas import (
    DenseGraniteHybrid,
    Gemma3,
    Granite,
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    SmolLM3,
)
from gpt2._model.architecture import GRANITE, ModelConfig
from gpt2._model.spec import Spec
from gpt2._settings import flag
from gpt2.errors import UserError


def _unless_default_width(mlp_width: Any, width: Any) -> Any:
    """The MLP's width, or None for the default of 4 * `width`, so that it equals a preset."""
    return None if isinstance(width, int) and mlp_width == 4 * width else mlp_width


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
    options = ("gelu", "mlp_width")

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        return {
            "gelu": read_gelu(stored, origin, "activation_function", "gelu_new"),
            "mlp_width": _unless_default_width(stored.get("n_inner"), stored.get("n_embd", 768)),
        }

    def _other_keys(self) -> Stored:
        return {
            "activation_function": gelu_name(self.config),
            "n_inner": self.config.mlp_dim,
            "n_ctx": self.config.context,  # llama.cpp's converter reads it
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }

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
    options = GPT2.options

    @classmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        if stored.get("rotary_pct") == 0:
            raise UserError(f"{origin} has no positions at all, which is not supported")
        width = stored.get("hidden_size", 6144)
        return {
            "gelu": read_gelu(stored, origin, "hidden_act", "gelu"),
            "mlp_width": _unless_default_width(stored.get("intermediate_size"), width),
            "biases": "all" if stored.get("attention_bias", True) else "mlp",
        }

    def _other_keys(self) -> Stored:
        return {"hidden_act": gelu_name(self.config), "intermediate_size": self.config.mlp_dim}

    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        module, kind = renamed(spec, _NEOX_NAMES)
        name = "embed_out.weight" if module == "lm_head" else f"{self.prefix}{module}.{kind}"
        return {name: spec.shape}

    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """transformers orders the rows of QKV as (H, 3, D), and we as (3, H, D)."""
        if spec.stacked == 1:
            return tensors[0]
        return swap_row_groups(tensors[0], self.config.n_head, 3)

    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        return [values if spec.stacked == 1 else swap_row_groups(values, 3, self.config.n_head)]


FAMILIES = {
    family.model_type: family
    for family in (
        GPT2,
        NeoX,
        Llama,
        Qwen2,
        Qwen3,
        Mistral,
        SmolLM3,
        Gemma3,
        Granite,
        DenseGraniteHybrid,
    )
}
WITH_VISION = "gemma3"  # the `model_type` of a Gemma whose text model lies beside a vision tower
FAMILIES |= {WITH_VISION: Gemma3, "ministral": Mistral}
VISION = ("vision_tower.", "multi_modal_projector.")  # the names of its other tensors


def family_of(config: ModelConfig) -> Family:
    """The class of transformers nearest to this architecture. See `require_expressible`."""
    if config.mlp == "gelu":
        return NeoX(config) if config.rotary_fraction else GPT2(config)
    if config.mlp == "geglu":
        return Gemma3(config)
    if any(getattr(config, name) != getattr(ModelConfig, name) for name in GRANITE):
        return Granite(config)
    if config.qk_norm:
        return Qwen3(config)
    slides = [config.window_of(layer) is not None for layer in range(config.n_layer)]
    if all(slides) and config.biases == "none" and "N" not in config.rotary_pattern:
        return Mistral(config)
    if config.sliding_window is not None or "N" in config.rotary_pattern:
        return SmolLM3(config)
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
                type(family) in (Llama, Gemma3) and config.n_embd % config.n_head != 0
            ),
        }
        for option in ("qk_norm", "branch_norms", "scaled_embedding"):
            needs[flag(f"no_{option}")] = option in family.block and not getattr(config, option)
        problems += [problem for problem, is_there in needs.items() if is_there]
    if problems:
        raise UserError(
            f"{program} has no such model: the nearest is {family.model_class}, which cannot "
            f"have {problems[0]}"
        )
