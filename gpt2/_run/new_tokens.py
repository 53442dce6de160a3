"""Fine-tuning with tokens that the model has no rows for, or whose rows were never trained."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.sources import ModelSource
from gpt2._model.lora import Lora, is_named_by_freeze
from gpt2._model.transformer import specs
from gpt2._tokenizer.tokenizers import Tokenizer, parsed_files
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

# A row counts as untrained if another is nearer to it than this share of the rows' usual spread.
# For the two tokens of SmolLM2-135M's template it is 0.03 or less, and in its Instruct model 0.16.
_SAME_ROW = 0.1


def in_words(tokens: Collection[int], tokenizer: Tokenizer) -> str:
    """The first few of some tokens, for a message."""
    named = ", ".join(tokenizer.decode([token]) for token in sorted(tokens)[:8])
    return named if len(tokens) <= 8 else f"{named} and {len(tokens) - 8:,} more"


def with_added_tokens(source: ModelSource, tokenizer: Tokenizer) -> ModelSource:
    """A trained model, with new rows for the tokens that were added to its tokenizer.

    One that only has a role, as for padding, is in no text and needs no row.
    """
    rows, has_more = source.config.vocab_size, False
    with contextlib.suppress(UserError):  # a run on token ids needs no tokenizer
        has_more = (
            bool(source.weights) and tokenizer.size_without_added <= rows < tokenizer.vocab_size
        )
    if not has_more:
        return source
    roles = parsed_files(tokenizer).named_tokens()
    idle = {text for role, text in roles.items() if role not in ("bos_token", "eos_token")}
    idle -= {tokenizer.decode([tokenizer.end_of_text]), roles.get("bos_token", "")}
    needed = [n for n in range(rows, tokenizer.vocab_size) if tokenizer.decode([n]) not in idle]
    if added := range(rows, max(needed, default=0) + 1):
        log.info("The model gets new rows for %s.", in_words(added, tokenizer))
    return source.with_vocabulary(added.stop)


def untrained_tokens(source: ModelSource, tokenizer: Tokenizer, used: NDArray[Any]) -> set[int]:
    """The special and added tokens in `used` whose row in the embedding or head is another's too.

    Pretraining pushes the rows of all the tokens that never occur in one direction.
    """
    ids: list[int] = np.unique(used[used < source.config.vocab_size]).tolist()
    special = set(tokenizer.special_ids.values()) if ids else set()  # it may have no files at hand
    tokens = [token for token in ids if token in special or token >= tokenizer.size_without_added]
    if not tokens or source.weights is None:
        return set()
    read, untrained = source.weights(), set[int]()
    for spec in (spec for spec in specs(source.config) if spec.by_token):
        rows_VC = read(spec)
        rows_VC = rows_VC - rows_VC.mean(0)
        squares_V = np.einsum("vc,vc->v", rows_VC, rows_VC)
        for token in tokens:
            distances_V = squares_V - 2 * (rows_VC @ rows_VC[token]) + squares_V[token]  # squared
            distances_V[token] = np.inf
            if distances_V.min() < _SAME_ROW**2 * squares_V.mean():
                untrained.add(token)
    return untrained


def with_rows(
    lora: Lora | None,
    untrained: set[int],
    config: TrainConfig,
    source: ModelSource,
    tokenizer: Tokenizer,
) -> Lora | None:
    """The adapters, with rows for the `untrained` tokens. It warns if --freeze rules that out."""
    matrices = [spec for spec in specs(source.config) if spec.by_token]
    if not untrained:
        return lora
    named = in_words(untrained, tokenizer)
    if any(is_named_by_freeze(config, spec) for spec in matrices):
        log.warning(
            "The rows of %s were never trained, and --freeze keeps them so. The model may not "
            "learn to read or write those tokens, or to stop.", named,
        )  # fmt: skip
    elif lora is not None:
        log.info("The rows of %s were never trained, so LoRA trains those too.", named)
        return dataclasses.replace(lora, tokens=tuple(sorted({*lora.tokens, *untrained})))
    return lora
