"""Parsing a record's values: texts, lists of messages, tools and calls of them.

Each comes out in the form that chat templates take, which is OpenAI's.
"""

import ast
import contextlib
import json
import re
from typing import Any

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
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f'"{name}" holds {str(value)[error.start]!a}, half of a character'
        ) from error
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
