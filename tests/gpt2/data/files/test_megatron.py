"""Megatron's indexed datasets."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2.errors import UserError
from tests.gpt2.data.builders import (
    DOCUMENTS,
    both_splits_of,
    tokens_of,
    write_megatron,
)

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
@pytest.mark.parametrize("name", ["data/a.v1", "data/a.v1.idx", "data/a.v1.bin", "data", "data/*"])
def test_a_megatron_dataset_opens_by_any_of_its_names(name, dtype):
    Path("data").mkdir()
    write_megatron("data/a.v1", dtype=dtype)
    assert tokens_of(name) == np.concatenate(DOCUMENTS).tolist()


@pytest.mark.parametrize(
    ("split", "ends"), [("6,3,1", (6, 9)), ("0.35/0.35/0.3", (3, 7)), ("9, 1", (9, 10))]
)
def test_a_split_divides_the_sequences_in_order(split, ends):
    write_megatron("a")
    assert both_splits_of("a", split=split) == [
        np.concatenate(x).tolist() for x in (DOCUMENTS[: ends[0]], DOCUMENTS[slice(*ends)])
    ]


@pytest.mark.slow
@settings(max_examples=80)
@given(data=st.data(), suffix=st.sampled_from([".idx", ".bin"]))
def test_a_cut_dataset_is_refused_and_a_damaged_one_gives_only_clean_errors(data, suffix):
    write_megatron("a")
    raw = (path := Path(f"a{suffix}")).read_bytes()
    at = data.draw(st.integers(0, len(raw) - 1))
    path.write_bytes(raw[:at])
    with pytest.raises(UserError, match=r"a\.idx"):
        tokens_of("a")
    path.write_bytes(raw[:at] + bytes([raw[at] ^ 0x81]) + raw[at + 1 :])
    with contextlib.suppress(UserError):
        assert max(tokens_of("a", split="6,3,1"), default=0) < 257
