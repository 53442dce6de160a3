"""Tokenizers for the tests, which reach the private package through this module."""

import numpy as np

from gpt2._tokenizer.tokenizers import ByteTokenizer, TextStream, encode_prompt, open_tokenizer

__all__ = ["ByteTokenizer", "TextStream", "encode_prompt", "open_tokenizer"]


WORDS = "the otter mends a blue kite near our mill, while 7 geese argue. 東京".split()
LINES = [" ".join(np.random.default_rng(n).choice(WORDS, 8)) for n in range(200)]
TEXT = "<|ask|>the otter <pad> mends\nnew word<|reply|> 42 geese</s>, 東京  <|ask|>"


def trained_bpe(special=("<|endoftext|>",), like_llama=False):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    made, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    if like_llama:
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = sorted(set(TEXT))
    options = dict(vocab_size=300, special_tokens=list(special), show_progress=False)
    made.train_from_iterator(LINES, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    return made
