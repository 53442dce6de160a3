"""The cache of downloaded files, which all the processes of a machine share."""

import contextlib
import hashlib
import io
import os
import re
from concurrent.futures import Future
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from gpt2._data.files import llmc_header, shards
from gpt2._io import files, http
from gpt2._io.background import Background, Progress
from gpt2.errors import UserError

_PIECE_BYTES = 1 << 20


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path).rpartition("/")[2]


def cached_path(url: str) -> Path:
    """Where the cache keeps the file at this URL."""
    key = hashlib.sha256(url.encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.-]", "_", file_name(url), flags=re.ASCII)[-80:]
    return files.cache_folder() / "downloads" / f"{key}-{name}"


def _beside(path: Path, kind: str) -> Path:
    """The hidden file that goes with a download: its "part", "lock" or "version"."""
    return path.with_name(f".{path.name}.{kind}")


class Downloads:
    """Fetches files in the background. Evicts the least recently used ones above `limit` bytes.

    A `user` is any object that reads files one after another, such as a corpus.
    """

    def __init__(self, background: Background, limit: int | None) -> None:
        self._background, self._limit = background, limit
        self._jobs: dict[str, Future[None]] = {}
        self._in_use: dict[object, Path] = {}  # by user
        self._expected: dict[object, list[Path]] = {}

    def prefetch(self, user: object, urls: list[str]) -> None:
        """Start to fetch what `user` needs next, if there is room. Errors surface in `get`."""
        self._expected[user] = [cached_path(url) for url in urls]
        for url in urls:
            job = self._jobs.get(url)
            if (job is None or job.done()) and not cached_path(url).exists():
                self._start(url, needed=False)

    def _start(self, url: str, needed: bool) -> Future[None]:
        self._jobs[url] = self._background.submit(lambda: self._fetch(url, needed))
        return self._jobs[url]

    def get(self, user: object, url: str) -> Path:
        """Wait for a file's path. This process does not evict it until `user` gets another."""
        self._in_use[user] = path = cached_path(url)
        if not path.exists() and (job := self._jobs.get(url)) is not None and not job.done():
            with contextlib.suppress(_NoRoomError):
                self._background.result(job)
        while not path.exists():
            self._background.result(self._start(url, needed=True))
        self._jobs.pop(url, None)
        with contextlib.suppress(OSError):
            os.utime(path)
        return path

    def first_bytes(self, url: str) -> bytes:
        """Enough of a file's start to hold a header, without downloading the rest."""
        path = cached_path(url)
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(llmc_header.BYTES)

        def peek() -> bytes:
            self._background.progress = Progress(f"measuring {file_name(url)}", 0, None)
            with io.BufferedReader(http.RemoteFile(url, self._background.pause)) as remote:
                return remote.read(llmc_header.BYTES)

        return self._background.run(peek)

    def _fetch(self, url: str, needed: bool) -> None:
        path = cached_path(url)
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with self._background.locked(_beside(path, "lock")):
            if path.exists():
                return
            try:
                self._download(url, path, needed)
            except http.ChangedError:
                files.remove(_beside(path, "part"))
                self._download(url, path, needed)

    def _download(self, url: str, path: Path, needed: bool) -> None:
        part, mark = _beside(path, "part"), _beside(path, "version")
        with files.writing(path):
            # A partial download is resumed only if its version is known: the file may have changed.
            version = mark.read_text() if mark.exists() and part.exists() else ""
            with (
                http.RemoteFile(url, self._background.pause, version or None) as remote,
                part.open("ab+" if version else "wb+") as file,
            ):
                remote.seek(file.seek(0, os.SEEK_END))
                remote.connect()
                promised = remote.size  # a later connection may give a size that this one lacks
                self._make_room(path, promised or 0, needed)
                mark.write_text(remote.version or "")
                self._copy(remote, file)
            files.sync(part)
            files.remove(mark)
            if promised is None:
                self._make_room(path, part.stat().st_size, needed=True)
            part.replace(path)

    def _copy(self, remote: http.RemoteFile, file: BinaryIO) -> None:
        task = f"downloading {file_name(remote.url)}"
        while True:
            self._background.progress = Progress(task, file.tell(), remote.size)
            if piece := remote.read(_PIECE_BYTES):
                file.write(piece)
                continue
            # A server that gave no length may have hung up early. A shard's header has the length.
            size = file.tell()
            file.seek(0)
            stated = shards.stated_size(file.read(llmc_header.BYTES))
            file.seek(size)
            if remote.size is not None or stated is None or stated <= size:
                return
            remote.size = stated

    def _make_room(self, path: Path, size: int, needed: bool) -> None:
        """Evict files until `size` more bytes fit. A prefetch never evicts another prefetch."""
        if self._limit is None:
            return
        kept = {*self._in_use.values()}
        if not needed:
            kept.update(*self._expected.copy().values())
        with self._background.locked(path.with_name(".lock")):
            stats = {}
            for other in path.parent.iterdir():
                with contextlib.suppress(OSError):
                    stats[other] = other.stat()
            stats.pop(_beside(path, "part"), None)
            excess = size + sum(stat.st_size for stat in stats.values()) - self._limit
            for other in sorted(stats.keys() - kept, key=lambda other: stats[other].st_mtime_ns):
                if excess > 0 and _evict(other):
                    excess -= stats[other].st_size
        if excess > 0:
            raise (UserError if needed else _NoRoomError)(
                f"--cache-limit {self._limit / 1e9:g} leaves no room for {path.name} beside the "
                f"files in use: raise it to {(self._limit + excess) / 1e9 + 0.005:.2f} or more"
            )


class _NoRoomError(Exception):
    """The cache has no room for a file that is not needed yet."""


def _evict(path: Path) -> bool:
    """Remove a download, or a partial one that no process is writing. Returns whether it did."""
    from filelock import FileLock

    if not path.name.startswith("."):
        files.remove(path)
    elif path.suffix == ".part":
        with (
            contextlib.suppress(OSError, NotImplementedError),  # filelock's Timeout is an OSError
            FileLock(path.with_suffix(".lock"), timeout=0),
        ):
            files.remove(path)
    return not path.exists()
