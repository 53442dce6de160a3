"""AdamW with global-norm clipping, in one pass over a bucket of parameters.

    g = grad * clip / loss_scale
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2
    w = w - lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w)

The same pass writes the 16-bit copy of w. Memory limits it: 30 bytes a parameter. Whatever changes
from step to step is read from the device, so that a captured step stays valid.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel

_MAX_LOSS_SCALE = tl.constexpr(2.0**40)  # squares of scaled gradients stay far inside fp32


@kernel
def _plan_update(
    plan: tl.tensor, grad_norm: tl.tensor, step: tl.tensor,
    squares: tl.tensor, loss: tl.tensor, loss_scale: tl.tensor,
    max_norm: tl.tensor, log_beta1: tl.tensor, log_beta2: tl.tensor,
) -> None:  # fmt: skip
    scale = tl.load(loss_scale)
    norm = tl.sqrt_rn(tl.load(squares)) / scale
    finite = (norm < float("inf")) & (tl.abs(tl.load(loss)) < float("inf"))
    clip = tl.minimum(max_norm / (norm + 1e-6), 1.0)
    t = tl.load(step) + 1
    tl.store(grad_norm, norm)
    tl.store(step, t, finite)
    tl.store(plan, tl.where(finite, clip / scale, 0.0))
    # In fp32, 1 - 0.999^t would keep only four digits.
    tl.store(plan + 1, (1.0 - tl.exp(t.to(tl.float64) * log_beta1)).to(tl.float32))
    tl.store(plan + 2, (1.0 - tl.exp(t.to(tl.float64) * log_beta2)).to(tl.float32))


@kernel
def _adjust_loss_scale(
    loss_scale: tl.tensor, clean_steps: tl.tensor, plan: tl.tensor, interval: tl.tensor
) -> None:
    scale = tl.load(loss_scale)
    applied = tl.load(plan) != 0.0
    clean = tl.where(applied, tl.load(clean_steps) + 1, 0)
    grown = tl.where(clean >= interval, tl.minimum(scale * 2.0, _MAX_LOSS_SCALE), scale)
    tl.store(loss_scale, tl.where(applied, grown, tl.maximum(scale * 0.5, 1.0)))
    tl.store(clean_steps, tl.where(clean >= interval, 0, clean))


@kernel
def _adamw_update(
    master: tl.tensor, rounded: tl.tensor, m: tl.tensor, v: tl.tensor, grads: tl.tensor,
    lr: tl.tensor, plan: tl.tensor, count: tl.tensor, decayed: tl.tensor,
    beta1: tl.tensor, rest1: tl.tensor, beta2: tl.tensor, rest2: tl.tensor,
    eps: tl.tensor, weight_decay: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    grad_scale = tl.load(plan)
    if grad_scale != 0.0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = at < count
        g = tl.load(grads + at, mask) * grad_scale
        mean = beta1 * tl.load(m + at, mask) + rest1 * g
        square = beta2 * tl.load(v + at, mask) + rest2 * g * g
        w = tl.load(master + at, mask)
        direction = mean / tl.load(plan + 1) / (tl.sqrt(square / tl.load(plan + 2)) + eps)
        w -= tl.load(lr) * (direction + tl.where(at < decayed, weight_decay * w, 0.0))
        tl.store(m + at, mean, mask)
        tl.store(v + at, square, mask)
        tl.store(master + at, w, mask)
        if rounded is not None:
            tl.store(rounded + at, w, mask)


def plan_update(
    plan_3: Tensor, grad_norm_1: Tensor, step_1: Tensor,
    squares_1: Tensor, loss_1: Tensor, loss_scale_1: Tensor,
    *, max_norm: float, beta1: float, beta2: float,
) -> None:  # fmt: skip
    """Decide the update from the sum of the squared, loss-scaled gradients.

    Overwrites `grad_norm_1`, and `plan_3` with the gradients' factor and both bias corrections.
    Adds one to `step_1`, unless the loss or norm is not finite: then the factor is 0, which skips
    the update. A `max_norm` of 0 turns clipping off.
    """
    Sizes().check(torch.int32, step_1=step_1).check(
        torch.float32, plan_3=plan_3, grad_norm_1=grad_norm_1, squares_1=squares_1,
        loss_1=loss_1, loss_scale_1=loss_scale_1,
    )  # fmt: skip
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    # One warp runs in lockstep, so it may overwrite a scalar that it has read.
    _plan_update[(1,)](
        plan_3, grad_norm_1, step_1, squares_1, loss_1, loss_scale_1,
        float(max_norm) or math.inf, *logs, num_warps=1,
    )  # fmt: skip


def adjust_loss_scale(
    loss_scale_1: Tensor, clean_steps_1: Tensor, plan_3: Tensor, *, interval: int
) -> None:
    """In place: halve the scale after a skipped update, double it after `interval` applied ones."""
    sizes = Sizes().check(torch.float32, loss_scale_1=loss_scale_1, plan_3=plan_3)
    sizes.check(torch.int32, clean_steps_1=clean_steps_1)
    _adjust_loss_scale[(1,)](loss_scale_1, clean_steps_1, plan_3, interval, num_warps=1)


def adamw_update(
    master_N: Tensor, rounded_N: Tensor | None, m_N: Tensor, v_N: Tensor, grads_N: Tensor,
    lr_1: Tensor, plan_3: Tensor,
    *, decayed: int, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the fp32 weights and moments in place, and overwrite `rounded_N` with the weights.

    Weight decay reaches the first `decayed` elements. A skipped update writes nothing.
    """
    sizes = Sizes().check(
        torch.float32, master_N=master_N, m_N=m_N, v_N=v_N, grads_N=grads_N,
        lr_1=lr_1, plan_3=plan_3,
    )  # fmt: skip
    if rounded_N is not None:
        sizes.check(rounded_N.dtype, rounded_N=rounded_N)
    tile = tiles.choose("adamw_update")
    _adamw_update[(triton.cdiv(sizes["N"], tile["BLOCK"]),)](
        master_N, rounded_N, m_N, v_N, grads_N, lr_1, plan_3, sizes["N"], decayed,
        float(beta1), 1.0 - beta1, float(beta2), 1.0 - beta2, float(eps), float(weight_decay),
        **tile,
    )  # fmt: skip
