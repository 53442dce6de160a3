"""A batch: the tokens that the model reads, and the tokens that it should predict."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.shuffle import mixed

IGNORED = -1  # the target at a position that does not count towards the loss


@dataclass(frozen=True)
class Batch:
    """B rows of T tokens, on the host."""

    inputs_BT: NDArray[Any]
    targets_BT: NDArray[Any]
    # If the rows are packed with examples: each token's position, which is 0 where one starts.
    positions_BT: NDArray[Any] | None = None
    # Under dropout: the seed of each row's dropout masks.
    seeds_B: NDArray[Any] | None = None
    # What each target's loss is multiplied by, which may be negative or 0.
    weights_BT: NDArray[Any] | None = None
    # In DPO: the number of each token's pair, from 1, with a minus in the rejected answer's chat.
    pairs_BT: NDArray[Any] | None = None

    @staticmethod
    def of_rows(rows: NDArray[Any]) -> "Batch":
        """A batch from rows of T + 1 tokens: each token is the target of the one before it."""
        return Batch(rows[:, :-1], rows[:, 1:])

    def __len__(self) -> int:
        return len(self.inputs_BT)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(**{name: x[rows] for name, x in vars(self).items() if x is not None})

    def with_dropout(self, seed: int, step: int, first_row: int) -> "Batch":
        """This batch with a dropout seed for each row.

        `first_row` is its offset among all ranks' rows, so the seeds do not depend on the layout.
        """
        step_seed = mixed(mixed(np.array([seed % 2**64], np.uint64)) + np.uint64(step))
        rows_B = np.arange(first_row, first_row + len(self), dtype=np.uint64)
        return dataclasses.replace(self, seeds_B=mixed(step_seed + rows_B))

    @property
    def scored_tokens(self) -> int:
        """How many targets count towards the loss."""
        return int(np.count_nonzero(self.targets_BT != IGNORED))

    def padded(self, multiple: int) -> "Batch":
        """This batch, padded with unscored rows to a multiple of `multiple` rows."""
        missing = -len(self) % multiple
        return self.with_blank_rows(missing) if missing else self

    def with_blank_rows(self, missing: int) -> "Batch":
        """This batch with `missing` more rows, whose targets are all IGNORED."""
        arrays = {
            name: np.concatenate([x, np.zeros((missing, *x.shape[1:]), x.dtype)])
            for name, x in vars(self).items()
            if x is not None
        }
        arrays["targets_BT"] = arrays["targets_BT"].astype(np.int32)
        arrays["targets_BT"][len(self) :] = IGNORED
        if self.positions_BT is not None:
            arrays["positions_BT"][len(self) :] = np.arange(self.inputs_BT.shape[1])
        return Batch(**arrays)

    def count(self, size: int) -> int:
        """How many micro-batches of `size` rows it takes to hold this batch."""
        return math.ceil(len(self) / size)

    def micro_batch(self, index: int, size: int) -> "Batch":
        """One of the micro-batches of `size` rows. The last is padded if it would be shorter."""
        return self[index * size : (index + 1) * size].padded(size)

    def split(self, size: int) -> Iterator["Batch"]:
        """All the micro-batches of `size` rows, in order."""
        return (self.micro_batch(index, size) for index in range(self.count(size)))
