"""Each operator gives PyTorch's values and gradients, through Triton and through the twins."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kernels_triton import nn, ops
from kernels_triton._torch import attention, classifier
from tests import machine
from tests.library import peers
from tests.library.peers import arguments_for, assert_all_close, results

every_op = pytest.mark.parametrize("name", ops.__all__)
both_losses = pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])


def assert_matches_pytorch(name, *arguments, **options):
    """Against fp64 on a CPU. The inputs must be left as they were."""

    def exact(x):
        floats = torch.is_tensor(x) and x.is_floating_point()
        if not floats:
            return x.cpu() if torch.is_tensor(x) else x
        return x.detach().to("cpu", torch.float64, copy=True).requires_grad_(x.requires_grad)

    before, first = list(map(exact, arguments)), arguments[0]
    found = results(partial(getattr(ops, name), **options), arguments)
    assert (found[0].dtype, found[0].device) == (first.dtype, first.device)
    peer = partial(getattr(peers, name), **{key: exact(x) for key, x in options.items()})
    assert_all_close(found, results(peer, before), first.dtype)
    for now, then in zip(map(exact, arguments), before, strict=True):
        assert not torch.is_tensor(now) or torch.equal(now, then)


def leaf(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


@every_op
@pytest.mark.parametrize("dtype", machine.DTYPES)
def test_values_and_gradients(name, dtype, device):
    assert_matches_pytorch(name, *arguments_for(name, device, getattr(torch, dtype)))


@every_op
@pytest.mark.parametrize("layout", ["reversed", "spaced", "expanded"])
def test_any_strides(name, layout, device):
    def laid_out(x):
        axes = list(range(x.ndim))[::-1]
        return {
            "reversed": x.permute(axes).contiguous().permute(axes),
            "spaced": torch.stack([x, x], -1)[..., 1],
            "expanded": x[:1].expand(x.shape) if x.ndim > 2 else x,
        }[layout]

    assert_matches_pytorch(name, *map(laid_out, arguments_for(name, device)))


@every_op
def test_fp64_passes_gradcheck(name):
    assert torch.autograd.gradcheck(getattr(ops, name), arguments_for(name, "cpu", torch.float64))


@every_op
def test_an_empty_batch(name, device):
    arguments = [x[:0] if len(x) < 3 else x for x in arguments_for(name, device)]
    assert_matches_pytorch(name, *arguments)


@every_op
def test_backward_can_run_twice_but_not_be_differentiated(name, device):
    arguments = arguments_for(name, device)
    loss = getattr(ops, name)(*arguments).square().sum()
    first, second = (torch.autograd.grad(loss, arguments[0], retain_graph=True)[0] for _ in "12")
    assert torch.equal(first, second)
    (gradient,) = torch.autograd.grad(loss, arguments[0], create_graph=True)
    if name == "rotary":  # its backward is a rotation too, so this one can be
        (plain,) = torch.autograd.grad(
            peers.rotary(*arguments).square().sum(), arguments[0], create_graph=True
        )
        found, expected = (torch.autograd.grad(x.sum(), arguments[0]) for x in (gradient, plain))
        assert_all_close(found, expected, torch.float32)
        return
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@every_op
def test_forward_mode_is_refused_and_not_zero(name):
    first, *rest = (x.detach() for x in arguments_for(name, "cpu"))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: getattr(ops, name)(x, *rest), (first,), (first,))


@every_op
def test_tensors_can_still_be_resized_as_fsdp_does(name, device):
    arguments = arguments_for(name, device)
    for x in (*arguments, *results(getattr(ops, name), arguments)):
        x.untyped_storage().resize_(0)
        assert not x.untyped_storage().size()


@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 4)] * 3,
        [(2, 67, 20)] * 3,
        [(2, 1, 2, 3, 4)] * 3,
        [(2, 3, 5, 4), (2, 1, 5, 4), (1, 1, 5, 4)],  # shared keys and values
        [(1, 2, 3, 4), (1, 2, 6, 4), (1, 2, 6, 4)],
        [(1, 2, 5, 4), (1, 2, 5, 4), (1, 2, 5, 3)],
        [(1, 1, 5, 4), (1, 1, 5, 4), (1, 1, 5, 9)],
    ],
    ids=str,
)
def test_attention_takes_sdpas_shapes(shapes, device):
    tensors = [leaf(device, *shape) for shape in shapes]
    assert_matches_pytorch("flash_attention", *tensors, from_cache=False)


@pytest.mark.parametrize(("leading", "heads"), [((5,), 1), ((2, 5), 5), ((2, 200_000), 1)])
def test_a_batch_is_not_taken_for_heads(leading, heads, monkeypatch):
    """Each number of heads compiles a kernel, and a row of all heads is addressed in 32 bits."""
    plain, seen = attention.attention, []
    monkeypatch.setattr(attention, "attention", lambda *qkv: seen.append(qkv[0]) or plain(*qkv))
    x = torch.empty(*leading, 64, 64, device="meta")
    assert ops.flash_attention(x, x, x).shape == x.shape and seen[0].shape[1] == heads


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ((2, 5), dict(enable_gqa=True, is_causal=True, dropout_p=0.0)),
        ((6, 5), dict(scale=0.1)),
        ((3, 5), dict(enable_gqa=True, documents=[[7, 7, 1, 7, 7], [0, 0, 0, 0, 2]])),
        ((2, 9), dict(enable_gqa=True, from_cache=True)),
        ((6, 9), dict(from_cache=False)),
        ((6, 3), dict(is_causal=False)),
        ((6, 3), dict(attn_mask=[[True, False, True]])),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_attention_takes_sdpas_keywords_documents_and_a_cache(keys, options, device):
    options = {
        k: torch.tensor(x, device=device) if type(x) is list else x for k, x in options.items()
    }
    tensors = leaf(device, 2, 6, 5, 4), leaf(device, 2, *keys, 4), leaf(device, 2, *keys, 4)
    assert_matches_pytorch("flash_attention", *tensors, **options)


def test_more_keys_than_queries_must_say_how_they_are_aligned():
    q, k = torch.randn(1, 1, 1, 4), torch.randn(1, 1, 3, 4)
    with pytest.raises(ValueError, match="from_cache=True"):
        ops.flash_attention(q, k, k)
    assert torch.allclose(ops.flash_attention(q, k, k, from_cache=False), k[:, :, :1])


def test_attentions_dropout_drops_its_share_and_backward_meets_the_same_mask(device):
    """With the identity as values, the output is the weights themselves."""
    q, k, v = leaf(device, 1, 2, 32, 32), leaf(device, 1, 1, 32, 32), torch.eye(32, device=device)
    v = v.expand(1, 1, 32, 32).clone().requires_grad_()
    found = results(lambda *x: ops.flash_attention(*x, dropout_p=0.25, enable_gqa=True), [q, k, v])
    is_kept = found[0] != 0
    assert is_kept.sum().item() / (32 * 33) == pytest.approx(0.75, abs=0.05)

    def plainly(q, k, v):
        return (peers.flash_attention(q, k, v.detach(), enable_gqa=True) * is_kept / 0.75) @ v

    assert_all_close(found, results(plainly, [q, k, v]), torch.float32)


def test_the_modern_blocks_modules(device):
    x, positions = leaf(device, 2, 3, 5, 8), torch.tensor([[0, 1, 0, 1, 2]] * 2, device=device)
    norm, theirs = nn.RMSNorm(8, device=device), torch.nn.RMSNorm(8, device=device)
    norm.load_state_dict(theirs.state_dict())
    angles = positions[..., None] * torch.tensor([1, 0.1], device=device)
    found = [
        norm(x),
        nn.SwiGLU()(x, x),
        nn.Rotary(4, 100)(x, positions),
        nn.Rotary(4, 100)(x)[..., :2, :],
    ]
    rotated = peers.rotary(x, angles.cos(), angles.sin())
    assert_all_close(
        found, [theirs(x), peers.swiglu(x, x), rotated, rotated[..., :2, :]], torch.float32
    )
    assert_matches_pytorch("gelu", x, "tanh")


def test_a_nan_in_a_later_key_does_not_reach_back(device):
    q, k, v = (x.detach() for x in arguments_for("flash_attention", device))
    clean = ops.flash_attention(q, k, v)
    k[..., 3, :] = torch.nan
    out = ops.flash_attention(q, k, v)
    assert out[..., :3, :].equal(clean[..., :3, :]) and out[..., 3:, :].isnan().all()


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 0, 0)])
@pytest.mark.parametrize("batch", [1, 2])
def test_views_of_one_projection_are_not_copied(order, batch, device):
    packed = leaf(device, batch + 1, 5, 3 * 8)[1:]
    parts = [x.view(batch, 5, 2, 4).transpose(1, 2) for x in packed.split(8, 2)]
    q, k, v = (parts[index].view_as(parts[0]) for index in order)
    assert (attention._packed(q, k, v).data_ptr() == packed.data_ptr()) == (order == (0, 1, 2))
    assert_matches_pytorch("flash_attention", q, k, v)


@machine.needs_triton
def test_attention_on_triton_without_matrix_instructions(monkeypatch):
    from kernels_triton._support import device

    old_card = dataclasses.replace(device.current(), capability=75)
    monkeypatch.setattr(device, "current", lambda: old_card)
    name = "flash_attention"
    assert_matches_pytorch(name, *arguments_for(name, old_card.torch_device, torch.float16))


@pytest.mark.parametrize(
    ("weight", "bias"), [((5,), None), (None, (5,)), (None, None), ((3, 5), (3, 5))]
)
def test_layer_norms_options(weight, bias, device):
    vectors = [shape and leaf(device, *shape) for shape in (weight, bias)]
    assert_matches_pytorch("layer_norm", leaf(device, 2, 3, 5), *vectors, 0.25)


def test_layer_norm_keeps_fp32_weights_exact_beside_16_bit_rows(device):
    x, weight = leaf(device, 4, 9).half(), leaf(device, 9)
    found = results(ops.layer_norm, [x, weight])
    assert [each.dtype for each in found] == [torch.float16, torch.float16, torch.float32]
    assert_all_close(found[2:], results(peers.layer_norm, [x.float(), weight])[2:], torch.float32)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 0.5}], ids=str
)
def test_the_module_takes_the_place_of_pytorchs(options, device):
    ours, theirs = (m((3, 5), device=device, **options) for m in (nn.LayerNorm, torch.nn.LayerNorm))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = leaf(device, 2, 3, 5)
    found, expected = (
        results(lambda x, *_, module=module: module(x), [x, *module.parameters()])
        for module in (ours, theirs)
    )
    assert_all_close(found, expected, torch.float32)


@both_losses
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-1, 10])
def test_ignored_targets_and_reductions(name, reduction, ignored, device):
    *floats, targets = arguments_for(name, device)
    targets = targets.masked_fill(targets < 0, ignored).int()
    assert_matches_pytorch(name, *floats, targets, ignore_index=ignored, reduction=reduction)


@both_losses
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_weight_for_each_target(name, reduction, device):
    *floats, targets = arguments_for(name, device)
    weights = torch.tensor([[2.0, -1, 0], [0.5, 3, 1]], device=device)
    assert_matches_pytorch(name, *floats, targets, reduction=reduction, weights=weights)


@both_losses
def test_with_every_target_ignored_the_mean_is_nan_and_the_gradient_zero(name, device):
    *floats, targets = arguments_for(name, device)
    loss, *gradients = results(getattr(ops, name), [*floats, torch.full_like(targets, -100)])
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


def test_masked_logits(device):
    logits, targets = arguments_for("cross_entropy", device)
    logits.detach()[..., 1], logits.detach()[..., 2] = -torch.inf, torch.finfo().min
    logits.detach()[1, 2] = torch.finfo().min
    assert_matches_pytorch("cross_entropy", logits, targets)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_chunks_and_frozen_inputs(reduction, frozen, device, monkeypatch):
    monkeypatch.setattr(classifier, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(classifier, "_ALIGNMENT", 4)
    arguments = arguments_for("linear_cross_entropy", device)
    if frozen is not None:
        arguments[frozen].requires_grad_(False)
    assert_matches_pytorch("linear_cross_entropy", *arguments, reduction=reduction)


def test_fp16_gradients_of_a_flat_softmax_do_not_underflow(device):
    """Each probability is 2e-5, where fp16 has two digits left. The unused rows show it."""
    x, weight = leaf(device, 2, 8).half(), (0.01 * leaf(device, 50257, 8)).half()
    targets, scale = torch.tensor([0, 1], device=device), torch.tensor(1024.0)
    found = results(ops.linear_cross_entropy, [x, weight, targets], scale.to(device))
    exact = [x.cpu().double(), weight.cpu().double(), targets.cpu()]
    expected = results(peers.linear_cross_entropy, exact, scale)
    assert_all_close([found[1], found[2][2:]], [expected[1], expected[2][2:]], torch.float16)


def test_fp16_gradients_of_one_frequent_target_do_not_overflow(device, monkeypatch):
    """Before they are averaged, the rows' gradients add up past fp16's range."""
    monkeypatch.setattr(classifier, "_WIDENED_ROWS", 24)
    x, weight = (16 + leaf(device, 64, 8)).half(), (0.002 * leaf(device, 8, 8)).half()
    assert_matches_pytorch("linear_cross_entropy", x, weight, torch.zeros(64, device=device).long())


@both_losses
@pytest.mark.parametrize("target", [11, -1, 2**32])
def test_a_target_that_is_no_class_is_an_error(name, target):
    *floats, targets = arguments_for(name, "cpu")
    targets[1, 1] = target
    with pytest.raises(IndexError, match=f"target {target} is neither one of the 11 classes"):
        getattr(ops, name)(*floats, targets)


_X, _IDS = torch.zeros(2, 3, 4), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("flash_attention", (_X, _X[:, :2], _X[:, :2]), r"at least q's, but q is \(2, 3, 4\)"),
        ("flash_attention", (_X, _X[..., :2], _X), "one head size"),
        ("flash_attention", (_X, _X.repeat(2, 1, 1), _X), "do not broadcast"),
        ("flash_attention", (_X, _X.half(), _X), "k is torch.float16"),
        ("flash_attention", (_X, _X, _X.to("meta")), "v is on meta, but q is on cpu"),
        ("layer_norm", (_X, _X[0, 0, :3]), "last axes of x"),
        ("layer_norm", (_IDS,), "x is torch.int64"),
        ("cross_entropy", (_X.mT, _IDS), "one more axis, last"),
        ("cross_entropy", (_X, _X), "numbers of classes"),
        ("cross_entropy", (_X, _IDS, -100, "batchmean"), "reduction must be"),
        ("cross_entropy", (_X, _IDS, -100, "mean", _X[0, 0]), "one number for each target"),
        ("linear_cross_entropy", (_X, _X[0].T, _IDS), r"weight is \(4, 3\)"),
    ],
)
def test_a_mistake_is_named(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(ops, name)(*arguments)


@machine.needs_triton
def test_operators_on_triton_share_no_scratch(monkeypatch):
    """Which would race between streams and threads, and leak into torch.compile's graphs."""
    from kernels_triton._support import device, launch

    monkeypatch.setattr(launch, "_scratch", {})
    for name in ops.__all__:
        arguments = arguments_for(name, device.current().torch_device, torch.float16)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(results, getattr(ops, name), arguments).result()
    assert not launch._scratch


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_on_triton_the_inputs_choose_the_gpu(name):
    assert_matches_pytorch(name, *arguments_for(name, "cuda:1"))
    assert torch.cuda.current_device() == 0
