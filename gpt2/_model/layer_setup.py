"""What every layer is built from."""

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Protocol

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.architecture import ModelConfig
from gpt2._model.buffers import Buffers
from gpt2._model.lora import Lora
from gpt2._model.masks import Masks
from gpt2._model.parameters import Parameters
from gpt2._ranks.group import Group
from gpt2._settings import FrozenDType


class Cache(Protocol):
    """The keys and values of earlier tokens, while the model writes text. See `decoder.py`."""

    @property
    def window(self) -> int:
        """How many positions the cache has room for."""

    def attend(
        self,
        name: str,
        out_BTHD: Array,
        qkv_BT3HD: Array,
        positions_BT: Array,
        sliding_window: int | None,
    ) -> None:
        """Attend to the new tokens and the earlier ones, and store the new keys and values."""


@dataclass(frozen=True)
class Additions:
    """What a run adds to an architecture while it trains. An exported model has none of it."""

    dropout: float = 0.0  # on the embedding and on each branch
    attention_dropout: float = 0.0
    lora: Lora | None = None
    shares_prompts: bool = False  # between the two answers of DPO's pairs
    frozen_dtype: FrozenDType | None = None

    @property
    def trained_tokens(self) -> tuple[int, ...]:
        """The tokens whose rows LoRA trains."""
        return self.lora.tokens if self.lora else ()

    @property
    def has_dropout(self) -> bool:
        return self.dropout > 0 or self.attention_dropout > 0


@dataclass(frozen=True)
class LayerSetup:
    config: ModelConfig
    additions: Additions
    backend: Backend
    parameters: Parameters
    needs_backward: Set[str]  # the blocks that the backward pass must reach, and "embedding"
    buffers: Buffers
    ranks: Group  # the tensor-parallel ranks, which divide each layer
    B: int
    T: int
    cache: Cache | None = None

    @property
    def N(self) -> int:
        return self.B * self.T

    @property
    def trains(self) -> bool:
        """Whether the layers can run backward."""
        return self.buffers.recompute is not None

    @functools.cached_property
    def masks(self) -> Masks:
        """The positions and dropout seeds of a micro-batch, which all these layers share."""
        drops = self.additions.has_dropout and self.trains
        sites = 3 * self.config.n_layer + 1 if drops else 0
        return Masks(self.backend.kernels, self.buffers, self.B, self.T, sites, self.config.n_head)
