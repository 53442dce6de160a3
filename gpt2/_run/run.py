"""A model in training, with its optimizer and its folder. `train()` and `Trainer` both drive it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpt2._data.batch import Batch
from gpt2._data.state import DataState
from gpt2._formats.checkpoint import Checkpoint, Manifest
from gpt2._formats.run_folder import RunFolder
from gpt2._io.background import Watcher
from gpt2._parallel.drivers import model_for, step_for
from gpt2._parallel.local_steps import OuterOptimizer
from gpt2._ranks.launch import may_be_restarted
from gpt2._ranks.world import join
from gpt2._run.checkpoints.copies import Copies
from gpt2._run.checkpoints.output import Output
from gpt2._run.checkpoints.resume import resumed, spread
from gpt2._run.checkpoints.saver import Saver
from gpt2._run.plan import RunPlan, plan_run
from gpt2._run.self_check import checked_backend
from gpt2._run.step_log import StepLog
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.schedules import scheduled_rate
from gpt2._train.step import Loss
from gpt2.config import TrainConfig
from gpt2.errors import UserError


@dataclass(frozen=True)
class StartingPoint:
    """What is known of a run before anything is allocated."""

    plan: RunPlan
    checkpoint: Checkpoint | None  # None unless the run is resumed
    output: Output
    copies: Copies | None


def find_start(
    config: TrainConfig,
    stack: contextlib.ExitStack,
    *,
    opens_data: bool = True,
    planner: Callable[..., RunPlan] = plan_run,
    watcher: Watcher | None = None,
) -> StartingPoint:
    """Join the other ranks, look for a checkpoint to resume, and plan the run.

    For as long as `stack` is open, an error on one rank is also raised on the others.
    """
    world = join(config.timeout)
    stack.enter_context(world.sharing_errors())
    copies = None
    if config.resume and config.out is not None and may_be_restarted():
        copies = Copies(world, RunFolder(Path(config.out).expanduser()), stack)
    output, checkpoint = Output(config, world, stack), None
    if output.is_resumed and output.folder is not None:
        config, checkpoint = resumed(config, output.folder, world.size)
    config, checkpoint = world.broadcast(config), spread(world, checkpoint, stack)
    plan = planner(config, checkpoint, world=world, opens_data=opens_data, watcher=watcher)
    if plan.shortfall:
        raise UserError(plan.shortfall)
    if output.overwrites and output.folder and plan.source.is_read_from(output.folder.path):
        raise UserError(f"--overwrite would delete {config.model}, which this run starts from")
    return StartingPoint(plan, checkpoint, output, copies)


class Run:
    """Allocates the model, its optimizer and its step, and loads their starting values."""

    def __init__(self, start: StartingPoint) -> None:
        plan, settings = start.plan, start.plan.settings
        self.plan, self.settings, self.world = plan, settings, plan.mesh.world
        self.output, self._copies = start.output, start.copies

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
        self.validation_checksum: int | None = None  # see `watching/best.py`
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

    def use_average(self, is_wanted: bool = True) -> None:
        """Under `--ema`, give the model the averaged weights, or else the latest ones."""
        if self.optimizer.average:
            self.optimizer.average.put_in_model(is_wanted)

    def begin(self, at_step: int | None = None) -> RunFolder:
        """Make the run's folder ready for the steps that follow."""
        step = self.log.steps_done if at_step is None else at_step
        folder, base = self.output.begin(self.plan.stored_settings(), step), self._base
        if self.world.leads and base is not None and base.revision is None:
            kept = folder.keep_base(Path(base.name))
            with contextlib.suppress(ValueError):  # on Windows, it may be on another drive
                relative = os.path.relpath(kept.resolve(), folder.checkpoint_path(0).resolve())
                self._base = dataclasses.replace(base, from_checkpoint=Path(relative).as_posix())
        return folder

    def save(self, data: DataState, has_documents: bool) -> Path:
        """Write a checkpoint, and return its folder. Call `log.read()` first."""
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
            data=data,
            bad_steps=self.log.bad_steps,
            lora=self.plan.additions.lora,
            base=self._base,
            began_as=self._began_as,
            generation_config=self.plan.source.generation_config,
            validation_checksum=self.validation_checksum,
        )
        path = self.saver.save(self.output.folder, manifest)
        self.update_copies(path)
        return path

    def update_copies(self, checkpoint: Path | None = None) -> None:
        if self._copies is not None:
            kept = self.settings.keep_checkpoints, self.settings.keep_every, self.saver.best_step
            self._copies.after_saving(checkpoint, *kept)
