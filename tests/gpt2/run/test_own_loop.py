"""`Trainer`, which takes its batches from the caller."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.sampling import Sampler
from gpt2.trainer import Trainer, train
from tests import machine, oracle
from tests.compare import assert_close
from tests.gpt2.builders import SMALL, history, random_rows, run, weights_of, write_shard
from tests.gpt2.parallel.jobs import Job
from tests.internals import open_model

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

SIZES = {name: getattr(SMALL, name) for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
SETTINGS = SIZES | dict(context=SMALL.context, seq_len=7, batch_size=2, kernels="numpy")
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds


def trainer_with(**settings):
    return Trainer(TrainConfig(**SETTINGS | settings))


def some_targets(rows):
    """A mask under which one whole micro-batch has no target."""
    scored = np.random.default_rng(0).random((rows, 7)) < 0.5
    scored[:2] = False
    return scored


@pytest.mark.parametrize("scored", [None, some_targets(5)], ids=["all", "masked"])
@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [("numpy", "float32"), pytest.param("triton", "float16", marks=machine.needs_triton)],
)
def test_any_number_of_rows_gives_the_mean_over_their_scored_tokens(kernels, dtype, scored):
    rows = random_rows(5, 7)
    with trainer_with(kernels=kernels, dtype=dtype, grad_clip=0) as trainer:
        weights = oracle.leaves(trainer.weights())
        expected = oracle.loss(weights, rows, SMALL, scored)
        expected.backward()
        logits = oracle.logits(weights, torch.tensor(rows).long(), SMALL).detach()
        assert_close(trainer.logits(rows), logits, dtype, slack=_DEEP)
        assert_close(trainer.loss(rows, scored=scored), expected.item(), dtype)
        assert_close(trainer.step(rows, scored=scored)["loss"], expected.item(), dtype)
        gradients = trainer.gradients()
    assert gradients.keys() == weights.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, weights[name].grad, dtype, name, slack=_DEEP)


def test_it_takes_the_steps_that_train_takes():
    ids = np.random.default_rng(0).integers(0, SMALL.vocab_size, 15)
    flags = dict(steps=5, overfit_single_batch=True, sample_every=0)
    train(TrainConfig(**SETTINGS | flags, data=write_shard(Path("a.bin"), ids), out="whole"))
    with trainer_with(**flags, out="own") as trainer:
        records = [trainer.step([ids[:8], ids[7:]]) for _ in range(5)]
        assert trainer.save() == Path("own")
    assert history("own") == history("whole")
    assert records == list(map(json.loads, Path("own/metrics.jsonl").read_text().splitlines()))
    np.testing.assert_equal(weights_of("own"), weights_of("whole"))


def test_it_resumes_bit_for_bit_and_its_folder_is_a_model(capsys):
    for name, stops in (("whole", [6]), ("parts", [2, 6])):
        for stop in stops:
            with trainer_with(steps=6, vocab_size=257, out=name, resume=True) as trainer:
                while trainer.steps_done < stop:
                    trainer.step(random_rows(2, 7, seed=trainer.steps_done))
                trainer.save()
    assert history("parts") == history("whole") and len(history("whole")) == 6
    assert Sampler("parts", kernels="numpy").complete("a") != [""]
    assert run("--resume --out parts", base="") == 2
    assert "trained by a loop of your own" in capsys.readouterr().err


def test_with_no_out_nothing_is_written_until_it_saves():
    with trainer_with() as trainer:
        assert trainer.step(random_rows(2, 7), lr=0.25)["lr"] == 0.25
        assert not Path("runs").exists()
        folder = trainer.save()
        np.testing.assert_equal(weights_of(folder), trainer.weights())
    assert [record["step"] for record in history(folder)] == [1]
    assert open_model(str(folder)).config == SMALL
    with pytest.raises(UserError, match="closed"):
        trainer.step(random_rows(2, 7))
    with trainer_with(out=folder, resume=True) as again:  # the first has let go of its lock
        assert again.steps_done == trainer.steps_done == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(rows=np.zeros((2, 7), int)), r"seq_len \+ 1 = 8 tokens.*have 7"),
        (dict(rows=np.zeros(8, int)), r"shape \(rows, tokens\), not \(8,\)"),
        (dict(rows=np.zeros((0, 8), int)), "shape"),
        (dict(rows=np.zeros((2, 8))), "integers, and not float64"),
        (dict(rows=[[1] * 8, [1] * 7]), "rows of one length"),
        (dict(rows=np.full((2, 8), 67)), "token id 67, and the model's ids are 0 to 66"),
        (dict(rows=np.full((2, 8), -100)), "token id -100"),
        (dict(rows=np.full((2, 8), 2**32)), "token id 4294967296"),
        (dict(scored=np.ones((2, 8))), r"in the shape \(2, 7\)"),
        (dict(scored=np.full((2, 7), 0.5)), "True or False"),
        (dict(scored=np.zeros((2, 7))), "False for every target"),
        (dict(lr=float("nan")), "lr must be finite"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, message):
    with trainer_with() as trainer:
        before = trainer.weights()
        with pytest.raises(UserError, match=message):
            trainer.step(**dict(rows=random_rows(2, 7)) | arguments)
        np.testing.assert_equal(trainer.weights(), before)
        assert trainer.steps_done == 0


_ON_RANKS = """
import pickle, sys
from tests.gpt2.run.test_own_loop import _results
for layout in sys.argv[1:]:
    print("layout", layout)
    with open(f"{layout}-{__import__('os').environ['RANK']}", "wb") as file:
        pickle.dump(_results(layout), file)
"""


def _by_place(logits, targets, places):
    factors = np.cos(places[:, None] + targets[:, None] * np.arange(logits.shape[1]))
    return (factors * logits**2).sum(1), 2 * factors * logits


def _results(layout):
    name, _, degree = layout.partition("=")
    rows, scored = random_rows(5, 7), some_targets(5)
    with trainer_with(total_batch_size=56, eps=1e-4, **{name: int(degree)}) as trainer:
        losses = [trainer.step(rows, scored=scored)["loss"] for _ in range(2)]
        losses.append(trainer.step(rows, scored=scored, weights=np.arange(5) - 1)["loss"])
        losses.append(trainer.step(rows, scored=scored, loss=_by_place)["loss"])
        arrays = {f"d{name}": values for name, values in trainer.gradients().items()}
        losses.append(trainer.loss(rows, scored=scored))
        trainer.set_weights({"wte.weight": 9 * trainer.weights()["wte.weight"]})
        arrays["logprobs"] = trainer.logprobs(rows)
        arrays["generated"] = trainer.generate(rows[:, :3], max_tokens=4)
        return arrays | trainer.weights() | {"losses": losses, "logits": trainer.logits(rows)}


@pytest.mark.slow
def test_every_rank_gets_the_results_of_one_process():
    layouts = ["zero=0", "zero=1", "tensor_parallel=2", "pipeline_parallel=2"]
    with Job(2, ["-c", _ON_RANKS, *layouts]) as job:
        assert job.statuses() == [0, 0], job.printed(0) + job.printed(1)
    expected = _results("zero=0")
    for path in (f"{layout}-{rank}" for layout in layouts for rank in range(2)):
        results = np.load(path, allow_pickle=True)
        assert results.keys() == expected.keys()
        for name, values in expected.items():
            assert_close(results[name], values, "float32", f"{name} of {path}", slack=_DEEP)


@pytest.mark.slow
def test_the_example_learns_to_sort():
    example = machine.ROOT / "examples/own_loop.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert int(re.search(r"(\d+)% of 200", done.stdout)[1]) >= 95


def test_each_call_between_two_steps_draws_anew_and_a_second_run_draws_the_same():
    def draws(**settings):
        with Trainer(TrainConfig(seq_len=16, n_layer=1, kernels="numpy")) as trainer:
            return [trainer.generate("47+38=", max_tokens=8, **settings)[0] for _ in range(8)]

    assert len(set(draws())) == 8 and draws() == draws()
    assert len(set(draws(seed=1))) == 1


def test_a_trainer_leaves_a_run_of_train_as_it_is():
    train(TrainConfig(n_layer=1, steps=1, kernels="numpy", sample_every=0, out="begun"))

    def contents():
        return {path: path.read_bytes() for path in Path("begun").rglob("*.json*")}

    before = contents()
    with pytest.raises(UserError, match="give another out"):
        Trainer(TrainConfig(out="begun", resume=True))
    assert contents() == before
