"""Validating a model during its training, and drawing samples from it.

`BestSoFar` follows the validation loss, for `--keep-best` and `--patience`.
"""

import dataclasses
import itertools
import logging
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpt2._data.batch import IGNORED
from gpt2._data.source import BatchSource
from gpt2._data.tokens.opener import Opener
from gpt2._evals import hellaswag, perplexity
from gpt2._evals.scorer import Scorer
from gpt2._formats.metrics import IS_NEW, Record, Validations
from gpt2._inference.generation import Prompt
from gpt2._inference.loaded_model import Writer
from gpt2._model.decoder import Decoder
from gpt2._run.kinds import summed_over_copies
from gpt2._run.plan import BYTES_IN_A_SAMPLE, RunPlan
from gpt2._run.run import Run
from gpt2.config import SampleConfig
from gpt2.errors import DivergedError, explained
from gpt2.monitor import Monitor

log = logging.getLogger(__name__)


def load_hellaswag(plan: RunPlan, opener: Opener) -> list[hellaswag.Example]:
    """The examples that the run scores. It goes on without any if they cannot be downloaded."""
    settings, examples, problem = plan.settings, [], None
    if not settings.hellaswag:
        return []
    try:
        examples = hellaswag.load(settings.hellaswag_data, opener, plan.tokenizer)
    except hellaswag.UnavailableError as error:
        problem = str(error)
    if problems := [each for each in plan.mesh.world.gather(problem) if each]:
        log.warning("Training without HellaSwag: %s with --hellaswag-data.", problems[0])
        return []
    return examples


def writes_samples(plan: RunPlan) -> bool:
    """Whether this rank takes part in the samples. One copy of the model is enough for them."""
    return plan.settings.sample_every > 0 and plan.mesh.data.rank == 0


def require_tokenizer_for_samples(plan: RunPlan) -> None:
    """Fail now, rather than at the first sample."""
    if writes_samples(plan):
        with explained(after=". Only samples need it: --sample-every 0 does without"):
            plan.tokenizer.encode("")


class Evaluator:
    """Validates a model in training and draws samples from it, without disturbing its training."""

    def __init__(
        self, run: Run, batches: BatchSource, examples: list[hellaswag.Example], monitor: Monitor
    ) -> None:
        self._run, self._batches, self._examples, self._monitor = run, batches, examples, monitor
        plan, self._writer = run.plan, None
        if writes_samples(plan):
            decoder = Decoder(run.model, 1, plan.sample_window)
            self._writer = Writer(run.model, plan.tokenizer, plan.source, decoder.window, decoder)
        self._measured_ahead: Record | None = None

    def measure_ahead(self) -> None:
        """Do the work of the next `validate` now, while the training data is still on its way."""
        self._measured_ahead = self._measure()

    def _is_interrupted(self) -> bool:
        """Whether a signal has come. The ranks that share a model ask together, and agree."""
        is_urgent = np.array([self._monitor._is_urgent()], np.float32)
        return bool(self._run.model.mesh.replica.summed(is_urgent)[0])

    def _measure(self) -> Record | None:
        """A validation's record, or None if a signal has cut it short."""
        run, step = self._run, self._run.log.steps_done
        unread = self._batches.validation_batches(is_last=step == run.settings.steps)
        batches = list(itertools.takewhile(lambda _: not self._monitor._is_urgent(), unread))
        if run.world.any(self._monitor._is_urgent()):
            return None
        figures = run.plan.kind.validate(run.model, run.step.network, batches, self._is_interrupted)
        record = {"step": step} | figures
        if step == 0 and "val_accuracy" in record:  # DPO's margins are 0 then, but for rounding
            record["val_accuracy"] = 0.0
        if self._examples and step > 0:
            scorer = Scorer(run.model, run.plan.trained_length, should_stop=self._is_interrupted)
            record[hellaswag.NAME] = hellaswag.evaluate(scorer, self._examples)["acc_norm"]
        may_be_final = step == run.settings.steps or run.settings.keep_best or run.settings.patience
        if (answers := run.plan.kind.short_answers) and (step == 0 or may_be_final):
            sizes = run.plan.trained_length, run.plan.planner.scored_tokens
            scorer = Scorer(run.model, *sizes, should_stop=self._is_interrupted)
            record["exact_match"] = perplexity.share_of_exact_answers(scorer, answers)
            record["val_examples"] = len(answers)
        return None if run.world.any(self._monitor._is_urgent()) else record

    def validate(self, is_new: bool = False) -> Record | None:
        """Validate, and return the record unless a signal stops it. `is_new` marks other data."""
        self._run.world.meet()
        self._run.use_average()
        record = self._measured_ahead or self._measure()
        self._measured_ahead = None
        if record is None:  # the run will validate this step when it is resumed
            return None
        stored = record | {IS_NEW: 1} if is_new else record
        self._run.output.write(stored)
        self._monitor.replay([record])
        return stored

    def sample(self) -> None:
        plan, step = self._run.plan, self._run.log.steps_done
        self._run.world.meet()
        self._run.use_average()
        writer, settings, question = self._writer, plan.settings, list(plan.kind.question)
        if writer is None:
            return
        length = BYTES_IN_A_SAMPLE if plan.tokenizer.vocab_size <= 257 else 64
        config = SampleConfig(
            max_tokens=settings.sample_tokens or length,
            top_k=40,
            seed=settings.seed + step,
            stop_at_end=bool(question),
        )
        config = dataclasses.replace(config, **writer.conventions.sampling)
        writer.has_documents = self._batches.has_documents
        pieces = writer.stream(Prompt(question) if question else writer.plain_prompt(""), config)
        try:
            written = itertools.takewhile(lambda _: not self._is_interrupted(), pieces)
            text = plan.tokenizer.decode(question) + "".join(piece for _, piece in written)
        except DivergedError:
            if step == settings.steps:
                raise
            log.warning("Step %d has no sample: the model's logits are not finite.", step)
            return
        self._monitor.sampled(step, text)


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
