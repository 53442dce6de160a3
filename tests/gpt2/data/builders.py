"""Writing data files, and opening them as training does."""

import functools
import os
import struct
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from gpt2._data.files.shards import Shard
from gpt2._data.tokens.corpus import Corpus
from gpt2._data.tokens.opener import Opener
from gpt2.config import DataConfig
from tests.gpt2.tokenizer.builders import ByteTokenizer

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


def opener_of(tokenizer=None, vocab_size=257, shard_tokens=None, **config):
    """An opener whose `open` knows the tokenizer already."""
    opener = Opener(DataConfig(**config))
    words = {"tokenizer": tokenizer or ByteTokenizer(), "vocab_size": vocab_size}
    opener.open = functools.partial(opener.open, **words, shard_tokens=shard_tokens)
    return opener


def ids_in(corpus):
    return np.concatenate([shard.open() for shard in corpus], dtype=np.int64).tolist()


def tokens_of(*patterns, **options):
    """The ids of the training data. `options` are those of `opener_of`."""
    with opener_of(**options) as opener:
        return ids_in(opener.open([str(pattern) for pattern in patterns])[0])


def both_splits_of(pattern, **options):
    """The ids of the training data, and those of the validation data that comes with it."""
    with opener_of(**options) as opener:
        return [ids_in(corpus) for corpus in opener.open([pattern])]


def as_bytes(*documents):
    """The byte tokenizer's ids."""
    return [token for text in documents for token in (256, *text.encode())][1:]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


class Numbered(Corpus):
    """Its ids count up, and it notes what it is asked."""

    def __init__(self, *counts):
        starts = np.cumsum([0, *counts])
        shards = [Shard.of("s", np.arange(a, b)) for a, b in pairwise(starts)]
        super().__init__("numbers", shards)
        self.opened, self.expected = [], []

    def shard(self, index):
        self.opened.append(index)
        return super().shard(index)

    def prefetch(self, indices):
        self.expected += indices


DOCUMENTS = [[(7 * n + i) % 256 for i in range(20 + n)] for n in range(10)]


def write_megatron(prefix, documents=DOCUMENTS, dtype="<u2"):
    lengths = np.array(list(map(len, documents)), "<i4")
    offsets = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(lengths) + 1
    )
    tables = lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")
