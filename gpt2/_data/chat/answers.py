"""Each answer of a conversation, with the prompt that comes before it.

An example is the prompt exactly as inference builds it, followed by the answer. An answer is all
that the model must write, through the token that ends its turn. The text of a whole chat would not
do: Mistral's template writes the system message only into the last question, Qwen3's cuts the
reasoning from earlier answers, and DeepSeek-R1's opens the reasoning only in a prompt.

All texts here are marked, as `chat_format.py` explains.
"""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Iterator, Sequence

from gpt2._data.chat.chat_format import ChatFormat, Message, RefusedChatError
from gpt2._data.chat.conversations import Conversation
from gpt2.errors import UserError

_CALLS = "tool_calls"
_WRITTEN_BY_THE_MODEL = ("content", "reasoning_content", "reasoning", "thinking", _CALLS)
_OPENING = 48  # the characters at the end of a prompt that may open its answer, as <think> does


def _squeezed(text: str) -> str:
    """The text without the white space and JSON's escapes, which templates change freely."""
    return re.sub(r"\\[nrt]|[\s\\]", "", text)


class AnswerFinder:
    """Renders one conversation, and keeps account of what the template leaves out."""

    def __init__(self, chat: ChatFormat, conversation: Conversation) -> None:
        self._chat, self._answers = chat, conversation.answers
        self._first = conversation.messages[0]
        self.messages = chat.guarded_messages(list(map(self._without_end, conversation.messages)))
        self._options = chat.guarded(conversation.options)
        self.left_out = {f'"{name}"' for name in chat.template.unread(self.messages, self._options)}

    def _without_end(self, message: Message) -> Message:
        """Some files have the token that ends an answer in its text. The template adds it again."""
        for end in self._chat.ends:
            if message["role"] == "assistant" and message["content"].rstrip().endswith(end):
                return {**message, "content": message["content"].rstrip().removesuffix(end)}
        return message

    def render(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        return self._chat.render(messages, self._options, as_prompt)

    @functools.cached_property
    def _whole(self) -> str:
        return self.render(self.messages)

    def prompt(self, count: int) -> str:
        """The prompt for the answer to the first `count` messages, in training as in inference."""
        if count == 0:  # the assistant speaks first, and few templates take an empty chat
            return self._around_answer(0)[0]
        templated = self._chat.as_templated(self._first["content"]) if count == 1 else None
        return templated or self.render(self.messages[:count], as_prompt=True)

    def answer(self, index: int, prompt: str) -> str:
        """One answer as the template writes it, through the token that ends it."""
        message, end = self.messages[index], self._chat.marked_turn_end
        content = self._chat.marked(message["content"])
        is_just_text = not message.keys() & _WRITTEN_BY_THE_MODEL[1:]
        if is_just_text and self._whole.startswith(prompt + content + end):
            return content + end

        answer = self._as_last_message(index, prompt)
        if "</think>" in content and "</think>" not in answer:  # the template cuts all reasoning
            answer = content + end
        if prompt.rstrip().endswith("<think>") and answer.lstrip().startswith("<think>"):
            return answer.lstrip().removeprefix("<think>").lstrip()
        if prompt.rstrip().endswith("</think>") and "</think>" in answer:  # reasoning is turned off
            return answer.rpartition("</think>")[2].lstrip()
        return answer

    def _as_last_message(self, index: int, prompt: str) -> str:
        """What the template writes for an answer that ends the chat, when it keeps the most."""
        text, end = self.render(self.messages[: index + 1]), self._chat.marked_turn_end
        before, after = prompt, ""
        if not (text.startswith(prompt) and end in text[len(prompt) :]):
            before, after = self._around_answer(index)
        if text.startswith(prompt):
            before = prompt
        elif not prompt[-1:].isspace() and before.rstrip().endswith(prompt[-4:]):
            before = before.rstrip()  # the model writes the space that opens its answer
        answer = text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071  (no paths)
        if end in answer:
            return answer[: answer.index(end) + len(end)]
        if re.search(rf"{self._chat.any_marked.pattern}\s*$", answer):  # as a call's own end
            return answer.rstrip()
        return answer.removesuffix(after) + self._chat.marked_end_of_text

    def _around_answer(self, index: int) -> tuple[str, str]:
        """What the template writes before and after the text of a last answer."""
        stand_in = uuid.uuid4().hex
        text = self.render([*self.messages[:index], {"role": "assistant", "content": stand_in}])
        before, found, after = text.partition(stand_in)
        if not (found or _CALLS in self.messages[index]):
            raise RefusedChatError("the model's chat template leaves out an answer")
        return before, after

    def exchanges(self) -> Iterator[tuple[str, str]]:
        """Yield each answer to learn, after its prompt. `left_out` is whole once all have come."""
        text = ""
        for index in self._answers:
            answer = self.answer(index, prompt := self.prompt(index))
            missing = self._missing_from_answer(index, prompt, answer)
            self._note(index, missing)
            if _CALLS not in missing:  # or else the model would learn to say nothing
                text = prompt + answer
                yield prompt, answer

        squeezed, is_read = _squeezed(text + self._whole), functools.cache(self._is_read)
        for index, message in enumerate(self.messages):
            keys = set(message) - {"role", "tool_call_id"}
            if index in self._answers:
                keys -= set(_WRITTEN_BY_THE_MODEL)
            kept = {key for key in keys if self._is_kept(message, key, squeezed) and is_read(key)}
            self._note(index, sorted(keys - kept))

    def _is_read(self, key: str) -> bool:
        """Whether the template reads this key of the messages: the text changes without it."""
        if key != "content":
            without = [{k: x for k, x in each.items() if k != key} for each in self.messages]
            with contextlib.suppress(UserError):  # a template that fails without it needs it
                return self.render(without) != self._whole
        return True

    def _is_kept(self, message: Message, key: str, squeezed_text: str) -> bool:
        if key != _CALLS:
            return _squeezed(self._chat.marked(str(message[key]))) in squeezed_text
        # The message's own words may name the tool too.
        words = _squeezed(self._chat.marked(message["content"]))
        names = (_squeezed(self._chat.marked(x["function"]["name"])) for x in message[key])
        return all(name in squeezed_text.replace(words, "", 1) for name in names)

    def _missing_from_answer(self, index: int, prompt: str, answer: str) -> list[str]:
        message = self.messages[index]
        keys = [key for key in _WRITTEN_BY_THE_MODEL if key in message]
        opened = prompt[-_OPENING:] + answer
        return [
            key
            for key in keys
            if not self._is_kept(message, key, _squeezed(opened if key == "content" else answer))
        ]

    def _note(self, index: int, keys: Sequence[str]) -> None:
        role = self.messages[index]["role"]
        for key in keys:
            what = "some of the text" if key == "content" else f'the "{key[:40]}"'
            self.left_out.add(f"{what} of the {role}'s messages")


def prompt_ids(chat: ChatFormat, messages: Sequence[Message]) -> list[int]:
    """The ids of the prompt that training would put before the next answer to these messages."""
    asked = Conversation(list(messages), answers=[], options={}, is_marked_bad=False, unused=[])
    ids, _ = chat.encode_marked(AnswerFinder(chat, asked).prompt(len(messages)))
    return ids
