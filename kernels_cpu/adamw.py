"""AdamW in one pass: unscaling, clipping, moments, decay and the 16-bit copy. Memory limits it."""

import math

import numpy as np

from kernels_cpu._support.rows import flat_block_count, starts_in
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, if_less, lane_numbers, load, sqrt, store


@kernel
def _adamw_update(
    worker: int, master_N: Array, rounded_N: Array, m_N: Array, v_N: Array, grads_N: Array,
    grad_scale: float, beta1: float, rest1: float, beta2: float, rest2: float, eps: float,
    rate: float, decayed: int, kept: float,
) -> None:  # fmt: skip
    for block in tasks(worker, flat_block_count(len(master_N))):
        for n in starts_in(block, len(master_N)):
            grad = load(grads_N, n) * grad_scale
            m = beta1 * load(m_N, n) + rest1 * grad
            v = beta2 * load(v_N, n) + rest2 * grad * grad
            decay = if_less(lane_numbers(), min(max(decayed - n, 0), LANES), kept, 1.0)
            weight = load(master_N, n) * decay - rate * m / (sqrt(v) + eps)
            store(m_N, n, m)
            store(v_N, n, v)
            store(master_N, n, weight)
            if len(rounded_N):
                store(rounded_N, n, weight)


def adamw_update(
    master_N: Array, rounded_N: Array | None, m_N: Array, v_N: Array, grads_N: Array,
    lr_1: Array, plan_3: Array,
    *, decayed: int, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    lr, (grad_scale, correction1, correction2) = lr_1.item(), plan_3.tolist()
    if grad_scale == 0:
        return
    root = math.sqrt(correction2)  # both bias corrections move into the rate and into eps
    _adamw_update(
        master_N, or_nothing(rounded_N, np.uint16), m_N, v_N, grads_N, grad_scale,
        beta1, 1 - beta1, beta2, 1 - beta2, eps * root, lr * root / correction1,
        decayed, 1 - lr * weight_decay,
    )  # fmt: skip
