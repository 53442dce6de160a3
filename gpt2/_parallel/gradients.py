"""Summing gradients over the data-parallel ranks, each of which has learnt from other rows."""

from dataclasses import dataclass
from typing import Any

from gpt2._parallel.group import Group, Wait


@dataclass(frozen=True)
class Gradients:
    """One flat array of gradients."""

    module: str
    array: Any
    is_sharded: bool  # whether each rank needs the sum of its own slice only


class GradientReducer:
    """Sums in the background, so that a module's gradients travel while backward goes on.

    On one device there is nothing to sum, and it does nothing.
    """

    def __init__(self, ranks: Group, gradients: list[Gradients]) -> None:
        self._ranks = ranks
        self._by_module: dict[str, list[Gradients]] = {}
        for each in gradients:
            self._by_module.setdefault(each.module, []).append(each)
        self._started: dict[str, list[Wait]] = {}

    def start(self, module: str) -> None:
        """Begin to sum the gradients of a module, if the model has one of this name."""
        self._started[module] = [
            self._ranks.start_sum(each.array, scatter=each.is_sharded)
            for each in self._by_module.get(module, ())
        ]

    def finish(self) -> None:
        """Sum the gradients that were not started, and wait for all the sums."""
        for module in self._by_module:
            if module not in self._started:
                self.start(module)
        while self._started:
            _, waits = self._started.popitem()
            for wait in waits:
                wait()
