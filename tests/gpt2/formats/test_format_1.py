"""The rules of format 1. `tests/released/` resumes whole runs of it."""

import pytest

from gpt2._formats.format_1 import split_off_start, upgraded_settings
from tests.gpt2.data.builders import Numbered, ids_in


@pytest.mark.parametrize(("cap", "count", "opened"), [(10**6, 200, 4), (70, 70, 2)])
def test_format_1_validates_on_a_capped_first_tenth_that_training_never_sees(
    monkeypatch, cap, count, opened
):
    monkeypatch.setattr("gpt2._data.tokens.holding_out.MAX_VAL_TOKENS", cap)
    training, validation = split_off_start(corpus := Numbered(60, 940, 1000), seq_len=4)
    assert len(corpus.opened) == opened
    assert (ids_in(validation), ids_in(training)) == (list(range(count)), list(range(count, 2000)))


def test_a_count_that_was_stored_as_true_becomes_1():
    upgraded = upgraded_settings({"steps": True, "tf32": True, "seed": 7})
    assert repr(upgraded) == "{'steps': 1, 'tf32': True, 'seed': 7}"
