"""Reading files of questions and chats as examples: token ids, some of which are scored."""

import dataclasses
import datetime
import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.chat import conversations, record_files
from gpt2._data.chat.answers import AnswerFinder, Transcript
from gpt2._data.chat.chat_format import ChatFormat
from gpt2._data.chat.conversations import Conversation, Form
from gpt2._data.chat.record_files import Account
from gpt2._data.files import locations
from gpt2._data.files.locations import describe
from gpt2._data.files.records import Record
from gpt2._data.tokens.opener import Opener
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError, explained

# Examples are held in memory, and are tokenised at each start.
_MOST_TOKENS = 2 * 10**8
# Tokenising takes hundreds of bytes a character, and each answer renders all the messages again.
_MOST_CHARACTERS, _MOST_MESSAGES = 1_000_000, 1000
MOST_HELD_OUT = 200  # examples of each input
# A template that writes the date gets this one, so that a run resumes on the same tokens.
_DATE = datetime.datetime(2024, 7, 26)


@dataclass(frozen=True, slots=True)
class Example:
    """One tokenised conversation."""

    ids: NDArray[Any]
    is_scored: NDArray[Any]  # for each id
    answer_start: int  # of the first answer
    last_answer: slice
    where: str  # as in "line 3 of a.jsonl"
    question: int = 0  # a checksum of all that comes before the record's last answer
    record: int = 0  # a checksum of the record that it comes from
    # In a pair for DPO, all the above is of the chosen answer.
    rejected: "Example | None" = None
    number: int = 0  # among the run's pairs, from 1

    @property
    def sides(self) -> list["Example"]:
        return [self] if self.rejected is None else [self, self.rejected]

    @property
    def shared(self) -> int:
        """How many tokens of a pair's prompt a row holds only once. None has a scored target."""
        if self.rejected is None:
            return 0
        count = min(int(side.is_scored[1:].argmax()) for side in self.sides)
        return int(np.append(self.ids[:count] != self.rejected.ids[:count], True).argmax())

    @property
    def length(self) -> int:
        """The number of positions that it takes in a row. A last token is only a target."""
        return sum(len(side.ids) - 1 for side in self.sides) - self.shared

    @property
    def seq_len(self) -> int:
        """The least `--seq-len` that holds it. A row of pairs is twice that long."""
        return max(len(side.ids) - 1 for side in self.sides)

    def as_bytes(self) -> bytes:
        return b"".join(x.ids.astype("<i4").tobytes() + x.is_scored.tobytes() for x in self.sides)

    def fingerprint(self) -> int:
        return int.from_bytes(hashlib.sha256(self.as_bytes()).digest()[:8], signed=True)

    def checksum(self, stop: int | None = None) -> int:
        return zlib.crc32(self.ids[:stop].astype("<i4").data)


@dataclass
class Input:
    """The examples of one input, and those that come with it for validation."""

    name: str
    training: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    forms: dict[Form, None] = field(default_factory=dict)  # in the order met


def beyond_limits(conversation: Conversation) -> str | None:
    """Why a conversation is too large to be tokenised, or None."""
    if len(conversation.messages) > _MOST_MESSAGES:
        return f"the chat is past the limit of {_MOST_MESSAGES:,} messages"
    if len(str([conversation.messages, conversation.options])) > _MOST_CHARACTERS:
        return f"the text is past the limit of {_MOST_CHARACTERS:,} characters"
    return None


def _fault(conversation: Conversation, form: Form) -> str | None:
    """What a conversation lacks to be learnt from, or None."""
    messages = conversation.messages
    if not conversation.answers:
        return "the assistant has no answer to learn"
    is_blank = [not (each["content"].strip() or "tool_calls" in each) for each in messages]
    if any(is_blank[index] for index in conversation.answers):
        return "an answer is empty"
    asked = [index for index, each in enumerate(messages) if each["role"] == "user"]
    if len(form.fields) == 2 and asked and all(is_blank[index] for index in asked):
        return f'"{form.fields[0]}" is empty'
    return None


class ExampleReader:
    """Reads and tokenises files of examples, up to a limit on their total size."""

    def __init__(self, opener: Opener, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._opener, self._config = opener, opener.config
        self._vocab_size, self._tokens = vocab_size, 0
        self.tokenizer, self.chat = tokenizer, ChatFormat(tokenizer, _DATE)

    def read(self, patterns: Sequence[str]) -> Input:
        """The examples in the files that these patterns match."""
        sources = record_files.files_of(patterns, self._opener)
        found = Input(describe([locations.name_of_pattern(pattern) for pattern in patterns]))
        account = Account(found.name)
        for source in sources:
            records = record_files.records_in(source, self._opener, self._forms())
            examples = self._opener.background.run(partial(self._read, records, found, account))
            (found.validation if source.is_validation else found.training).extend(examples)
        account.report()
        if not found.training:
            raise UserError(f"{found.name} holds no questions or chats to learn from")
        return found

    def _read(self, records: Iterable[Record], found: Input, account: Account) -> list[Example]:
        """One file's examples. It runs on the background thread."""
        examples, forms = [], self._forms()
        for where, record in records:
            form = record_files.required_form((where, record), forms)
            found.forms[form] = None
            with explained(f"in {where}, "):
                own = self._examples_in((where, record), form, account)
            checksum = zlib.crc32(json.dumps(record, default=str).encode())
            examples += [dataclasses.replace(example, record=checksum) for example in own]
        return examples

    def _forms(self) -> list[Form]:
        return conversations.forms_for(self._config)

    def _examples_in(self, record: Record, form: Form, account: Account) -> list[Example]:
        where, fields = record
        conversation = conversations.conversation_in(fields, form)
        account.add_record(conversation.unused)
        return self._examples(conversation, form, where, account)

    def _examples(
        self, conversation: Conversation, form: Form, where: str, account: Account
    ) -> list[Example]:
        """A record's examples: mostly one, or none if it is left out."""
        if conversation.is_marked_bad:
            account.leave_out('"label" is false (rename that field to keep them)', where)
        elif fault := _fault(conversation, form):
            account.leave_out(fault, where, is_fault=True)
        elif excess := beyond_limits(conversation):
            account.leave_out(excess, where)
        elif transcripts := self._transcripts(conversation, where, account):
            examples = [self._example(transcript, where) for transcript in transcripts]
            question = examples[-1].checksum(examples[-1].last_answer.start)
            return [dataclasses.replace(example, question=question) for example in examples]
        return []

    def _transcripts(
        self, conversation: Conversation, where: str, account: Account
    ) -> list[Transcript]:
        finder = AnswerFinder(self.chat, conversation)
        transcripts = finder.transcripts()
        for part in sorted(finder.left_out):
            account.note(f"The model's chat template leaves out {part}", where)
        for token in {x for each in transcripts for x in self.chat.kept_as_text(each.text)}:
            account.note(f"A message spells out {token}, which stays text and is no token", where)
        if len(transcripts) > 1:
            account.note(
                "The chat template would cut or change earlier answers, as by dropping their "
                "reasoning, so each is learnt in an example that ends with it", where,
            )  # fmt: skip
        return transcripts

    def _example(self, transcript: Transcript, where: str) -> Example:
        listed, offsets = self.chat.encode_marked(transcript.text)
        ids, (starts, stops) = np.array(listed, np.int32), np.array(offsets).reshape(-1, 2).T
        in_each = np.array([(stops > x.start) & (starts < x.stop) for x in transcript.answers])
        in_each[:, :1] = False  # nothing comes before the first token to predict it from
        if not in_each[-1].any():
            raise UserError("the chat template leaves no answer to learn")
        if ids.max() >= self._vocab_size:
            raise UserError(
                f"token id {ids.max()} is beyond the model's vocabulary of "
                f"{self._vocab_size}: pass the --tokenizer that it was trained with"
            )
        self._tokens += len(ids)
        if self._tokens > _MOST_TOKENS:
            raise UserError(f"the examples pass the limit of {_MOST_TOKENS:,} tokens")
        is_answer, last = np.asarray(in_each.any(0)), np.flatnonzero(in_each[-1])
        first, last_answer = int(is_answer.argmax()), slice(int(last[0]), int(last[-1]) + 1)
        if self._config.loss_on == "all":
            return Example(ids, np.arange(len(ids)) > 0, first, last_answer, where)
        stop = last_answer.stop
        return Example(ids[:stop], is_answer[:stop], first, last_answer, where)


class PairReader(ExampleReader):
    """Gives each record as the example of its chosen answer, which holds the rejected one."""

    def _forms(self) -> list[Form]:
        if self._config.loss_on == "all" or self._config.completion_field:
            raise UserError(
                "DPO scores the fields chosen and rejected: drop --completion-field and --loss-on"
            )
        return [conversations.PAIR]

    def _examples_in(self, record: Record, form: Form, account: Account) -> list[Example]:
        where, fields = record
        chosen, rejected = conversations.pair_in(fields, self._config.prompt_field)
        account.add_record(chosen.unused)
        names = [self._config.prompt_field or "", *conversations.QUESTIONS_OF_PAIRS]
        if not any(conversations.has_field(fields, name) for name in filter(None, names)):
            account.note("With no prompt, the question is what both answers start with", where)
        sides = []
        for conversation in (chosen, rejected):
            conversation = conversation._replace(is_marked_bad=False)
            examples = self._examples(conversation, Form(("prompt", "answer")), where, account)
            if not examples:
                return []
            sides.append(examples[-1])
        if np.array_equal(sides[0].ids, sides[1].ids):
            account.leave_out("the two answers are equal", where)
            return []
        return [dataclasses.replace(sides[0], rejected=sides[1])]
