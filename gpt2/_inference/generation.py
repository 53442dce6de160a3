"""Generating tokens from a model, and ending the text at a stop string."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2._model.decoder import Decoder
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import SampleConfig
from gpt2.errors import DivergedError, UserError


def first_token(tokenizer: Tokenizer, vocab_size: int, documents: bool) -> int:
    """The token that stands in for an empty prompt.

    It is the start or end-of-text token if the model was trained on `documents`, or else a newline.
    """
    token = tokenizer.start_ids[-1] if tokenizer.start_ids else tokenizer.end_of_text
    if not documents:
        with contextlib.suppress(UserError, IndexError):  # a vocabulary may have no line end
            token = int(tokenizer.encode("\n")[-1])
    return token if token < vocab_size else 0


def generate(
    decoder: Decoder,
    prompt: Sequence[int],
    config: SampleConfig,
    *,
    vocab_size: int | None = None,
    reuse_cache: bool = False,
) -> Iterator[tuple[int, int]]:
    """Yield (row, id) for each token that is sampled. Every id is below `vocab_size`.

    The prompt has at least one id. No row ends early: the caller ignores what it does not want.
    Positions are absolute, so a full window cannot slide, and starts again from its later half.
    With `reuse_cache`, the decoder keeps the keys and values of the prompt's unchanged prefix.
    """
    generators = [np.random.default_rng([config.seed, row]) for row in range(decoder.batch)]
    length = min(len(prompt), decoder.window)
    tokens_BS = np.zeros((decoder.batch, decoder.window + 1), np.int32)
    tokens_BS[:, :length] = prompt[-length:]
    for count in range(config.max_tokens):
        if restart := length > decoder.window:
            length = max(decoder.window // 2, 1)
            tokens_BS[:, :length] = tokens_BS[:, -length:]
        if restart or not count:
            decoder.start(tokens_BS[:, :length], reuse_cache=reuse_cache)
        else:
            decoder.feed(tokens_BS[:, length - 1], length - 1)
        uniforms_B = np.array([1 - generator.random() for generator in generators])
        drawn_B = decoder.draw(uniforms_B, config, vocab_size)
        if (drawn_B < 0).any():
            raise DivergedError("the model's logits are not finite: its training diverged")
        tokens_BS[:, length] = drawn_B
        yield from enumerate(drawn_B.tolist())
        length += 1


class StopFilter:
    """Passes streamed text on up to a stop string, which may arrive in several pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def add(self, piece: str) -> str:
        """Take a piece, and return the text that cannot be the start of a stop string."""
        if self.has_stopped:
            return ""
        text = self._held + piece
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(places)]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def finish(self, piece: str) -> str:
        """Take the last piece, and return it with any text that was held back."""
        return self.add(piece) + self._held
