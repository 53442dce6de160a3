"""Reading a data file, compressed or not: plain text, or the records of JSON, a table or Parquet.

Everything is streamed, so memory does not grow with the file. `DataFile` tells the formats apart.
"""

import contextlib
import csv
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from importlib import import_module
from typing import IO, Any

from gpt2._io.files import refuse_lfs_pointer
from gpt2._io.text import decoded
from gpt2.errors import UserError, require_library

Record = tuple[str, dict[str, Any]]  # its place, as in "line 3 of a.jsonl", and its fields

PLAIN_TEXT, JSON, TABLE, PARQUET = "plain text", "JSON records", "a table", "Parquet"
_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON)
_FORMATS |= {".csv": TABLE, ".tsv": TABLE, ".parquet": PARQUET}
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')  # for a file with no suffix, like Spark's part-00000
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)
_PARQUET = re.compile(rb"PAR1[\x00-\x1f]")
_COMPRESSIONS = {
    ".gz": re.compile(rb"\x1f\x8b\x08"),
    ".zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # or a skippable frame
    ".bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    ".xz": re.compile(rb"\xfd7zXZ\x00"),
}

MAX_RECORD_CHARACTERS = 1 << 26
_HEADER_LINES = 10  # a table's header may follow a title, a note or empty lines
_DELIMITERS = (",", ";", "\t")
_BETWEEN_VALUES = re.compile(r"[ \n\t\ufeff]*")


class Row(dict[str, Any]):
    """The fields of a table's record. All are strings, so a list can only be spelled out."""


class Padded(dict[str, Any]):
    """A row of Parquet, in which each object has null for the keys of all others in its column."""


class AsTyped(float):
    """A number that remembers how it was written, so that the answer 19.90 is not 19.9."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Header:
    """The line that names a table's columns."""

    line: int  # counted from 1
    delimiter: str
    columns: list[str]
    is_spaced: bool  # whether a space follows each delimiter, as people type them

    def without_repeats(self) -> "Header":
        """A name that comes again gets its column's number, so that a record keeps every cell."""
        names: dict[str, None] = {}
        for number, name in enumerate(self.columns, 1):
            while name in names:
                name = f"{name} (column {number})".lstrip()
            names[name] = None
        return replace(self, columns=list(names))


class BadRowError(UserError):
    """A table has the expected columns, but its header or one of its rows cannot be used."""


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


def _text_in(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """A file's text, in pieces. Refuses a server's login page or a long run of zero bytes."""
    is_download = "://" in name and not re.search(r"\.(x?html?|php|aspx?)$", name, re.IGNORECASE)
    seen = 0
    with _clean_errors(name):
        for piece in decoded(file, name, encoding):
            if not seen and is_download and _WEB_PAGE.match(piece):
                raise UserError(
                    f"{name} answered with a web page, such as one to sign in, and not with the "
                    "file. Use the address of the raw file; to train on the page itself, save it "
                    "first"
                )
            if (at := piece.find("\0" * 64)) >= 0:
                raise UserError(
                    f"{name} has a run of zero bytes at character {seen + at:,}, as a broken copy "
                    "leaves: copy or download it again, or remove them"
                )
            seen += len(piece)
            yield piece


def require_whole_characters(text: str, where: str) -> None:
    """Refuse half of a surrogate pair, which JSON can spell and no tokenizer can read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UserError(f"{where} holds {half}, which is half of a character") from error


def format_by_name(name: str) -> str:
    return _FORMATS.get(suffix_of(name), PLAIN_TEXT)


class DataFile:
    """An opened file. Its `format` follows from its name, or else from how it starts.

    Text that starts like JSON counts as that only if it `may_be_json`. Each format but Parquet has
    `text`, which yields all of the file in pieces.
    """

    def __init__(self, file: IO[bytes], name: str, encoding: str | None, may_be_json: bool) -> None:
        self.name, self.format = name, format_by_name(name)
        self.first_lines: list[str] = []  # among which `find_header` has looked
        with _clean_errors(name):
            start = file.read(64)
            file.seek(0)
            refuse_lfs_pointer(name, start)
            if _PARQUET.match(start):
                require_library(f"{name} is Parquet, which", "pyarrow")
                from pyarrow.parquet import ParquetFile

                self.format = PARQUET
                self._parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                self.parquet_columns: list[str] = self._parquet.schema_arrow.names
                return
            if self.format == PARQUET:
                raise UserError(f"{name} is not a Parquet file: copy or download it again")
            self.text = _text_in(_decompressed(file, start), name, encoding)
            if self.format == PLAIN_TEXT and may_be_json:
                first = next(self.text, "")
                self.text = itertools.chain([first], self.text)
                self.format = JSON if _JSON_START.match(first) else PLAIN_TEXT

    def find_header(self, columns: Sequence[str]) -> Header | None:
        """The first line that names one of `columns`, if the text is read as a table."""
        rest = lines(self.text, self.name)
        self.first_lines = list(itertools.islice(rest, _HEADER_LINES))
        self.text = itertools.chain(self.first_lines, rest)
        headers = [_header_with(column, self.first_lines) for column in columns]
        return min(filter(None, headers), key=lambda header: header.line, default=None)

    @property
    def first_line(self) -> str:
        """The first line with any text, for a message about a table that has no such header."""
        return "".join(self.first_lines).strip().partition("\n")[0]

    def records(self, header: Header | None, only: str | None = None) -> Iterator[Record]:
        """The records. A table needs its `header`. Asking for `only` one field is faster."""
        with _clean_errors(self.name):
            if self.format == PARQUET:
                columns = [only] if only else None
                batches = self._parquet.iter_batches(128, columns=columns, use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield f"row {number:,} of {self.name}", Padded(row)
            elif header is not None:
                yield from _from_table(self.text, self.name, header)
            else:
                yield from _from_json(self.text, self.name, float if only else AsTyped)


def read_records(
    file: IO[bytes],
    name: str,
    encoding: str | None = None,
    columns: Sequence[str] = (),
    unique: Sequence[str] | None = None,
) -> Iterator[Record]:
    """A file's records with all their fields. It may be a table only if there are `columns`.

    A table's header must name one of those. Of two columns with one name the last counts, unless
    there is a list of names that must be `unique`: other repeats then get names of their own.
    """
    data, header = DataFile(file, name, encoding, may_be_json=True), None
    if columns and data.format in (TABLE, PLAIN_TEXT):  # Excel's tab-separated tables end in .txt
        header = data.find_header(columns)
        if header is None and data.first_line:
            found = data.first_line[:200]
            raise UserError(f'{name} has no column "{columns[0]}": its header is {found}')
    if header is not None and unique is not None:
        for column in unique:
            if [each.casefold() for each in header.columns].count(column.casefold()) > 1:
                raise BadRowError(f'{name} has several columns named "{column}": rename one')
        header = header.without_repeats()
    return data.records(header)


def lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    """Split a text into lines, keeping their ends. Only "\\n" ends one, and not U+2028 or such."""
    count, open_line, length = 0, list[str](), 0
    for piece in pieces:
        first, *others = piece.split("\n")
        open_line.append(first)
        length += len(first)
        if length > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"line {count + 1:,} of {name} is past the limit of {MAX_RECORD_CHARACTERS:,} "
                "characters for one record"
            )
        for other in others:
            count += 1
            yield "".join(open_line) + "\n"
            open_line, length = [other], len(other)
    yield "".join(open_line)


def _from_json(pieces: Iterable[str], name: str, number: type[float]) -> Iterator[Record]:
    """The records of JSON Lines, of a JSON array, or of objects that span several lines."""
    pieces, start = iter(pieces), ""
    while len(start.lstrip()) < 2 and (piece := next(pieces, None)) is not None:
        start += piece
    text = itertools.chain([start], pieces)
    decoder = json.JSONDecoder(parse_float=number)
    if start.lstrip().startswith(("[", "{\n")):
        return _from_json_values(text, name, decoder)
    return _from_json_lines(text, name, decoder)


def _from_json_lines(
    pieces: Iterable[str], name: str, decoder: json.JSONDecoder
) -> Iterator[Record]:
    for number, line in enumerate(lines(pieces, name), 1):
        line = line.lstrip("\ufeff")  # files that were joined keep their byte-order marks
        if not line or line.isspace():
            continue
        where = f"line {number:,} of {name}"
        try:
            record = decoder.decode(line.rstrip("\n"))
        except (ValueError, RecursionError) as error:
            cause = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
            raise UserError(
                f"{where} is not JSON ({cause}): JSON Lines has one whole object on each line"
            ) from error
        if not isinstance(record, dict):
            raise UserError(
                f"{where} holds a {type(record).__name__}: JSON Lines has one object on each line"
            )
        yield where, record


class _JsonText:
    """A window on a long JSON text, from which Python's decoder takes one value at a time."""

    def __init__(self, pieces: Iterable[str], name: str, decoder: json.JSONDecoder) -> None:
        self._pieces, self._name, self._decoder = iter(pieces), name, decoder
        self._text, self._at = "", 0
        self.line = 1  # the line that `_at` is in

    def _read_more(self) -> bool:
        """Double the unread part of the window. Returns False at the end of the text."""
        parts = [self._text[self._at :]]
        added = 0
        while added <= len(parts[0]) and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            added += len(piece)
        self._text, self._at = "".join(parts), 0
        return added > 0

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _BETWEEN_VALUES.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:  # perhaps only because the window ends too soon
                line = self.line + self._text.count("\n", self._at, error.pos)
                is_too_long = len(self._text) - self._at > MAX_RECORD_CHARACTERS
                if is_too_long or not self._read_more():
                    limit = f", or a record is over {MAX_RECORD_CHARACTERS:,} characters long"
                    raise UserError(
                        f"line {line:,} of {self._name} is not JSON ({error.msg})"
                        + (limit if is_too_long else "")
                    ) from error
            else:
                self._move_to(end)
                return value


def _from_json_values(
    pieces: Iterable[str], name: str, decoder: json.JSONDecoder
) -> Iterator[Record]:
    """The records of JSON that is not one object per line."""
    text, numbers = _JsonText(pieces, name, decoder), itertools.count(1)

    def next_record() -> Record:
        text.peek()
        where = f"record {next(numbers):,} of {name} (line {text.line:,})"
        value = text.value()
        if isinstance(value, str):  # an array of texts
            return where, {"text": value}
        if not isinstance(value, dict):
            raise UserError(f"{where} is a {type(value).__name__}, and should be an object")
        return where, value

    while text.peek():
        if not text.take("["):
            yield next_record()
        elif not text.take("]"):
            yield next_record()
            while text.take(","):
                yield next_record()
            if not text.take("]"):
                raise UserError(
                    f"line {text.line:,} of {name} lacks a comma or a ]: the file may be cut off"
                )


def _header_with(field: str, first_lines: list[str]) -> Header | None:
    """The first line in which some delimiter gives a column named `field`, in any case."""
    for number, line in enumerate(first_lines, 1):
        for delimiter in _DELIMITERS:
            is_spaced = line.count(delimiter) == line.count(f"{delimiter} ") > 0
            reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=is_spaced)
            row = next(reader, [])
            cells = [cell.strip() for cell in row]
            if field not in cells:
                cells = [field if cell.casefold() == field.casefold() else cell for cell in cells]
            if field in cells:
                # A table of one column needs no quotes around its commas or its semicolons.
                return Header(number, delimiter if len(cells) > 1 else "\x1f", cells, is_spaced)
    return None


def _from_table(all_lines: Iterable[str], name: str, header: Header) -> Iterator[Record]:
    """The records of a CSV or TSV file."""
    rows = itertools.islice(all_lines, header.line, None)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    reader = csv.reader(
        rows, delimiter=header.delimiter, strict=True, skipinitialspace=header.is_spaced
    )
    width = len(header.columns)
    while True:
        where = f"line {header.line + reader.line_num + 1:,} of {name}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise BadRowError(
                f"{where} starts a row with a stray quote ({error}). A cell that starts with a "
                'quote must end with one, and write each quote inside it as ""'
            ) from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells[width:]):
            raise BadRowError(
                f"{where} has {len(cells)} cells, and the header {width}: a cell that holds "
                f"{header.delimiter!r} must stand in quotes"
            )
        if any(cell.strip() for cell in cells):
            yield where, Row(zip(header.columns, cells, strict=False))
