"""All the examples of a run on questions and chats, and its batches.

The examples are read before the run is planned, since they decide its defaults.
"""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gpt2._data.batch import Batch
from gpt2._data.chat import packing
from gpt2._data.chat.chat_format import PLAIN_TEMPLATE, ChatTemplate
from gpt2._data.chat.example_files import (
    MOST_HELD_OUT,
    Example,
    ExampleReader,
    Input,
    shared_prefix,
)
from gpt2._data.chat.packing import PackedRows, batch_of
from gpt2._data.files.locations import counted
from gpt2._data.source import BatchPlan, BatchSource, DataState
from gpt2._data.tokens.holding_out import inputs_of
from gpt2._data.tokens.opener import validates_on_its_data
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


STEP_TOKENS = 2048  # by default, the most in a batch of several rows
_LEAST_SHARED = 0.2  # of the tokens: a shorter prefix would save less than its copies cost
_STEP_EXAMPLES = 8  # by default, where they share a prefix


@dataclass(frozen=True, kw_only=True)
class Examples:
    """A run's training and validation examples."""

    inputs: list[Input]  # one, unless --data-weights mixes several
    validation: list[Example]
    are_held_out: bool | list[int]  # whether some were taken from the inputs, as in `DataState`
    seq_len: int
    prefix: int  # how many tokens all examples start with, if a row holds those only once
    tokenizer: Tokenizer  # from `with_fixed_template`
    pairs: list[Example]  # if they are pairs for DPO: all of them, in the order of their numbers

    @functools.cached_property
    def lengths(self) -> list[int]:
        """What each example takes of a row, the shortest first."""
        training = (example for each in self.inputs for example in each.training)
        return sorted(example.length - self.prefix for example in (*self.validation, *training))

    @property
    def step_tokens(self) -> int:
        """The most in a step, by default."""
        enough = self.prefix + _STEP_EXAMPLES * sum(self.lengths) // len(self.lengths)
        return min(enough, STEP_TOKENS) if self.prefix else STEP_TOKENS

    @property
    def row_growth(self) -> int:
        """At most how many times as long a row would be, if each example had its own prefix."""
        count = bisect.bisect(list(itertools.accumulate(self.lengths)), self.seq_len - self.prefix)
        return 1 + math.ceil((count - 1) * self.prefix / self.seq_len)


def _leave_out_validation(found: Input, validation: list[Example]) -> None:
    """Nothing that is scored is trained on."""
    scored = {example.as_bytes() for example in validation}
    kept = [example for example in found.training if example.as_bytes() not in scored]
    if not kept:
        raise UserError(f"all of {found.name} is validation data: pass other --data")
    if count := len(found.training) - len(kept):
        log.info("%s of %s are only validated on.", counted(count, "example"), found.name)
    found.training = kept


def _held_out_marks(marks: list[int]) -> set[int]:
    """The lowest checksums, as many as belong to at most a tenth of the examples."""
    room, held = min(len(marks) // 10, MOST_HELD_OUT), set()
    for mark, count in sorted(Counter(marks).items()):
        if count <= room:
            held.add(mark)
            room -= count
    return held


def hold_out(found: Input, records: bool | list[int]) -> list[Example]:
    """Take examples out of training: those of any listed records, or else a tenth."""
    examples = found.training
    if isinstance(records, list):
        marks, held = [example.record for example in examples], set(records)
    else:
        marks = [example.question for example in examples]  # copies of a question stay together
        if len(set(marks)) == 1:  # as with "Write a poem", where only the answers differ
            marks = [example.checksum() for example in examples]
        held = _held_out_marks(marks)
    found.training = [x for x, mark in zip(examples, marks, strict=True) if mark not in held]
    return [x for x, mark in zip(examples, marks, strict=True) if mark in held]


def _prefix_to_share(examples: list[Example], saved: DataState | None) -> int:
    prefix = 0 if examples[0].rejected else shared_prefix(examples)
    if saved is not None:
        return min(prefix, saved.shared_prefix)
    if prefix * len(examples) < _LEAST_SHARED * sum(example.length for example in examples):
        return 0
    return prefix


def read_examples(
    reader: ExampleReader, config: TrainConfig, saved: DataState | None, trained_length: int
) -> Examples:
    """Read all the examples, choose a row length for them, and hold some out for validation.

    A model that has a `trained_length` gets one long row for a step, if they share a prefix.
    """
    inputs = [reader.read(patterns) for patterns in inputs_of(config)]
    validation = [example for each in inputs for example in each.validation]
    if config.val_data:
        separate = reader.read(config.val_data)
        validation = separate.validation or separate.training

    everything = [*validation, *(example for each in inputs for example in each.training)]
    seq_len = packing.row_length_for(everything, reader.limit)
    if config.total_batch_size:  # which is likely to be a power of two
        seq_len = 1 << (seq_len - 1).bit_length()
    seq_len = config.seq_len or min(seq_len, reader.limit)
    if validation and not validates_on_its_data(config):
        for each in inputs:
            _leave_out_validation(each, validation)

    is_needed = not validation and config.val_every != 0 and not config.overfit_single_batch
    holds_out = is_needed if saved is None else saved.holds_out_examples
    held_out = [x for each in inputs for x in hold_out(each, holds_out)] if holds_out else []

    validation, pairs = validation or held_out, list[Example]()
    for listed in (validation, *(each.training for each in inputs)):
        for index, example in enumerate(listed):
            if example.rejected is not None:
                listed[index] = dataclasses.replace(example, number=len(pairs) + 1)
                pairs.append(listed[index])

    examples = Examples(
        inputs=inputs,
        validation=validation,
        pairs=pairs,
        are_held_out=holds_out,
        seq_len=seq_len,
        prefix=_prefix_to_share(everything, saved) if trained_length else 0,
        tokenizer=reader.tokenizer,
    )
    if examples.prefix and not (config.seq_len or config.batch_size or config.total_batch_size):
        longer = min(examples.step_tokens + -examples.step_tokens % 64, trained_length)
        return dataclasses.replace(examples, seq_len=max(seq_len, longer))
    return examples


_SHOWN_CHARACTERS = 300  # of each part of the example in the report


class ExampleBatches(BatchSource):
    """Rows packed with examples. `saved` is the state of a resumed run."""

    _noun, _one = "example", "an example"  # for the report

    def __init__(self, plan: BatchPlan, examples: Examples, saved: DataState | None) -> None:
        self.plan, self._examples, self._saved = plan, examples, saved
        self.has_documents = True
        layout = plan.seq_len, plan.settings.seed, examples.prefix
        self._inputs = [PackedRows(each.training, *layout) for each in examples.inputs]

    def training_batch(self, step: int) -> Batch:
        return batch_of(self.plan.rows_of_step(self._inputs, step))

    def _validation_rows(self, is_last: bool) -> NDArray[Any]:
        plan = self.plan
        packed = PackedRows(self._examples.validation, plan.seq_len, 0, self._examples.prefix)
        count = min(max(plan.val_tokens // self._examples.seq_len, 1), len(packed))
        if is_last and len(packed) * plan.seq_len <= plan.whole_val_tokens:
            count = len(packed)
        return packed.rows(0, count)

    def validation_batches(self, is_last: bool = False) -> Iterator[Batch]:
        ranks = self.plan.mesh.data
        batches = batch_of(self._validation_rows(is_last)).split(self.plan.batch_size)
        return itertools.islice(batches, ranks.rank, None, ranks.size)

    def rows_per_epoch(self) -> int:
        return sum(map(len, self._inputs))

    @functools.cached_property
    def _sha256(self) -> str:
        digest = hashlib.sha256()
        for rows in self._inputs:
            for example in rows.examples:
                digest.update(example.as_bytes())
        return digest.hexdigest()

    def state(self, step: int) -> DataState:
        return DataState(
            examples_sha256=self._sha256,
            holds_out_examples=self._examples.are_held_out,
            shared_prefix=self._examples.prefix,
        )

    def check(self) -> None:
        if len(set(self.plan.mesh.world.gather(self._sha256))) > 1:
            raise UserError("the ranks have read different examples: give all the same files")
        if self._saved is not None and self._saved.examples_sha256 != self._sha256:
            refusal = UserError(
                "the run's examples have changed. Put them back as they were; or pass "
                "--accept-changed-data to go on, in another order and with another split"
            )
            self._go_on_or_refuse(self._saved, refusal)

    def describe(self) -> str:
        """A few lines for each input, and one example as the model sees it."""
        plan, examples, lines = self.plan, self._examples, []
        taken = plan.rows_of_each(plan.steps)
        for each, packed, rows in zip(examples.inputs, self._inputs, taken, strict=True):
            tokens = sum(example.length for example in each.training)
            scored = sum(int(x.is_scored.sum()) for example in each.training for x in example.sides)
            lines += [
                f"{each.name}: {', '.join(map(str, each.forms))}",
                f"  {counted(len(each.training), self._noun)} of {tokens:,} tokens, of which "
                f"{scored:,} are scored, packed into {counted(len(packed), 'row')}",
                f"  training takes {rows / len(packed):,.3g} epochs (passes)",
            ]
        if examples.validation:
            is_held_out = examples.are_held_out and not plan.settings.val_data
            origin = " that are held out" if is_held_out else ""
            lines.append(f"validation on {counted(len(examples.validation), self._noun)}{origin}")
        is_plain = ChatTemplate(examples.tokenizer).source.endswith(PLAIN_TEMPLATE)
        whose = "a plain chat template" if is_plain else "its chat template"
        lines.append(f"the model sees {self._one} through {whose}; [[this part]] is scored:")
        return "\n".join([*lines, *self._shown(examples.inputs[0].training[0])])

    def _shown(self, example: Example) -> list[str]:
        """The lines of an example's text, with its scored parts in [[brackets]]."""
        text, pairs = "", zip(example.ids.tolist(), example.is_scored.tolist(), strict=True)
        half = _SHOWN_CHARACTERS // 2
        for is_scored, stretch in itertools.groupby(pairs, lambda pair: pair[1]):
            piece = self.plan.tokenizer.decode([token for token, _ in stretch])
            if len(piece) > _SHOWN_CHARACTERS + 20:
                piece = f"{piece[:half]} (...) {piece[-half:]}"
            text += f"[[{piece}]]" if is_scored else piece
        return [f"  | {line}" for line in text.split("\n")]


class PairBatches(ExampleBatches):
    """Rows packed with pairs, for DPO."""

    _noun, _one = "pair", "a pair"

    def _shown(self, example: Example) -> list[str]:
        chosen, rejected = map(super()._shown, example.sides)
        return ["chosen:", *chosen, "rejected:", *rejected]

    def rows_to_come(self) -> Iterator[NDArray[Any]]:
        """Each different row that the rest of the run trains or validates on."""
        plan = self.plan
        first = plan.rows_of_each(0 if plan.settings.overfit_single_batch else plan.steps_done)
        stop = plan.rows_of_each(plan.steps)
        for packed, start, end in zip(self._inputs, first, stop, strict=True):
            rows = packed.rows(start, min(end - start, 2 * len(packed)))  # these hold a whole epoch
            yield from {row_4T.tobytes(): row_4T for row_4T in rows}.values()
        if plan.settings.val_every:
            yield from self._validation_rows(is_last=True)
