"""Tokenised text on disk: shards of a fixed size, and a record of how far they reach.

Shards are made one at a time, under a lock, so any number of processes can share a store, and a
killed one loses at most the shard that it was on.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpt2._data import chunks, documents, llmc_header, shards, text
from gpt2._data.background import Background
from gpt2._data.locations import Location, name_of
from gpt2._data.token_stream import Place, TokenStream
from gpt2._data.tokenizers import Tokenizer
from gpt2._io import files
from gpt2.config import DataConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

SHARD_TOKENS = 20_000_000  # a few seconds of tokenising
_HASHED_AT_ONCE_BYTES = 1 << 27
_VERSION = 1  # of the rules that turn files into ids


@dataclass
class _State:
    counts: list[int] = field(default_factory=list)  # of the whole shards
    next: list[int] = field(default_factory=lambda: [0, 0, 0])  # a Place, and ids of it in use
    done: bool = False
    stamps: list[list[int]] = field(default_factory=list)  # of the files that have been begun
    digests: list[str] = field(default_factory=list)  # of those that have been finished
    versions: dict[str, str] = field(default_factory=dict)  # of URLs
    literal_in: str | None = None


def _stamp(file: Location) -> list[int]:
    if not isinstance(file, Path):
        return []
    with files.reading(file):
        stat = file.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def _digest(file: Location) -> str:
    """What is at a URL is taken never to change."""
    if not isinstance(file, Path):
        return file
    with files.reading(file), file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


class TokenStore:
    """Lives in a folder of the cache that is found by the text's content and the tokenizer.

    Hashing a large corpus would delay the start, so its folder is named by its files' sizes. Each
    file is hashed once it has been tokenised, and again only if it may have changed.
    """

    def __init__(
        self,
        sources: Sequence[Location],
        tokenizer: Tokenizer,
        config: DataConfig,
        background: Background,
        shard_tokens: int | None = None,
    ) -> None:
        self.sources, self.background = sources, background
        self.shard_tokens = shard_tokens or SHARD_TOKENS
        self.dtype = shards.id_type(tokenizer.vocab_size)
        self._stamps = [_stamp(source) for source in sources]
        self._stream = TokenStream(sources, tokenizer, config, background, self._on_literal)
        self._ids: Generator[tuple[Place, NDArray[Any]], None, None] | None = None
        self._current: tuple[Place, NDArray[Any]] | None = None
        self._literal_in: str | None = None
        self._state, key = _State(), self._key(tokenizer, config)
        for number in itertools.count():
            self.folder = files.cache_folder() / "tokens" / f"{key}-{number}"
            with files.reading(self.folder):
                if self._load():
                    break

    @property
    def counts(self) -> list[int]:
        """The tokens in each shard that is ready."""
        return self._state.counts

    @property
    def done(self) -> bool:
        return self._state.done

    def path(self, index: int) -> Path:
        return self.folder / f"{index:06d}.bin"

    def _key(self, tokenizer: Tokenizer, config: DataConfig) -> str:
        small = sum(stamp[0] for stamp in self._stamps if stamp) <= _HASHED_AT_ONCE_BYTES
        facts = [
            _VERSION, self.shard_tokens, chunks.CHUNK_CHARACTERS, text.PIECE_BYTES,
            config.encoding, config.text_field, config.document_separator,
            {name: hashlib.sha256(raw).hexdigest() for name, raw in tokenizer.files().items()},
            [documents.holds_records(name_of(source)) for source in self.sources],
            [_digest(source) if small or not stamp else stamp[0]
             for source, stamp in zip(self.sources, self._stamps, strict=True)],
        ]  # fmt: skip
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]

    def _load(self) -> bool:
        """Read the state. Returns whether this folder is for these very files, and is whole."""
        exists = (self.folder / "state.json").exists()
        try:
            state = _State(**files.read_json(self.folder / "state.json") if exists else {})
            for index, stamp in enumerate(state.stamps):
                if stamp != self._stamps[index]:
                    if state.digests[index : index + 1] != [_digest(self.sources[index])]:
                        return False
                    state.stamps[index] = self._stamps[index]
            if state.counts[: len(self.counts)] != self.counts:
                return False
            for index, count in list(enumerate(state.counts))[len(self.counts) :]:
                if shards.open_llmc(self.path(index), "").count != count:
                    return False
        except (UserError, TypeError, IndexError):
            return False
        self._state = state
        if state.literal_in:
            self._on_literal(state.literal_in)
        return True

    def _on_literal(self, name: str) -> None:
        if self._literal_in is None:
            self._literal_in = name
            log.warning(
                "%s spells out <|endoftext|>, which stays text. To end a document there, pass "
                "--document-separator '<|endoftext|>'.", name,
            )  # fmt: skip

    def make(self, count: int) -> None:
        """Go on until `count` shards are ready, or all are. For the background thread."""
        while len(self.counts) < count and not self.done:
            with files.writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            with self.background.locked(self.folder / ".lock"):
                if not self._load():
                    raise UserError(
                        f"{self.folder} was changed or removed while in use: start again"
                    )
                if len(self.counts) < count and not self.done:
                    try:
                        self._make_shard()
                    except BaseException:
                        self.close()  # the stream is past ids that were not stored
                        raise

    def _make_shard(self) -> None:
        files.remove_temporaries(self.folder)
        state, stream = self._state, self._stream
        file_number, chunk_number, used = state.next
        stream.skip_to = (file_number, chunk_number)
        stream.versions |= state.versions
        self._ids = self._ids or iter(stream)
        count, done = 0, False
        with files.replacing(self.path(len(state.counts))) as path, path.open("wb") as file:
            file.seek(llmc_header.BYTES)
            while True:
                while not done and (self._current is None or self._current[0] < stream.skip_to):
                    self._current = next(self._ids, None)
                    done = self._current is None
                if self._current is None:
                    break
                place, ids = self._current
                piece = ids[used : used + self.shard_tokens - count]
                file.write(piece.astype(self.dtype).data)
                count, used = count + len(piece), used + len(piece)
                if used < len(ids):
                    break
                stream.skip_to, used = (place[0], place[1] + 1), 0
            file.seek(0)
            file.write(shards.header(self.dtype, count))
        self._record(count, used, done)

    def _record(self, count: int, used: int, done: bool) -> None:
        state, (file_number, chunk_number) = self._state, self._stream.skip_to
        if self._current is not None:
            file_number, chunk_number = self._current[0]
        finished = len(self.sources) if done else file_number
        digests = [_digest(source) for source in self.sources[len(state.digests) : finished]]
        for index in range(len(state.digests), min(finished + 1, len(self.sources))):
            if _stamp(self.sources[index]) != self._stamps[index]:
                raise UserError(
                    f"{self.sources[index]} changed while it was tokenised: start again"
                )
        state = _State(
            [*state.counts, count], [file_number, chunk_number, used], done,
            self._stamps[: finished + 1], state.digests + digests, dict(self._stream.versions),
            self._literal_in,
        )  # fmt: skip
        files.write_bytes(
            self.folder / "state.json", json.dumps(dataclasses.asdict(state)).encode()
        )
        self._state = state

    def close(self) -> None:
        """Stop the stream's threads, and close its file."""
        if self._ids is not None:
            self._ids.close()
        self._ids = self._current = None
