"""metrics.jsonl: an object for each update and each validation."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpt2._io.files import nulled, reading, replacing, sync, writing

Record = dict[str, float]

_COUNTS = ("step", "val_tokens")  # these stay integers
_AS_WE_WRITE_IT = re.compile(rb'\{"step": ([0-9]{1,30}),[^{}]*\}\n')


def _line(record: Record) -> bytes:
    return json.dumps(nulled(record)).encode() + b"\n"


def _parse(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError, AttributeError, TypeError, OverflowError, RecursionError):
        stored = json.loads(line)
        if type(stored.get("step")) is not int:
            return None
        record = {key: math.nan if x is None else float(x) for key, x in stored.items()}
        return record | {key: stored[key] for key in _COUNTS if key in stored}
    return None


@dataclass(frozen=True)
class Metrics:
    """The file is only ever read a line at a time, since a long run's has millions."""

    path: Path

    def append(self, record: Record) -> None:
        with writing(self.path), self.path.open("ab", buffering=0) as file:
            size, rest = file.tell(), _line(record)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise

    def write_from(self, offset: int, lines: bytes) -> None:
        """Make this file the same as another, which it equals up to `offset`."""
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(offset)
            file.write(lines)

    def _lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with reading(self.path), self.path.open("rb") as file:
                yield from file

    def __iter__(self) -> Iterator[Record]:
        """The records, with NaN for null. A line that a crash has torn is left out."""
        return filter(None, map(_parse, self._lines()))

    def validations(self) -> list[Record]:
        lines = (line for line in self._lines() if b'"val_loss"' in line)
        return list(filter(None, map(_parse, lines)))

    def keep_until(self, step: int) -> bool:
        """Drop the lines of later steps, or for step 0 all. Returns whether `step` is validated."""
        is_validated = False
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            for line in self._lines() if step > 0 else ():
                if match := _AS_WE_WRITE_IT.fullmatch(
                    line
                ):  # parsing would take five times as long
                    its_step = int(match[1])
                elif record := _parse(line):
                    its_step, line = int(record["step"]), _line(record)
                else:
                    continue
                if its_step <= step:
                    file.write(line)
                    is_validated |= its_step == step and b'"val_loss"' in line
        return is_validated

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)
