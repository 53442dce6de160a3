"""LAMB on one tensor, or on one rank's part of it, with the arithmetic of DeepSpeed's FusedLamb.

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2
    u = m / (sqrt(v) + eps) + weight_decay * w
    w = w - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * ratio * u,  ratio = |w| / |u| within [0.01, 10]

The ratio needs whole norms, so there are two passes, between which ranks add up their partial sums.
The second computes u again, which takes no more traffic than storing it. Memory limits both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel


@kernel
def _lamb_moments(
    squares: tl.tensor, m: tl.tensor, v: tl.tensor, grads: tl.tensor, master: tl.tensor,
    plan: tl.tensor, count: tl.tensor,
    beta1: tl.tensor, rest1: tl.tensor, beta2: tl.tensor, rest2: tl.tensor,
    eps: tl.tensor, weight_decay: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    grad_scale = tl.load(plan)
    blocks = tl.where(grad_scale != 0.0, tl.cdiv(tl.cast(count, tl.int64), BLOCK), 0)
    w_squares = tl.zeros([BLOCK], tl.float32)
    u_squares = tl.zeros([BLOCK], tl.float32)
    for block in range(program, blocks, programs):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = at < count
        g = tl.load(grads + at, mask, other=0.0) * grad_scale
        mean = beta1 * tl.load(m + at, mask, other=0.0) + rest1 * g
        square = beta2 * tl.load(v + at, mask, other=0.0) + rest2 * g * g
        w = tl.load(master + at, mask, other=0.0)
        tl.store(m + at, mean, mask)
        tl.store(v + at, square, mask)
        u = mean / (tl.sqrt(square) + eps) + weight_decay * w
        w_squares += w * w
        u_squares += u * u
    tl.store(squares + program, tl.sum(w_squares))
    tl.store(squares + programs + program, tl.sum(u_squares))


@kernel
def _lamb_update(
    master: tl.tensor, rounded: tl.tensor, m: tl.tensor, v: tl.tensor, squares: tl.tensor,
    lr: tl.tensor, plan: tl.tensor, count: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor,
    P: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(plan) != 0.0:
        parts = tl.arange(0, BLOCK_P)
        w_norm = tl.sqrt_rn(tl.sum(tl.load(squares + parts, parts < P, other=0.0)))
        u_norm = tl.sqrt_rn(tl.sum(tl.load(squares + P + parts, parts < P, other=0.0)))
        ratio = tl.minimum(tl.maximum(w_norm / u_norm, 0.01), 10.0)
        ratio = tl.where((w_norm > 0.0) & (u_norm > 0.0), ratio, 1.0)
        rate = tl.load(lr) * tl.sqrt_rn(tl.load(plan + 2)) / tl.load(plan + 1) * ratio

        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = at < count
        w = tl.load(master + at, mask)
        u = tl.load(m + at, mask) / (tl.sqrt(tl.load(v + at, mask)) + eps) + weight_decay * w
        w -= rate * u
        tl.store(master + at, w, mask)
        if rounded is not None:
            tl.store(rounded + at, w, mask)


def lamb_moments(
    squares_2P: Tensor, m_N: Tensor, v_N: Tensor, grads_N: Tensor, master_N: Tensor, plan_3: Tensor,
    *, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the moments in place, unless the plan skips the update.

    Overwrites the rows of `squares_2P` with numbers that add up to |w|^2 and to |u|^2.
    """
    sizes = Sizes().check(
        torch.float32, squares_2P=squares_2P, m_N=m_N, v_N=v_N, grads_N=grads_N, master_N=master_N,
        plan_3=plan_3,
    )  # fmt: skip
    _lamb_moments[(sizes["P"],)](
        squares_2P, m_N, v_N, grads_N, master_N, plan_3, sizes["N"],
        float(beta1), 1.0 - beta1, float(beta2), 1.0 - beta2, float(eps), float(weight_decay),
        **tiles.choose("lamb_moments"),
    )  # fmt: skip


def lamb_update(
    master_N: Tensor, rounded_N: Tensor | None, m_N: Tensor, v_N: Tensor, squares_2P: Tensor,
    lr_1: Tensor, plan_3: Tensor, *, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the weights in place, and overwrite `rounded_N` with them, unless the plan skips.

    `squares_2P` is that of `lamb_moments`, summed over all the parts of the tensor.
    """
    sizes = Sizes().check(
        torch.float32, master_N=master_N, m_N=m_N, v_N=v_N, squares_2P=squares_2P, lr_1=lr_1,
        plan_3=plan_3,
    )  # fmt: skip
    if rounded_N is not None:
        sizes.check(rounded_N.dtype, rounded_N=rounded_N)
    tile = tiles.choose("lamb_update")
    _lamb_update[(triton.cdiv(sizes["N"], tile["BLOCK"]),)](
        master_N, rounded_N, m_N, v_N, squares_2P, lr_1, plan_3, sizes["N"],
        float(eps), float(weight_decay), sizes["P"], triton.next_power_of_2(sizes["P"]), **tile,
    )  # fmt: skip
