"""The cache of tokenised text: shards of a fixed size, and a state.json that records progress.

Shards are written one at a time under a lock, so any number of processes can share a store, and a
killed one loses at most the shard that it was writing.
"""

import contextlib
import copy
import hashlib
import itertools
import json
import logging
import os
import zlib
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files import llmc_header, shards
from gpt2._data.files.downloads import key_of
from gpt2._data.files.locations import name_of
from gpt2._data.files.records import format_by_name
from gpt2._data.files.shards import Shard
from gpt2._data.tokens import token_stream
from gpt2._data.tokens.token_stream import Encoded, TokenStream, stamp_of
from gpt2._io import files, text
from gpt2._io.background import Progress
from gpt2.errors import UserError

log = logging.getLogger(__name__)

SHARD_TOKENS = 20_000_000  # a few seconds of tokenising
_HASHED_AT_ONCE_BYTES = 1 << 27
_VERSION = 4  # of the rules that turn files into ids; raise it when one changes


@dataclass
class State:
    """What state.json holds."""

    # For each shard that is ready: its number of tokens, and their CRC-32.
    counts: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    # Where each shard starts, including the next one: a file, its chunk, and an offset in that.
    places: list[list[int]] = field(default_factory=lambda: [[0, 0, 0]])
    done: bool = False

    # For each file that has been begun: the token at which it starts, and its documents so far.
    file_starts: list[int] = field(default_factory=list)
    file_documents: list[int] = field(default_factory=list)
    stamps: list[list[int]] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)  # of the files that have been finished
    versions: dict[str, str] = field(default_factory=dict)  # of the URLs among those, by their keys
    notices: dict[str, str] = field(default_factory=dict)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


class TokenStore:
    """The shards of some text files, in a cache folder keyed by the text and the tokenizer.

    Hashing a large corpus would delay the start, so its key uses the files' sizes instead. Each
    file is hashed once it has been tokenised, and again only if it may have changed.
    """

    def __init__(self, stream: TokenStream, shard_tokens: int | None = None) -> None:
        self._stream, self.shard_tokens = stream, shard_tokens or SHARD_TOKENS
        self.sources, self.sizes, self._stamps = stream.files, stream.sizes, stream.stamps
        self._background = stream.background
        self._dtype = shards.id_type(stream.tokenizer.vocab_size)
        self._digests: dict[int, str] = {}
        self._verified: set[int] = set()  # the shards whose checksums this process has compared
        self._chunks: Generator[Encoded, None, None] | None = None
        self._current: Encoded | None = None
        self.state, key = State(), self._key()
        stem = files.cache_folder() / "tokens" / key
        unused = next(n for n in itertools.count() if not os.path.exists(f"{stem}-{n}"))  # noqa: PTH110
        # The newest goes first, since that is the copy of a URL to take offline.
        for number in itertools.chain(reversed(range(unused)), itertools.count(unused)):
            self.folder = Path(f"{stem}-{number}")
            with files.reading(self.folder):
                if self._load():
                    break

    def _path(self, index: int) -> Path:
        return self.folder / f"{index:06d}.bin"

    def _digest(self, index: int) -> str:
        """A file's SHA-256. A URL has its key, and its version is compared apart."""
        source = self.sources[index]
        if index not in self._digests:
            progress = Progress("checking the files", index, len(self.sizes), in_bytes=False)
            self._background.progress = progress
            self._digests[index] = (
                files.sha256_of(source) if isinstance(source, Path) else key_of(source)
            )
        return self._digests[index]

    def _key(self) -> str:
        is_small = sum(size or 0 for size in self.sizes) <= _HASHED_AT_ONCE_BYTES
        vocabulary, how = self._stream.tokenizer.files(), self._stream.how
        facts = [
            *(_VERSION, self.shard_tokens, token_stream.CHUNK_CHARACTERS, text.PIECE_BYTES),
            (how.encoding, how.field, how.is_field_named, how.separator),
            {name: hashlib.sha256(raw).hexdigest() for name, raw in vocabulary.items()},
            [how.kind(format_by_name(name_of(source))) for source in self.sources],
            [self._digest(n) if is_small or x is None else x for n, x in enumerate(self.sizes)],
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]

    def _load(self) -> bool:
        """Read state.json. Returns whether it is intact and describes these very files."""
        state = State()
        if (self.folder / "state.json").exists():
            try:
                content = files.read_json(self.folder / "state.json")
            except UserError:
                return False
            if content.pop("checksum", None) != _checksum(content):
                return False
            state = State(**content)
        for index, stamp in enumerate(state.stamps):
            if stamp != self._stamps[index]:
                if index >= len(state.digests) or state.digests[index] != self._digest(index):
                    return False
                state.stamps[index] = self._stamps[index]
        for url in (source for source in self.sources if isinstance(source, str)):
            version = state.versions.get(key_of(url))
            if version is not None and version != self._stream.versions.of(url, version):
                return False
        if state.counts[: len(self.state.counts)] != self.state.counts:
            return False
        self.state = state
        for key, notice in state.notices.items():
            self._stream.notify(notice, key)
        return True

    def is_ready(self, index: int) -> bool:
        """Whether `shard(index)` can answer without a call to `make`."""
        return index in self._verified or (self.state.done and index >= len(self.state.counts))

    def shard(self, index: int, name: str) -> Shard | None:
        """A shard that `make` has made ready, or None past the last one."""
        return shards.open_llmc(self._path(index), name) if index < len(self.state.counts) else None

    # The methods below are slow, and run on the background thread.

    def make(self, index: int) -> None:
        """Tokenise until shard `index` is written or the text ends, and verify its checksum."""
        while len(self.state.counts) <= index and not self.state.done:
            with self._locked():
                if len(self.state.counts) <= index and not self.state.done:
                    self._add_shard()
        if index < len(self.state.counts) and index not in self._verified:
            if not self._is_whole(index):
                with self._locked():
                    self._make_again(index)
            self._verified.add(index)

    @contextlib.contextmanager
    def _locked(self) -> Generator[None, None, None]:
        with files.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with self._background.locked(self.folder / ".lock"):
            if not self._load():
                raise UserError(f"{self.folder} was changed or removed while in use: start again")
            files.remove_temporaries(self.folder)
            try:
                yield
            except BaseException:
                self.close()  # the stream has moved past ids that were not stored
                raise

    def _is_whole(self, index: int) -> bool:
        try:
            tokens = shards.open_llmc(self._path(index), "").open()
        except UserError:
            return False
        return zlib.crc32(tokens.data) == self.state.checksums[index]

    def _make_again(self, index: int) -> None:
        log.warning("%s is damaged, so its text is tokenised again.", self._path(index))
        self.close()
        self._write_shard(index, copy.deepcopy(self.state))
        self.close()
        if not self._is_whole(index):
            raise UserError(f"the text of {self.folder} has changed: remove that folder")

    def _add_shard(self) -> None:
        state = copy.deepcopy(self.state)
        self._write_shard(len(state.counts), state)
        finished = len(self.sources) if state.done else state.places[-1][0]
        for index in range(len(state.digests), min(finished + 1, len(self.sources))):
            if stamp_of(self.sources[index]) != self._stamps[index]:
                raise UserError(f"{self.sources[index]} changed while it was read: start again")
        state.digests += [self._digest(index) for index in range(len(state.digests), finished)]
        state.stamps = self._stamps[: finished + 1]
        begun = [x for x in self.sources[: finished + 1] if isinstance(x, str)]
        state.versions = {key_of(url): self._stream.versions.of(url) for url in begun}
        state.notices |= self._stream.notices
        content = vars(state)
        stored = json.dumps(content | {"checksum": _checksum(content)})
        files.write_bytes(self.folder / "state.json", stored.encode())
        self.state = state
        self._verified.add(len(state.counts) - 1)

    def _chunk_from(self, place: tuple[int, int]) -> Encoded | None:
        """The first chunk at or after this place, or None at the end of the text."""
        self._stream.skip_to = place
        self._chunks = self._chunks or iter(self._stream)
        while self._current is None or self._current.place < place:
            self._current = next(self._chunks, None)
            if self._current is None:
                break
        return self._current

    def _write_shard(self, index: int, state: State) -> None:
        """Write shard `index`, and record its count, checksum and end in `state`."""
        file_number, chunk_number, used = state.places[index]
        count, checksum = 0, 0
        with files.replacing(self._path(index)) as path, path.open("wb") as file:
            file.seek(llmc_header.BYTES)
            while (chunk := self._chunk_from((file_number, chunk_number))) is not None:
                file_number, chunk_number = chunk.place
                if file_number == len(state.file_starts):
                    state.file_starts.append(index * self.shard_tokens + count)
                    state.file_documents.append(0)
                piece = chunk.ids[used : used + self.shard_tokens - count].astype(self._dtype)
                file.write(piece.data)
                checksum = zlib.crc32(piece.data, checksum)
                count, used = count + len(piece), used + len(piece)
                if used < len(chunk.ids):
                    break
                state.file_documents[file_number] += chunk.documents
                chunk_number, used = chunk_number + 1, 0
            file.seek(0)
            file.write(shards.header(self._dtype, count))
        state.counts.append(count)
        state.checksums.append(checksum)
        state.places.append([file_number, chunk_number, used])
        state.done = chunk is None

    def read_ahead(self, first_file: int, last_file: int, most: int) -> NDArray[Any]:
        """Tokenise the first `most` tokens of some files, without storing them."""
        stream = copy.copy(self._stream)
        stream.files, stream.skip_to = self.sources[: last_file + 1], (first_file, 0)
        pieces, count = [np.empty(0, self._dtype)], 0
        with contextlib.closing(iter(stream)) as encoded:
            while count < most and (chunk := next(encoded, None)) is not None:
                pieces.append(chunk.ids[: most - count].astype(self._dtype))
                count += len(pieces[-1])
        return np.concatenate(pieces)

    def close(self) -> None:
        """Stop the stream's threads, and close its file."""
        if self._chunks is not None:
            self._chunks.close()
        self._chunks = self._current = None
