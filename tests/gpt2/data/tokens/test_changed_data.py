"""A resumed run notices that its data has changed, and a damaged cache is mended."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpt2._data.tokens import fingerprints
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.monitor import Monitor
from gpt2.trainer import train
from tests.gpt2.builders import history, run, write_shard
from tests.gpt2.data.builders import as_bytes, posix, tokens_of, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

BOOK = "".join(f"line {n}\n" for n in range(1000))
SMALL = dict(n_layer=1, n_embd=16, seq_len=16, sample_every=0, kernels="numpy")


@pytest.fixture
def stopped():
    for name in "abc":
        write(f"books/{name}.txt", name + BOOK)
    assert run("--data books --steps 2 --batch-size 1 --out run") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write("books/b.txt", "b" + BOOK.replace("777", "778")), "b.txt is not as it was"),
        (lambda: Path("books/b.txt").unlink(), "b.txt is missing"),
        (lambda: write("books/b2.txt", "more"), "b2.txt is new"),
    ],
)
def test_a_change_is_refused_by_name_until_it_is_accepted(stopped, capsys, change, message):
    change()
    assert run("--resume --steps 3 --batch-size 1 --out run") == 2
    assert message in capsys.readouterr().err
    assert run("--resume --steps 3 --batch-size 1 --accept-changed-data --out run") == 0
    assert run("--resume --steps 4 --batch-size 1 --out run") == 0


@pytest.mark.parametrize("is_hashed", [False, True])
def test_a_file_is_known_by_its_content_or_if_that_is_too_large_by_its_time(is_hashed, monkeypatch):
    monkeypatch.setattr(fingerprints, "_HASHED_BYTES", is_hashed * 10**6)
    ids = np.arange(100_000) % 251
    write_shard(Path("a.bin"), ids)
    assert run("--data a.bin --steps 1 --out a") == run("--resume --out a") == 0
    os.utime("a.bin", (1, 1))
    assert run("--resume --out a") == (0 if is_hashed else 2)
    write_shard(Path("a.bin"), [*ids[:54_321], 0, *ids[54_322:]])
    assert run("--resume --out a") == 2
    assert run("--resume --steps 2 --accept-changed-data --out a") == 0


def test_the_split_stays_whether_or_not_the_run_goes_on_validating(stopped, capsys):
    shutil.copytree("run", "other")
    for flags in ("--out run", "--val-every 0 --out other"):
        assert run(f"--resume --steps 4 --batch-size 1 {flags}") == 0
    assert history("run")[-2] == history("other")[-1]
    assert run("--steps 1 --val-every 0 --out all") == 0
    assert run("--resume --val-every 1 --out all") == 2
    assert "has trained on all of its data" in capsys.readouterr().err


def test_damage_inside_the_token_cache_is_noticed_and_mended(empty_cache, caplog):
    write("a.txt", BOOK)
    tokens_of("a.txt", shard_tokens=3000)
    (shard,) = empty_cache.rglob("000001.bin")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:2000] + bytes(800) + whole[2800:])
    assert tokens_of("a.txt", shard_tokens=3000) == as_bytes(BOOK)
    assert "is damaged" in caplog.text
    assert shard.read_bytes() == whole
    (state,) = empty_cache.rglob("state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"places": None, "counts": "x"}))
    assert tokens_of("a.txt", shard_tokens=3000) == as_bytes(BOOK)


@posix
def test_a_token_file_that_is_cut_short_during_a_run_is_named_and_the_run_saved():
    class Cutting(Monitor):
        def stepped(self, record):
            os.truncate("a.bin", 2000)

    write_shard(Path("a.bin"), np.arange(100_000) % 251)
    with pytest.raises(UserError, match=r"a\.bin has become shorter"):
        train(TrainConfig(**SMALL, data="a.bin", out="a"), Cutting())
    assert Path("a/checkpoints/step_00000001").exists()
