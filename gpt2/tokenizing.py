"""Making a tokenizer from your own text."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gpt2._data.tokens import token_stream
from gpt2._data.tokens.new_tokenizer import learn_byte_pairs
from gpt2._data.tokens.opener import Opener
from gpt2._io import files
from gpt2._io.background import Progress, Watcher
from gpt2._settings import Name, as_texts
from gpt2._tokenizer import safe_cuts
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT, WHOLE, TokenizerFiles
from gpt2.config import DataConfig
from gpt2.errors import UserError

__all__ = ["make_tokenizer"]

_log = logging.getLogger(__name__)

_MOST_CHARACTERS = 200_000_000  # to learn merges from; more text hardly changes them
_LARGEST_VOCABULARY = 1_000_000


def make_tokenizer(
    inputs: Name | Sequence[Name],
    out: str | os.PathLike[str],
    *,
    vocab_size: int | None = None,
    characters: bool = False,
    reading: DataConfig = DataConfig(),  # noqa: B008  (it is frozen)
    watcher: Watcher | None = None,
) -> int:
    """Write a tokenizer to the new folder `out`, and return the size of its vocabulary.

    With `vocab_size` it is a byte-level BPE, like GPT-2's. With `characters` it has a token for
    each character of the text, numbered as nanoGPT numbers them.
    """
    if characters == (vocab_size is not None):
        raise UserError("give either --vocab-size or --characters")
    if vocab_size is not None and not 257 <= vocab_size <= _LARGEST_VOCABULARY:
        raise UserError(
            f"--vocab-size must be from 257 (the bytes and the end of a text) to "
            f"{_LARGEST_VOCABULARY:,}, not {vocab_size}"
        )
    patterns, folder = as_texts(inputs), Path(out).expanduser().resolve()
    if not patterns:
        raise UserError("there is no input to make a tokenizer from")
    if not files.is_new_folder(folder):
        raise UserError(f"{out} already exists: give --out a new or empty folder")

    with Opener(reading, watcher) as opener:
        texts = _texts(opener, patterns, most=None if characters else _MOST_CHARACTERS)
        tokenizer = opener.background.run(
            lambda: learn_byte_pairs(texts, vocab_size) if vocab_size else _of_characters(texts)
        )

    size: int = tokenizer.get_vocab_size()
    if vocab_size is not None and size < vocab_size:
        _log.warning("The text has too few different words for more than %s tokens.", f"{size:,}")
    made = TokenizerFiles(str(folder), {WHOLE: tokenizer.to_str().encode()})
    with files.filling(folder) as temporary:
        for name, content in made.for_export(END_OF_TEXT, context=None).items():
            (temporary / name).write_bytes(content)
    return size


def _texts(opener: Opener, patterns: list[str], most: int | None) -> Iterator[str]:
    """The inputs' text in pieces. Past `most` characters, each file gives only its start."""
    sources = opener.files(patterns)
    opener.warn_of_idle_flags()
    if others := [each.name for each in sources if not (each.is_text and each.location)]:
        raise UserError(f"{others[0]} holds token ids: a tokenizer is made from files of text")
    # A character that only the validation data has needs a token too.
    sources = [source for source in sources if most is None or not source.is_validation]

    def pieces() -> Iterator[str]:
        total, was_cut = 0, False
        for done, source in enumerate(sources):
            limit = None if most is None else total + (most - total) // (len(sources) - done)
            with opener.read(source) as file:
                documents = opener.how.open(file, source.name)
                fragments = documents.fragments
                if separator := opener.how.separator_for(documents):
                    fragments = token_stream.separated(fragments, separator)
                cuts = safe_cuts.ANYWHERE if most is None else safe_cuts.LIKE_GPT2
                for chunk in token_stream.chunked(fragments, cuts, source.name):
                    if limit is not None and total > limit:
                        was_cut = True
                        break
                    opener.background.report(Progress("reading the text", total, None))
                    total += sum(map(len, chunk))
                    yield from chunk
        if not total:
            raise UserError(f"{patterns[0]} holds no text")
        if was_cut:
            _log.info("Learning from the start of each file: %s characters in all.", f"{total:,}")
        opener.background.progress = Progress("making the tokenizer", 0, None)

    return pieces()


def _of_characters(texts: Iterable[str]) -> Any:
    """Make a tokenizer with one token for each character, in sorted order."""
    from tokenizers import Tokenizer, decoders, models

    seen: set[str] = set()
    for text in texts:
        seen.update(text)
    vocab = {character: number for number, character in enumerate(sorted(seen))}
    vocab[END_OF_TEXT] = len(vocab)
    # The unknown token is left out of the vocabulary, so that a new character is an error.
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer
