"""Named model sizes, and the settings that suit a first try of each kind of model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpt2._model.architecture import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    seq_len: int | None  # None: the model's whole context
    batch_size: int
    lr: float
    weight_decay: float
    lr_with_muon: float | None = None  # where `lr` is LAMB's, which is on another scale
    lora_steps: int = 0  # a run with LoRA and fewer steps than these needs a higher rate
    warmup_share: float = 0.05
    others: Mapping[str, Any] = field(default_factory=dict)  # fields of a TrainConfig


@dataclass(frozen=True)
class Preset:
    config: ModelConfig
    tokenizer: str
    recipe: Recipe


FINE_TUNING = Recipe(steps=100, seq_len=256, batch_size=4, lr=1e-4, weight_decay=0.0)


def _gpt2(n_layer: int, n_head: int, lr: float) -> Preset:
    config = ModelConfig(n_layer=n_layer, n_head=n_head, n_embd=64 * n_head)
    recipe = Recipe(steps=1000, seq_len=None, batch_size=4, lr=lr, weight_decay=0.1)
    return Preset(config, "gpt2", recipe)


def _forge(batch_size: int, lr: float, weight_decay: float, **sizes: Any) -> Preset:
    """FORGE's tokenizer of 52,000 tokens is not published with it, and GPT-2's fits its rows."""
    config = ModelConfig(context=2048, rotary_fraction=1.0, tied_head=False, **sizes)
    others: dict[str, Any] = {"optimizer": "lamb", "beta2": 0.999, "lr_schedule": "neox-cosine"}
    others |= {"final_lr_frac": 0.01, "recompute": "block", "zero": 1}
    gpt3_lr = 2e-4 if config.n_embd < 4096 else 1e-4  # those of GPT-3 at 1.3B and 13B parameters
    recipe = Recipe(
        steps=15300, seq_len=None, batch_size=batch_size, lr=lr, weight_decay=weight_decay,
        lr_with_muon=gpt3_lr, warmup_share=0.01, others=others,
    )  # fmt: skip
    return Preset(config, "gpt2", recipe)


_LARGE_FORGE = {"vocab_size": 52224, "init": "small_init", "output_init": "wang_init"}

PRESETS = {
    "tiny": Preset(
        ModelConfig(n_layer=3, n_head=4, n_embd=96, vocab_size=257, context=256),
        "byte",
        Recipe(steps=450, seq_len=64, batch_size=16, lr=4e-3, weight_decay=0.1),
    ),
    "d6": _gpt2(6, 6, lr=1e-3),  # 30M parameters
    "d12": _gpt2(12, 12, lr=6e-4),  # 124M
    "d24": _gpt2(24, 16, lr=3e-4),  # 355M
    "d36": _gpt2(36, 20, lr=2.5e-4),  # 774M
    "d48": _gpt2(48, 25, lr=2e-4),  # 1558M
    "forge-s": _forge(16, 8e-3, 0.01, n_layer=24, n_head=24, n_embd=2064, vocab_size=52096),  # 1.4B
    "forge-m": _forge(12, 6e-3, 0.1, n_layer=40, n_head=40, n_embd=5120, **_LARGE_FORGE),  # 13B
    "forge-l": _forge(16, 6e-3, 0.1, n_layer=48, n_head=48, n_embd=6144, **_LARGE_FORGE),  # 22B
}
