"""`--keep-best` and `--patience`, on scripted validation losses."""

import os
from pathlib import Path

import numpy as np
import pytest

from gpt2._formats.metrics import Validations
from gpt2._run import kinds
from tests.gpt2.builders import history, read_metrics, run, weights_of
from tests.gpt2.parallel.jobs import run_all

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_FLAGS = "--steps 7 --val-every 1 --sample-every 0 --keep-checkpoints 1 --out run"
_LOSSES = [1.0, 5.0, 3.0, 4.0, np.nan, 3.0, 3.5, 3.6]  # from step 0, which has no checkpoint


@pytest.fixture
def scripted(monkeypatch):
    losses = iter(_LOSSES)
    monkeypatch.setattr(kinds, "evaluate_loss", lambda *_: (next(losses), 100))


def _saved_steps():
    return sorted(int(name[5:]) for name in os.listdir("run/checkpoints"))


def test_the_best_checkpoint_outlives_a_resume_and_is_what_the_folder_means(scripted, capsys):
    assert run(f"{_FLAGS} --steps 4 --keep-best --checkpoint-every 1") == 0
    assert run("--resume --steps 7 --out run", base="") == 0
    assert _saved_steps() == [2, 7]
    assert "best at step 2, at 3.0000, and had risen to 3.6000 by step 7" in capsys.readouterr().err
    np.testing.assert_equal(weights_of("./run"), weights_of("run/checkpoints/step_00000002"))

    Path("run/checkpoints/step_00000002/weights-00001.safetensors").write_bytes(b"torn")
    np.testing.assert_equal(weights_of("./run"), weights_of("run/checkpoints/step_00000007"))


def test_without_the_flag_a_worse_end_is_only_reported(scripted, capsys):
    assert run(_FLAGS) == 0
    assert _saved_steps() == [7] and "--keep-best would have" in capsys.readouterr().err


def test_patience_ends_the_run_until_it_is_raised(scripted):
    for flags, last in (("--patience 3", 5), ("--resume", 5), ("--resume --patience 4", 6)):
        assert run(f"{_FLAGS} {flags}") == 0
        assert max(read_metrics(Path("run"), "loss")) == last and _saved_steps() == [last]


def test_a_last_validation_on_more_tokens_is_not_compared():
    losses = [(1, 3.0, 10), (2, 2.9, 10), (3, 3.2, 99)]
    validations = Validations(dict(step=s, val_loss=x, val_tokens=n) for s, x, n in losses)
    assert (validations.best_step, validations.since_best) == (2, 0)


def test_they_need_validations_and_score_the_same_tokens_in_each(capsys):
    assert run("--keep-best --val-every 0") == 2 and "--val-every" in capsys.readouterr().err
    assert run(f"{_FLAGS} --steps 2 --patience 5 --whole-val-tokens 1000000") == 0
    assert len(set(read_metrics(Path("run"), "val_tokens").values())) == 1


@pytest.mark.slow
def test_all_ranks_stop_and_save_together():
    flags = f"{_FLAGS} --kernels numpy --n-layer 2 --n-embd 32 --seq-len 16 --lr 0 --zero 1"
    printed = run_all(2, f"{flags} --keep-best --patience 2")
    assert all("status 0" in output for output in printed), printed
    assert history("run")[-1]["step"] == 3 and _saved_steps() == [1, 3]


@pytest.mark.parametrize("is_moved", [False, True])
def test_other_validation_data_starts_the_comparison_again(is_moved, capsys):
    Path("easy.txt").write_text("the otter mends " * 50)
    flags = "--data easy.txt --val-every 2 --keep-best --patience 2 --lr 0.003 --out run"
    assert run(f"{flags} --val-data easy.txt --steps 6 --lr-schedule constant") == 0
    Path("other.txt").write_text("the otter mends " * 50 if is_moved else "the mill mends " * 50)
    for steps in (10, 12):
        assert run(f"--resume --out run --val-data other.txt --steps {steps}", base="") == 0
    assert capsys.readouterr().err.count("comparison of losses starts again") == (not is_moved)
    assert [x["step"] for x in history("run") if "new_validation" in x] == [6] * (not is_moved)
    np.testing.assert_equal(weights_of("./run"), weights_of("run/checkpoints/step_00000012"))
