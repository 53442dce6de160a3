"""Packing examples into rows, so that little of a batch is padding."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._data.chat.example_files import Example
from gpt2._data.shuffle import shuffled

_SHORTEST_ROW = 64


def row_length_for(examples: Sequence[Example], most: int) -> int:
    """The row length that fits the longest example, rounded up to 64 and at most `most`."""
    longest = max(example.seq_len for example in examples)
    return min(longest + -longest % _SHORTEST_ROW, most)


class PackedRows:
    """An endless list of rows, in which each example comes once an epoch.

    The longest example is placed first, and each goes to the fullest row that has room for it (best
    fit decreasing). The rows are then shuffled anew for each epoch. A row holds the first `prefix`
    tokens of its examples only once, for `_model/shared_prompts.py`.
    """

    def __init__(
        self, examples: Sequence[Example], seq_len: int, seed: int, prefix: int = 0
    ) -> None:
        self.examples, self._seq_len, self._seed, self._prefix = examples, seq_len, seed, prefix
        self._packed: list[list[Example]] = []
        room: list[tuple[int, int]] = []  # what each row has left and its number, in rising order
        mixed_up = [examples[index] for index in shuffled(0, len(examples), len(examples), seed)]
        for example in sorted(mixed_up, key=lambda example: -example.length):
            place = bisect.bisect_left(room, (example.length - prefix, 0))
            if place < len(room):
                left, row = room.pop(place)
            else:
                left, row = seq_len - prefix, len(self._packed)
                self._packed.append([])
            self._packed[row].append(example)
            bisect.insort(room, (left - example.length + prefix, row))

    def __len__(self) -> int:
        """The rows of an epoch."""
        return len(self._packed)

    def rows(self, start: int, count: int) -> NDArray[Any]:
        """Rows `start` to `start + count`: each one's inputs, targets, positions and pairs."""
        rows_B4T = np.zeros((count, 4, self._seq_len), np.int32)
        for number, (inputs_T, targets_T, positions_T, pairs_T) in enumerate(rows_B4T, start):
            epoch, turn = divmod(number, len(self))
            (row,) = shuffled(turn, turn + 1, len(self), self._seed, epoch)
            at = 0
            for example in self._packed[row]:
                for side, sign in zip(example.sides, (1, -1), strict=False):
                    held = self._prefix if side is example else example.shared
                    own = np.arange(held if at else 0, len(side.ids) - 1)
                    place, at = slice(at, at + len(own)), at + len(own)
                    inputs_T[place], positions_T[place] = side.ids[own], own
                    targets_T[place] = np.where(side.is_scored, side.ids, IGNORED)[own + 1]
                    pairs_T[place] = sign * example.number
            # The padding is one more document, which is not scored.
            targets_T[at:], positions_T[at:] = IGNORED, np.arange(self._seq_len - at)
        return rows_B4T


def batch_of(rows_B4T: NDArray[Any]) -> Batch:
    """The batch that holds rows from `PackedRows.rows`."""
    return Batch(rows_B4T[:, 0], rows_B4T[:, 1], rows_B4T[:, 2], pairs_BT=rows_B4T[:, 3])
