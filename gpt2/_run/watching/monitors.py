"""Telling several monitors about a run."""

import contextlib
from collections.abc import Iterable, Sequence

from gpt2._formats.metrics import Record
from gpt2._io.background import Progress
from gpt2._ranks.world import StoppedError
from gpt2.monitor import Monitor, Start


class Monitors(Monitor):
    """Several monitors as one. They are closed when `stack` is."""

    def __init__(self, monitors: Sequence[Monitor], stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._monitors: list[Monitor] = []
        self._has_started = False
        for monitor in monitors:
            self.add(monitor)

    def add(self, monitor: Monitor) -> None:
        self._monitors.append(monitor)
        self._stack.callback(monitor.close)

    def silence(self) -> None:
        """Tell the monitors nothing more, since one of them may be what has failed."""
        self._monitors = []

    def waiting(self, progress: Progress | None) -> None:
        for monitor in self._monitors:
            monitor.waiting(progress)
        if progress is not None and self._has_started and self.should_stop():
            raise StoppedError

    def started(self, start: Start) -> None:
        for monitor in self._monitors:
            monitor.started(start)
        self._has_started = True

    def stepped(self, record: Record) -> None:
        for monitor in self._monitors:
            monitor.stepped(record)

    def replay(self, records: Iterable[Record]) -> None:
        listed = list(records)
        for monitor in self._monitors:
            monitor.replay(listed)

    def sampled(self, step: int, text: str) -> None:
        for monitor in self._monitors:
            monitor.sampled(step, text)

    def should_stop(self) -> bool:
        return any(monitor.should_stop() for monitor in self._monitors)

    def _is_urgent(self) -> bool:
        return any(monitor._is_urgent() for monitor in self._monitors)
