"""From a conversation to token ids: the model's chat template writes a text, which is then encoded.

Special tokens that the template writes get their ids. Those inside a message stay plain text, so
that no message can end a turn or forge one. Only an answer may use the tokenizer's other special
tokens, such as those that a user has added for a task.

To tell the two apart, the rendered text is *marked*: a random marker stands before each special
token that is to get its id.
"""

import contextlib
import datetime
import functools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpt2._data.chat import sandbox
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT, TEMPLATE_FILES
from gpt2._tokenizer.tokenizers import Tokenizer, parsed_files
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


_DATE = datetime.datetime(2024, 7, 26)
_ASKS_FOR_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class RefusedChatError(UserError):
    """The template fails on one chat, as many do on purpose if the speakers take no turns."""


def with_fixed_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer for a run on chats, whose template writes the same on any day and anywhere.

    Checkpoints and exports keep it. A model with no template gets the plain one, and a template
    that writes today's date gets one date for good.
    """
    changed = {}
    for name, source in ChatTemplate(tokenizer).by_name.items():
        fixed = _ASKS_FOR_THE_DATE.sub(lambda call: json.dumps(_DATE.strftime(call[2])), source)
        if name in TEMPLATE_FILES and fixed != parsed_files(tokenizer).chat_templates.get(name):
            changed[TEMPLATE_FILES[name]] = fixed.encode()
    return tokenizer.with_files(changed) if changed else tokenizer


class ChatTemplate:
    """A tokenizer's template, or the plain one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, files = tokenizer, parsed_files(tokenizer)
        self.tokens = {"eos_token": tokenizer.decode([tokenizer.end_of_text])}
        self.tokens |= files.named_tokens()
        if start := files.start_token(tokenizer.decode(tokenizer.start_ids)):
            self.tokens["bos_token"] = start
        plain = ("{{ bos_token }}" if tokenizer.start_ids else "") + PLAIN_TEMPLATE
        self.by_name = {"default": plain} | files.chat_templates
        self.source, self.is_plain = self.by_name["default"], "default" not in files.chat_templates

    def _source_for(self, options: Mapping[str, Any]) -> str:
        return str((options.get("tools") and self.by_name.get("tool_use")) or self.source)

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        """The text. `options` are further variables, such as `tools`."""
        variables = {"tools": None, "documents": None, **self.tokens, **options}
        variables["messages"] = list(messages)
        try:
            return sandbox.render(self._source_for(options), variables)
        except sandbox.TemplateError as error:
            raise RefusedChatError(f"the model's chat template fails: {error}") from error
        except TimeoutError as error:
            raise UserError(f"the model's chat template fails: {error}") from error

    def around(self, *roles: str, system: str | None = None) -> list[str]:
        """What a prompt with messages of these roles has before, between and after their texts."""
        stand_in = uuid.uuid4().hex
        messages = [{"role": role, "content": stand_in} for role in roles]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        return self.render(messages, {"add_generation_prompt": True}).split(stand_in)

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


def _with_each_text(change: Callable[[str], str], value: Any) -> Any:
    """A copy of a value from JSON, in which `change` has been applied to every string."""
    if isinstance(value, dict):
        return {change(str(key)): _with_each_text(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_each_text(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


class ChatFormat:
    """A tokenizer with its chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from tokenizers import AddedToken, processors

        self.template = ChatTemplate(tokenizer)
        self._mark, self._split = uuid.uuid4().hex, uuid.uuid4().hex
        end_of_text = tokenizer.decode([tokenizer.end_of_text])

        # This copy of the tokenizer encodes special tokens as plain text. For each, it gets a new
        # token with the marker in front.
        self._tokenizer = parsed_files(tokenizer).whole_tokenizer()
        added = self._tokenizer.get_added_tokens_decoder()
        special = {number: token for number, token in added.items() if token.special}
        special.setdefault(tokenizer.end_of_text, AddedToken(end_of_text))
        self._tokenizer.add_special_tokens([special[tokenizer.end_of_text]])
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
        self._real_ids = {}
        for number, token in special.items():
            marked = self._mark + token.content
            options = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
            self._tokenizer.add_tokens([AddedToken(marked, **options)])
            self._real_ids[self._tokenizer.token_to_id(marked)] = number
        self._tokenizer.add_tokens([AddedToken(self._split, normalized=False)])
        names = sorted((token.content for token in special.values()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)))

        written, turn_ends = self.template.special_tokens_around_answers()
        self.reserved = {END_OF_TEXT, *written, *self.template.tokens.values()}
        self.reserved -= {"<think>", "</think>"}  # which the model writes too
        self.ends = (*turn_ends, end_of_text)
        self.marked_end_of_text = self._mark + end_of_text
        self.marked_turn_end = self._mark + self.ends[0]
        self.any_marked = re.compile(f"{self._mark}(?:{self._special.pattern})")

    def guarded(self, value: Any, is_answer: bool = False) -> Any:
        """Break up the special tokens that a message spells out, so that they stay plain text."""

        def split(found: re.Match[str]) -> str:
            gets_its_id = is_answer and found[0] not in self.reserved
            return found[0] if gets_its_id else self._split.join(found[0])

        return _with_each_text(functools.partial(self._special.sub, split), value)

    def guarded_messages(self, messages: Sequence[Message]) -> list[Message]:
        return [self.guarded(dict(each), each.get("role") == "assistant") for each in messages]

    def marked(self, guarded_text: str) -> str:
        """Put the marker before each whole special token, and rejoin those that were broken up."""
        text = self._special.sub(lambda found: self._mark + found[0], guarded_text)
        return text.replace(self._split, "")

    def kept_as_text(self, marked_text: str) -> set[str]:
        """The special tokens that a marked text only spells out."""
        return set(self._special.findall(self.any_marked.sub(" ", marked_text)))

    def without_end(self, marked_answer: str) -> str:
        """An answer as it reads: without the token that ends it, and without markers."""
        return re.sub(f"{self.any_marked.pattern}$", "", marked_answer).replace(self._mark, "")

    def encode_marked(self, marked_text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """A marked text's ids, and where each token starts and stops in it."""
        try:
            encoding = self._tokenizer.encode(marked_text, add_special_tokens=False)
        except Exception as error:  # the library raises nothing more specific
            raise UserError(f"the tokenizer cannot encode this conversation: {error}") from error
        return [self._real_ids.get(number, number) for number in encoding.ids], encoding.offsets

    def encode_exchange(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """The ids of a marked prompt, just as a model is asked with them, and of its answer."""
        asked, whole = (self.encode_marked(text)[0] for text in (prompt, prompt + answer))
        if whole[: len(asked)] == asked:
            return asked, whole[len(asked) :]
        # A token would span the two, which no model that is given the prompt could write.
        return asked, self.encode_marked(self._split + answer)[0][1:]

    @functools.cached_property
    def _around_a_question(self) -> list[str]:
        return self.template.around("user")

    def as_templated(self, text: str) -> str | None:
        """The marked prompt, if a text has been through the template already; or else None."""
        opening, closing = self._around_a_question[0], self._around_a_question[-1]
        start = self.template.tokens.get("bos_token", "")
        bare, first_letters = text.removeprefix(start), opening.removeprefix(start)[:4]
        is_alike = bare.startswith(first_letters) and closing.strip() in bare
        if not (is_alike and first_letters and closing.strip()):
            return None
        if bare.rstrip().endswith(closing.strip()):  # a table may have lost the last line end
            bare = bare.rstrip() + closing[len(closing.rstrip()) :]
        return self.marked(start + bare if opening.startswith(start) else bare)

    def render(
        self, guarded: Sequence[Message], options: Mapping[str, Any], as_prompt: bool
    ) -> str:
        """The marked text of guarded messages. `as_prompt` adds the start of the model's turn.

        Every prompt comes from here, in training as in inference.
        """
        variables = {**options, "add_generation_prompt": as_prompt}
        return self.marked(self.template.render(guarded, variables))
