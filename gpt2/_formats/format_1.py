"""Resuming runs of format 1, the first release's. No other run uses this module.

Their stored JSON is upgraded when it is read. Their data cannot be: a resumed run must see the
rows that it would have seen, so the subclasses here keep that release's rules for finding, reading,
tokenising and splitting files. Each docstring says how its rule differs from today's.
"""

import dataclasses
import functools
import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2._data.files import documents, locations, sorting_files
from gpt2._data.files.documents import Documents, Reading
from gpt2._data.files.locations import Found, Location
from gpt2._data.files.shards import Shard
from gpt2._data.state import Piece
from gpt2._data.tokens import holding_out
from gpt2._data.tokens.batches import TokenBatches
from gpt2._data.tokens.corpus import Corpus
from gpt2._data.tokens.feed import Feed
from gpt2._data.tokens.opener import Opener
from gpt2._formats.format_2 import OldReading
from gpt2._io import text
from gpt2._settings import settings_of
from gpt2._tokenizer.tokenizer_files import TokenizerFiles
from gpt2._tokenizer.tokenizers import FileTokenizer
from gpt2.config import TrainConfig


def upgraded_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 could store `true` for a count of 1."""
    numbers = [name for name, each in settings_of(TrainConfig).items() if bool not in each.kinds]
    return stored | {name: 1 for name in numbers if stored.get(name) is True}


def upgraded_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one feed, and no fingerprints of its files."""
    feed = {"shard_rows": fields["shard_rows"], "held_out": [], "is_one_shard": False}
    data = {"feeds": [feed], "files": [], "last_rows_sha256": fields["last_rows_sha256"]}
    settings = upgraded_settings(fields["settings"])
    return fields | {"data": data | {"began_in_format": 1}, "settings": settings}


class _TokenizerFiles(TokenizerFiles):
    """The side files add no tokens, special tokens stay text, and no token starts a document."""

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return super().config | {"split_special_tokens": True}

    def whole_tokenizer(self) -> Any:
        return self.stored_tokenizer()

    def start_ids(self, tokenizer: Any) -> tuple[int, ...]:
        return ()


class _Tokenizer(FileTokenizer):
    _parser = _TokenizerFiles

    def __init__(self, current: FileTokenizer) -> None:
        super().__init__(current.source)
        self._current = current

    def files(self) -> Mapping[str, bytes]:
        return self._current.files()


@dataclass(frozen=True)
class _Reading(OldReading):
    """Only the suffix marks a file as JSON, a table is plain text, and junk is not refused."""

    as_in_format_1: bool = True  # part of the token cache's key

    def kind_by_name(self, name: str) -> str:
        is_table = documents.suffix_of(name) in documents.TABLE_SUFFIXES
        return documents.PLAIN_TEXT if is_table else super().kind_by_name(name)

    def _open_text(self, pieces: Iterator[str], name: str) -> Documents:
        is_json = documents.suffix_of(name) in documents.JSON_SUFFIXES
        return self._as_json(pieces, name) if is_json else self._as_plain_text(pieces, name)


class OldOpener(Opener):
    """Finds and reads files as format 1 did."""

    def __init__(self, *arguments: Any, how: Reading) -> None:
        super().__init__(*arguments)
        self.how = _Reading(**dataclasses.asdict(how))
        if isinstance(self.tokenizer, FileTokenizer):
            self.tokenizer = _Tokenizer(self.tokenizer)

    def _expand_local(self, pattern: str) -> Found:
        """`**` is Python's own, and a file counts again for each link that leads to it."""

        def matches(pattern: str) -> list[Path]:
            return [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207

        return locations.expand_local(pattern, matches, identity=lambda path: path)

    def _is_text(self, location: Location, start: bytes | None) -> bool:
        """Pictures in text count, as does every remote file. A table must look like text."""
        name = locations.base_name(location)
        if sorting_files.ABOUT_THE_DATA.fullmatch(name):
            return False
        if start is None or documents.suffix_of(name) in (".txt", *documents.JSON_SUFFIXES):
            return True
        return documents.has_magic(start) or not text.why_not_text(start, self.how.encoding)

    def _splits_of(self, found: list[Location], are_tokens: bool) -> list[str]:
        """Only a token file's own name can mark it for validation, and there is no test split."""
        names = map(locations.base_name, found)
        marked = [are_tokens and sorting_files.VALIDATION.search(name) for name in names]
        return ["validation" if mark and not all(marked) else "train" for mark in marked]


class _Remainder(holding_out.Remainder):
    """A corpus without the first `taken[i]` tokens of its shard i."""

    def __init__(self, whole: Corpus, taken: list[int]) -> None:
        super().__init__(whole, ())
        self._taken, self._held_tokens = taken, sum(taken)

    def gaps(self, index: int, pieces: Sequence[Piece]) -> list[tuple[int, int]]:
        return [(0, count) for count in self._taken[index : index + 1]]


def split_off_start(corpus: Corpus, seq_len: int) -> tuple[Corpus, Corpus]:
    """The training data, and the validation data: the first tenth of the corpus, up to a limit."""
    fraction, limit = holding_out.VAL_FRACTION, holding_out.MAX_VAL_TOKENS
    first: list[Shard] = []
    total, enough = 0, max(limit, seq_len + 1) / fraction
    while total < enough and (shard := corpus.shard(len(first))) is not None:
        first.append(shard)
        total += shard.count
    wanted = max(min(int(total * fraction), limit), seq_len + 1)
    taken, validation = [], []
    for shard in first:
        taken.append(min(wanted, shard.count) if shard.rows(seq_len) else 0)
        wanted -= taken[-1]
        if taken[-1]:
            validation.append(Shard.of(shard.name, shard.open()[: taken[-1]].copy()))
    return _Remainder(corpus, taken), Corpus(corpus.name, validation)


class _Feed(Feed):
    """Holds out the start of the whole corpus, and not of each file. It stores no pieces."""

    @property
    def holds_out(self) -> bool:
        return self._share > 0 and self.own_validation is None

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return []

    @functools.cached_property
    def is_one_shard(self) -> bool:
        return False

    @functools.cached_property
    def _split(self) -> tuple[Corpus, Corpus]:
        return split_off_start(self.whole, self._seq_len)

    @functools.cached_property
    def training(self) -> Corpus:
        return self._split[0] if self.holds_out else self.whole

    def validation(self) -> list[Corpus]:
        return [self._split[1]] if self.holds_out else super().validation()


class OldBatches(TokenBatches):
    """Splits the data and validates as format 1 did."""

    logs_val_tokens = False  # so that all validation lines of its metrics.jsonl have one form
    _feed_type = _Feed

    def _spreads_validation(self) -> bool:
        """A given number of validation tokens comes from the start, even of several files."""
        return self.plan.whole_val_tokens > 0
