"""The documents of a file: plain text, JSON, a table or Parquet, compressed or not."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from gpt2._data.files import records
from gpt2._data.files.records import Record
from gpt2._data.files.text import decoded, refusing_junk
from gpt2._io.files import reading
from gpt2.config import DataConfig
from gpt2.errors import UserError

# A piece of a document, or None between two documents.
Fragment = str | None

PLAIN_TEXT = "plain text"
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_PARQUET = re.compile(rb"PAR1[\x00-\x1f]")
_COMPRESSIONS = {
    ".gz": re.compile(rb"\x1f\x8b\x08"),
    ".zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # or a frame to skip
    ".bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    ".xz": re.compile(rb"\xfd7zXZ\x00"),
}


@dataclass(frozen=True)
class Reading:
    """All that decides which documents a file gives."""

    encoding: str | None = None
    field: str = "text"
    is_field_named: bool = False  # whether the user gave --text-field
    separator: str | None = None
    # A run of format 1 goes on reading as it began: tables are plain text, and so on.
    as_in_format_1: bool = False

    @staticmethod
    def of(config: DataConfig) -> "Reading":
        is_named = "text_field" in config.stated or config.text_field != DataConfig.text_field
        return Reading(config.encoding, config.text_field, is_named, config.document_separator)


@dataclass(frozen=True)
class Documents:
    """An opened file."""

    kind: str  # what it is read as, in words
    fragments: Iterator[Fragment]
    notice: str | None = None  # what the user should hear about that


def has_magic(start: bytes) -> bool:
    """Whether a file that starts with these bytes is compressed, or is Parquet."""
    return any(magic.match(start) for magic in (_PARQUET, *_COMPRESSIONS.values()))


def suffix_of(name: str) -> str:
    """The suffix that tells a file's kind: that of a.jsonl.gz is ".jsonl"."""
    # pathlib would take seconds over a folder of many files.
    stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122
    if suffix in (*_COMPRESSIONS, ".zstd", ".gzip"):
        return os.path.splitext(stem)[1]  # noqa: PTH122
    return suffix


def kind_by_name(name: str, how: Reading) -> str:
    """What a file will be read as, if its content holds no surprise."""
    suffix = suffix_of(name)
    if suffix in JSON_SUFFIXES:
        return f'JSON records, field "{how.field}"'
    if suffix in TABLE_SUFFIXES and not how.as_in_format_1:
        return f'a table, column "{how.field}"'
    return f'Parquet, column "{how.field}"' if suffix == ".parquet" else PLAIN_TEXT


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
    try:
        yield
    except (UserError, CancelledError, MemoryError):
        raise
    except Exception as error:  # each decompressor, and Arrow, has errors of its own
        raise UserError(f"cannot read {name} ({error}): copy or download it again") from error


def _text_of(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str] | None:
    """The file's text in pieces, or None if it is Parquet."""
    start = file.read(16)
    file.seek(0)
    if _PARQUET.match(start):
        return None
    if name.lower().endswith(".parquet") and not start.startswith(b"version"):
        raise UserError(f"{name} is not a Parquet file: copy or download it again")
    return decoded(_decompressed(file, start), name, encoding)


def open_documents(file: IO[bytes], name: str, how: Reading) -> Documents:
    """A text file is one document. The other kinds have one for each record."""
    with _clean_errors(name):
        pieces, suffix = _text_of(file, name, how.encoding), suffix_of(name)
        if pieces is None:
            found = records.from_parquet(file, name, how.field)
            return Documents(kind_by_name("a.parquet", how), _of_records(found, name, how))
        if not how.as_in_format_1:
            pieces = refusing_junk(pieces, name)
        if suffix in JSON_SUFFIXES:
            found = records.from_json(pieces, name)
            return Documents(kind_by_name(name, how), _of_records(found, name, how))
        if suffix in TABLE_SUFFIXES and not how.as_in_format_1:
            return _open_table(pieces, name, how)
        if how.is_field_named and not how.as_in_format_1:  # as for the part-00000 that Spark writes
            start = next(pieces, "")
            pieces = itertools.chain([start], pieces)
            if re.match(r'\s*\[?\s*\{\s*"', start):
                found = records.from_json(pieces, name)
                return Documents(kind_by_name("a.json", how), _of_records(found, name, how))
        return Documents(PLAIN_TEXT, _of_text(pieces, name))


def _open_table(pieces: Iterator[str], name: str, how: Reading) -> Documents:
    lines = records.lines(pieces, name)
    first = list(itertools.islice(lines, records.HEADER_LINES))
    header = records.find_header([line[:100_000] for line in first], how.field)
    if header is None:
        columns = re.split(r"\s*[,;\t]\s*", "".join(first).strip().partition("\n")[0][:2000])
        problem = records.missing_field(name, how.field, columns)
        if how.is_field_named:
            raise problem
        warning = f"{problem}. Until then it is read as plain text, with all columns and quotes."
        return Documents(PLAIN_TEXT, _of_text(itertools.chain(first, lines), name), warning)

    if header.columns.count(how.field) > 1:
        raise UserError(f'{name} has several columns named "{how.field}": rename all but one')
    found = records.from_table(itertools.chain(first[header.line :], lines), name, header)
    notice = None
    if any(line.strip(",;\t \n") for line in first[: header.line - 1]):
        notice = f"Line {header.line} of {name} is taken as its header. What is above is left out."
    return Documents(kind_by_name(name, how), _of_records(found, name, how), notice)


def _of_text(pieces: Iterable[str], name: str) -> Iterator[Fragment]:
    with _clean_errors(name):
        yield from pieces


def _of_records(found: Iterable[Record], name: str, how: Reading) -> Iterator[Fragment]:
    with _clean_errors(name):
        for index, (where, record) in enumerate(found):
            if how.field not in record:
                raise records.missing_field(where, how.field, record)
            text = record[how.field]
            if not isinstance(text, str):
                raise UserError(
                    f'in {where}, "{how.field}" is not text: mend it, or change --text-field'
                )
            try:
                text.encode()
            except UnicodeEncodeError as error:
                half = ascii(text[error.start])
                raise UserError(f"{where} holds {half}, which is half of a character") from error
            if index > 0:
                yield None
            yield text


def open_records(
    file: IO[bytes], name: str, encoding: str | None, columns: Sequence[str]
) -> Iterator[Record]:
    """A file's records, with all their fields. A table's header is known by one of `columns`."""
    with _clean_errors(name):
        pieces = _text_of(file, name, encoding)
        if pieces is None:
            yield from records.from_parquet(file, name)
        elif suffix_of(name) not in TABLE_SUFFIXES:
            yield from records.from_json(refusing_junk(pieces, name), name)
        else:
            lines = records.lines(refusing_junk(pieces, name), name)
            first = list(itertools.islice(lines, records.HEADER_LINES))
            starts = [line[:100_000] for line in first]
            found = [header for x in columns if (header := records.find_header(starts, x))]
            if not found:
                names = "".join(starts).strip().partition("\n")[0][:200]
                raise UserError(f'{name} has no column "{columns[0]}": its header is {names}')
            header = min(found, key=lambda header: header.line)
            for column in columns:
                if header.columns.count(column) > 1:
                    raise UserError(f'{name} has several columns named "{column}": rename one')
            yield from records.from_table(
                itertools.chain(first[header.line :], lines), name, header
            )


def all_records(path: Path) -> Iterator[Record]:
    """The records of a JSON or Parquet file, with all their fields."""
    name = str(path)
    with reading(path), path.open("rb") as file, _clean_errors(name):
        pieces = _text_of(file, name, None)
        if pieces is None:
            yield from records.from_parquet(file, name)
        else:
            yield from records.from_json(pieces, name)
