"""Expanding what the user typed into files and URLs: folders, globs, ranges and hf:// patterns."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2._data.files.downloads import file_name
from gpt2._io import files, http
from gpt2._io.hub import Repository
from gpt2.errors import UserError

Location = Path | str  # a str is a URL

_MOST_URLS = 1_000_000
_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
# What a run writes to its folder. These are never read as data, even if the folder lies among it.
_RUN_OUTPUT = re.compile(
    r"settings\.json|metrics.*\.jsonl|checkpoints|base|tensorboard|main\.log|DONE_\d+"
)
# A Hub path with one of these extensions is a file. Any other may be a folder, like 20231101.en.
_DATA_FILE = re.compile(r".*\.(txt|jsonl?|csv|tsv|parquet|bin|npy|gz|zst|bz2|xz)")


@dataclass(frozen=True)
class Found:
    """The files that one pattern stands for."""

    locations: Sequence[Location]
    in_folder: bool  # whether they were found in a folder, and so may be of any kind


def is_remote(pattern: str) -> bool:
    return pattern.startswith(("hf://", "http://", "https://"))


def name_of(location: Location) -> str:
    """A location's name for messages, without any password or signature."""
    return str(location) if isinstance(location, Path) else http.shown(location)


def name_of_pattern(pattern: str) -> str:
    return http.shown(pattern) if pattern.startswith(("http://", "https://")) else pattern


def base_name(location: Location) -> str:
    return location.name if isinstance(location, Path) else file_name(location)


def describe(names: Sequence[str]) -> str:
    """A short name for a list of files, as in "a.txt and 3 more"."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def _numbered(pattern: str) -> list[str]:
    """The pattern with each {001..100} expanded, as a shell does it."""
    match = _RANGE.search(pattern)
    if match is None:
        return [pattern]
    first, last = match.groups()
    rests = _numbered(pattern[match.end() :])
    if not 0 < (int(last) - int(first) + 1) * len(rests) <= _MOST_URLS:
        raise UserError(f"{match[0]} must count upwards, to at most {_MOST_URLS:,} files")
    heads = (f"{n:0{len(first)}d}" for n in range(int(first), int(last) + 1))
    return [f"{pattern[: match.start()]}{head}{rest}" for head in heads for rest in rests]


def _holds_a_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("settings.json", "metrics.jsonl"))


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder under this one with its files' names. Links never cause a second visit."""

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        is_run = _holds_a_run(real)
        for listed in (folders, names):
            kept = [name for name in listed if not name.startswith(".") and name not in _LITTER]
            listed[:] = sorted(
                name for name in kept if not (is_run and _RUN_OUTPUT.fullmatch(name))
            )
        yield Path(parent), names


def _files_under(folder: Path) -> list[Path]:
    """A folder's files at any depth, in an order that is the same on every system."""
    found = [parent / name for parent, names in _walk(folder) for name in names]
    return sorted(found, key=lambda path: path.parts)


def _glob(pattern: str) -> list[Path]:
    """Like Python's glob, but `**` does not follow a cycle of links forever."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return [Path(name) for name in glob.glob(pattern)]  # noqa: PTH207
    before, after = parts[: parts.index("**")], parts[parts.index("**") + 1 :]
    tops = [top for top in _glob(str(Path(*before))) if top.is_dir()]
    if not after:
        return tops
    folders = [folder for top in tops for folder, _ in _walk(top)]
    return [path for each in folders for path in _glob(str(Path(glob.escape(str(each)), *after)))]


def _without_runs(paths: list[Path]) -> list[Path]:
    """The paths without those that a run has written to its own folder."""
    holds_a_run = functools.cache(_holds_a_run)

    def is_of_a_run(path: Path) -> bool:
        depths = [depth for depth, part in enumerate(path.parts) if _RUN_OUTPUT.fullmatch(part)]
        return any(holds_a_run(Path(*path.parts[:depth])) for depth in depths)

    return [path for path in paths if not is_of_a_run(path)]


def _inode(path: Path) -> object:
    """A key that is equal for all links to one file."""
    stat = path.stat()
    return (stat.st_dev, stat.st_ino) if stat.st_ino else path


def expand_local(pattern: str) -> Found:
    """The files of a path, a folder or a glob. Several links to one file count once."""
    path = Path(pattern).expanduser()
    matches = [path] if pattern else []
    if pattern and not os.path.lexists(path):
        matches = [match for each in _numbered(str(path)) for match in _glob(each)]
        matches = sorted(_without_runs(matches), key=lambda match: match.parts)
    if not matches:
        raise UserError(f"no such file: {pattern}")

    paths: list[Path] = []
    in_folder = False
    with files.reading(path):
        for match in matches:
            if match.is_dir():
                paths += _files_under(match)
                in_folder = True
            else:
                paths.append(match)
        unique: dict[object, Path] = {}
        for each in paths:
            if not each.is_file():
                raise UserError(f"{each} is not a regular file: save the data to one first")
            unique.setdefault(_inode(each), each)
    return Found(list(unique.values()), in_folder)


def expand_remote(pattern: str) -> Found:
    """The URLs of an http(s) address with ranges, or of an hf:// file, folder or glob."""
    if not pattern.startswith("hf://"):
        if "*" in pattern.partition("?")[0]:
            raise UserError(
                f"a web server cannot list {pattern}: give a range, as in shard_{{001..103}}.bin"
            )
        return Found(_numbered(pattern), in_folder=False)

    repository, path = Repository.parse(pattern)
    wanted, in_folder = _numbered(path.rstrip("/")), False
    if glob.has_magic(wanted[0]):
        listed = repository.files_under(re.split(r"[*?\[{]", path)[0].rpartition("/")[0])
        wanted = [name for each in wanted for name in listed if _matches(name, each)]
    elif path.endswith("/") or not _DATA_FILE.fullmatch(wanted[0]):
        inside = [name for each in wanted for name in repository.files_under(each)]
        if inside or not wanted[0] or path.endswith("/"):
            wanted, in_folder = [name for name in inside if not _is_hidden(name)], True
    if not wanted:
        raise UserError(f"no such file: {pattern}")
    return Found([repository.url(name) for name in wanted], in_folder)


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))


def _matches(path: str, pattern: str) -> bool:
    is_at_its_depth = "**" in pattern or path.count("/") == pattern.count("/")
    spellings = (pattern, pattern.replace("**/", ""))  # `**` also stands for no folder at all
    is_alike = any(fnmatch.fnmatchcase(path, spelling) for spelling in spellings)
    return is_at_its_depth and is_alike and not _is_hidden(path)
