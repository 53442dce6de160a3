"""The cache of tokenised text: shards of a fixed size, and a state.json that records progress.

Shards are written one at a time under a lock, so any number of processes can share a store, and a
killed one loses at most the shard that it was writing.
"""

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import json
import logging
import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files import llmc_header, shards
from gpt2._data.files.documents import Reading
from gpt2._data.files.locations import Location, name_of
from gpt2._data.files.records import format_by_name
from gpt2._data.files.shards import Shard
from gpt2._data.tokens import token_stream
from gpt2._data.tokens.token_stream import Encoded, TokenStream
from gpt2._io import files, text
from gpt2._io.background import Background, Progress
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError

log = logging.getLogger(__name__)

SHARD_TOKENS = 20_000_000  # a few seconds of tokenising
_HASHED_AT_ONCE_BYTES = 1 << 27
_VERSION = 3  # of the rules that turn files into ids; raise it when one changes


@dataclass
class _State:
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
    versions: dict[str, str] = field(default_factory=dict)  # the ETag of each URL
    notices: dict[str, str] = field(default_factory=dict)


def _stamp(file: Location) -> list[int]:
    """A file's size, inode and times, which change whenever it does. Empty for a URL."""
    if not isinstance(file, Path):
        return []
    with files.reading(file):
        stat = file.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


class TokenStore:
    """The shards of some text files, in a cache folder keyed by the text and the tokenizer.

    Hashing a large corpus would delay the start, so its key uses the files' sizes instead. Each
    file is hashed once it has been tokenised, and again only if it may have changed.
    """

    def __init__(
        self,
        sources: Sequence[Location],
        tokenizer: Tokenizer,
        how: Reading,
        background: Background,
        *,
        notify: Callable[[str, str], None],
        workers: int | None = None,
        shard_tokens: int | None = None,
    ) -> None:
        self.sources, self.shard_tokens = sources, shard_tokens or SHARD_TOKENS
        self._tokenizer, self._how, self._background = tokenizer, how, background
        self._on_notice, self._workers = notify, workers
        self._dtype = shards.id_type(tokenizer.vocab_size)
        self._stamps = [_stamp(source) for source in sources]
        self.sizes = [stamp[0] if stamp else None for stamp in self._stamps]  # in bytes
        self._digests: dict[int, str] = {}
        self._notices: dict[str, str] = {}
        self._verified: set[int] = set()  # the shards whose checksums this process has compared

        self._stream = self._new_stream(sources)
        self._chunks: Generator[Encoded, None, None] | None = None
        self._current: Encoded | None = None
        self._state, key = _State(), self._key()
        for number in itertools.count():
            self.folder = files.cache_folder() / "tokens" / f"{key}-{number}"
            with files.reading(self.folder):
                if self._load():
                    break

    @property
    def counts(self) -> list[int]:
        """The token count of each finished shard."""
        return self._state.counts

    @property
    def done(self) -> bool:
        return self._state.done

    @property
    def file_starts(self) -> list[int]:
        """The token offset of each file that tokenising has reached."""
        return self._state.file_starts

    @property
    def file_documents(self) -> list[int]:
        return self._state.file_documents

    def _path(self, index: int) -> Path:
        return self.folder / f"{index:06d}.bin"

    def _new_stream(self, sources: Sequence[Location]) -> TokenStream:
        return TokenStream(
            sources,
            self.sizes,
            self._tokenizer,
            self._how,
            self._background,
            self._notify,
            self._workers,
        )

    def _notify(self, key: str, notice: str) -> None:
        self._notices.setdefault(key, notice)
        self._on_notice(key, notice)

    def _digest(self, index: int) -> str:
        """A file's SHA-256. A URL stands for its own content, which is assumed never to change."""
        source = self.sources[index]
        if index not in self._digests:
            progress = Progress("checking the files", index, len(self.sizes), in_bytes=False)
            self._background.progress = progress
            self._digests[index] = files.sha256_of(source) if isinstance(source, Path) else source
        return self._digests[index]

    def _key(self) -> str:
        is_small = sum(size or 0 for size in self.sizes) <= _HASHED_AT_ONCE_BYTES
        vocabulary = self._tokenizer.files()
        # Leaving out the first of these keys would orphan the caches that users already have.
        how = {"as_in_format_1": False} | dataclasses.asdict(self._how)
        facts = [
            *(_VERSION, self.shard_tokens, token_stream.CHUNK_CHARACTERS, text.PIECE_BYTES, how),
            {name: hashlib.sha256(raw).hexdigest() for name, raw in vocabulary.items()},
            [self._how.kind(format_by_name(name_of(source))) for source in self.sources],
            [self._digest(n) if is_small or x is None else x for n, x in enumerate(self.sizes)],
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]

    def _load(self) -> bool:
        """Read state.json. Returns whether it is intact and describes these very files."""
        state = _State()
        if (self.folder / "state.json").exists():
            try:
                content = files.read_json(self.folder / "state.json")
            except UserError:
                return False
            if content.pop("checksum", None) != _checksum(content):
                return False
            state = _State(**content)
        for index, stamp in enumerate(state.stamps):
            if stamp != self._stamps[index]:
                if index >= len(state.digests) or state.digests[index] != self._digest(index):
                    return False
                state.stamps[index] = self._stamps[index]
        if state.counts[: len(self.counts)] != self.counts:
            return False
        self._state = state
        for key, notice in state.notices.items():
            self._notify(key, notice)
        return True

    def is_ready(self, index: int) -> bool:
        """Whether `shard(index)` can answer without a call to `make`."""
        return index in self._verified or (self.done and index >= len(self.counts))

    def shard(self, index: int, name: str) -> Shard | None:
        """A shard that `make` has made ready, or None past the last one."""
        return shards.open_llmc(self._path(index), name) if index < len(self.counts) else None

    # The methods below are slow, and run on the background thread.

    def make(self, index: int) -> None:
        """Tokenise until shard `index` is written or the text ends, and verify its checksum."""
        while len(self.counts) <= index and not self.done:
            with self._locked():
                if len(self.counts) <= index and not self.done:
                    self._add_shard()
        if index < len(self.counts) and index not in self._verified:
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
        return zlib.crc32(tokens.data) == self._state.checksums[index]

    def _make_again(self, index: int) -> None:
        log.warning("%s is damaged, so its text is tokenised again.", self._path(index))
        self.close()
        self._write_shard(index, copy.deepcopy(self._state))
        self.close()
        if not self._is_whole(index):
            raise UserError(f"the text of {self.folder} has changed: remove that folder")

    def _add_shard(self) -> None:
        state = copy.deepcopy(self._state)
        self._write_shard(len(state.counts), state)
        finished = len(self.sources) if state.done else state.places[-1][0]
        for index in range(len(state.digests), min(finished + 1, len(self.sources))):
            if _stamp(self.sources[index]) != self._stamps[index]:
                raise UserError(f"{self.sources[index]} changed while it was read: start again")
        state.digests += [self._digest(index) for index in range(len(state.digests), finished)]
        state.stamps = self._stamps[: finished + 1]
        state.versions, state.notices = dict(self._stream.versions), dict(self._notices)
        content = vars(state)
        stored = json.dumps(content | {"checksum": _checksum(content)})
        files.write_bytes(self.folder / "state.json", stored.encode())
        self._state = state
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

    def _write_shard(self, index: int, state: _State) -> None:
        """Write shard `index`, and record its count, checksum and end in `state`."""
        self._stream.versions |= state.versions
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
        stream = self._new_stream(self.sources[: last_file + 1])
        stream.skip_to = first_file, 0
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
