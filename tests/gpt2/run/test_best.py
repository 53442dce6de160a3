"""A run hands over its best model; and `--patience`. The validation losses are scripted."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._formats.metrics import beats
from gpt2._run import kinds
from gpt2._run.checkpoints.saver import Saver
from gpt2._run.watching.evaluator import Evaluator
from gpt2.comparing import compare
from gpt2.errors import UserError
from tests.gpt2.builders import history, read_metrics, run, weights_of
from tests.gpt2.parallel.jobs import run_all
from tests.internals import open_model

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_FLAGS = "--steps 7 --val-every 1 --val-tokens 16 --sample-every 0 --keep-checkpoints 1 --out run"
_LOSSES = [6.0, 5.0, 3.0, 4.0, np.nan, 3.0, 3.5, 3.6]  # from step 0


def _script(monkeypatch, losses):
    losses = iter(losses)
    monkeypatch.setattr(kinds, "evaluate_loss", lambda *_: (next(losses), 10_000))
    monkeypatch.setattr(Evaluator, "_usual_tokens", lambda _: 10_000)


@pytest.fixture
def scripted(monkeypatch):
    _script(monkeypatch, _LOSSES)


def _saved_steps():
    return sorted(int(name[5:]) for name in os.listdir("run/checkpoints"))


def _step_handed_over():
    return int(open_model("./run").identity().name[-8:])


@settings(max_examples=20)
@given(
    losses=st.lists(st.sampled_from([2, 2.004, 2.1, 3, 3.01, np.nan]), min_size=8, max_size=8),
    stop=st.integers(1, 7),
    every=st.integers(0, 3),
)
def test_the_model_is_the_best_or_the_last_within_noise_for_one_more_copy(losses, stop, every):
    shutil.rmtree("run", ignore_errors=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        _script(monkeypatch, losses)
        assert run(f"{_FLAGS} --steps {stop} --checkpoint-every {every}") == 0
        assert run("--resume --steps 7 --out run", base="") == 0
    step, least = _step_handed_over(), min(np.nan_to_num(losses, nan=9))
    if not np.isnan(losses).all():
        assert losses[step] <= least * 1.005
    assert step == 7 or not losses[7] <= least * 1.005
    assert compare("run")[0].step == step
    *best, newest = sorted(Path("run/checkpoints").iterdir())
    assert newest.name == "step_00000007" and len(best) <= 1
    assert not [path for folder in best for path in folder.glob("moment*")]


def test_the_best_weights_are_those_of_their_step(monkeypatch, capsys):
    for flags in ("--steps 2 --out short", "--keep-best"):  # that flag is still taken
        _script(monkeypatch, _LOSSES)
        assert run(f"{_FLAGS} --lr-schedule constant {flags}") == 0
    assert "best at step 2, at 3.0000, and had risen to 3.6000 by step 7" in capsys.readouterr().err
    np.testing.assert_equal(weights_of("./run"), weights_of("./short"))

    Path("run/checkpoints/best_00000002/weights-00001.safetensors").write_bytes(b"torn")
    with pytest.raises(UserError, match=r"is damaged.* or pass run.checkpoints.step_00000007"):
        weights_of("./run")


@pytest.mark.parametrize("flags", ["", "--lora-rank 2", "--ema 0.5"])
def test_a_fine_tune_that_only_gets_worse_says_so_and_hands_over_its_start(flags, capsys):
    Path("words.txt").write_text("the otter mends a blue kite " * 99)
    Path("digits.txt").write_text("1234567890" * 99)
    assert run("--data words.txt --steps 30 --lr 0.01 --out base") == 0
    tune = "--model ./base --data digits.txt --val-data words.txt --steps 20 --lr 0.03 --out run"
    assert run(f"{tune} {flags}", base="--kernels numpy --seq-len 16 --sample-every 0") == 0
    assert "Training has only made it worse" in capsys.readouterr().err
    np.testing.assert_equal(weights_of("./run"), weights_of("./base"))


def test_a_long_run_that_keeps_improving_saves_few_models(monkeypatch):
    _script(monkeypatch, 3 + 7 / np.arange(1, 202))
    saves, save = [], Saver.save
    monkeypatch.setattr(Saver, "save", lambda *args: saves.append(args[-1]) or save(*args))
    assert run(f"{_FLAGS} --steps 200") == 0
    assert saves.count("best") < 50 and _saved_steps() == [200]


def test_more_exact_answers_outweigh_a_higher_loss():
    early, late = dict(val_loss=1.0, exact_match=0.6), dict(val_loss=2.0, exact_match=0.7)
    assert not beats(early, late) and beats(early, late | dict(exact_match=0.6))


def test_patience_ends_the_run_until_it_is_raised(scripted):
    for flags, last in (("--patience 3", 5), ("--resume", 5), ("--resume --patience 4", 6)):
        assert run(f"{_FLAGS} {flags}") == 0
        assert max(read_metrics(Path("run"), "loss")) == last and _saved_steps() == [2, last]


def test_a_last_validation_on_more_tokens_is_compared_on_the_usual_ones(capsys):
    assert run("--patience 2 --val-every 0") == 2 and "--val-every" in capsys.readouterr().err
    assert run(f"{_FLAGS} --steps 2 --lr 0 --whole-val-tokens 1000000") == 0
    first, *_, last = (record for record in history("run") if "val_loss" in record)
    assert last["val_tokens"] > last["usual_val_tokens"] == first["val_tokens"]
    assert last["val_loss"] != last["usual_val_loss"] == first["val_loss"]


@pytest.mark.slow
def test_all_ranks_stop_and_save_together():
    flags = f"{_FLAGS} --kernels numpy --n-layer 2 --n-embd 32 --seq-len 16 --lr 0 --zero 1"
    printed = run_all(2, f"{flags} --patience 2")
    assert all("status 0" in output for output in printed), printed
    assert history("run")[-1]["step"] == 3 and _saved_steps() == [0, 3]


@pytest.mark.parametrize("is_moved", [False, True])
def test_other_validation_data_starts_the_comparison_again(is_moved, capsys):
    Path("easy.txt").write_text("the otter mends " * 50)
    flags = "--data easy.txt --val-every 2 --patience 2 --lr 0.003 --out run"
    assert run(f"{flags} --val-data easy.txt --steps 6 --lr-schedule constant") == 0
    Path("other.txt").write_text("the otter mends " * 50 if is_moved else "the mill mends " * 50)
    for steps in (10, 12):
        assert run(f"--resume --out run --val-data other.txt --steps {steps}", base="") == 0
    assert capsys.readouterr().err.count("losses are compared anew") == (not is_moved)
    assert [x["step"] for x in history("run") if "new_validation" in x] == [6] * (not is_moved)
    np.testing.assert_equal(weights_of("./run"), weights_of("run/checkpoints/step_00000012"))
