"""Updates that are not finite, or are outliers, never reach the weights."""

import re

import numpy as np
import pytest

import kernels_ref
from gpt2.config import TrainConfig
from tests.gpt2.builders import (
    ON_NUMPY,
    model_on,
    random_rows,
    read_metrics,
    run,
    step_of,
    take_step,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_z_scores_follow_llmc():
    values = np.random.default_rng(0).normal(3, 0.1, (300, 2))
    window, seen, scores = np.zeros((2, 128)), np.zeros(1, np.int32), np.zeros(2)
    for step, pair in enumerate(values):
        plan = np.ones(3)
        kernels_ref.skip_outliers(plan, scores, window, seen, pair, loss_limit=1.5, norm_limit=0)
        last = values[max(step - 127, 0) : step + 1]
        expected = (pair - last.mean(0)) / last.std(0) if step >= 128 else [0, 0]
        np.testing.assert_allclose(scores, expected, atol=1e-9)
        assert plan[0] == (expected[0] <= 1.5)


def test_an_outlier_changes_neither_weights_nor_moments():
    model = model_on(ON_NUMPY[1].values[0])
    stepper = step_of(model, TrainConfig(skip_loss_z=4), batch_size=1, seq_len=8)
    for _ in range(260):
        assert take_step(stepper, random_rows(1, 8), 0.01).applied
    moments = list(stepper.optimizer.state()["moment_m"].values())
    before = model.parameters.weights(), [m.copy() for m in moments]
    report = take_step(stepper, random_rows(1, 8, seed=1), 0.01)
    assert not report.applied and report.loss_z > 11
    np.testing.assert_equal((model.parameters.weights(), moments), before)


def test_skipped_outliers_are_announced_and_never_stop_a_run(tmp_path, capsys):
    assert run("--steps 170 --batch-size 1 --lr 0 --skip-grad-z 0.3 --out a") == 0
    norms = np.array(list(read_metrics(tmp_path / "a", "grad_norm").values()))
    windows = {step: norms[step - 128 : step] for step in range(129, 171)}
    expected = [str(n) for n, last in windows.items() if last[-1] - last.mean() > 0.3 * last.std()]
    assert (
        re.findall(r"Step (\d+) was skipped as an outlier", capsys.readouterr().err)
        == expected
        != []
    )


def test_a_gradient_that_is_not_finite_skips_one_update(tmp_path, monkeypatch, capsys):
    backward, calls = kernels_ref.embedding_backward, iter(range(1, 99))

    def poisoned(dwte_VC, *args, **kwargs):
        backward(dwte_VC, *args, **kwargs)
        dwte_VC[0, 0] += np.nan if next(calls) == 3 else 0

    run("--steps 2 --lr-schedule constant --out two")
    monkeypatch.setattr(kernels_ref, "embedding_backward", poisoned)
    assert run("--steps 3 --lr-schedule constant --out three") == 0
    assert "Step 3 was skipped: its loss or gradient is not finite" in capsys.readouterr().err
    np.testing.assert_equal(weights_of("three"), weights_of("two"))
    assert run("--resume --steps 5 --out three") == 0
    norms = read_metrics(tmp_path / "three", "grad_norm")
    assert [step for step, norm in norms.items() if norm is None] == [3]
