"""Token plus position embedding. In backward each task owns some columns, so none collide."""

import numpy as np

from kernels_cpu._support.dropout import dropped, threshold_for
from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, full, load, store
from kernels_cpu.rotary import position_of

_COLUMNS_IN_A_TASK = 4 * LANES


@kernel
def _embedding_forward(
    worker: int, out_NC: Array, tokens_BT: Array, wte_VC: Array, mean_row_C: Array, wpe_SC: Array,
    positions_BT: Array, seeds_B: Array, threshold: int,
) -> None:  # fmt: skip
    (N, C), T = out_NC.shape, tokens_BT.shape[1]
    for block in tasks(worker, block_count(N, C)):
        for n in rows_of(block, N, C):
            token, position = tokens_BT[n // T, n % T], position_of(n, T, positions_BT)
            for c in range(0, C, LANES):
                x = full(0.0)
                if 0 <= token < len(wte_VC):
                    x = load(wte_VC[token], c)
                    if len(mean_row_C):
                        x += load(mean_row_C, c)
                if 0 <= position < len(wpe_SC):
                    x += load(wpe_SC[position], c)
                store(out_NC[n], c, dropped(x, seeds_B, n, N, c, threshold))


@kernel
def _embedding_backward(worker: int, dwte_VC: Array, dout_NC: Array, tokens_N: Array) -> None:
    N, C = dout_NC.shape
    for task in tasks(worker, -(-C // _COLUMNS_IN_A_TASK)):
        for n in range(N):
            if 0 <= tokens_N[n] < len(dwte_VC):
                row_C = dwte_VC[tokens_N[n]]
                for c in range(
                    task * _COLUMNS_IN_A_TASK, min((task + 1) * _COLUMNS_IN_A_TASK, C), LANES
                ):
                    store(row_C, c, load(row_C, c) + load(dout_NC[n], c))


def embedding_forward(
    out_NC: Array, tokens_BT: Array, wte_VC: Array, wpe_SC: Array | None,
    *, mean_row_C: Array | None = None,
    positions_BT: Array | None = None, dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    _embedding_forward(
        out_NC, tokens_BT, wte_VC, or_nothing(mean_row_C, np.float32),
        or_nothing(wpe_SC, wte_VC.dtype, 2),
        or_nothing(positions_BT, np.int32, 2), or_nothing(seeds_B, np.int32),
        threshold_for(seeds_B, dropout),
    )  # fmt: skip


def embedding_backward(dwte_VC: Array, dout_NC: Array, tokens_BT: Array) -> None:
    _embedding_backward(dwte_VC, dout_NC, tokens_BT.reshape(-1))
