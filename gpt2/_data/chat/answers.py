"""Finding a conversation's answers in the text that the chat template makes of it.

An answer is all that the model must write: from the end of its prompt through the token that ends
its turn. A template may leave parts of a conversation out. Qwen3's cuts the reasoning from every
answer but the last, so such an answer becomes a transcript of its own, in which it is the last.
What the template leaves out even then is listed in `left_out`.

All texts here are marked, as `chat_format.py` explains.
"""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from gpt2._data.chat.chat_format import ChatFormat, Message
from gpt2._data.chat.conversations import Conversation
from gpt2.errors import UserError

_CALLS = "tool_calls"
_WRITTEN_BY_THE_MODEL = ("content", "reasoning_content", "reasoning", "thinking", _CALLS)
_OPENING = 48  # the characters at the end of a prompt that may open its answer, as <think> does


class Transcript(NamedTuple):
    text: str
    answers: list[slice]  # where in the text they are


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (these are no paths)


def _squeezed(text: str) -> str:
    """The text without the white space and JSON's escapes, which templates change freely."""
    return re.sub(r"\\[nrt]|[\s\\]", "", text)


class AnswerFinder:
    """Renders one conversation, and keeps account of what the template leaves out."""

    def __init__(self, chat: ChatFormat, conversation: Conversation) -> None:
        self._chat, self._answers = chat, conversation.answers
        self.messages = chat.guarded_messages(conversation.messages)
        self._options = chat.guarded(conversation.options)
        self.left_out = {f'"{name}"' for name in chat.template.unread(self.messages, self._options)}

    def render(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        return self._chat.render(messages, self._options, as_prompt)

    def transcripts(self) -> list[Transcript]:
        """The texts to train on, which mostly is just one. The last has the latest answer."""
        whole, by_last_answer = Transcript(self.render(self.messages), []), {}
        for index in self._answers:
            text, answer = self._best_place(whole.text, index)
            missing = self._missing_from_answer(index, text, answer)
            self._note(index, missing)
            if _CALLS in missing:  # the model would learn to say nothing
                continue
            if whole.text.startswith(text[: answer.stop]):
                whole.answers.append(answer)
                last_in_whole = index
            elif index == len(self.messages) - 1 and text.startswith(whole.text[: answer.start]):
                whole, last_in_whole = Transcript(text, [*whole.answers, answer]), index
            else:
                by_last_answer[index] = Transcript(text, [answer])
        if whole.answers:
            by_last_answer[last_in_whole] = whole

        squeezed, is_read = _squeezed(whole.text), functools.cache(self._is_read)
        for index, message in enumerate(self.messages):
            keys = set(message) - {"role", "tool_call_id"}
            if index in self._answers:
                keys -= set(_WRITTEN_BY_THE_MODEL)
            kept = {key for key in keys if self._is_kept(message, key, squeezed) and is_read(key)}
            self._note(index, sorted(keys - kept))
        return [by_last_answer[index] for index in sorted(by_last_answer)]

    def _best_place(self, whole: str, index: int) -> tuple[str, slice]:
        """The text that keeps most of an answer, and where in it the answer is."""
        if _CALLS in self.messages[index]:
            return self._with_calls(index)
        in_whole = self._located(whole, self.messages, index)
        if not self._missing_from_answer(index, *in_whole):
            return in_whole
        up_to_it = self.messages[: index + 1]
        as_last = self._located(self.render(up_to_it), up_to_it, index)
        places = [in_whole, as_last, self._written_out(index, *as_last)]
        return min(places, key=lambda place: len(self._missing_from_answer(index, *place)))

    def _located(self, text: str, messages: Sequence[Message], index: int) -> tuple[str, slice]:
        """The text of some messages, and where in it one answer is.

        If the template ends the last message with no special token, it gets end-of-text there.
        """
        prompt = self.render(messages[:index], as_prompt=True) if index else None
        as_it_is = f"{prompt}{self._chat.marked(messages[index]['content'])}"
        if prompt and text.startswith(as_it_is + self._chat.marked_turn_end):
            return text, slice(len(prompt), len(as_it_is + self._chat.marked_turn_end))

        # The template changes something. Rendering a placeholder for the answer shows what.
        stand_in = uuid.uuid4().hex
        changed = list(messages)
        changed[index] = {**messages[index], "content": stand_in}
        before, found, after = self.render(changed).partition(stand_in)
        if not found:
            raise UserError("the model's chat template leaves out an answer of this conversation")
        start = len(prompt) if prompt and text.startswith(prompt) else _common_length(before, text)
        stop = len(text) - _common_length(after[::-1], text[::-1])
        if end := re.match(rf"\s*{self._chat.any_marked.pattern}", text[stop:]):
            return text, slice(start, stop + end.end())
        if index == len(messages) - 1:
            text = text[:stop] + self._chat.marked_end_of_text
            stop = len(text)
        return text, slice(start, stop)

    def _with_calls(self, index: int) -> tuple[str, slice]:
        """The text up to an answer that calls tools. A placeholder cannot stand for those."""
        text, end = self.render(self.messages[: index + 1]), self._chat.marked_turn_end
        start = _common_length(self.render(self.messages[:index], as_prompt=True), text)
        if end in text[start:]:
            text = text[: text.index(end, start) + len(end)]
        elif re.search(rf"{self._chat.any_marked.pattern}\s*$", text[start:]):  # a call's own end
            text = text.rstrip()
        else:
            text += self._chat.marked_end_of_text
        return text, slice(start, len(text))

    def _written_out(self, index: int, text: str, answer: slice) -> tuple[str, slice]:
        """The prompt with the whole answer after it, for a template that cuts all reasoning.

        The prompt of DeepSeek-R1's has already opened the reasoning, which is not done twice.
        """
        content = self._chat.marked(self.messages[index]["content"])
        prompt = self.render(self.messages[:index], as_prompt=True)
        if "</think>" not in content or prompt.rstrip().endswith("</think>"):
            return text, answer
        if prompt.rstrip().endswith("<think>"):
            content = content.lstrip().removeprefix("<think>").lstrip()
        text = prompt + content + self._chat.marked_turn_end
        return text, slice(len(prompt), len(text))

    def _is_read(self, key: str) -> bool:
        """Whether the template reads this key of the messages: the text changes without it."""
        if key != "content":
            without = [{k: x for k, x in each.items() if k != key} for each in self.messages]
            with contextlib.suppress(UserError):  # a template that fails without it needs it
                return self.render(without) != self.render(self.messages)
        return True

    def _is_kept(self, message: Message, key: str, squeezed_text: str) -> bool:
        if key != _CALLS:
            return _squeezed(self._chat.marked(str(message[key]))) in squeezed_text
        # The message's own words may name the tool too.
        words = _squeezed(self._chat.marked(message["content"]))
        names = (_squeezed(self._chat.marked(x["function"]["name"])) for x in message[key])
        return all(name in squeezed_text.replace(words, "", 1) for name in names)

    def _missing_from_answer(self, index: int, text: str, answer: slice) -> list[str]:
        message = self.messages[index]
        keys = [key for key in _WRITTEN_BY_THE_MODEL if key in message]
        opened, scored = text[max(answer.start - _OPENING, 0) : answer.stop], text[answer]
        return [
            key
            for key in keys
            if not self._is_kept(message, key, _squeezed(opened if key == "content" else scored))
        ]

    def _note(self, index: int, keys: Sequence[str]) -> None:
        role = self.messages[index]["role"]
        for key in keys:
            what = "some of the text" if key == "content" else f'the "{key[:40]}"'
            self.left_out.add(f"{what} of the {role}'s messages")
