"""Which of a run's validations was its best."""

import math
from collections import Counter
from collections.abc import Iterable

from gpt2._formats.metrics import Record


class Validations:
    """The validation records after step 0, in order."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records: list[Record] = []
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if record["step"] > 0:
            self._records.append(record)

    def comparable(self) -> list[Record]:
        """Those that scored the usual number of tokens. A run's last one may score more."""
        counts = Counter(record.get("val_tokens") for record in reversed(self._records))
        usual = max(counts, key=counts.__getitem__, default=None)
        return [record for record in self._records if record.get("val_tokens") == usual]

    def best_first(self) -> list[Record]:
        finite = [record for record in self.comparable() if math.isfinite(record["val_loss"])]
        return sorted(finite, key=lambda record: record["val_loss"])

    @property
    def best_step(self) -> int:
        """0 if there is none yet."""
        return next((int(record["step"]) for record in self.best_first()), 0)

    @property
    def since_best(self) -> int:
        best_step = self.best_step
        return sum(record["step"] > best_step for record in self.comparable())
