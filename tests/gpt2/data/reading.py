"""Opening data as training does."""

import numpy as np

from gpt2._data.tokens.opener import Opener
from gpt2._tokenizer.tokenizers import ByteTokenizer
from gpt2.config import DataConfig


def ids_in(corpus):
    return np.concatenate([shard.open() for shard in corpus], dtype=np.int64).tolist()


def tokens_of(*patterns, tokenizer=None, vocab_size=257, shard_tokens=None, **config):
    opener = Opener(
        tokenizer or ByteTokenizer(), vocab_size, DataConfig(**config), None, shard_tokens
    )
    with opener:
        return ids_in(opener.open([str(pattern) for pattern in patterns])[0])


def as_bytes(*documents):
    """The byte tokenizer's ids."""
    return [token for text in documents for token in (256, *text.encode())][1:]
