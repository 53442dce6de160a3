"""The whole model against an independent PyTorch GPT-2, on both sets of kernels."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch

from gpt2._model import head
from gpt2._model.transformer import flops_per_token
from gpt2.config import TrainConfig
from tests import machine, oracle
from tests.compare import assert_close
from tests.gpt2.builders import (
    MODERN,
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    gradients_of,
    model_on,
    random_rows,
    step_of,
    take_step,
)
from tests.internals import (
    ARCHITECTURES,
    PRESETS,
    Decoder,
    ModelConfig,
    ParameterGroup,
    logits_of,
    parameter_count,
    random_weights,
    specs,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
_BOTH_BLOCKS = pytest.mark.parametrize("config", [SMALL, MODERN], ids=["gpt2", "modern"])
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds


def _assert_matches_oracle(model, rows, passes=1, device="cpu", precision=torch.float64):
    weights = oracle.leaves(model.parameters.weights(), precision, device)
    losses, gradients = gradients_of(model, rows, passes=passes)
    expected = oracle.loss(weights, rows, model.config)
    (expected * len(losses)).backward()
    dtype = model.backend.dtype
    assert_close(losses.mean(dtype=np.float64), expected.item(), dtype, "loss")
    assert gradients.keys() == weights.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, weights[name].grad.cpu(), dtype, name, slack=_DEEP)


@pytest.mark.parametrize("kind", ON_NUMPY + ON_CPU + ON_TRITON)
def test_logits_match_the_oracle(kind):
    model, rows = model_on(kind), random_rows(2, 13)
    tokens = torch.tensor(rows[:, :-1]).long()
    expected = oracle.logits(oracle.leaves(model.parameters.weights()), tokens, SMALL).detach()
    assert_close(logits_of(model, rows[:, :-1]), expected, kind[1], slack=_DEEP)


@pytest.mark.parametrize("kind", ON_NUMPY + ON_CPU + ON_TRITON)
@pytest.mark.parametrize("passes", [1, 2])
def test_every_gradient_matches_the_oracle(kind, passes):
    _assert_matches_oracle(model_on(kind), random_rows(2, 13), passes)


@pytest.mark.parametrize(
    "options",
    [
        dict(rotary_fraction=0.5, rotary_base=300.0, norm_eps=0.01),
        dict(parallel_residual=True, gelu="erf"),
        dict(rotary_fraction=1.0, parallel_residual=True, tied_head=False),
        dict(biases="none"),
        dict(biases="none", parallel_residual=True, norm="rmsnorm"),
        dict(biases="qkv", n_kv_head=1),
        dict(biases="attention", qk_norm=True, head_size=5),
        dict(biases="mlp", mlp="swiglu", norm="rmsnorm"),
        dict(mlp_width=10),  # attention's backward shares the MLP's scratch, and needs more of it
        dict(rotary_fraction=1.0, rotary_scaling=8.0, rotary_original_context=40),
        dict(branch_norms=True, scaled_embedding=True, sliding_window=4, window_pattern="LS"),
        dict(mlp="geglu", gelu="erf", rotary_fraction=0.5, rotary_pattern="NR"),
        dict(rotary_fraction=1.0, query_scalar=5, sliding_window=3, sliding_rotary_base=9.0),
        dict(rotary_fraction=1.0, rotary_scaling=3.0, rotary_scaling_kind="linear"),
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option_matches_the_oracle(options):
    model = model_on(("numpy", "float64"), dataclasses.replace(SMALL, **options))
    _assert_matches_oracle(model, random_rows(2, 13), passes=2)


@pytest.mark.parametrize("kind", ON_NUMPY + ON_CPU + ON_TRITON)
def test_the_modern_block_matches_the_oracle(kind):
    _assert_matches_oracle(model_on(kind, MODERN), random_rows(2, 13), passes=2)


def test_gradients_are_right_when_the_logits_come_in_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_BYTES", 1)
    model = model_on(("numpy", "float64"))
    assert len(model.for_inference(17, 19).head.chunks) == 3
    _assert_matches_oracle(model, random_rows(34, 19), passes=2)


@machine.needs_gpu
@pytest.mark.parametrize("batch", [4, 16])
@pytest.mark.parametrize("block", [{}, ARCHITECTURES["qwen3"] | {"n_kv_head": 4}], ids=len)
def test_gpt2_sized_gradients_match_the_oracle(batch, block):
    """At these shapes the model takes the tiles, fused products and chunks of a real run."""
    if torch.cuda.mem_get_info()[0] < batch * 1.2e9:
        pytest.skip("needs more GPU memory for the oracle")
    config = ModelConfig(n_layer=2, n_head=12, n_embd=768, **block)
    model = model_on(("triton", machine.DTYPES[-1]), config, random_weights(0))
    rows = random_rows(batch, 1024, config.vocab_size)
    _assert_matches_oracle(model, rows, device="cuda", precision=torch.float32)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("kind", [ON_NUMPY[1], ON_CPU[-1], ON_TRITON[-1]])
@_BOTH_BLOCKS
def test_recomputation_changes_no_bit(kind, config):
    rows = random_rows(2, 13)
    if machine.ON_GPU and kind[0] == "triton":
        sizes = dict(n_layer=3, n_head=12, n_embd=768, head_size=None, mlp_width=None, context=1024)
        config, rows = dataclasses.replace(config, vocab_size=50257, **sizes), random_rows(4, 1024)
    model = model_on(kind, config)
    kept = gradients_of(model, rows)
    for recompute in ("cheap", "block"):
        np.testing.assert_equal(gradients_of(model, rows, recompute), kept)


@pytest.mark.parametrize("kind", [ON_NUMPY[0], *ON_CPU, ON_TRITON[0], ON_TRITON[-1]])
@_BOTH_BLOCKS
def test_cached_decoding_matches_the_oracle(kind, config):
    """After a first pass over six tokens, which fills the cache."""
    model, tokens = model_on(kind, config), random_rows(2, 8)
    weights = oracle.leaves(model.parameters.weights())
    expected = oracle.logits(weights, torch.tensor(tokens).long(), config).detach()
    decoder = Decoder(model, batch=2, window=9)
    decoder.start(tokens[:, :7])
    for position in range(6, 9):
        if position > 6:
            decoder.feed(tokens[:, position], position)
        assert_close(decoder.logits(), expected[:, position], kind[1], slack=_DEEP)


@pytest.mark.parametrize("kind", [ON_NUMPY[0], ON_CPU[0], ON_TRITON[0]])
def test_steps_follow_pytorchs_adamw(kind):
    """With accumulation, clipping, decay on matrices alone, and on a GPU replayed graphs."""
    model = model_on(kind)
    weights = oracle.leaves(model.parameters.weights())
    groups = [
        {
            "params": [w for w in weights.values() if (w.ndim > 1) == decays],
            "weight_decay": 0.5 * decays,
        }
        for decays in (True, False)
    ]
    # The key bias has no true gradient; a large eps keeps Adam from amplifying its rounding noise.
    theirs = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-3)
    config = TrainConfig(beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.5, grad_clip=0.7)
    stepper = step_of(model, config, batch_size=1, seq_len=7, micro_batches=2)
    for step, lr in enumerate([0.01, 0.03, 0.02]):
        rows = random_rows(2, 7, seed=step)
        report = take_step(stepper, rows, lr)
        loss = oracle.loss(weights, rows, SMALL)
        theirs.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.7)
        for group in groups:
            group["lr"] = lr
        theirs.step()
        assert norm > 0.7 and report.applied
        assert_close(
            [report.loss, report.grad_norm], [loss.item(), norm.item()], kind[1], slack=_DEEP
        )
    for name, values in model.parameters.weights().items():
        assert_close(values, weights[name].detach(), kind[1], name, slack=_DEEP)
    padding = model.parameters["wte.weight"].value[SMALL.vocab_size :]
    assert len(padding) and not padding.any()


def test_each_parameter_group_has_its_own_rule_and_rate():
    def after_one_step(*groups):
        model = model_on(("numpy", "float64"), groups=groups)
        step = step_of(model, TrainConfig(eps=1e-3), batch_size=2, seq_len=7)
        take_step(step, random_rows(2, 7), 0.01)
        return model.parameters.weights()

    adamw, lamb = ParameterGroup("adamw"), ParameterGroup("lamb", lr_factor=3)
    mixed = after_one_step(dataclasses.replace(lamb, takes=lambda spec: spec.decays), adamw)
    alone = {1: after_one_step(adamw), 2: after_one_step(lamb)}
    slower = after_one_step(ParameterGroup("lamb"))
    for name, values in mixed.items():
        assert_close(values, alone[values.ndim][name], "float64", name)
    start = model_on(("numpy", "float64")).parameters.weights()["wte.weight"]
    assert_close(mixed["wte.weight"] - start, 3 * (slower["wte.weight"] - start), "float64")


@machine.needs_triton
def test_fp16_overflow_skips_updates_until_the_loss_scale_fits():
    model = model_on(("triton", "float16"), ModelConfig(**vars(SMALL) | {"n_layer": 1}))
    before = model.parameters.weights()
    stepper = step_of(model, TrainConfig(), batch_size=1, seq_len=4)
    stepper.optimizer.set_loss_scale(2.0**19)
    scales = []
    while not (report := take_step(stepper, random_rows(1, 4), 0.01)).applied:
        np.testing.assert_equal(model.parameters.weights(), before)
        scales.append(report.loss_scale)
        assert len(scales) < 10
    assert scales and scales == [2.0 ** (18 - index) for index in range(len(scales))]
    assert stepper.optimizer.updates_1.item() == 1
    weights = oracle.leaves(before)
    oracle.loss(weights, random_rows(1, 4), model.config).backward()
    norm = torch.cat([w.grad.flatten() for w in weights.values()]).norm()
    assert_close(report.grad_norm, norm.item(), "float16", slack=_DEEP)


def test_dropping_a_model_frees_its_memory_at_once():
    model = model_on(ON_NUMPY[1].values[0])
    gc.disable()
    try:
        owners = [step_of(model, TrainConfig(), batch_size=1, seq_len=4)]
        owners.append(Decoder(model, 1, 4))
        networks = [weakref.ref(owners[0].network), weakref.ref(owners[1]._layers.network)]
        owners.clear()
        assert [network() for network in networks] == [None, None]
    finally:
        gc.enable()


def test_presets_have_the_published_sizes():
    counts = {name: parameter_count(PRESETS[name].config) for name in ("d12", "d24", "d36", "d48")}
    assert counts == {
        "d12": 124_439_808,
        "d24": 354_823_168,
        "d36": 774_030_080,
        "d48": 1_557_611_200,
    }
    assert flops_per_token(PRESETS["d12"].config, 1024) == 6 * 124_475_904 + 6 * 12 * 768 * 1024


def test_random_weights_follow_gpt2s_initialisation():
    config = ModelConfig(n_layer=8, n_head=2, n_embd=128, vocab_size=300, context=200)
    weights = {spec.name: random_weights(1)(spec) for spec in specs(config)}
    for name, values in weights.items():
        if values.ndim == 1:
            assert (values == name.endswith("weight")).all(), name
        else:
            assert values.std() == pytest.approx(0.005 if "c_proj" in name else 0.02, rel=0.03), (
                name
            )
    assert not np.array_equal(weights["h.0.mlp.c_fc.weight"], weights["h.1.mlp.c_fc.weight"])
    assert not np.array_equal(random_weights(2)(specs(config)[0]), weights["wte.weight"])
