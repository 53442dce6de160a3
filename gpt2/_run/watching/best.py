"""Following the validation loss: `--keep-best`, `--patience`, and a word when a run ends worse."""

import logging
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpt2._data.batch import IGNORED
from gpt2._data.source import BatchSource
from gpt2._formats.metrics import Record, Validations
from gpt2._run.run import Run

log = logging.getLogger(__name__)


def _checksum(run: Run, batches: BatchSource) -> int:
    """Of the rows that a validation scores, whatever their order and the layout of the ranks."""
    own = 0
    for batch in batches.validation_batches():
        for inputs_T, targets_T in zip(batch.inputs_BT, batch.targets_BT, strict=True):
            if (targets_T != IGNORED).any():  # or else the row is padding
                own += zlib.crc32(np.concatenate([inputs_T, targets_T]).astype("<i4").data)
    return sum(run.world.gather(own if run.plan.mesh.replica.rank == 0 else 0))


def _as_told_by(settings: dict[str, Any]) -> list[Any]:
    """What the settings show of the validation data. Its files may have moved."""
    return [settings.get("val_tokens"), *(Path(x).name for x in settings.get("val_data", ()))]


class BestSoFar:
    """Tracks the best validation. All ranks decide alike."""

    def __init__(self, run: Run) -> None:
        self._run, folder = run, run.output.folder
        earlier = folder.metrics.validations() if run.world.leads and folder else []
        self._validations = Validations(run.world.broadcast(earlier))
        self._before_training = earlier[0] if earlier else {}
        self.is_out_of_patience = False

    def notice_new_data(self, batches: BatchSource) -> bool:
        """Whether a resumed run validates on other rows than before, so that no loss compares."""
        run, before = self._run, self._run.validation_checksum
        if not run.settings.val_every:
            return False
        run.validation_checksum = _checksum(run, batches)
        is_new = before != run.validation_checksum
        if before is None:  # format 2 stored no checksum
            now, then = run.plan.stored_settings(), run.plan.source.settings
            is_new = _as_told_by(now) != _as_told_by(then) or run.settings.accept_changed_data
            is_new |= batches.has_other_tokens
        if not (is_new and self._validations.comparable()):
            return False
        log.info(
            "The validation data has changed, so the comparison of losses starts again at step %d, "
            "for --keep-best and --patience too.", run.log.steps_done,
        )  # fmt: skip
        return True

    def consider(self, record: Record | None) -> bool:
        """Apply `--patience` and `--keep-best`, after any new validation.

        Returns whether the present step is the best, and so must be saved.
        """
        run, validations = self._run, self._validations
        if record is not None:
            validations.add(record)
            if record["step"] == 0:
                self._before_training = record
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
        self._report_exact_match(best if settings.keep_best else self._validations.records[-1])

    def _report_exact_match(self, kept: Record) -> None:
        """Give the figure of the model that `--model` now means, and that from before training."""
        if "exact_match" not in kept:
            return
        text, first = (
            f"{kept['exact_match']:.1%} after step {kept['step']:,}",
            self._before_training,
        )
        if first.get("step") == 0 and first.get("val_examples") == kept["val_examples"]:
            text = f"{first['exact_match']:.1%} before training, and {text}"
        log.info("Exact match on %d held-out examples: %s.", kept["val_examples"], text)
