"""The batches of a run on text or token ids.

The `Opener` turns each input into a `Corpus`, a `Feed` holds validation data out of it, and a
`Loader` shuffles the rest into rows.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._data.files import locations
from gpt2._data.files.records import suffix_of
from gpt2._data.source import BatchPlan, BatchSource, DataState, FeedState, Fingerprint
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus, SourceFile, describe_inputs
from gpt2._data.tokens.fingerprints import (
    fingerprints_of,
    has_only_more,
    inherit_split,
    what_changed,
)
from gpt2._data.tokens.holding_out import Feed, inputs_of, share_to_hold_out
from gpt2._data.tokens.loader import Loader, OtherDataError
from gpt2._data.tokens.opener import Opener, validates_on_its_data
from gpt2._io.background import Progress
from gpt2.errors import UserError

log = logging.getLogger(__name__)


# Validation data that must be fetched or tokenised is sampled from this much of its start.
_SPREAD_TOKENS = 10_000_000


class TokenBatches(BatchSource):
    """Finds a run's files, and starts to fetch them."""

    def __init__(self, plan: BatchPlan, opener: Opener) -> None:
        self.plan, self._opener, self._saved = plan, opener, opener.saved
        self._recent_rows: dict[int, NDArray[Any]] = {}  # by step
        settings = plan.settings
        if self._saved is not None and not self._saved.is_known:
            raise UserError(
                "this run was trained by a loop of your own, so it does not know its data. Go on "
                "with Trainer, or start a new run from its weights with --model and another --out"
            )
        self._by_speeches = bool(settings.new_tokenizer) or plan.earlier.splits_by_speeches
        self._val_data: Corpus | None = None
        if settings.val_data:
            whole, its_own_validation = self._open(settings.val_data)
            self._val_data = its_own_validation or whole
        scored = [x for x in opener.files(settings.data) if x.is_validation]
        scored += self._val_data.sources if self._val_data else []
        training = [x for x in opener.files(settings.data) if not x.is_validation]
        # A run that an earlier release began has trained on every file.
        has_all = self._saved is not None and len(self._saved.files) == len(training)
        if has_all or validates_on_its_data(settings) or settings.overfit_single_batch:
            scored = []
        opened = [self._open(patterns, scored) for patterns in inputs_of(settings)]
        self._sources = [source for whole, _ in opened for source in whole.sources]
        # They are hashed now, beside the first steps, since they may change before a checkpoint.
        self._hashing = opener.hasher.submit(lambda: fingerprints_of(self._sources, opener.hasher))

        share = share_to_hold_out(settings)
        self._feeds = [
            Feed(whole, own, plan.seq_len, share, state)
            for (whole, own), state in zip(opened, self._saved_states(len(opened)), strict=True)
        ]
        for feed, pieces in zip(self._feeds, plan.held_out, strict=False):
            feed.pieces = pieces
        if self._feeds[0].saved is None and any(feed.held_out for feed in plan.earlier.feeds):
            inherit_split(self._feeds, self._fingerprints, plan.earlier)
        self._start_fetching()

    def _open(
        self, patterns: Sequence[str], without: Sequence[SourceFile] = ()
    ) -> tuple[JoinedCorpus, JoinedCorpus | None]:
        words = self.plan.tokenizer, self.plan.vocab_size
        return self._opener.open(patterns, *words, without, splits_by_speeches=self._by_speeches)

    def _saved_states(self, count: int) -> list[FeedState] | list[None]:
        """Each feed's saved state, or None if it starts afresh. Refuses changed files."""
        saved = self._saved
        if saved is None:
            return [None] * count
        # Only rank 0 has stored its files' times. The rows' checksum speaks for the other ranks.
        change = what_changed(saved.files, self._fingerprints) if saved.files else None
        has_more = change is not None and has_only_more(saved.files, self._fingerprints)
        change, has_more = self.plan.mesh.world.broadcast((change, has_more))
        accepts_change = self.plan.settings.accept_changed_data
        if change and not (accepts_change or (has_more and self.plan.takes_more_text)):
            raise UserError(
                f"the run's data has changed: {change}. Put it back as it was; or pass "
                f"{'--minutes or ' if has_more else ''}--accept-changed-data to go on"
            )
        if change and [x.size for x in saved.files] != [x.size for x in self._fingerprints]:
            return [None] * count
        # An upgraded run counts its rows again, unless that would only download token files.
        may_differ = any(each.is_text or isinstance(each.location, Path) for each in self._sources)
        if accepts_change or (saved.is_upgraded and may_differ):
            return [dataclasses.replace(state, shard_rows=[]) for state in saved.feeds]
        return saved.feeds

    @functools.cached_property
    def _fingerprints(self) -> list[Fingerprint]:
        self._opener.background.progress = Progress("checking the files", 0, None)
        return self._opener.background.result(self._hashing)

    def _separate_validation(self) -> list[Corpus]:
        """The validation data that is not held out of the training files."""
        if self._val_data:
            return [self._val_data]
        return [feed.own_validation for feed in self._feeds if feed.own_validation]

    def _start_fetching(self) -> None:
        if self.plan.settings.val_every:
            for corpus in self._separate_validation():
                corpus.prefetch([0])
        if self._saved is None:
            for feed in self._feeds:
                feed.whole.prefetch([0])

    def rows_per_epoch(self) -> int:
        counts = [count for feed in self._feeds for count in feed.training.counts()]
        return sum(max(count - 1, 0) // self.plan.seq_len for count in counts)

    def rows_per_epoch_roughly(self) -> int:
        tokens = sum(size.tokens for feed in self._feeds for size in feed.whole.sizes())
        held_out = sum(piece.tokens for feed in self._feeds for piece in feed.pieces)
        return (tokens - held_out) // self.plan.seq_len

    @functools.cached_property
    def _training(self) -> list[Loader]:
        plan, loaders, recuts = self.plan, [], self.plan.settings.recut
        seed = None if plan.settings.overfit_single_batch else plan.settings.seed
        for feed, needed in zip(self._feeds, plan.rows_of_each(plan.steps), strict=True):
            known = feed.saved.shard_rows if feed.saved else ()
            loaders.append(
                Loader(feed.training, plan.seq_len, plan.vocab_size, seed, known, needed, recuts)
            )
            self._opener.at_exit.callback(loaders[-1].close)
        return loaders

    @functools.cached_property
    def _validation(self) -> Loader:
        plan, feeds = self.plan, self._feeds
        parts = [self._val_data] if self._val_data else [x for f in feeds for x in f.validation()]
        if not parts and not plan.settings.overfit_single_batch:
            raise UserError(
                "this run began without validation, so it has trained on all of its data: pass "
                "--val-data, or --val-every 0"
            )
        parts = parts or [feeds[0].whole]
        corpus, needed = JoinedCorpus(parts[0].name, parts), plan.val_tokens // plan.seq_len
        loader = Loader(corpus, plan.seq_len, plan.vocab_size, seed=None, needed=needed)
        self._opener.at_exit.callback(loader.close)
        return loader

    def training_batch(self, step: int) -> Batch:
        # The run may stop before it takes this step. It then saves the state after the previous
        # step, or under local steps after the previous round, so those rows are kept.
        earliest = step - (self.plan.settings.local_steps or 1)
        self._recent_rows = {n: x for n, x in self._recent_rows.items() if earliest <= n < step}
        self._recent_rows[step] = rows = self.plan.rows_of_step(self._training, step)
        return Batch.of_rows(rows)

    def _spreads_validation(self) -> bool:
        """Whether validation takes rows from all over its data, and not from the start.

        A given number of tokens from a single file comes from its start, as in llm.c, so that the
        two losses can be compared.
        """
        return self.plan.whole_val_tokens > 0 or len(self._validation.corpus.sources) > 1

    def validation_batches(self, is_last: bool = False) -> Iterator[Batch]:
        plan, loader, ranks = self.plan, self._validation, self.plan.mesh.data
        most_rows = plan.whole_val_tokens // plan.seq_len
        is_whole = is_last and most_rows > 0 and loader.available(most_rows + 1) <= most_rows
        tokens, among = plan.whole_val_tokens if is_whole else plan.val_tokens, 0
        if self._spreads_validation():
            among = 2**62 if loader.corpus.is_local else _SPREAD_TOKENS // plan.seq_len
        for rows in loader.batches(plan.batch_size, tokens, ranks.rank, ranks.size, among):
            yield Batch.of_rows(rows).padded(plan.batch_size)
        if is_whole and ranks.rank == 0:
            yield from self._ends_of_shards().split(plan.batch_size)

    def _ends_of_shards(self) -> Batch:
        """The validation tokens that are left over after each shard's last whole row."""
        seq_len, shards = self.plan.seq_len, list(self._validation.corpus)
        inputs_BT = np.zeros((len(shards), seq_len), np.int32)
        targets_BT = np.full((len(shards), seq_len), IGNORED, np.int32)
        for row, shard in enumerate(shards):
            rest = shard.open()[shard.rows(seq_len) * seq_len :]
            shard.check(rest, self.plan.vocab_size)
            inputs_BT[row, : len(rest[1:])], targets_BT[row, : len(rest[1:])] = rest[:-1], rest[1:]
        has_targets = targets_BT[:, 0] != IGNORED
        return Batch(inputs_BT[has_targets], targets_BT[has_targets])

    def state(self, step: int) -> DataState:
        own = [loader.shard_rows for loader in self._training]
        of_all_ranks = self.plan.mesh.world.gather(own)
        furthest = [max(each, key=len) for each in zip(*of_all_ranks, strict=True)]
        return DataState(
            is_field_named=self._opener.how.is_field_named,
            splits_by_speeches=self._by_speeches,
            feeds=[
                FeedState(list(shard_rows), feed.pieces, feed.is_one_shard)
                for feed, shard_rows in zip(self._feeds, furthest, strict=True)
            ],
            files=self._fingerprints,
            last_rows_sha256=self._digest(self._recent_rows[step]),
        )

    def _digest(self, rows: NDArray[Any]) -> str:
        """A checksum of a step's rows that does not depend on how the ranks share them."""
        mesh = self.plan.mesh
        if self.plan.settings.overfit_single_batch:  # the other rows depend on --batch-size
            rows = rows[:1] if mesh.data.rank == 0 else rows[:0]
        own = b"".join(hashlib.sha256(row.astype("<i4").data).digest() for row in rows)
        everyone = mesh.world.gather(own if mesh.replica.rank == 0 else b"")
        return hashlib.sha256(b"".join(everyone)).hexdigest()

    def is_arriving(self) -> bool:
        return self.plan.mesh.world.any(not all(feed.whole.has(0) for feed in self._feeds))

    def can_validate_while_waiting(self) -> bool:
        is_separate = not any(feed.holds_out for feed in self._feeds)
        return is_separate and bool(self._separate_validation()) and self.is_arriving()

    def check(self) -> None:
        plan, settings, name = self.plan, self.plan.settings, self._feeds[0].whole.name
        if settings.val_every:
            self._validation.rows(0, 1)
        step = 1 if self._saved is None else plan.steps_done
        self.training_batch(step)
        rows = self._recent_rows[step]
        if self._saved is not None:
            is_split_anew = self._feeds[0].saved is None
            if self._digest(rows) != self._saved.last_rows_sha256 and not is_split_anew:
                self._go_on_or_refuse(self._saved, OtherDataError(name))
            return

        has_documents = True
        with contextlib.suppress(UserError):  # a run on token ids needs no tokenizer
            has_documents = plan.tokenizer.end_of_text in rows
        self.has_documents |= plan.mesh.world.any(has_documents)
        needed = plan.batch_size if settings.overfit_single_batch else 1
        if min(loader.available(needed) for loader in self._training) < needed:
            raise UserError(
                f"{name} is too short: --overfit-single-batch needs "
                f"{plan.batch_size * plan.seq_len + 1:,} tokens"
            )

    def describe(self) -> str:
        plan, lines = self.plan, []
        taken = plan.rows_of_each(plan.steps)
        for feed, share, rows in zip(self._feeds, plan.shares, taken, strict=True):
            lines += describe_inputs(feed.whole, feed.pieces)
            facts = []
            if plan.settings.data_weights:
                facts.append(f"{share / sum(plan.shares):.1%} of the rows")
            if (total := feed.training.tokens()) and not plan.settings.overfit_single_batch:
                epochs = rows * plan.seq_len / total
                facts.append(f"{epochs:,.3g} epochs (passes) over {total:,} tokens")
            if facts:
                lines.append("  training takes " + ", which is ".join(facts))
        for corpus in self._separate_validation():
            lines += [f"validation on {line}" for line in describe_inputs(corpus)]
        return "\n".join(lines)

    def require_all_reached(self) -> None:
        for feed, rows in zip(self._feeds, self.plan.rows_of_each(self.plan.steps), strict=True):
            # Inputs that lie side by side are the parts of one, as a shell's glob names them.
            places = {(os.path.dirname(x.input), suffix_of(x.input)) for x in feed.whole.sources}  # noqa: PTH120
            if len(places) == 1 or feed.is_one_shard or self.plan.settings.overfit_single_batch:
                continue
            if unreached := feed.whole.inputs_beyond(rows * self.plan.seq_len):
                raise UserError(
                    f"this run would end before it reaches {locations.describe(unreached)}, since "
                    "the first pass takes large inputs in turn: mix them with --data-weights"
                )
