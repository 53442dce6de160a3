"""Tokenizers for the tests, which reach the private package through this module."""

import json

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


def like_llama_2():
    """SentencePiece's BPE, as transformers converts it: every way to spell a token is a merge."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    learnt = sorted(trained_bpe((), like_llama=True).get_vocab().items(), key=lambda x: x[1])
    pieces = [text for text, _ in learnt if text != "\n"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    cuts = [(text[:cut], text[cut:]) for text in pieces for cut in range(1, len(text))]
    merges = [pair for pair in cuts if set(pair) <= set(pieces)]
    vocab = {text: number for number, text in enumerate(names)}
    made = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    made.add_special_tokens(names[:3])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def like_gemma(folder):
    """Saves, and returns, a tokenizer of Gemma's class with a template in its style."""
    from transformers import AddedToken, GemmaTokenizer

    turns, runs = ["<start_of_turn>", "<end_of_turn>"], ["▁" * count for count in (2, 3, 4)]
    model = json.loads(like_llama_2().to_str())["model"]
    names = {"<s>": "<bos>", "</s>": "<eos>"}
    vocab = {names.get(token, token): number for token, number in model["vocab"].items()}
    vocab |= {x: len(vocab) + n for n, x in enumerate(["<pad>", "<mask>", *turns, *runs])}
    merges = [(run[:cut], run[cut:]) for run in runs for cut in range(1, len(run))]
    words = GemmaTokenizer(vocab, merges + list(map(tuple, model["merges"])), add_bos_token=True)
    words.add_tokens([AddedToken(run, normalized=False) for run in runs])
    words.add_special_tokens({"additional_special_tokens": turns})
    words.add_tokens(["<image_soft_token>"], special_tokens=True)
    words.init_kwargs["image_token"] = "<image_soft_token>"
    words.chat_template = (
        "{{ bos_token }}{% for m in messages %}<start_of_turn>"
        "{{ m.role | replace('assistant', 'model') + '\\n' + m.content | trim }}<end_of_turn>"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}"
        "{% endif %}"
    )
    words.save_pretrained(folder)
    return words
