"""Learning a byte-level BPE like GPT-2's, as a run does from its own text for `--new-tokenizer`.

The text is first read as bytes, and validation is held out of those. So the same text is held out
whatever the size of the vocabulary, and the tokenizer never sees it.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.source import Piece
from gpt2._data.tokens.corpus import Corpus
from gpt2._data.tokens.holding_out import Feed, inputs_of, share_to_hold_out
from gpt2._data.tokens.opener import Opener
from gpt2._io.background import Progress
from gpt2._io.files import json_bytes
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT, MERGES, VOCAB
from gpt2._tokenizer.tokenizers import ByteTokenizer, FileTokenizer, Tokenizer
from gpt2.config import TrainConfig
from gpt2.errors import UserError, explained

_SAMPLE_BYTES_PER_TOKEN = 1000  # of the vocabulary; a larger sample hardly changes the merges
_SAMPLED_SHARDS = 4
_STRETCH = 16_384  # the sample is made of stretches of so many bytes, evenly spaced
_LONG_TOKEN = 8  # held-out bytes must fill a row even if a token has this many on average


@dataclass(frozen=True)
class NewTokenizer:
    tokenizer: Tokenizer
    held_out: list[list[Piece]]  # of each feed, counted in the new tokens


def make_for_run(config: TrainConfig, seq_len: int, opener: Opener) -> NewTokenizer:
    assert config.new_tokenizer is not None
    vocab_size, share = config.new_tokenizer, share_to_hold_out(config)
    for source in opener.files(config.data):
        if not source.is_text:
            raise UserError(
                f"{source.name} holds token ids, and a tokenizer is made from text: name the one "
                "that made these ids with --tokenizer"
            )
    opened = [opener.open(x, ByteTokenizer(), splits_by_speeches=True) for x in inputs_of(config)]
    feeds = [Feed(whole, own, _LONG_TOKEN * seq_len, share) for whole, own in opened]
    sample_bytes = _SAMPLE_BYTES_PER_TOKEN * vocab_size / len(feeds)
    with explained(after=". Until the tokenizer is made, each byte counts as a token"):
        corpora = [feed.training for feed in feeds]
    texts = [text for corpus in corpora for text in sample_of(corpus, sample_bytes)]
    opener.background.progress = Progress("making the tokenizer", 0, None)
    learnt = opener.background.run(lambda: learn_byte_pairs(texts, vocab_size))
    tokenizer = FileTokenizer("this run's checkpoints", as_gpt2_files(learnt))

    def in_new_tokens(feed: Feed, piece: Piece) -> Piece:
        ids = tokenizer.encode(*_documents(feed.whole.read(piece)))
        return piece._replace(tokens=max(len(ids), seq_len + 1))

    held_out = [[in_new_tokens(feed, piece) for piece in feed.pieces] for feed in feeds]
    return NewTokenizer(tokenizer, held_out)


def sample_of(corpus: Corpus, size: float) -> Iterator[str]:
    """About `size` bytes from all over a corpus of bytes, or all of it if it has fewer."""
    shards = list(itertools.islice(corpus, _SAMPLED_SHARDS))
    stride = max(math.ceil(sum(shard.count for shard in shards) / size * _STRETCH), _STRETCH)
    for shard in shards:
        ids = shard.open()
        for start in range(0, shard.count, stride):
            yield from _documents(ids[start : start + _STRETCH])


def _documents(byte_ids: NDArray[Any]) -> list[str]:
    """The texts between the end-of-text ids. A character that is cut at either end is left out."""
    # The byte 255 never occurs in UTF-8, so it can stand for the end of a text.
    raw = np.where(byte_ids == ByteTokenizer.end_of_text, 255, byte_ids).astype(np.uint8).tobytes()
    return [part.decode(errors="ignore") for part in raw.split(b"\xff")]


def learn_byte_pairs(texts: Iterable[str], vocab_size: int) -> Any:
    """A `tokenizers.Tokenizer`. It is smaller than `vocab_size` if the text has too few words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def as_gpt2_files(tokenizer: Any) -> dict[str, bytes]:
    """The vocab.json and merges.txt of such a tokenizer, with which tiktoken can run it."""
    model = json.loads(tokenizer.to_str())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {VOCAB: json_bytes(model["vocab"]), MERGES: f"#version: 0.2\n{merges}".encode()}
