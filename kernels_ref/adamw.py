"""AdamW with global-norm clipping.

g = grad * clip / loss_scale
m = beta1 * m + (1 - beta1) * g
v = beta2 * v + (1 - beta2) * g^2
w = w - lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * w)
"""

import math

import numpy as np

from kernels_ref._support.blocks import Array, over_rows

_MAX_LOSS_SCALE = 2.0**40  # squares of scaled gradients stay far inside fp32


def plan_update(
    plan_3: Array, grad_norm_1: Array, step_1: Array,
    squares_1: Array, loss_1: Array, loss_scale_1: Array,
    *, max_norm: float, beta1: float, beta2: float,
) -> None:  # fmt: skip
    """Decide the update from the sum of the squared, loss-scaled gradients.

    Overwrites `grad_norm_1`, and `plan_3` with the gradients' factor and both bias corrections.
    Adds one to `step_1`, unless the loss or norm is not finite: then the factor is 0, which skips
    the update. A `max_norm` of 0 turns clipping off.
    """
    scale = loss_scale_1.item()
    norm = math.sqrt(squares_1.item()) / scale
    finite = math.isfinite(norm) and math.isfinite(loss_1.item())
    clip = min(max_norm / (norm + 1e-6), 1.0) if max_norm else 1.0
    t = step_1.item() + 1
    grad_norm_1[0] = norm
    step_1 += finite
    plan_3[:] = clip / scale if finite else 0.0, 1 - beta1**t, 1 - beta2**t


def adjust_loss_scale(
    loss_scale_1: Array, clean_steps_1: Array, plan_3: Array, *, interval: int
) -> None:
    """In place: halve the scale after a skipped update, double it after `interval` applied ones."""
    if plan_3[0] == 0:
        loss_scale_1[0], clean_steps_1[0] = max(loss_scale_1[0] / 2, 1.0), 0
    elif clean_steps_1[0] + 1 >= interval:
        loss_scale_1[0], clean_steps_1[0] = min(loss_scale_1[0] * 2, _MAX_LOSS_SCALE), 0
    else:
        clean_steps_1 += 1


def adamw_update(
    master_N: Array, rounded_N: Array | None, m_N: Array, v_N: Array, grads_N: Array,
    lr_1: Array, plan_3: Array,
    *, decayed: int, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the weights and moments in place, and overwrite `rounded_N` with the weights.

    Weight decay reaches the first `decayed` elements. A skipped update writes nothing.
    """
    lr = lr_1.item()
    grad_scale, correction1, correction2 = plan_3.tolist()
    if grad_scale == 0:
        return

    def block(part: slice) -> None:
        w, grad = master_N[part], grads_N[part] * grad_scale
        m_N[part] = m = beta1 * m_N[part] + (1 - beta1) * grad
        v_N[part] = v = beta2 * v_N[part] + (1 - beta2) * grad**2
        w[: max(decayed - part.start, 0)] *= 1 - lr * weight_decay
        w -= lr / correction1 * m / (np.sqrt(v / correction2) + eps)
        if rounded_N is not None:
            rounded_N[part] = w

    over_rows(block, master_N)
