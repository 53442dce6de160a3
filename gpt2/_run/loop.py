"""The training loop, which is the rest of nanoGPT's train.py.

`run_training` plans a run, loads it, and takes its steps. `Upkeep` does what comes between them:
stopping, saving, validating and sampling. One step is in `_train/step.py`.
"""

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Iterator, Sequence

from gpt2._data.batch import Batch
from gpt2._data.chat.batches import PairBatches
from gpt2._data.source import BatchSource
from gpt2._formats.metrics import Record
from gpt2._parallel.local_steps import OuterOptimizer
from gpt2._parallel.reducing import WATCHED_STEPS
from gpt2._ranks.world import StoppedError
from gpt2._run.plan import open_batches
from gpt2._run.references import score_references
from gpt2._run.run import Run, StartingPoint, find_start
from gpt2._run.watching.best import BestSoFar
from gpt2._run.watching.evaluator import (
    Evaluator,
    load_hellaswag,
    require_tokenizer_for_samples,
)
from gpt2._run.watching.idle_flags import warn_of_idle_flags
from gpt2._run.watching.monitors import Monitors, TensorBoardLog
from gpt2.config import TrainConfig
from gpt2.errors import LostRankError, UserError
from gpt2.monitor import Monitor, Start

log = logging.getLogger(__name__)


def run_training(config: TrainConfig, monitor: Monitors, stack: contextlib.ExitStack) -> bool:
    """Do a whole run. Returns False if a monitor or a signal has stopped it before its end."""
    start = find_start(config, stack, watcher=monitor.waiting)
    stack.enter_context(start.plan.explaining_lack_of_memory())
    run, batches, evaluator = _load(start, monitor)
    _begin(run, batches, monitor)
    upkeep = Upkeep(run, batches, evaluator, monitor)
    with upkeep.saving_at_the_end():
        upkeep.before_first_step()
        if run.outer is None:
            _training_loop(run, upkeep)
        else:
            _loop_of_local_steps(run, run.outer, upkeep)
    run.prune()
    is_finished = run.log.steps_done == run.settings.steps or upkeep.best.is_out_of_patience
    if is_finished and run.world.leads and run.output.folder:
        upkeep.best.report(run.output.folder)
    return is_finished


def _training_loop(run: Run, upkeep: "Upkeep") -> None:
    network = NetworkWatch(run)
    while (step := run.log.steps_done + 1) <= run.settings.steps:  # `--minutes` may move the end
        batches = upkeep.batches_for([step])
        if not batches:  # a monitor, a signal or --patience has ended the run
            return
        run.take_step(batches[0], run.plan.rows_per_step)
        network.after_step()
        upkeep.after([step])  # saves, validates and samples, when those are due


def _loop_of_local_steps(run: Run, outer: OuterOptimizer, upkeep: "Upkeep") -> None:
    """Each replica takes a round of steps alone. The ranks meet only between the rounds.

    This is `--local-steps`, whose arithmetic is in `_parallel/local_steps.py`.
    """
    length, network = run.settings.local_steps, NetworkWatch(run)
    while (done := run.log.steps_done) < (last := run.settings.steps):
        steps = range(done + 1, min((done // length + 1) * length, last) + 1)
        batches = upkeep.batches_for(steps)
        if not batches:
            return
        outer.begin_round()
        for batch in batches:
            run.take_step(batch, run.plan.rows_per_step)
        outer.end_round()
        network.after_round(run.log.read_round(own_rows=len(batches[0])))
        upkeep.after(steps)


class Upkeep:
    """Checkpoints, validates and samples between the steps. Every rank must call its methods."""

    def __init__(
        self, run: Run, batches: BatchSource, evaluator: Evaluator, monitor: Monitors
    ) -> None:
        self._run, self._batches, self._evaluator, self._monitor = run, batches, evaluator, monitor
        self._saves = False  # whether the ranks have agreed to save after the steps under way
        self._aims = False  # and whether to look at the clock then
        self.best = BestSoFar(run)

    def _timing(self, what: str) -> contextlib.AbstractContextManager[None]:
        pace = self._run.plan.pace
        return contextlib.nullcontext() if pace is None else pace.timing(what)

    def _validate(self, is_new: bool = False) -> None:
        with self._timing("validation"):
            self._consider(self._evaluator.validate(is_new))

    def before_first_step(self) -> None:
        """Make the validation that is due at the start, or that a resumed run has missed."""
        run = self._run
        is_validated = run.world.any(run.output.is_validated)  # only rank 0 knows
        if self.best.notice_new_data(self._batches):
            self._validate(is_new=True)
        else:
            self._consider(None)
            before = run.log.steps_done - (run.settings.local_steps or 1)
            if self._is_due(run.settings.val_every, since=before) and not is_validated:
                self._validate()
        if run.plan.pace is not None:
            run.plan.pace.seconds_for_steps()
        run.log.restart_clock()

    def batches_for(self, steps: Sequence[int]) -> list[Batch]:
        """This rank's batch for each of the steps, or none at all if the run is to stop."""
        if self.best.is_out_of_patience:
            return []
        stops = self._monitor.should_stop()
        batches = [] if stops else [self._batches.training_batch(step) for step in steps]
        # If one rank wants to stop or to save, all of them do.
        run, pace = self._run, self._run.plan.pace
        wishes = stops, run.saver.is_due(steps[-1]), pace is not None and pace.is_due()
        stops, self._saves, self._aims = run.world.any_of_each(*wishes)
        return [] if stops else batches

    def after(self, steps: Sequence[int]) -> None:
        """Save, validate and sample, where that has come due during these steps."""
        run, settings, pace = self._run, self._run.settings, self._run.plan.pace
        is_last = steps[-1] == settings.steps
        if pace is not None and self._aims and not is_last:
            run.log.read()
            if last_step := run.world.broadcast(pace.aim(settings, steps[-1])):
                run.aim_at(last_step)
        validates = self._is_due(settings.val_every, since=steps[0] - 1)
        samples = self._is_due(settings.sample_every, since=steps[0] - 1)
        if not (is_last or self._saves or validates or samples):
            return
        run.log.read()  # waits for the device
        # Checkpoints of a run that may be diverging would push out those that could rescue it.
        if is_last or (self._saves and not run.log.bad_steps):
            with self._timing("save"):
                self.save()
        if validates:
            self._validate()
        if samples:
            with self._timing("sample"):
                self._evaluator.sample()
        run.log.restart_clock()

    def _consider(self, validation: Record | None) -> None:
        run, step = self._run, self._run.log.steps_done
        if not self.best.consider(validation):
            return
        if step and step == run.saver.saved_step:
            run.prune()
        else:  # before the first step, the model has met only the data of its source
            data = self._batches.state(step) if step else run.plan.source.data
            run.save(data, self._batches.has_documents, "best")

    def _is_due(self, every: int, since: int) -> bool:
        """Whether something that happens every so many steps, and after the last, has come due."""
        step = self._run.log.steps_done
        return every > 0 and (step // every > since // every or step == self._run.settings.steps)

    def save(self) -> None:
        run = self._run
        if run.outer is not None and run.outer.is_in_round:  # only an error leads here
            return
        run.log.read()
        run.world.meet()
        if run.log.steps_done > run.saver.saved_step:
            run.save(self._batches.state(run.log.steps_done), self._batches.has_documents)

    @contextlib.contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Save when the block ends, even if a monitor stops it or the data or a monitor fails."""
        try:
            with self._run.world.sharing_errors():
                yield
                self.save()
        except StoppedError:
            self.save()
        except (UserError, OSError):  # these leave the model as it was
            self._monitor.silence()
            if not self._run.saver.has_failed:
                with contextlib.suppress(UserError, OSError, LostRankError):
                    self.save()
            raise


def _load(start: StartingPoint, monitor: Monitors) -> tuple[Run, BatchSource, Evaluator]:
    """Open the data and load the model, in the order that finds mistakes and starts soonest."""
    plan, settings = start.plan, start.plan.settings
    if settings.tensorboard and plan.mesh.world.leads:
        monitor.add(TensorBoardLog())
    require_tokenizer_for_samples(plan)
    opener, saved = start.opener, start.checkpoint
    plan, batches = open_batches(plan, opener, saved.manifest.step if saved else 0)
    start, settings = dataclasses.replace(start, plan=plan), plan.settings
    examples = load_hellaswag(plan, opener)

    # Local data is checked before the weights, which may take long to download. Data that is
    # still downloading is checked after them, and after the first validation if possible.
    is_arriving = batches.is_arriving()
    if not is_arriving:
        batches.check()
    run = Run(start)
    evaluator = Evaluator(run, batches, examples, monitor)
    if is_arriving:
        if settings.val_every and not run.log.steps_done and batches.can_validate_while_waiting():
            evaluator.measure_ahead()
        batches.check()
    if isinstance(batches, PairBatches):
        score_references(run, batches, start.checkpoint, monitor.waiting)
    if saved is None:
        batches.require_all_reached()
        warn_of_idle_flags(plan)
    if saved is None and plan.examples is None:
        opener.warn_of_idle_flags()
    return run, batches, evaluator


def _begin(run: Run, batches: BatchSource, monitor: Monitor) -> None:
    """Open the folder and tell the monitors."""
    folder = run.begin(run.log.steps_done)
    start = Start(
        folder=folder.path,
        settings=run.plan.stored_settings(),
        data=batches.describe(),
        step=run.log.steps_done,
        _metrics=folder.metrics if run.world.leads else (),  # only rank 0 needs to see the folder
        _plan=run.plan,
    )
    monitor.started(start)
    run.log.on_step = monitor.stepped


class NetworkWatch:
    """Warns if a run spends most of its time waiting for the network.

    It judges once, after a few steps or rounds, since the first ones also compile and connect.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._seen = run, 0

    def after_step(self) -> None:
        self._seen += 1
        if self._seen == WATCHED_STEPS and (waited := self._run.step.reducer.seconds_waited()):
            share = statistics.median(waited) / statistics.median(self._run.log.latest_seconds)
            self._judge(share, "--local-steps 50 would send a hundredth as much")

    def after_round(self, share: float) -> None:
        self._seen += 1
        if self._seen == 2 and self._run.plan.mesh.data.size > 1:
            self._judge(share, "A larger --local-steps would send less")

    def _judge(self, share: float, remedy: str) -> None:
        if share > 0.5:
            log.warning(
                "This run spends %.0f%% of its time waiting for the network, or for a slower rank. "
                "%s.", 100 * min(share, 1), remedy,
            )  # fmt: skip
