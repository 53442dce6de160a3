"""Rows of tokens, in an order that is a pure function of the seed and the row's number."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files.shards import Shard, require_whole
from gpt2._data.shuffle import shuffled
from gpt2._data.tokens.corpus import Corpus
from gpt2.errors import UserError

_AHEAD = 2  # shards that are fetched or tokenised before they are needed
_ORDER_ROWS = 4096  # how many rows of a permutation are computed at once
_GOLDEN_RATIO = 1.618033988749895


class OtherDataError(UserError):
    """A resumed run's data does not give the rows that it trained on."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} does not give the rows that this run trained on. Pass the same --data, read "
            "the same way; or pass --accept-changed-data to go on with other rows"
        )


class Loader:
    """An endless list of rows of `seq_len + 1` tokens, in which each row comes once per epoch.

    Rows are shuffled within each shard. The first epoch takes the shards in order, so it can start
    before their number is known, and later epochs shuffle the shards too. A `seed` of None turns
    shuffling off. Given the `shard_rows` of an earlier loader, it finds a row without opening the
    shards before it. If it `recuts`, each later epoch starts its rows at another offset.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        vocab_size: int,
        seed: int | None,
        shard_rows: Sequence[int] = (),
        needed: float = math.inf,  # how many rows the run takes; nothing later is prefetched
        recuts: bool = False,
    ) -> None:
        self._needed, self._recuts = needed, recuts
        self.corpus, self.seq_len, self.vocab_size, self.seed = corpus, seq_len, vocab_size, seed
        self.shard_rows = list(shard_rows)  # the row count of each shard reached so far
        self._starts = [0, *itertools.accumulate(shard_rows)]
        self._complete = False
        self._open: tuple[int, Shard, NDArray[Any]] | None = None
        self._turn: tuple[int, int] | None = None
        self._epoch = functools.lru_cache(maxsize=2)(self._plan_epoch)
        self._order = functools.lru_cache(maxsize=1)(shuffled)

    def available(self, wanted: int) -> int:
        """The smaller of `wanted` and the number of rows in an epoch."""
        while self._starts[-1] < wanted and not self._complete:
            index = len(self.shard_rows)
            if (shard := self._fetch(index)) is None:
                self._complete = True
            else:
                self.shard_rows.append(shard.rows(self.seq_len))
                self._starts.append(self._starts[-1] + self.shard_rows[-1])
        if not self._starts[-1]:
            longest = max(self.corpus.counts(), default=0)
            raise UserError(
                f"{self.corpus.name} is too short: it has {longest:,} tokens in one piece, "
                f"and a row needs {self.seq_len + 1:,}. Add data, or lower --seq-len"
            )
        return min(wanted, self._starts[-1])

    def _fetch(self, index: int) -> Shard | None:
        if self._open is None or self._open[0] != index:
            self.close()  # first, so that the shard can leave the cache
            if (shard := self.corpus.shard(index)) is None:
                return None
            self._open = index, shard, shard.open()
        return self._open[1]

    def close(self) -> None:
        """Unmap the latest shard. Windows can neither remove nor rewrite a file that is mapped."""
        self._open = None

    def _plan_epoch(self, epoch: int) -> tuple[list[int], list[int]]:
        """The order of the non-empty shards in a later epoch, and the first row of each."""
        order = [index for index, rows in enumerate(self.shard_rows) if rows]
        if self.seed is not None:
            order = [order[i] for i in shuffled(0, len(order), len(order), self.seed, epoch)]
        return order, [0, *itertools.accumulate(self.shard_rows[index] for index in order)]

    def _locate(self, row: int) -> tuple[int, int, int]:
        """A row's epoch, its shard, and its place among the rows taken from that shard."""
        epoch, row = divmod(row, self.available(row + 1))
        order, starts = self._epoch(epoch) if epoch else (None, self._starts)
        turn = bisect.bisect_right(starts, row) - 1
        index = turn if order is None else order[turn]
        shard = self._fetch(index)
        if shard is None or shard.rows(self.seq_len) != self.shard_rows[index]:
            raise OtherDataError(self.corpus.name)
        if self._turn != (epoch, turn) and epoch * starts[-1] + starts[turn + 1] < self._needed:
            self._turn = epoch, turn
            self.corpus.prefetch(self._coming(epoch, turn))
        return epoch, index, row - starts[turn]

    def _coming(self, epoch: int, turn: int) -> list[int]:
        """The shards that follow the `turn`-th shard of an epoch, for prefetching."""
        order = self._epoch(epoch)[0] if epoch else range(self.corpus.length() or turn + _AHEAD + 1)
        coming = list(order[turn + 1 : turn + 1 + _AHEAD])
        if len(coming) < _AHEAD and len(self.shard_rows) == self.corpus.length():
            coming += self._epoch(epoch + 1)[0]
        return coming[:_AHEAD]

    def rows(self, start: int, count: int) -> NDArray[Any]:
        """Rows `start` to `start + count` of the list."""
        batch, done = np.empty((count, self.seq_len + 1), np.int32), 0
        while done < count:
            epoch, index, first = self._locate(start + done)
            assert self._open is not None
            _, shard, tokens = self._open
            require_whole(tokens, shard.name)
            size = self.shard_rows[index]
            low = first - first % _ORDER_ROWS
            stop = min(first + count - done, low + _ORDER_ROWS, size)
            picks = np.arange(first, stop)
            if self.seed is not None:
                high = min(low + _ORDER_ROWS, size)
                picks = self._order(low, high, size, self.seed, epoch, index)[picks - low]
            shard.check(some := self._cut(tokens, picks, epoch), self.vocab_size)
            batch[done : done + len(some)] = some
            done += len(some)
            del tokens  # see `close`
        return batch

    def _cut(self, tokens: NDArray[Any], picks: NDArray[Any], epoch: int) -> NDArray[Any]:
        """The rows of a shard that have these numbers."""
        if self._recuts and epoch:
            # Multiples of the golden ratio spread the offsets evenly, however many epochs come.
            starts = picks * self.seq_len + int(epoch * _GOLDEN_RATIO % 1 * self.seq_len)
            # The last row may pass the shard's end, and then goes on at its start.
            return np.asarray(
                tokens.take(starts[:, None] + np.arange(self.seq_len + 1), mode="wrap")
            )
        windows = np.lib.stride_tricks.sliding_window_view(tokens, self.seq_len + 1)
        return np.asarray(windows[picks * self.seq_len])

    def batches(
        self, batch_size: int, tokens: int, first: int = 0, every: int = 1, among: int = 0
    ) -> Iterator[NDArray[Any]]:
        """Validation batches of up to `tokens` tokens or one epoch in all. The last may be short.

        A rank takes batch number `first` and each `every`-th after it. The rows are the first ones,
        or are evenly spaced over the first `among` rows if that is more than are needed.
        """
        wanted = max(tokens // self.seq_len, 1)
        among = self.available(among) if among > wanted else 0
        for start in range(first * batch_size, wanted, every * batch_size):
            stop = self.available(min(start + batch_size, wanted))
            if stop <= start:
                return
            if among > wanted:
                picks = [row * among // wanted for row in range(start, stop)]
                yield np.concatenate([self.rows(pick, 1) for pick in picks])
            else:
                yield self.rows(start, stop - start)
