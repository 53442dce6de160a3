"""Reading preferences: a question with a chosen answer and a rejected one, for DPO.

The forms are those of TRL and of LLaMA-Factory.
"""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpt2._data.chat import conversations, record_files
from gpt2._data.chat.account import Account
from gpt2._data.chat.conversations import Conversation, Fields, Form
from gpt2._data.chat.example_files import Example, ExampleReader
from gpt2._data.chat.messages import looks_like_messages, parsed, turns_in
from gpt2._data.files.documents import Reading
from gpt2._data.files.records import Record, Row
from gpt2.config import DataConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

PAIR = Form(("chosen", "rejected"))
_QUESTIONS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "conversations",
    "messages",
    "input",
)
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")  # in the transcripts of Anthropic's HH-RLHF


def are_pairs(patterns: Sequence[str], config: DataConfig) -> bool:
    """Whether the first record has two answers, and is not also an example or a text."""
    if config.completion_field or Reading.of(config).is_field_named:
        return False
    name, record = record_files.first_record(patterns, config, [PAIR], bool(config.prompt_field))
    if conversations.form_of(record, [PAIR]) is None:
        return False
    others = [*conversations.forms_for(config)[: len(conversations.USUAL_FORMS)], Form(("text",))]
    other = conversations.form_of(record, others)
    # LLaMA-Factory has the question of a pair in "conversations", which then holds no answer.
    if other is None or (len(other.fields) == 1 and _ends_with_a_question(record, other.fields[0])):
        return True
    log.info("%s also has chosen and rejected answers. --dpo-beta 0.1 trains on those.", name)
    return False


def _ends_with_a_question(record: Mapping[str, Any], name: str) -> bool:
    turns = [] if name == "text" else turns_in(Fields(record).peek(name) or [], name)
    return bool(turns) and turns[-1][0]["role"] != "assistant"


def _as_turns(value: Any, name: str, is_cell: bool) -> Any:
    """One message, or a cell that spells some, as a list of messages. A text stays as it is."""
    if isinstance(value, str) and _SPEAKER.match(value):
        _, *parts = _SPEAKER.split(value)
        turns = zip(parts[::2], parts[1::2], strict=True)
        value = [{"role": speaker, "content": text.strip()} for speaker, text in turns]
    if is_cell and isinstance(value, str) and looks_like_messages(f"[{value}]"):
        value = parsed(value)
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list) or (is_cell and looks_like_messages(value)):
        return [message for message, _ in turns_in(value, name)]
    return value


def _count_shared(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """How many messages two chats start with alike, leaving at least one to each."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _split_off_question(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """What two whole chats or two texts share, which is None if nothing, and the rest of each."""
    shared: Any = None
    if isinstance(chosen, list) and isinstance(rejected, list):
        shared = chosen[: _count_shared(chosen, rejected)]
    elif isinstance(chosen, str) and isinstance(rejected, str):
        # The answers may start alike, so the question ends with the last whole word they share.
        shared = re.sub(r"\S*$", "", os.path.commonprefix([chosen, rejected]))  # noqa: RUF071
    if not shared:
        return None, chosen, rejected
    return shared, chosen[len(shared) :], rejected[len(shared) :]


def pair_in(record: Mapping[str, Any], prompt_field: str | None) -> list[Conversation]:
    """The conversation with the chosen answer, and that with the rejected one."""
    fields, is_cell = Fields(record), isinstance(record, Row)
    answers = [_as_turns(fields.take(name), name, is_cell) for name in PAIR.fields]
    names = [prompt_field] if prompt_field else _QUESTIONS
    present = [name for name in names if conversations.has_field(record, name)]
    if prompt_field and not present:
        raise UserError(f'there is no "{prompt_field}"')
    name = next(filter(fields.peek, present), (present or names)[0])
    question = _as_turns(fields.take(name), name, is_cell)
    are_chats = [isinstance(x, list) and bool(x) and x[0]["role"] != "assistant" for x in answers]
    if any(are_chats) and not all(are_chats):
        raise UserError("one answer is a whole chat, and the other is not")
    if all(are_chats) or not present:
        shared, *answers = _split_off_question(*answers)
        question = shared or question
    elif isinstance(question, list) and question[-1:] == [{"role": "assistant", "content": ""}]:
        question = question[:-1]  # a transcript that ends by calling on the assistant

    others = {key: fields.peek(key) for key in fields.unused()}
    chosen, rejected = (
        conversations.conversation_in(others | {name: question, key: answer}, Form((name, key)))
        for key, answer in zip(PAIR.fields, answers, strict=True)
    )
    # Earlier answers that the two have in common would cancel out of the margin.
    start = _count_shared(chosen.messages, rejected.messages)
    return [x._replace(answers=[n for n in x.answers if n >= start]) for x in (chosen, rejected)]


class PairReader(ExampleReader):
    """Gives each record as the example of its chosen answer, which holds the rejected one."""

    def _forms(self) -> list[Form]:
        if self._config.loss_on == "all" or self._config.completion_field:
            raise UserError(
                "DPO scores the fields chosen and rejected: drop --completion-field and --loss-on"
            )
        return [PAIR]

    def _examples_in(self, record: Record, form: Form, account: Account) -> list[Example]:
        where, fields = record
        chosen, rejected = pair_in(fields, self._config.prompt_field)
        account.add_record(chosen.unused)
        names = [self._config.prompt_field or "", *_QUESTIONS]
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
