"""Learning a byte-level BPE like GPT-2's from text."""

import json
from collections.abc import Iterable
from typing import Any

from gpt2._io.files import json_bytes
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT, MERGES, VOCAB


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
