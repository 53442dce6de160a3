"""Rotary positions: element i of a query or key pairs with element i + R, and the pair is turned.

(a, b) becomes (a * cos - b * sin, b * cos + a * sin). Elements from 2R on stay as they are.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows


def rotary(
    qkv_BT3HD: Array, turns_2SR: Array, *, backward: bool = False, positions_BT: Array | None = None
) -> None:
    """Turn queries and keys in place, by the cosines and sines of their positions in `turns_2SR`.

    Any `positions_BT` take the place of 0, 1, 2..., and the caller keeps them inside the table.
    `backward` turns the other way, which takes gradients back through the rotation.
    """
    _turn(qkv_BT3HD[:, :, :-1], turns_2SR, positions_BT, backward)


def rotate_heads(
    x_BTHD: Array, turns_2SR: Array, *, backward: bool = False, positions_BT: Array | None = None
) -> None:
    """`rotary`, on heads that are all to be turned."""
    _turn(x_BTHD[:, :, None], turns_2SR, positions_BT, backward)


def _turn(x_BTGHD: Array, turns_2SR: Array, positions_BT: Array | None, backward: bool) -> None:
    R = turns_2SR.shape[2]
    if x_BTGHD.shape[-1] < 2 * R:
        raise ValueError(f"{R} pairs do not fit a head of {x_BTGHD.shape[-1]}")
    if positions_BT is None:
        positions_BT = np.arange(x_BTGHD.shape[1])[None]
    cos_BT11R, sin_BT11R = turns_2SR[:, positions_BT, None, None]
    sin_BT11R = -sin_BT11R if backward else sin_BT11R

    def block(times: slice) -> None:
        cos, sin = cos_BT11R[:, times], sin_BT11R[:, times]
        a, b = x_BTGHD[:, times, ..., :R], x_BTGHD[:, times, ..., R : 2 * R]
        a[...], b[...] = a * cos - b * sin, b * cos + a * sin

    over_rows(block, x_BTGHD.swapaxes(0, 1))
