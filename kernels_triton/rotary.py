"""Rotary positions: element i of a query or key pairs with element i + R, and the pair is turned.

(a, b) becomes (a * cos - b * sin, b * cos + a * sin). Elements from 2R on stay as they are. It
works in place on packed QKV, and reads cosines and sines from an fp32 table. Memory limits it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel


@kernel
def _rotary(
    qkv: tl.tensor, turns: tl.tensor, positions: tl.tensor,
    T: tl.tensor, S: tl.tensor,
    H: tl.constexpr, TURNED: tl.constexpr, D: tl.constexpr, R: tl.constexpr,
    BACKWARD: tl.constexpr, HEADS: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    position = token % T
    if positions is not None:
        position = tl.load(positions + token)
    pairs = tl.arange(0, BLOCK_R)[None, :]
    known = (pairs < R) & (position >= 0) & (position < S)
    cos = tl.load(turns + position * R + pairs, known, other=1.0)
    sin = tl.load(turns + (S + position) * R + pairs, known, other=0.0)
    if BACKWARD:
        sin = -sin

    # Of a token's H heads, the first are turned: in packed QKV, all but the values.
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    mask = (heads < TURNED) & (pairs < R)
    first = qkv + token.to(tl.int64) * (H * D) + heads * D + pairs
    a = tl.load(first, mask).to(tl.float32)
    b = tl.load(first + R, mask).to(tl.float32)
    tl.debug_barrier()  # in a small tile several warps hold a pair, and all must read it first
    tl.store(first, a * cos - b * sin, mask)
    tl.store(first + R, b * cos + a * sin, mask)


def _launch(
    x_BTHD: Tensor, turned: int, turns_2SR: Tensor,
    positions_BT: Tensor | None, backward: bool,
) -> None:  # fmt: skip
    sizes = Sizes().check(x_BTHD.dtype, x_BTHD=x_BTHD).check(torch.float32, turns_2SR=turns_2SR)
    sizes.check(torch.int32, positions_BT=positions_BT)
    B, T, H, D, S, R = (sizes[axis] for axis in "BTHDSR")
    if 2 * R > D:
        raise ValueError(f"{R} pairs do not fit a head of {D}")
    tile, block = tiles.choose("rotary"), triton.next_power_of_2(R)
    heads = min(max(tile.pop("BLOCK") // block, 1), triton.next_power_of_2(turned))
    _rotary[B * T, triton.cdiv(turned, heads)](
        x_BTHD, turns_2SR, positions_BT, T, S, H, turned, D, R, backward, heads, block,
        **tile,
    )  # fmt: skip


def rotary(
    qkv_BT3HD: Tensor,
    turns_2SR: Tensor,
    *,
    backward: bool = False,
    positions_BT: Tensor | None = None,
) -> None:
    """Turn queries and keys in place, by the cosines and sines of their positions in `turns_2SR`.

    Any `positions_BT` take the place of 0, 1, 2..., and the caller keeps them inside the table.
    `backward` turns the other way, which takes gradients back through the rotation.
    """
    sizes = Sizes().with_packed(qkv_BT3HD).check(qkv_BT3HD.dtype, qkv_BT3HD=qkv_BT3HD)
    turned = (sizes["G"] + 1) * sizes["H"]
    _launch(qkv_BT3HD.flatten(2, 3), turned, turns_2SR, positions_BT, backward)


def rotate_heads(
    x_BTHD: Tensor, turns_2SR: Tensor, *, backward: bool = False, positions_BT: Tensor | None = None
) -> None:
    """`rotary`, on heads that are all to be turned."""
    _launch(x_BTHD, x_BTHD.shape[-2], turns_2SR, positions_BT, backward)
