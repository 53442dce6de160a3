"""A model in training, with its optimizer, its folder and its log of steps.

`train()` and `Trainer` both drive it.
"""

import contextlib
import dataclasses
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2._backend.interface import Snapshot
from gpt2._data.batch import Batch
from gpt2._data.source import DataState
from gpt2._data.tokens.opener import Opener
from gpt2._formats.checkpoint import Checkpoint, Manifest
from gpt2._formats.metrics import Record
from gpt2._formats.run_folder import Kind, RunFolder
from gpt2._io.background import Watcher
from gpt2._model.model import Model
from gpt2._parallel.drivers import model_for, step_for
from gpt2._parallel.local_steps import OuterOptimizer
from gpt2._parallel.reducing import WATCHED_STEPS
from gpt2._ranks.world import join
from gpt2._run.checkpoints.output import Output
from gpt2._run.checkpoints.resume import resumed, spread
from gpt2._run.checkpoints.saver import Saver
from gpt2._run.dial import plan_with_dial
from gpt2._run.plan import RunPlan, plan_run
from gpt2._run.self_check import checked_backend
from gpt2._train.optimizer import Optimizer, Status, UpdateReport, parameter_groups
from gpt2._train.schedules import scheduled_rate, with_aim
from gpt2._train.step import Loss
from gpt2.config import TrainConfig
from gpt2.errors import DivergedError, UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """What is known of a run before anything is allocated."""

    plan: RunPlan
    checkpoint: Checkpoint | None  # None unless the run is resumed
    output: Output
    opener: Opener


def find_start(
    config: TrainConfig,
    stack: contextlib.ExitStack,
    *,
    opens_data: bool = True,
    watcher: Watcher | None = None,
) -> StartingPoint:
    """Join the other ranks, look for a checkpoint to resume, and plan the run.

    For as long as `stack` is open, an error on one rank is also raised on the others.
    """
    world = join(config.timeout)
    stack.enter_context(world.sharing_errors())
    output, checkpoint = Output(config, world, stack), None
    if output.is_resumed and output.folder is not None:
        config, checkpoint = resumed(config, output.folder, world.size)
    config, checkpoint = world.broadcast(config), spread(world, checkpoint, stack)
    opener = stack.enter_context(
        Opener(config, watcher, checkpoint.manifest.data if checkpoint else None)
    )
    if opens_data:
        plan = plan_with_dial(config, opener, checkpoint, world=world)
    else:
        plan = plan_run(config, None, checkpoint, world=world)
    if plan.shortfall:
        raise UserError(plan.shortfall)
    if checkpoint is not None and not plan.resumes:
        checkpoint, output.begins_again = None, True
    if output.overwrites and output.folder and plan.source.is_read_from(output.folder.path):
        raise UserError(f"--overwrite would delete {config.model}, which this run starts from")
    return StartingPoint(plan, checkpoint, output, opener)


class Run:
    """Allocates the model, its optimizer and its step, and loads their starting values."""

    def __init__(self, start: StartingPoint) -> None:
        plan, settings = start.plan, start.plan.settings
        self.plan, self.settings, self.world = plan, settings, plan.mesh.world
        self.output, self._opener = start.output, start.opener

        backend = checked_backend(plan)
        read_weights = plan.starting_weights()
        self._base = plan.base()  # its checksum is taken now, before its files can change
        groups = parameter_groups(settings)
        self.model = model_for(plan.architecture, backend, groups, plan.model_mesh, plan.additions)
        self.model.parameters.load(read_weights)
        replicas = plan.mesh.data.size if settings.local_steps else 1
        self.optimizer = Optimizer(self.model, settings, settings.total_batch_size // replicas)
        if self.optimizer.average:
            self.optimizer.average.start()
        self.outer = None
        if settings.local_steps:
            self.outer = OuterOptimizer(self.model, plan.mesh.data, settings)
        self.step = step_for(self.model, self.optimizer, plan.shape)
        self.log = StepLog(
            self.model, self.optimizer.status, self.output.write, in_rounds=self.outer is not None
        )
        self.saver = Saver(plan, self.model, self.optimizer, self.outer)

        identity = plan.source.identity if plan.kind.preferences else None
        self._began_as = identity() if identity else None  # DPO may need that model again
        self.validation_checksum: int | None = None  # see `BestSoFar`
        if start.checkpoint is not None:
            self.validation_checksum = start.checkpoint.manifest.validation_checksum
            self._began_as = start.checkpoint.manifest.began_as
            self.saver.restore(start.checkpoint)
            self.log.steps_done = start.checkpoint.manifest.step
            self.log.bad_steps = start.checkpoint.manifest.bad_steps

    def take_step(
        self, own: Batch, rows_of_all: int, lr: float | None = None, loss: Loss | None = None
    ) -> None:
        """Queue the next step on this rank's rows. `lr` takes the place of the schedule's rate."""
        step, settings = self.log.steps_done + 1, self.settings
        if lr is None:
            lr = scheduled_rate(settings, step)
        if self.plan.additions.has_dropout:
            own = own.with_dropout(settings.seed, step, self.plan.mesh.data.own(rows_of_all).start)
        if not len(own):  # a rank with no rows must still take part in the sums
            own = own.with_blank_rows(1)
        with self.world.failing_alone():
            self.use_average(False)
            # Forward, backward, reduce, update: see _train/step.py.
            self.step.run(own, lr, loss or self.plan.kind.preferences)
            if self.optimizer.average:
                self.optimizer.average.update(step, self.optimizer.status.plan_3)
        self.log.add(lr, rows_of_all * self.plan.row_length)

    def aim_at(self, last_step: int) -> None:
        """End at another step, and let the learning rate fall from here to there."""
        aims = with_aim(self.settings, self.log.steps_done, last_step)
        self.settings = dataclasses.replace(self.settings, steps=last_step, aims=aims)
        self.plan = dataclasses.replace(self.plan, settings=self.settings)

    def use_average(self, is_wanted: bool = True) -> None:
        """Under `--ema`, give the model the averaged weights, or else the latest ones."""
        if self.optimizer.average:
            self.optimizer.average.put_in_model(is_wanted)

    def prepare_to_evaluate(self) -> None:
        """Wait for all ranks, and give the model the weights that the run would hand over."""
        self.world.meet()
        self.use_average()

    def begin(self, step: int) -> RunFolder:
        """Make the run's folder ready for the steps that follow `step`."""
        folder, base = self.output.begin(self.plan.stored_settings(), step), self._base
        if self.world.leads and base is not None and base.revision is None:
            kept = folder.keep_base(Path(base.name))
            with contextlib.suppress(ValueError):  # on Windows, it may be on another drive
                relative = os.path.relpath(kept.resolve(), folder.checkpoint_path(0).resolve())
                self._base = dataclasses.replace(base, from_checkpoint=Path(relative).as_posix())
        return folder

    def save(self, data: DataState, has_documents: bool, kind: Kind = "step") -> None:
        """Write a checkpoint, or just the best weights. Call `log.read()` first."""
        assert self.output.folder is not None
        self.use_average()
        counters, *of_other_replicas = self.saver.counters()
        manifest = Manifest(
            step=self.log.steps_done,
            model=self.plan.architecture,
            trained_length=self.plan.trained_length,
            documents=has_documents,
            settings=self.plan.stored_settings(),
            optimizer=counters,
            replicas=of_other_replicas,
            data=dataclasses.replace(data, versions=dict(self._opener.versions.known)),
            bad_steps=self.log.bad_steps,
            lora=self.plan.additions.lora,
            base=self._base,
            began_as=self._began_as,
            generation_config=self.plan.source.generation_config,
            validation_checksum=self.validation_checksum,
            given_to_minutes=self.plan.given_to_minutes,
        )
        if self.world.leads and self.plan.pace is not None:
            self.output.folder.write_settings(manifest.settings)
        self.prune(self.saver.save(self.output.folder, manifest, kind))

    def prune(self, new: Path | None = None) -> None:
        """Remove the checkpoints that are no longer kept, and bring any copies up to date."""
        kept = self.settings.keep_checkpoints, self.settings.keep_every, self.saver.best_step
        if self.world.leads and self.output.folder is not None:
            self.output.folder.prune(*kept)
        if self.output.copies is not None:
            self.output.copies.after_saving(new, *kept)


_MOST_BAD_STEPS = 5  # this many steps in a row that are not finite count as divergence


@dataclass(frozen=True)
class _QueuedStep:
    number: int
    lr: float
    tokens: int
    before: Snapshot
    after: Snapshot


def _mean_of(reports: Sequence[UpdateReport], weights: Sequence[int]) -> UpdateReport:
    """The replicas' weighted mean loss and norm. The step counts as skipped if any skipped it."""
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
        self.read(leave=0 if is_finished or not self.latest_seconds else 1)

    def read(self, leave: int = 0) -> None:
        """Wait for the results of all queued steps but the last `leave`."""
        while len(self._unread) > leave:
            step = self._unread[0]
            report = UpdateReport.of(step.after.values())
            self._record(step, report, step.after.seconds_since(step.before))

    def read_round(self, own_rows: int) -> float:
        """Record a round of local steps, and return the outer step's share of its time."""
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
