"""A packed batch gives what its examples give one by one."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpt2._data.batch import IGNORED
from gpt2._data.chat.example_files import Example, shared_prefix
from gpt2._data.chat.packing import PackedRows, batch_of
from tests import machine
from tests.compare import assert_close
from tests.gpt2.builders import MODERN, ON_CPU, ON_NUMPY, ON_TRITON, SMALL, gradients_of, model_on
from tests.gpt2.peers import small_model, their_gradients
from tests.internals import Transformer, open_model

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds


def _examples(lengths):
    """About the second half of each is scored."""
    rng = np.random.default_rng(0)
    return [
        Example(
            rng.integers(0, 67, n + 1, np.int32),
            np.arange(n + 1) > n // 2,
            n // 2 + 1,
            slice(0),
            "",
        )
        for n in lengths
    ]


@pytest.mark.parametrize("kind", [ON_NUMPY[1], ON_CPU[0], ON_TRITON[0]])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3"])
def test_the_loss_and_gradients_are_transformers_on_each_example(family, kind):
    theirs, examples = small_model(family), _examples([20, 1, 13, 9, 17, 4])
    total = 0.0
    for example in examples:
        ids = torch.tensor(example.ids).long()[None]
        labels = ids.masked_fill(~torch.tensor(example.is_scored), -100)
        loss = theirs(ids, labels=labels).loss * example.is_scored.sum()
        loss.backward()
        total += loss.item()

    source, packed = open_model("./theirs"), PackedRows(examples, 35, seed=0)
    batch = batch_of(packed.rows(0, len(packed)))
    losses, gradients = gradients_of(
        model_on(kind, source.config, source.weights()), batch, passes=2
    )
    assert len(packed) == 2 and losses.sum() == pytest.approx(total, rel=1e-5)
    np.testing.assert_array_equal(losses > 0, batch.targets_BT.ravel() != IGNORED)
    for name, expected in their_gradients(theirs, source.config).items():
        assert_close(gradients[name], expected, "float32", name, slack=_DEEP)


@pytest.mark.parametrize("kind", [ON_NUMPY[0], *ON_CPU, ON_TRITON[-1]])
@pytest.mark.parametrize("config", [SMALL, MODERN], ids=["gpt2", "qwen3"])
def test_a_prefix_that_a_row_holds_once_gives_the_same_loss_and_gradients(config, kind):
    examples = _examples([12, 11, 16, 10, 13, 12, 10])
    for example in examples:
        example.ids[:5] = 5, 4, 3, 2, 1
    assert shared_prefix(examples) == 5
    whole, shared = (PackedRows(examples, 32, 0, prefix) for prefix in (0, 5))
    assert (len(whole), len(shared)) == (3, 2)
    plain = model_on(kind, dataclasses.replace(config, context=32))
    expected_losses, expected = gradients_of(plain, batch_of(whole.rows(0, 3)))
    model = model_on(kind, plain.config, row_growth=2)
    losses, gradients = gradients_of(model, batch_of(shared.rows(0, 2)), "block")
    assert_close(losses.sum(), expected_losses.sum(), kind[1])
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], kind[1], name, slack=_DEEP)


def test_recomputation_takes_packed_rows():
    batch = batch_of(PackedRows(_examples([9, 7, 3, 12]), 19, seed=0).rows(0, 2))
    model = model_on(("numpy", "float64"))
    _, expected = gradients_of(model, batch)
    for name, gradient in gradients_of(model, batch, recompute="block")[1].items():
        assert_close(gradient, expected[name], "float64", name)


def test_the_head_skips_the_tokens_that_are_not_scored():
    network = model_on(("numpy", "float32")).build(Transformer, 2, 16, "none")
    batch = batch_of(PackedRows(_examples([16, 16]), 16, seed=0).rows(0, 2))
    network.set_batch(batch)
    assert network.head.rows_computed == batch.scored_tokens == 16
    batch.targets_BT[:, 1:] = SMALL.vocab_size - 1
    network.set_batch(batch)
    assert network.head.rows_computed == 32


@given(st.lists(st.integers(1, 24), min_size=1, max_size=60), st.integers(0, 9))
def test_each_example_comes_once_an_epoch_and_rows_are_mostly_full(lengths, seed):
    examples = _examples(lengths)
    packed = PackedRows(examples, 24, seed)
    rows_B4T = packed.rows(len(packed), len(packed))
    found = []
    for inputs, targets, positions, _ in rows_B4T:
        starts = np.flatnonzero(positions == 0)[1:]
        pairs = zip(np.split(inputs, starts), np.split(targets, starts), strict=True)
        found += [[*x.tolist(), y[-1]] for x, y in pairs if y[-1] != IGNORED]
    assert sorted(found) == sorted(example.ids.tolist() for example in examples)
    assert len(packed) <= 2 * sum(lengths) / 24 + 1


@machine.needs_triton
@pytest.mark.skipif(machine.ON_GPU, reason="the interpreter counts the bytes")
def test_the_flash_kernels_skip_the_tiles_of_other_examples():
    from tests.kernels_triton import cases, parity, strict_interpreter

    for builder in (cases.attention_forward, cases.attention_backward):
        arguments, moved = parity.arguments_for(builder, "float32", dict(B=1, T=256, H=1, D=16)), []
        for length in (256, 32):
            arguments["positions_BT"] = np.arange(256, dtype=np.int32)[None] % length
            with strict_interpreter.counting_traffic() as count:
                parity.launch(builder, "float32", arguments)
            moved.append(count.bytes)
        assert moved[1] < moved[0] / 2
