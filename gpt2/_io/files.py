"""Reading and writing files, with errors that name the file.

Writes are atomic: a reader finds either the whole new file or the old one.
"""

import contextlib
import errno
import glob
import hashlib
import json
import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt2.errors import UserError, explained

log = logging.getLogger(__name__)

_MAX_JSON_BYTES = 1 << 28  # the largest tokenizers take a tenth of this
_ON_WINDOWS = sys.platform == "win32"
_SECONDS_BETWEEN_TRIES = (0.05, 0.15, 0.3, 0.5, 1, 2, 3, 3)
_TEMPORARIES = ".*.[0-9]*.tmp"  # a glob for the results of `temporary_name`


def cache_folder() -> Path:
    """The cache, which holds tuned tiles, tokenised text and downloads. It is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpt2"
    return Path(os.environ.get("GPT2_CACHE") or default).expanduser()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a UserError that says `path` cannot be written."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = ": the disk is full, so free some space" if full else ""
        if _ON_WINDOWS and isinstance(error, PermissionError):
            remedy = ": if another program has it open, close that and try again"
        if path.is_relative_to(cache_folder()):
            remedy += ". GPT2_CACHE moves the cache"
        raise UserError(f"cannot write {path} ({error.strerror or error}){remedy}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a UserError that says `path` cannot be read."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync one
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, ignoring errors."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def move(path: Path, target: Path) -> Path:
    """Rename a file or a folder, in place of any file at `target`.

    Windows refuses while either is open. A virus scanner opens each new file for a moment, so it is
    worth trying again.
    """
    for seconds in _SECONDS_BETWEEN_TRIES if _ON_WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return path.replace(target)
        time.sleep(seconds)
    return path.replace(target)


def expanded(names: Iterable[str]) -> list[str]:
    """The names, with each glob's matches in its place. Windows' shells leave that to programs."""
    found: list[str] = []
    for name in names:
        matches = [] if Path(name).exists() else glob.glob(name)  # noqa: PTH207  (it may be absolute)
        found += sorted(matches) or [name]
    return found


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


def remove_temporaries(folder: Path) -> None:
    """Remove the temporary files of killed writers. No other process may write to `folder`."""
    for path in folder.glob(_TEMPORARIES):
        remove(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a flat folder; then sync it and rename it to `path`."""
    temporary = temporary_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            for part in [*(temporary.iterdir() if temporary.is_dir() else ()), temporary]:
                sync(part)
            move(temporary, path)
            sync(path.parent)
    finally:
        remove(temporary)


def is_new_folder(path: Path) -> bool:
    """Whether there is nothing at `path`, or a folder with only what killed writers have left."""
    with reading(path):
        if not path.is_dir():
            return not path.exists()
        return set(path.iterdir()) <= set(path.glob(_TEMPORARIES))


@contextlib.contextmanager
def filling(path: Path, outdated: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a temporary folder, whose files then move into `path`, in place of `outdated` globs.

    An existing folder is filled and not replaced: it may be a mount or a working directory. If a
    file cannot be moved, all go back to where they were.
    """
    if not path.exists():
        with replacing(path) as temporary:
            temporary.mkdir()
            yield temporary
        return
    remove_temporaries(path)
    temporary, aside = temporary_name(path / "new"), temporary_name(path / "old")
    try:
        with writing(path), contextlib.ExitStack() as undoing:
            temporary.mkdir()
            aside.mkdir()
            yield temporary
            old = {old for pattern in outdated for old in path.glob(pattern)}
            moves = [(part, aside / part.name) for part in old]
            # These two mark a folder as a model, so they come last.
            marks = ("config.json", "adapter_config.json")
            for part in sorted(temporary.iterdir(), key=lambda part: part.name in marks):
                sync(part)
                moves.append((part, path / part.name))
            for part, target in moves:
                undoing.callback(move, move(part, target), part)
            undoing.pop_all()
    finally:
        remove(temporary)
        remove(aside)


@contextlib.contextmanager
def locked(path: Path, when_taken: str) -> Iterator[None]:
    """Keep other processes from `--out`, or raise a UserError. The lock ends with the process."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=0)
    with explained(after="; or choose another --out"), writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(when_taken) from error
        except NotImplementedError:
            log.warning("This file system has no locks: let nothing else write to %s.", path.parent)
    try:
        yield
    finally:
        lock.release()


def sha256_of(path: Path) -> str:
    with reading(path), path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def nulled(numbers: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON cannot hold, with None."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in numbers.items()
    }


def refuse_lfs_pointer(path: Path | str, start: bytes) -> None:
    """Raise if a file that begins with `start` is a Git LFS pointer, and not the real file."""
    if start.startswith(b"version https://git-lfs."):
        raise UserError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")


def parse_json(path: Path | str, raw: bytes) -> dict[str, Any]:
    """A JSON object, in any of JSON's encodings and with or without a byte-order mark."""
    refuse_lfs_pointer(path, raw)
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, but holds a {type(content).__name__}")
    return content


def read_small(path: Path) -> bytes:
    """Read a file that should be small, such as a config or a tokenizer. Refuses a huge one."""
    with reading(path):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise UserError(f"{path} is past the limit of {_MAX_JSON_BYTES >> 20} MiB for its kind")
        return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, read_small(path))
