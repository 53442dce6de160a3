"""The forms that a record may have, and the conversation that each holds. A new form goes here.

They are those of OpenAI, ShareGPT, Alpaca, TRL and LLaMA-Factory. First come the values of fields:
texts, lists of messages, tools and calls of them. Each comes out in the form that chat templates
take, which is OpenAI's.
"""

import ast
import contextlib
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt2._data.chat.chat_format import Message
from gpt2._data.files.records import Padded, Row, require_whole_characters
from gpt2.config import DataConfig
from gpt2.errors import UserError

Turn = tuple[dict[str, Any], bool]  # a message, and whether it is an answer to learn

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_ROLES |= {"human": "user", "developer": "system"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI, Llama, LangChain, Anthropic
_LIST_OF_MESSAGES = re.compile(r"""(?s)\s*\[\s*\{\s*["'](?=.*\b(role|from)["']\s*:)""")


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {}) or value != value  # pandas writes NaN for none


def as_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
        return "".join(as_text(part["text"], name) for part in value)  # OpenAI's parts
    if is_empty(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | int | float):
        raise UserError(f'"{name}" is not text')
    require_whole_characters(str(value), f'"{name}"')
    return str(value)


def parsed(value: Any) -> Any:
    """The value that a string spells as JSON or as a Python literal, or else the value as it is."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(value.replace("}\n {", "},\n {"))  # pandas leaves the commas out
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(listed := parsed(value), list):
        raise UserError(f'"{name}" is not a list, in JSON or in plain Python')
    return listed


def looks_like_messages(cell: Any) -> bool:
    """Whether a table's cell is meant as a list of messages, even if it cannot be parsed."""
    if not (isinstance(cell, str) and _LIST_OF_MESSAGES.match(cell)):
        return False
    if not isinstance(listed := parsed(cell), list):
        return bool(re.search(r"""\b(content|value)["']\s*:""", cell))
    keys = [set(each) if isinstance(each, dict) else set() for each in listed]
    return all(x >= {"role", "content"} or x >= {"from", "value"} for x in keys)


def tools_in(value: Any, name: str) -> list[Any]:
    """A list of tools. LLaMA-Factory lists bare functions, which templates want wrapped."""
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool and tool.get("type") != "function"
        else tool
        for tool in as_list(value, name)
    ]


def _calls_in(value: Any) -> list[dict[str, Any]]:
    """One call of a tool or several. Their arguments become objects, as servers pass them."""
    calls, value = [], parsed(value)
    for call in value if isinstance(value, list) else [value]:
        if isinstance(call, dict) and "function" not in call:
            call = {"function": call}
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError('a call of a tool needs a "name" and "arguments", in JSON')
        arguments: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
        others = {key: value for key, value in function.items() if key not in _ARGUMENTS}
        if not arguments and (unknown := sorted(others.keys() - {"name", "id", "type"})):
            raise UserError(f'a call of a tool has "{unknown[0][:40]}", and no "arguments"')
        function = others | {"arguments": parsed(arguments)}
        calls.append({"type": "function"} | call | {"function": function})
    return calls


def turns_in(value: Any, name: str) -> list[Turn]:
    """Each message, with all of its fields. An answer with a "weight" of 0 is not learnt."""
    turns: list[Turn] = []
    for number, turn in enumerate(as_list(value, name), 1):
        is_sharegpt = isinstance(turn, dict) and "from" in turn
        role_key, text_key = ("from", "value") if is_sharegpt else ("role", "content")
        if not isinstance(turn, dict) or role_key not in turn:
            raise UserError(f'message {number} of "{name}" needs a "role" and a "content"')
        others = {str(key): each for key, each in turn.items() if not is_empty(each)}
        speaker, content = str(others.pop(role_key, "")), others.pop(text_key, None)
        if (role := _ROLES.get(speaker.lower())) is None:
            raise UserError(
                f"message {number} has the role {speaker[:40]!r}, which should be system, user, "
                "assistant or tool"
            )
        calls = others.pop("tool_calls", None) or others.pop("function_call", None)
        if speaker.lower() == "function_call":
            calls, content = content, None
        if role == "tool" and isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False, default=str)
        is_answer = parsed(others.pop("weight", 1)) != 0 and role == "assistant"
        message = others | {"role": role, "content": as_text(content, text_key)}
        turns.append((message | ({"tool_calls": _calls_in(calls)} if calls else {}), is_answer))
    return turns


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
    is_pair: bool = False  # whether they are a chosen and a rejected answer instead, for DPO

    def __str__(self) -> str:
        if len(self.fields) == 1:
            return f'chats in "{self.fields[0]}"'
        if self.is_pair:
            return 'pairs of answers in "{}" and "{}"'.format(*self.fields)
        return 'questions in "{}" and answers in "{}"'.format(*self.fields)


LABEL = "label"  # as the field of the answers, it makes a classifier
ALPACA = Form(("instruction", "output"))
# A record has the first of these forms that fits it.
EXAMPLE_FORMS = [
    Form(("messages",)),
    Form(("conversations",)),
    Form(("prompt", "completion")),
    ALPACA,
    Form(("question", "answer")),
    Form(("instruction", "response")),
    Form(("prompt", "response")),
    Form(("query", "response")),
    Form(("problem", "solution")),
    Form(("input", "output")),
]
PAIR_FORMS = [
    Form(("chosen", "rejected"), is_pair=True),
    Form(("response_chosen", "response_rejected"), is_pair=True),
    Form(("chosen_response", "rejected_response"), is_pair=True),
    Form(("preferred_output", "non_preferred_output"), is_pair=True),  # OpenAI's
    Form(("messages", "rejected_response"), is_pair=True),  # these three are ms-swift's
    Form(("messages", "rejected_messages"), is_pair=True),
    Form(("response", "rejected_response"), is_pair=True),
]
_PASSAGES = ("input", "context", "passage")  # fields that are a part of the question
FURTHER_FIELDS = (*_PASSAGES, "history", "system", "label", "tools", "chat_template_kwargs")


def forms_for(config: DataConfig, are_pairs: bool = False) -> list[Form]:
    """The forms that a record may have, which are just one if the user names its fields."""
    if are_pairs and (config.chosen_field or config.rejected_field):
        return [Form((config.chosen_field or "chosen", config.rejected_field or "rejected"), True)]
    if are_pairs:
        return PAIR_FORMS
    if config.prompt_field or config.completion_field:
        return [Form((config.prompt_field or "prompt", config.completion_field or "completion"))]
    return EXAMPLE_FORMS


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
        """The record's key for this name, in any case: a spreadsheet's often has a capital."""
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
    if form.fields[1].casefold() == LABEL and isinstance(answer, str):
        answer = answer.strip()
    for name in form.fields:
        fields.take(name)
    asked = [message for message, _ in _text_or_turns(question, form.fields[0], "user", is_cell)]
    if not asked:
        raise UserError(f'"{form.fields[0]}" is an empty list')
    for name in _PASSAGES:
        if isinstance(fields.peek(name), str | int | float):
            asked[-1]["content"] += f"\n\n{as_text(fields.take(name), name)}"
    turns: list[Turn] = []
    if form == ALPACA or isinstance(parsed(fields.peek("history")), list):  # and not a subject
        for pair in as_list(fields.take("history") or [], "history"):
            if isinstance(pair, dict):
                turns += turns_in([pair], "history")
            elif isinstance(pair, list) and len(pair) == 2:
                turns += _text_or_turns(pair[0], "history", "user", is_cell=False)
                turns += _text_or_turns(pair[1], "history", "assistant", is_cell=False)
            else:
                raise UserError('"history" should list pairs of a question and an answer')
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
        if not has_system and isinstance(fields.peek(name) or None, str | list):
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


def conversation_of(messages: Sequence[Message]) -> Conversation:
    return conversation_in({"messages": list(messages)}, Form(("messages",)))


# Preferences, for DPO: a question with a chosen answer and a rejected one. The forms are those of
# TRL, LLaMA-Factory, ms-swift and OpenAI.

QUESTIONS_OF_PAIRS = (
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
    """Split two chats or texts into their shared start, or None, and the rest of each."""
    shared: Any = None
    if isinstance(chosen, list) and isinstance(rejected, list):
        shared = chosen[: _count_shared(chosen, rejected)]
    elif isinstance(chosen, str) and isinstance(rejected, str):
        # The answers may start alike, so the question ends with the last whole word they share.
        # In a script with no spaces, it ends with the last sentence.
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (these are no paths)
        shared = re.sub(r"[^\s\u3002\uff01\uff1f]*$", "", common) or common
    if not shared:
        return None, chosen, rejected
    return shared, chosen[len(shared) :], rejected[len(shared) :]


def pair_in(record: Mapping[str, Any], form: Form, prompt_field: str | None) -> list[Conversation]:
    """The conversation with the chosen answer, and that with the rejected one."""
    fields, is_cell = Fields(record), isinstance(record, Row)
    answers = [_as_turns(fields.take(name), name, is_cell) for name in form.fields]
    if form.fields == ("messages", "rejected_response") and isinstance(answers[0], list):
        turns = _text_or_turns(answers[1], form.fields[1], "assistant", is_cell)
        answers[1] = answers[0][:-1] + [message for message, _ in turns]
    names = [prompt_field] if prompt_field else QUESTIONS_OF_PAIRS
    present = [name for name in names if has_field(record, name) and name not in form.fields]
    if prompt_field and not present:
        raise UserError(f'there is no "{prompt_field}"')
    name = next(filter(fields.peek, present), (present or names)[0])
    question, others = fields.take(name), {key: fields.peek(key) for key in fields.unused()}
    if isinstance(question, dict) and "messages" in question:  # OpenAI's has any tools too
        others |= question
        question = others.pop("messages")
    question = _as_turns(question, name, is_cell)
    are_chats = [isinstance(x, list) and bool(x) and x[0]["role"] != "assistant" for x in answers]
    if any(are_chats) and not all(are_chats):
        raise UserError("one answer is a whole chat, and the other is not")
    if all(are_chats) or not present:
        shared, *answers = _split_off_question(*answers)
        question = shared or question
    elif isinstance(question, list) and question[-1:] == [{"role": "assistant", "content": ""}]:
        question = question[:-1]  # a transcript that ends by calling on the assistant

    chosen, rejected = (
        conversation_in(others | {name: question, key: answer}, Form((name, key)))
        for key, answer in zip(form.fields, answers, strict=True)
    )
    # Earlier answers that the two have in common would cancel out of the margin.
    start = _count_shared(chosen.messages, rejected.messages)
    return [
        side._replace(answers=[n for n in side.answers if n >= start], is_marked_bad=False)
        for side in (chosen, rejected)
    ]
