"""Turning a conversation into token ids, by the model's chat template.

A template is a small Jinja program that comes with a model, so it runs in Jinja's sandbox. Special
tokens that the template writes get their ids. Those inside a message stay plain text.
"""

import datetime
import json
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpt2._tokenizer.tokenizer_files import TokenizerFiles
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError

Message = Mapping[str, str]  # a "role", such as "user", and its "content"

# For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compiled(source: str, now: datetime.datetime) -> Any:
    """Compile a template with the options and the functions that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = now.strftime
    # transformers' own tag only marks the answers, so it becomes a block that changes nothing.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))


def _own_template(files: TokenizerFiles) -> Any:
    """The model's default chat template, or None."""
    template = files.chat_template
    if isinstance(template, list):  # of templates with names
        named = (each for each in template if isinstance(each, dict))
        return next((each.get("template") for each in named if each.get("name") == "default"), None)
    return template


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (these are no paths)


class ChatFormat:
    """A tokenizer with its chat template. `now` is the date for templates that write one."""

    def __init__(self, tokenizer: Tokenizer, now: datetime.datetime | None = None) -> None:
        from tokenizers import AddedToken, processors

        self._now = now or datetime.datetime.now()
        files = TokenizerFiles(tokenizer.description, tokenizer.files())
        end = tokenizer.decode([tokenizer.end_of_text])
        self._variables = {
            "bos_token": tokenizer.decode(tokenizer.start_ids) or end,
            "eos_token": end,
        }
        for key in files.config:
            if key.endswith("_token") and (text := files.special_token(key)):
                self._variables[key] = text
        own = _own_template(files)
        self.is_plain = not own
        self.template = own or ("{{ bos_token }}" if tokenizer.start_ids else "") + PLAIN_TEMPLATE
        self._compiled: Any = None

        # This copy of the tokenizer encodes special tokens as plain text. For each, it gets a new
        # token with a random marker in front, which `_text` puts before the template's own.
        self._tokenizer = files.whole_tokenizer(warn=False)  # opening it has warned
        added = self._tokenizer.get_added_tokens_decoder()
        special = {number: token for number, token in added.items() if token.special}
        special.setdefault(tokenizer.end_of_text, AddedToken(end))
        self._tokenizer.add_special_tokens([special[tokenizer.end_of_text]])
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
        self._mark, self._split = uuid.uuid4().hex, uuid.uuid4().hex
        self._real_ids = {}
        for number, token in special.items():
            marked = self._mark + token.content
            options = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
            self._tokenizer.add_tokens([AddedToken(marked, **options)])
            self._real_ids[self._tokenizer.token_to_id(marked)] = number
        names = sorted((token.content for token in special.values()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)))

        # An answer ends with the first special token that the template writes after it.
        self.end_ids, self._end = {tokenizer.end_of_text}, self._mark + end
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self._mark}]
        after = self._render(turns, False).rpartition(self._mark)[2].lstrip()
        if found := self._special.match(after):
            self.end_ids.add(self._tokenizer.token_to_id(found[0]))

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        try:
            self._compiled = self._compiled or _compiled(self.template, self._now)
            variables: dict[str, Any] = {"tools": None, "documents": None, **self._variables}
            variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
            return str(self._compiled.render(variables))
        except Exception as error:  # a template may fail in any way
            raise UserError(
                f"the model's chat template fails on this conversation: {error}"
            ) from error

    def _text(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        """The rendered text, with a marker before each special token that the template wrote."""

        # While the template runs, a message's special tokens are broken up, to get no marker.
        def split(found: re.Match[str]) -> str:
            return self._split.join(found[0])

        guarded = [
            {key: self._special.sub(split, text) for key, text in message.items()}
            for message in messages
        ]
        text = self._render(guarded, add_generation_prompt)
        return self._special.sub(lambda found: self._mark + found[0], text).replace(self._split, "")

    def _encoded(self, text: str) -> tuple[list[int], Any]:
        """The ids of a marked text, and the `tokenizers.Encoding` with their offsets."""
        try:
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # the library raises nothing more specific
            raise UserError(f"the tokenizer cannot encode this conversation: {error}") from error
        return [self._real_ids.get(number, number) for number in encoding.ids], encoding

    def encode(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> list[int]:
        """A conversation's ids. `add_generation_prompt` appends the start of the model's turn."""
        return self._encoded(self._text(messages, add_generation_prompt))[0]

    def encode_with_answers(
        self, messages: Sequence[Message], answers: Sequence[int]
    ) -> tuple[list[int], NDArray[Any]]:
        """A conversation's ids, and a mask of those in the messages numbered in `answers`.

        An answer is all that the model must write: from the end of its prompt through the token
        that ends its turn. If the template ends the last answer with no such token, end-of-text is
        added.
        """
        text = self._text(messages, False)
        spans = [self._answer_in(text, messages, index) for index in answers]
        start, stop, is_ended = spans[-1]
        if not is_ended and answers[-1] == len(messages) - 1:
            text, spans[-1] = text[:stop] + self._end, (start, stop + len(self._end), True)
        ids, encoding = self._encoded(text)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        return ids, np.any([(stops > start) & (starts < stop) for start, stop, _ in spans], 0)

    def _answer_in(
        self, text: str, messages: Sequence[Message], index: int
    ) -> tuple[int, int, bool]:
        """Where an answer starts and stops in `text`, and whether a special token ends it.

        It renders the conversation with a placeholder for that answer, and compares the two texts.
        """
        stand_in = uuid.uuid4().hex
        changed = list(messages)
        changed[index] = {**messages[index], "content": stand_in}
        before, found, after = self._text(changed, False).partition(stand_in)
        if not found:
            raise UserError("the model's chat template leaves out an answer of this conversation")
        prompt = self._text(messages[:index], True) if index else None
        start = len(prompt) if prompt and text.startswith(prompt) else _common_length(before, text)
        stop = len(text) - _common_length(after[::-1], text[::-1])
        end = re.match(rf"\s*{self._mark}(?:{self._special.pattern})", text[stop:])
        return start, stop + (end.end() if end else 0), end is not None
