"""What `--tokenizer` means, and turning ids back into text as they come."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2._data.vocabularies import END_OF_TEXT, JsonVocabulary, MergesVocabulary, spell
from gpt2._io import hub
from gpt2._io.files import json_bytes, read_small
from gpt2.errors import UserError

_VOCAB, _MERGES, _JSON, _CONFIG = FILE_NAMES = (
    "vocab.json", "merges.txt", "tokenizer.json", "tokenizer_config.json",
)  # fmt: skip
GPT2_VOCAB_SIZE = 50257


class Tokenizer(Protocol):
    @property
    def name(self) -> str | None:
        """What `open_tokenizer` knows it as, if anything."""

    @property
    def description(self) -> str:
        """What it is, for the report at the start of a run. This opens no file."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_of_text(self) -> int: ...

    @property
    def cuts(self) -> re.Pattern[str] | None:
        """Text that is cut where a match ends gives the same ids. None if none is known."""

    def encode(self, *texts: str) -> NDArray[Any]:
        """With the end-of-text id between each two. A literal "<|endoftext|>" stays text."""

    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""

    def token_bytes(self, token: int) -> bytes: ...

    def files(self) -> Mapping[str, bytes]:
        """Its files in Hugging Face's formats, by name."""


class ByteTokenizer:
    """UTF-8 bytes, and one more id for the end of a text."""

    name = "byte"
    description = "byte: each byte of the text is one token"
    vocab_size = 257
    end_of_text = 256
    cuts = re.compile(".", re.DOTALL)

    def encode(self, *texts: str) -> NDArray[Any]:
        parts = [text.encode("utf-8", "surrogateescape") for text in texts]
        ids = np.frombuffer(b"\0".join(parts), np.uint8).astype(np.uint16)
        ids[np.cumsum([len(part) + 1 for part in parts])[:-1] - 1] = self.end_of_text
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode("utf-8", "replace")

    def token_bytes(self, token: int) -> bytes:
        return END_OF_TEXT.encode() if token == self.end_of_text else bytes([token])

    def files(self) -> Mapping[str, bytes]:
        vocab = {spell(self.token_bytes(token)): token for token in range(self.vocab_size)}
        return {_VOCAB: json_bytes(vocab), _MERGES: b"#version: 0.2\n"}


class FileTokenizer:
    """Built on first use, from files in a folder, on Hugging Face, or already in `files`.

    Training on token files with no samples thus needs neither the files nor a network.
    """

    def __init__(self, source: Path | str, files: Mapping[str, bytes] | None = None) -> None:
        self.name = "gpt2" if source in hub.OPENAI_MODELS.values() else None
        self._source, self._files = source, files

    @property
    def description(self) -> str:
        if self.name:
            return "gpt2: GPT-2's pieces of words"
        return f"the one in {self._source}"

    def files(self) -> Mapping[str, bytes]:
        if self._files is None:
            self._files = _read_files(self._source, (_VOCAB,) if self.name else (_JSON, _VOCAB))
        return self._files

    @functools.cached_property
    def _vocabulary(self) -> MergesVocabulary | JsonVocabulary:
        files, origin = self.files(), str(self._source)
        if _JSON not in files:
            return MergesVocabulary(origin, files[_VOCAB], files[_MERGES])
        return JsonVocabulary(origin, files[_JSON], files.get(_CONFIG))

    @property
    def vocab_size(self) -> int:
        return GPT2_VOCAB_SIZE if self.name else self._vocabulary.size

    @property
    def end_of_text(self) -> int:
        return GPT2_VOCAB_SIZE - 1 if self.name else self._vocabulary.end_of_text

    @property
    def cuts(self) -> re.Pattern[str] | None:
        return self._vocabulary.cuts

    def encode(self, *texts: str) -> NDArray[Any]:
        return self._vocabulary.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token)


def _read_files(source: Path | str, choices: tuple[str, ...]) -> dict[str, bytes]:
    """tokenizer.json says more than vocab.json, such as added tokens; but OpenAI's has none."""
    files = {(first := hub.fetch(source, *choices)).name: read_small(first)}
    if first.name == _VOCAB:
        return files | {_MERGES: read_small(hub.fetch(source, _MERGES))}
    with contextlib.suppress(hub.MissingFileError):
        files[_CONFIG] = read_small(hub.fetch(source, _CONFIG))
    return files


def open_tokenizer(name: str) -> Tokenizer:
    """A known name, a tokenizer.json, or a folder with one or with vocab.json and merges.txt."""
    if name == "byte":
        return ByteTokenizer()
    if name in hub.OPENAI_MODELS:
        return FileTokenizer(hub.OPENAI_MODELS[name])
    path = Path(name).expanduser()
    if path.is_dir():
        return FileTokenizer(path)
    if path.is_file() and path.name in (_VOCAB, _MERGES):
        pair = {name: read_small(hub.fetch(path.parent, name)) for name in (_VOCAB, _MERGES)}
        return FileTokenizer(path.parent, pair)
    if path.is_file() and path.suffix.lower() == ".json":
        files = {_JSON: path, _CONFIG: path.with_name(_CONFIG)}
        return FileTokenizer(path, {n: read_small(p) for n, p in files.items() if p.is_file()})
    raise UserError(
        f"--tokenizer {name} is not byte, gpt2, a {_JSON}, or a folder with one or with "
        f"{_VOCAB} and {_MERGES}. A --dry-run can take --vocab-size in its place"
    )


class TextStream:
    """Decodes ids one at a time, and holds back a character until all of its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that starts a text, so ids are decoded after earlier ones.
        self._shown, self._held = list(before), list[int]()

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return text

    def rest(self) -> str:
        """What is held back."""
        decode = self._tokenizer.decode
        return decode(self._shown + self._held)[len(decode(self._shown)) :]
