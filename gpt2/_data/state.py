"""What a checkpoint stores about a run's data, so that a resumed run sees the same batches.

A step's batch depends only on the seed and the step's number, so this state is small. It serves to
find that batch quickly, and to notice that the data has changed. See docs/formats.md.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ALL_FILES = -1  # as a piece's `last_file`: the start of all the data, in files yet to be counted


class Piece(NamedTuple):
    """The first `tokens` tokens of the files `first_file` to `last_file`, read as one text."""

    first_file: int
    last_file: int
    tokens: int


class Fingerprint(NamedTuple):
    """A file's size and checksum, by which a resumed run recognises it."""

    name: str
    size: int | None  # None for a URL or for built-in text, which are assumed never to change
    digest: str = ""
    changed_at: int | None = None  # in nanoseconds, if only samples of the file were hashed


@dataclass(frozen=True)
class FeedState:
    """The state of one `Feed`."""

    shard_rows: list[int] = field(default_factory=list)  # the row count of each shard reached
    held_out: list[Piece] = field(default_factory=list)
    is_one_shard: bool = False


@dataclass(frozen=True, kw_only=True)
class DataState:
    """The state of all the data. It is empty for a `Trainer`, whose caller supplies the batches."""

    began_in_format: int = 3  # the format version whose rules for reading gave the checksums below
    is_field_named: bool = False  # whether the user gave --text-field

    # For a run on text or token ids:
    feeds: list[FeedState] = field(default_factory=list)
    files: list[Fingerprint] = field(default_factory=list)
    last_rows_sha256: str = ""  # a checksum of the last step's rows

    # For a run on questions or chats:
    examples_sha256: str = ""  # a checksum of all their tokens
    holds_out_examples: bool | list[int] = False  # an upgraded run lists their records' checksums

    @property
    def is_known(self) -> bool:
        return bool(self.feeds or self.examples_sha256)

    @property
    def is_upgraded(self) -> bool:
        """Whether an earlier release read the data, by rules that may have given other tokens."""
        return self.began_in_format < DataState.began_in_format

    @staticmethod
    def of(stored: dict[str, Any]) -> "DataState":
        """The state from its JSON form."""
        feeds = [
            FeedState(x["shard_rows"], [Piece(*each) for each in x["held_out"]], x["is_one_shard"])
            for x in stored["feeds"]
        ]
        files = [Fingerprint(*each) for each in stored["files"]]
        return dataclasses.replace(DataState(**stored), feeds=feeds, files=files)
