"""The records of a table or a JSON file, one at a time and in bounded memory."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from gpt2._extras import require_library
from gpt2.errors import UserError

Record = tuple[str, dict[str, Any]]  # its place, as in "line 3 of a.jsonl", and its fields

MAX_RECORD_CHARACTERS = 1 << 26
HEADER_LINES = 10  # a table's header may follow a title, a note or empty lines
_DELIMITERS = (",", ";", "\t")
_BETWEEN_VALUES = re.compile(r"[ \n\t\ufeff]*")
# Common names for the two fields. A table with these trains as plain text unless they are named.
QUESTIONS_AND_ANSWERS = (
    ("question", "answer"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
)

Number = Callable[[str], float]  # parses a number with a point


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


def from_json(pieces: Iterable[str], name: str, number: Number = float) -> Iterator[Record]:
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


def find_header(first_lines: list[str], field: str) -> Header | None:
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


class BadRowError(UserError):
    """A table has the expected columns, but its header or one of its rows cannot be used."""


def from_table(rows: Iterable[str], name: str, header: Header) -> Iterator[Record]:
    """The records of a CSV or TSV file. `rows` has the lines after the header."""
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


def open_parquet(file: IO[bytes], name: str) -> Any:
    require_library(f"{name} is Parquet, which", "pyarrow")
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def from_parquet(table: Any, name: str, field: str | None = None) -> Iterator[Record]:
    """The rows of an opened Parquet file. With a `field`, only that column is read."""
    if field and field not in table.schema_arrow.names:
        raise missing_field(name, field, table.schema_arrow.names)
    batches = table.iter_batches(128, columns=[field] if field else None, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"row {number:,} of {name}", Padded(row)


def missing_field(where: str, field: str, fields: Iterable[str]) -> UserError:
    """The error for a record that lacks `field`, listing the `fields` that it has."""
    fields = [name.strip('"') for name in itertools.islice(fields, 12)]
    listed = ", ".join(name[:40] for name in fields) or "none"
    remedy = "two with --prompt-field and --completion-field"
    for question, answer in QUESTIONS_AND_ANSWERS:
        if {question, answer} <= set(map(str.casefold, fields)):
            remedy = f"learn the answers with --prompt-field {question} --completion-field {answer}"
    return UserError(
        f'{where} has no "{field}": name one with --text-field (it has {listed}), or {remedy}'
    )
