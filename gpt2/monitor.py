"""The callbacks through which a program watches a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt2._formats.metrics import Record
from gpt2._io.background import Progress

__all__ = ["Monitor", "Progress", "Start"]


@dataclass(frozen=True, kw_only=True)
class Start:
    """The state of a run when it starts, as passed to `Monitor.started`."""

    folder: Path
    settings: dict[str, Any]  # as in settings.json, with no choice left open
    data: str  # a description, with a line for each input
    step: int  # the step that the run resumes after, or 0
    _metrics: Iterable[Record] = field(repr=False)  # metrics.jsonl, read anew for each use
    _plan: Any = field(repr=False)  # the whole plan, from which the console writes its report


class Monitor:
    """The base class of monitors. Its methods do nothing: override those that you need."""

    def waiting(self, progress: Progress | None) -> None:
        """Called while the run waits for data, and with None after. May precede `started`."""

    def started(self, start: Start) -> None:
        """Called once, when the data is checked and the model is loaded."""

    def stepped(self, record: Record) -> None:
        """Called after each step. `record` is its line of metrics.jsonl."""

    def validated(self, step: int, loss: float) -> None:
        """Called after each validation. Step 0 is the model before any update."""

    def scored(self, step: int, task: str, accuracy: float) -> None:
        """Called after a validation with the accuracy of any "hellaswag" or "exact_match"."""

    def sampled(self, step: int, text: str) -> None:
        """Called with each sample that the model writes during training."""

    def should_stop(self) -> bool:
        """Asked before each step, and while waiting. True saves a checkpoint and ends the run."""
        return False

    def close(self) -> None:
        """Called when the run has ended for any reason, even if it never started."""

    def replay(self, records: Iterable[Record]) -> None:
        """Pass lines of metrics.jsonl to the methods above."""
        for record in records:
            if "loss" in record:
                self.stepped(record)
            elif "val_loss" in record:
                self.validated(int(record["step"]), record["val_loss"])
                for task in ("hellaswag", "exact_match"):
                    if task in record:
                        self.scored(int(record["step"]), task, record[task])
