"""Sorting the files of a folder or a glob into training data, validation data and the rest."""

import re
from collections.abc import Sequence
from pathlib import Path

from gpt2._data.files import records
from gpt2._data.files.locations import Location, base_name, name_of
from gpt2._io import text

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


def unmarked_beside_splits(splits: Sequence[tuple[Location, str]]) -> list[str]:
    """The files that are trained on though their names do not say so, as all.jsonl may be."""
    if not any(split == "validation" for _, split in splits):
        return []
    names = [name_of(location) for location, split in splits if split == "train"]
    return [name for name in names if not any(map(_TRAINING.search, Path(name).parts[-2:]))]
