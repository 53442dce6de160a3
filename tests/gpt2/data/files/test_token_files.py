"""Files of token ids, told apart by their content."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._data.tokens import opener
from gpt2.errors import UserError
from tests import machine
from tests.gpt2.builders import write_llmc, write_shard
from tests.gpt2.data.builders import as_bytes, both_splits_of, opener_of, tokens_of
from tests.internals import Loader

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

IDS = (50257 ** np.random.default_rng(0).random(400) - 1).astype(int).tolist()


def _headerless(dtype):
    return lambda path, ids: np.array(ids, dtype).tofile(path)


def _npy(dtype, *shape):
    def write(path, ids):
        with path.open("wb") as file:
            np.save(file, np.array(ids, dtype).reshape(*shape, -1))

    return write


WRITERS = {
    "llm.c": write_shard,
    "llm.c, wide": lambda path, ids: write_shard(path, ids, "<u4"),
    "early llm.c": _headerless("<i4"),
    "nanoGPT": _headerless("<u2"),
    "int64": _headerless("<i8"),
    "npy": _npy("<u2"),
    "npy, big-endian rows": _npy(">i8", 4),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("name", ["a.bin", "TRAIN.BIN", "ids"])
@pytest.mark.parametrize("ids", [IDS, [i % 65 for i in IDS]], ids=["GPT-2", "characters"])
def test_each_kind_is_known_by_its_content(kind, name, ids):
    WRITERS[kind](Path(name), ids)
    assert tokens_of(name, vocab_size=50257) == ids


def test_ids_above_65535_and_empty_files_are_read():
    _headerless("<i4")(Path("a.bin"), [128_000, *IDS])
    write_shard(Path("b.bin"), [])
    Path("c.bin").touch()
    assert tokens_of("*.bin", vocab_size=128_256) == [128_000, *IDS]


def test_text_is_text_whatever_its_name():
    Path("a.bin").write_text("plain words\n")
    assert tokens_of("a.bin") == as_bytes("plain words\n")


@pytest.mark.parametrize("ids", [[5, 0, 7, 0], [i % 4 for i in IDS]], ids=["short", "DNA"])
def test_an_ambiguous_file_names_the_flag_that_settles_it(ids):
    _headerless("<u2")(Path("a.bin"), ids)
    with pytest.raises(UserError, match="could be int32 or uint16: say which with --token-dtype"):
        tokens_of("a.bin")
    assert tokens_of("a.bin", token_dtype="uint16") == ids


@pytest.mark.parametrize("kind", WRITERS)
def test_an_id_beyond_the_vocabulary_names_the_file(kind):
    WRITERS[kind](Path("a.bin"), IDS)
    with pytest.raises(UserError, match=f"a.bin holds token id {max(IDS)}, beyond"):
        tokens_of("a.bin", vocab_size=max(IDS))


@pytest.mark.parametrize("bad", [300, -1, 2**32 + 1])
def test_ids_past_the_first_scan_are_still_checked(monkeypatch, bad):
    monkeypatch.setattr(opener, "_SCANNED_TOKENS", 4)
    np.save("a.npy", [1] * 8 + [bad])
    with opener_of() as files:
        loader = Loader(files.open(["a.npy"])[0], 4, 257, seed=None)
        with pytest.raises(UserError, match=f"a.npy holds token id {bad}"):
            loader.rows(0, 2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: _npy("f4")(path, IDS), "should hold integers"),
        (lambda path: _npy(object)(path, IDS), "should hold integers"),
        (lambda path: path.write_bytes(np.array(IDS, "<u2").tobytes()[:-1]), "no whole number"),
        (write_llmc, "one of llm.c's files, but not a token shard"),
    ],
)
def test_other_files_are_named(write, message):
    write(Path("a.bin"))
    with pytest.raises(UserError, match=message):
        tokens_of("a.bin", vocab_size=50257)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llm.c", "npy"])
@settings(max_examples=60)
@given(data=st.data())
def test_a_cut_file_is_refused_and_a_damaged_one_gives_only_clean_errors(kind, data):
    WRITERS[kind](path := Path("a.bin"), IDS)
    raw = path.read_bytes()
    path.write_bytes(raw[: data.draw(st.integers(6, len(raw) - 1))])
    with pytest.raises(UserError):
        tokens_of(path, vocab_size=50257)
    at = data.draw(st.integers(0, 80))
    path.write_bytes(raw[:at] + data.draw(st.binary(min_size=1, max_size=1)) + raw[at + 1 :])
    with contextlib.suppress(UserError):
        assert 0 <= max(tokens_of(path, vocab_size=50257)) < 50257


def test_a_folder_of_nanogpt_gives_training_and_validation_data(caplog):
    Path("data").mkdir()
    Path("data/input.txt").write_text("the text that the ids came from")
    _headerless("<u2")(Path("data/train.bin"), IDS[:300])
    _headerless("<u2")(Path("data/val.bin"), IDS[300:])
    assert both_splits_of("data", vocab_size=50257) == [IDS[:300], IDS[300:]]
    assert "not token files" in caplog.text
    assert tokens_of("data/val.bin", vocab_size=50257) == IDS[300:]


def test_a_shard_that_llmc_wrote_is_read():
    tokens = tokens_of(machine.real_file("llmc/tiny_shakespeare_val.bin"), vocab_size=50257)
    assert (len(tokens), tokens[:4]) == (32768, [50256, 5962, 22307, 25])
