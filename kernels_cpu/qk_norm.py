"""RMSNorm over each head's query and key in packed QKV, and then any rotary positions."""

import math

import numpy as np

from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.rows import block_count, partial_sums, rows_of, sum_rows
from kernels_cpu._support.threads import (
    Array,
    kernel,
    or_nothing,
    scratch,
    tasks,
    thread_of,
    workspace,
)
from kernels_cpu._support.vectors import LANES, full, lane_sum, load, store
from kernels_cpu.rotary import position_of, turn


@inlined
def _rstd(x_D: Array, eps: float) -> np.float32:
    squares = full(0.0)
    for d in range(0, len(x_D), LANES):
        squares += load(x_D, d) * load(x_D, d)
    return np.float32(1) / math.sqrt(lane_sum(squares) / np.float32(len(x_D)) + eps)


@kernel
def _qk_norm_forward(
    worker: int, out_BT3HD: Array, qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array,
    turns_2SR: Array, positions_BT: Array, eps: float,
) -> None:  # fmt: skip
    B, T, sets, H, D = qkv_BT3HD.shape
    for block in tasks(worker, block_count(B * T, sets * H * D)):
        for n in rows_of(block, B * T, sets * H * D):
            x_3HD, out_3HD = qkv_BT3HD[n // T, n % T], out_BT3HD[n // T, n % T]
            position = position_of(n, T, positions_BT)
            for h in range(H):
                for which in range(sets - 1):
                    x_D, out_D = x_3HD[which, h], out_3HD[which, h]
                    weight_D, rstd = q_weight_D if which < sets - 2 else k_weight_D, _rstd(x_D, eps)
                    for d in range(0, D, LANES):
                        store(out_D, d, load(x_D, d) * rstd * load(weight_D, d))
                for d in range(0, D, LANES):
                    store(out_3HD[sets - 1, h], d, load(x_3HD[sets - 1, h], d))
            for h in range(H if len(turns_2SR) else 0):
                for which in range(sets - 1):
                    turn(out_3HD[which, h], out_3HD[which, h], turns_2SR, position, 1.0)


@kernel
def _qk_norm_backward(
    worker: int, dqkv_BT3HD: Array, dweights_P2D: Array, qkv_BT3HD: Array, q_weight_D: Array,
    k_weight_D: Array, turns_2SR: Array, positions_BT: Array, eps: float,
    all_heads: Array,
) -> None:  # fmt: skip
    B, T, sets, H, D = qkv_BT3HD.shape
    douts_HD = all_heads[thread_of(worker)]  # in fp32, so that turning them back rounds nothing
    for block in tasks(worker, block_count(B * T, sets * H * D)):
        for d in range(0, D, LANES):
            store(dweights_P2D[block, 0], d, full(0.0))
            store(dweights_P2D[block, 1], d, full(0.0))
        for n in rows_of(block, B * T, sets * H * D):
            x_3HD, grad_3HD = qkv_BT3HD[n // T, n % T], dqkv_BT3HD[n // T, n % T]
            position = position_of(n, T, positions_BT)
            for which in range(sets - 1):
                for h in range(H):
                    for d in range(0, D, LANES):
                        store(douts_HD[h], d, load(grad_3HD[which, h], d))
                    if len(turns_2SR):
                        turn(douts_HD[h], grad_3HD[which, h], turns_2SR, position, -1.0)
                weight_D = q_weight_D if which < sets - 2 else k_weight_D
                dweight_D = dweights_P2D[block, 0 if which < sets - 2 else 1]
                for h in range(H):
                    x_D, grad_D = x_3HD[which, h], grad_3HD[which, h]
                    rstd, alongs = _rstd(x_D, eps), full(0.0)
                    for d in range(0, D, LANES):
                        dweight = load(douts_HD[h], d) * load(x_D, d) * rstd
                        store(dweight_D, d, load(dweight_D, d) + dweight)
                        alongs += dweight * load(weight_D, d)
                    # dx = rstd * (dnormed - normed * mean(dnormed * normed))
                    along = lane_sum(alongs) * rstd / np.float32(D)
                    for d in range(0, D, LANES):
                        dnormed = load(douts_HD[h], d) * load(weight_D, d)
                        store(grad_D, d, (dnormed - load(x_D, d) * along) * rstd)


def qk_norm_forward(
    out_BT3HD: Array, qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array, *, eps: float,
    turns_2SR: Array | None = None, positions_BT: Array | None = None,
) -> None:  # fmt: skip
    _qk_norm_forward(
        out_BT3HD, qkv_BT3HD, q_weight_D, k_weight_D, or_nothing(turns_2SR, np.float32, 3),
        or_nothing(positions_BT, np.int32, 2), eps,
    )  # fmt: skip


def qk_norm_backward(
    dqkv_BT3HD: Array, dq_weight_D: Array | None, dk_weight_D: Array | None,
    qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array, *, eps: float, accumulate: bool,
    turns_2SR: Array | None = None, positions_BT: Array | None = None,
) -> None:  # fmt: skip
    B, T, _, H, D = qkv_BT3HD.shape
    blocks = len(partial_sums("partials", qkv_BT3HD.reshape(B * T, -1), None))
    partials_P2D = scratch("partials", np.float32, blocks, 2, D)
    _qk_norm_backward(
        dqkv_BT3HD, partials_P2D, qkv_BT3HD, q_weight_D, k_weight_D,
        or_nothing(turns_2SR, np.float32, 3),
        or_nothing(positions_BT, np.int32, 2), eps, workspace("rows", np.float32, H, D),
    )  # fmt: skip
    sum_rows(dq_weight_D, partials_P2D[:, 0], accumulate)
    sum_rows(dk_weight_D, partials_P2D[:, 1], accumulate)
