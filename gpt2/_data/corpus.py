"""A corpus: a list of shards, of which the later ones may still be on their way."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from numpy.typing import NDArray

from gpt2._data import shards
from gpt2._data.background import Background
from gpt2._data.downloads import Downloads, cached_path
from gpt2._data.shards import Shard
from gpt2._data.token_store import TokenStore
from gpt2._io import files
from gpt2._io.http import shown
from gpt2.errors import UserError

VAL_FRACTION = 0.1
MAX_VAL_TOKENS = 2_000_000  # a tenth of one shard of text, so the split waits for no second one


class Corpus:
    """These very shards. Subclasses fetch or make theirs."""

    def __init__(self, name: str, ready: Sequence[Shard] = ()) -> None:
        self.name, self._ready = name, ready

    def shard(self, index: int) -> Shard | None:
        """Waits for it if need be. None past the last."""
        return self._ready[index] if index < len(self._ready) else None

    def has(self, index: int) -> bool:
        """Whether `shard` would answer without waiting."""
        return True

    def expect(self, indices: Sequence[int]) -> None:
        """These shards, if they exist, will be asked for next."""

    def length(self) -> int | None:
        """How many shards there are, if that is known yet."""
        return len(self._ready)

    def tokens(self) -> int | None:
        """How many there are, if that is known yet."""
        return sum(shard.count for shard in self._ready)

    def __iter__(self) -> Iterator[Shard]:
        for index in itertools.count():
            if (shard := self.shard(index)) is None:
                return
            self.expect([index + 1])
            yield shard


class RemoteCorpus(Corpus):
    """Token files at URLs. `open_file` takes a downloaded one, and its URL."""

    def __init__(
        self, name: str, urls: list[str], downloads: Downloads, open_file: Callable[..., Shard]
    ) -> None:
        super().__init__(name)
        self._urls, self._downloads, self._open_file = urls, downloads, open_file

    def _map(self, url: str) -> NDArray[Any]:
        """Once it is mapped, it does not matter if another process evicts the file."""
        while True:
            path = self._downloads.get(self, url)
            try:
                return self._open_file(path, url).open()
            except UserError:
                if path.exists():
                    files.remove(path)  # or no later run would get a mended copy
                    raise

    def shard(self, index: int) -> Shard | None:
        if index >= len(self._urls):
            return None
        url = self._urls[index]
        return Shard(shown(url), len(self._map(url)), lambda: self._map(url))

    def has(self, index: int) -> bool:
        return index >= len(self._urls) or cached_path(self._urls[index]).exists()

    def expect(self, indices: Sequence[int]) -> None:
        self._downloads.prefetch(self, [self._urls[i] for i in indices if i < len(self._urls)])

    def length(self) -> int:
        return len(self._urls)

    def tokens(self) -> None:
        return None


class TextCorpus(Corpus):
    """Text that is tokenised only as far as is asked for, or expected."""

    def __init__(self, name: str, store: TokenStore, background: Background) -> None:
        super().__init__(name)
        self._store, self._background = store, background

    def _make(self, count: int) -> Future[None]:
        return self._background.submit(lambda: self._store.make(count))

    def shard(self, index: int) -> Shard | None:
        if not self.has(index):
            self._background.result(self._make(index + 1))
        if index >= len(self._store.counts):
            return None
        return shards.open_llmc(self._store.path(index), self.name)

    def has(self, index: int) -> bool:
        return index < len(self._store.counts) or self._store.done

    def expect(self, indices: Sequence[int]) -> None:
        if indices and not self.has(max(indices)):
            self._make(max(indices) + 1)  # a fault comes again when its shard is asked for

    def length(self) -> int | None:
        return len(self._store.counts) if self._store.done else None

    def tokens(self) -> int | None:
        return sum(self._store.counts) if self._store.done else None


class JoinedCorpus(Corpus):
    """Several in turn. Only the last may be of unknown length."""

    def __init__(self, name: str, parts: Sequence[Corpus]) -> None:
        super().__init__(name)
        self._parts = parts

    def _find(self, index: int) -> tuple[Corpus, int]:
        for part in self._parts[:-1]:
            if index < (length := part.length() or 0):
                return part, index
            index -= length
        return self._parts[-1], index

    def shard(self, index: int) -> Shard | None:
        part, index = self._find(index)
        return part.shard(index)

    def has(self, index: int) -> bool:
        part, index = self._find(index)
        return part.has(index)

    def expect(self, indices: Sequence[int]) -> None:
        found = [self._find(index) for index in indices]
        for part in self._parts:
            part.expect([index for owner, index in found if owner is part])

    def length(self) -> int | None:
        return _sum([part.length() for part in self._parts])

    def tokens(self) -> int | None:
        return _sum([part.tokens() for part in self._parts])


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


class _Rest(JoinedCorpus):
    """A corpus without the first `taken[i]` tokens of its shard i."""

    def __init__(self, whole: Corpus, taken: list[int]) -> None:
        super().__init__(whole.name, [whole])
        self._taken = taken

    def shard(self, index: int) -> Shard | None:
        shard = super().shard(index)
        return shard and shard.part(sum(self._taken[index : index + 1]), shard.count)

    def tokens(self) -> int | None:
        return _sum([super().tokens(), -sum(self._taken)])


def split_validation(corpus: Corpus, seq_len: int) -> tuple[Corpus, Corpus]:
    """Training and validation data. Validation is a capped first tenth, and at least one row."""
    first: list[Shard] = []
    total, enough = 0, max(MAX_VAL_TOKENS, seq_len + 1) / VAL_FRACTION
    while total < enough and (shard := corpus.shard(len(first))) is not None:
        first.append(shard)
        total += shard.count
    wanted = max(min(int(total * VAL_FRACTION), MAX_VAL_TOKENS), seq_len + 1)
    taken, validation = [], []
    for shard in first:
        taken.append(min(wanted, shard.count) if shard.rows(seq_len) else 0)
        wanted -= taken[-1]
        if taken[-1]:  # a copy, so that a download can leave the cache
            validation.append(Shard.of(shard.name, shard.open()[: taken[-1]].copy()))
    rests = [shard.part(count, shard.count) for shard, count in zip(first, taken, strict=True)]
    if total < enough and not any(rest.rows(seq_len) for rest in rests):
        raise UserError(
            f"{corpus.name} is too short: it has {total:,} tokens, and a row each for training "
            f"and validation needs {2 * (seq_len + 1):,} in one piece. Add data, or lower --seq-len"
        )
    return _Rest(corpus, taken), Corpus(corpus.name, validation)
