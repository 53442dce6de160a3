"""All the examples of a run. They are read before planning, since they decide its defaults."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass

from gpt2._data.chat import packing
from gpt2._data.chat.example_files import MOST_HELD_OUT, Example, ExampleReader, Input
from gpt2._data.state import DataState
from gpt2._data.tokens.feed import inputs_of
from gpt2._tokenizer.tokenizer_files import TEMPLATE
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import TrainConfig

log = logging.getLogger(__name__)

STEP_TOKENS = 2048  # by default, the most in a row and in a batch


@dataclass(frozen=True, kw_only=True)
class Examples:
    """A run's training and validation examples."""

    inputs: list[Input]  # one, unless --data-weights mixes several
    validation: list[Example]
    are_held_out: bool | list[int]  # whether some were taken from the inputs, as in `DataState`
    seq_len: int
    tokenizer: Tokenizer  # with the plain chat template, if it had none
    has_plain_template: bool
    pairs: list[Example]  # if they are pairs for DPO: all of them, in the order of their numbers


def _warn_of_overlap(inputs: list[Input], validation: list[Example]) -> None:
    trained = {example.as_bytes(): example for each in inputs for example in each.training}
    if leaked := [example for example in validation if example.as_bytes() in trained]:
        log.warning(
            "%s of the %s validation examples are also trained on, so the validation will look "
            "too good. The first, at %s, is also at %s.",
            f"{len(leaked):,}", f"{len(validation):,}", leaked[0].where,
            trained[leaked[0].as_bytes()].where,
        )  # fmt: skip


def _held_out_marks(marks: list[int]) -> set[int]:
    """The lowest marks, which up to a tenth of the examples have."""
    room, held = min(len(marks) // 10, MOST_HELD_OUT), set()
    for mark, count in sorted(Counter(marks).items()):
        if count <= room:
            held.add(mark)
            room -= count
    return held


def _hold_out(found: Input, records: bool | list[int]) -> list[Example]:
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


def read_examples(
    reader: ExampleReader, config: TrainConfig, context: int, saved: DataState | None
) -> Examples:
    """Read all the examples, choose a row length for them, and hold some out for validation."""
    inputs = [reader.read(patterns) for patterns in inputs_of(config)]
    validation = [example for each in inputs for example in each.validation]
    if config.val_data:
        separate = reader.read(config.val_data)
        validation = separate.validation or separate.training

    everything = [*validation, *(example for each in inputs for example in each.training)]
    seq_len = packing.row_length_for(everything, STEP_TOKENS)
    if config.total_batch_size:  # which is likely to be a power of two
        seq_len = 1 << (seq_len - 1).bit_length()
    seq_len = config.seq_len or min(seq_len, context)
    for each in inputs:
        each.training = packing.drop_too_long(each.training, seq_len, each.name)
    if validation:
        validation = packing.drop_too_long(validation, seq_len, "the validation data")
        _warn_of_overlap(inputs, validation)

    is_needed = not validation and config.val_every != 0 and not config.overfit_single_batch
    holds_out = is_needed if saved is None else saved.holds_out_examples
    held_out = [x for each in inputs for x in _hold_out(each, holds_out)] if holds_out else []

    validation, pairs = validation or held_out, list[Example]()
    for listed in (validation, *(each.training for each in inputs)):
        for index, example in enumerate(listed):
            if example.rejected is not None:
                listed[index] = dataclasses.replace(example, number=len(pairs) + 1)
                pairs.append(listed[index])

    tokenizer, template = reader.tokenizer, reader.chat.template
    if template.is_plain:
        tokenizer = tokenizer.with_files({TEMPLATE: template.source.encode()})
    return Examples(
        inputs=inputs,
        validation=validation,
        pairs=pairs,
        are_held_out=holds_out,
        seq_len=seq_len,
        tokenizer=tokenizer,
        has_plain_template=template.is_plain,
    )
