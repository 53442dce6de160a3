"""A file as the documents of a run on text: all of it, or one field of each of its records."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from gpt2._data.files.records import (
    JSON,
    PARQUET,
    PLAIN_TEXT,
    TABLE,
    DataFile,
    Record,
    require_whole_characters,
)
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT
from gpt2.errors import UserError

# A piece of a document, or None between two documents.
Fragment = str | None


@dataclass(frozen=True)
class Documents:
    """An opened file's documents, as a stream of fragments."""

    kind: str  # what it is read as, in words
    fragments: Iterator[Fragment]
    notice: str | None = None  # a warning about how the file was interpreted


@dataclass(frozen=True)
class Reading:
    """The settings that decide which documents a file gives."""

    encoding: str | None = None
    field: str = "text"
    is_field_named: bool = False  # whether the user gave --text-field
    separator: str | None = None
    is_resumed: bool = False  # earlier releases read a table with no such column as plain text

    def kind(self, file_format: str) -> str:
        """What a file of this format is read as, in words."""
        if file_format == PLAIN_TEXT:
            return PLAIN_TEXT
        return f'{file_format}, {"field" if file_format == JSON else "column"} "{self.field}"'

    def separator_for(self, documents: Documents) -> str | None:
        """The text that ends a document. In plain text, a spelt-out end-of-text token does."""
        return self.separator or (END_OF_TEXT if documents.kind == PLAIN_TEXT else None)

    def open(self, file: IO[bytes], name: str) -> Documents:
        """A file's documents: one for plain text, and one per record for the other formats."""
        data = DataFile(file, name, self.encoding, may_be_json=self.is_field_named)
        if data.format == PLAIN_TEXT:
            return Documents(PLAIN_TEXT, data.text)
        if data.format == TABLE:
            return self._open_table(data, name)
        found = data.records(None, only=self.field)
        if data.format == PARQUET:
            fields = data.parquet_columns
            if self.field not in fields:
                raise _missing_field(name, self.field, fields)
        else:
            first = list(itertools.islice(found, 1))
            fields, found = list(first[0][1] if first else ()), itertools.chain(first, found)
        return Documents(self.kind(data.format), self._texts(found), self._unused(name, fields))

    def _open_table(self, data: DataFile, name: str) -> Documents:
        header = data.find_header([self.field])
        if header is None:
            columns = re.split(r"\s*[,;\t]\s*", data.first_line[:2000])
            if self.is_resumed and not self.is_field_named:
                return Documents(PLAIN_TEXT, data.text)
            if not "".join(data.first_lines[1:]).strip():
                raise UserError(f"{name} is empty, or has no row below its header")
            problem = _missing_field(name, self.field, columns)
            raise UserError(f"{problem}. To read all of it as plain text, end its name in .txt")

        if header.columns.count(self.field) > 1:
            raise UserError(f'{name} has several columns named "{self.field}": rename all but one')
        notices = [self._unused(name, header.columns)]
        if any(line.strip(",;\t \n") for line in data.first_lines[: header.line - 1]):
            notices.append(
                f"Line {header.line} of {name} is taken as its header. What is above is left out."
            )
        fragments = self._texts(data.records(header))
        return Documents(self.kind(TABLE), fragments, " ".join(filter(None, notices)) or None)

    def _unused(self, name: str, fields: Collection[str]) -> str | None:
        """A notice that names the fields beside the text."""
        others = [f'"{field[:40]}"' for field in fields if field and field != self.field]
        if not others or self.field not in fields:
            return None
        return f'Only the "{self.field}" of {name} is read, and not its {", ".join(others[:30])}.'

    def _texts(self, found: Iterable[Record]) -> Iterator[Fragment]:
        """The text in each record's field, as one document."""
        field = self.field
        for index, (where, record) in enumerate(found):
            if field not in record:
                raise _missing_field(where, field, record)
            text = record[field]
            if not isinstance(text, str):
                raise UserError(
                    f'in {where}, "{field}" is not text: mend it, or change --text-field'
                )
            require_whole_characters(text, where)
            if index > 0:
                yield None
            yield text


def _missing_field(where: str, field: str, fields: Iterable[str]) -> UserError:
    """The error for a record that lacks `field`, listing the `fields` that it has."""
    listed = ", ".join(name.strip('"')[:40] for name in itertools.islice(fields, 12)) or "none"
    return UserError(
        f'{where} has no "{field}": name one with --text-field (it has {listed}), or two with '
        "--prompt-field and --completion-field"
    )
