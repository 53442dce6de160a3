"""A batch: the tokens that the model reads, and the tokens that it should predict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = -1  # the target at a position that does not count towards the loss


@dataclass(frozen=True)
class Batch:
    """B rows of T tokens, on the host."""

    inputs_BT: NDArray[Any]
    targets_BT: NDArray[Any]

    @staticmethod
    def of_rows(rows: NDArray[Any]) -> "Batch":
        """A batch from rows of T + 1 tokens: each token is the target of the one before it."""
        return Batch(rows[:, :-1], rows[:, 1:])

    def __len__(self) -> int:
        return len(self.inputs_BT)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.inputs_BT[rows], self.targets_BT[rows])

    @property
    def scored_tokens(self) -> int:
        """How many targets count towards the loss."""
        return int(np.count_nonzero(self.targets_BT != IGNORED))

    def padded(self, multiple: int) -> "Batch":
        """This batch with rows that are not scored added, up to a multiple of `multiple` rows."""
        missing = -len(self) % multiple
        if not missing:
            return self
        blank_BT = np.zeros((missing, self.inputs_BT.shape[1]), np.int32)
        return Batch(
            np.concatenate([self.inputs_BT, blank_BT]),
            np.concatenate([self.targets_BT, blank_BT + IGNORED]),
        )

    def count(self, size: int) -> int:
        """How many micro-batches of `size` rows it takes to hold this batch."""
        return math.ceil(len(self) / size)

    def micro_batch(self, index: int, size: int) -> "Batch":
        """One of the micro-batches of `size` rows. The last is padded if it would be shorter."""
        return self[index * size : (index + 1) * size].padded(size)

    def split(self, size: int) -> Iterator["Batch"]:
        return (self.micro_batch(index, size) for index in range(self.count(size)))
