"""Parsing a record into a conversation, in the OpenAI, ShareGPT, Alpaca and prompt formats."""

import ast
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt2._data.chat.chat_format import Message
from gpt2.config import DataConfig
from gpt2.errors import UserError

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES |= {"bot": "assistant", "developer": "system"}


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages that the model is to learn to write


@dataclass(frozen=True)
class Form:
    """The fields that hold a conversation: one list of messages, or a prompt and a completion."""

    fields: tuple[str, ...]

    def __str__(self) -> str:
        if len(self.fields) == 1:
            return f'chats in "{self.fields[0]}"'
        return 'questions in "{}" and answers in "{}"'.format(*self.fields)


_ALPACA = Form(("instruction", "output"))
_KNOWN = [Form(("messages",)), Form(("conversations",)), Form(("prompt", "completion")), _ALPACA]


def forms_for(config: DataConfig) -> list[Form]:
    """The forms that a record may have. The first that fits is taken."""
    if config.prompt_field or config.completion_field:
        return [Form((config.prompt_field or "prompt", config.completion_field or "completion"))]
    return _KNOWN


def _field(record: Mapping[str, Any], name: str) -> Any:
    """A record's field, ignoring case: a spreadsheet's columns often start with a capital."""
    if name in record:
        return record[name]
    return next((x for key, x in record.items() if key.casefold() == name.casefold()), None)


def has_field(record: Mapping[str, Any], name: str) -> bool:
    return name.casefold() in map(str.casefold, record)


def form_of(record: Mapping[str, Any], forms: list[Form]) -> Form | None:
    """The first of `forms` whose fields the record has, or None."""
    present = [form for form in forms if all(has_field(record, name) for name in form.fields)]
    # In Parquet every row has every column, so one that is filled goes first.
    filled = [form for form in present if _field(record, form.fields[0]) is not None]
    return next(iter(filled or present), None)


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
        value = "".join(_as_text(part["text"], name) for part in value)  # OpenAI's parts
    if type(value) in (int, float) and value == value:  # pandas writes NaN for an empty cell
        value = str(value)
    if not isinstance(value, str):
        raise UserError(f'"{name}" is {"empty" if value is None else "not text"}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f'"{name}" holds {value[error.start]!a}, half of a character') from error
    return value


def _as_list(value: Any, name: str) -> list[Any]:
    """A field's list, which a table's cell holds as JSON or as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                value = parse(value)
    if not isinstance(value, list):
        raise UserError(f'"{name}" is not a list')
    return value


def _turns(value: Any, name: str) -> list[tuple[Message, bool]]:
    """Each message, and whether it is an answer to train on. A "weight" of 0 excludes one."""
    turns: list[tuple[Message, bool]] = []
    for number, turn in enumerate(_as_list(value, name), 1):
        is_sharegpt = isinstance(turn, dict) and "from" in turn
        keys = ("from", "value") if is_sharegpt else ("role", "content")
        if not isinstance(turn, dict) or keys[0] not in turn:
            raise UserError(f'message {number} of "{name}" needs a "role" and a "content"')
        role = _ROLES.get(str(turn[keys[0]]).lower())
        if role is None:
            raise UserError(
                f"message {number} has the role {str(turn[keys[0]])[:40]!r}, which should be "
                "system, user, assistant or tool"
            )
        if turn.get("tool_calls") or turn.get("function_call"):
            raise UserError(f"message {number} calls a tool, which is not supported")
        message = {"role": role, "content": _as_text(turn.get(keys[1]), keys[1])}
        if turn.get("reasoning_content"):
            message["reasoning_content"] = _as_text(turn["reasoning_content"], "reasoning_content")
        turns.append((message, role == "assistant" and turn.get("weight") != 0))
    return turns


def _is_message_list(value: Any) -> bool:
    """Whether a string is a serialised list of messages, as in a table's cell."""
    with contextlib.suppress(UserError):
        if isinstance(value, str) and value.lstrip().startswith("["):
            keys = [x.keys() if isinstance(x, dict) else set() for x in _as_list(value, "")]
            return bool(keys) and all(
                x >= {"role", "content"} or x >= {"from", "value"} for x in keys
            )
    return False


def _prompt_or_completion(
    record: Mapping[str, Any], name: str, role: str
) -> list[tuple[Message, bool]]:
    """The turns in a field that holds either one text or a list of messages."""
    value = _field(record, name)
    if isinstance(value, list) or _is_message_list(value):
        return _turns(value, name)
    return [({"role": role, "content": _as_text(value, name)}, role == "assistant")]


def conversation_in(record: Mapping[str, Any], form: Form) -> Conversation:
    """A record's conversation. Raises a UserError to which the caller adds the line."""
    if len(form.fields) == 1:
        turns = _turns(_field(record, form.fields[0]), form.fields[0])
    else:
        asked = [message for message, _ in _prompt_or_completion(record, form.fields[0], "user")]
        if form == _ALPACA and (more := _field(record, "input")) not in (None, ""):
            text = f"{asked[-1]['content']}\n\n{_as_text(more, 'input')}"
            asked[-1] = {"role": "user", "content": text}
        if form == _ALPACA and _field(record, "history") not in (None, [], "", "[]"):
            raise UserError('"history" is not supported: store such chats as "messages"')
        if not any(message["content"].strip() for message in asked):
            raise UserError(f'"{form.fields[0]}" is empty')
        turns = [(message, False) for message in asked]
        turns += _prompt_or_completion(record, form.fields[1], "assistant")

    system = _field(record, "system")
    if system and isinstance(system, str) and turns and turns[0][0]["role"] != "system":
        turns.insert(0, ({"role": "system", "content": _as_text(system, "system")}, False))
    messages = [message for message, _ in turns]
    answers = [index for index, (_, is_answer) in enumerate(turns) if is_answer]
    if not answers:
        raise UserError("the assistant has no answer to learn")
    if not all(messages[index]["content"].strip() for index in answers):
        raise UserError("an answer is empty")
    return Conversation(messages, answers)
