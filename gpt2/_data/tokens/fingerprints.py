"""Knowing a run's files again: when it is resumed, and when another run starts from its model."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpt2._data.files.locations import describe
from gpt2._data.source import DataState, Fingerprint, Piece
from gpt2._data.tokens.corpus import SourceFile
from gpt2._data.tokens.holding_out import Feed
from gpt2._data.tokens.token_stream import stamp_of
from gpt2._io import files
from gpt2._io.background import Background

_HASHED_BYTES = 4 * 10**9  # in all, smallest files first. The others go by their size and time.


def fingerprints_of(sources: Sequence[SourceFile], background: Background) -> list[Fingerprint]:
    """The fingerprint of each file. It runs on the thread of `background`."""
    paths = {n: s.location for n, s in enumerate(sources) if isinstance(s.location, Path)}
    stamps = {index: stamp_of(path) for index, path in paths.items()}
    found, budget = [Fingerprint(source.name, None) for source in sources], _HASHED_BYTES
    for index in sorted(paths, key=stamps.__getitem__):
        background.pause(0)
        size, _, changed_at, _ = stamps[index]
        budget -= size
        digest = files.sha256_of(paths[index])[:32] if budget >= 0 else ""
        found[index] = Fingerprint(str(paths[index].absolute()), size, digest, changed_at)
    return found


def _is_same(saved: Fingerprint, now: Fingerprint) -> bool:
    if saved.size is None or now.size is None:
        return True
    if saved.digest and now.digest:
        return saved.digest == now.digest
    return (saved.size, saved.changed_at) == (now.size, now.changed_at)


def what_changed(saved: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> str | None:
    """How the files differ from the saved ones, in words, or None. Moving a file is no change."""
    if len(saved) == len(now):
        changed = [new.name for old, new in zip(saved, now, strict=True) if not _is_same(old, new)]
        return f"{describe(changed)} is not as it was" if changed else None
    shorter, longer = sorted([saved, now], key=len)
    known = {each.name for each in shorter} | {each.digest for each in shorter if each.digest}
    odd = [x.name for x in longer if not known & {x.name, x.digest}] or [longer[-1].name]
    return f"{describe(odd)} is {'missing' if longer is saved else 'new'}"


def _has_grown(saved: Fingerprint, now: Fingerprint) -> bool:
    """Whether a file is the saved one with more text at its end."""
    if not (saved.digest and 0 < (saved.size or 0) < (now.size or 0)):
        return False
    with files.reading(Path(now.name)):
        start = np.memmap(now.name, np.uint8, "r", shape=saved.size)
        return hashlib.sha256(start.data).hexdigest()[:32] == saved.digest


def _as_known_before(saved: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> list[str]:
    """Each file's digest or name. One that has only grown since gets the digest that it had."""
    by_name = {Path(each.name).name: each for each in saved}
    pairs = [(by_name.get(Path(each.name).name, each), each) for each in now]
    return [old.digest if _has_grown(old, new) else new.digest or new.name for old, new in pairs]


def has_only_more(saved: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> bool:
    """Whether all the saved text is still there, with any more in new files or after it."""
    return {each.digest or each.name for each in saved} <= set(_as_known_before(saved, now))


def inherit_split(feeds: Sequence[Feed], now: Sequence[Fingerprint], earlier: DataState) -> None:
    """Of the files that an earlier run has read, hold out what that held out, and nothing else."""
    starts = [0, *itertools.accumulate(len(feed.whole.sources) for feed in feeds)]
    if not earlier.files or len(earlier.feeds) not in (1, len(feeds)):
        return
    names = [each.digest or each.name for each in earlier.files]
    spans = [
        (names[start + piece.first_file : start + piece.last_file + 1], piece.tokens)
        for start, feed in zip(starts, earlier.feeds, strict=False)
        for piece in feed.held_out
    ]
    known, names_now = set(names), _as_known_before(earlier.files, now)
    for feed, start, stop in zip(feeds, starts, starts[1:], strict=False):
        own = {name: file for file, name in enumerate(names_now[start:stop])}
        for span, tokens in spans:
            if span and span[0] in own:
                first = own[span[0]]
                feed.inherited.append(Piece(first, max(own.get(span[-1], first), first), tokens))
        if feed.inherited:
            feed.settled |= {file for name, file in own.items() if name in known}
