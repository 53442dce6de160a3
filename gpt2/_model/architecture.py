"""The shape of a model. GPT-2 and GPT-NeoX are two settings of the same options."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from gpt2._settings import Gelu, Init, checked, flag, settings_of
from gpt2.config import TrainConfig
from gpt2.errors import UserError

# Far past any real model, and small enough that planning a typo takes no time.
_LARGEST = {"n_layer": 1024, "n_head": 1024, "n_embd": 2**17, "vocab_size": 2**24, "context": 2**24}

# These options only choose the starting weights, so they say nothing about a trained model.
INITIALISATION = ("init", "output_init", "init_std")


def vocabulary_padding(size: int) -> int:
    """How many rows of zeros follow a vocabulary: products are faster on a multiple of 128."""
    return -size % 128


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """An architecture. Each default is GPT-2's.

    Each field is explained and checked by the setting of the same name in `gpt2/config.py`.
    """

    n_layer: int
    n_head: int
    n_embd: int
    vocab_size: int = 50257
    context: int = 1024
    norm_eps: float = 1e-5
    rotary_fraction: float = 0.0
    rotary_base: float = 10000.0
    tied_head: bool = True
    parallel_residual: bool = False
    gelu: Gelu = "tanh"
    init: Init = "normal"
    output_init: Init = "scaled_normal"
    init_std: float = 0.02

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            declared = settings_of(TrainConfig)[field.name]
            declared = dataclasses.replace(declared, is_optional=field.default is None)
            object.__setattr__(self, field.name, checked(declared, getattr(self, field.name)))
        for name, most in _LARGEST.items():
            if getattr(self, name) > most:
                raise UserError(f"{flag(name)} must be at most {most:,}, not {getattr(self, name)}")
        if self.n_embd % self.n_head:
            nearest = max(round(self.n_embd / self.n_head), 1) * self.n_head
            raise UserError(
                f"{self.n_head} heads do not divide a width of {self.n_embd}: "
                f"change --n-head, or use --n-embd {nearest}"
            )
        rotated = int(self.head_size * self.rotary_fraction)
        if self.rotary_fraction and (rotated % 2 or not rotated):
            raise UserError(
                f"rotary positions rotate pairs, and would get {rotated} of a head's "
                f"{self.head_size} elements: change --rotary-fraction, --n-head or --n-embd"
            )

    @property
    def rotary_pairs(self) -> int:
        """How many pairs of elements are rotated in each head; 0 where positions are learned."""
        return int(self.head_size * self.rotary_fraction) // 2

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def mlp_width(self) -> int:
        return 4 * self.n_embd

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + vocabulary_padding(self.vocab_size)

    def options_beyond(self, expressible: Collection[str]) -> list[str]:
        """The options that differ from GPT-2's and are not among these, written as flags.

        An exporter lists what its format can express, and refuses a model for which this is not
        empty. So a new option is refused everywhere until an exporter has learnt to write it.
        """
        harmless = set(INITIALISATION)
        if not self.rotary_fraction:
            harmless.add("rotary_base")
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
