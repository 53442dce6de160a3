"""Mixing rows in fixed proportions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._data import shuffle
from tests.gpt2.data.builders import Numbered
from tests.internals import Loader


@settings(max_examples=40)
@given(
    weights=st.lists(st.floats(0.01, 100), min_size=2, max_size=4),
    start=st.sampled_from([0, 17, 10**12]),
    cut=st.integers(1, 9),
)
def test_a_mix_keeps_its_shares_however_its_rows_are_batched(weights, start, cut):
    def mix(first, count):
        corpora = [Numbered(*[0] * n, 1 + 1000 * n, 40) for n in range(len(weights))]
        for n, corpus in enumerate(corpora):  # source n has the ids from 1000 n + 1 on
            corpus._ready = corpus._ready[-1:]
            assert corpus.shard(0).open()[0] == 1000 * n + 1
        loaders = [Loader(x, 1, 9999, 1) for x in corpora]
        return shuffle.rows_of_mix(loaders, shuffle.whole_shares(weights), first, count)

    rows = mix(start, 90)
    counts = np.bincount(rows[:, 0] // 1000, minlength=len(weights))
    assert counts == pytest.approx(90 * np.array(weights) / sum(weights), abs=len(weights))
    pieces = [mix(start + at, cut) for at in range(0, 90, cut)]
    np.testing.assert_array_equal(np.concatenate(pieces)[:90], rows)
    for n in range(len(weights)) if start == 0 else ():
        first_epoch = rows[rows[:, 0] // 1000 == n][:39, 0]
        assert len(set(first_epoch)) == len(first_epoch)
