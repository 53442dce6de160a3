"""Validating a model during its training, and drawing samples from it."""

import dataclasses
import itertools
import logging

import numpy as np

from gpt2._data.source import BatchSource
from gpt2._data.tokens.opener import Opener
from gpt2._evals import hellaswag, perplexity
from gpt2._evals.scorer import Scorer
from gpt2._formats.conventions import conventions_of
from gpt2._formats.metrics import IS_NEW, Record
from gpt2._inference.generation import first_token, generate
from gpt2._model.decoder import Decoder
from gpt2._run.plan import BYTES_IN_A_SAMPLE, RunPlan
from gpt2._run.run import Run
from gpt2.config import SampleConfig
from gpt2.errors import DivergedError, UserError
from gpt2.monitor import Monitor

log = logging.getLogger(__name__)


def load_hellaswag(plan: RunPlan, opener: Opener) -> list[hellaswag.Example]:
    """The examples that the run scores. It goes on without any if they cannot be downloaded."""
    settings, examples, problem = plan.settings, [], None
    if not settings.hellaswag:
        return []
    try:
        examples = hellaswag.load(settings.hellaswag_data, opener)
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
    try:
        if writes_samples(plan):
            plan.tokenizer.encode("")
    except UserError as error:
        raise UserError(f"{error}. Only samples need it: --sample-every 0 does without") from error


class Evaluator:
    """Validates a model in training and draws samples from it, without disturbing its training."""

    def __init__(
        self, run: Run, batches: BatchSource, examples: list[hellaswag.Example], monitor: Monitor
    ) -> None:
        self._run, self._batches, self._examples, self._monitor = run, batches, examples, monitor
        self._decoder = None
        if writes_samples(run.plan):
            self._decoder = Decoder(run.model, 1, run.plan.sample_window)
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
        """Returns the record, unless a signal has cut it short. `is_new` marks other data."""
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
        if self._decoder is None:
            return
        tokenizer, settings = plan.tokenizer, plan.settings
        length = settings.sample_tokens or (
            BYTES_IN_A_SAMPLE if tokenizer.vocab_size <= 257 else 64
        )
        conventions = conventions_of(tokenizer, plan.source.generation_config)
        config = SampleConfig(max_tokens=length, top_k=40, seed=settings.seed + step)
        config = dataclasses.replace(config, **conventions.sampling)
        shown = plan.kind.question
        first = first_token(tokenizer, plan.architecture.vocab_size, self._batches.has_documents)
        prompt, ends = (shown, conventions.ends) if shown else ([first], ())
        drawn = generate(self._decoder, {0: prompt}, config, vocab_size=tokenizer.vocab_size)
        try:
            tokens = (token for _, token in drawn)
            written = itertools.takewhile(
                lambda x: not (self._is_interrupted() or x in ends), tokens
            )
            text = tokenizer.decode([*shown, *written])
        except DivergedError:
            if step == settings.steps:
                raise
            log.warning("Step %d has no sample: the model's logits are not finite.", step)
            return
        self._monitor.sampled(step, text)
