"""The shape of a model. GPT-2, Llama, Gemma and the others are settings of the same options."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gpt2._settings import (
    check_settings,
    flag,
)
from gpt2.config import ModelOptions
from gpt2.errors import UserError

# Far past any real model, and small enough that planning a typo takes no time.
_LARGEST = {"n_layer": 1024, "n_head": 1024, "n_embd": 2**17, "vocab_size": 2**24, "context": 2**24}
_LARGEST |= {"head_size": 2**17, "mlp_width": 2**20}

# These options only choose the starting weights, so they say nothing about a trained model.
INITIALISATION = ("init", "output_init", "init_std", "embedding_std")

# These say how rotary frequencies are scaled, and mean nothing while `rotary_scaling` is 1.
ROTARY_SCALING = (
    "rotary_original_context",
    "rotary_low_turns",
    "rotary_high_turns",
    "rotary_scaling_kind",
    "rotary_magnitude",
)

GRANITE = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

# What `--architecture` changes in a preset.
_LLAMA = {"norm": "rmsnorm", "mlp": "swiglu", "biases": "none", "rotary_fraction": 1.0}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt2": {
        "norm": "layernorm",
        "mlp": "gelu",
        "biases": "all",
        "rotary_fraction": 0.0,
        "qk_norm": False,
    },
    "llama": _LLAMA,
    "qwen3": _LLAMA | {"qk_norm": True},
    "gemma3": _LLAMA | dict(qk_norm=True, mlp="geglu", branch_norms=True, scaled_embedding=True),
}


def vocabulary_padding(size: int) -> int:
    """How many rows of zeros follow a vocabulary: products are faster on a multiple of 128."""
    return -size % 128


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelOptions):
    """An architecture: the options that `gpt2/config.py` declares, and what follows from them."""

    def __post_init__(self) -> None:
        check_settings(self)
        for name, most in _LARGEST.items():
            if (getattr(self, name) or 0) > most:
                raise UserError(f"{flag(name)} must be at most {most:,}, not {getattr(self, name)}")
        if self.head_size is None and self.n_embd % self.n_head:
            nearest = max(round(self.n_embd / self.n_head), 1) * self.n_head
            raise UserError(
                f"{self.n_head} heads do not divide a width of {self.n_embd}: "
                f"change --n-head, or use --n-embd {nearest}"
            )
        if self.n_head % self.kv_heads:
            raise UserError(
                f"{self.n_head} heads of queries cannot share {self.kv_heads} of keys and values "
                "equally: --n-kv-head must divide --n-head"
            )
        if self.rotary_low_turns >= self.rotary_high_turns:
            raise UserError("--rotary-low-turns must be below --rotary-high-turns")
        rotated = int(self.head_dim * self.rotary_fraction)
        if self.rotary_fraction and (rotated % 2 or not rotated):
            raise UserError(
                f"rotary positions rotate pairs, and would get {rotated} of a head's "
                f"{self.head_dim} elements: change --rotary-fraction, --n-head or --n-embd"
            )
        if self.branch_norms and self.parallel_residual:
            raise UserError("--branch-norms and --parallel-residual do not go together")
        if self.branch_norms and self.residual_multiplier != 1:
            raise UserError("--branch-norms and --residual-multiplier do not go together")
        if self.score_factor != 1 and (self.rotary_fraction != 1 or "N" in self.rotary_pattern):
            cause = "--attention-multiplier" if self.attention_multiplier else "--query-scalar"
            raise UserError(f"{cause} needs rotary positions on whole heads in every layer")
        if self.rotary_scaling_kind == "yarn" and self.rotary_base == 1:
            raise UserError("YaRN needs a --rotary-base above 1")

    def window_of(self, layer: int) -> int | None:
        """How many tokens this layer's attention sees, or None for all."""
        is_sliding = self.window_pattern[layer % len(self.window_pattern)] == "S"
        return self.sliding_window if is_sliding else None

    def rotates(self, layer: int) -> bool:
        is_marked = self.rotary_pattern[layer % len(self.rotary_pattern)] == "R"
        return is_marked and self.rotary_pairs > 0

    @property
    def score_factor(self) -> float:
        """What the usual scores of attention are multiplied by."""
        if self.attention_multiplier is not None:
            return self.attention_multiplier * math.sqrt(self.head_dim)
        return math.sqrt(self.head_dim / (self.query_scalar or self.head_dim))

    @property
    def embedding_factor(self) -> float:
        """What the embedding's output is multiplied by.

        Granite multiplies each branch by r. Dividing the whole stream by r does the same at no
        cost, since only norms read it, and they ignore its scale but for their epsilon.
        """
        gemmas = math.sqrt(self.n_embd) if self.scaled_embedding else 1
        return gemmas * self.embedding_multiplier / self.residual_multiplier

    @property
    def stream_eps(self) -> float:
        """The epsilon of the norms that read the stream: see `embedding_factor`."""
        return self.norm_eps / self.residual_multiplier**2

    @property
    def yarn_magnitude(self) -> float:
        if self.rotary_scaling_kind != "yarn" or self.rotary_scaling == 1:
            return 1.0
        return self.rotary_magnitude or 1 + 0.1 * math.log(self.rotary_scaling)

    @property
    def is_gated(self) -> bool:
        """Whether the MLP's first layer is two: a gate, and the values that it scales."""
        return self.mlp != "gelu"

    @property
    def outgrows_fp16(self) -> bool:
        """Gemma's norms after each branch learn large weights, and its stream passes 65,504."""
        return self.branch_norms

    @property
    def rotary_pairs(self) -> int:
        """How many pairs of elements are rotated in each head; 0 where positions are learned."""
        return int(self.head_dim * self.rotary_fraction) // 2

    @property
    def head_dim(self) -> int:
        """The size of a head, whether or not `head_size` spells it out."""
        return self.head_size or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def queries_per_key(self) -> int:
        """How many heads of queries share each head of keys and values."""
        return self.n_head // self.kv_heads

    @property
    def mlp_dim(self) -> int:
        """The MLP's width, whether or not `mlp_width` spells it out."""
        if self.mlp_width is not None:
            return self.mlp_width
        if self.is_gated:  # its three matrices then hold about as much as GELU's two
            return 64 * math.ceil(self.n_embd * 8 / 3 / 64)
        return 4 * self.n_embd

    @property
    def has_qkv_bias(self) -> bool:
        return self.biases in ("all", "attention", "qkv")

    @property
    def has_projection_bias(self) -> bool:
        """Whether attention's last linear layer has a bias."""
        return self.biases in ("all", "attention")

    @property
    def has_mlp_biases(self) -> bool:
        return self.biases in ("all", "mlp")

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + vocabulary_padding(self.vocab_size)

    def options_beyond(self, expressible: Collection[str]) -> list[str]:
        """The options that differ from GPT-2's and are not among these, written as flags.

        An exporter lists what its format can express, and refuses a model for which this is not
        empty. So a new option is refused everywhere until an exporter has learnt to write it.
        """
        rotary = "rotary_base", "sliding_rotary_base", "rotary_pattern", "rotary_scaling"
        has_no_effect = {
            INITIALISATION: True,
            rotary + ROTARY_SCALING: not self.rotary_fraction,
            ROTARY_SCALING: self.rotary_scaling == 1,
            ("window_pattern", "sliding_rotary_base"): self.sliding_window is None,
            ("gelu",): self.mlp == "swiglu",
            # A size that is spelt out may still be the one that GPT-2 would have.
            ("query_scalar",): self.query_scalar in (None, self.head_dim),
            ("n_kv_head",): self.kv_heads == self.n_head,
            ("head_size",): self.head_dim * self.n_head == self.n_embd,
            ("mlp_width",): self.mlp_dim == 4 * self.n_embd,
        }
        harmless = {name for names, holds in has_no_effect.items() if holds for name in names}
        beyond = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in expressible or field.name in harmless or value == field.default:
                continue
            if isinstance(value, bool):
                beyond.append(flag(field.name if value else f"no_{field.name}"))
            else:
                beyond.append(f"{flag(field.name)} {value}")
        return beyond
