"""The interface between the training loop and its data, and what a checkpoint stores of that data.

A step's batch depends only on the seed and the step's number, so the stored state is small. It
serves to find that batch quickly, and to notice that the data has changed. See docs/formats.md.

`tokens/batches.py` implements the interface for text and token ids, and `chat/batches.py` for
questions and chats.
"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2._data import shuffle
from gpt2._data.batch import Batch
from gpt2._ranks.mesh import Mesh
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

ALL_FILES = -1  # as a piece's `last_file`: the start of all the data, in files yet to be counted


class Piece(NamedTuple):
    """The first `tokens` tokens of the files `first_file` to `last_file`, read as one text."""

    first_file: int
    last_file: int
    tokens: int


class Fingerprint(NamedTuple):
    """A file's size and checksum, by which a resumed run recognises it."""

    name: str
    size: int | None  # None for a URL, which has a version instead, or for built-in text
    digest: str = ""  # empty if the data is too large to hash
    changed_at: int | None = None  # in nanoseconds


@dataclass(frozen=True)
class FeedState:
    """The state of one `Feed`."""

    shard_rows: list[int] = field(default_factory=list)  # the row count of each shard reached
    held_out: list[Piece] = field(default_factory=list)
    is_one_shard: bool = False


@dataclass(frozen=True, kw_only=True)
class DataState:
    """The state of all the data. It is empty for a `Trainer`, whose caller supplies the batches."""

    began_in_format: int = 4  # the format version whose rules for reading gave the checksums below
    is_field_named: bool = False  # whether the user gave --text-field
    splits_by_speeches: bool = False  # for Tiny Shakespeare: see `datasets.shakespeare_ids`
    versions: dict[str, str] = field(default_factory=dict)  # of the URLs that it has read, by key

    # For a run on text or token ids:
    feeds: list[FeedState] = field(default_factory=list)
    files: list[Fingerprint] = field(default_factory=list)
    last_rows_sha256: str = ""  # a checksum of the last step's rows

    # For a run on questions or chats:
    examples_sha256: str = ""  # a checksum of all their tokens
    holds_out_examples: bool | list[int] = False  # an upgraded run lists their records' checksums
    shared_prefix: int = 0  # see `Examples.prefix`

    @property
    def is_known(self) -> bool:
        return bool(self.feeds or self.examples_sha256)

    @property
    def is_upgraded(self) -> bool:
        """Whether an earlier release read the data, by rules that may have given other tokens."""
        return self.began_in_format < DataState.began_in_format

    @staticmethod
    def of(stored: dict[str, Any]) -> "DataState":
        """The state from its JSON form."""
        feeds = [
            FeedState(x["shard_rows"], [Piece(*each) for each in x["held_out"]], x["is_one_shard"])
            for x in stored["feeds"]
        ]
        files = [Fingerprint(*each) for each in stored["files"]]
        return dataclasses.replace(DataState(**stored), feeds=feeds, files=files)


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """The part of a run's plan that decides its batches."""

    settings: TrainConfig
    mesh: Mesh
    tokenizer: Tokenizer
    vocab_size: int  # the model's, which may be larger than the tokenizer's
    steps: int
    steps_done: int  # before this start
    seq_len: int
    batch_size: int  # the rows of a micro-batch
    micro_batches: int  # in a step, on each rank
    rows_per_step: int  # over all data-parallel ranks
    val_tokens: int
    whole_val_tokens: int  # the last validation scores all of its data, if that is at most this
    earlier: DataState = DataState()  # of the run that the model comes from, if any
    takes_more_text: bool = False  # whether a resumed run's data may have grown
    held_out: Sequence[list[Piece]] = ()  # of each feed, if a new tokenizer has settled that

    @property
    def shares(self) -> list[int]:
        """Each input's share of the rows. Without `--data-weights`, all the data is one input."""
        return shuffle.whole_shares(self.settings.data_weights or [1])

    def rows_of_each(self, steps: int) -> list[int]:
        """How many rows the first `steps` steps take from each input."""
        return shuffle.rows_of_each(steps * self.rows_per_step, self.shares)

    def rows_of_step(self, inputs: Sequence[shuffle.Rows], step: int) -> NDArray[Any]:
        """This data-parallel rank's rows for a step, which counts from 1."""
        if self.settings.overfit_single_batch:
            rows = shuffle.rows_of_mix(inputs, self.shares, 0, self.batch_size)
            return np.concatenate([rows] * self.micro_batches)
        own = self.mesh.data.own(self.rows_per_step)
        start = (step - 1) * self.rows_per_step + own.start
        return shuffle.rows_of_mix(inputs, self.shares, start, own.stop - own.start)


class BatchSource(Protocol):
    """A run's batches. Each depends only on the data, the seed and the step's number."""

    plan: BatchPlan
    has_documents: bool = False  # whether the model has seen end-of-text; known after `check`
    has_other_tokens: bool = False  # whether an upgraded run's tokens differ; known after `check`

    def training_batch(self, step: int) -> Batch:
        """This data-parallel rank's rows of a step, which counts from 1."""

    def validation_batches(self, is_last: bool = False) -> Iterator[Batch]:
        """This data-parallel rank's share of a validation, in micro-batches."""

    def rows_per_epoch(self) -> int:
        """How many rows one pass over the training data has. This may tokenise all of it."""

    def rows_per_epoch_roughly(self) -> int:
        """An estimate of the same, which waits for the first shard at most."""
        return self.rows_per_epoch()

    def state(self, step: int) -> DataState:
        """What a checkpoint stores of the data after `step`. All ranks call it together."""

    def check(self) -> None:
        """Wait for the first rows, and refuse bad or changed data. All ranks call it together."""

    def _go_on_or_refuse(self, saved: DataState, refusal: UserError) -> None:
        """A resumed run's tokens are not those that it had. Raise `refusal` unless it may go on."""
        if saved.is_upgraded:
            self.has_other_tokens = True
            log.warning(
                "An earlier release began this run, and its data now gives other tokens: today's "
                "rules read it differently, or it has changed. The run goes on with these tokens."
            )
        elif not self.plan.settings.accept_changed_data:
            raise refusal

    def describe(self) -> str:
        """The lines about the data in the report at the start of a run."""

    def require_all_reached(self) -> None:
        """Refuse a run that would end before it reaches some input."""
        return None

    def is_arriving(self) -> bool:
        """Whether any rank is still downloading or tokenising its first training shard."""
        return False

    def can_validate_while_waiting(self) -> bool:
        """Whether there is separate validation data to score while that shard is on its way."""
        return False
