"""Muon: momentum, whose direction is made nearly orthogonal before it updates a matrix.

The formulas are in `kernels_ref/muon.py`. The matrix products are the vendor's BLAS, on a batch of
matrices at once. Memory limits the other kernels, so each makes one pass, and the norm two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel, scratch

_PARTIAL_SUMS = 32  # the programs that share the norm of one matrix


@kernel
def _muon_direction(
    direction: tl.tensor, m: tl.tensor, grads: tl.tensor, plan: tl.tensor, count: tl.tensor,
    beta: tl.tensor, rest: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    grad_scale = tl.load(plan)
    if grad_scale != 0.0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = at < count
        new = tl.load(grads + at, mask) * grad_scale * rest
        mean = beta * tl.load(m + at, mask) + new
        tl.store(m + at, mean, mask)
        tl.store(direction + at, beta * mean + new, mask)


@kernel
def _matrix_squares(
    partials: tl.tensor, x: tl.tensor, count: tl.tensor, P: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """P programs share each matrix of `count` elements, and each sums the squares of its blocks."""
    program = tl.program_id(0)
    x += (program // P).to(tl.int64) * count
    squares = tl.zeros([BLOCK], tl.float32)
    for block in range(program % P, tl.cdiv(tl.cast(count, tl.int64), BLOCK), P):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + at, at < count, other=0.0).to(tl.float32)
        squares += values * values
    tl.store(partials + program, tl.sum(squares))


@kernel
def _normalize_matrices(
    out: tl.tensor, x: tl.tensor, partials: tl.tensor, count: tl.tensor, blocks: tl.tensor,
    eps: tl.tensor, P: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    block = (tl.program_id(0) % blocks).to(tl.int64)
    norm = tl.sqrt_rn(tl.sum(tl.load(partials + matrix * P + tl.arange(0, P))))
    at = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + matrix * count + at, at < count).to(tl.float32)
    tl.store(out + matrix * count + at, values / tl.maximum(norm, eps), at < count)


@kernel
def _muon_update(
    master: tl.tensor, rounded: tl.tensor, direction: tl.tensor, lr: tl.tensor, plan: tl.tensor,
    count: tl.tensor, scale: tl.tensor, weight_decay: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(plan) != 0.0:
        rate = tl.load(lr)
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = at < count
        w = tl.load(master + at, mask) * (1.0 - rate * weight_decay)
        w -= rate * scale * tl.load(direction + at, mask).to(tl.float32)
        tl.store(master + at, w, mask)
        if rounded is not None:
            tl.store(rounded + at, w, mask)


def muon_direction(
    direction_N: Tensor, m_N: Tensor, grads_N: Tensor, plan_3: Tensor, *, beta: float
) -> None:
    """Update the momentum in place, and overwrite `direction_N`, unless the plan skips."""
    sizes = Sizes().check(torch.float32, m_N=m_N, grads_N=grads_N, plan_3=plan_3)
    sizes.check(direction_N.dtype, direction_N=direction_N)
    tile = tiles.choose("muon_direction")
    _muon_direction[(triton.cdiv(sizes["N"], tile["BLOCK"]),)](
        direction_N, m_N, grads_N, plan_3, sizes["N"], float(beta), 1.0 - beta, **tile
    )


def normalize_matrices(out_KRC: Tensor, x_KRC: Tensor, *, eps: float) -> None:
    """Overwrite `out_KRC` with each of the K matrices over its Frobenius norm, or over `eps`."""
    sizes = Sizes().check(x_KRC.dtype, out_KRC=out_KRC, x_KRC=x_KRC)
    K, P, count = sizes["K"], _PARTIAL_SUMS, sizes["R"] * sizes["C"]
    partials_KP = scratch("squares of matrices", K, P)
    _matrix_squares[(K * P,)](partials_KP, x_KRC, count, P, **tiles.choose("matrix_squares"))
    tile = tiles.choose("normalize_matrices")
    blocks = triton.cdiv(count, tile["BLOCK"])
    _normalize_matrices[(K * blocks,)](
        out_KRC, x_KRC, partials_KP, count, blocks, float(eps), P, **tile
    )


def newton_schulz_step(
    out_KRC: Tensor, x_KRC: Tensor, work_2KSS: Tensor, *, a: float, b: float, c: float
) -> None:
    """Overwrite `out_KRC` with a * X + (b * A + c * A @ A) @ X, where A = X @ X.T.

    A tall X gives the same result with A = X.T @ X on its other side. That way A is the smaller
    square, of side S = min(R, C). `work_2KSS` is overwritten with A and with the bracket.
    """
    sizes = Sizes().check(x_KRC.dtype, out_KRC=out_KRC, x_KRC=x_KRC, work_2KSS=work_2KSS)
    if sizes["S"] != min(sizes["R"], sizes["C"]):
        raise ValueError(f"work_2KSS must hold squares of side {min(sizes['R'], sizes['C'])}")
    gram_KSS, bracket_KSS = work_2KSS
    is_wide = sizes["R"] <= sizes["C"]
    wide = x_KRC if is_wide else x_KRC.mT
    torch.bmm(wide, wide.mT, out=gram_KSS)
    torch.baddbmm(gram_KSS, gram_KSS, gram_KSS, beta=b, alpha=c, out=bracket_KSS)
    if is_wide:
        torch.baddbmm(x_KRC, bracket_KSS, x_KRC, beta=a, out=out_KRC)
    else:
        torch.baddbmm(x_KRC, x_KRC, bracket_KSS, beta=a, out=out_KRC)


def muon_update(
    master_N: Tensor, rounded_N: Tensor | None, direction_N: Tensor, lr_1: Tensor, plan_3: Tensor,
    *, scale: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the weights in place, and overwrite `rounded_N` with them, unless the plan skips."""
    sizes = Sizes().check(torch.float32, master_N=master_N, lr_1=lr_1, plan_3=plan_3)
    sizes.check(direction_N.dtype, direction_N=direction_N)
    if rounded_N is not None:
        sizes.check(rounded_N.dtype, rounded_N=rounded_N)
    tile = tiles.choose("muon_update")
    _muon_update[(triton.cdiv(sizes["N"], tile["BLOCK"]),)](
        master_N, rounded_N, direction_N, lr_1, plan_3, sizes["N"],
        float(scale), float(weight_decay), **tile,
    )  # fmt: skip
