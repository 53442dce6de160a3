"""A conversation with a model."""

import bisect
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from gpt2._data.chat.answers import prompt_ids
from gpt2._inference.loaded_model import LoadedModel
from gpt2._settings import DType, FrozenDType, KernelChoice, Name
from gpt2.config import SampleConfig
from gpt2.errors import UserError

__all__ = ["Chat"]

_log = logging.getLogger(__name__)


class Chat:
    """Loads a model once, and remembers the turns. The arguments are the command's flags.

    `messages` holds the conversation, as dictionaries of "role" and "content". You may change it.
    """

    def __init__(
        self,
        model: Name,
        *,
        system: str | None = None,
        tokenizer: Name | None = None,
        base_model: Name | None = None,
        kernels: KernelChoice = "auto",
        dtype: DType | None = None,
        frozen_dtype: FrozenDType | None = None,
        require_gpu: bool = False,
    ) -> None:
        self._model = LoadedModel(
            model, tokenizer, base_model, kernels, dtype, frozen_dtype, require_gpu
        )
        if self._model.chat_format.template.is_plain:
            _log.warning("%s has no chat template, so it may not know how to answer.", model)
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def config(self, **settings: Any) -> SampleConfig:
        """A SampleConfig with these settings, and otherwise the model's own or the defaults."""
        return self._model.sample_config(SampleConfig(max_tokens=512), settings)

    def reset(self) -> None:
        """Forget the conversation, except for the system message."""
        self.messages = [message for message in self.messages if message["role"] == "system"]

    def reply(self, text: str, config: SampleConfig | None = None) -> str:
        """The model's answer to the user's next message."""
        return "".join(self.stream(text, config))

    def stream(self, text: str, config: SampleConfig | None = None) -> Iterator[str]:
        """Yield the answer in pieces as it is generated. A partial answer stays in `messages`."""
        config = config or self.config()
        if config.num_samples != 1:
            raise UserError("a chat has one answer to each message: leave num_samples at 1")
        if self._model.conventions.labels:  # a classifier has learnt from one text at a time
            self.reset()
        asked = [*self.messages, {"role": "user", "content": text}]
        prompt = self._model.chat_prompt(self._ids_that_fit(asked, config.max_tokens))
        assert prompt is not None
        # Each turn has its own random numbers, or a repeated question would get the same answer.
        config = dataclasses.replace(config, seed=config.seed + len(asked) // 2, stop_at_end=True)
        pieces = self._model.stream_reply(prompt, config)
        answer = {"role": "assistant", "content": ""}
        self.messages = [*asked, answer]
        for piece in pieces:
            answer["content"] += piece
            yield piece

    def _ids_that_fit(self, messages: list[dict[str, str]], max_tokens: int) -> list[int]:
        """The conversation's ids. The earliest turns are dropped until an answer has room."""
        window = self._model.window
        room = window - min(max_tokens, window // 4)
        system = messages[:1] if messages[0]["role"] == "system" else []
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        starts = [len(system), *starts[1:]]

        def ids_from(start: int) -> list[int]:
            return prompt_ids(self._model.chat_format, [*system, *messages[start:]])

        dropped = bisect.bisect(starts[:-1], False, key=lambda start: len(ids_from(start)) <= room)
        if len(ids := ids_from(starts[dropped])) <= window:
            if dropped:
                _log.info("The window is full, so the model no longer sees the first turns.")
            return ids
        raise UserError(
            f"this message has {len(ids):,} tokens, and the model sees only {window:,}: shorten it"
        )
