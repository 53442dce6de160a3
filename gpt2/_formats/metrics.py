"""metrics.jsonl: an object for each update and each validation."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpt2._io.files import nulled, reading, replacing, sync, writing

Record = dict[str, float]


def _line(record: Record) -> bytes:
    return json.dumps(nulled(record)).encode() + b"\n"


def _parse(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError, AttributeError, TypeError, OverflowError, RecursionError):
        stored = json.loads(line)
        record = {key: math.nan if x is None else float(x) for key, x in stored.items()}
        if type(stored.get("step")) is int:
            return record | {"step": stored["step"]}
    return None


@dataclass(frozen=True)
class Metrics:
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

    def __iter__(self) -> Iterator[Record]:
        """With NaN for null. A line that a crash has torn is left out."""
        if self.path.exists():
            with reading(self.path), self.path.open("rb") as file:
                yield from filter(None, map(_parse, file))

    def replace(self, records: Iterable[Record]) -> None:
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            file.writelines(map(_line, records))

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)
