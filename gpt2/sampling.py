"""Generating text from a trained model."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from gpt2._data.chat.chat_format import ChatTemplate
from gpt2._inference.loaded_model import LoadedModel
from gpt2._settings import DType, FrozenDType, KernelChoice, Name
from gpt2.config import SampleConfig

__all__ = ["Sampler"]

_log = logging.getLogger(__name__)


class Sampler:
    """Loads a model once, for any number of prompts. The arguments are the command's flags."""

    def __init__(
        self,
        model: Name,
        *,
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
        if not ChatTemplate(self._model.tokenizer).is_plain:
            _log.info(
                "%s has a chat template, which a sample does not use. To ask it questions, use "
                "`gpt2 chat` or `gpt2 generate`.", model,
            )  # fmt: skip

    def config(self, **settings: Any) -> SampleConfig:
        """A SampleConfig with these settings, and otherwise the model's own or the defaults."""
        return self._model.sample_config(SampleConfig(), settings)

    def stream(
        self, prompt: str = "", config: SampleConfig | None = None
    ) -> Iterator[tuple[int, str]]:
        """Yield (sample number, piece of text) as the continuations are generated."""
        pieces = self._model.stream(self._model.plain_prompt(prompt), config or self.config())
        return ((row, piece) for row, piece in pieces if piece)

    def complete(
        self, prompt: str | Sequence[str] = "", config: SampleConfig | None = None
    ) -> list[str]:
        """Each sample's continuation, without the prompt. Several prompts give theirs in turn."""
        config = config or self.config()
        prompts = map(self._model.plain_prompt, [prompt] if isinstance(prompt, str) else prompt)
        repeated = dict(enumerate(each for each in prompts for _ in range(config.num_samples)))
        return [answer.text for answer in self._model.answers(repeated, config)]
