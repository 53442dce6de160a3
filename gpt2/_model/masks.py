"""What a batch hides from the layers: other examples of a packed row, and what dropout takes.

A kernel works out a dropout mask from a seed, so no mask is stored. The seed depends on the run's
seed, the step, the row among all ranks' rows, and the site in the model. So a resumed run, a
recomputed block and another layout of ranks all meet the same masks.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array, Kernels
from gpt2._data.batch import Batch
from gpt2._data.shuffle import mixed
from gpt2._model.buffers import Buffers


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
    """Holds the positions and the seeds of one micro-batch on the device.

    A graph records which of the two it reads, so all training batches of a run must be of one kind.
    """

    def __init__(
        self, kernels: Kernels, buffers: Buffers, B: int, T: int, most_sites: int, most_heads: int
    ) -> None:
        self._kernels, self._B = kernels, B
        self._positions_BT = buffers.token_ids(B, T)
        self.positions_BT: Array | None = None  # None while each row counts 0, 1, 2...
        self._sites: list[_Site] = []
        # One upload serves all the sites. Each starts at a multiple of 16 bytes, as kernels like.
        shape = most_sites, -(-B * most_heads // 4) * 4
        self._seeds = buffers.token_ids(*shape) if most_sites else None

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
