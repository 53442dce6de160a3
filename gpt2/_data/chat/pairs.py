"""Reading preferences: a question with a chosen answer and a rejected one, for DPO.

The forms are those of TRL and of LLaMA-Factory.
"""

import dataclasses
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
_QUESTIONS = ("prompt", "instruction", "question", "query", "conversations", "messages")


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
    if is_cell and isinstance(value, str) and looks_like_messages(f"[{value}]"):
        value = parsed(value)
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list) or (is_cell and looks_like_messages(value)):
        return [message for message, _ in turns_in(value, name)]
    return value


def _split_off_question(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """What two whole chats or two texts share, which is None if nothing, and the rest of each."""
    shared: Any = None
    if isinstance(chosen, list) and isinstance(rejected, list):
        differs = (n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
        count = min(next(differs, len(chosen)), len(chosen) - 1, len(rejected) - 1)
        if count > 0 and chosen[0]["role"] != "assistant":
            shared = chosen[:count]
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
    name = next((name for name in names if fields.peek(name)), names[0])
    if prompt_field and not conversations.has_field(record, name):
        raise UserError(f'there is no "{name}"')
    question = _as_turns(fields.take(name), name, is_cell)
    if question is None or isinstance(answers[0], list):  # whole chats repeat the question
        shared, *answers = _split_off_question(*answers)
        question = shared or question
    others = {key: fields.peek(key) for key in fields.unused()}
    return [
        conversations.conversation_in(others | {name: question, key: answer}, Form((name, key)))
        for key, answer in zip(PAIR.fields, answers, strict=True)
    ]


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
