"""The batches of a run on text or token ids, and noticing on a resume that its files have changed.

The `Opener` turns each input into a `Corpus`, a `Feed` holds validation data out of it, and a
`Loader` shuffles the rest into rows.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data import shuffle
from gpt2._data.batch import IGNORED, Batch
from gpt2._data.files import locations
from gpt2._data.files.locations import describe
from gpt2._data.source import BatchPlan, BatchSource, DataState, FeedState, Fingerprint
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus, SourceFile, describe_inputs
from gpt2._data.tokens.holding_out import Feed, inputs_of, share_to_hold_out
from gpt2._data.tokens.loader import Loader, OtherDataError
from gpt2._data.tokens.opener import Opener
from gpt2._io import files
from gpt2._io.background import Background, Progress
from gpt2.errors import UserError

log = logging.getLogger(__name__)


_MANY_EPOCHS = 4  # up to about here, a repeated token is worth almost as much as a new one
# Validation data that must be fetched or tokenised is sampled from this much of its start.
_SPREAD_TOKENS = 10_000_000


class TokenBatches(BatchSource):
    """Finds a run's files, and starts to fetch them."""

    def __init__(self, plan: BatchPlan, opener: Opener) -> None:
        self.plan, self._opener, self._saved = plan, opener, opener.saved
        self.has_documents = False
        self._recent_rows: dict[int, NDArray[Any]] = {}  # by step
        settings = plan.settings
        if self._saved is not None and not self._saved.is_known:
            raise UserError(
                "this run was trained by a loop of your own, so it does not know its data. Go on "
                "with Trainer, or start a new run from its weights with --model and another --out"
            )
        words, by_speeches = (plan.tokenizer, plan.vocab_size), bool(settings.new_tokenizer)
        opened = [
            opener.open(x, *words, splits_by_speeches=by_speeches) for x in inputs_of(settings)
        ]
        self._shares = shuffle.whole_shares(settings.data_weights or [1])
        self._val_data: Corpus | None = None
        if settings.val_data:
            whole, its_own_validation = opener.open(
                settings.val_data, *words, splits_by_speeches=by_speeches
            )
            self._val_data = its_own_validation or whole
        self._sources = [source for whole, _ in opened for source in whole.sources]

        share = share_to_hold_out(settings)
        self._feeds = [
            Feed(whole, own, plan.seq_len, share, state)
            for (whole, own), state in zip(opened, self._saved_states(len(opened)), strict=True)
        ]
        for feed, pieces in zip(self._feeds, plan.held_out, strict=False):
            feed.pieces = pieces
        self._start_fetching()

    def _saved_states(self, count: int) -> list[FeedState] | list[None]:
        """Each feed's saved state, or None if it starts afresh. Refuses changed files."""
        saved = self._saved
        if saved is None:
            return [None] * count
        change = what_changed(saved.files, self._fingerprints) if saved.files else None
        accepts_change = self.plan.settings.accept_changed_data
        if change is not None and not accepts_change:
            raise UserError(
                f"the run's data has changed: {change}. Put it back as it was; or pass "
                "--accept-changed-data to go on, in another order and with another split"
            )
        if change is not None:
            return [None] * count
        # An upgraded run counts its rows again, unless that would only download token files.
        may_differ = any(each.is_text or isinstance(each.location, Path) for each in self._sources)
        if accepts_change or (saved.is_upgraded and may_differ):
            return [dataclasses.replace(state, shard_rows=[]) for state in saved.feeds]
        return saved.feeds

    @functools.cached_property
    def _fingerprints(self) -> list[Fingerprint]:
        background = self._opener.background
        return background.run(lambda: fingerprints_of(self._sources, background))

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

    def _rows_needed(self) -> list[int]:
        """How many rows the whole run takes from each feed."""
        return shuffle.rows_of_each(self.plan.steps * self.plan.rows_per_step, self._shares)

    @functools.cached_property
    def _training(self) -> shuffle.Mix[Loader]:
        plan, loaders, recuts = self.plan, [], self.plan.settings.recut
        seed = None if plan.settings.overfit_single_batch else plan.settings.seed
        for feed, needed in zip(self._feeds, self._rows_needed(), strict=True):
            known = feed.saved.shard_rows if feed.saved else ()
            loaders.append(
                Loader(feed.training, plan.seq_len, plan.vocab_size, seed, known, needed, recuts)
            )
        return shuffle.Mix(loaders, self._shares)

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
        return Loader(corpus, plan.seq_len, plan.vocab_size, seed=None, needed=needed)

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
        own = [loader.shard_rows for loader in self._training.loaders]
        of_all_ranks = self.plan.mesh.world.gather(own)
        furthest = [max(each, key=len) for each in zip(*of_all_ranks, strict=True)]
        return DataState(
            is_field_named=self._opener.how.is_field_named,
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
        _ = self._fingerprints  # taken now, since the files may change before the first checkpoint
        if self._saved is not None:
            is_same = self._digest(rows) == self._saved.last_rows_sha256
            if not is_same and self._saved.is_upgraded:
                self._go_on_with_other_tokens()
            elif not is_same and not settings.accept_changed_data:
                raise OtherDataError(name)
            return

        has_documents = True
        with contextlib.suppress(UserError):  # a run on token ids needs no tokenizer
            has_documents = plan.tokenizer.end_of_text in rows
        self.has_documents |= plan.mesh.world.any(has_documents)
        needed = plan.batch_size if settings.overfit_single_batch else 1
        if min(loader.available(needed) for loader in self._training.loaders) < needed:
            raise UserError(
                f"{name} is too short: --overfit-single-batch needs "
                f"{plan.batch_size * plan.seq_len + 1:,} tokens"
            )

    def describe(self) -> str:
        settings, lines = self.plan.settings, []
        for feed, share, rows in zip(self._feeds, self._shares, self._rows_needed(), strict=True):
            lines += describe_inputs(feed.whole, feed.pieces)
            facts = (
                [f"{share / sum(self._shares):.1%} of the rows"] if settings.data_weights else []
            )
            if (total := feed.training.tokens()) and not settings.overfit_single_batch:
                epochs = rows * self.plan.seq_len / total
                facts.append(f"{epochs:,.3g} epochs (passes) over {total:,} tokens")
            if facts:
                lines.append("  training takes " + ", which is ".join(facts))
        for corpus in self._separate_validation():
            lines += [f"validation on {line}" for line in describe_inputs(corpus)]
        return "\n".join(lines)

    def warn_if_unbalanced(self) -> None:
        if self.plan.settings.overfit_single_batch:
            return
        for feed, rows in zip(self._feeds, self._rows_needed(), strict=True):
            tokens, total = rows * self.plan.seq_len, feed.training.tokens()
            is_meant = self.plan.settings.recut  # which is only of use over many epochs
            if total and tokens / total > _MANY_EPOCHS + 0.5 and not is_meant:
                log.warning(
                    "This run passes over %s %.0f times, so the model may learn it by heart. Watch "
                    "for the validation loss to rise; fewer --steps or more data would help.",
                    feed.whole.name,
                    tokens / total,
                )
            if not feed.is_one_shard and (unreached := feed.whole.inputs_beyond(tokens)):
                log.warning(
                    "This run is likely to end before it reaches %s, since the first pass takes "
                    "large inputs in turn. --data-weights mixes them from the first step.",
                    locations.describe(unreached),
                )


# A resumed run checks its files without reading a large corpus. Small files are hashed whole. For a
# large one only samples are, and its modification time shows whether the rest may have changed.
_WHOLE_BYTES = 1 << 28  # how much is hashed whole in all, smallest files first
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def _sampled_digest(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with files.reading(path), path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(max(size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def fingerprints_of(sources: Sequence[SourceFile], background: Background) -> list[Fingerprint]:
    """The fingerprint of each file. It runs on the background thread."""
    paths = {n: s.location for n, s in enumerate(sources) if isinstance(s.location, Path)}
    stats = {}
    for index, path in paths.items():
        with files.reading(path):
            stats[index] = path.stat()
    found = [Fingerprint(source.name, None) for source in sources]
    budget = _WHOLE_BYTES
    for done, index in enumerate(sorted(paths, key=lambda index: stats[index].st_size)):
        background.report(Progress("checking the files", done, len(paths), in_bytes=False))
        path, size = paths[index], stats[index].st_size
        name = str(path.absolute())
        budget -= size
        if budget >= 0 or size <= _SAMPLES * _SAMPLE_BYTES:
            found[index] = Fingerprint(name, size, files.sha256_of(path)[:32])
        else:
            digest = _sampled_digest(path, size)[:32]
            found[index] = Fingerprint(name, size, digest, stats[index].st_mtime_ns)
    return found


def _is_same(saved: Fingerprint, now: Fingerprint) -> bool:
    if saved.size is None or now.size is None:
        return True
    # If other files have changed in size, this one may have gone from whole to sampled or back.
    is_comparable = (saved.changed_at is None) == (now.changed_at is None)
    return saved.size == now.size and (saved.digest == now.digest or not is_comparable)


def what_changed(saved: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> str | None:
    """How the files differ from the saved ones, in words, or None. Moving a file is no change."""
    if len(saved) == len(now):
        pairs = list(zip(saved, now, strict=True))
        if changed := [new.name for old, new in pairs if not _is_same(old, new)]:
            return f"{describe(changed)} is not as it was"
        touched = [b.name for a, b in pairs if a.changed_at and a.changed_at != b.changed_at]
        if touched:
            log.warning(
                "%s has been copied or written to since the run stopped. Its size and samples of "
                "it are the same, so it is taken to be unchanged.",
                describe(touched),
            )
        return None

    shorter, longer = sorted([saved, now], key=len)
    names = {each.name for each in shorter}
    contents = {(each.size, each.digest) for each in shorter if each.digest}
    odd = [x.name for x in longer if x.name not in names and (x.size, x.digest) not in contents]
    odd = odd or [longer[-1].name]
    return f"{describe(odd)} is {'missing' if longer is saved else 'new'}"
