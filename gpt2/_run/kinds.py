"""The three kinds of training: on text, on examples (SFT), and on pairs of answers (DPO).

Each class has all that sets its kind apart: its defaults, its batches, its loss, its validation and
its lines of the report. The rest of a run asks its kind, and does not need to know which it has.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._data.chat.batches import (
    ExampleBatches,
    Examples,
    PairBatches,
    read_examples,
)
from gpt2._data.chat.chat_format import with_fixed_template
from gpt2._data.chat.conversations import LABEL, Form
from gpt2._data.chat.example_files import MOST_HELD_OUT, Example, ExampleReader
from gpt2._data.chat.record_files import DataKind, first_record, kind_of, labels_in
from gpt2._data.source import BatchPlan, BatchSource
from gpt2._data.tokens.batches import TokenBatches
from gpt2._data.tokens.opener import Opener
from gpt2._evals import perplexity
from gpt2._evals.perplexity import ByteCounter, bits_per_byte
from gpt2._formats.conventions import LABELS
from gpt2._formats.metrics import Record
from gpt2._formats.sources import ModelSource
from gpt2._formats.upgrades import with_held_out_examples
from gpt2._model.architecture import ModelConfig
from gpt2._model.model import Model
from gpt2._model.predictions import evaluate_loss
from gpt2._model.presets import Recipe
from gpt2._model.transformer import Transformer
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2._train.preferences import PreferenceLoss, score_pairs
from gpt2.config import TrainConfig
from gpt2.errors import UserError

_EPOCHS, _LORA_STEPS = 3, 100  # docs/performance.md has the runs behind these
_SHORT_ANSWER_TOKENS = 64
_DPO_BETA, _DPO_LR = 0.1, 1e-6  # TRL's


def summed_over_copies(model: Model, own: float) -> Any:
    """The sum over all copies of the model. The ranks that share one copy count once."""
    return sum(model.mesh.world.gather(own if model.mesh.replica.rank == 0 else 0))


class OnText:
    """Pretraining: every token of a text, or of a file of token ids, is a target."""

    examples: Examples | None = None
    preferences: PreferenceLoss | None = None  # in place of cross-entropy
    sides = 1  # how many sequences of `seq_len` tokens a row has room for
    question: Sequence[int] = ()  # the tokens that samples answer; with none they write freely
    short_answers: Sequence[Example] = ()  # the validation examples for exact match
    labels: Sequence[str] = ()  # the only answers of a classifier
    row_growth = 1  # see `Additions`

    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self.tokenizer, self.seq_len = tokenizer, seq_len
        self._bytes = ByteCounter(tokenizer)

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        return config

    def recipe(self, source: ModelSource) -> Recipe:
        """The model's usual rates and sizes, as far as they suit this kind."""
        return source.recipe

    def some_tokens(self, config: TrainConfig, opener: Opener) -> NDArray[Any]:
        """Ids that show which special tokens the data uses. Of text, those of its first record."""
        _, record = first_record(config.data, opener, [Form((config.text_field,))])
        text = record.get(config.text_field)
        return self.tokenizer.encode(text[:100_000]) if isinstance(text, str) else np.empty(0, int)

    def batches(self, plan: BatchPlan, opener: Opener) -> BatchSource:
        return TokenBatches(plan, opener)

    def validate(
        self, model: Model, network: Transformer, batches: list[Batch], stops: Callable[[], bool]
    ) -> Record:
        """The figures of a validation, from this rank's batches. All ranks call it together."""
        loss, tokens = evaluate_loss(model, network, batches, stops)
        record = {"val_loss": loss, "val_tokens": tokens}
        own_bytes = self._bytes.count(x.targets_BT[x.targets_BT != IGNORED] for x in batches)
        if (text_bytes := summed_over_copies(model, own_bytes)) > 0:
            record["val_bits_per_byte"] = bits_per_byte(loss, tokens, text_bytes)
        return record

    def describe_loss(self, vocab_size: int) -> list[str]:
        return [
            "the model's surprise at each next token, in nats; lower is better",
            f"guessing among {vocab_size:,} tokens would give {math.log(vocab_size):.2f}",
        ]


class OnExamples(OnText):
    """Supervised fine-tuning: the same loss, on the answers of questions and chats."""

    examples: Examples

    def __init__(self, examples: Examples, labels: Sequence[str] = ()) -> None:
        super().__init__(examples.tokenizer, examples.seq_len)
        self.examples, self.labels = examples, labels
        self.row_growth = max(examples.row_growth, self.sides)
        shown = (examples.validation or examples.inputs[0].training)[0]
        self.question = shown.ids[: shown.answer_start].tolist()
        some = examples.validation[:MOST_HELD_OUT]
        lengths = [example.last_answer.stop - example.last_answer.start for example in some]
        if some and statistics.median(lengths) <= _SHORT_ANSWER_TOKENS:  # long ones never match
            self.short_answers = some

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        validates = bool(self.examples.validation)
        if not validates and (config.val_every or config.patience):
            raise UserError(
                "no examples are held out for validation, which takes at least ten different "
                "ones from the run's start: pass --val-data, or do without --val-every and "
                "--patience"
            )
        return dataclasses.replace(
            config,
            loss_on=config.loss_on or "answers",
            seq_len=self.seq_len,
            epochs=config.epochs or (None if config.steps else _EPOCHS),
            val_every=config.val_every if validates else 0,
        )

    def recipe(self, source: ModelSource) -> Recipe:
        rows = min(
            source.recipe.batch_size, self.examples.step_tokens // (self.sides * self.seq_len)
        )
        steps = _LORA_STEPS if source.weights and not self.preferences else 0
        return dataclasses.replace(source.recipe, batch_size=max(rows, 1), lora_steps=steps)

    def some_tokens(self, config: TrainConfig, opener: Opener) -> NDArray[Any]:
        examples = [example for each in self.examples.inputs for example in each.training]
        return np.concatenate([side.ids for example in examples for side in example.sides])

    def batches(self, plan: BatchPlan, opener: Opener) -> BatchSource:
        return ExampleBatches(plan, self.examples, opener.saved)


class OnPairs(OnExamples):
    """DPO: the model learns to prefer each pair's chosen answer to its rejected one."""

    preferences: PreferenceLoss
    sides = 2

    def __init__(self, examples: Examples, beta: float | None) -> None:
        super().__init__(examples)
        self._beta, self.short_answers = beta or _DPO_BETA, ()
        self.preferences = PreferenceLoss(self._beta, len(examples.pairs))

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        return dataclasses.replace(super().with_defaults(config), dpo_beta=self._beta)

    def recipe(self, source: ModelSource) -> Recipe:
        recipe = super().recipe(source)
        if source.weights is None:
            return recipe
        return dataclasses.replace(recipe, lr=_DPO_LR, lr_with_muon=None)

    def batches(self, plan: BatchPlan, opener: Opener) -> BatchSource:
        return PairBatches(plan, self.examples, opener.saved)

    def validate(
        self, model: Model, network: Transformer, batches: list[Batch], stops: Callable[[], bool]
    ) -> Record:
        """DPO's loss, and the pairs' margins: their mean, and the share above 0."""
        wanted = itertools.takewhile(lambda _: not stops(), batches)
        numbers_P, preferences_P = score_pairs(model, network, wanted)
        margins_P, count = preferences_P - self.preferences.references[numbers_P], len(numbers_P)
        return {
            "val_loss": float(self.preferences.losses(margins_P).sum() / max(count, 1)),
            "val_tokens": summed_over_copies(model, sum(batch.scored_tokens for batch in batches)),
            "val_accuracy": perplexity.share_above_zero(margins_P),
            "val_pairs": count,
            "val_margin": float(margins_P.sum() / max(count, 1)),
            "val_margin_stderr": float(margins_P.std(ddof=1) / count**0.5) if count > 1 else 0.0,
        }

    def describe_loss(self, vocab_size: int) -> list[str]:
        return [
            f"DPO's, with beta {self._beta:g}; it starts at 0.69, and lower is better",
            "accuracy is the share of pairs whose chosen answer has gained on the rejected one",
        ]


def kind_of_run(config: TrainConfig, opener: Opener) -> DataKind:
    """What a run trains on. One that is resumed keeps its kind, whatever its files now hold."""
    if config.dpo_beta is not None:
        return "pairs"
    if opener.saved is not None:
        return "examples" if opener.saved.examples_sha256 else "text"
    return kind_of(config.data, opener)


def read_kind(
    config: TrainConfig, opener: Opener, text: OnText, model: ModelConfig, source: ModelSource
) -> OnText:
    """The run's kind, which may be `text`. Examples are read now, since they decide defaults."""
    name, saved = kind_of_run(config, opener), opener.saved
    if name == "text":
        return text
    tokenizer, are_pairs = with_fixed_template(text.tokenizer), name == "pairs"
    saved = saved and with_held_out_examples(saved, opener, config, tokenizer)
    sizes = model.vocab_size, model.context, config.seq_len
    reader = ExampleReader(opener, tokenizer, are_pairs, *sizes)
    examples = read_examples(reader, config, saved, source.trained_length)
    if are_pairs:
        return OnPairs(examples, config.dpo_beta)
    labels = earlier = source.generation_config.get(LABELS, [])
    if saved is None:
        has_labels = source.weights and (config.completion_field or "").casefold() == LABEL
        labels = labels_in(config.data, opener) if has_labels else []
    # More rows for a classifier may lack some of its labels.
    return OnExamples(examples, sorted({*labels, *earlier}) if {*labels} & {*earlier} else labels)
