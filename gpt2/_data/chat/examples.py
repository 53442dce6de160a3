"""All the examples of a run. They are read before planning, since they decide its defaults."""

import dataclasses
import logging
import statistics
from dataclasses import dataclass

from gpt2._data.chat import packing
from gpt2._data.chat.example_files import MOST_HELD_OUT, Example, ExampleReader, Input
from gpt2._data.state import DataState
from gpt2._data.tokens.opener import Opener
from gpt2._io.background import Watcher
from gpt2._tokenizer.tokenizer_files import TEMPLATE
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_EPOCHS = 3
_DPO_BETA = 0.1
_SHORT_ANSWER_TOKENS = 64
_STEP_TOKENS = 2048  # by default, the most in a row and in a batch


@dataclass(frozen=True, kw_only=True)
class Examples:
    """A run's training and validation examples, and what follows from them."""

    inputs: list[Input]  # one, unless --data-weights mixes several
    validation: list[Example]
    are_held_out: bool  # whether the validation examples were taken from the inputs
    seq_len: int
    tokenizer: Tokenizer  # with the plain chat template, if it had none
    has_plain_template: bool
    pairs: list[Example]  # if they are pairs for DPO: all of them, in the order of their numbers

    @property
    def shown(self) -> Example:
        """The example whose question the samples answer."""
        return (self.validation or self.inputs[0].training)[0]

    @property
    def short_answers(self) -> list[Example]:
        """The validation examples for exact match: none, if most answers are too long to match."""
        some = [] if self.pairs else self.validation[:MOST_HELD_OUT]
        lengths = [example.last_answer.stop - example.last_answer.start for example in some]
        return some if some and statistics.median(lengths) <= _SHORT_ANSWER_TOKENS else []

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        """The config with the defaults for fine-tuning on these examples."""
        config = dataclasses.replace(
            config,
            loss_on=config.loss_on or "answers",
            seq_len=self.seq_len,
            epochs=config.epochs or (None if config.steps else _EPOCHS),
        )
        if self.pairs:
            config = dataclasses.replace(config, dpo_beta=config.dpo_beta or _DPO_BETA)
        if not self.validation:
            if config.val_every or config.keep_best or config.patience:
                raise UserError(
                    "no examples are held out for validation, which takes at least ten different "
                    "ones from the run's start: pass --val-data, or do without --val-every, "
                    "--keep-best and --patience"
                )
            config = dataclasses.replace(config, val_every=0)
        return config

    @property
    def row_length(self) -> int:
        """Both answers of a pair lie in one row, and each may be as long as `seq_len`."""
        return 2 * self.seq_len if self.pairs else self.seq_len

    def batch_size(self, most: int) -> int:
        """The default number of rows in a micro-batch."""
        return max(min(most, _STEP_TOKENS // self.row_length), 1)


def _warn_of_overlap(inputs: list[Input], validation: list[Example]) -> None:
    trained = {example.as_bytes(): example for each in inputs for example in each.training}
    if leaked := [example for example in validation if example.as_bytes() in trained]:
        log.warning(
            "%s of the %s validation examples are also trained on, so the validation will look "
            "too good. The first, at %s, is also at %s.",
            f"{len(leaked):,}", f"{len(validation):,}", leaked[0].where,
            trained[leaked[0].as_bytes()].where,
        )  # fmt: skip


def read_examples(
    config: TrainConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    context: int,
    saved: DataState | None,
    watcher: Watcher | None,
    reader_type: type[ExampleReader] = ExampleReader,
) -> Examples:
    """Read all the examples, choose a row length for them, and hold some out for validation."""
    with Opener(tokenizer, vocab_size, config, watcher) as opener:
        reader = reader_type(opener)
        patterns = [[each] for each in config.data] if config.data_weights else [config.data]
        inputs = [reader.read(each) for each in patterns]
        validation = [example for each in inputs for example in each.validation]
        if config.val_data:
            separate = reader.read(config.val_data)
            validation = separate.validation or separate.training

    everything = [*validation, *(example for each in inputs for example in each.training)]
    seq_len = packing.row_length_for(everything, _STEP_TOKENS)
    if config.total_batch_size:  # which is likely to be a power of two
        seq_len = 1 << (seq_len - 1).bit_length()
    seq_len = config.seq_len or min(seq_len, context)
    for each in inputs:
        each.training = packing.drop_too_long(each.training, seq_len, each.name)
    if validation:
        validation = packing.drop_too_long(validation, seq_len, "the validation data")
        _warn_of_overlap(inputs, validation)

    holds_out = not validation and config.val_every != 0 and not config.overfit_single_batch
    if saved is not None:
        holds_out = saved.holds_out_examples
    held_out: list[Example] = []
    if holds_out:
        for each in inputs:
            each.training, own = reader.split(each.training)
            held_out += own

    validation, pairs = validation or held_out, list[Example]()
    for listed in (validation, *(each.training for each in inputs)):
        for index, example in enumerate(listed):
            if example.rejected is not None:
                listed[index] = dataclasses.replace(example, number=len(pairs) + 1)
                pairs.append(listed[index])

    template = reader.chat.template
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
