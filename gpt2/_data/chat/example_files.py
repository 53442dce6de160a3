"""Reading files of questions and chats as examples: token ids, some of which are scored."""

import dataclasses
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
from gpt2._data.chat.answers import AnswerFinder
from gpt2._data.chat.chat_format import ChatFormat, RefusedChatError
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
        return 0 if self.rejected is None else shared_prefix(self.sides)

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


def shared_prefix(examples: Sequence[Example]) -> int:
    """How many tokens all the examples start with, before any of them has a scored target."""
    count = min(int(example.is_scored[1:].argmax()) for example in examples)
    for example in examples[1:]:
        count = int(np.append(example.ids[:count] != examples[0].ids[:count], True).argmax())
    return count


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


def _fault(conversation: Conversation, question_field: str | None) -> str | None:
    """What a conversation lacks to be learnt from, or None."""
    messages = conversation.messages
    if not conversation.answers:
        return "the assistant has no answer to learn"
    is_blank = [not (each["content"].strip() or "tool_calls" in each) for each in messages]
    if any(is_blank[index] for index in conversation.answers):
        return "an answer is empty"
    asked = [index for index, each in enumerate(messages) if each["role"] == "user"]
    if question_field and asked and all(is_blank[index] for index in asked):
        return f'"{question_field}" is empty'
    return None


class ExampleReader:
    """Reads and tokenises files of examples, or of pairs for DPO, up to a limit on their size.

    Cutting an example would teach the model to stop mid-answer, so an answer that ends past
    `seq_len` tokens is left out. With no `seq_len` the limit is the model's `context`, and losing
    many records to it is an error.
    """

    def __init__(
        self,
        opener: Opener,
        tokenizer: Tokenizer,
        are_pairs: bool = False,
        vocab_size: int = 2**32,
        context: int = 2**32,
        seq_len: int | None = None,
    ) -> None:
        self._opener, self._config = opener, opener.config
        if are_pairs and (self._config.loss_on == "all" or self._config.completion_field):
            raise UserError(
                "DPO scores a chosen and a rejected answer: drop --completion-field and --loss-on"
            )
        self._forms = conversations.forms_for(self._config, are_pairs)
        self._vocab_size, self._seq_len, self.limit = vocab_size, seq_len, seq_len or context
        self._tokens = self._longest = 0
        self.tokenizer, self.chat = tokenizer, ChatFormat(tokenizer)

    def read(self, patterns: Sequence[str]) -> Input:
        """The examples in the files that these patterns match."""
        sources = record_files.files_of(patterns, self._opener)
        found = Input(describe([locations.name_of_pattern(pattern) for pattern in patterns]))
        self._account = Account(found.name)
        for source in sources:
            records = record_files.records_in(source, self._opener, self._forms)
            examples = self._opener.background.run(partial(self._read, records, found))
            (found.validation if source.is_validation else found.training).extend(examples)
        self._account.report(self._opener.notify)
        if not found.training:
            advice = f": {self._account.advice}" if self._account.advice else ""
            raise UserError(f"{found.name} holds no questions or chats to learn from{advice}")
        return found

    def _read(self, records: Iterable[Record], found: Input) -> list[Example]:
        """One file's examples. It runs on the background thread."""
        examples = []
        for where, record in records:
            form = record_files.required_form((where, record), self._forms)
            found.forms[form] = None
            with explained(f"in {where}, "):
                own = (self._pairs_in if form.is_pair else self._examples_in)(record, form, where)
            checksum = zlib.crc32(json.dumps(record, default=str).encode())
            examples += [dataclasses.replace(example, record=checksum) for example in own]
        return examples

    def _examples_in(self, record: dict[str, Any], form: Form, where: str) -> list[Example]:
        conversation = conversations.conversation_in(record, form)
        self._account.add_record(conversation.unused)
        return self._examples(conversation, where, form.fields[0] if form.fields[1:] else None)

    def _pairs_in(self, record: dict[str, Any], form: Form, where: str) -> list[Example]:
        """Each pair is the example of its chosen answer, which holds that of the rejected one."""
        sides = conversations.pair_in(record, form, self._config.prompt_field)
        self._account.add_record(sides[0].unused)
        names = [self._config.prompt_field or "prompt", *conversations.QUESTIONS_OF_PAIRS]
        if not any(conversations.has_field(record, name) for name in names):
            self._account.note(
                "With no prompt, the question is what both answers start with", where
            )
        chosen, rejected = (self._examples(side, where, "prompt") for side in sides)
        if chosen and rejected and len(chosen) != len(rejected):
            self._account.note("Answers that have none to match in the other chat are idle", where)
        pairs = [
            dataclasses.replace(better, rejected=worse)
            for better, worse in zip(chosen, rejected, strict=False)
            if not np.array_equal(better.ids[better.is_scored], worse.ids[worse.is_scored])
        ]
        if chosen and rejected and not pairs:
            self._account.leave_out("the two answers are equal", where)
        return pairs

    def _examples(
        self, conversation: Conversation, where: str, question_field: str | None
    ) -> list[Example]:
        """A conversation's examples: mostly one, or none if it is left out."""
        account, examples = self._account, list[Example]()
        if conversation.is_marked_bad:
            account.leave_out('"label" is false (rename that field to keep them)', where)
        elif fault := _fault(conversation, question_field):
            account.leave_out(fault, where, is_fault=True)
        elif excess := beyond_limits(conversation):
            account.leave_out(excess, where)
        else:
            try:
                examples = self._tokenised(AnswerFinder(self.chat, conversation), where)
            except RefusedChatError as error:
                account.leave_out(str(error), where, is_fault=True)
        self._tokens += sum(len(example.ids) for example in examples)
        if self._tokens > _MOST_TOKENS:
            raise UserError(f"the examples pass the limit of {_MOST_TOKENS:,} tokens")
        return [
            dataclasses.replace(x, question=examples[-1].checksum(examples[-1].last_answer.start))
            for x in examples
        ]

    def _tokenised(self, finder: AnswerFinder, where: str) -> list[Example]:
        """An example for each answer. One that starts with the example before it takes that in."""
        examples: list[Example] = []
        for prompt, answer in finder.exchanges():
            for token in self.chat.kept_as_text(prompt + answer):
                self._account.note(f"A message spells out {token}, which stays text", where)
            example = self._example(*self.chat.encode_exchange(prompt, answer), where)
            if example.seq_len > self.limit:
                self._leave_out_long(example, is_all=not examples)
                break
            if examples and np.array_equal(example.ids[: len(examples[-1].ids)], examples[-1].ids):
                earlier = examples.pop()
                example.is_scored[: len(earlier.ids)] |= earlier.is_scored
                example = dataclasses.replace(example, answer_start=earlier.answer_start)
            examples.append(example)
        for part in sorted(finder.left_out):
            self._account.note(f"The model's chat template leaves out {part}", where)
        return examples

    def _example(self, asked: list[int], answer: list[int], where: str) -> Example:
        ids = np.array(asked + answer, np.int32)
        if ids.max() >= self._vocab_size:
            raise UserError(
                f"token id {ids.max()} is beyond the model's vocabulary of {self._vocab_size}: "
                "pass the --tokenizer that it was trained with"
            )
        start = max(len(asked), 1)  # nothing comes before the first token to predict it from
        is_scored = np.arange(len(ids)) >= (1 if self._config.loss_on == "all" else start)
        return Example(ids, is_scored, start, slice(start, len(ids)), where)

    def _leave_out_long(self, example: Example, is_all: bool) -> None:
        past, account = f"ends past a row of {self.limit:,} tokens", self._account
        if is_all:
            account.leave_out(f"the answer {past}", example.where, self._seq_len is None)
        else:
            account.note(
                f"Leaving out the rest of each chat from the answer that {past}", example.where
            )
        if example.seq_len > self._longest:
            self._longest = example.seq_len
            account.advice = (
                f"pass --seq-len {example.seq_len} for {example.where}, with a --model or a "
                "--context that is as long"
            )
            if self._seq_len is None:
                account.advice += f". --seq-len {self.limit} goes on without them"
