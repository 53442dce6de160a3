"""LAMB on one tensor, or on one rank's part of it, with the arithmetic of DeepSpeed's FusedLamb.

m = beta1 * m + (1 - beta1) * g
v = beta2 * v + (1 - beta2) * g^2
u = m / (sqrt(v) + eps) + weight_decay * w
w = w - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * ratio * u,  ratio = |w| / |u| within [0.01, 10]
"""

import math

import numpy as np

from kernels_ref._support.blocks import Array, over_rows

_LEAST_RATIO, _MOST_RATIO = 0.01, 10.0


def _direction(w: Array, m: Array, v: Array, eps: float, weight_decay: float) -> Array:
    return np.asarray(m / (np.sqrt(v) + eps) + weight_decay * w)


def lamb_moments(
    squares_2P: Array, m_N: Array, v_N: Array, grads_N: Array, master_N: Array, plan_3: Array,
    *, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the moments in place, unless the plan skips the update.

    Overwrites the rows of `squares_2P` with numbers that add up to |w|^2 and to |u|^2.
    """
    squares_2P[...] = 0
    if (grad_scale := plan_3[0].item()) == 0:
        return

    def block(part: slice) -> tuple[float, float]:
        w, grad = master_N[part], grads_N[part] * grad_scale
        m_N[part] = m = beta1 * m_N[part] + (1 - beta1) * grad
        v_N[part] = v = beta2 * v_N[part] + (1 - beta2) * grad**2
        u = _direction(w, m, v, eps, weight_decay)
        return float(np.dot(w, w)), float(np.dot(u, u))

    squares_2P[:, 0] = np.sum(over_rows(block, master_N), 0)


def lamb_update(
    master_N: Array, rounded_N: Array | None, m_N: Array, v_N: Array, squares_2P: Array,
    lr_1: Array, plan_3: Array, *, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the weights in place, and overwrite `rounded_N` with them, unless the plan skips.

    `squares_2P` is that of `lamb_moments`, summed over all the parts of the tensor.
    """
    grad_scale, correction1, correction2 = plan_3.tolist()
    if grad_scale == 0:
        return
    w_norm, u_norm = np.sqrt(squares_2P.sum(1, dtype=np.float64)).tolist()
    ratio = min(max(w_norm / u_norm, _LEAST_RATIO), _MOST_RATIO) if w_norm and u_norm else 1.0
    rate = lr_1.item() * math.sqrt(correction2) / correction1 * ratio

    def block(part: slice) -> None:
        w = master_N[part]
        w -= rate * _direction(w, m_N[part], v_N[part], eps, weight_decay)
        if rounded_N is not None:
            rounded_N[part] = w

    over_rows(block, master_N)
