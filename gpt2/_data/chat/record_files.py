"""From the patterns of `--data` to records, and the kind of data that those are.

An `Account` then notes all in the records that the model will not see, or not as it stands.
"""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Literal

from gpt2._data.chat import conversations
from gpt2._data.chat.conversations import PAIR, USUAL_FORMS, Form
from gpt2._data.files import datasets, locations, records
from gpt2._data.files.locations import counted, describe
from gpt2._data.files.records import BadRowError, Record
from gpt2._data.tokens.corpus import SourceFile
from gpt2._data.tokens.opener import Opener
from gpt2._io.background import Progress
from gpt2.errors import UserError

log = logging.getLogger(__name__)


_MOST_BYTES = 10**9  # since examples are held in memory

DataKind = Literal["text", "examples", "pairs"]  # token ids count as text


def files_of(patterns: Sequence[str], opener: Opener) -> list[SourceFile]:
    """The files of records, all on this machine's disk. Other files beside those are left out."""
    found = []
    for pattern in patterns:
        sources = opener.files([pattern])
        tables = [each for each in sources if locations.holds_records(each.name)]
        if tables and (others := [each.name for each in sources if each not in tables]):
            opener.notify(f"Leaving out what holds no records: {describe(others)}.")
        found += tables or sources
    if not found or any(source.location is None or not source.is_text for source in found):
        raise UserError(
            "--dpo-beta, --prompt-field, --completion-field and --loss-on are for files of "
            "questions or chats: name one with --data"
        )
    if sum(opener.path_of(source).stat().st_size for source in found) > _MOST_BYTES:
        raise UserError("files of questions and chats may have at most 1 GB in all")
    return found


def records_in(source: SourceFile, opener: Opener, forms: Sequence[Form]) -> Iterator[Record]:
    """The records in one of `files_of`. A table's header names a column of one of the forms."""
    with opener.read(source) as file:
        size = os.fstat(file.fileno()).st_size
        for record in _read(file, source.name, opener, forms):
            opener.background.report(Progress(f"reading {source.name}", file.tell(), size))
            yield record


def _read(file: IO[bytes], name: str, opener: Opener, forms: Sequence[Form]) -> Iterator[Record]:
    """Only a new run refuses a column that comes twice, since earlier releases took such tables."""
    columns = [form.fields[0] for form in forms]
    wanted = [field for form in forms for field in form.fields if field]
    unique = None if opener.saved else [*wanted, *conversations.FURTHER_FIELDS]
    return records.read_records(file, name, opener.config.encoding, columns, unique)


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


def kind_of(patterns: Sequence[str], opener: Opener) -> DataKind:
    """What the data is, by the flags or else by its first record."""
    config = opener.config
    if config.completion_field:
        return "examples"
    is_told = bool(config.prompt_field) or config.loss_on == "answers"  # that it is not text
    if opener.how.is_field_named:
        return "examples" if is_told else "text"
    forms = conversations.forms_for(config)
    wanted = [PAIR] if is_told else [PAIR, *USUAL_FORMS]
    name, record = first_record(patterns, opener, wanted, bool(config.prompt_field))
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


def use_columns_of_run(opener: Opener, settings: dict[str, Any], patterns: Sequence[str]) -> None:
    """Read the fields that a run was given, if the user names none and the data has those."""
    config = opener.config
    if config.prompt_field or config.completion_field or opener.how.is_field_named:
        return
    for names in (("prompt_field", "completion_field"), ("text_field",)):
        columns = {name: settings.get(name) or getattr(config, name) for name in names}
        if all(value == getattr(config, name) for name, value in columns.items()):
            continue
        wanted = columns[names[0]] or "prompt"
        _, record = first_record(patterns, opener, [Form((wanted,))], of_any_file=True)
        if conversations.has_field(record, wanted):
            log.info("Reading the run's own fields: %s.", ", ".join(filter(None, columns.values())))
            opener.config = dataclasses.replace(config, **columns)
            return


def first_record(
    patterns: Sequence[str], opener: Opener, forms: Sequence[Form], of_any_file: bool = False
) -> Record:
    """The first record of the first file that has records. It is empty if there is none."""
    if not patterns or patterns[0] in datasets.NAMES:
        return "", {}
    try:
        for source in opener.files(patterns[:1]):
            if source.is_text and (of_any_file or locations.holds_records(source.name)):
                with opener.read(source) as file:
                    _, record = next(_read(file, source.name, opener, forms), ("", {}))
                return source.name, record
    except BadRowError:  # as text, the whole table might silently be read as one document
        raise
    except UserError:  # opening it in earnest reports that, and a dry run's data may be elsewhere
        pass
    return "", {}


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
