"""From the patterns of `--data` to records, and the kind of data that those are.

An `Account` then notes all in the records that the model will not see, or not as it stands.
"""

import dataclasses
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from gpt2._data.chat import conversations
from gpt2._data.chat.conversations import LABEL, PAIR_FORMS, Fields, Form
from gpt2._data.files import datasets, locations, records
from gpt2._data.files.locations import counted, describe
from gpt2._data.files.records import BadRowError, Record
from gpt2._data.tokens.corpus import SourceFile
from gpt2._data.tokens.opener import Opener
from gpt2._io.background import Progress
from gpt2.errors import UserError, explained

log = logging.getLogger(__name__)


_MOST_BYTES = 10**9  # since examples are held in memory

_MOST_LABELS = 200

DataKind = Literal["text", "examples", "pairs"]  # token ids count as text


def files_of(patterns: Sequence[str], opener: Opener) -> list[SourceFile]:
    """The files of records, all on this machine's disk. Other files beside those are left out."""
    found = []
    for pattern in patterns:
        sources = opener.files([pattern])
        tables = [each for each in sources if locations.holds_records(each.name)]
        if tables and (others := [each.name for each in sources if each not in tables]):
            if _bytes_of(sources) > 2 * _bytes_of(tables) and opener.saved is None:
                raise UserError(
                    f"{pattern} holds both records and more text, such as {others[0]}, and a run "
                    "takes one of the two: name those files with --data"
                )
            opener.notify(f"Leaving out what holds no records: {describe(others)}.")
        found += tables or sources
    if not found or not all(source.is_text_file for source in found):
        raise UserError(
            "--dpo-beta, --prompt-field, --completion-field and --loss-on are for files of "
            "questions or chats: name one with --data"
        )
    if sum(opener.path_of(source).stat().st_size for source in found) > _MOST_BYTES:
        raise UserError("files of questions and chats may have at most 1 GB in all")
    return found


def _bytes_of(sources: Sequence[SourceFile]) -> int:
    return sum(x.location.stat().st_size for x in sources if isinstance(x.location, Path))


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
    wanted = " or ".join(map(str, forms[: 1 if forms[0].is_pair else 4]))
    present = ", ".join(key[:40] for key in list(fields)[:12]) or "none"
    remedy = "two with --prompt-field and --completion-field"
    if not needs_answer:
        remedy = "one with --prompt-field"
    if forms[0].is_pair:
        remedy = "two with --chosen-field and --rejected-field"
    raise UserError(f"{where} has no {wanted}. Its fields are {present}: name {remedy}")


def kind_of(patterns: Sequence[str], opener: Opener) -> DataKind:
    """What the data is, by the flags or else by its first record."""
    config = opener.config
    if config.chosen_field or config.rejected_field:
        return "pairs"
    if config.completion_field:
        return "examples"
    is_told = bool(config.prompt_field) or config.loss_on == "answers"  # that it is not text
    if opener.how.is_field_named:
        return "examples" if is_told else "text"
    forms = conversations.forms_for(config)
    wanted = [*PAIR_FORMS, *forms, Form(("text",))]
    name, record = first_record(patterns, opener, wanted, bool(config.prompt_field))
    form = conversations.form_of(record, forms)
    if conversations.form_of(record, PAIR_FORMS) and not (form and config.loss_on):
        return "pairs"
    text = Fields(record).peek("text")
    if is_told or (form is not None and (text is None or config.loss_on)):
        return "examples"
    # A text beside a question and its answer is mostly both of them, put through some template.
    if form is not None:
        messages = conversations.conversation_in(record, form).messages
        if not all(message["content"].strip() in str(text) for message in messages[-1:]):
            raise UserError(
                f'{name} has both a "text" and {form}: pass --text-field text to learn the first, '
                "or --loss-on answers to learn the second"
            )
    return "text"


def labels_in(patterns: Sequence[str], opener: Opener) -> list[str]:
    """The values of the field `LABEL`, if there are few and they repeat. Otherwise none."""
    key = tuple(patterns)
    if key not in opener.labels:
        opener.labels[key] = _read_labels(patterns, opener)
    return opener.labels[key]


def _read_labels(patterns: Sequence[str], opener: Opener) -> list[str]:
    counts, form = Counter[str](), Form((LABEL,))
    for source in files_of(patterns, opener):
        for where, record in records_in(source, opener, [form]):
            with explained(f"in {where}, "):
                counts[conversations.as_text(Fields(record).peek(LABEL), LABEL).strip()] += 1
            if len(counts) > _MOST_LABELS:
                return []
    del counts[""]
    if not 2 <= len(counts) <= counts.total() / 2:
        return []
    spellings: dict[str, str] = {}
    for label in counts:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, label)) != label:
            raise UserError(
                f"the labels {other!a} and {label!a} are spelt almost alike: spell them the same, "
                "or more differently"
            )
    return sorted(counts)


def use_label_column(opener: Opener, patterns: Sequence[str]) -> None:
    """Take a table of texts and labels as questions and answers, unless flags say otherwise."""
    config, text = opener.config, opener.config.prompt_field or "text"
    if config.completion_field or config.loss_on == "all" or opener.how.is_field_named:
        return
    forms = [*PAIR_FORMS, *conversations.forms_for(config)]
    _, record = first_record(patterns, opener, [table := Form((text, LABEL)), *forms])
    is_value = not isinstance(Fields(record).peek(LABEL), list | dict)
    if is_value and conversations.form_of(record, [*forms, table]) == table:
        with explained(after=". --text-field text reads the texts alone"):
            if labels_in(patterns, opener):
                opener.config = dataclasses.replace(
                    config, prompt_field=text, completion_field=LABEL
                )


def use_columns_of_run(opener: Opener, settings: dict[str, Any], patterns: Sequence[str]) -> None:
    """Read the fields that a run was given, if the user names none and the data has those."""
    config = opener.config
    if (
        config.prompt_field
        or config.completion_field
        or config.chosen_field
        or opener.how.is_field_named
    ):
        return
    for names in (
        ("chosen_field", "rejected_field"),
        ("prompt_field", "completion_field"),
        ("text_field",),
    ):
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
        self._unused = Counter[str]()
        self._places: dict[str, dict[str, None]] = {}  # the records that each sentence is about
        self._faults: dict[str, str] = {}  # by their places
        self.advice = ""  # on how to lose fewer

    def add_record(self, unused_fields: Iterable[str]) -> None:
        self._records += 1
        self._unused.update(unused_fields)

    def note(self, sentence: str, where: str) -> None:
        self._places.setdefault(sentence, {})[where] = None

    def leave_out(self, reason: str, where: str, is_fault: bool = False) -> None:
        self.note(f"Leaving out each record in which {reason}", where)
        if is_fault:
            self._faults.setdefault(where, reason)

    def report(self, notify: Callable[[str], None]) -> None:
        """Give the account. Raises UserError if too many records are faulty."""
        records = counted(self._records, "record")
        if len(self._faults) > _MOST_FAULTY * self._records:
            where, reason = next(iter(self._faults.items()))
            raise UserError(
                f"in {where}, {reason}. {len(self._faults):,} of the {records} cannot be used, "
                f"and at most a tenth are left out: {self.advice or 'mend or remove them'}"
            )
        if self._unused:
            named = self._unused.most_common(_MOST_NAMED)
            fields = [f'"{name[:40]}" ({counted(count, "record")})' for name, count in named]
            if more := len(self._unused) - len(named):
                fields.append(f"and {more:,} more")
            notify(f"These fields of {self._name} are not used: {', '.join(fields)}.")
        commonest = sorted(self._places.items(), key=lambda each: -len(each[1]))
        for sentence, places in commonest[:_MOST_NAMED]:
            notify(f"{sentence}: {len(places):,} of {records}, first at {next(iter(places))}.")
        if self.advice:
            notify(f"To keep more, {self.advice}.")
