"""From what the user typed to files and URLs: folders, globs, ranges and hf:// patterns."""

import fnmatch
import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from gpt2._data.downloads import cached_path
from gpt2._io import files, http
from gpt2.errors import UserError

log = logging.getLogger(__name__)

Location = Path | str  # a str is a URL

_MOST_URLS = 1_000_000
_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_HUB = re.compile(r"hf://(?:(datasets|spaces)/|models/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def is_remote(pattern: str) -> bool:
    return pattern.startswith(("hf://", "http://", "https://"))


def name_of(location: Location) -> str:
    return str(location) if isinstance(location, Path) else http.shown(location)


def describe(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def _numbered(pattern: str) -> list[str]:
    """Each {001..100} in turn, as a shell expands it."""
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    first, last = match.groups()
    rests = _numbered(pattern[match.end() :])
    if not 0 < (int(last) - int(first) + 1) * len(rests) <= _MOST_URLS:
        raise UserError(f"{match[0]} must count upwards, to at most {_MOST_URLS:,} files")
    heads = (f"{n:0{len(first)}d}" for n in range(int(first), int(last) + 1))
    return [f"{pattern[: match.start()]}{head}{rest}" for head in heads for rest in rests]


def _files_under(folder: Path) -> list[Path]:
    """In an order that is the same on every system. Hidden files are not the user's data."""

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        for listed in (folders, names):
            listed[:] = sorted(n for n in listed if not n.startswith(".") and n not in _LITTER)
        found += [Path(parent, name) for name in names]
    return sorted(found, key=lambda path: path.parts)


def expand_local(pattern: str) -> tuple[list[Path], bool]:
    """The files, and whether they were found in a folder and so may be of any kind."""
    path = Path(pattern).expanduser()
    matches = [path]
    if not os.path.lexists(path) or not pattern:
        found = [name for each in _numbered(str(path)) for name in glob.glob(each, recursive=True)]  # noqa: PTH207
        matches = sorted(map(Path, found), key=lambda match: match.parts) if pattern else []
    if not matches:
        raise UserError(f"no such file: {pattern}")
    with files.reading(path):
        lists = [_files_under(match) if match.is_dir() else [match] for match in matches]
        paths = list(dict.fromkeys(path for each in lists for path in each))
        if odd := next((path for path in paths if not path.is_file()), None):
            raise UserError(f"{odd} is not a regular file: save the data to one first")
        return paths, any(match.is_dir() for match in matches)


def expand_remote(pattern: str, pause: http.Pause) -> tuple[list[str], bool]:
    """As `expand_local`."""
    if not pattern.startswith("hf://"):
        if "*" in pattern.partition("?")[0]:
            raise UserError(
                f"a web server cannot list {pattern}: give a range, as in shard_{{001..103}}.bin"
            )
        return _numbered(pattern), False
    if not (match := _HUB.fullmatch(pattern)):
        raise UserError(f"{pattern} should look like hf://datasets/OWNER/NAME/FILES")
    from huggingface_hub import hf_hub_url

    kind, repository, revision = match[1] or "models", match[2], match[3] or "main"
    wanted = _numbered((match[4] or "").rstrip("/"))
    folder = not Path(wanted[0]).suffix and not glob.has_magic(wanted[0])
    if folder or glob.has_magic(wanted[0]):
        listed = _list_repository(kind, repository, revision, wanted[0], pause)
        globs = [f"{each}/*".lstrip("/") if folder else each for each in wanted]
        wanted = [name for each in globs for name in listed if _matches(name, each, folder)]
        if not wanted:
            raise UserError(f"no such file: {pattern}")
    try:
        options = {"repo_type": kind[:-1], "revision": revision}
        return [hf_hub_url(repository, name, **options) for name in wanted], folder
    except ValueError as error:
        raise UserError(f"{pattern} names no repository: {error}") from error


def _matches(name: str, pattern: str, deep: bool) -> bool:
    level = deep or "**" in pattern or name.count("/") == pattern.count("/")
    hidden = any(part.startswith(".") for part in name.split("/"))
    either = (pattern, pattern.replace("**/", ""))
    return level and not hidden and any(fnmatch.fnmatchcase(name, each) for each in either)


def _list_repository(
    kind: str, repository: str, revision: str, pattern: str, pause: http.Pause
) -> list[str]:
    """The last listing stands in when the hub is out of reach, so cached shards still train."""
    from huggingface_hub import constants

    fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    url = f"{constants.ENDPOINT}/api/{kind}/{repository}/tree/{quote(revision, safe='')}"
    if fixed:
        url += f"/{quote(fixed)}"
    url += "?recursive=true"
    kept = files.cache_folder() / "listings" / f"{cached_path(url).name}.json"
    names: list[str] = []
    page: str | None = url
    try:
        while page:
            entries, page = http.get_json(page, pause)
            names += [entry["path"] for entry in entries if entry["type"] == "file"]
    except (KeyError, TypeError) as error:
        raise UserError(f"{http.shown(url)} did not answer with a list of files") from error
    except UserError as error:
        if not kept.exists():
            raise
        log.warning("Using the last known list of files: %s.", error)
        return list(files.read_json(kept)["files"])
    names.sort(key=lambda name: name.split("/"))
    files.write_bytes(kept, json.dumps({"files": names}).encode())
    return names
