"""Each twin's backward is the derivative of its forward, by central differences in float64."""

import math

import numpy as np
import pytest

import kernels_ref as k
from kernels_ref._support import blocks
from kernels_ref._support.normal import cumulative_and_density


@pytest.fixture(autouse=True)
def _many_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 40)


@pytest.fixture
def normal():
    return np.random.default_rng(0).standard_normal


def blank(*shape):
    return np.full(shape, np.nan)


def assert_derivatives(objective, pairs):
    """Along random directions of each input, `objective()` changes as its gradient says."""
    rng, h = np.random.default_rng(1), 1e-6
    for index, (values, gradient) in enumerate(pairs):
        for _ in range(3):
            direction, start = rng.standard_normal(values.shape), values.copy()
            sides = []
            for sign in (1, -1):
                values[...] = start + sign * h * direction
                sides.append(objective())
            values[...] = start
            slope = (sides[0] - sides[1]) / (2 * h)
            assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), index


@pytest.mark.parametrize("G", [1, 4])
@pytest.mark.parametrize(("B", "T", "H", "D"), [(2, 5, 3, 4), (1, 131, 2, 3), (1, 1, 1, 2)])
def test_attention(normal, B, T, H, D, G):
    qkv, bias, dout = normal((B, T, G + 2, H, D)), normal((G + 2, H, D)), normal((B, T, H * G, D))
    out, lse = blank(*dout.shape), blank(B, H * G, T)
    dqkv, dbias = blank(*qkv.shape), blank(*bias.shape)

    def objective():
        k.attention_forward(out, lse, qkv + bias)
        return np.vdot(out, dout)

    objective()
    k.attention_backward(dqkv, dbias, dout, out, lse, qkv + bias, accumulate=False)
    assert_derivatives(objective, [(qkv, dqkv), (bias, dbias)])


def test_layernorm(normal):
    N, C = 11, 7
    residual, branch, dout, dlater = normal((4, N, C))
    branch_bias, weight, bias = normal((3, C))
    (out, stream, again), (mean, rstd) = blank(3, N, C), blank(2, N)

    def objective():
        k.layernorm_forward(
            out, mean, rstd, residual, weight, bias, eps=0.01,
            stream_NC=stream, branch_NC=branch, branch_bias_C=branch_bias,
        )  # fmt: skip
        return np.vdot(out, dout) + np.vdot(stream, dlater)

    objective()
    dstream, (dweight, dbias) = dlater.copy(), blank(2, C)
    k.layernorm_backward(
        dstream, dweight, dbias, dout, stream, mean, rstd, weight,
        add_to_stream=True, accumulate=False, out_NC=again, bias_C=bias,
    )  # fmt: skip
    np.testing.assert_array_equal(again, out)
    inputs = residual, branch, branch_bias, weight, bias
    gradients = dstream, dstream, dstream.sum(0), dweight, dbias
    assert_derivatives(objective, zip(inputs, gradients, strict=True))


def test_rmsnorm(normal):
    (x, dout), weight = normal((2, 11, 7)), normal(7)
    (out, dx, again), rstd, dweight = blank(3, 11, 7), blank(11), blank(7)

    def objective():
        k.layernorm_forward(out, None, rstd, x, weight, None, eps=0.01)
        return np.vdot(out, dout)

    objective()
    k.layernorm_backward(
        dx, dweight, None, dout, x, None, rstd, weight,
        add_to_stream=False, accumulate=False, out_NC=again,
    )  # fmt: skip
    np.testing.assert_array_equal(again, out)
    assert_derivatives(objective, [(x, dx), (weight, dweight)])


@pytest.mark.parametrize("pairs", [0, 3])
def test_qk_norm(normal, pairs):
    angles = normal((6, pairs))
    options = dict(eps=0.1, turns_2SR=np.stack([np.cos(angles), np.sin(angles)]) if pairs else None)
    (qkv, dout), weights = normal((2, 2, 6, 5, 3, 7)), normal((2, 7))
    out, dqkv, dweights = blank(*qkv.shape), dout.copy(), blank(2, 7)
    k.qk_norm_backward(dqkv, *dweights, qkv, *weights, **options, accumulate=False)
    assert_derivatives(
        lambda: k.qk_norm_forward(out, qkv, *weights, **options) or np.vdot(out, dout),
        [(qkv, dqkv), (weights, dweights)],
    )


def test_swiglu(normal):
    x, dout, out, dx = 2 * normal((9, 2, 13)), normal((9, 13)), blank(9, 13), blank(9, 2, 13)
    k.swiglu_backward(dx, dout, x)
    assert_derivatives(lambda: k.swiglu_forward(out, x) or np.vdot(out, dout), [(x, dx)])


@pytest.mark.parametrize("erf", [False, True])
def test_gelu(normal, erf):
    x, dout, bias = 2 * normal((9, 13)), normal((9, 13)), normal(13)
    out, dx, dbias = blank(9, 13), dout.copy(), blank(13)
    k.gelu_backward(dx, dbias, x, bias, accumulate=False, erf=erf)
    assert_derivatives(
        lambda: k.gelu_forward(out, x, bias, erf=erf) or np.vdot(out, dout),
        [(x, dx), (bias, dbias)],
    )


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 3e-7), (np.float64, 1e-14)])
def test_the_normal_distribution_is_as_accurate_as_its_type(dtype, error):
    z = np.array([*np.linspace(-40, 40, 20_001), 1e30, -1e30], dtype)
    expected = [math.erfc(-value / math.sqrt(2)) / 2 for value in z.tolist()]
    with np.errstate(over="ignore"):
        found = cumulative_and_density(z)[0]
    assert found.dtype == dtype and np.abs(found - expected).max() < error


def test_rotary_with_the_bias_before_it(normal):
    qkv, dout, bias, angles = *normal((2, 2, 5, 3, 2, 7)), normal(42), normal((8, 3))
    turns = np.stack([np.cos(angles), np.sin(angles)])
    dqkv, dbias = dout.copy(), blank(42)
    k.rotary(dqkv, turns, backward=True)
    k.bias_backward(dbias, dqkv.reshape(10, 42), accumulate=False)

    def objective():
        k.add_branch(out := blank(10, 42), qkv.reshape(10, 42), np.ones((10, 42)), bias)
        k.rotary(out.reshape(qkv.shape), turns)
        return np.vdot(out, dout)

    assert_derivatives(objective, [(qkv, dqkv), (bias, dbias)])


def test_linear_layers_around_a_gelu(normal):
    N, C, F = 9, 5, 11
    x, up, bias, down, dout = (
        normal((N, C)),
        normal((F, C)),
        normal(F),
        normal((C, F)),
        normal((N, C)),
    )
    (pre, hidden, dpre), (out, dx) = blank(3, N, F), blank(2, N, C)

    def objective():
        k.linear_gelu_forward(hidden, pre, x, up, bias)
        k.linear_forward(out, hidden, down)
        return np.vdot(out, dout)

    objective()
    dup, dbias, ddown = blank(F, C), blank(F), np.ones((C, F))
    k.linear_backward_weight(ddown, dout, hidden, accumulate=True)
    k.linear_gelu_backward(dpre, dbias, dout, down, pre, bias, accumulate=False)
    k.linear_backward_weight(dup, dpre, x, accumulate=False)
    k.linear_backward_input(dx, dpre, up)
    assert_derivatives(objective, [(x, dx), (up, dup), (bias, dbias), (down, ddown - 1)])


def test_cross_entropy(normal):
    logits, targets, losses = 3 * normal((6, 16)), np.array([0, 12, -1, 4, 4, 13]), blank(6)
    dlogits = logits.copy()
    k.cross_entropy(
        losses, dlogits, targets, vocab_size=13, loss_scale_1=np.array([4.0]), scale=0.1
    )
    assert list(losses == 0) == [False, False, True, False, False, True]
    assert_derivatives(
        lambda: k.cross_entropy(losses, logits, targets, vocab_size=13) or 0.4 * losses.sum(),
        [(logits, dlogits)],
    )


def test_weights_multiply_losses_and_their_gradients(normal):
    logits, targets, weights = 3 * normal((6, 16)), np.array([0, 12, -1, 4, 4, 13]), normal(6)
    dlogits, weighted, losses = logits.copy(), blank(6), blank(6)
    k.cross_entropy(
        weighted, dlogits, targets, vocab_size=13, loss_scale_1=np.ones(1), weights_N=weights
    )
    k.cross_entropy(losses, logits, targets, vocab_size=13)
    np.testing.assert_allclose(weighted, weights * losses)
    assert_derivatives(
        lambda: k.cross_entropy(losses, logits, targets, vocab_size=13) or losses @ weights,
        [(logits, dlogits)],
    )


def test_cross_entropy_backward(normal):
    logits, targets, losses = 3 * normal((6, 16)), np.array([0, 12, -1, 4, 4, 13]), blank(6)
    dlosses, dlogits = normal(6), blank(6, 16)
    k.cross_entropy_backward(dlogits, dlosses, logits, targets, vocab_size=13)
    assert_derivatives(
        lambda: k.cross_entropy(losses, logits, targets, vocab_size=13) or losses @ dlosses,
        [(logits, dlogits)],
    )


def test_the_head_with_its_loss(normal):
    x, weight, targets = normal((6, 5)), normal((16, 5)), np.array([0, 12, -1, 4, 4, 13])

    def head():
        losses, dx, dweight = blank(6), blank(6, 5), blank(16, 5)
        k.linear_cross_entropy(
            losses, dx, dweight, blank(6, 16), x, weight, targets, np.array([4.0]),
            vocab_size=13, accumulate=False,
        )  # fmt: skip
        return 4 * losses.sum(), dx, dweight

    assert_derivatives(lambda: head()[0], zip((x, weight), head()[1:], strict=True))


def test_a_split_vocabulary_gives_the_losses_and_gradients_of_the_whole(normal):
    logits, targets = 30 * normal((6, 13)), np.array([0, 12, -1, 4, 7, 13])
    parts, statistics = (
        [np.pad(part, ((0, 0), (0, 2))) for part in np.split(logits, [7], 1)],
        blank(2, 6, 3),
    )
    shares = [dict(logits_NV=parts[0], targets_N=targets, vocab_size=7)]
    shares += [dict(logits_NV=parts[1], targets_N=targets - 7, vocab_size=6)]
    scaling = dict(loss_scale_1=np.array([4.0]), scale=0.1, weights_N=normal(6))
    expected = blank(6)
    k.cross_entropy(expected, logits, targets, vocab_size=13, **scaling)
    for share, found in zip(shares, statistics, strict=True):
        k.logit_statistics(found, **share)
    for share in shares:
        k.split_cross_entropy(losses := blank(6), statistics_PN3=statistics, **share, **scaling)
        np.testing.assert_allclose(losses, expected, atol=1e-12)
    np.testing.assert_allclose(np.hstack([part[:, :-2] for part in parts]), logits, atol=1e-12)


def test_embedding(normal):
    tokens = np.array([[3, 3, 0, 6], [6, 3, -1, 7], [1, 1, 1, 1]])
    wte, wpe, dout, out = normal((7, 5)), normal((6, 5)), normal((12, 5)), blank(12, 5)
    dwte, dwpe = np.zeros((7, 5)), np.zeros((6, 5))
    k.embedding_backward(dwte, dout, tokens)
    k.bias_backward(dwpe[:4].reshape(-1), dout.reshape(3, -1), accumulate=False)
    assert_derivatives(
        lambda: k.embedding_forward(out, tokens, wte, wpe) or np.vdot(out, dout),
        [(wte, dwte), (wpe, dwpe)],
    )
