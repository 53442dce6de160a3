"""Rotary positions: element i of a query or key pairs with element i + R, and the pair is turned.

(a, b) becomes (a * cos - b * sin, b * cos + a * sin). Elements from 2R on stay as they are.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows

__all__ = ["rotary"]


def rotary(
    qkv_BT3HD: Array, turns_2SR: Array, start_1: Array | None = None,
    *, backward: bool = False, positions_BT: Array | None = None,
) -> None:  # fmt: skip
    """Turn queries and keys in place, by the cosines and sines of their positions in `turns_2SR`.

    Positions count from `start_1`, and the caller keeps them inside the table. `backward` turns
    the other way, which takes gradients back through the rotation. Any `positions_BT` take the
    place of 0, 1, 2...
    """
    T = qkv_BT3HD.shape[1]
    start, R = 0 if start_1 is None else start_1.item(), turns_2SR.shape[2]
    if qkv_BT3HD.shape[-1] < 2 * R:
        raise ValueError(f"{R} pairs do not fit a head of {qkv_BT3HD.shape[-1]}")
    if positions_BT is None:
        positions_BT = np.arange(T)[None]
    cos_BT11R, sin_BT11R = turns_2SR[:, start + positions_BT, None, None]
    sin_BT11R = -sin_BT11R if backward else sin_BT11R

    def block(times: slice) -> None:
        cos, sin = cos_BT11R[:, times], sin_BT11R[:, times]
        a, b = qkv_BT3HD[:, times, :-1, :, :R], qkv_BT3HD[:, times, :-1, :, R : 2 * R]
        a[...], b[...] = a * cos - b * sin, b * cos + a * sin

    over_rows(block, qkv_BT3HD.swapaxes(0, 1))
