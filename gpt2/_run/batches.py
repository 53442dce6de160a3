"""The batches that a planned run on text trains and validates on."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data import mixing
from gpt2._data.batch import IGNORED, Batch
from gpt2._data.files.documents import Reading
from gpt2._data.tokens import fingerprints
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus
from gpt2._data.tokens.feed import Feed, FeedState
from gpt2._data.tokens.loader import Loader, OtherDataError
from gpt2._data.tokens.opener import Opener
from gpt2._formats.checkpoint import DataState, Manifest
from gpt2._io.background import Watcher
from gpt2._run.example_batches import ExampleBatches
from gpt2._run.plan import RunPlan
from gpt2.errors import UserError

# Validation data that must be fetched or tokenised is sampled from this much of its start.
_SPREAD_TOKENS = 10_000_000


def opener_for(plan: RunPlan, saved: Manifest | None, watcher: Watcher | None) -> Opener:
    """An opener that reads the files as this run has always read them."""
    how, tokenizer = Reading.of(plan.settings), plan.tokenizer
    if saved is not None:
        how = dataclasses.replace(
            how,
            is_field_named=how.is_field_named or saved.data.is_field_named,
            as_in_format_1=saved.data.began_in_format == 1,
        )
    if how.as_in_format_1:
        tokenizer = tokenizer.as_in_format_1()
    return Opener(tokenizer, plan.architecture.vocab_size, plan.settings, watcher, how=how)


class BatchSource:
    """Finds a run's data, and starts to fetch it. `saved` is the checkpoint that the run resumes.

    A step's batch depends only on the seed and the step's number. So the state that a checkpoint
    holds is small: it serves to find that batch quickly, and to notice that the data has changed.

    With `--epochs`, the number of steps is known only now, so `plan` may differ from the one given.
    """

    def __init__(self, plan: RunPlan, opener: Opener, saved: Manifest | None) -> None:
        self.plan, self._mesh, self._opener, self._saved = plan, plan.mesh, opener, saved
        self.is_of_format_1 = opener.how.as_in_format_1
        settings = plan.settings
        if saved is not None and not saved.data.is_known:
            raise UserError(
                "this run was trained by a loop of your own, so it does not know its data. Go on "
                "with Trainer, or start a new run from its weights with --model and another --out"
            )
        if settings.data_weights:
            opened = [opener.open([pattern]) for pattern in settings.data]
        else:
            opened = [opener.open(settings.data)]
        self.shares = mixing.whole_shares(settings.data_weights or [1])
        self.val_data: Corpus | None = None
        if settings.val_data:
            whole, its_own_validation = opener.open(settings.val_data)
            self.val_data = its_own_validation or whole
        self._sources = [source for whole, _ in opened for source in whole.sources]

        splits = settings.val_every and not settings.val_data and not settings.overfit_single_batch
        share = 1 / len(opened) if splits else 0
        self.feeds = [
            Feed(whole, own, settings.seq_len, share, state, self.is_of_format_1)
            for (whole, own), state in zip(opened, self._saved_states(len(opened)), strict=True)
        ]
        self._start_fetching()
        if settings.epochs is not None:
            self.plan = plan.with_epochs(self._rows_of_an_epoch(), saved.step if saved else 0)

        # Whether the model meets end-of-text tokens, in earlier training or in its first step.
        self.has_documents = plan.source.weights is not None and plan.source.documents
        self._recent_rows: dict[int, NDArray[Any]] = {}  # by step

    def _saved_states(self, count: int) -> list[FeedState] | list[None]:
        """Each feed's state in the checkpoint, once the files are known to be the same."""
        if self._saved is None:
            return [None] * count
        data = self._saved.data
        change = fingerprints.what_changed(data.files, self._fingerprints) if data.files else None
        if not self.plan.settings.accept_changed_data:
            if change is not None:
                raise UserError(
                    f"the run's data has changed: {change}. Put it back as it was; or pass "
                    "--accept-changed-data to go on, in another order and with another split"
                )
            return data.feeds
        if change is not None:
            return [None] * count
        return [dataclasses.replace(state, shard_rows=[]) for state in data.feeds]

    @functools.cached_property
    def _fingerprints(self) -> list[fingerprints.Fingerprint]:
        background = self._opener.background
        return background.result(
            background.submit(lambda: fingerprints.take(self._sources, background))
        )

    def _start_fetching(self) -> None:
        separate = [self.val_data] if self.val_data else [f.own_validation for f in self.feeds]
        for corpus in separate:
            if corpus is not None and self.plan.settings.val_every:
                corpus.expect([0])
        if self._saved is None:
            for feed in self.feeds:
                feed.whole.expect([0])

    def _rows_of_an_epoch(self) -> int:
        counts = [count for feed in self.feeds for count in feed.training.counts()]
        return sum(max(count - 1, 0) // self.plan.settings.seq_len for count in counts)

    def rows_needed(self) -> list[int]:
        """How many rows the whole run takes from each feed."""
        return mixing.rows_of_each(self.plan.settings.steps * self.plan.rows_per_step, self.shares)

    @functools.cached_property
    def _training(self) -> mixing.Mix[Loader]:
        settings = self.plan.settings
        loaders = [
            Loader(
                feed.training, settings.seq_len, self.plan.architecture.vocab_size,
                seed=None if settings.overfit_single_batch else settings.seed,
                shard_rows=feed.saved.shard_rows if feed.saved else (), needed=needed,
            )
            for feed, needed in zip(self.feeds, self.rows_needed(), strict=True)
        ]  # fmt: skip
        return mixing.Mix(loaders, self.shares)

    @functools.cached_property
    def _validation(self) -> Loader:
        settings = self.plan.settings
        parts = (
            [self.val_data] if self.val_data else [x for f in self.feeds for x in f.validation()]
        )
        if not parts and not settings.overfit_single_batch:
            raise UserError(
                "this run began without validation, so it has trained on all of its data: pass "
                "--val-data, or --val-every 0"
            )
        parts = parts or [self.feeds[0].whole]
        return Loader(
            JoinedCorpus(parts[0].name, parts), settings.seq_len, self.plan.architecture.vocab_size,
            seed=None, needed=settings.val_tokens // settings.seq_len,
        )  # fmt: skip

    def training_batch(self, step: int) -> Batch:
        """This data-parallel rank's rows of a step, which counts from 1."""
        plan = self.plan
        # The run may yet stop before this step, and then it saves the state after the one before.
        # Under local steps, that is the one before the round.
        earliest = step - (plan.settings.local_steps or 1)
        self._recent_rows = {n: x for n, x in self._recent_rows.items() if earliest <= n < step}
        if plan.settings.overfit_single_batch:
            first_rows = self._training.rows(0, plan.settings.batch_size)
            rows = np.tile(first_rows, (plan.shape.micro_batches, 1))
        else:
            own = self._mesh.data.own(plan.rows_per_step)
            start = (step - 1) * plan.rows_per_step + own.start
            rows = self._training.rows(start, own.stop - own.start)
        self._recent_rows[step] = rows
        return Batch.of_rows(rows)

    def validation_batches(self, is_last: bool = False) -> Iterator[Batch]:
        """This data-parallel rank's share of a validation, in micro-batches."""
        settings, loader, ranks = self.plan.settings, self._validation, self._mesh.data
        size, tokens = settings.batch_size, settings.val_tokens
        most_rows = settings.whole_val_tokens // settings.seq_len
        is_whole = is_last and most_rows > 0 and loader.available(most_rows + 1) <= most_rows
        if is_whole:
            tokens = settings.whole_val_tokens

        # The rows are spread over all the data. But a given number of tokens from a single file is
        # taken from its start, as llm.c does, so that the two losses can be compared.
        among = 0
        has_several_files = len(loader.corpus.sources) > 1 and not self.is_of_format_1
        if settings.whole_val_tokens or has_several_files:
            among = 2**62 if loader.corpus.is_at_hand else _SPREAD_TOKENS // settings.seq_len
        for rows in loader.batches(size, tokens, ranks.rank, ranks.size, among):
            yield Batch.of_rows(rows).padded(size)
        if is_whole and ranks.rank == 0:
            yield from self._ends_of_shards().split(size)

    def _ends_of_shards(self) -> Batch:
        """The validation tokens that are left over after each shard's last whole row."""
        seq_len, shards = self.plan.settings.seq_len, list(self._validation.corpus)
        inputs_BT = np.zeros((len(shards), seq_len), np.int32)
        targets_BT = np.full((len(shards), seq_len), IGNORED, np.int32)
        for row, shard in enumerate(shards):
            rest = shard.open()[shard.rows(seq_len) * seq_len :]
            shard.check(rest, self.plan.architecture.vocab_size)
            inputs_BT[row, : len(rest[1:])], targets_BT[row, : len(rest[1:])] = rest[:-1], rest[1:]
        has_targets = targets_BT[:, 0] != IGNORED
        return Batch(inputs_BT[has_targets], targets_BT[has_targets])

    def state(self, step: int) -> DataState:
        """What a checkpoint holds of the data after `step`. All ranks call it together."""
        own = [loader.shard_rows for loader in self._training.loaders]
        furthest = [max(each, key=len) for each in zip(*self._mesh.world.gather(own), strict=True)]
        return DataState(
            began_in_format=1 if self.is_of_format_1 else DataState.began_in_format,
            is_field_named=self._opener.how.is_field_named,
            feeds=[
                FeedState(list(shard_rows), feed.pieces, feed.is_one_shard)
                for feed, shard_rows in zip(self.feeds, furthest, strict=True)
            ],
            files=self._fingerprints,
            last_rows_sha256=self._digest(self._recent_rows[step]),
        )

    def _digest(self, rows: NDArray[Any]) -> str:
        """A checksum of a step's rows that does not depend on how the ranks share them."""
        mesh = self._mesh
        if self.plan.settings.overfit_single_batch:  # the other rows depend on --batch-size
            rows = rows[:1] if mesh.data.rank == 0 else rows[:0]
        own = b"".join(hashlib.sha256(row.astype("<i4").data).digest() for row in rows)
        everyone = mesh.world.gather(own if mesh.replica.rank == 0 else b"")
        return hashlib.sha256(b"".join(everyone)).hexdigest()

    def is_arriving(self) -> bool:
        """Whether a first training shard is still being downloaded or tokenised on any rank."""
        return self._mesh.world.any(not all(feed.whole.has(0) for feed in self.feeds))

    def can_validate_while_waiting(self) -> bool:
        """Whether there is separate data to validate on while the first shard is on its way."""
        is_separate = not any(feed.holds_out for feed in self.feeds)
        has_some = self.val_data is not None or any(feed.own_validation for feed in self.feeds)
        return is_separate and has_some and self.is_arriving()

    def check(self) -> None:
        """Wait for the first rows, so that bad or changed data is refused before any training."""
        settings, name = self.plan.settings, self.feeds[0].whole.name
        if settings.val_every:
            self._validation.rows(0, 1)
        step = 1 if self._saved is None else self._saved.step
        self.training_batch(step)
        rows = self._recent_rows[step]
        _ = self._fingerprints  # of the files as they are now, and not at the first checkpoint
        if self._saved is not None:
            is_same = self._digest(rows) == self._saved.data.last_rows_sha256
            if not is_same and not settings.accept_changed_data:
                raise OtherDataError(name)
            return

        self.has_documents |= self._mesh.world.any(self.plan.holds_end_of_text(rows))
        needed = settings.batch_size if settings.overfit_single_batch else 1
        if min(loader.available(needed) for loader in self._training.loaders) < needed:
            raise UserError(
                f"{name} is too short: --overfit-single-batch needs "
                f"{settings.batch_size * settings.seq_len + 1:,} tokens"
            )


Batches = BatchSource | ExampleBatches


def open_batches(plan: RunPlan, opener: Opener, saved: Manifest | None) -> Batches:
    if plan.examples is not None:
        return ExampleBatches(plan, plan.examples, saved)
    return BatchSource(plan, opener, saved)
