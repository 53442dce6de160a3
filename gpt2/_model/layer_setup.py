"""What every layer is built from: the weights, the buffers, the batch's shape and its masks."""

import functools
import zlib
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._data.shuffle import mixed
from gpt2._model.architecture import ModelConfig
from gpt2._model.buffers import Buffers
from gpt2._model.lora import Lora
from gpt2._model.narrow_matrix import Grid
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
    row_growth: int = 1  # how many times as long a row may get with copies: see `shared_prompts.py`
    frozen_dtype: FrozenDType | None = None
    grids: dict[str, Grid] = field(default_factory=dict)  # of a GGUF file's matrices, by name
    keeps_rounded: bool = False  # frozen weights, for products in integers. It changes no bit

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
    def masks(self) -> "Masks":
        """The positions and dropout seeds of a micro-batch, which all these layers share."""
        return Masks(self)


@dataclass
class Dropout:
    """One site of dropout."""

    rate: float = 0.0
    seeds: Array | None = None  # None while nothing is dropped, as in validation


@dataclass(frozen=True)
class _Site:
    dropout: Dropout
    number: np.uint64
    heads: range
    seeds: Array


class Masks:
    """What a micro-batch hides: the other examples of a packed row, and what dropout takes.

    A kernel works out a dropout mask from a seed, so no mask is stored. The seed depends on the
    run's seed, the step, the row among all ranks' rows, and the site in the model. So a resumed
    run, a recomputed block and another layout of ranks all meet the same masks.

    A graph records whether it reads positions and seeds, so all training batches of a run must be
    of one kind.
    """

    def __init__(self, setup: LayerSetup) -> None:
        self._kernels, self._B = setup.backend.kernels, setup.B
        self._positions_BT = setup.buffers.token_ids(setup.B, setup.T)
        self.positions_BT: Array | None = None  # None while each row counts 0, 1, 2...
        self._sites: list[_Site] = []
        # One upload serves all the sites: three in each block, and the embedding. The seeds of each
        # start at a multiple of 16 bytes, as kernels like.
        shape = 3 * setup.config.n_layer + 1, -(-setup.B * setup.config.n_head // 4) * 4
        drops = setup.additions.has_dropout and setup.trains
        self._seeds = setup.buffers.token_ids(*shape) if drops else None

    def dropout(self, name: str, rate: float, heads: range | None = None) -> Dropout:
        """A site with a seed for each row, or for each of these `heads` of each row."""
        if not rate or self._seeds is None:
            return Dropout()
        seeds = self._seeds[len(self._sites), : self._B * len(heads or [0])]
        seeds = seeds if heads is None else seeds.reshape(self._B, len(heads))
        number = np.uint64(zlib.crc32(name.encode()))
        self._sites.append(_Site(Dropout(rate), number, heads or range(1), seeds))
        return self._sites[-1].dropout

    def set_positions(self, positions_BT: NDArray[Any] | None) -> None:
        self.positions_BT = None
        if positions_BT is not None:
            self._kernels.upload(self._positions_BT, positions_BT.astype(np.int32))
            self.positions_BT = self._positions_BT

    def set_batch(self, batch: Batch) -> None:
        self.set_positions(batch.positions_BT)
        for site in self._sites:
            site.dropout.seeds = None if batch.seeds_B is None else site.seeds
        if self._seeds is not None and batch.seeds_B is not None:
            seeds = np.zeros(self._seeds.shape, np.int32)
            for index, site in enumerate(self._sites):
                of_rows_B1 = mixed(batch.seeds_B + site.number)[:, None]
                of_heads_BH = mixed(of_rows_B1 + np.array(site.heads, np.uint64))
                seeds[index, : of_heads_BH.size] = of_heads_BH.astype(np.int32).ravel()
            self._kernels.upload(self._seeds, seeds)
