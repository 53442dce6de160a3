"""A small model's batch in two halves gives the step that it gives whole."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpt2._model import halves
from gpt2._model.predictions import evaluate_loss
from gpt2.config import TrainConfig
from tests.compare import assert_close
from tests.gpt2.builders import (
    MODERN,
    SMALL,
    history,
    model_on,
    random_rows,
    step_of,
    take_step,
    weights_of,
)
from tests.internals import Batch

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("config", [SMALL, MODERN], ids=["gpt2", "modern"])
def test_uneven_halves_of_several_micro_batches_give_the_whole_step(config, monkeypatch):
    def results(expected_kind):
        model = model_on(("numpy", "float64"), config)
        step = step_of(model, TrainConfig(eps=1e-3), batch_size=3, seq_len=7, micro_batches=2)
        assert type(step.network).__name__ == expected_kind
        reports = [take_step(step, random_rows(5, 7, seed=seed), 0.01) for seed in range(2)]
        loss, _ = evaluate_loss(model, step.network, [Batch.of_rows(random_rows(3, 7, seed=9))])
        numbers = [loss, *(x for report in reports for x in (report.loss, report.grad_norm))]
        return model.parameters.gradients() | {"numbers": numbers}

    whole = results("Transformer")
    monkeypatch.setattr(halves, "_LEAST_STREAM_ELEMENTS", 0)
    for name, values in results("Halves").items():
        assert_close(values, whole[name], "float64", name)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nanogpt-cpu", "fast-cpu"])
def test_a_run_has_the_same_bits_on_any_number_of_threads(recipe):
    Path("book.txt").write_text(" ".join(map(str, np.random.default_rng(0).integers(0, 999, 3000))))
    for threads in ("1", "2"):
        flags = f"--config {recipe} --data book.txt --steps 3 --kernels numpy --sample-every 0"
        subprocess.run(
            [sys.executable, "-m", "gpt2.train", *flags.split(), "--out", threads], check=True,
            env=os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads},
        )  # fmt: skip
    assert history("1") == history("2")
    np.testing.assert_equal(weights_of("./1"), weights_of("./2"))
