"""How a program watches a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt2._formats.metrics import Record
from gpt2._io.background import Progress

__all__ = ["Monitor", "Progress", "Start"]


@dataclass(frozen=True, kw_only=True)
class Start:
    """What `Monitor.started` is told."""

    folder: Path
    settings: dict[str, Any]  # as in settings.json, with no choice left open
    data: str  # in words, with a line for each input
    step: int  # that the run resumes after, or 0
    records: list[Record]  # the lines of metrics.jsonl up to that step
    _plan: Any = field(repr=False)  # the whole plan, from which the console writes its report

    def _each_record(self) -> Iterable[Record]:
        """The same records, for those who need only one at a time."""
        return self.records


class Monitor:
    """This one does nothing: override what you need."""

    def waiting(self, progress: Progress | None) -> None:
        """The run is held up by its data, or with None no longer is. May come before `started`."""

    def started(self, start: Start) -> None:
        """Everything is checked and loaded."""

    def stepped(self, record: Record) -> None:
        """An update has finished. `record` is its line of metrics.jsonl."""

    def validated(self, step: int, loss: float) -> None:
        """Step 0 is the model before any update."""

    def scored(self, step: int, task: str, accuracy: float) -> None:
        """Follows a validation, where HellaSwag is asked for."""

    def sampled(self, step: int, text: str) -> None:
        """The model wrote `text`."""

    def should_stop(self) -> bool:
        """Asked before each step, and while waiting. True saves a checkpoint and ends the run."""
        return False

    def _is_urgent(self) -> bool:
        """Whether the run should stop even in the middle of a validation or a sample."""
        return False

    def close(self) -> None:
        """The run has ended, in whatever way. It may never have started."""

    def replay(self, records: Iterable[Record]) -> None:
        """Pass lines of metrics.jsonl to the methods above."""
        for record in records:
            if "loss" in record:
                self.stepped(record)
            elif "val_loss" in record:
                self.validated(int(record["step"]), record["val_loss"])
                if "hellaswag" in record:
                    self.scored(int(record["step"]), "hellaswag", record["hellaswag"])
