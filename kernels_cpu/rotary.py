"""Rotary positions: element i of a query or key is turned together with element i + R."""

import numpy as np

from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, load, store


@inlined
def position_of(n: int, T: int, positions_BT: Array) -> int:
    return int(positions_BT[n // T, n % T]) if len(positions_BT) else n % T


@inlined
def turn(out_D: Array, x_D: Array, turns_2SR: Array, position: int, sign: float) -> None:
    """Write the turned pairs of one head. `out_D` may be `x_D`."""
    R = turns_2SR.shape[2]
    for r in range(0, R, LANES):
        cos, sin = load(turns_2SR[0, position], r), load(turns_2SR[1, position], r) * sign
        a, b = load(x_D[:R], r), load(x_D[R : 2 * R], r)
        store(out_D[:R], r, a * cos - b * sin)
        store(out_D[R : 2 * R], r, b * cos + a * sin)


@kernel
def _rotary(
    worker: int, qkv_BT3HD: Array, turns_2SR: Array, positions_BT: Array, sign: float
) -> None:
    B, T, sets, H, D = qkv_BT3HD.shape
    for block in tasks(worker, block_count(B * T, sets * H * D)):
        for n in rows_of(block, B * T, sets * H * D):
            position, token_3HD = position_of(n, T, positions_BT), qkv_BT3HD[n // T, n % T]
            for which in range(sets - 1):  # all but the values
                for h in range(H):
                    turn(token_3HD[which, h], token_3HD[which, h], turns_2SR, position, sign)


def rotary(
    qkv_BT3HD: Array, turns_2SR: Array, *, backward: bool = False, positions_BT: Array | None = None
) -> None:
    _rotary(qkv_BT3HD, turns_2SR, or_nothing(positions_BT, np.int32, 2), -1.0 if backward else 1.0)
