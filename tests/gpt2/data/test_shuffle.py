"""The permutations that order a run's rows."""

import numpy as np
import pytest

from gpt2._data.shuffle import shuffled


def test_the_order_is_fixed_for_good():
    """A resumed run must meet the rows that it would have met, in any later release."""
    assert shuffled(0, 6, 6, 42, 1).tolist() == [3, 1, 2, 4, 5, 0]
    assert shuffled(5000, 5004, 97_656, 42, 0, 3).tolist() == [28936, 95249, 49382, 78294]


@pytest.mark.parametrize("count", [200, 257, 4097, 20_000])
def test_a_shuffle_is_a_permutation_with_no_trace_of_the_order(count):
    order = shuffled(0, count, count, 7)
    assert sorted(order) == list(range(count))
    for first, second in ((np.arange(count), order), (order[:-1], order[1:])):
        assert abs(np.corrcoef(first, second)[0, 1]) < 4 / count**0.5
