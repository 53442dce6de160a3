"""Resuming runs of format 2, the second release's. No new run uses this module.

A resumed run must see the tokens that it would have seen, so the subclasses here keep that
release's rules for reading files and examples. Each docstring says how its rule differs from
today's.
"""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gpt2._data.chat import conversations
from gpt2._data.chat.account import Account
from gpt2._data.chat.answers import AnswerFinder, Transcript
from gpt2._data.chat.conversations import Conversation, Fields, Form
from gpt2._data.chat.example_files import MOST_HELD_OUT, Example, ExampleReader
from gpt2._data.files.documents import Reading
from gpt2._data.files.records import Header
from gpt2._data.tokens.opener import Opener
from gpt2._tokenizer.tokenizer_files import TokenizerFiles

_MESSAGE_FIELDS = ("role", "content", "from", "value", "weight", "reasoning_content")


@dataclasses.dataclass(frozen=True)
class OldReading(Reading):
    """Spaces after commas stay, as do a record's own start and end tokens. 19.90 reads as 19.9."""

    version = 2
    skips_spaces = unwraps_records = False
    number = float

    def _checked(self, header: Header, name: str, unique: Sequence[str]) -> Header:
        """Of two columns with one name, the last counts."""
        return header


def _as_messages(value: Any) -> Any:
    """Any string that spells a list of messages is one. Their other fields are dropped."""
    listed = value
    for parse in (json.loads, ast.literal_eval):
        if isinstance(listed, str):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                listed = parse(listed)
    if not listed or not isinstance(listed, list):
        return value
    keys = [set(each) if isinstance(each, dict) else set() for each in listed]
    if not all(x >= {"role", "content"} or x >= {"from", "value"} for x in keys):
        return value
    return [{key: each[key] for key in _MESSAGE_FIELDS if key in each} for each in listed]


class OldExampleReader(ExampleReader):
    """Reads examples as format 2 did."""

    def __init__(self, opener: Opener) -> None:
        """Every special token in a message is text. A missing start token is end-of-text."""
        super().__init__(opener)
        self._how = OldReading(**dataclasses.asdict(opener.how))
        tokenizer, tokens = opener.tokenizer, self.chat.template.tokens
        self.chat.reserved = set(tokenizer.special_ids)
        if not TokenizerFiles(tokenizer.description, tokenizer.files()).special_token("bos_token"):
            tokens["bos_token"] = tokenizer.decode(tokenizer.start_ids or [tokenizer.end_of_text])

    def _conversation(self, record: Mapping[str, Any], form: Form) -> Conversation:
        """Only a form's own fields are read, and "system", and Alpaca's "input"."""
        fields = Fields(record)
        read = {name: _as_messages(fields.take(name)) for name in form.fields}
        for name in ("system", "input") if form == conversations.ALPACA else ("system",):
            read.setdefault(name, fields.take(name))
        return conversations.conversation_in(read, form)._replace(unused=fields.unused())

    def _beyond_limits(self, conversation: Conversation) -> str | None:
        """A chat may have any number of messages."""
        as_one = {"role": "user", "content": "".join(x["content"] for x in conversation.messages)}
        return super()._beyond_limits(conversation._replace(messages=[as_one]))

    def _transcripts(
        self, conversation: Conversation, where: str, account: Account
    ) -> list[Transcript]:
        """Each answer is learnt as the template writes it in the whole conversation."""
        finder = AnswerFinder(self.chat, conversation)
        whole = finder.render(finder.messages)
        places = [finder.located(whole, finder.messages, index) for index in conversation.answers]
        return [Transcript(places[-1][0], [answer for _, answer in places])]

    def split(self, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        """Chats that open alike fall on the same side."""
        marks = [example.checksum(example.answer_start) for example in examples]
        limit = sorted(marks)[min(len(marks) // 10, MOST_HELD_OUT)]
        pairs = list(zip(examples, marks, strict=True))
        return [x for x, mark in pairs if mark >= limit], [x for x, mark in pairs if mark < limit]
