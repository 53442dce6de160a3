"""Following the validation loss: `--keep-best`, `--patience`, and a word when a run ends worse."""

import logging

from gpt2._formats.metrics import Record, Validations
from gpt2._run.run import Run

log = logging.getLogger(__name__)


class BestSoFar:
    """Tracks the best validation. All ranks decide alike."""

    def __init__(self, run: Run) -> None:
        self._run, folder = run, run.output.folder
        earlier = folder.metrics.validations() if run.world.leads and folder else []
        self._validations = Validations(run.world.broadcast(earlier))
        self.is_out_of_patience = False

    def consider(self, record: Record | None) -> bool:
        """Apply `--patience` and `--keep-best`, after any new validation.

        Returns whether the present step is the best, and so must be saved.
        """
        run, validations = self._run, self._validations
        if record is not None:
            validations.add(record)
        if run.settings.patience:
            self.is_out_of_patience = validations.since_best >= run.settings.patience
        if run.settings.keep_best:
            run.saver.best_step = validations.best_step
        return run.settings.keep_best and validations.best_step == run.log.steps_done

    def report(self) -> None:
        """After a finished run, say why it ended early, or that an earlier step was better."""
        settings, ranked = self._run.settings, self._validations.best_first()
        if self.is_out_of_patience:
            log.info("The run ends here: --patience %d has run out.", settings.patience)
        if not ranked:
            return
        best, last = ranked[0], self._validations.comparable()[-1]
        if not last["val_loss"] <= best["val_loss"]:
            remedy = "--keep-best would have kept that model"
            if settings.keep_best:
                remedy = "--model with this run's folder uses that checkpoint"
            log.warning(
                "The validation loss was best at step %d, at %.4f, and had risen to %.4f by step "
                "%d. %s.", best["step"], best["val_loss"], last["val_loss"], last["step"], remedy,
            )  # fmt: skip
