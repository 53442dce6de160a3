"""Detecting that a run's files have changed when it resumes, without reading a large corpus.

Small files are hashed whole. For a large one only samples are hashed, and its modification time
shows whether the rest may have changed.
"""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from gpt2._data.files.locations import describe
from gpt2._data.state import Fingerprint
from gpt2._data.tokens.corpus import SourceFile
from gpt2._io import files
from gpt2._io.background import Background, Progress

log = logging.getLogger(__name__)

_WHOLE_BYTES = 1 << 28  # how much is hashed whole in all, smallest files first
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def _sampled_digest(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with files.reading(path), path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(max(size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def take(sources: Sequence[SourceFile], background: Background) -> list[Fingerprint]:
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
