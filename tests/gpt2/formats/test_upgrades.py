"""The steps that upgrade an old run. `tests/released/` resumes whole runs."""

import pytest

from gpt2._data.tokens import holding_out
from gpt2._data.tokens.corpus import SourceFile
from gpt2._formats.upgrades import upgrade_settings
from tests.gpt2.data.builders import Numbered, ids_in


@pytest.mark.parametrize(
    ("cap", "stored", "count", "opened"),
    [(10**6, 199, 200, 3), (70, 199, 70, 2), (10**6, 300, 304, 3)],
    ids=["a tenth", "capped", "there were more tokens"],
)
def test_format_1_validates_on_a_capped_first_tenth_that_training_never_sees(
    monkeypatch, cap, stored, count, opened
):
    monkeypatch.setattr(holding_out, "MAX_VAL_TOKENS", cap)
    corpus = Numbered(60, 940, 1000)
    corpus.sources = [SourceFile("numbers", None, "numbers", "token ids", is_text=False)] * 3
    pieces = holding_out.start_of_all(corpus, seq_len=4, at_least=stored)
    assert len({*corpus.opened} - {3}) == opened
    assert ids_in(holding_out.held_out(corpus, pieces)) == list(range(count))
    assert ids_in(holding_out.Remainder(corpus, pieces)) == list(range(count, 2000))


def test_a_count_that_was_stored_as_true_becomes_1():
    upgraded = upgrade_settings({"steps": True, "tf32": True, "seed": 7})
    assert repr(upgraded) == "{'steps': 1, 'tf32': True, 'seed': 7}"
