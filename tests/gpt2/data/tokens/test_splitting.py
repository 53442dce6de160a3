"""Every input is trained on and validated on; mixes; and epochs."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2 import prepare
from gpt2._data.tokens import holding_out
from gpt2._train.step import Step
from gpt2.errors import UserError
from gpt2.evaluation import evaluate
from tests.gpt2.builders import history, read_metrics, run, weights_of, write_shard
from tests.gpt2.data.builders import Numbered, ids_in, opener_of, tokens_of, write
from tests.gpt2.parallel.jobs import run_all
from tests.internals import Loader, token_store

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")


def files_of(*sizes, kinds="t"):
    """File n repeats the byte 65 + n. Each is text (t) or ids (i), by the letters of `kinds`."""
    paths = []
    for n, size in enumerate(sizes):
        if kinds[n % len(kinds)] == "t":
            paths.append(write(f"{n:03d}.txt", chr(65 + n % 60) * size))
        else:
            paths.append(str(write_shard(Path(f"{n:03d}.bin"), [65 + n % 60] * size)))
    return paths


def split(paths, seq_len, shard_tokens=None):
    with opener_of(shard_tokens=shard_tokens) as opener:
        whole, _ = opener.open(paths)
        pieces = holding_out.choose_pieces(whole, range(len(paths)), seq_len)
        held = ids_in(holding_out.held_out(whole, pieces))
        rest = holding_out.Remainder(whole, pieces)
        assert sum(rest.counts()) == rest.tokens()
        return Counter(ids_in(rest)), Counter(held), Counter(ids_in(whole))


@pytest.fixture
def trained(monkeypatch):
    """The inputs of every training row so far."""
    rows, step = [], Step.run

    def recorded(self, batch, lr, loss):
        rows.extend(batch.inputs_BT.tolist())
        step(self, batch, lr, loss)

    monkeypatch.setattr(Step, "run", recorded)
    return rows


@pytest.mark.parametrize("kinds", ["t", "i", "it"])
def test_each_file_gives_a_tenth(kinds):
    training, held, _ = split(files_of(1000, 11_000, kinds=kinds), 32)
    assert (held[65], held[66]) == pytest.approx((100, 1100), abs=1)
    assert (training[65], training[66]) == pytest.approx((900, 9900), abs=1)


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(0, 30) | st.integers(0, 900), min_size=1, max_size=12),
    kinds=st.sampled_from(["t", "i", "ti"]),
    shard_tokens=st.sampled_from([97, 10_000]),
)
def test_no_token_is_lost_or_in_both_and_a_cache_changes_nothing(sizes, kinds, shard_tokens):
    paths = files_of(*sizes, 200, kinds=kinds)
    training, held, whole = split(paths, 8, shard_tokens)
    assert training + held == whole
    assert 8 < held.total() < 0.15 * whole.total()
    assert all(training[65 + n] >= size / 2 for n, size in enumerate(sizes) if size > 30)
    assert split(paths, 8, shard_tokens) == (training, held, whole)


def test_files_far_past_the_first_shard_are_validated_on_without_tokenising_them(monkeypatch):
    monkeypatch.setattr(holding_out, "MAX_VAL_TOKENS", 300)
    with opener_of(shard_tokens=1000) as opener:
        whole, _ = opener.open(files_of(9000, 9000, 9000))
        held = Counter(
            ids_in(holding_out.held_out(whole, holding_out.choose_pieces(whole, range(3), 8)))
        )
        assert not whole.has(1)
    assert [held[byte] for byte in b"ABC"] == pytest.approx([100] * 3, abs=1)


def test_very_small_files_are_held_out_together():
    training, held, _ = split(files_of(*[9] * 400), 32)
    assert held.total() == pytest.approx(400, rel=0.1)
    assert len(training) == 61


@pytest.mark.parametrize("kinds", ["t", "i", "it"])
def test_a_short_run_meets_every_small_input(kinds, trained):
    assert run(f"--data {' '.join(files_of(3000, 3000, 3000, kinds=kinds))} --steps 3") == 0
    assert {token for row in trained for token in row} >= set(b"ABC")


def test_a_run_that_would_not_reach_an_input_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(token_store, "SHARD_TOKENS", 1000)
    first, second = files_of(3000, 3000, kinds="i")
    assert run(f"--data {first} {second} --steps 2") == 0  # as a shell's glob gives them
    Path("other").mkdir()
    second = Path(second).rename(f"other/{second}")
    assert run(f"--data {first} {second} --steps 2") == 2
    assert f"end before it reaches {second}" in capsys.readouterr().err
    assert run(f"--data {first} {second} --steps 2 --data-weights 1 1") == 0


def test_validations_count_their_tokens_and_the_last_scores_a_small_split_whole(capsys):
    write("a.txt", "".join(f"line {n}\n" for n in range(1000)))
    write("b.txt", text := "".join(f"{n} lines\n" for n in range(333)))
    assert run("--data a.txt --val-data b.txt --steps 10 --batch-size 3 --out a") == 0
    assert read_metrics(Path("a"), "val_tokens") == {0: 8 * 48, 10: len(text) - 1}
    assert f" on {len(text) - 1:,} tokens" in capsys.readouterr().out
    whole = evaluate("a", data="b.txt", kernels="numpy")["data"]["loss"]
    assert read_metrics(Path("a"), "val_loss")[10] == pytest.approx(whole, rel=1e-6)
    assert run("--data a.txt --val-data b.txt --steps 1 --val-tokens 64 --out b") == 0
    assert read_metrics(Path("b"), "val_tokens") == {0: 64, 1: 64}


def test_a_short_validation_takes_from_every_file():
    loader = Loader(Numbered(100, 100, 100), 9, 999, seed=None)
    (rows,) = loader.batches(6, tokens=54, among=10**9)
    assert (rows[:, 0] // 100).tolist() == [0, 0, 1, 1, 2, 2]


def test_prepare_holds_out_of_every_file():
    assert prepare.main([*files_of(500, 9000), "--tokenizer", "byte", "--out", "o"]) == 0
    held, training = Counter(tokens_of("o/*val*")), Counter(tokens_of("o/*train*"))
    assert (held[65], training[65]) == (49, 451)  # its share of 950, rounded down
    assert held[66] + training[66] == 9000


def test_a_mixed_run_has_its_weights_and_resumes_bit_for_bit(trained, capsys):
    flags = f"--data {' '.join(files_of(700, 9000, kinds='ti'))} --data-weights 3 1 --decay-steps 8"
    assert run(f"{flags} --steps 8 --val-every 4 --out whole") == 0
    assert Counter(row[0] for row in trained) == {65: 96, 66: 32}
    assert "training takes 75.0% of the rows" in capsys.readouterr().err
    assert run(f"{flags} --steps 3 --out parts") == run("--resume --steps 8 --out parts") == 0
    np.testing.assert_equal(weights_of("parts"), weights_of("whole"))
    assert run("--resume --data-weights 1 1 --out parts") == run(f"{flags} 2") == 2
    assert run("--data 000.txt --data-weights 1 2") == 2
    assert "a number for each of the 1 inputs" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_get_the_mix_of_one_and_one_goes_on_from_them():
    write("a.txt", "".join(f"line {n}\n" for n in range(300)))
    flags = "--kernels numpy --n-layer 1 --seq-len 16 --total-batch-size 96 --batch-size 1"
    flags += f" --data a.txt {files_of(900)[0]} --data-weights 2 1 --decay-steps 6 --val-every 3"
    run_all(2, f"{flags} --steps 3 --out two")
    assert run("--resume --steps 6 --out two", "") == run(f"{flags} --steps 6 --out one", "") == 0
    losses = [read_metrics(Path(name), "loss") for name in ("one", "two")]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_an_epoch_is_every_row_once(trained, capsys):
    write_shard(Path("a.bin"), np.arange(16 * 60 + 1))
    flags = "--data a.bin --vocab-size 1000 --batch-size 4 --val-every 0 --sample-every 0"
    assert run(f"{flags} --epochs 2 --dry-run") == 0
    assert "30 steps" in capsys.readouterr().out
    for _ in range(2):  # as a job that is requeued
        assert run(f"{flags} --epochs 2 --resume --out a") == 0
    assert Counter(row[0] for row in trained) == dict.fromkeys(range(0, 960, 16), 2)
    assert json.loads(Path("a/settings.json").read_text())["warmup_steps"] == 1
    assert run("--resume --epochs 2.5 --out a") == 0
    assert history("a")[-1]["step"] == 38
    assert run("--resume --epochs 1 --out a") == run("--epochs 1 --steps 1") == 2
    assert re.search("(?s)38 are already done.*give only one", capsys.readouterr().err)
    Path("a.toml").write_text("steps = 999")
    assert run(f"{flags} --config a.toml --epochs 0.2 --out b") == 0
    assert len(history("b")) == 3


def test_data_that_cannot_spare_a_row_is_refused():
    with pytest.raises(UserError, match="too short: it has 20 tokens"):
        split(files_of(20), 16)
