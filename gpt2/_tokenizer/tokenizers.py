"""The tokenizers that `--tokenizer` names, and decoding ids into text one at a time."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._io import hub
from gpt2._io.files import json_bytes, read_json, read_small
from gpt2._tokenizer import safe_cuts
from gpt2._tokenizer.tokenizer_files import (
    ADDED,
    CONFIG,
    END_OF_TEXT,
    MERGES,
    SPECIAL,
    TEMPLATE,
    TEMPLATE_FILES,
    VOCAB,
    WHOLE,
    TokenizerFiles,
    spell,
)
from gpt2._tokenizer.vocabularies import LibraryVocabulary, PlainVocabulary
from gpt2.errors import UserError, explained

log = logging.getLogger(__name__)

GPT2_VOCAB_SIZE = 50257


class ByteTokenizer:
    """UTF-8 bytes, and one more id for the end of a text. `FileTokenizer` explains each member."""

    name = "byte"
    description = "byte: each byte of the text is one token"
    vocab_size = size_without_added = 257
    end_of_text = 256
    start_ids = ()
    special_ids: Mapping[str, int] = {END_OF_TEXT: end_of_text}
    cuts = safe_cuts.ANYWHERE

    def __init__(self, side_files: Mapping[str, bytes] | None = None) -> None:
        self.side_files = dict(side_files or {})

    def encode(self, *texts: str) -> NDArray[Any]:
        parts = [text.encode("utf-8", "surrogateescape") for text in texts]
        ids = np.frombuffer(b"\0".join(parts), np.uint8).astype(np.uint16)
        ids[np.cumsum([len(part) + 1 for part in parts])[:-1] - 1] = self.end_of_text
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode("utf-8", "replace")

    def token_bytes(self, token: int) -> bytes:
        return END_OF_TEXT.encode() if token == self.end_of_text else bytes([token])

    def byte_length(self, token: int) -> int:
        return 1

    def files(self) -> Mapping[str, bytes]:
        vocab = {spell(self.token_bytes(token)): token for token in range(self.vocab_size)}
        return {VOCAB: json_bytes(vocab), MERGES: b"#version: 0.2\n"} | self.side_files

    def with_files(self, more: Mapping[str, bytes]) -> "ByteTokenizer":
        return ByteTokenizer({**self.side_files, **more})


class FileTokenizer:
    """A tokenizer whose files are in a folder, on Hugging Face, or come from `files`.

    It loads on first use, so training on token files without samples needs no network.
    """

    def __init__(
        self,
        source: Path | str,
        files: Mapping[str, bytes] | Callable[[], Mapping[str, bytes]] | None = None,
    ) -> None:
        # Its name for `open_tokenizer`, or None if it comes from a path.
        self.name = "gpt2" if source in hub.OPENAI_MODELS.values() else None
        self.source, self._files = source, files

    @property
    def description(self) -> str:
        """A few words for the report at the start of a run. This opens no file."""
        if self.name:
            return "gpt2: GPT-2's pieces of words"
        return f"the one in {self.source}"

    def files(self) -> Mapping[str, bytes]:
        """Its files in Hugging Face's formats, by name."""
        if callable(self._files):
            self._files = self._files()
        if self._files is None and self.name:  # OpenAI's other files add nothing to these two
            self._files = {n: read_small(hub.fetch(self.source, n)) for n in (VOCAB, MERGES)}
        if self._files is None:
            # Offline, the cache must not choose between the two.
            hub.fetch_optional(self.source, [WHOLE], must_know=True)
            with explained(after=": pass the model's own --tokenizer"):
                vocabulary = hub.fetch(self.source, WHOLE, VOCAB)
            self._files = _read_files(self.source, vocabulary)
        return self._files

    def with_files(self, more: Mapping[str, bytes]) -> "FileTokenizer":
        """The same tokenizer with more files beside its own, such as a chat template."""
        return FileTokenizer(self.source, {**self.files(), **more})

    @functools.cached_property
    def _vocabulary(self) -> PlainVocabulary | LibraryVocabulary:
        """The fastest engine that gives these files' ids."""
        files = TokenizerFiles(str(self.source), self.files())
        if files.is_bare_pair and PlainVocabulary.fits(*files.vocab_and_merges):
            return PlainVocabulary(files)
        return LibraryVocabulary(files)

    @property
    def vocab_size(self) -> int:
        return GPT2_VOCAB_SIZE if self.name else self._vocabulary.size

    @property
    def size_without_added(self) -> int:
        """The vocabulary's size without the tokens that were added to it after its training."""
        return self._vocabulary.size_without_added

    @property
    def end_of_text(self) -> int:
        return GPT2_VOCAB_SIZE - 1 if self.name else self._vocabulary.end_of_text

    @property
    def start_ids(self) -> tuple[int, ...]:
        """The ids before each document and prompt, such as that of Llama's <s>. GPT-2 has none."""
        return self._vocabulary.start_ids

    @property
    def special_ids(self) -> Mapping[str, int]:
        """The id of each special token, such as that of end-of-text, by its text."""
        return self._vocabulary.special_ids

    @property
    def cuts(self) -> re.Pattern[str] | None:
        """A pattern whose matches end where text can safely be cut, or None: see safe_cuts.py."""
        return self._vocabulary.cuts

    def encode(self, *texts: str) -> NDArray[Any]:
        """The texts' ids, with the end-of-text id and `start_ids` between each two.

        A special token in a text gets its id, but a literal "<|endoftext|>" stays text.
        """
        return self._vocabulary.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids. Bytes that are not UTF-8 become U+FFFD."""
        return self._vocabulary.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token)

    def byte_length(self, token: int) -> int:
        """How many bytes the token adds to the middle of a text."""
        return self._vocabulary.byte_length(token)


Tokenizer = ByteTokenizer | FileTokenizer


def _read_files(source: Path | str, vocabulary: Path) -> Mapping[str, bytes]:
    """The bytes of a tokenizer.json or a vocab.json, and of the files that go with it."""
    if vocabulary.name == VOCAB:
        paths = {VOCAB: vocabulary, MERGES: hub.fetch(source, MERGES)}
    else:
        paths = {WHOLE: vocabulary}
    in_folder = {
        f"additional_chat_templates/{x}.jinja": TEMPLATE_FILES[x] for x in ("tool_use", "rag")
    }
    beside = hub.fetch_optional(source, [CONFIG, SPECIAL, ADDED, TEMPLATE, *in_folder])
    paths |= {in_folder.get(name, name): path for name, path in beside.items()}
    if isinstance(source, Path):  # a checkpoint's folder has the further templates in itself
        paths |= hub.fetch_optional(source, list(in_folder.values()))
    contents, model_type = {name: read_small(path) for name, path in paths.items()}, None
    with contextlib.suppress(UserError):  # a tokenizer may come without a model
        model_type = read_json(hub.fetch(source, "config.json")).get("model_type")
    return TokenizerFiles(str(source), contents).with_rules_of_class(model_type)


def open_tokenizer(name: str) -> Tokenizer:
    """Open a known name, a tokenizer.json, or a folder with that or vocab.json and merges.txt."""
    if name == "byte":
        return ByteTokenizer()
    if name in hub.OPENAI_MODELS:
        return FileTokenizer(hub.OPENAI_MODELS[name])
    path = Path(name).expanduser()
    if path.is_dir():
        return FileTokenizer(path)
    if path.is_file() and path.name in (VOCAB, MERGES):
        return FileTokenizer(path.parent, _read_files(path.parent, hub.fetch(path.parent, VOCAB)))
    if path.is_file() and path.suffix.lower() == ".json":
        return FileTokenizer(path, _read_files(path.parent, path))
    raise UserError(
        f"--tokenizer {name} is not byte, gpt2, a {WHOLE}, or a folder with one or with "
        f"{VOCAB} and {MERGES}"
    )


def parsed_files(tokenizer: Tokenizer) -> TokenizerFiles:
    return TokenizerFiles(tokenizer.description, tokenizer.files())


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """A prompt's ids, after any start ids of the tokenizer, unless it spells those out itself."""
    start = list(tokenizer.start_ids)
    ids: list[int] = tokenizer.encode(*prompt.split(END_OF_TEXT)).tolist()
    return ids if ids[: len(start)] == start else start + ids


class TextStream:
    """Decodes ids one at a time, and holds back a character until all of its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that starts a text, so ids are decoded after earlier ones.
        # That context must not start inside a character, or some decoders garble what follows.
        self._shown, self._held = list(before[-8:]), list[int]()
        while "\ufffd" in tokenizer.decode(self._shown):
            del self._shown[0]

    def add(self, token: int) -> str:
        """Decode one more token, and return the text that is now complete."""
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return text

    def rest(self) -> str:
        """The text that is held back."""
        decode = self._tokenizer.decode
        return decode(self._shown + self._held)[len(decode(self._shown)) :]
