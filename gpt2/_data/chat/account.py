"""An account of all in a file's records that the model will not see, or not as it stands."""

import logging
from collections import Counter
from collections.abc import Iterable

from gpt2._data.tokens.summary import counted
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_MOST_FAULTY = 0.1  # with a larger share of empty records, the wrong field is probably being read
_MOST_NAMED = 30  # of the unused fields


class Account:
    """Counts things that are left out, and says each of them once, with its first place."""

    def __init__(self, name: str) -> None:
        self._name, self._records = name, 0
        self._unused, self._notes, self._faults = Counter[str](), Counter[str](), 0
        self._first_places: dict[str, str] = {}
        self._first_fault = ""

    def add_record(self, unused_fields: Iterable[str]) -> None:
        self._records += 1
        self._unused.update(unused_fields)

    def note(self, sentence: str, where: str) -> None:
        self._notes[sentence] += 1
        self._first_places.setdefault(sentence, where)

    def leave_out(self, reason: str, where: str, is_fault: bool = False) -> None:
        self.note(f"Leaving out each record in which {reason}", where)
        if is_fault:
            self._faults += 1
            self._first_fault = self._first_fault or f"in {where}, {reason}"

    def report(self) -> None:
        """Log the account. Raises UserError if too many records are faulty."""
        if self._faults > _MOST_FAULTY * self._records:
            raise UserError(
                f"{self._first_fault}. {self._faults:,} of the {counted(self._records, 'record')} "
                "have such a fault, and at most a tenth are left out: mend or remove them"
            )
        if self._unused:
            named = self._unused.most_common(_MOST_NAMED)
            fields = [f'"{name[:40]}" ({counted(count, "record")})' for name, count in named]
            if more := len(self._unused) - len(named):
                fields.append(f"and {more:,} more")
            log.warning("These fields of %s are not used: %s.", self._name, ", ".join(fields))
        for sentence, count in self._notes.most_common(_MOST_NAMED):
            share = f"{count:,} of {counted(self._records, 'record')}"
            log.warning("%s: %s, first at %s.", sentence, share, self._first_places[sentence])
