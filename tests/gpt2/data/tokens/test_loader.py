"""The order of rows."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._data.files.shards import Shard
from gpt2._data.tokens.corpus import Corpus
from gpt2.errors import UserError
from tests.gpt2.data.builders import Numbered
from tests.internals import Loader


@settings(max_examples=50)
@given(
    counts=st.lists(st.integers(0, 40) | st.just(700), max_size=4),
    seq_len=st.integers(1, 9),
    cut=st.integers(1, 7),
)
def test_each_row_comes_once_an_epoch_however_rows_are_batched(counts, seq_len, cut):
    corpus = Numbered(*counts, 30)
    starts = [int(s) for shard in corpus for s in shard.open()[:-seq_len:seq_len]]
    rows = Loader(corpus, seq_len, 9999, seed=1).rows(0, 3 * len(starts))
    assert (np.diff(rows) == 1).all()
    assert rows.shape[1] == seq_len + 1
    assert [sorted(epoch[:, 0]) for epoch in np.split(rows, 3)] == [starts] * 3
    backwards = Loader(corpus, seq_len, 9999, seed=1)
    pieces = [backwards.rows(at, cut) for at in range(0, len(rows), cut)[::-1]]
    np.testing.assert_array_equal(np.concatenate(pieces[::-1])[: len(rows)], rows)


def test_recutting_moves_the_rows_in_each_later_epoch_and_loses_no_target():
    corpus = Corpus("counting", [Shard.of("counting", np.arange(81))])
    plain, recut = (Loader(corpus, 8, 81, seed=1, recuts=x).rows(0, 80) for x in (False, True))
    np.testing.assert_array_equal(recut[:10], plain[:10])
    assert (np.diff(recut) % 81 == 1).all()  # each row is running text
    epochs = recut.reshape(8, 10, 9)
    assert len({epoch[:, 0].min() for epoch in epochs}) >= 7
    assert all(len(np.unique(epoch[:, 1:])) == 80 for epoch in epochs)


def test_shards_come_in_order_at_first_and_shuffled_later():
    def order(seed, epoch):
        rows = Loader(Numbered(*[100] * 8), 1, 999, seed).rows(792 * epoch, 792)[:, 0]
        return tuple(rows[::99] // 100), tuple(rows[rows < 100])

    assert order(None, 1) == (tuple(range(8)), tuple(range(99)))
    orders = [order(*key) for key in [(1, 0), (2, 0), (1, 1), (1, 2), (2, 1)]]
    assert orders[0][0] == orders[1][0] == tuple(range(8))
    assert [len(set(part)) for part in zip(*orders, strict=True)] == [4, 5]


@pytest.mark.parametrize("row", [5000, 10**12])
def test_resuming_opens_one_shard_whatever_the_step(row):
    first = Loader(Numbered(*[100] * 99), 1, 9999, seed=1)
    expected, corpus = first.rows(row, 1), Numbered(*[100] * 99)
    np.testing.assert_array_equal(
        Loader(corpus, 1, 9999, 1, first.shard_rows).rows(row, 1), expected
    )
    assert len([index for index in corpus.opened if index < 99]) == 1
    with pytest.raises(UserError, match="does not give the rows"):
        Loader(Numbered(*[101] * 99), 1, 9999, 1, first.shard_rows).rows(row, 1)


def test_each_shard_is_announced_before_it_is_needed_unless_the_run_ends_first():
    loader = Loader(corpus := Numbered(*[10] * 5), 1, 99, seed=1, needed=130)
    for row in range(130):
        corpus.opened.clear()
        announced = corpus.expected[-2:]
        loader.rows(row, 1)
        assert row == 0 or set(corpus.opened) <= {5, *announced}
    Loader(corpus := Numbered(10, 10), 1, 99, seed=1, needed=9).rows(0, 9)
    assert corpus.expected == []


def test_memory_does_not_grow_with_a_shard(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=2**31)
    loader = Loader(Corpus("huge", [Shard.of("huge", tokens)]), 4, 9, seed=1)
    tracemalloc.start()
    assert loader.rows(10**8, 64).shape == (64, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
