"""`--ema`: the saved model is the average, and the steps are those of a run without one."""

import shutil

import numpy as np
import pytest

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer
from tests.gpt2.builders import ON_CPU, ON_TRITON, history, random_rows, run, weights_of

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_SMALL = {"n_layer": 1, "n_head": 2, "n_embd": 32, "context": 8, "seq_len": 8, "batch_size": 2}


@pytest.mark.parametrize("kind", [("numpy", "float32"), *ON_CPU, *ON_TRITON])
def test_the_model_is_the_weighted_mean_of_the_weights_after_each_step(kind):
    def losses_and_weights(ema):
        config = TrainConfig(**_SMALL, kernels=kind[0], dtype=kind[1], lr=0.01, steps=3, ema=ema)
        with Trainer(config) as trainer:
            steps = [
                (trainer.step(random_rows(2, 8, seed=seed))["loss"], trainer.weights())
                for seed in range(3)
            ]
        return zip(*steps, strict=True)

    plain_losses, latest = losses_and_weights(0.0)
    losses, averaged = losses_and_weights(0.5)
    assert losses == plain_losses
    for name, values in averaged[-1].items():
        expected = np.average([weights[name] for weights in latest], axis=0, weights=[1, 2, 4])
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-6)


def test_validation_scores_the_saved_average_and_a_resume_is_exact():
    flags = "--steps 8 --checkpoint-every 4 --val-every 8 --lr 0.01"
    assert run(f"{flags} --ema 0.8 --out whole") == run(f"{flags} --out plain") == 0
    assert history("whole")[:-1] == history("plain")[:-1]
    assert history("whole")[-1]["val_loss"] != history("plain")[-1]["val_loss"]
    assert run("--model whole --lr 0 --steps 1 --out again", "--kernels numpy --seq-len 16") == 0
    assert history("again")[-1]["val_loss"] == pytest.approx(history("whole")[-1]["val_loss"])

    shutil.copytree("whole", "resumed")
    shutil.rmtree("resumed/checkpoints/step_00000008")
    assert run("--resume --out resumed", "") == 0
    assert history("resumed") == history("whole")
    np.testing.assert_equal(weights_of("resumed"), weights_of("whole"))
