"""The batches that a planned run trains and validates on."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import Batch
from gpt2._data.corpus import Corpus, split_validation
from gpt2._data.loader import Loader, OtherDataError
from gpt2._data.opener import Opener
from gpt2._formats.checkpoint import DataState, Manifest
from gpt2._train.plan import RunPlan
from gpt2.errors import UserError


class BatchSource:
    """Finds a run's data, and starts to fetch it. `saved` is the checkpoint that the run resumes.

    A step's batch depends only on the seed and the step's number. So the state that a checkpoint
    holds is small: it serves to find that batch quickly, and to notice that the data has changed.
    """

    def __init__(self, plan: RunPlan, opener: Opener, saved: Manifest | None) -> None:
        self._plan, self._settings, self._mesh = plan, plan.settings, plan.mesh
        self._saved = saved
        if saved is not None and not saved.data.shard_rows:
            raise UserError(
                "this run was trained by a loop of your own, so it does not know its data. Go on "
                "with Trainer, or start a new run from its weights with --model and another --out"
            )
        self._data, self._held_out = opener.open(self._settings.data)
        if self._settings.val_data:
            whole, its_held_out_part = opener.open(self._settings.val_data)
            self._held_out = its_held_out_part or whole
        if self._held_out is not None and self._settings.val_every:
            self._held_out.expect([0])
        if saved is None:
            self._data.expect([0])

        # Whether the model meets end-of-text tokens, in earlier training or in its first step.
        self.has_documents = plan.source.weights is not None and plan.source.documents
        self._recent_rows: dict[int, NDArray[Any]] = {}  # by step

    @functools.cached_property
    def _corpora(self) -> tuple[Corpus, Corpus]:
        """The training data and the validation data. This may wait for the first shard."""
        settings = self._settings
        if self._held_out is None and settings.val_every and not settings.overfit_single_batch:
            return split_validation(self._data, settings.seq_len)
        return self._data, self._held_out or self._data

    @functools.cached_property
    def _training(self) -> Loader:
        plan, settings = self._plan, self._settings
        return Loader(
            self._corpora[0], settings.seq_len, plan.architecture.vocab_size,
            seed=None if settings.overfit_single_batch else settings.seed,
            shard_rows=self._saved.data.shard_rows if self._saved else (),
            needed=settings.steps * plan.rows_per_step,
        )  # fmt: skip

    @functools.cached_property
    def _validation(self) -> Loader:
        settings = self._settings
        return Loader(
            self._corpora[1], settings.seq_len, self._plan.architecture.vocab_size,
            seed=None, needed=settings.val_tokens // settings.seq_len,
        )  # fmt: skip

    def training_batch(self, step: int) -> Batch:
        """This data-parallel rank's rows of a step, which counts from 1."""
        plan = self._plan
        if self._settings.overfit_single_batch:
            first_rows = self._training.rows(0, self._settings.batch_size)
            rows = np.tile(first_rows, (plan.shape.micro_batches, 1))
        else:
            own = self._mesh.data.own(plan.rows_per_step)
            start = (step - 1) * plan.rows_per_step + own.start
            rows = self._training.rows(start, own.stop - own.start)
        # The run may yet stop before this step, and then it saves the state after the one before.
        self._recent_rows = {n: x for n, x in self._recent_rows.items() if n == step - 1}
        self._recent_rows[step] = rows
        return Batch.of_rows(rows)

    def validation_batches(self) -> Iterator[Batch]:
        """This data-parallel rank's share of the validation data, in micro-batches."""
        size, tokens, ranks = self._settings.batch_size, self._settings.val_tokens, self._mesh.data
        for rows in self._validation.batches(size, tokens, ranks.rank, ranks.size):
            yield Batch.of_rows(rows).padded(size)

    def state(self, step: int) -> DataState:
        """What a checkpoint holds of the data after `step`. All ranks call it together."""
        world = self._mesh.world
        furthest_rank = world.size - 1  # it reads the last rows of each step
        shard_rows = world.broadcast(list(self._training.shard_rows), furthest_rank)
        return DataState(shard_rows, self._digest(self._recent_rows[step]))

    def _digest(self, rows: NDArray[Any]) -> str:
        """A checksum of a step's rows that does not depend on how the ranks share them."""
        mesh = self._mesh
        if self._settings.overfit_single_batch:  # its other rows depend on the micro-batch's size
            rows = rows[:1] if mesh.data.rank == 0 else rows[:0]
        own = b"".join(hashlib.sha256(row.astype("<i4").data).digest() for row in rows)
        everyone = mesh.world.gather(own if mesh.replica.rank == 0 else b"")
        return hashlib.sha256(b"".join(everyone)).hexdigest()

    def is_arriving(self) -> bool:
        """Whether the first training shard is still being downloaded or tokenised on any rank."""
        return self._mesh.world.any(not self._data.has(0))

    def can_validate_while_waiting(self) -> bool:
        """Whether there is separate data to validate on while the first shard is on its way."""
        return self._held_out is not None and self.is_arriving()

    def check(self) -> None:
        """Wait for the first rows, so that bad or changed data is refused before any training."""
        settings = self._settings
        if settings.val_every:
            self._validation.rows(0, 1)
        if self._saved is not None:
            step, digest = self._saved.step, self._saved.data.last_rows_sha256
            self.training_batch(step)
            if self._digest(self._recent_rows[step]) != digest:
                raise OtherDataError(self._data.name)
            return
        self.training_batch(1)
        self.has_documents |= self._mesh.world.any(
            self._plan.holds_end_of_text(self._recent_rows[1])
        )
        needed = settings.batch_size if settings.overfit_single_batch else 1
        if self._training.available(needed) < needed:
            raise UserError(
                f"{self._data.name} is too short: --overfit-single-batch needs "
                f"{settings.batch_size * settings.seq_len + 1:,} tokens"
            )

    def describe(self) -> str:
        tokens = self._corpora[0].tokens()
        if not tokens:
            return f"{self._data.name}, arriving as it is needed"
        epochs = self._settings.steps * self._settings.total_batch_size / tokens
        return f"{self._data.name}: {tokens:,} tokens, {epochs:.3g} epochs"
