"""A file of answers in JSON Lines, which grows as they are written and outlasts an interruption."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpt2._io import files
from gpt2._settings import as_given
from gpt2.errors import UserError

GENERATED = "generated"


def line_of(record: dict[str, Any]) -> bytes:
    finite = json.loads(json.dumps(record, default=str), parse_constant=lambda nan: None)
    text = json.dumps(finite, ensure_ascii=False)
    return text.encode("utf-8", "backslashreplace") + b"\n"  # which JSON reads back as it was


class AnswerFile:
    """Has a line for each of the first `done` records. `origin` says what makes their answers.

    A hidden file beside it keeps that origin, so that no two models' answers are ever mixed.
    """

    def __init__(
        self, path: Path, records: Sequence[dict[str, Any]], origin: dict[str, Any], overwrite: bool
    ) -> None:
        self._path, self._records, self.done = path, records, 0
        origin_path, size = path.with_name(f".{path.name}.origin"), 0
        if path.exists() and not overwrite:
            size = self._count_answers()
            if self.done and not origin_path.exists():
                raise self._taken(f"answers, and no {origin_path.name} says which model's")
            if self.done:
                earlier, now = files.read_json(origin_path), json.loads(json.dumps(origin))
                if changed := [name for name in now if earlier.get(name) != now[name]]:
                    raise self._taken(f"answers from another {changed[0]}")
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.truncate(size)  # an interruption may have torn the last line
        files.write_bytes(origin_path, files.json_bytes(origin))

    def _taken(self, content: str) -> UserError:
        return UserError(
            f"{self._path} already holds {content}: choose another {as_given('out')}, or replace "
            f"it with {as_given('overwrite', is_switch=True)}"
        )

    def _count_answers(self) -> int:
        """Set `done` to the number of whole lines, and return how many bytes they have."""
        size = 0
        with files.reading(self._path), self._path.open("rb") as file:
            for line in file:
                if self.done == len(self._records):
                    raise self._taken("more lines than there are records")
                start = line_of(self._records[self.done] | {GENERATED: None}).removesuffix(
                    b"null}\n"
                )
                if not start.startswith(line[: len(start)]):
                    raise self._taken(f"something else than these answers, at line {self.done + 1}")
                if line.endswith(b"\n"):
                    self.done, size = self.done + 1, size + len(line)
        return size

    def append(self, answer: str | None) -> None:
        with files.writing(self._path), self._path.open("ab") as file:
            file.write(line_of(self._records[self.done] | {GENERATED: answer}))
        self.done += 1
