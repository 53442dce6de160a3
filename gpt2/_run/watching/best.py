"""Following the validations of a run: which model to keep, and when `--patience` runs out."""

import logging
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpt2._data.batch import IGNORED
from gpt2._data.source import BatchSource
from gpt2._formats.metrics import IS_NEW, Record, Validations, beats
from gpt2._formats.run_folder import RunFolder
from gpt2._run.kinds import summed_over_copies
from gpt2._run.run import Run

log = logging.getLogger(__name__)


def _checksum(run: Run, batches: BatchSource) -> int:
    """A checksum of the validation rows, whatever their order and the layout of the ranks."""
    own = 0
    for batch in batches.validation_batches():
        for inputs_T, targets_T in zip(batch.inputs_BT, batch.targets_BT, strict=True):
            if (targets_T != IGNORED).any():  # or else the row is padding
                own += zlib.crc32(np.concatenate([inputs_T, targets_T]).astype("<i4").data)
    return int(summed_over_copies(run.model, own))


def _as_told_by(settings: dict[str, Any]) -> list[Any]:
    """The validation data's size and file names, by the settings. Its folder may have moved."""
    return [settings.get("val_tokens"), *(Path(x).name for x in settings.get("val_data", ()))]


class BestSoFar:
    """Tracks the best validation. All ranks decide alike."""

    def __init__(self, run: Run) -> None:
        self._run, folder = run, run.output.folder
        earlier = folder.metrics.validations() if run.world.leads and folder else []
        self._validations = Validations(run.world.broadcast(earlier))
        saved = run.world.broadcast(folder.saved_models() if run.world.leads and folder else {})
        self._kept = self._validations.best(saved)  # that of the best model that is stored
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
            "The validation data has changed, so losses are compared anew from step %d.",
            run.log.steps_done,
        )
        return True

    def consider(self, record: Record | None) -> bool:
        """Apply `--patience` after any new validation. Returns whether to keep the present model.

        It must beat the kept one by more than noise, so that even a long run saves few.
        """
        run, validations, is_best = self._run, self._validations, False
        if record is not None:
            validations.add(record)
            new, kept = validations.records[-1], None if IS_NEW in record else self._kept
            is_best = beats(new, kept) if kept else math.isfinite(new["val_loss"])
            if kept and run.saver.saved_step == new["step"]:  # then keeping it costs nothing
                is_best |= new["val_loss"] <= kept["val_loss"]
            self._kept = new if is_best else kept
        run.saver.best_step = int(self._kept["step"]) if self._kept else None
        self.is_out_of_patience = 0 < run.settings.patience <= validations.since_best
        return is_best

    def report(self, folder: RunFolder) -> None:
        """After a finished run, say why it ended early, and which model it hands over."""
        if self.is_out_of_patience:
            log.info("The run ends here: --patience %d has run out.", self._run.settings.patience)
        if not self._validations.records:
            return
        first, last = self._validations.records[0], self._validations.records[-1]
        if best := folder.better_than_newest():
            outcome = "The run hands over that model"
            if best["step"] == 0:
                outcome = "Training has only made it worse, so the run hands over the model from "
                outcome += "before it. A lower --lr or more data may help"
            log.warning(
                "The validation loss was best at step %d, at %.4f, and had risen to %.4f by step "
                "%d. %s.", best["step"], best["val_loss"], last["val_loss"], last["step"], outcome,
            )  # fmt: skip
        if "exact_match" in (kept := best or last):
            text = f"{kept['exact_match']:.1%} after step {kept['step']:,}"
            if first["step"] == 0 and "exact_match" in first:
                text = f"{first['exact_match']:.1%} before training, and {text}"
            name = "Accuracy" if self._run.plan.kind.labels else "Exact match"
            log.info("%s on %d held-out examples: %s.", name, kept["val_examples"], text)
        if "val_margin" in kept:
            margin, error, pairs = kept["val_margin"], kept["val_margin_stderr"], kept["val_pairs"]
            # That factor is near Student's t for 95%.
            is_clear = pairs >= 5 and abs(margin) > (2 + 4 / pairs) * error
            log.info(
                "On %d held-out pairs, the chosen answers have gained %.3f +- %.3f nats on the "
                "rejected ones, which %s.", pairs, margin, error,
                "is more than chance" if is_clear else "may be chance: more pairs or a higher "
                "--lr would tell",
            )  # fmt: skip
