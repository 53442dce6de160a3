"""Bits per byte: a loss that compares between tokenizers, as one in nats a token does not."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError


def bits_per_byte(loss: float, tokens: int, text_bytes: float) -> float:
    """From a mean loss in nats a token. It is NaN if the bytes are not known, or are none."""
    return loss * tokens / math.log(2) / text_bytes if text_bytes else math.nan


class ByteCounter:
    """Counts the UTF-8 bytes that tokens stand for. The ids around a document stand for none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lengths: dict[int, float] = {}
        self._has_failed = False

    def count(self, arrays_of_ids: Iterable[NDArray[Any]]) -> float:
        """NaN if there is no tokenizer for these ids, as a run on token files may have none."""
        total = 0.0
        for ids in arrays_of_ids:
            tokens, counts = np.unique(ids, return_counts=True)
            for token in set(tokens.tolist()) - self._lengths.keys():
                self._lengths[token] = self._length(token)
            total += float(counts @ [self._lengths[token] for token in tokens.tolist()])
        return total

    def _length(self, token: int) -> float:
        tokenizer = self._tokenizer
        try:
            if self._has_failed or token >= tokenizer.vocab_size:
                return math.nan
            if token in (tokenizer.end_of_text, *tokenizer.start_ids):
                return 0
            return tokenizer.byte_length(token)
        except UserError:  # its files cannot be fetched, and trying again would only take time
            self._has_failed = True
            return math.nan
