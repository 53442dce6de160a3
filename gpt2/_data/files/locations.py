"""From what the user typed to files and URLs: folders, globs, ranges and hf:// patterns.

The files of a folder or a glob are then sorted into training data, validation data and the rest.
"""

import fnmatch
import functools
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2._data.files import records
from gpt2._data.files.downloads import file_name
from gpt2._io import files, http, text
from gpt2._io.hub import Repository
from gpt2.errors import UserError

log = logging.getLogger(__name__)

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


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """A number with its noun, as in "1 layer" and "1,024 tokens"."""
    number = f"{count:,}" if isinstance(count, int) else f"{count:g}"
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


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
    with files.reading(path):
        folders = {match for match in matches if match.is_dir()}
        for match in matches:
            paths += _files_under(match) if match in folders else [match]
        unique: dict[object, Path] = {}
        for each in paths:
            if not each.is_file():
                raise UserError(f"{each} is not a regular file: save the data to one first")
            unique.setdefault(_inode(each), each)
    return Found(list(unique.values()), in_folder=bool(folders))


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


_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)
_PICTURES_IN_TEXT = (".svg", ".eps", ".ps", ".xpm", ".drawio", ".excalidraw")
# Remote files are judged by their extension.
_BINARY = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|ico|mp[34]|wav|flac|ogg|webm|pdf|zip|tar|docx?|xlsx?|arrow"
    r"|pkl|pt|pth|safetensors|h5|npz|db|sqlite)"
)
_VALIDATION = re.compile(r"(?<![a-z])val(id(ation)?)?(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z ])train(ing)?(?![a-z ])", re.IGNORECASE)
_TEST = re.compile(r"(?<![a-z ])test(?![a-z ])", re.IGNORECASE)


def holds_records(name: str) -> bool:
    return records.format_by_name(name) != records.PLAIN_TEXT


def is_text_to_train_on(location: Location, start: bytes | None, encoding: str | None) -> bool:
    """Whether a file in a folder is data. `start` has its first bytes, unless it is remote."""
    name = base_name(location)
    suffix = records.suffix_of(name)
    if _ABOUT_THE_DATA.fullmatch(name) or suffix in _PICTURES_IN_TEXT:
        return False
    if start is None:
        return not _BINARY.fullmatch(suffix)
    if suffix == ".txt" or records.format_by_name(name) in (records.JSON, records.TABLE):
        return True  # if it is not text after all, reading it gives an error that says so
    return records.has_magic(start) or not text.why_not_text(start, encoding)


def splits_of(locations: Sequence[Location], are_tokens: bool) -> list[str]:
    """Each file's split, "train", "validation" or "test", by its name or its folder's.

    Text is split this way only if some file is marked "train", since a book's title may contain any
    of those words.
    """
    paths = [Path(name_of(location)).parts for location in locations]
    has_folders = len({parts[:-1] for parts in paths}) > 1
    splits, has_training = [], False
    for parts in paths:
        # A folder counts only if that word is its whole name, as in data/test/0000.parquet.
        names = [parts[-1]]
        if has_folders and len(parts) > 1 and parts[-2].isalpha():
            names.append(parts[-2])
        if not (are_tokens or holds_records(parts[-1]) or records.suffix_of(parts[-1]) == ".txt"):
            names = []
        if any(map(_VALIDATION.search, names)):
            splits.append("validation")
        elif any(map(_TRAINING.search, names)):
            splits.append("train")
            has_training = True
        else:
            splits.append("test" if any(map(_TEST.search, names)) else "train")
    if has_training or (are_tokens and "train" in splits):
        return splits
    return ["train"] * len(locations)


def without_test_split(found: Sequence[Location], are_tokens: bool) -> list[tuple[Location, bool]]:
    """Each file that is not of the test split, with whether it is of the validation split."""
    pairs = list(zip(found, splits_of(found, are_tokens), strict=True))
    if tests := [name_of(location) for location, split in pairs if split == "test"]:
        log.warning("Leaving out the test split: %s.", describe(tests))
    return [(location, split == "validation") for location, split in pairs if split != "test"]


def require_marked(training: Sequence[str], has_validation: bool) -> None:
    """Refuse a text beside the splits that is marked as neither, as all.txt may hold them both."""
    unmarked = [name for name in training if not any(map(_TRAINING.search, Path(name).parts[-2:]))]
    if unmarked and has_validation:
        raise UserError(
            f"{describe(unmarked)} lies beside the splits, and may hold the validation text too: "
            "name the files with --data and --val-data, or put `train` in its name"
        )
