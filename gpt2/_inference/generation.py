"""Generating from a model: `generate` draws tokens, and `generate_texts` makes texts of them.

A `Writer` brings the prompts, the decoder and the model's own end tokens.
"""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from gpt2._model.decoder import Decoder
from gpt2._tokenizer.tokenizers import TextStream, Tokenizer
from gpt2.config import SampleConfig
from gpt2.errors import UserError


@dataclasses.dataclass(frozen=True)
class Prompt:
    ids: list[int]
    most_tokens: int = sys.maxsize  # in its continuation, whatever `max_tokens` allows
    is_chat: bool = False  # then a classifier answers it with a label


FinishReason = Literal["stop", "length"]  # as in OpenAI's API: the text has ended, or was cut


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
    prompts: Mapping[int, Sequence[int]],
    config: SampleConfig,
    *,
    vocab_size: int | None = None,
    ended: Container[int] = (),
    reuse_cache: bool = False,
) -> Iterator[tuple[int, int]]:
    """Continue numbered prompts side by side, and yield (number, id) for each token that is drawn.

    A prompt has at least one id, and its number seeds its draws. The caller ends a continuation by
    adding its number to `ended`. Positions are absolute, so a full window cannot slide, and starts
    again from its later half. With `reuse_cache`, the decoder keeps the keys and values of a lone
    prompt's unchanged prefix. Every id is below `vocab_size`.
    """
    generators = {number: np.random.default_rng([config.seed, number]) for number in prompts}
    seen = {number: list(prompt[-decoder.window :]) for number, prompt in prompts.items()}
    numbers = list(prompts)  # of the sequence in each row of the decoder
    for count in range(config.max_tokens):
        if count == 0:
            decoder.start(list(seen.values()), reuse_cache=reuse_cache)
        else:
            _feed_last_tokens(decoder, [seen[number] for number in numbers])
        uniforms_B = np.array([1 - generators[number].random() for number in numbers])
        drawn_B = decoder.draw(uniforms_B, config, vocab_size)
        if (drawn_B < 0).any():
            raise decoder.model.backend.logits_error()
        for number, token in zip(numbers, drawn_B.tolist(), strict=True):
            seen[number].append(token)
            yield number, token

        # The last row takes the place of one that has ended, so that the batch shrinks.
        for row in reversed(range(len(numbers))):
            if numbers[row] in ended:
                last = numbers.pop()
                if row < len(numbers):
                    decoder.move(len(numbers), row)
                    numbers[row] = last
        if not numbers:
            return


def _feed_last_tokens(decoder: Decoder, sequences: list[list[int]]) -> None:
    """Feed each sequence's newest token. One that has outgrown the window loses its first half."""
    restarted = {}
    for row, tokens in enumerate(sequences):
        if len(tokens) > decoder.window:
            del tokens[: -max(decoder.window // 2, 1)]
            restarted[row] = tokens[:-1]
    if restarted:
        decoder.fill(restarted)
    decoder.feed([tokens[-1] for tokens in sequences], [len(tokens) - 1 for tokens in sequences])


def generate_texts(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: Mapping[int, Prompt],
    config: SampleConfig,
    ends: Container[int],
    reuse_cache: bool = False,
) -> Iterator[tuple[int, str, FinishReason | None]]:
    """For each token, yield its prompt's number, the new text, and if that is its last, why.

    A text ends at a stop string, at its limit of tokens, or at one of the tokens in `ends`.
    """
    ended = set[int]()
    ids = {number: prompt.ids for number, prompt in prompts.items()}
    left = {number: min(x.most_tokens, config.max_tokens) for number, x in prompts.items()}
    texts = {number: TextStream(tokenizer, ids[number]) for number in prompts}
    filters = {number: StopFilter(config.stop) for number in prompts}
    for number, token in generate(
        decoder, ids, config, vocab_size=tokenizer.vocab_size, ended=ended, reuse_cache=reuse_cache
    ):
        left[number] -= 1
        piece = "" if token in ends else filters[number].add(texts[number].add(token))
        has_stopped = token in ends or filters[number].has_stopped
        if has_stopped or not left[number]:
            piece += filters[number].finish(texts[number].rest())
            ended.add(number)
            yield number, piece, "stop" if has_stopped else "length"
        else:
            yield number, piece, None


def classify(
    decoder: Decoder, prompts: Sequence[Sequence[int]], labels: Collection[tuple[int, ...]]
) -> list[tuple[tuple[int, ...], float]]:
    """Each prompt's label, and its probability if only tokens that lead to a label may be drawn.

    A label is the ids of a whole answer. Each token is the likeliest of those that may come next,
    so a greedy program that knows nothing of the labels writes the same, if it writes a label.
    """
    possible, confidences = [list(labels) for _ in prompts], [1.0] * len(prompts)
    decoder.start(prompts)
    for count in itertools.count():
        if not np.isfinite(logits_BV := decoder.logits()).all():
            raise decoder.model.backend.logits_error()
        tokens = [0] * len(prompts)
        for row, own in enumerate(possible):
            if len(own) > 1:
                logits_K = logits_BV[row, (choices := sorted({label[count] for label in own}))]
                tokens[row] = choices[logits_K.argmax()]
                confidences[row] /= float(np.exp(logits_K - logits_K.max()).sum())
                possible[row] = [label for label in own if label[count] == tokens[row]]
        if all(len(own) == 1 for own in possible):
            break
        decoder.feed(tokens, [min(len(prompt) + count, decoder.window - 1) for prompt in prompts])
    return [(own[0], confidence) for own, confidence in zip(possible, confidences, strict=True)]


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
