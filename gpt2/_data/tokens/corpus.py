"""A corpus: the tokens of some files, as a list of shards that may be produced on demand.

At the end come the lines that describe one in the report at the start of a run.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files import records, shards
from gpt2._data.files.downloads import Downloads
from gpt2._data.files.locations import Location, counted, describe
from gpt2._data.files.shards import Shard
from gpt2._data.source import Piece
from gpt2._data.tokens.token_store import TokenStore
from gpt2._io import files, http
from gpt2._io.background import Background
from gpt2.errors import UserError

_BYTES_PER_TOKEN = 4  # for guessing the size of text that has not been tokenised


@dataclass(frozen=True)
class SourceFile:
    """One file of a corpus."""

    name: str
    location: Location | None  # None for text that is built in
    input: str  # the pattern of --data that matched it
    kind: str  # what it is read as, in words
    is_text: bool = True  # False for token ids
    is_validation: bool = False

    @property
    def is_text_file(self) -> bool:
        """Whether it is a file of text. Those share their shards with their neighbours."""
        return self.is_text and self.location is not None


@dataclass(frozen=True)
class Size:
    """The size of one file."""

    tokens: int
    is_exact: bool = True
    documents: int | None = None


class Corpus:
    """Local token files, with one shard for each. Subclasses download or tokenise theirs."""

    is_local = True  # whether no shard ever has to be fetched or made

    def __init__(
        self, name: str, ready: Sequence[Shard] = (), sources: Sequence[SourceFile] = ()
    ) -> None:
        self.name, self._ready, self.sources = name, ready, sources

    def shard(self, index: int) -> Shard | None:
        """Shard `index`, waiting for it if need be. None past the last shard."""
        return self._ready[index] if index < len(self._ready) else None

    def has(self, index: int) -> bool:
        """Whether shard `index` can be had without a long wait."""
        return True

    def prefetch(self, indices: Sequence[int]) -> None:
        """Start to prepare these shards, which will be needed next, if they exist."""

    def length(self) -> int | None:
        """How many shards there are, if that is known yet."""
        return len(self._ready)

    def tokens(self) -> int | None:
        """How many tokens there are, if that is known yet."""
        return sum(shard.count for shard in self._ready)

    def counts(self) -> list[int]:
        """The token count of every shard. This tokenises all text."""
        return [shard.count for shard in self]

    def __iter__(self) -> Iterator[Shard]:
        for index in itertools.count():
            if (shard := self.shard(index)) is None:
                return
            self.prefetch([index + 1])
            yield shard

    def sizes(self, wait: bool = True) -> list[Size]:
        """Each file's size, exact or estimated.

        With `wait`, the sizes follow from the first shard alone, so they do not depend on what is
        cached. Without it, they are the best that is known now.
        """
        return [Size(shard.count) for shard in self._ready]

    def read(self, piece: Piece) -> NDArray[Any]:
        """A copy of a piece's tokens. There may be fewer than it asks for."""
        shard = self.shard(piece.first_file)
        assert shard is not None
        return np.array(shard.open()[: piece.tokens])

    def gaps(self, index: int, pieces: Sequence[Piece]) -> list[tuple[int, int]]:
        """The token ranges that `pieces` hold out of shard `index`, which must be loaded."""
        return [(0, piece.tokens) for piece in pieces if piece.first_file == index]

    def first_token_of_shard(self, token: int) -> int:
        """The offset of the shard that holds a file, given the offset of that file."""
        return token


class RemoteCorpus(Corpus):
    """Token files at URLs. `open_file` makes a shard from a download's path and its URL."""

    is_local = False

    def __init__(
        self,
        name: str,
        sources: Sequence[SourceFile],
        downloads: Downloads,
        open_file: Callable[..., Shard],
    ) -> None:
        super().__init__(name, sources=sources)
        self._urls = [str(source.location) for source in sources]
        self._downloads, self._open_file = downloads, open_file
        self._first_count: int | None = None

    def _map(self, url: str) -> NDArray[Any]:
        """Download and memory-map a file. The map stays valid if another process evicts it."""
        while True:
            path = self._downloads.get(self, url)
            try:
                return self._open_file(path, url).open()
            except UserError:
                if path.exists():
                    files.remove(path)  # so that a later run downloads it again
                    raise

    def shard(self, index: int) -> Shard | None:
        if index >= len(self._urls):
            return None
        url = self._urls[index]
        count = len(self._map(url))
        self._first_count = self._first_count or count
        return Shard(http.shown(url), count, lambda: self._map(url))

    def has(self, index: int) -> bool:
        return index >= len(self._urls) or self._downloads.has(self._urls[index])

    def prefetch(self, indices: Sequence[int]) -> None:
        self._downloads.prefetch(self, [self._urls[i] for i in indices if i < len(self._urls)])

    def length(self) -> int:
        return len(self._urls)

    def tokens(self) -> None:
        return None

    def counts(self) -> list[int]:
        """The token count of every shard. For llm.c's shards, only the header is fetched."""
        stated = [shards.stated_tokens(self._downloads.first_bytes(url)) for url in self._urls]
        pairs = zip(stated, self._urls, strict=True)
        return [len(self._map(url)) if count is None else count for count, url in pairs]

    def sizes(self, wait: bool = True) -> list[Size]:
        """Each file's size, assuming that every shard is as long as the first."""
        count = len(self._map(self._urls[0])) if wait else self._first_count or 0
        return [Size(count, is_exact=len(self._urls) == 1 and count > 0) for _ in self._urls]


class TextCorpus(Corpus):
    """Text files, tokenised only as far as their shards are asked for or prefetched."""

    is_local = False

    def __init__(
        self, name: str, sources: Sequence[SourceFile], store: TokenStore, background: Background
    ) -> None:
        super().__init__(name, sources=sources)
        self._store, self._background = store, background

    def _make(self, index: int) -> Future[None]:
        return self._background.submit(lambda: self._store.make(index))

    def shard(self, index: int) -> Shard | None:
        if not self._store.is_ready(index):
            self._background.result(self._make(index))
        return self._store.shard(index, self.name)

    def has(self, index: int) -> bool:
        return index < len(self._store.state.counts) or self._store.state.done

    def prefetch(self, indices: Sequence[int]) -> None:
        for index in indices:
            if not self._store.is_ready(index):
                self._make(index)  # an error is raised again when the shard is asked for

    def length(self) -> int | None:
        return len(self._store.state.counts) if self._store.state.done else None

    def tokens(self) -> int | None:
        return sum(self._store.state.counts) if self._store.state.done else None

    def sizes(self, wait: bool = True) -> list[Size]:
        store = self._store
        if wait:
            self.shard(0)
        known_shards = 1 if wait else len(store.state.counts)
        reached = sum(store.state.counts[:known_shards])
        ends = [start for start in store.state.file_starts[1:] if start <= reached]
        if store.state.done and known_shards == len(store.state.counts):
            ends.append(reached)

        sizes = [
            Size(end - start, documents=documents)
            for start, end, documents in zip(
                [0, *ends], ends, store.state.file_documents, strict=False
            )
        ]
        # The other sizes are estimates. The first of those files holds at least the rest of the
        # known shards, and a remote file is assumed to fill one shard.
        at_least = reached - (ends[-1] if ends else 0)
        for size in store.sizes[len(sizes) :]:
            guess = store.shard_tokens if size is None else size // _BYTES_PER_TOKEN
            sizes.append(Size(max(guess, at_least), is_exact=False))
            at_least = 0
        return sizes

    def read(self, piece: Piece) -> NDArray[Any]:
        store = self._store
        starts, ready = store.state.file_starts, sum(store.state.counts)
        if piece.first_file < len(starts):
            start = starts[piece.first_file]
            stop = min([start + piece.tokens, *starts[piece.last_file + 1 : piece.last_file + 2]])
            if stop <= ready or store.state.done:
                return self._stored(start, min(stop, ready))
        return self._background.run(lambda: store.read_ahead(*piece))

    def _stored(self, start: int, stop: int) -> NDArray[Any]:
        parts = [np.empty(0, np.uint16)]
        while start < stop:
            index, offset = divmod(start, self._store.shard_tokens)
            shard = self.shard(index)
            assert shard is not None
            parts.append(shard.open()[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def gaps(self, index: int, pieces: Sequence[Piece]) -> list[tuple[int, int]]:
        store, found = self._store, []
        for piece in pieces:
            if piece.first_file < len(store.state.file_starts):
                start = store.state.file_starts[piece.first_file] - index * store.shard_tokens
                if start < store.shard_tokens and start + piece.tokens > 0:
                    found.append((max(start, 0), start + piece.tokens))
        return found

    def first_token_of_shard(self, token: int) -> int:
        return token - token % self._store.shard_tokens


class JoinedCorpus(Corpus):
    """Several corpora, one after another. Shards and files are numbered across all of them."""

    def __init__(self, name: str, parts: Sequence[Corpus]) -> None:
        super().__init__(name, sources=[source for part in parts for source in part.sources])
        self.parts, self.is_local = parts, all(part.is_local for part in parts)
        self._first_files = [0, *itertools.accumulate(len(part.sources) for part in parts)]

    def _find_shard(self, index: int) -> tuple[int, int]:
        """The number of the part that holds a shard, and the shard's number in that part."""
        for number, part in enumerate(self.parts[:-1]):
            if part.length() is None:
                part.shard(index)  # text shows its length only once it has been read to its end
            length = part.length()
            if length is None or index < length:
                return number, index
            index -= length
        return len(self.parts) - 1, index

    def _find_file(self, file: int) -> int:
        return next(n for n, first in enumerate(self._first_files[1:]) if file < first)

    def _within(self, number: int, piece: Piece) -> Piece:
        first = self._first_files[number]
        return Piece(piece.first_file - first, piece.last_file - first, piece.tokens)

    def shard(self, index: int) -> Shard | None:
        number, index = self._find_shard(index)
        return self.parts[number].shard(index)

    def has(self, index: int) -> bool:
        number, index = self._find_shard(index)
        return self.parts[number].has(index)

    def prefetch(self, indices: Sequence[int]) -> None:
        found = [self._find_shard(index) for index in indices]
        for number, part in enumerate(self.parts):
            part.prefetch([index for owner, index in found if owner == number])

    def length(self) -> int | None:
        return sum_if_known([part.length() for part in self.parts])

    def tokens(self) -> int | None:
        return sum_if_known([part.tokens() for part in self.parts])

    def counts(self) -> list[int]:
        return [count for part in self.parts for count in part.counts()]

    def sizes(self, wait: bool = True) -> list[Size]:
        return [size for part in self.parts for size in part.sizes(wait)]

    def read(self, piece: Piece) -> NDArray[Any]:
        number = self._find_file(piece.first_file)
        return self.parts[number].read(self._within(number, piece))

    def gaps(self, index: int, pieces: Sequence[Piece]) -> list[tuple[int, int]]:
        number, index = self._find_shard(index)
        own = [piece for piece in pieces if self._find_file(piece.first_file) == number]
        return self.parts[number].gaps(index, [self._within(number, piece) for piece in own])

    def inputs_beyond(self, tokens: int) -> list[str]:
        """The inputs that the first `tokens` tokens of the first epoch probably do not reach."""
        before, reached_at = 0, dict[str, int]()
        for part in self.parts:
            start = 0
            for source, size in zip(part.sources, part.sizes(wait=False), strict=True):
                reached_at.setdefault(source.input, before + part.first_token_of_shard(start))
                start += size.tokens
            before += start
        return [name for name, token in reached_at.items() if token >= tokens]


def sum_if_known(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


_MOST_INPUTS = 8  # a shell's glob may give thousands, which are then summed up on one line


def _kinds(sources: Sequence[SourceFile]) -> str:
    if len(sources) == 1:
        return sources[0].kind
    counts = Counter((source.kind, records.suffix_of(source.name)) for source in sources)
    parts = [
        f"{counted(count, f'{suffix} file'.strip())} as {kind}"
        for (kind, suffix), count in counts.most_common(5)
    ]
    others = len(sources) - sum(count for _, count in counts.most_common(5))
    return ", ".join([*parts, counted(others, "other file")] if others else parts)


def _amount(sizes: Sequence[Size]) -> str:
    exact = [size for size in sizes if size.is_exact]
    tokens = counted(sum(size.tokens for size in exact), "token")
    if exact and all(size.documents is not None for size in exact):
        tokens = f"{counted(sum(size.documents or 0 for size in exact), 'document')}, {tokens}"
    if len(exact) == len(sizes):
        return tokens
    return f"{tokens} so far, and more as it is needed" if exact else "read as it is needed"


def describe_inputs(corpus: Corpus, held_out: Sequence[Piece] = ()) -> list[str]:
    """A line for each input: how it is read, how large it is, and how much is held out of it."""
    files_of: dict[str, list[int]] = {}
    for file, source in enumerate(corpus.sources):
        files_of.setdefault(source.input, []).append(file)
    if len(files_of) > _MOST_INPUTS:
        files_of = {describe(list(files_of)): list(range(len(corpus.sources)))}

    sizes, lines = corpus.sizes(wait=False), []
    for name, own in files_of.items():
        kinds = _kinds([corpus.sources[file] for file in own])
        line = f"{name}: {kinds}; {_amount([sizes[file] for file in own])}"
        held = sum(piece.tokens for piece in held_out if piece.first_file in own)
        lines.append(f"{line}; {held:,} held out" if held else line)
    return lines
