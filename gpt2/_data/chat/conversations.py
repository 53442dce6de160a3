"""Finding the conversation in a record, in the OpenAI, ShareGPT, Alpaca and prompt formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt2._data.chat.messages import (
    Turn,
    as_list,
    as_text,
    is_empty,
    looks_like_messages,
    parsed,
    tools_in,
    turns_in,
)
from gpt2._data.chat.template import Message
from gpt2._data.files.records import QUESTIONS_AND_ANSWERS, Padded, Row
from gpt2.config import DataConfig
from gpt2.errors import UserError


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages that the model is to learn to write
    options: dict[str, Any]  # further variables for the template, such as "tools"
    is_marked_bad: bool  # by a "label" of false, as in data for KTO
    unused: list[str]  # the record's other fields


@dataclass(frozen=True)
class Form:
    """The fields that hold a conversation: one list of messages, or a prompt and a completion."""

    fields: tuple[str, ...]

    def __str__(self) -> str:
        if len(self.fields) == 1:
            return f'chats in "{self.fields[0]}"'
        if self.fields == ("chosen", "rejected"):
            return 'pairs of answers in "chosen" and "rejected"'
        return 'questions in "{}" and answers in "{}"'.format(*self.fields)


ALPACA = Form(("instruction", "output"))
USUAL_FORMS = [
    Form(("messages",)),
    Form(("conversations",)),
    Form(("prompt", "completion")),
    ALPACA,
]
_PASSAGES = ("input", "context", "passage")  # fields that are a part of the question
FURTHER_FIELDS = (*_PASSAGES, "history", "system", "label", "tools", "chat_template_kwargs")


def forms_for(config: DataConfig) -> list[Form]:
    """The forms that a record may have. The first that fits is taken."""
    if config.prompt_field or config.completion_field:
        return [Form((config.prompt_field or "prompt", config.completion_field or "completion"))]
    return [*USUAL_FORMS, *map(Form, QUESTIONS_AND_ANSWERS)]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class Fields:
    """A record's fields, with an account of which have been taken."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._left = dict(record)
        if isinstance(record, Padded):
            self._left = {name: _without_nulls(value) for name, value in record.items()}

    def _key(self, name: str) -> str:
        """A spreadsheet's columns often start with a capital."""
        matching = (key for key in self._left if key.casefold() == name.casefold())
        return name if name in self._left else next(matching, name)

    def peek(self, name: str) -> Any:
        """A field's value, or None if it is missing or blank."""
        value = self._left.get(self._key(name))
        return None if is_empty(value) and value != [] else value

    def take(self, name: str) -> Any:
        value = self.peek(name)
        self._left.pop(self._key(name), None)
        return value

    def unused(self) -> list[str]:
        return [name for name, value in self._left.items() if not is_empty(value)]


def has_field(record: Mapping[str, Any], name: str) -> bool:
    return name.casefold() in map(str.casefold, record)


def form_of(
    record: Mapping[str, Any], forms: Sequence[Form], needs_answer: bool = True
) -> Form | None:
    """The first of `forms` whose fields the record has, or None."""
    present = [form for form in forms if all(has_field(record, name) for name in form.fields)]
    if not present and not needs_answer:
        present = [form for form in forms if has_field(record, form.fields[0])]
    # In Parquet every row has every column, so one that is filled goes first.
    filled = [form for form in present if Fields(record).peek(form.fields[0]) is not None]
    return next(iter(filled or present), None)


def _text_or_turns(value: Any, name: str, role: str, is_cell: bool) -> list[Turn]:
    """The turns in a field that holds one text or a list of messages, which a cell spells out."""
    if isinstance(value, list) or (is_cell and looks_like_messages(value)):
        turns = turns_in(value, name)
        # An answer that opens with another speaker's message is a text about a chat.
        if isinstance(value, list) or role == "user" or turns[0][0]["role"] == "assistant":
            return turns
    return [({"role": role, "content": as_text(value, name)}, role == "assistant")]


def _question_and_answer(fields: Fields, form: Form, is_cell: bool) -> list[Turn]:
    question, answer = map(fields.peek, form.fields)
    for name in form.fields:
        fields.take(name)
    asked = [message for message, _ in _text_or_turns(question, form.fields[0], "user", is_cell)]
    if not asked:
        raise UserError(f'"{form.fields[0]}" is an empty list')
    for name in _PASSAGES:
        if isinstance(fields.peek(name), str | int | float):
            asked[-1]["content"] += f"\n\n{as_text(fields.take(name), name)}"
    turns: list[Turn] = []
    if form.fields[0] == "instruction" and form.fields[1] in ("output", "chosen", "rejected"):
        for pair in as_list(fields.take("history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise UserError('"history" should list pairs of a question and an answer')
            for text, role in zip(pair, ("user", "assistant"), strict=True):
                turns += _text_or_turns(text, "history", role, is_cell=False)
    turns += [(message, False) for message in asked]
    return turns + _text_or_turns(answer, form.fields[1], "assistant", is_cell)


def _options(fields: Fields) -> dict[str, Any]:
    options = parsed(fields.take("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise UserError('"chat_template_kwargs" is not an object')
    for name in ("tools", "functions"):  # a field of plain words is about other tools
        if str(fields.peek(name)).lstrip().startswith(("[", "{")) and "tools" not in options:
            options = options | {"tools": tools_in(fields.take(name), name) or None}
    if fields.peek("documents") and isinstance(fields.peek("documents"), list):
        options = options | {"documents": fields.take("documents")}
    return {str(name): value for name, value in options.items() if value is not None}


def conversation_in(record: Mapping[str, Any], form: Form) -> Conversation:
    """A record's conversation. Raises a UserError to which the caller adds the line."""
    fields = Fields(record)
    if len(form.fields) == 1:
        turns = turns_in(fields.take(form.fields[0]) or [], form.fields[0])
    else:
        turns = _question_and_answer(fields, form, isinstance(record, Row))

    has_system = bool(turns) and turns[0][0]["role"] == "system"
    for name in ("system", "system_prompt"):
        if not has_system and isinstance(fields.peek(name), str):
            message = {"role": "system", "content": as_text(fields.take(name), name)}
            turns, has_system = [(message, False), *turns], True
    is_judged = str(fields.peek("label")).lower() in ("true", "false")
    return Conversation(
        messages=[message for message, _ in turns],
        answers=[index for index, (_, is_answer) in enumerate(turns) if is_answer],
        options=_options(fields),
        is_marked_bad=is_judged and str(fields.take("label")).lower() == "false",
        unused=fields.unused(),
    )
