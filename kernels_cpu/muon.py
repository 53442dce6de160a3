"""Muon: momentum, orthogonalised by Newton-Schulz steps. The twin has the formulas."""

import math

import numpy as np

import kernels_ref
from kernels_cpu._support.product import product
from kernels_cpu._support.rows import flat_block_count, starts_in
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, full, lane_sum, load, store
from kernels_cpu.linear import is_left_to_blas


@kernel
def _muon_direction(
    worker: int, direction_N: Array, m_N: Array, grads_N: Array, beta: float, grad_scale: float
) -> None:
    for block in tasks(worker, flat_block_count(len(m_N))):
        for n in starts_in(block, len(m_N)):
            new = load(grads_N, n) * grad_scale
            m = beta * load(m_N, n) + new
            store(m_N, n, m)
            store(direction_N, n, beta * m + new)


@kernel
def _normalize_matrices(worker: int, out_KRC: Array, x_KRC: Array, eps: float) -> None:
    K, R, C = x_KRC.shape
    for k in tasks(worker, K):
        total = 0.0
        for r in range(R):
            squares = full(0.0)
            for c in range(0, C, LANES):
                squares += load(x_KRC[k, r], c) * load(x_KRC[k, r], c)
            total += lane_sum(squares)
        factor = np.float32(1 / max(math.sqrt(total), eps))
        for r in range(R):
            for c in range(0, C, LANES):
                store(out_KRC[k, r], c, load(x_KRC[k, r], c) * factor)


@kernel
def _muon_update(
    worker: int, master_N: Array, rounded_N: Array, direction_N: Array, kept: float, rate: float
) -> None:
    for block in tasks(worker, flat_block_count(len(master_N))):
        for n in starts_in(block, len(master_N)):
            weight = load(master_N, n) * kept - rate * load(direction_N, n)
            store(master_N, n, weight)
            if len(rounded_N):
                store(rounded_N, n, weight)


def muon_direction(
    direction_N: Array, m_N: Array, grads_N: Array, plan_3: Array, *, beta: float
) -> None:
    if (grad_scale := plan_3.item(0)) != 0:
        _muon_direction(direction_N, m_N, grads_N, beta, (1 - beta) * grad_scale)


def normalize_matrices(out_KRC: Array, x_KRC: Array, *, eps: float) -> None:
    _normalize_matrices(out_KRC, x_KRC, eps)


def newton_schulz_step(
    out_KRC: Array, x_KRC: Array, work_2KSS: Array, *, a: float, b: float, c: float
) -> None:
    if is_left_to_blas(x_KRC):
        kernels_ref.newton_schulz_step(out_KRC, x_KRC, work_2KSS, a=a, b=b, c=c)
        return
    is_wide, (gram, bracket) = x_KRC.shape[1] <= x_KRC.shape[2], work_2KSS
    wide = x_KRC if is_wide else x_KRC.mT
    product(gram, wide, wide.mT)
    product(bracket, gram, gram, scale=c, beta=b, other_GMN=gram)
    left, right = (bracket, x_KRC) if is_wide else (x_KRC, bracket)
    product(out_KRC, left, right, beta=a, other_GMN=x_KRC)


def muon_update(
    master_N: Array, rounded_N: Array | None, direction_N: Array, lr_1: Array, plan_3: Array,
    *, scale: float, weight_decay: float,
) -> None:  # fmt: skip
    if plan_3.item(0) != 0:
        lr, rounded_N = lr_1.item(), or_nothing(rounded_N, np.uint16)
        _muon_update(master_N, rounded_N, direction_N, 1 - lr * weight_decay, lr * scale)
