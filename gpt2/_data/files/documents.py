"""Reading a file as documents: plain text, JSON, a table or Parquet, compressed or not."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from gpt2._data.files import records
from gpt2._data.files.records import Header, Record
from gpt2._io.files import reading
from gpt2._io.text import decoded
from gpt2.config import DataConfig
from gpt2.errors import UserError

# A piece of a document, or None between two documents.
Fragment = str | None

PLAIN_TEXT = "plain text"
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
RECORD_SUFFIXES = (".parquet", *JSON_SUFFIXES, *TABLE_SUFFIXES)
_PARQUET = re.compile(rb"PAR1[\x00-\x1f]")
_COMPRESSIONS = {
    ".gz": re.compile(rb"\x1f\x8b\x08"),
    ".zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # or a skippable frame
    ".bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    ".xz": re.compile(rb"\xfd7zXZ\x00"),
}


@dataclass(frozen=True)
class Documents:
    """An opened file's documents, as a stream of fragments."""

    kind: str  # what it is read as, in words
    fragments: Iterator[Fragment]
    notice: str | None = None  # a warning about how the file was interpreted


def has_magic(start: bytes) -> bool:
    """Whether a file that starts with these bytes is compressed, or is Parquet."""
    return any(magic.match(start) for magic in (_PARQUET, *_COMPRESSIONS.values()))


def suffix_of(name: str) -> str:
    """A file's extension, ignoring any compression: for a.jsonl.gz it is ".jsonl"."""
    # pathlib would take seconds over a folder of many files.
    stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122
    if suffix in (*_COMPRESSIONS, ".zstd", ".gzip"):
        return os.path.splitext(stem)[1]  # noqa: PTH122
    return suffix


def _decompressed(file: IO[bytes], start: bytes) -> Any:
    kind = next((kind for kind, magic in _COMPRESSIONS.items() if magic.match(start)), None)
    if kind == ".zst":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    if kind is None:
        return file
    module = import_module({".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}[kind])
    return module.open(file)


@contextlib.contextmanager
def _clean_errors(name: str) -> Iterator[None]:
    """Turn any failure to decode a file into a UserError that names it."""
    try:
        yield
    except (UserError, CancelledError, MemoryError):
        raise
    except Exception as error:  # each decompressor, and Arrow, has errors of its own
        raise UserError(f"cannot read {name} ({error}): copy or download it again") from error


def _refusing_junk(pieces: Iterator[str], name: str) -> Iterator[str]:
    """Pass text through, but refuse a server's login page or a long run of zero bytes."""
    is_download = "://" in name and not re.search(r"\.(x?html?|php|aspx?)$", name, re.IGNORECASE)
    seen = 0
    for piece in pieces:
        if not seen and is_download and re.match(r"\s*<(!doctype html|html)", piece, re.IGNORECASE):
            raise UserError(
                f"{name} answered with a web page, such as one to sign in, and not with the file. "
                "Use the address of the raw file; to train on the page itself, save it first"
            )
        if (at := piece.find("\0" * 64)) >= 0:
            raise UserError(
                f"{name} has a run of zero bytes at character {seen + at:,}, as a broken copy "
                "leaves: copy or download it again, or remove them"
            )
        seen += len(piece)
        yield piece


def _text_of(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str] | None:
    """The file's text in pieces, or None if it is Parquet."""
    start = file.read(16)
    file.seek(0)
    if _PARQUET.match(start):
        return None
    if name.lower().endswith(".parquet") and not start.startswith(b"version"):
        raise UserError(f"{name} is not a Parquet file: copy or download it again")
    return decoded(_decompressed(file, start), name, encoding)


@dataclass(frozen=True)
class Reading:
    """The settings that decide which documents a file gives."""

    encoding: str | None = None
    field: str = "text"
    is_field_named: bool = False  # whether the user gave --text-field
    separator: str | None = None

    @staticmethod
    def of(config: DataConfig) -> "Reading":
        is_named = "text_field" in config.stated or config.text_field != DataConfig.text_field
        return Reading(config.encoding, config.text_field, is_named, config.document_separator)

    def kind_by_name(self, name: str) -> str:
        """What a file will be read as, in words, judging by its extension alone."""
        suffix = suffix_of(name)
        if suffix in JSON_SUFFIXES:
            return f'JSON records, field "{self.field}"'
        if suffix in TABLE_SUFFIXES:
            return f'a table, column "{self.field}"'
        return f'Parquet, column "{self.field}"' if suffix == ".parquet" else PLAIN_TEXT

    def open(self, file: IO[bytes], name: str) -> Documents:
        """A file's documents: one for plain text, and one per record for the other kinds."""
        with _clean_errors(name):
            if (pieces := _text_of(file, name, self.encoding)) is not None:
                return self._open_text(pieces, name)
            table = records.open_parquet(file, name)
            fragments = _of_records(records.from_parquet(table, name, self.field), name, self.field)
            notice = self._unused(name, table.schema_arrow.names)
            return Documents(self.kind_by_name("a.parquet"), fragments, notice)

    def _unused(self, name: str, fields: Collection[str]) -> str | None:
        """A notice that names the fields beside the text."""
        others = [f'"{field[:40]}"' for field in fields if field and field != self.field]
        if not others or self.field not in fields:
            return None
        return f'Only the "{self.field}" of {name} is read, and not its {", ".join(others[:30])}.'

    def _open_text(self, pieces: Iterator[str], name: str) -> Documents:
        pieces, suffix = _refusing_junk(pieces, name), suffix_of(name)
        if suffix in JSON_SUFFIXES:
            return self._as_json(pieces, name)
        if suffix in TABLE_SUFFIXES:
            return self._as_table(pieces, name)
        if self.is_field_named:  # JSON may have no extension, like the part-00000 of Spark
            start = next(pieces, "")
            pieces = itertools.chain([start], pieces)
            if re.match(r'\s*\[?\s*\{\s*"', start):
                return self._as_json(pieces, name)
        return self._as_plain_text(pieces, name)

    def _as_plain_text(self, pieces: Iterator[str], name: str) -> Documents:
        return Documents(PLAIN_TEXT, _of_text(pieces, name))

    def _as_json(self, pieces: Iterator[str], name: str) -> Documents:
        found = records.from_json(pieces, name)
        first = list(itertools.islice(found, 1))
        fragments = _of_records(itertools.chain(first, found), name, self.field)
        notice = self._unused(name, first[0][1] if first else ())
        return Documents(self.kind_by_name("a.json"), fragments, notice)

    def _as_table(self, pieces: Iterator[str], name: str) -> Documents:
        lines = records.lines(pieces, name)
        first = list(itertools.islice(lines, records.HEADER_LINES))
        header = records.find_header(first, self.field)
        if header is None:
            columns = re.split(r"\s*[,;\t]\s*", "".join(first).strip().partition("\n")[0][:2000])
            problem = records.missing_field(name, self.field, columns)
            if self.is_field_named:
                raise problem
            notice = f"{problem}. Until then it is read as plain text, with all columns and quotes."
            return Documents(PLAIN_TEXT, _of_text(itertools.chain(first, lines), name), notice)

        if header.columns.count(self.field) > 1:
            raise UserError(f'{name} has several columns named "{self.field}": rename all but one')
        found = records.from_table(itertools.chain(first[header.line :], lines), name, header)
        kind, fragments = self.kind_by_name(name), _of_records(found, name, self.field)
        notices = [self._unused(name, header.columns)]
        if any(line.strip(",;\t \n") for line in first[: header.line - 1]):
            notices.append(
                f"Line {header.line} of {name} is taken as its header. What is above is left out."
            )
        return Documents(kind, fragments, " ".join(filter(None, notices)) or None)

    def records(
        self, file: IO[bytes], name: str, columns: Sequence[str], unique: Sequence[str] | None
    ) -> Iterator[Record]:
        """A file's records with all their fields.

        A table's header must name one of `columns`, and none of `unique` twice.
        """
        with _clean_errors(name):
            if (pieces := _text_of(file, name, self.encoding)) is None:
                yield from records.from_parquet(records.open_parquet(file, name), name)
                return
            pieces, suffix = _refusing_junk(pieces, name), suffix_of(name)
            start = next(pieces, "")
            pieces = itertools.chain([start], pieces)
            # Excel gives its tab-separated tables the extension .txt.
            is_json = suffix in JSON_SUFFIXES or re.match(r"\s*([\[{]|$)", start)
            if is_json and suffix not in TABLE_SUFFIXES:
                yield from records.from_json(pieces, name, records.AsTyped)
            else:
                yield from self._table_records(records.lines(pieces, name), name, columns, unique)

    def _table_records(
        self, lines: Iterator[str], name: str, columns: Sequence[str], unique: Sequence[str] | None
    ) -> Iterator[Record]:
        first = list(itertools.islice(lines, records.HEADER_LINES))
        headers = [records.find_header(first, column) for column in columns]
        header = min(filter(None, headers), key=lambda header: header.line, default=None)
        if header is None:
            names = "".join(first).strip().partition("\n")[0][:200]
            raise UserError(f'{name} has no column "{columns[0]}": its header is {names}')
        rows = itertools.chain(first[header.line :], lines)
        return records.from_table(
            rows, name, header if unique is None else self._checked(header, name, unique)
        )

    def _checked(self, header: Header, name: str, unique: Sequence[str]) -> Header:
        """The header with a name of its own for each column."""
        for column in unique:
            if [each.casefold() for each in header.columns].count(column.casefold()) > 1:
                raise records.BadRowError(
                    f'{name} has several columns named "{column}": rename one'
                )
        return header.without_repeats()


def _of_text(pieces: Iterable[str], name: str) -> Iterator[Fragment]:
    with _clean_errors(name):
        yield from pieces


def _of_records(found: Iterable[Record], name: str, field: str) -> Iterator[Fragment]:
    """The text in each record's `field`, as one document."""
    with _clean_errors(name):
        for index, (where, record) in enumerate(found):
            if field not in record:
                raise records.missing_field(where, field, record)
            text = record[field]
            if not isinstance(text, str):
                raise UserError(
                    f'in {where}, "{field}" is not text: mend it, or change --text-field'
                )
            try:
                text.encode()
            except UnicodeEncodeError as error:
                half = ascii(text[error.start])
                raise UserError(f"{where} holds {half}, which is half of a character") from error
            if index > 0:
                yield None
            yield text


def all_records(path: Path) -> Iterator[Record]:
    """The records of a JSON or Parquet file, with all their fields."""
    name = str(path)
    with reading(path), path.open("rb") as file, _clean_errors(name):
        pieces = _text_of(file, name, None)
        if pieces is None:
            yield from records.from_parquet(records.open_parquet(file, name), name)
        else:
            yield from records.from_json(pieces, name)
