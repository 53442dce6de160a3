"""The interface between the training loop and its data.

`tokens/batches.py` implements it for text and token ids, and `chat/batches.py` for questions and
chats.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import Batch
from gpt2._data.mixing import Rows
from gpt2._data.state import DataState, Piece
from gpt2._ranks.mesh import Mesh
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import TrainConfig

log = logging.getLogger(__name__)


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
    held_out: Sequence[list[Piece]] = ()  # of each feed, if a new tokenizer has settled that

    def rows_of_step(self, data: Rows, step: int) -> NDArray[Any]:
        """This data-parallel rank's rows of `data` for a step, which counts from 1."""
        if self.settings.overfit_single_batch:
            return np.concatenate([data.rows(0, self.batch_size)] * self.micro_batches)
        own = self.mesh.data.own(self.rows_per_step)
        return data.rows((step - 1) * self.rows_per_step + own.start, own.stop - own.start)


class BatchSource(Protocol):
    """A run's batches. Each depends only on the data, the seed and the step's number."""

    plan: BatchPlan
    has_documents: bool  # whether the model has seen end-of-text tokens; known after `check`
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

    def _go_on_with_other_tokens(self) -> None:
        self.has_other_tokens = True
        log.warning(
            "An earlier release began this run, and its data now gives other tokens: today's rules "
            "read it differently, or it has changed. The run goes on with these tokens."
        )

    def describe(self) -> str:
        """The lines about the data in the report at the start of a run."""

    def warn_if_unbalanced(self) -> None:
        """Warn if the run would repeat its data many times, or never reach some input."""
        return None

    def is_arriving(self) -> bool:
        """Whether any rank is still downloading or tokenising its first training shard."""
        return False

    def can_validate_while_waiting(self) -> bool:
        """Whether there is separate validation data to score while that shard is on its way."""
        return False
