"""PyTorch's own form of each operator, and inputs for both."""

import torch
from torch.nn import functional

from tests.compare import assert_close


def flash_attention(q, k, v, attn_mask=None, documents=None, from_cache=None, **options):
    T, S = q.shape[-2], k.shape[-2]
    if from_cache:
        attn_mask = torch.arange(S - T, S)[:, None] >= torch.arange(S)
    if documents is not None:
        runs = torch.diff(documents, prepend=documents[:, :1]).ne(0).cumsum(1)
        attn_mask = (runs[:, None, :, None] == runs[:, None, None, :]).tril()
    options.setdefault("is_causal", attn_mask is None)
    attn_mask = None if attn_mask is None else attn_mask.to(q.device)
    return functional.scaled_dot_product_attention(q, k, v, attn_mask, **options)


def rms_norm(x, weight=None, eps=None):
    return functional.rms_norm(x, x.shape[-1:] if weight is None else weight.shape, weight, eps)


def swiglu(gate, up):
    return functional.silu(gate) * up


def gelu(x, approximate="none"):
    return functional.gelu(x, approximate=approximate)


def rotary(x, cos, sin):
    R = cos.shape[-1]
    cos, sin = (turns.unsqueeze(-3).to(x.dtype) for turns in (cos, sin))
    a, b, rest = x.split([R, R, x.shape[-1] - 2 * R], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    shape = next((given.shape for given in (weight, bias) if given is not None), x.shape[-1:])
    return functional.layer_norm(x, shape, weight, bias, eps)


def cross_entropy(logits, targets, ignore_index=-100, reduction="mean", weights=None):
    if weights is not None:
        losses = weights * cross_entropy(logits, targets, ignore_index, "none")
        counts = {"sum": 1, "mean": (targets != ignore_index).sum()}
        return losses if reduction == "none" else losses.sum() / counts[reduction]
    losses = functional.cross_entropy(
        logits.reshape(-1, logits.shape[-1]), targets.reshape(-1).long(),
        ignore_index=ignore_index, reduction=reduction,
    )  # fmt: skip
    return losses.reshape(targets.shape) if reduction == "none" else losses


def linear_cross_entropy(x, weight, *rest, **options):
    return cross_entropy(functional.linear(x, weight), *rest, **options)


def arguments_for(name, device, dtype=torch.float32):
    """Small ones, with every float that can have a gradient a leaf."""

    def leaf(*shape):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    targets = torch.tensor([[3, -100, 0], [10, 10, 7]], device=device)
    return {
        "flash_attention": (leaf(1, 2, 5, 8), leaf(1, 2, 5, 8), leaf(1, 2, 5, 8)),
        "layer_norm": (leaf(2, 3, 9), leaf(9), leaf(9)),
        "rms_norm": (leaf(2, 3, 9), leaf(9)),
        "swiglu": (leaf(2, 3, 9), leaf(2, 3, 9)),
        "gelu": (leaf(2, 3, 9),),
        "rotary": (leaf(2, 3, 5, 8), leaf(2, 5, 3).detach(), leaf(2, 5, 3).detach()),
        "cross_entropy": (leaf(2, 3, 11), targets),
        "linear_cross_entropy": (leaf(2, 3, 9), leaf(11, 9), targets),
    }[name]


def results(function, arguments, upstream=None):
    """The output, and each leaf's gradient under a random incoming one."""
    out = function(*arguments)
    if upstream is None:  # exact in every type, and with odd strides
        generator = torch.Generator().manual_seed(1)
        upstream = torch.randint(1, 9, (*out.shape, 2), generator=generator).to(out)[..., 0] - 4.5
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def assert_all_close(found, expected, dtype):
    for index, pair in enumerate(zip(found, expected, strict=True)):
        on_host = [x.detach().cpu().double() for x in pair]
        assert_close(*on_host, str(dtype).removeprefix("torch."), f"result {index}")
