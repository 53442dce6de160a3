"""In 16 bits, the head keeps the digits that tell tokens apart."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from gpt2._model.centring import CentredParameters
from gpt2._model.layers import Stream
from gpt2._model.parameters import ParameterGroup
from gpt2._model.predictions import target_scores
from gpt2._model.spec import Spec
from gpt2._ranks.group import Group
from gpt2._ranks.mesh import Mesh
from gpt2._train.optimizer import Optimizer
from gpt2.config import TrainConfig
from tests import machine, oracle
from tests.compare import assert_close
from tests.gpt2.builders import (
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    backend_for,
    gradients_of,
    lively_weights,
    model_on,
    random_rows,
    step_of,
    take_step,
)
from tests.internals import Batch, Decoder, Model, logits_of, open_model, specs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
_NARROWEST = pytest.mark.parametrize("kind", [ON_CPU[-1], ON_TRITON[-1]])
_ONE_LAYER = dataclasses.replace(SMALL, n_layer=1, tied_head=False)
_MOST_ERROR = 0.02  # in the mean, of a log-probability


def _like_gpt2(spec):
    """The head's rows share a large part, which puts the logits near -100."""
    if spec.name == "ln_f.bias":
        return lively_weights(spec) - 0.5
    return lively_weights(spec) + (8.3 if spec.name == "lm_head.weight" else 0)


def _exact_logits(rows):
    weights = oracle.leaves({spec.name: _like_gpt2(spec) for spec in specs(_ONE_LAYER)})
    logits = oracle.logits(weights, torch.tensor(rows[:, :-1]).long(), _ONE_LAYER).detach()
    assert logits.mean() < -64
    return weights, logits


def _scored(logits, rows):
    return logits.log_softmax(-1).gather(2, torch.tensor(rows[:, 1:, None]).long())[..., 0].numpy()


def _frozen(kind, config, read):
    model = Model(config, backend_for(kind))
    model.parameters.load(read)
    return model


@_NARROWEST
def test_scores_and_samples_come_from_exact_logits(kind):
    model, rows = _frozen(kind, _ONE_LAYER, _like_gpt2), random_rows(2, 13)
    _, logits = _exact_logits(rows)
    scores, _ = target_scores(model, model.for_inference(2, 13), Batch.of_rows(rows))
    assert np.abs(scores - _scored(logits, rows)).mean() < _MOST_ERROR

    decoder = Decoder(model, 2, 13)
    decoder.start(rows[:, :-1])
    errors = torch.tensor(decoder.logits()).log_softmax(-1) - logits[:, -1].log_softmax(-1)
    assert errors.abs().mean() < _MOST_ERROR
    assert_close(logits_of(model, rows[:, :-1]), logits, kind[1])  # with their common part
    spec = model.parameters["lm_head.weight"].spec
    assert np.abs(model.parameters.weights()[spec.name] - _like_gpt2(spec)).max() < 0.005


@_NARROWEST
def test_fine_tuning_has_exact_losses_and_gradients_also_after_an_update(kind):
    model, rows = model_on(kind, _ONE_LAYER, _like_gpt2), random_rows(2, 13)
    weights, logits = _exact_logits(rows)
    (oracle.loss(weights, rows, _ONE_LAYER) * 26).backward()
    take_step(step_of(model, TrainConfig(), batch_size=2, seq_len=13), rows, lr=0.0)
    losses, gradients = gradients_of(model, rows)
    assert np.abs(losses + _scored(logits, rows).ravel()).mean() < _MOST_ERROR
    for name in ("lm_head.weight", "ln_f.weight", "wte.weight"):
        assert_close(gradients[name], weights[name].grad, kind[1], name, slack=4)  # as test_model's


@pytest.mark.parametrize("ranks", [1, 2, 3, 19, 40])
def test_pieces_that_cut_through_rows_are_centred_alike(ranks):
    """Under ZeRO each rank adds only its whole rows to the sum. Small integers are exact."""
    head, values = Spec("head", (8, 300), is_head=True), np.arange(2400, dtype="f4") % 23
    mean_C, own_sums, rounded = np.arange(300) % 5, [], []

    class Ranks(Group):
        def sum(self, array):
            own_sums.append(array.copy())
            array[:] = 8 * mean_C

    for rank in range(ranks):
        groups, mesh = [ParameterGroup("adamw", is_sharded=True)], Mesh(data=Ranks(ranks, rank))
        parameters = CentredParameters(
            {"h": [head]}, groups, backend_for(("numpy", "float16")), mesh
        )
        parameters.load(lambda spec: values.reshape(8, 300))
        rounded.append(parameters.buckets[0].rounded)
    cuts = np.cumsum(list(map(len, rounded)))
    is_whole = [not any(start < cut < start + 300 for cut in cuts) for start in range(0, 2400, 300)]
    np.testing.assert_array_equal(sum(own_sums), values.reshape(8, 300)[is_whole].sum(0))
    np.testing.assert_array_equal(np.concatenate(rounded)[:2400], values - np.tile(mean_C, 8))


@pytest.mark.parametrize("kind", [ON_NUMPY[1], ON_CPU[-1], ON_TRITON[-1]])
def test_of_tokens_that_tie_only_the_first_counts_as_greedy(kind):
    model = _frozen(kind, _ONE_LAYER, lambda spec: lively_weights(spec) * (not spec.is_head))
    batch = Batch.of_rows(np.array([[5, 0, 1, 66, 0]]))
    _, is_greedy = target_scores(model, model.for_inference(1, 4), batch)
    assert is_greedy.tolist() == [[True, False, False, True]]


@pytest.mark.parametrize("kind", ON_TRITON[1:2])
@pytest.mark.parametrize("tokens", [64, 4096, 524_287, 524_288])
def test_fp16s_first_loss_scale_keeps_the_logits_gradient_normal(kind, tokens):
    """AMD's MI250X takes subnormal numbers as 0. A logit's gradient is its probability."""
    optimizer = Optimizer(model := model_on(kind, _ONE_LAYER), TrainConfig(), tokens)
    scale = model.kernels.download(optimizer.status.loss_scale_1).item() / tokens
    unlikely = math.exp(-5) / 50_257
    assert np.finfo(np.float16).smallest_normal < unlikely * scale
    assert scale < np.finfo(np.float16).max / 32  # and the target's is far from overflowing


@pytest.mark.slow
@_NARROWEST
def test_gpt2s_own_head_adds_little_to_the_error_of_a_log_probability(kind):
    """Its blocks run in fp32 here, so that the error is the final norm's and the head's alone."""
    source, T = open_model("gpt2"), 128
    text = machine.real_file("tinyshakespeare.txt").read_text()[:1000]
    batch = Batch.of_rows(source.tokenizer.encode(text)[None, : T + 1].astype(np.int32))
    exact = _frozen(("numpy", "float32"), source.config, source.weights())
    expected, _ = target_scores(exact, network := exact.for_inference(1, T), batch)

    config = dataclasses.replace(source.config, n_layer=1)
    head = _frozen(kind, config, source.weights()).for_inference(1, T).head
    head.set_targets(batch.targets_BT)
    head.kernels.upload(head.norm.stream_NC, network.head.norm.stream_NC)
    head.forward(Stream(head.norm.stream_NC))
    kernels, weight = head.kernels, head.linear.weight.value
    errors = {"scoring": np.abs(kernels.download(head.losses()) + expected[0]).mean()}

    # Training rounds the logits too, unless the fused head is in use.
    logits = kernels.zeros((T, len(weight)), kind[1])
    kernels.linear_forward(logits, head.norm.out_NC, weight)
    kernels.cross_entropy(head.losses_N, logits, head.targets_N, vocab_size=config.vocab_size)
    errors["training"] = np.abs(kernels.download(head.losses_N) + expected[0]).mean()
    print(errors)
    assert max(errors.values()) < _MOST_ERROR
