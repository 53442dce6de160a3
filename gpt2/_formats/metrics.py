"""metrics.jsonl, which has one JSON object for each step and each validation."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpt2._io.files import nulled, reading, replacing, writing

Record = dict[str, float]

IS_NEW = "new_validation"  # 1 in the first validation on other data than the earlier ones had
_COUNTS = (
    "step",
    "val_tokens",
    "usual_val_tokens",
    "val_examples",
    "val_pairs",
    IS_NEW,
)  # these stay integers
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


def beats(first: Record, second: Record) -> bool:
    """Whether one validation is better than another by more than noise.

    Noise is half a percent of the loss, and more for fewer than 10,000 tokens. A model that answers
    fewer questions exactly is never the better one: its lower loss only shows that it is less sure.
    """
    noise = max(0.005, 0.5 / math.sqrt(first.get("val_tokens") or 10_000))
    is_lower = math.isfinite(first["val_loss"]) and not second["val_loss"] <= first["val_loss"] * (
        1 + noise
    )
    return is_lower and first.get("exact_match", 0) >= second.get("exact_match", 0)


class Validations:
    """A run's validation records since its validation data last changed."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records: list[Record] = []
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if record.get(IS_NEW):
            self.records.clear()
        if "usual_val_loss" in record:  # a run's last validation scores more than the others too
            usual = {"val_loss": record["usual_val_loss"], "val_tokens": record["usual_val_tokens"]}
            record = record | usual
        self.records.append(record)

    def comparable(self) -> list[Record]:
        """The records that scored the usual tokens. The last of an earlier release's may not."""
        usual = self.records[0].get("val_tokens") if self.records else None
        return [x for x in self.records if usual in (None, x.get("val_tokens", usual))]

    def best(self, steps: Container[float]) -> Record | None:
        """The record with the lowest loss, among those of these steps."""
        found = [
            x for x in self.comparable() if x["step"] in steps and math.isfinite(x["val_loss"])
        ]
        return min(found, key=lambda record: record["val_loss"], default=None)

    @property
    def since_best(self) -> int:
        """How many validations have followed the best one after step 0."""
        best = self.best(range(1, sys.maxsize))
        return sum(x["step"] > (best["step"] if best else 0) for x in self.comparable())
