"""Showing a run: results on standard output, progress on standard error."""

import datetime
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from gpt2._cli.running import harmless
from gpt2._formats.metrics import Record
from gpt2._io.background import Progress
from gpt2._model.transformer import flops_per_token
from gpt2._run.plan import RunPlan
from gpt2._run.watching.report import first_screen, line
from gpt2.monitor import Monitor, Start

_SECONDS_BETWEEN_LINES = 2.0  # where there is no terminal to redraw


def _bar(description: str, total: int | None, completed: int = 0, transient: bool = False) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bars

    bar = Bars(
        BarColumn(bar_width=None),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
        transient=transient,
    )
    bar.add_task(description, total=total, completed=completed)
    bar.start()
    return bar


def _describe_progress(progress: Progress) -> str:
    task = harmless(progress.task)
    if not progress.in_bytes:
        share = f"{progress.done / progress.total:.0%}" if progress.total else f"{progress.done:,}"
        return f"{task}: {share}"
    if not progress.done:
        return task
    total = f" of {progress.total / 1e6:,.0f}" if progress.total else ""
    return f"{task}: {progress.done / 1e6:,.0f}{total} MB"


class DataDisplay:
    """A watcher that shows downloading and tokenising."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES / 2

    def __call__(self, progress: Progress | None) -> None:
        if progress is None:
            if self._bar is not None:
                self._bar.stop()
            self._bar = None
        elif sys.stderr.isatty():
            self._bar = self._bar or _bar("", total=None, transient=True)
            text = _describe_progress(progress)
            self._bar.update(0, completed=progress.done, total=progress.total, description=text)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(_describe_progress(progress), file=sys.stderr)


class ConsoleMonitor(Monitor):
    """A progress bar on a terminal, and plain lines elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._recent_seconds: deque[float] = deque(maxlen=25)
        self._next_line = 0.0
        self._data = DataDisplay()

    def waiting(self, progress: Progress | None) -> None:
        if self._bar is None:
            self._data(progress)
        elif progress is not None:
            self._bar.update(0, description=_describe_progress(progress))

    def started(self, start: Start) -> None:
        plan: RunPlan = start._plan
        self.plan = plan
        self._flops_per_token = flops_per_token(plan.architecture, plan.settings.seq_len)
        resumed = f", resumed after step {start.step:,}" if start.step else ""
        lines = first_screen(plan, start.data, start.step)
        lines.append(line("folder", f"{start.folder}{resumed}"))
        print(harmless("\n".join(lines)), file=sys.stderr)
        if sys.stderr.isatty():
            self._bar = _bar("starting", total=plan.settings.steps, completed=start.step)

    def stepped(self, record: Record) -> None:
        plan, step = self.plan, int(record["step"])
        self._recent_seconds.append(record["seconds"])
        seconds = statistics.median_low(self._recent_seconds)  # the first step also compiles
        rate = plan.tokens_per_step / seconds
        last = (plan.pace and plan.pace.aimed_at) or plan.settings.steps
        parts = [
            f"step {step}/{last}",
            f"loss {record['loss']:.4f}",
            f"{rate:,.0f} tokens/s",
        ]
        if plan.backend.peak_flops:
            peak = plan.backend.peak_flops * plan.mesh.everyone.size
            parts.append(f"{rate * self._flops_per_token / peak:.0%} MFU")
        seconds_left = min(seconds * (last - step), 1e13)  # timedelta's limit
        time_left = datetime.timedelta(seconds=round(seconds_left))
        parts.append(f"{time_left} left")
        if self._bar is not None:
            self._bar.update(0, completed=step, total=last, description=" | ".join(parts))
        elif time.monotonic() >= self._next_line or step == last:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(" | ".join(parts), file=sys.stderr)

    def replay(self, records: Iterable[Record]) -> None:
        for record in records:
            if "val_tokens" in record:
                step, loss, tokens = record["step"], record["val_loss"], record["val_tokens"]
                text = f"step {step}: validation loss {loss:.4f} on {tokens:,} tokens"
                if "val_bits_per_byte" in record:
                    text += f" ({record['val_bits_per_byte']:.3f} bits per byte)"
                if "val_accuracy" in record:
                    text = (
                        f"step {step}: validation loss {loss:.4f} on {record['val_pairs']:,} pairs"
                    )
                    text += f", with an accuracy of {record['val_accuracy']:.1%}"
                self._result(text)
            super().replay([record])

    def scored(self, step: int, task: str, accuracy: float) -> None:
        task = "accuracy" if self.plan.kind.labels else task
        self._result(f"step {step}: {task} {accuracy:.4f}")

    def sampled(self, step: int, text: str) -> None:
        self._result(f"--- sample at step {step} ---\n{harmless(text)}\n---")

    def _result(self, text: str) -> None:
        if self._bar is not None and sys.stdout.isatty():
            self._bar.console.out(text, highlight=False)  # above the bar, and not as markup
        else:
            print(text, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
