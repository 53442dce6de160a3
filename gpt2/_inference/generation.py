"""Drawing tokens from a model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def draw(logits_V: NDArray[Any], rng: np.random.Generator, config: SampleConfig) -> int:
    """One id. As in transformers, temperature comes first, then top-k, then top-p."""
    if not np.isfinite(logits_V).all():
        raise DivergedError("the model's logits are not finite: its training diverged")
    if config.temperature == 0:
        return int(logits_V.argmax())
    ids = np.arange(len(logits_V))
    if 0 < config.top_k < len(ids):
        ids = np.sort(np.argpartition(logits_V, -config.top_k)[-config.top_k :])
        logits_V = logits_V[ids]
    with np.errstate(over="ignore"):  # a tiny temperature gives -inf, which is right
        weights = np.exp((logits_V.astype(np.float64) - logits_V.max()) / config.temperature)
    if config.top_p < 1:
        kept = _nucleus(weights, config.top_p)
        ids, weights = ids[kept], weights[kept]
    bounds = weights.cumsum()
    return int(ids[np.searchsorted(bounds, (1 - rng.random()) * bounds[-1])])


def _nucleus(weights: NDArray[Any], share: float) -> NDArray[Any]:
    """The places of the fewest weights that make up `share` of their sum."""
    total = weights.sum()
    # All the weights under this floor add up to less than what is left out: they need no sorting.
    places = np.flatnonzero(weights >= (1 - share) * total / len(weights) / 2)
    places = places[np.argsort(-weights[places], kind="stable")]
    return places[: np.searchsorted(weights[places].cumsum(), share * total) + 1]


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
        logits_BV = decoder.logits()[:, :vocab_size]
        for row in live.copy():
            tokens_BS[row, length] = token = draw(logits_BV[row], generators[row], config)
            if token == stop:
                live.remove(row)
            else:
                yield row, token
        if not live:
            return
        length += 1
