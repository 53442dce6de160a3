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


def key_of(url: str) -> str:
    """What stands for a URL wherever one is stored, since the URL may hold a secret."""
    return hashlib.sha256(url.encode()).hexdigest()[:16]


def cached_path(url: str) -> Path:
    """Where the cache keeps the file at this URL."""
    name = re.sub(r"[^\w.-]", "_", file_name(url), flags=re.ASCII)[-80:]
    return files.cache_folder() / "downloads" / f"{key_of(url)}-{name}"


def _beside(path: Path, kind: str) -> Path:
    """The hidden file that goes with a download: its "part", "lock" or "version"."""
    return path.with_name(f".{path.name}.{kind}")


def _version_of_copy(path: Path) -> str | None:
    """The version that a download has or is getting. One of an earlier release has ""."""
    with contextlib.suppress(OSError):
        return _beside(path, "version").read_text()
    return "" if path.exists() else None


class Versions:
    """The version of each URL that a run reads: the server's, when the run first meets the URL.

    Checkpoints store them, so that a resumed run reads the same. One of an earlier release has
    none, and `trusts_copies`.
    """

    def __init__(self, known: dict[str, str], pause: http.Pause, trusts_copies: bool) -> None:
        self.known, self._pause, self._trusts_copies = known, pause, trusts_copies

    def of(self, url: str, in_cache: str | None = None) -> str:
        """The version to read. Offline, it is the one `in_cache`."""
        if key_of(url) not in self.known:
            if in_cache is None or (not self._trusts_copies and http.is_in_reach(url)):
                in_cache = http.version_of(url, self._pause)
            self.known[key_of(url)] = in_cache
        return self.known[key_of(url)]

    def open(self, url: str) -> http.RemoteFile:
        """A connection to the file, which must be at the version that the run has met before."""
        remote = http.RemoteFile(url, self._pause, self.known.get(key_of(url)) or None)
        remote.connect()
        if remote.version:
            self.known[key_of(url)] = remote.version
        return remote


class Downloads:
    """Fetches files in the background. Evicts the least recently used ones above `limit` bytes.

    A `user` is any object that reads files one after another, such as a corpus.
    """

    def __init__(self, background: Background, limit: int | None, versions: Versions) -> None:
        self._background, self._limit, self._versions = background, limit, versions
        self._jobs: dict[str, Future[None]] = {}
        self._in_use: dict[object, Path] = {}  # by user
        self._expected: dict[object, list[Path]] = {}

    def has(self, url: str) -> bool:
        """Whether the cache is known to have the version that this run reads."""
        path = cached_path(url)
        return path.exists() and _version_of_copy(path) == self._versions.known.get(key_of(url))

    def refresh(self, url: str) -> bool:
        """The same, if need be after asking the server. It runs on the background thread."""
        if cached_path(url).exists():
            self._versions.of(url, _version_of_copy(cached_path(url)))
        return self.has(url)

    def prefetch(self, user: object, urls: list[str]) -> None:
        """Start to fetch what `user` needs next, if there is room. Errors surface in `get`."""
        self._expected[user] = [cached_path(url) for url in urls]
        for url in urls:
            job = self._jobs.get(url)
            if (job is None or job.done()) and not self.has(url):
                self._start(url, needed=False)

    def _start(self, url: str, needed: bool) -> Future[None]:
        self._jobs[url] = self._background.submit(lambda: self._fetch(url, needed))
        return self._jobs[url]

    def get(self, user: object, url: str) -> Path:
        """Wait for a file's path. This process does not evict it until `user` gets another."""
        self._in_use[user] = path = cached_path(url)
        if not self.has(url) and (job := self._jobs.get(url)) is not None and not job.done():
            with contextlib.suppress(_NoRoomError):
                self._background.result(job)
        while not self.has(url):
            self._background.result(self._start(url, needed=True))
        with contextlib.suppress(OSError):
            os.utime(path)
        return path

    def first_bytes(self, url: str) -> bytes:
        """Enough of a file's start to hold a header, without downloading the rest."""

        def peek() -> bytes:
            self._background.progress = Progress(f"measuring {file_name(url)}", 0, None)
            if self.refresh(url):
                with contextlib.suppress(OSError), cached_path(url).open("rb") as file:
                    return file.read(llmc_header.BYTES)
            with io.BufferedReader(http.RemoteFile(url, self._background.pause)) as remote:
                return remote.read(llmc_header.BYTES)

        return self._background.run(peek)

    def _fetch(self, url: str, needed: bool) -> None:
        path = cached_path(url)
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with self._background.locked(_beside(path, "lock")):
            if not self.refresh(url):
                self._download(url, path, needed)

    def _download(self, url: str, path: Path, needed: bool) -> None:
        part, mark = _beside(path, "part"), _beside(path, "version")
        with files.writing(path):
            # A partial download goes on only if its version is the server's.
            begun = _version_of_copy(path) if part.exists() else None
            goes_on = bool(begun) and begun == self._versions.of(url)
            with self._versions.open(url) as remote, part.open("ab+" if goes_on else "wb+") as file:
                remote.seek(file.seek(0, os.SEEK_END))
                promised = remote.size  # a later connection may give a size that this one lacks
                self._make_room(path, promised or 0, needed)
                files.remove(path)
                mark.write_text(remote.version or "")
                self._copy(remote, file)
            files.sync(part)
            if promised is None:
                self._make_room(path, part.stat().st_size, needed=True)
            version = self._versions.known[key_of(url)] = remote.version or files.sha256_of(part)
            mark.write_text(version)
            files.move(part, path)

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
            raise _NoRoomError(
                f"--cache-limit {self._limit / 1e9:g} leaves no room for {path.name} beside the "
                f"files in use: raise it to {(self._limit + excess) / 1e9 + 0.005:.2f} or more"
            )


class _NoRoomError(UserError):
    """The cache has no room for a file. A prefetch is tried again once the file is needed."""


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
