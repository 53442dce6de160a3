"""A model's chat template, which turns a list of messages into the text that the model sees."""

import contextlib
import datetime
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from gpt2._data.chat import sandbox
from gpt2._tokenizer.tokenizer_files import TokenizerFiles
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError

Message = Mapping[str, Any]  # a "role", such as "user", its "content", and perhaps "tool_calls"

# For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)


class ChatTemplate:
    """A tokenizer's template, or the plain one. `now` is the date for a template to write."""

    def __init__(self, tokenizer: Tokenizer, now: datetime.datetime | None = None) -> None:
        self._tokenizer, self._now = tokenizer, now or datetime.datetime.now()
        files = TokenizerFiles(tokenizer.description, tokenizer.files())
        self.tokens = {"eos_token": tokenizer.decode([tokenizer.end_of_text])}
        self.tokens |= files.named_tokens()
        if start := files.start_token(tokenizer.decode(tokenizer.start_ids)):
            self.tokens["bos_token"] = start

        self._by_name = {"default": files.chat_template}
        if isinstance(files.chat_template, list):
            named = (each for each in files.chat_template if isinstance(each, dict))
            self._by_name = {str(each.get("name")): each.get("template") for each in named}
        own = self._by_name.get("default")
        self.is_plain = not own
        self.source = own or ("{{ bos_token }}" if tokenizer.start_ids else "") + PLAIN_TEMPLATE

    def _source_for(self, options: Mapping[str, Any]) -> str:
        return str((options.get("tools") and self._by_name.get("tool_use")) or self.source)

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        """The text. `options` are further variables, such as `tools`."""
        variables = {"tools": None, "documents": None, **self.tokens, **options}
        variables["messages"] = list(messages)
        try:
            return sandbox.render(self._source_for(options), variables, self._now)
        except sandbox.TemplateError as error:
            raise UserError(f"the model's chat template fails: {error}") from error

    def unread(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[str]:
        """Those of the variables in `options` that make no difference to the text."""
        source = self._source_for(options)
        unread = [name for name in options if not re.search(rf"\b{re.escape(name)}\b", source)]
        for name in {"tools", "documents"} & options.keys() - set(unread):
            with contextlib.suppress(UserError):  # a template that fails without it needs it
                if self.render(messages, options) == self.render(messages, {**options, name: None}):
                    unread.append(name)
        return unread

    def special_tokens_around_answers(self) -> tuple[set[str], list[str]]:
        """The special tokens that the template writes in a chat, and those that end an answer.

        A few templates end the last answer with another token than earlier ones. That comes first.
        """
        answer, special = uuid.uuid4().hex, self._tokenizer.special_ids
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
        texts = [self.render(turns, {"add_generation_prompt": False})]
        with contextlib.suppress(UserError):  # it may take only one exchange
            texts.append(self.render([*turns, turns[0]], {"add_generation_prompt": False}))
        written = {token for token in special for text in texts if token in text}
        rests = [text.rpartition(answer)[2].lstrip() for text in texts if answer in text]
        ends = [max(filter(rest.startswith, written), key=len, default="") for rest in rests]
        return written, list(filter(None, ends))
