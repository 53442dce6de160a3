"""Drawing tokens from a model."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2._data.tokenizers import Tokenizer
from gpt2._model.decoder import Decoder
from gpt2.config import SampleConfig
from gpt2.errors import DivergedError, UserError


def first_token(tokenizer: Tokenizer, vocab_size: int, documents: bool) -> int:
    """The token that a text starts after: a line end, unless the model has seen `documents`."""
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
    stop: int | None = None,
) -> Iterator[tuple[int, int]]:
    """Each new id, below `vocab_size`, after the number of the decoder's row that drew it.

    The prompt has at least one id. A row ends where it draws `stop`, which is not yielded.
    Positions are absolute, so a full window cannot slide: it starts again from its later half.
    """
    generators = [np.random.default_rng([config.seed, row]) for row in range(decoder.batch)]
    length, live = min(len(prompt), decoder.window), list(range(decoder.batch))
    tokens_BS = np.zeros((decoder.batch, decoder.window + 1), np.int32)
    tokens_BS[:, :length] = prompt[-length:]
    for count in range(config.max_tokens):
        if restart := length > decoder.window:
            length = max(decoder.window // 2, 1)
            tokens_BS[:, :length] = tokens_BS[:, -length:]
        if restart or not count:
            decoder.start(tokens_BS[:, :length])
        else:
            decoder.feed(tokens_BS[:, length - 1], length - 1)
        uniforms_B = np.array([1 - generator.random() for generator in generators])
        drawn_B = decoder.draw(uniforms_B, config, vocab_size)
        for row in live.copy():
            tokens_BS[row, length] = token = int(drawn_B[row])
            if token < 0:
                raise DivergedError("the model's logits are not finite: its training diverged")
            if token == stop:
                live.remove(row)
            else:
                yield row, token
        if not live:
            return
        length += 1
