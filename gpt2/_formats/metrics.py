"""metrics.jsonl, which has one JSON object for each step and each validation."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpt2._io.files import nulled, reading, replacing, sync, writing

Record = dict[str, float]

IS_NEW = "new_validation"  # 1 in the first validation on other data than the earlier ones had
_COUNTS = ("step", "val_tokens", "val_examples", "val_pairs", IS_NEW)  # these stay integers
_OWN_LINE = re.compile(rb'\{"step": ([0-9]{1,30}),[^{}]*\}\n')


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
    """A run's metrics.jsonl. It is only read a line at a time, since it may have millions."""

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
        """Replace everything from byte `offset` on with `lines`."""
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
                if match := _OWN_LINE.fullmatch(line):  # five times as fast as parsing
                    its_step = int(match[1])
                elif record := _parse(line):
                    its_step, line = int(record["step"]), _line(record)
                else:
                    continue
                # A checkpoint is from before any change of the validation data at its own step.
                if its_step < step or (its_step == step and IS_NEW.encode() not in line):
                    file.write(line)
                    is_validated |= its_step == step and b'"val_loss"' in line
        return is_validated

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)


class Validations:
    """A run's validation records after step 0, and since its validation data last changed."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records: list[Record] = []
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if record.get(IS_NEW):
            self.records.clear()
        if record["step"] > 0:
            self.records.append(record)

    def comparable(self) -> list[Record]:
        """The records that scored the usual number of tokens. A run's last may score more."""
        counts = Counter(x["val_tokens"] for x in reversed(self.records) if "val_tokens" in x)
        usual = max(counts, key=counts.__getitem__, default=None)
        return [record for record in self.records if record.get("val_tokens", usual) == usual]

    def best_first(self) -> list[Record]:
        finite = [record for record in self.comparable() if math.isfinite(record["val_loss"])]
        return sorted(finite, key=lambda record: record["val_loss"])

    @property
    def best_step(self) -> int:
        """The step with the lowest validation loss, or 0 if there is none yet."""
        return next((int(record["step"]) for record in self.best_first()), 0)

    @property
    def since_best(self) -> int:
        """How many validations have followed the best one."""
        best_step = self.best_step
        return sum(record["step"] > best_step for record in self.comparable())
