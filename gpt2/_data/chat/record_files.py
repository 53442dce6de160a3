"""From the patterns of `--data` to records, and the kind of data that those are.

An `Account` then notes all in the records that the model will not see, or not as it stands.
"""

import dataclasses
import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from gpt2._data.chat import conversations
from gpt2._data.chat.conversations import PAIR, USUAL_FORMS, Form
from gpt2._data.files import datasets, locations, records
from gpt2._data.files.documents import Reading
from gpt2._data.files.locations import Location, counted, describe, name_of
from gpt2._data.files.records import BadRowError, Record
from gpt2._data.tokens.opener import Opener
from gpt2._io import http
from gpt2.config import DataConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


DataKind = Literal["text", "examples", "pairs"]  # token ids count as text


def _expand(pattern: str, config: DataConfig) -> tuple[list[Location], list[Location]]:
    """A pattern's files of records, and any other text files in its folder."""
    expand = locations.expand_remote if locations.is_remote(pattern) else locations.expand_local
    found = expand(pattern)
    if not found.in_folder:
        return list(found.locations), []
    tables, others = list[Location](), list[Location]()
    for location in found.locations:
        if locations.is_text_to_train_on(location, None, config.encoding):
            (tables if locations.holds_records(name_of(location)) else others).append(location)
    return tables, others


def files_of(pattern: str, opener: Opener) -> Iterator[tuple[Path, str, str]]:
    """Yield each file's local path, its name and its split. Remote ones are downloaded."""
    found, others = _expand(pattern, opener.config)
    if others:
        names = describe([name_of(location) for location in others])
        log.warning("Leaving out what holds no records: %s.", names)
    splits = locations.splits_of(found, are_tokens=False)
    for location, split in zip(found, splits, strict=True):
        if split == "test":
            log.warning("Leaving out the test split: %s.", name_of(location))
        else:
            path = location if isinstance(location, Path) else opener.download(location)
            yield path, name_of(location), split


def records_in(
    file: IO[bytes], name: str, config: DataConfig, forms: Sequence[Form], is_resumed: bool = False
) -> Iterator[Record]:
    """A file's records. A table's header is the line that names a column of one of the forms.

    Only a new run refuses a column that comes twice, since earlier releases took such tables.
    """
    columns = [form.fields[0] for form in forms]
    wanted = [field for form in forms for field in form.fields if field]
    unique = None if is_resumed else [*wanted, *conversations.FURTHER_FIELDS]
    return records.read_records(file, name, config.encoding, columns, unique)


def required_form(record: Record, forms: Sequence[Form], needs_answer: bool = True) -> Form:
    where, fields = record
    if form := conversations.form_of(fields, forms, needs_answer):
        return form
    wanted = " or ".join(map(str, forms[: len(USUAL_FORMS)]))
    present = ", ".join(key[:40] for key in list(fields)[:12]) or "none"
    remedy = "two with --prompt-field and --completion-field"
    if not needs_answer:
        remedy = "one with --prompt-field"
    advice = "" if forms[0] == PAIR else f": name {remedy}"
    raise UserError(f"{where} has no {wanted}. Its fields are {present}{advice}")


def kind_of(patterns: Sequence[str], config: DataConfig) -> DataKind:
    """What the data is, by the flags or else by its first record."""
    if config.completion_field:
        return "examples"
    is_told = bool(config.prompt_field) or config.loss_on == "answers"  # that it is not text
    if Reading.of(config).is_field_named:
        return "examples" if is_told else "text"
    forms = conversations.forms_for(config)
    wanted = [PAIR] if is_told else [PAIR, *USUAL_FORMS]
    name, record = first_record(patterns, config, wanted, bool(config.prompt_field))
    if conversations.form_of(record, [PAIR]):
        if conversations.is_only_a_pair(record, forms):
            return "pairs"
        log.info("%s also has chosen and rejected answers. --dpo-beta 0.1 trains on those.", name)
    if is_told:
        return "examples"
    # A table with other columns trains as plain text, with a notice that gives the flags.
    is_table = records.format_by_name(name) == records.TABLE
    form = conversations.form_of(record, USUAL_FORMS if is_table else forms)
    if form is not None and conversations.has_field(record, "text") and not config.loss_on:
        log.info(
            'The "text" of %s is read as it stands. With --loss-on answers, its other fields are '
            "read as %s.",
            name,
            form,
        )
        return "text"
    return "text" if form is None else "examples"


def with_columns_of_run(
    config: DataConfig, settings: dict[str, Any], patterns: Sequence[str]
) -> DataConfig:
    """The config with the fields that a run was given, if it names none and the data has those."""
    if config.prompt_field or config.completion_field or Reading.of(config).is_field_named:
        return config
    for names in (("prompt_field", "completion_field"), ("text_field",)):
        columns = {name: settings.get(name) or getattr(config, name) for name in names}
        if all(value == getattr(config, name) for name, value in columns.items()):
            continue
        wanted = columns[names[0]] or "prompt"
        _, record = first_record(patterns, config, [Form((wanted,))], of_any_file=True)
        if conversations.has_field(record, wanted):
            log.info("Reading the run's own fields: %s.", ", ".join(filter(None, columns.values())))
            return dataclasses.replace(config, **columns)
    return config


def _give_up(seconds: float) -> None:
    """A `Pause` that refuses to wait, so that a remote file is tried only once."""
    if seconds:
        raise UserError("the server does not answer")


def first_record(
    patterns: Sequence[str], config: DataConfig, forms: Sequence[Form], of_any_file: bool = False
) -> Record:
    """The first file's name and its first record, which is empty if there is none."""
    if not patterns or patterns[0] in datasets.NAMES:
        return "", {}
    try:
        found, _ = _expand(patterns[0], config)
        if not found or not (of_any_file or locations.holds_records(name_of(found[0]))):
            return "", {}
        if isinstance(location := found[0], Path):
            file: IO[bytes] = location.open("rb")
        else:
            file = io.BufferedReader(http.RemoteFile(location, _give_up))
        with file:
            name = name_of(location)
            _, record = next(records_in(file, name, config, forms), ("", {}))
    except BadRowError:  # as text, the whole table might silently be read as one document
        raise
    except (UserError, OSError):  # opening it in earnest will report the problem
        return "", {}
    return name, record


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
