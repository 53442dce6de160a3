"""The kernels as PyTorch operators, with autograd.

They work under autocast and `torch.compile(fullgraph=True)`, take any strides, and never overwrite
an input. A GPU's tensors go to Triton, and a CPU's to the NumPy twins.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernels_triton._torch import activations, attention, classifier, layernorm
from kernels_triton._torch import rotary as rotation
from kernels_triton._torch.registration import autocast_to, operator
from kernels_triton._torch.serving import require_served, wide_type

__all__ = [
    "cross_entropy",
    "flash_attention",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "swiglu",
]

_MOST_HEADS = 256


def _require_one_type(**tensors: Tensor) -> None:
    require_served(**tensors)
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"outside autocast the types must be the same, but {found}")


def _shapes(**tensors: Tensor | None) -> str:
    return ", ".join(f"{name} is {tuple(x.shape)}" for name, x in tensors.items() if x is not None)


def _narrowed(function: Callable[..., Tensor], dtype: torch.dtype, *arguments: Any) -> Tensor:
    return function(*autocast_to(dtype, *arguments))


def _as_it_comes(function: Callable[..., Tensor], dtype: torch.dtype, *arguments: Any) -> Tensor:
    return function(*arguments)


def _positions_in(documents: Tensor, q: Tensor) -> Tensor:
    """How far each token is from the start of its run of equal numbers."""
    if q.ndim != 4 or documents.shape != (q.shape[0], q.shape[2]) or documents.device != q.device:
        found = _shapes(q=q, documents=documents)
        raise ValueError(f"documents must be (batch, time) on the device of a 4-D q, but {found}")
    times = torch.arange(documents.shape[1], dtype=torch.int32, device=q.device)
    starts = torch.where(documents != documents.roll(1, 1), times, 0)
    return (times - starts.cummax(1).values).contiguous()


@operator(_narrowed)
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool | None = None, scale: float | None = None, enable_gqa: bool = False,
    documents: Tensor | None = None, from_cache: bool | None = None,
) -> Tensor:  # fmt: skip
    """`scaled_dot_product_attention` on (..., heads, time, head size), but causal by default.

    Query i sees keys 0 to i. With `from_cache`, the queries are those of the last keys, as in
    decoding. `documents` gives each token of a packed row a number, and a query then sees only its
    own run of equal numbers. Our kernel is causal attention without a cache; the rest is PyTorch's.
    """
    _require_one_type(q=q, k=k, v=v)
    is_causal = attn_mask is None if is_causal is None else is_causal
    if documents is not None and (attn_mask is not None or not is_causal or from_cache):
        raise ValueError("documents go with causal attention alone, and no attn_mask or cache")
    if attn_mask is not None or not is_causal:
        if from_cache and is_causal:
            raise ValueError("from_cache makes its own mask: put the cache's offset in attn_mask")
        return functional.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if (
        min(q.ndim, k.ndim, v.ndim) < 2
        or not 0 < q.shape[-1] == k.shape[-1]
        or not q.shape[-2] <= k.shape[-2] == v.shape[-2]
    ):
        raise ValueError(
            "q and k need one head size, and k and v one length that is at least q's, but "
            + _shapes(q=q, k=k, v=v)
        )
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}")
    (T, D), S = q.shape[-2:], k.shape[-2]
    if from_cache and T < S:
        seen = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
        return flash_attention(q, k, v, seen, dropout_p, False, scale, enable_gqa)
    if from_cache is None and T < S:
        raise ValueError(
            "there are more keys than queries. To decode against a cache pass from_cache=True; "
            "for query i to see only keys 0 to i, as in PyTorch, pass from_cache=False"
        )
    if scale is not None and not math.isclose(scale, D**-0.5):
        q = q * (scale * D**0.5)
    return _causal_attention(q, k, v, dropout_p, enable_gqa, documents)


def _causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, is_grouped: bool, documents: Tensor | None
) -> Tensor:
    """Bring any shapes that broadcast to the kernel's (B, H, T, D)."""
    shapes, G = [q.shape[:-2], k.shape[:-2], v.shape[:-2]], 1
    if is_grouped and min(map(len, shapes)) > 0 and q.shape[-3] != k.shape[-3]:
        if not 0 < k.shape[-3] == v.shape[-3] or q.shape[-3] % k.shape[-3]:
            raise ValueError(f"k's and v's heads must divide q's, but {_shapes(q=q, k=k, v=v)}")
        G, shapes[0] = q.shape[-3] // k.shape[-3], torch.Size([*q.shape[:-3], k.shape[-3]])
    try:
        leading = torch.broadcast_shapes(*shapes)
    except RuntimeError as error:
        raise ValueError(f"the leading axes do not broadcast: {_shapes(q=q, k=k, v=v)}") from error
    of_queries = (*leading[:-1], leading[-1] * G) if leading else ()

    # Each number of heads compiles a kernel, so an axis that looks like a batch is taken for one.
    has_heads = len(leading) > 1 and leading[-1] <= _MOST_HEADS
    split = -1 if has_heads or G > 1 or documents is not None else len(leading)
    (T, D), B, H = q.shape[-2:], math.prod(leading[:split]), math.prod(leading[split:])
    positions_BT = None if documents is None else _positions_in(documents, q)
    seeds_BH = None
    if dropout:  # from PyTorch's generator, so that checkpointing draws the same ones again
        seeds_BH = torch.randint(-(2**31), 2**31, (B, H * G), dtype=torch.int32, device=q.device)

    def for_the_kernel(x: Tensor) -> Tensor:
        return x.narrow(-2, 0, T).expand(*leading, T, D).reshape(B, H, T, D)

    q_BHTD, k_BHTD = q.expand(*of_queries, T, D).reshape(B, H * G, T, D), for_the_kernel(k)
    pieces: tuple[Tensor, ...] = (v,)
    width = v.shape[-1]
    if width != D:  # the kernel has one head size, so values take turns
        pieces = functional.pad(v, (0, -width % D if width else D)).split(D, -1)
    outs_BTHD = [
        attention.attention(q_BHTD, k_BHTD, for_the_kernel(x), positions_BT, seeds_BH, dropout)[0]
        for x in pieces
    ]
    out_BTHD: Tensor = outs_BTHD[0] if width == D else torch.cat(outs_BTHD, -1)[..., :width]
    return out_BTHD.transpose(1, 2).reshape(*of_queries, T, width)


@operator(_as_it_comes)
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on (batch, heads, time, head size). Element i pairs with element i + R.

    `cos` and `sin` are (time, R) or (batch, time, R), and get no gradient.
    """
    require_served(x=x, cos=cos, sin=sin)
    if (
        x.ndim != 4
        or cos.shape != sin.shape
        or cos.shape[:-1] not in (x.shape[2:3], (1, x.shape[2]), (x.shape[0], x.shape[2]))
        or not 0 < 2 * cos.shape[-1] <= x.shape[-1]
    ):
        raise ValueError(
            "cos and sin must be (time, R) or (batch, time, R), with R at most half the head size "
            f"of a 4-D x, but {_shapes(x=x, cos=cos, sin=sin)}"
        )
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise ValueError("cos and sin get no gradient: detach them")
    turns_2SR = torch.stack([cos, sin]).flatten(1, -2)
    out_BTHD: Tensor = rotation.rotated(x.transpose(1, 2), turns_2SR, False)
    return out_BTHD.transpose(1, 2)


@operator(_as_it_comes)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, which keeps only these two for backward."""
    require_served(gate=gate, up=up)
    if gate.shape != up.shape:
        raise ValueError(f"gate and up must have one shape, but {_shapes(gate=gate, up=up)}")
    dtype = torch.promote_types(gate.dtype, up.dtype)
    out: Tensor = activations.swiglu(gate.to(dtype), up.to(dtype))
    return out


@operator(_as_it_comes)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`F.gelu`. GPT-2's is that with "tanh"."""
    require_served(x=x)
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not "{approximate}"')
    out: Tensor = activations.gelu(x, approximate == "none")
    return out


@operator(_as_it_comes)
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`F.rms_norm`, over the last axes of x that `weight` spans, or else over the last."""
    N, C = _rows_to_normalise(x, weight, None)
    weight_C = x.new_ones(C) if weight is None else weight.reshape(C)
    eps = torch.finfo(wide_type(x.dtype)).eps if eps is None else eps
    out_NC: Tensor = layernorm.rmsnorm(x.reshape(N, C), weight_C, eps)[0]
    return out_NC.reshape(x.shape)


def _rows_to_normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[int, int]:
    """The number of rows that a norm takes x to have, and their width."""
    require_served(x=x, weight=weight, bias=bias)
    given = [vector for vector in (weight, bias) if vector is not None]
    axes = given[0].ndim if given else 1
    if not 0 < axes <= x.ndim or any(vector.shape != x.shape[-axes:] for vector in given):
        found = _shapes(x=x, weight=weight, bias=bias)
        raise ValueError(f"weight and bias must have the shape of the last axes of x, but {found}")
    return math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])


def _widened_on_a_gpu(
    function: Callable[..., Tensor], dtype: torch.dtype, x: Tensor, *rest: Any
) -> Tensor:
    """Under autocast on a GPU, compute in fp32, as PyTorch's own layer norm does."""
    return function(*autocast_to(torch.float32, x, *rest)) if x.is_cuda else function(x, *rest)


@operator(_widened_on_a_gpu)
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise over the last axes of x that `weight` and `bias` span, or else over the last."""
    N, C = _rows_to_normalise(x, weight, bias)
    weight_C = x.new_ones(C) if weight is None else weight.reshape(C)
    bias_C = x.new_zeros(C) if bias is None else bias.reshape(C)
    out_NC: Tensor = layernorm.layernorm(x.reshape(N, C), weight_C, bias_C, eps)[0]
    return out_NC.reshape(x.shape)


def _flat_targets(targets: Tensor, name: str, rows: Tensor, classes: int, ignored: int) -> Tensor:
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise TypeError(f"targets must be numbers of classes, but are {targets.dtype}")
    if targets.device != rows.device:
        raise ValueError(f"targets is on {targets.device}, but {name} is on {rows.device}")
    if not rows.ndim or targets.shape != rows.shape[:-1] or not rows.shape[-1] or not classes:
        found = _shapes(**{name: rows, "targets": targets})
        raise ValueError(f"{name} must be targets' shape and one more axis, last, but {found}")
    targets_N: Tensor = classifier.checked_targets(targets.reshape(-1), classes, ignored)
    return targets_N


def _reduced(
    losses_N: Tensor, targets_N: Tensor, shape: torch.Size, reduction: str, weights: Tensor | None
) -> Tensor:
    """Weigh the losses, then reduce them. Autograd hands the weights to the backward kernel."""
    if weights is not None:
        if weights.shape != shape:
            found = f"weights is {tuple(weights.shape)}, targets is {tuple(shape)}"
            raise ValueError(f"weights must have one number for each target, but {found}")
        losses_N = losses_N * weights.reshape(-1).to(losses_N.dtype)
    if reduction == "none":
        return losses_N.reshape(shape)
    if reduction == "sum":
        return losses_N.sum()
    if reduction != "mean":
        raise ValueError(f'reduction must be "mean", "sum" or "none", not "{reduction}"')
    count = (targets_N >= 0).sum()  # with none, PyTorch's mean is NaN and its gradient 0
    return torch.where(count > 0, losses_N.sum() / count.clamp(min=1), math.nan)


def _wide_loss(
    logits: Tensor, targets: Tensor, ignore_index: int, reduction: str, weights: Tensor | None
) -> Tensor:
    require_served(logits=logits)
    V = logits.shape[-1] if logits.ndim else 0
    targets_N = _flat_targets(targets, "logits", logits, V, ignore_index)
    losses_N = classifier.losses(logits.reshape(-1, V), targets_N)
    return _reduced(losses_N, targets_N, targets.shape, reduction, weights)


@operator(lambda function, dtype, *arguments: _wide_loss(*arguments))
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    weights: Tensor | None = None,
) -> Tensor:
    """The softmax cross-entropy of logits (..., classes) against integer targets (...).

    Any `weights` (...) multiply each target's loss, and a mean still divides by the count of
    targets. The loss is fp32 under autocast, and otherwise of the logits' type.
    """
    return _wide_loss(logits, targets, ignore_index, reduction, weights).to(logits.dtype)


def _wide_linear_loss(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    reduction: str,
    weights: Tensor | None,
) -> Tensor:
    _require_one_type(x=x, weight=weight)
    if weight.ndim != 2 or weight.shape[1:] != x.shape[-1:] or not weight.shape[0]:
        raise ValueError(f"weight must be (classes, x's width), but {_shapes(x=x, weight=weight)}")
    V, C = weight.shape
    targets_N = _flat_targets(targets, "x", x, V, ignore_index)
    summed = reduction != "none" and weights is None
    wanted = [summed and torch.is_grad_enabled() and each.requires_grad for each in (x, weight)]
    loss = classifier.linear_losses(x.reshape(-1, C), weight, targets_N, summed, *wanted)[0]
    return _reduced(loss, targets_N, targets.shape, reduction, weights)


@operator(
    lambda function, dtype, x, weight, *others: _wide_linear_loss(
        *autocast_to(dtype, x, weight), *others
    )
)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    weights: Tensor | None = None,
) -> Tensor:
    """`cross_entropy(x @ weight.T, targets)`, with no more than a chunk of the logits in memory."""
    return _wide_linear_loss(x, weight, targets, ignore_index, reduction, weights).to(x.dtype)
