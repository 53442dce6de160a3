"""Reading files of questions and chats as examples: token ids, some of which are scored."""

import datetime
import functools
import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.chat import conversations
from gpt2._data.chat.chat_format import ChatFormat
from gpt2._data.files import datasets, documents, locations, sorting_files
from gpt2._data.files.documents import Reading
from gpt2._data.files.locations import Location, describe, name_of
from gpt2._data.files.records import BadRowError, Record
from gpt2._data.tokens.opener import Opener
from gpt2._io import files, http
from gpt2._io.background import Progress
from gpt2.config import DataConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

# Examples are held in memory, and are tokenised at each start.
_MOST_BYTES, _MOST_TOKENS = 10**9, 2 * 10**8
# A template that writes the date gets this one, so that a run resumes on the same tokens.
_DATE = datetime.datetime(2024, 7, 26)


@dataclass(frozen=True, slots=True)
class Example:
    """One tokenised conversation."""

    ids: NDArray[Any]
    is_scored: NDArray[Any]  # for each id
    answer_start: int
    where: str  # as in "line 3 of a.jsonl"

    @property
    def length(self) -> int:
        """The number of positions that it takes in a row. Its last token is only a target."""
        return len(self.ids) - 1


@dataclass
class Input:
    """The examples of one input, and those that come with it for validation."""

    name: str
    training: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    forms: dict[conversations.Form, None] = field(default_factory=dict)  # in the order met


def _expand(pattern: str, config: DataConfig) -> tuple[list[Location], list[Location]]:
    """A pattern's files of records, and any other text files in its folder."""
    expand = locations.expand_remote if locations.is_remote(pattern) else locations.expand_local
    found = expand(pattern)
    if not found.in_folder:
        return list(found.locations), []
    tables, others = list[Location](), list[Location]()
    for location in found.locations:
        if sorting_files.is_text_to_train_on(location, None, config.encoding):
            (tables if _holds_records(location) else others).append(location)
    return tables, others


def _holds_records(location: Location) -> bool:
    return documents.suffix_of(locations.base_name(location)) in documents.RECORD_SUFFIXES


def _records(file: IO[bytes], name: str, config: DataConfig) -> Iterator[Record]:
    columns = [form.fields[0] for form in conversations.forms_for(config)]
    return documents.open_records(file, name, config.encoding, columns)


def _give_up(seconds: float) -> None:
    """A `Pause` that refuses to wait, so that a remote file is tried only once."""
    if seconds:
        raise UserError("the server does not answer")


def are_examples(patterns: Sequence[str], config: DataConfig) -> bool:
    """Whether the data is questions or chats, by the flags or else by its first record.

    A record that also has a "text" field counts as text, unless `--loss-on` is given.
    """
    if config.prompt_field or config.completion_field or config.loss_on == "answers":
        return True
    if not patterns or patterns[0] in datasets.NAMES or Reading.of(config).is_field_named:
        return False
    try:
        name, record = _first_record(patterns[0], config)
    except BadRowError:  # as text, the whole table might silently be read as one document
        raise
    except (UserError, OSError):  # opening it as text will report the problem
        return False
    form = conversations.form_of(record, conversations.forms_for(config))
    if form is not None and conversations.has_field(record, "text") and not config.loss_on:
        log.info(
            'The "text" of %s is read as it stands. With --loss-on answers, its other fields are '
            "read as %s.",
            name,
            form,
        )
        return False
    return form is not None


def _first_record(pattern: str, config: DataConfig) -> Record:
    """The first file's name and its first record, which is empty if there is none."""
    found, _ = _expand(pattern, config)
    if not found or not _holds_records(location := found[0]):
        return pattern, {}
    if isinstance(location, Path):
        file: IO[bytes] = location.open("rb")
    else:
        file = io.BufferedReader(http.RemoteFile(location, _give_up))
    with file:
        _, record = next(_records(file, name_of(location), config), ("", {}))
    return name_of(location), record


class ExampleReader:
    """Reads and tokenises files of examples, up to a limit on their total size."""

    def __init__(self, opener: Opener) -> None:
        self._opener, self._config = opener, opener.config
        self._tokens = self._bytes = 0
        self.chat = ChatFormat(opener.tokenizer, _DATE)

    def read(self, patterns: Sequence[str]) -> Input:
        """The examples in the files that these patterns match."""
        if not patterns or any(pattern in datasets.NAMES for pattern in patterns):
            raise UserError(
                "--prompt-field, --completion-field and --loss-on are for files of questions or "
                "chats: name one with --data"
            )
        found = Input(describe([locations.name_of_pattern(pattern) for pattern in patterns]))
        planned = [each for pattern in patterns for each in self._files_of(pattern)]
        for path, name, split in planned:
            examples = self._opener.background.run(functools.partial(self._read, path, name, found))
            (found.validation if split == "validation" else found.training).extend(examples)
        if not found.training:
            raise UserError(f"{found.name} holds no questions or chats")
        return found

    def _files_of(self, pattern: str) -> Iterator[tuple[Path, str, str]]:
        """Yield each file's local path, its name and its split. Remote ones are downloaded."""
        found, others = _expand(pattern, self._config)
        if others:
            names = describe([name_of(location) for location in others])
            log.warning("Leaving out what holds no records: %s.", names)
        splits = sorting_files.splits_of(found, are_tokens=False)
        for location, split in zip(found, splits, strict=True):
            if split == "test":
                log.warning("Leaving out the test split: %s.", name_of(location))
                continue
            path = location if isinstance(location, Path) else self._opener.download(location)
            self._bytes += path.stat().st_size
            if self._bytes > _MOST_BYTES:
                raise UserError("files of questions and chats may have at most 1 GB in all")
            yield path, name_of(location), split

    def _read(self, path: Path, name: str, found: Input) -> list[Example]:
        """One file's examples. It runs on the background thread."""
        background, forms = self._opener.background, conversations.forms_for(self._config)
        examples = []
        with files.reading(path), path.open("rb") as file:
            size = path.stat().st_size
            for where, record in _records(file, name, self._config):
                background.report(Progress(f"tokenising {name}", file.tell(), size))
                form = conversations.form_of(record, forms)
                if form is None:
                    wanted = " or ".join(map(str, forms))
                    fields = ", ".join(key[:40] for key in list(record)[:12]) or "none"
                    raise UserError(
                        f"{where} has no {wanted}. Its fields are {fields}: name two with "
                        "--prompt-field and --completion-field"
                    )
                found.forms[form] = None
                try:
                    conversation = conversations.conversation_in(record, form)
                    examples.append(self._example(conversation, where))
                except UserError as error:
                    raise UserError(f"in {where}, {error}") from error
        return examples

    def _example(self, conversation: conversations.Conversation, where: str) -> Example:
        listed, is_answer = self.chat.encode_with_answers(*conversation)
        ids = np.array(listed, np.int32)
        is_answer[0] = False  # nothing comes before it to predict it from
        if not is_answer.any():
            raise UserError("the chat template leaves no answer to learn")
        if ids.max() >= self._opener.vocab_size:
            raise UserError(
                f"token id {ids.max()} is beyond the model's vocabulary of "
                f"{self._opener.vocab_size}: pass the --tokenizer that it was trained with"
            )
        self._tokens += len(ids)
        if self._tokens > _MOST_TOKENS:
            raise UserError(f"the examples pass the limit of {_MOST_TOKENS:,} tokens")
        first, last = np.flatnonzero(is_answer)[[0, -1]].tolist()
        if self._config.loss_on == "all":
            return Example(ids, np.arange(len(ids)) > 0, first, where)
        return Example(ids[: last + 1], is_answer[: last + 1], first, where)
