"""Several monitors as one, that for signals, and those that log in other programs' formats.

Each such log is written anew from metrics.jsonl when a run resumes, so it too holds each step once.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpt2._formats.metrics import Record
from gpt2._formats.run_folder import RunFolder
from gpt2._io.background import Progress
from gpt2._io.files import remove, writing
from gpt2._ranks.world import StoppedError
from gpt2.errors import require_library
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

    def has_signal(self) -> bool:
        """Whether a signal has come, which ends even a validation or a sample half way."""
        return any(isinstance(each, Signals) and each.should_stop() for each in self._monitors)


class Signals(Monitor):
    """Ctrl-C or a signal to stop ends the run after this step. A second Ctrl-C ends it at once."""

    def __init__(self, *names: str) -> None:
        self._names, self.number = names, 0
        self._before: dict[signal.Signals, Any] = {}

    def started(self, start: Start) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for name in self._names:
            number = getattr(signal, name, None)
            if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                self._before[number] = signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number

    def should_stop(self) -> bool:
        return self.number != 0

    def close(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())


class TensorBoardLog(Monitor):
    """Scalars and samples, under tensorboard/ in the run's folder."""

    def __init__(self) -> None:
        require_library("--tensorboard", "tensorboard")
        self._writer: Any = None

    def started(self, start: Start) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = start.folder / "tensorboard"
        for earlier in folder.glob("events.out.tfevents.*"):
            remove(earlier)
        with writing(folder):
            self._writer = EventFileWriter(str(folder), flush_secs=5)
        self.replay(start._metrics)

    def _add(self, step: float, values: list[Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=int(step), summary={"value": values})
        self._writer.add_event(event)

    def stepped(self, record: Record) -> None:
        scalars = [{"tag": key, "simple_value": x} for key, x in record.items() if key != "step"]
        self._add(record["step"], scalars)

    def validated(self, step: int, loss: float) -> None:
        self._add(step, [{"tag": "val_loss", "simple_value": loss}])

    def scored(self, step: int, task: str, accuracy: float) -> None:
        self._add(step, [{"tag": task, "simple_value": accuracy}])

    def sampled(self, step: int, text: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._add(step, list(text_pb("sample", text).value))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class LlmcLog(Monitor):
    """main.log, as train_gpt2.cu writes it or else as train_gpt2.py does. Steps count from 0."""

    def __init__(self, *, cuda: bool) -> None:
        self._training = (
            "trl:{loss:.4f} lr:{lr:.6f} norm:{grad_norm:.2f}" if cuda else "trl:{loss:f}"
        )
        self._validation = "tel:{:.4f}" if cuda else "tel:{:f}"
        self._last_checkpoint: Path | None = None

    def started(self, start: Start) -> None:
        self._path = start.folder / "main.log"
        self._last_checkpoint = RunFolder(start.folder).checkpoint_path(start.settings["steps"])
        with writing(self._path):
            self._path.write_bytes(b"")
        self.replay(start._metrics)

    def _add(self, step: float, text: str) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(f"s:{step} {text}\n".encode())

    def stepped(self, record: Record) -> None:
        known = dict.fromkeys(("lr", "grad_norm"), math.nan) | record
        self._add(record["step"] - 1, self._training.format(**known))

    def validated(self, step: int, loss: float) -> None:
        self._add(step, self._validation.format(loss))

    def scored(self, step: int, task: str, accuracy: float) -> None:
        if task == "hellaswag":
            self._add(step, f"eval:{accuracy:.4f}")

    def close(self) -> None:
        """Write the DONE file, without which llm.c's scripts start the trainer again and again."""
        if self._last_checkpoint is not None and self._last_checkpoint.exists():
            done = self._path.with_name(self._last_checkpoint.name.replace("step", "DONE"))
            with writing(done):
                done.touch()
