"""Layers that share a buffer never disturb each other, whatever their sizes."""

import dataclasses

import numpy as np
import pytest

from gpt2._model.buffers import Buffers
from tests.gpt2.builders import SMALL, gradients_of, model_on, random_rows
from tests.internals import numpy_backend


def test_a_shared_buffer_is_as_large_as_its_largest_claim():
    buffers = Buffers(numpy_backend(), "none")
    small, large = buffers.build(lambda: (buffers.scratch("a", 2, 3), buffers.scratch("a", 5, 7)))
    assert (small.shape, large.shape) == ((2, 3), (5, 7)) and np.shares_memory(small, large)
    with pytest.raises(ValueError, match='"a" has 35 elements'):
        buffers.scratch("a", 36)


def test_claims_of_two_types_are_refused():
    buffers = Buffers(dataclasses.replace(numpy_backend(), dtype="float16"), "none")
    with pytest.raises(ValueError, match="claimed as float16 and as float32"):
        buffers.build(lambda: (buffers.scratch("a", 2), buffers.scratch("a", 2, float32=True)))


@pytest.mark.parametrize("recompute", ["none", "cheap", "block"])
@pytest.mark.parametrize("parallel", [False, True])
def test_sharing_changes_no_bit(monkeypatch, recompute, parallel):
    config = dataclasses.replace(SMALL, parallel_residual=parallel, rotary_fraction=parallel / 2)
    model, rows = model_on(("numpy", "float32"), config), random_rows(4, 9)
    shared = gradients_of(model, rows, recompute, passes=2)

    def own_buffer(self, name, *shape, float32=False):
        return np.full(shape, np.nan, np.float32)

    monkeypatch.setattr(Buffers, "scratch", own_buffer)
    np.testing.assert_equal(gradients_of(model, rows, recompute, passes=2), shared)
