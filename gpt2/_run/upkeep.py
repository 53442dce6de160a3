"""What a training loop does between its steps: stopping, saving, validating and sampling."""

import contextlib
from collections.abc import Iterator, Sequence

from gpt2._data.batch import Batch
from gpt2._data.source import BatchSource
from gpt2._formats.metrics import Record
from gpt2._ranks.world import StoppedError
from gpt2._run.run import Run
from gpt2._run.watching.best import BestSoFar
from gpt2._run.watching.evaluator import Evaluator
from gpt2._run.watching.monitors import Monitors
from gpt2.errors import LostRankError, UserError


class Upkeep:
    """Checkpoints, validates and samples between the steps. Every rank must call its methods."""

    def __init__(
        self, run: Run, batches: BatchSource, evaluator: Evaluator, monitor: Monitors
    ) -> None:
        self._run, self._batches, self._evaluator, self._monitor = run, batches, evaluator, monitor
        self._saves = False  # whether the ranks have agreed to save after the steps under way
        self.best = BestSoFar(run)

    def before_first_step(self, is_validated: bool) -> None:
        """Make the validation that is due at the start, or that a resumed run has missed."""
        run = self._run
        if self.best.notice_new_data(self._batches):
            self._consider(self._evaluator.validate(is_new=True))
            is_validated = True
        else:
            self._consider(None)
        before = run.log.steps_done - (run.settings.local_steps or 1)
        if self._is_due(run.settings.val_every, since=before) and not is_validated:
            self._consider(self._evaluator.validate())
        run.log.restart_clock()

    def batches_for(self, steps: Sequence[int]) -> list[Batch]:
        """This rank's batch for each of the steps, or none at all if the run is to stop."""
        if self.best.is_out_of_patience:
            return []
        stops = self._monitor.should_stop()
        batches = [] if stops else [self._batches.training_batch(step) for step in steps]
        # If one rank wants to stop or to save, all of them do.
        stops, self._saves = self._run.world.any_of_each(stops, self._run.saver.is_due(steps[-1]))
        return [] if stops else batches

    def after(self, steps: Sequence[int]) -> None:
        """Save, validate and sample, where that has come due during these steps."""
        run, settings = self._run, self._run.settings
        is_last = steps[-1] == settings.steps
        validates = self._is_due(settings.val_every, since=steps[0] - 1)
        samples = self._is_due(settings.sample_every, since=steps[0] - 1)
        if not (is_last or self._saves or validates or samples):
            return
        run.log.read()  # waits for the device
        # Checkpoints of a run that may be diverging would push out those that could rescue it.
        if is_last or (self._saves and not run.log.bad_steps):
            self.save()
        if validates:
            self._consider(self._evaluator.validate())
        if samples:
            self._evaluator.sample()
        run.log.restart_clock()

    def _consider(self, validation: Record | None) -> None:
        if self.best.consider(validation):
            self.save()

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
