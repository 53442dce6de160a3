"""Dropout sits where GPT-2 has it, and its masks follow from the seed, the step and the row."""

import itertools
import shutil

import numpy as np
import pytest
import torch

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer
from kernels_ref._support.dropout import is_kept
from tests.compare import assert_close
from tests.gpt2.builders import (
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    gradients_of,
    history,
    model_on,
    random_rows,
    run,
    weights_of,
)
from tests.gpt2.peers import small_model, their_results
from tests.internals import Batch, Transformer, open_model

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds
_RATES = dict(dropout=0.2, attention_dropout=0.3)


def _masks_in_order(config, batch):
    """Our masks, as transformers will ask for them."""
    network = model_on(("numpy", "float32"), config, **_RATES).build(Transformer, 2, 11, "none")
    network.set_batch(batch)
    times, columns = np.arange(11), np.arange(config.n_embd)

    def of_stream(end):
        return is_kept(end.dropout.seeds[:, None, None], times[:, None], columns, 0.2)

    yield of_stream(network.embedding.end)
    for block in network.blocks:
        yield is_kept(block.attention.dropout.seeds[:, :, None, None], times[:, None], times, 0.3)
        yield of_stream(block.attention.end)
        yield of_stream(block.mlp.end)


@pytest.mark.parametrize(
    ("kind", "recompute"),
    [
        *((ON_NUMPY[1].values[0], mode) for mode in ("none", "cheap", "block")),
        pytest.param(ON_CPU[0].values[0], "block", marks=ON_CPU[0].marks),
        pytest.param(ON_TRITON[0].values[0], "block", marks=ON_TRITON[0].marks),
    ],
)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_transformers_gives_our_gradients_under_our_masks(family, kind, recompute, monkeypatch):
    rates = dict(hidden_dropout=0.2, attention_dropout=0.3)
    if family == "gpt2":
        rates = dict(embd_pdrop=0.2, resid_pdrop=0.2, attn_pdrop=0.3)
    theirs, rows = small_model(family, **rates).train(), random_rows(2, 11)
    source, batch = open_model("./theirs"), Batch.of_rows(rows).with_dropout(1, 2, 3)
    masks = _masks_in_order(source.config, batch)
    monkeypatch.setattr(
        torch.nn.functional,
        "dropout",
        lambda x, p, *_, **__: x * torch.tensor(next(masks)) / (1 - p),
    )
    _, expected = their_results(theirs, source.config, rows)
    assert next(masks, None) is None

    model = model_on(kind, source.config, source.weights(), **_RATES)
    for name, gradient in gradients_of(model, batch, recompute, passes=2)[1].items():
        assert_close(gradient, expected[name], "float32", name, slack=_DEEP)


def test_masks_drop_their_share_and_are_independent():
    batch, lines = Batch.of_rows(random_rows(2, 3)), np.arange(512)
    seeds = [batch.with_dropout(*key).seeds_B for key in itertools.product((0, 1), (1, 2), (0, 2))]
    assert len(set(np.concatenate(seeds).tolist())) == 16
    kept = is_kept(np.arange(4)[:, None, None], lines[:, None], lines, 0.25)
    noise = 4 / np.sqrt(kept.size)  # four standard deviations
    centred = (kept - 0.75) / np.sqrt(0.25 * 0.75)
    assert abs(centred.mean()) < noise
    for axis in range(3):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < noise
    pairs = centred * np.roll(centred, 1, 1)  # the four corners of a square
    assert abs((pairs * np.roll(pairs, 1, 2)).mean()) < noise


def test_a_run_resumes_bit_for_bit_and_validates_without_dropout():
    flags = "--steps 6 --checkpoint-every 3 --val-every 3 --sample-every 0"
    assert run(f"{flags} --dropout 0.2 --out whole") == run(f"{flags} --out plain") == 0
    shutil.copytree("whole", "resumed")
    shutil.rmtree("resumed/checkpoints/step_00000006")
    assert run("--resume --out resumed", base="") == 0
    assert history("resumed") == history("whole")
    np.testing.assert_equal(weights_of("resumed"), weights_of("whole"))
    assert history("whole")[0] == history("plain")[0]
    assert history("whole")[1]["loss"] != history("plain")[1]["loss"]


def test_masks_change_with_the_step_and_not_with_the_micro_batch():
    rows, losses = random_rows(4, 16), []
    for batch_size in (4, 3):
        config = TrainConfig(kernels="numpy", seq_len=16, batch_size=batch_size, dropout=0.3)
        with Trainer(config) as trainer:
            losses.append([trainer.step(rows, lr=0)["loss"] for _ in range(2)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert abs(losses[0][0] - losses[0][1]) > 1e-4
