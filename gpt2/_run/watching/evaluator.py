"""Validating a model during its training, and drawing samples from it."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from gpt2._data.chat.example_files import Example
from gpt2._data.source import BatchSource
from gpt2._data.tokens.opener import Opener
from gpt2._evals import hellaswag, perplexity
from gpt2._evals.scorer import Scorer
from gpt2._formats.metrics import IS_NEW, Record
from gpt2._inference.generation import Prompt
from gpt2._inference.loaded_model import Writer
from gpt2._model.decoder import Decoder
from gpt2._run.kinds import summed_over_copies
from gpt2._run.plan import BYTES_IN_A_SAMPLE, RunPlan
from gpt2._run.run import Run
from gpt2._run.watching.monitors import Monitors
from gpt2.config import SampleConfig
from gpt2.errors import DivergedError, explained

log = logging.getLogger(__name__)

_CLASSIFIED_AT_ONCE = 16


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
        self, run: Run, batches: BatchSource, examples: list[hellaswag.Example], monitor: Monitors
    ) -> None:
        self._run, self._batches, self._examples, self._monitor = run, batches, examples, monitor
        plan, self._writer = run.plan, None
        if writes_samples(plan):
            decoder = Decoder(run.model, 1, plan.planner.sample_window)
            self._writer = Writer(run.model, plan.tokenizer, plan.source, decoder.window, decoder)
        self._measured_ahead: Record | None = None

    def measure_ahead(self) -> None:
        """Do the work of the next `validate` now, while the training data is still on its way."""
        self._measured_ahead = self._measure()

    def _is_interrupted(self) -> bool:
        """Whether a signal has come. The ranks that share a model ask together, and agree."""
        has_signal = np.array([self._monitor.has_signal()], np.float32)
        return bool(self._run.model.mesh.replica.summed(has_signal)[0])

    def _figures(self, is_last: bool) -> Record | None:
        run, unread = self._run, self._batches.validation_batches(is_last)
        batches = list(itertools.takewhile(lambda _: not self._monitor.has_signal(), unread))
        if run.world.any(self._monitor.has_signal()):
            return None
        figures = run.plan.kind.validate(run.model, run.step.network, batches, self._is_interrupted)
        return {"step": run.log.steps_done} | figures

    def _usual_tokens(self) -> int:
        own = sum(batch.scored_tokens for batch in self._batches.validation_batches())
        return int(summed_over_copies(self._run.model, own))

    def _measure(self) -> Record | None:
        """A validation's record, or None if a signal has cut it short."""
        run, step = self._run, self._run.log.steps_done
        record = self._figures(is_last := step == run.settings.steps)
        if record is None:
            return None
        if is_last and self._usual_tokens() != record["val_tokens"]:  # to compare with earlier ones
            usual = self._figures(is_last=False) or record
            record |= {"usual_val_loss": usual["val_loss"], "usual_val_tokens": usual["val_tokens"]}
        if step == 0 and "val_accuracy" in record:  # DPO's margins are 0 then, but for rounding
            record["val_accuracy"] = 0.5
        if self._examples and step > 0:
            scorer = Scorer(run.model, run.plan.trained_length, should_stop=self._is_interrupted)
            record[hellaswag.NAME] = hellaswag.evaluate(scorer, self._examples)["acc_norm"]
        if answers := run.plan.kind.short_answers:
            record |= {"exact_match": self._share_right(answers), "val_examples": len(answers)}
        return None if run.world.any(self._monitor.has_signal()) else record

    def _share_right(self, examples: Sequence[Example]) -> float:
        model, plan = self._run.model, self._run.plan
        if not plan.kind.labels:
            sizes = plan.trained_length, plan.planner.scored_tokens
            scorer = Scorer(model, *sizes, should_stop=self._is_interrupted)
            return perplexity.share_of_exact_answers(scorer, examples)
        writer = Writer(model, plan.tokenizer, plan.source, plan.trained_length)
        prompts = [Prompt(x.ids[: x.last_answer.start].tolist(), is_chat=True) for x in examples]
        answers = writer.answers(dict(enumerate(prompts)), SampleConfig(), _CLASSIFIED_AT_ONCE)
        written = itertools.takewhile(lambda _: not self._is_interrupted(), answers)
        expected = (plan.tokenizer.decode(x.ids[x.last_answer][:-1].tolist()) for x in examples)
        pairs = zip(written, expected, strict=False)
        return sum(answer.text == label.strip() for answer, label in pairs) / len(examples)

    def validate(self, is_new: bool = False) -> Record | None:
        """Validate, and return the record unless a signal stops it. `is_new` marks other data."""
        self._run.prepare_to_evaluate()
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
        self._run.prepare_to_evaluate()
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
