"""Reading each step's results from the device, and judging whether training has diverged."""

import dataclasses
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpt2._backend.interface import Snapshot
from gpt2._formats.metrics import Record
from gpt2._model.model import Model
from gpt2._parallel.reducing import WATCHED_STEPS
from gpt2._train.optimizer import Status, UpdateReport
from gpt2.errors import DivergedError

log = logging.getLogger(__name__)

_MOST_BAD_STEPS = 5  # this many steps in a row that are not finite count as divergence


@dataclass(frozen=True)
class _QueuedStep:
    number: int
    lr: float
    tokens: int
    before: Snapshot
    after: Snapshot


def _mean_of(reports: Sequence[UpdateReport], weights: Sequence[int]) -> UpdateReport:
    """One step of all the replicas. If one of them has skipped it, the rest is that one's."""
    pairs = list(zip(reports, weights, strict=True))
    return dataclasses.replace(
        min(reports, key=lambda report: report.applied),
        loss=sum(report.loss * weight for report, weight in pairs) / sum(weights),
        grad_norm=sum(report.grad_norm * weight for report, weight in pairs) / sum(weights),
    )


class StepLog:
    """Counts the steps, and turns each into a record for metrics.jsonl.

    A GPU works behind the host. To keep it busy, the host queues the next step before it waits for
    the results of the last, so a record may come one step late. If the steps are `in_rounds`, their
    records wait for the round's end, and hold the means over the replicas.
    """

    def __init__(
        self,
        model: Model,
        status: Status,
        write: Callable[[Record], None],
        *,
        in_rounds: bool = False,
    ) -> None:
        self._in_rounds = in_rounds
        self.latest_seconds: deque[float] = deque(maxlen=WATCHED_STEPS)
        self._model, self._status, self._write = model, status, write
        self.steps_done = 0  # including those that the device has yet to finish
        self.bad_steps = 0  # the latest steps in a row whose loss or gradient was not finite
        self.on_step: Callable[[Record], None] = lambda record: None
        self._unread: deque[_QueuedStep] = deque()
        self._has_read_one = False
        self.restart_clock()

    def restart_clock(self) -> None:
        """Time the next step from now, and not from the end of the one before."""
        self._latest = self._model.kernels.snapshot(self._status.array)

    def add(self, lr: float, tokens: int) -> None:
        """Note that a step has been queued, and read what can be read without idling the device."""
        before, self._latest = self._latest, self._model.kernels.snapshot(self._status.array)
        self.steps_done += 1
        self._unread.append(_QueuedStep(self.steps_done, lr, tokens, before, self._latest))
        if self._in_rounds:
            return
        if self._model.mesh.everyone.size == 1:
            is_finished = self._latest.ready()
        else:  # all ranks must judge a step at the same point, so none may go by its own device
            is_finished = self._model.backend.gpu is None
        self.read(leave=0 if is_finished or not self._has_read_one else 1)

    def read(self, leave: int = 0) -> None:
        """Wait for the results of all queued steps but the last `leave`."""
        while len(self._unread) > leave:
            step = self._unread[0]
            report = UpdateReport.of(step.after.values())
            self._record(step, report, step.after.seconds_since(step.before))

    def read_round(self, own_rows: int) -> float:
        """After the outer step. Returns the share of the round's time that went to it."""
        steps, mesh = list(self._unread), self._model.mesh
        self.restart_clock()
        own = [UpdateReport.of(step.after.values()) for step in steps]
        seconds = self._latest.seconds_since(steps[0].before)
        everyone = mesh.world.gather((own_rows if mesh.replica.rank == 0 else 0, own))
        weights, by_rank = zip(*(each for each in everyone if each[0]), strict=True)
        for step, reports in zip(steps, zip(*by_rank, strict=True), strict=True):
            self._record(step, _mean_of(reports, weights), seconds / len(steps))
        return self._latest.seconds_since(steps[-1].after) / seconds

    def _record(self, step: _QueuedStep, report: UpdateReport, seconds: float) -> None:
        record = {
            "step": step.number,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "lr": step.lr,
            "seconds": seconds,
            "tokens_per_second": step.tokens / seconds,
        }
        self._write(record)
        self._unread.popleft()
        self._has_read_one = True
        self.latest_seconds.append(seconds)
        self._judge(step.number, report)
        self.on_step(record)

    def _judge(self, step: int, report: UpdateReport) -> None:
        if math.isfinite(report.loss) and math.isfinite(report.grad_norm):
            self.bad_steps = 0
            if not report.applied:
                log.warning(
                    "Step %d was skipped as an outlier: its loss has a z-score of %+.2f, and its "
                    "gradient norm one of %+.2f.", step, report.loss_z, report.grad_norm_z,
                )  # fmt: skip
        elif math.isfinite(report.loss) and report.loss_scale > 1:
            log.info(
                "Step %d overflowed fp16; the loss scale falls to %g.", step, report.loss_scale
            )
        else:
            self.bad_steps += 1
            log.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            if self.bad_steps >= _MOST_BAD_STEPS:
                remedy = "Lower --lr, or raise --warmup-steps"
                if self._model.backend.dtype == "float16":
                    remedy += ". If it never had a finite loss, pass --dtype float32"
                raise DivergedError(
                    f"training diverged: {self.bad_steps} steps in a row, up to step {step}, were "
                    f"not finite. {remedy}"
                )
