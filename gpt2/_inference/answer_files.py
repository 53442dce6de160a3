"""Files of records with a model's answers: JSON Lines, or a table if the name says so."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from gpt2._data.files.records import AsTyped
from gpt2._inference.loaded_model import Answer, Writer
from gpt2._io import files
from gpt2._settings import as_given
from gpt2.errors import UserError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NOT_WRITTEN = (".xls", ".xlsx", ".ods", ".parquet", ".gz", ".zst", ".zip")
_FORMULA = re.compile(r"\s*[=+@-](?![0-9.]*$)|[\t\r]")  # how one starts, for a spreadsheet


def fields_for(model: Writer) -> list[str]:
    """The names of an `Answer`'s parts in a file."""
    if model.conventions.labels:
        return ["generated", "finish_reason", "confidence"]
    return ["generated", "finish_reason"]


def _as_json(value: Any) -> str:
    """Like `json.dumps`, but a number stays as its file had it, and NaN becomes null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(k))}: {_as_json(x)}" for k, x in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, AsTyped):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_cell(value: Any) -> str:
    """A value as text that a spreadsheet does not compute."""
    text = value if isinstance(value, str) else _as_json(value).removeprefix("null")
    return f"'{text}" if _FORMULA.match(text) else text


class Lines:
    """Writes a record and the `added` fields as a line of the file at `path`."""

    def __init__(self, path: Path, records: Sequence[dict[str, Any]], added: list[str]) -> None:
        if path.suffix.lower() in _NOT_WRITTEN:
            raise UserError(f"the name {path} should end in .jsonl, .csv or .tsv")
        self._delimiter = _DELIMITERS.get(path.suffix.lower())
        own = {name: None for record in records for name in record if name not in added}
        self._columns, self._added = list(own), added
        # Excel takes a table for UTF-8 only if it has a byte-order mark.
        self.header = codecs.BOM_UTF8 + self._row([*own, *added]) if self._delimiter else b""

    def _row(self, values: list[Any]) -> bytes:
        csv.writer(row := io.StringIO(), delimiter=self._delimiter or "").writerow(
            map(_as_cell, values)
        )
        return row.getvalue().encode("utf-8", "backslashreplace")

    def of(self, record: dict[str, Any], added: list[Any]) -> bytes:
        if self._delimiter:
            return self._row([*map(record.get, self._columns), *added])
        whole = record | dict(zip(self._added, added, strict=False))
        return _as_json(whole).encode("utf-8", "backslashreplace") + b"\n"  # JSON reads that back

    def start_of(self, record: dict[str, Any]) -> bytes:
        """How a record's line starts, whatever its answer."""
        return self.of(record, [None]).removesuffix(b"\r\n" if self._delimiter else b"null}\n")

    def read(self, file: IO[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Each record's line, and whether it is whole. A quoted cell may hold line ends."""
        line = b""
        for part in file:
            line += part
            if line.endswith(b"\n") and not (self._delimiter and line.count(b'"') % 2):
                yield line, True
                line = b""
        if line:
            yield line, False


class AnswerFile:
    """The file that `gpt2 generate` writes. It grows with the answers, and a later call goes on.

    It has a line for each of the first `done` records. `origin` says what makes their answers. A
    hidden file beside it keeps that origin, so that no two models' answers are ever mixed.
    """

    def __init__(
        self,
        path: Path,
        records: Sequence[dict[str, Any]],
        added: list[str],
        origin: dict[str, Any],
        overwrite: bool,
    ) -> None:
        self._path, self._records, self.done = path, records, 0
        self._lines, self._added = Lines(path, records, added), added
        origin_path, size = path.with_name(f".{path.name}.origin"), 0
        if path.exists() and not overwrite:
            size = self._count_answers()
            if self.done and not origin_path.exists():
                raise self._taken(f"answers, and no {origin_path.name} says which model's")
            if self.done:
                earlier, now = files.read_json(origin_path), json.loads(json.dumps(origin))
                if changed := [name for name in earlier if earlier[name] != now.get(name)]:
                    raise self._taken(f"answers from another {changed[0]}")
        with files.writing(path), path.open("ab") as file:
            file.truncate(size if self.done else 0)  # an interruption may have torn the last line
            file.write(b"" if self.done else self._lines.header)
        files.write_bytes(origin_path, files.json_bytes(origin))

    def _taken(self, content: str) -> UserError:
        return UserError(
            f"{self._path} already holds {content}: choose another {as_given('out')}, or replace "
            f"it with {as_given('overwrite', is_switch=True)}"
        )

    def _count_answers(self) -> int:
        """Set `done` to the number of whole lines, and return where they end."""
        size = len(self._lines.header)
        with files.reading(self._path), self._path.open("rb") as file:
            if not self._lines.header.startswith(file.read(size)):
                raise self._taken("something else than these answers")
            for line, is_whole in self._lines.read(file):
                if self.done == len(self._records):
                    raise self._taken("more lines than there are records")
                start = self._lines.start_of(self._records[self.done])
                if not start.startswith(line[: len(start)]):
                    raise self._taken(f"something else than these answers, at line {self.done + 1}")
                if is_whole:
                    self.done, size = self.done + 1, size + len(line)
        return size

    def append(self, answer: Answer | None) -> None:
        with files.writing(self._path), self._path.open("ab") as file:
            values = list(answer or [None] * 3)[: len(self._added)]
            file.write(self._lines.of(self._records[self.done], values))
        self.done += 1
