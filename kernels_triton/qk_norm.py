"""RMSNorm over each head's query and key in packed QKV, and then any rotary positions.

    out = rotate(x * rstd * weight),  rstd = 1 / sqrt(mean(x^2) + eps)

All queries share one weight, and all keys another. The values pass through unchanged. The kernels
see QKV as a matrix with one row for each head of each token. They hold a row as its two halves,
`a` and `b`, because rotary positions pair element i of one with element i of the other. Where only
a part of each head is rotated, that is left to `rotary`, in a launch of its own.

Backward needs the input, and computes `rstd` again. Memory limits both.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel, scratch, take_programs
from kernels_triton._support.sum_rows import sum_rows
from kernels_triton.rotary import rotary


@triton.jit
def _heads(
    block: tl.tensor, count: tl.tensor, H: tl.constexpr, G: tl.constexpr, HEADS: tl.constexpr
) -> tl.tensor:
    """A block of heads: their rows, their tokens, and which exist, are queries and are keys."""
    PER_TOKEN: tl.constexpr = (G + 2) * H
    first, offsets = tl.cast(block, tl.int64) * HEADS, tl.arange(0, HEADS)[:, None]
    within = (first % PER_TOKEN).to(tl.int32) + offsets
    tokens = (first // PER_TOKEN).to(tl.int32) + within // PER_TOKEN
    which_set, exists = within % PER_TOKEN // H, first + offsets < count
    return first + offsets, tokens, exists, exists & (which_set < G), exists & (which_set == G)


@triton.jit
def _load_halves(
    row: tl.tensor, wanted: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    HALF: tl.constexpr = (D + 1) // 2
    d = tl.arange(0, BLOCK)[None, :]
    a = tl.load(row + d, wanted & (d < HALF), other=0.0)
    b = tl.load(row + HALF + d, wanted & (d < D - HALF), other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _store_halves(
    row: tl.tensor, a: tl.tensor, b: tl.tensor, wanted: tl.tensor, D: tl.constexpr
) -> None:
    HALF: tl.constexpr = (D + 1) // 2
    d = tl.arange(0, a.shape[1])[None, :]
    tl.store(row + d, a, wanted & (d < HALF))
    tl.store(row + HALF + d, b, wanted & (d < D - HALF))


@triton.jit
def _weights(
    q_weight: tl.tensor, k_weight: tl.tensor, is_query: tl.tensor, D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q_a, q_b = _load_halves(q_weight, True, D, BLOCK)
    k_a, k_b = _load_halves(k_weight, True, D, BLOCK)
    return tl.where(is_query, q_a, k_a), tl.where(is_query, q_b, k_b)


@triton.jit
def _cos_and_sin(
    turns: tl.tensor, positions: tl.tensor, tokens: tl.tensor,
    is_turned: tl.tensor, T: tl.tensor, S: tl.tensor, R: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each head's angles. A head that is not turned gets those of no turn."""
    position = tokens % T
    if positions is not None:
        position = tl.load(positions + tokens, is_turned, other=0)
    pairs = tl.arange(0, BLOCK)[None, :]
    known = is_turned & (pairs < R) & (position >= 0) & (position < S)
    cos = tl.load(turns + position * R + pairs, known, other=1.0)
    return cos, tl.load(turns + (S + position) * R + pairs, known, other=0.0)


@kernel
def _qk_norm_forward(
    out: tl.tensor, qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, turns: tl.tensor,
    positions: tl.tensor, count: tl.tensor, eps: tl.tensor, T: tl.tensor,
    S: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:  # fmt: skip
    rows, tokens, exists, is_query, is_key = _heads(tl.program_id(0), count, H, G, HEADS)
    x_a, x_b = _load_halves(qkv + rows * D, exists, D, BLOCK)
    weight_a, weight_b = _weights(q_weight, k_weight, is_query, D, BLOCK)
    rstd = tl.rsqrt(tl.sum(x_a * x_a + x_b * x_b, 1, keep_dims=True) / D + eps)
    a, b, is_normed = x_a * rstd * weight_a, x_b * rstd * weight_b, is_query | is_key
    if turns is not None:
        cos, sin = _cos_and_sin(turns, positions, tokens, is_normed, T, S, D // 2, BLOCK)
        a, b = a * cos - b * sin, b * cos + a * sin
    _store_halves(
        out + rows * D, tl.where(is_normed, a, x_a), tl.where(is_normed, b, x_b), exists, D
    )


@kernel
def _qk_norm_backward(
    dqkv: tl.tensor, partials: tl.tensor, qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    turns: tl.tensor, positions: tl.tensor, count: tl.tensor, eps: tl.tensor, T: tl.tensor,
    S: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    zeros = tl.zeros([HEADS, BLOCK], tl.float32)
    dq_a, dq_b, dk_a, dk_b = zeros, zeros, zeros, zeros  # the halves of the weights' gradients
    for block in range(program, tl.cdiv(count, HEADS), programs):
        rows, tokens, _, is_query, is_key = _heads(block, count, H, G, HEADS)
        is_normed = is_query | is_key  # the values' gradient stays as it is
        a, b = _load_halves(qkv + rows * D, is_normed, D, BLOCK)
        dy_a, dy_b = _load_halves(dqkv + rows * D, is_normed, D, BLOCK)
        if turns is not None:  # the gradient turns the other way
            cos, sin = _cos_and_sin(turns, positions, tokens, is_normed, T, S, D // 2, BLOCK)
            dy_a, dy_b = dy_a * cos + dy_b * sin, dy_b * cos - dy_a * sin
        rstd = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / D + eps)
        a, b = a * rstd, b * rstd

        # dx = rstd * (dnormed - normed * mean(dnormed * normed))
        weight_a, weight_b = _weights(q_weight, k_weight, is_query, D, BLOCK)
        da, db = dy_a * weight_a, dy_b * weight_b
        along = tl.sum(da * a + db * b, 1, keep_dims=True) / D
        # A tile outnumbers the threads, so each element has one owner, which has read it by now.
        _store_halves(
            dqkv + rows * D, rstd * (da - a * along), rstd * (db - b * along), is_normed, D
        )
        if partials is not None:
            dq_a += tl.where(is_query, dy_a * a, 0.0)
            dq_b += tl.where(is_query, dy_b * b, 0.0)
            dk_a += tl.where(is_key, dy_a * a, 0.0)
            dk_b += tl.where(is_key, dy_b * b, 0.0)

    if partials is not None:
        dq, dk = partials + program * D, partials + (programs + program) * D
        _store_halves(dq, tl.sum(dq_a, 0)[None, :], tl.sum(dq_b, 0)[None, :], True, D)
        _store_halves(dk, tl.sum(dk_a, 0)[None, :], tl.sum(dk_b, 0)[None, :], True, D)


def _constants(name: str, sizes: Sizes) -> dict[str, Any]:
    tile, block = tiles.choose(name), max(triton.next_power_of_2(sizes["D"]) // 2, 2)
    elements = max(tile.pop("BLOCK") // 2, 64 * tile["num_warps"])  # one at least for each thread
    constants = {axis: sizes[axis] for axis in "THGD"} | {"S": sizes.get("S")}
    return tile | constants | {"BLOCK": block, "HEADS": max(elements // block, 1)}


def _fused_turns(sizes: Sizes, turns_2SR: Tensor | None) -> Tensor | None:
    """The rotary table if these kernels can apply it, or None. It must turn whole heads."""
    sizes.check(torch.float32, turns_2SR=turns_2SR)
    return turns_2SR if 2 * sizes.get("R", 0) == sizes["D"] else None


def qk_norm_forward(
    out_BT3HD: Tensor, qkv_BT3HD: Tensor, q_weight_D: Tensor, k_weight_D: Tensor, *, eps: float,
    turns_2SR: Tensor | None = None,
    positions_BT: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_BT3HD` with the normalised queries and keys, and a copy of the values.

    With `turns_2SR`, the queries and keys are then turned as `rotary` turns them.
    """
    sizes = Sizes().with_packed(qkv_BT3HD).check(
        qkv_BT3HD.dtype, out_BT3HD=out_BT3HD, qkv_BT3HD=qkv_BT3HD,
        q_weight_D=q_weight_D, k_weight_D=k_weight_D,
    ).check(torch.int32, positions_BT=positions_BT)  # fmt: skip
    fused_2SR = _fused_turns(sizes, turns_2SR)
    constants, count = _constants("qk_norm_forward", sizes), qkv_BT3HD.numel() // sizes["D"]
    _qk_norm_forward[(triton.cdiv(count, constants["HEADS"]),)](
        out_BT3HD, qkv_BT3HD, q_weight_D, k_weight_D, fused_2SR, positions_BT, count,
        float(eps), **constants,
    )  # fmt: skip
    if turns_2SR is not None and fused_2SR is None:
        rotary(out_BT3HD, turns_2SR, positions_BT=positions_BT)


def qk_norm_backward(
    dqkv_BT3HD: Tensor, dq_weight_D: Tensor | None, dk_weight_D: Tensor | None,
    qkv_BT3HD: Tensor, q_weight_D: Tensor, k_weight_D: Tensor, *, eps: float, accumulate: bool,
    turns_2SR: Tensor | None = None, positions_BT: Tensor | None = None,
) -> None:  # fmt: skip
    """Turn `dqkv_BT3HD` from the output's gradient into the input's, in place.

    The weights' fp32 gradients are overwritten, or added to if `accumulate`. A frozen one is None.
    """
    sizes = Sizes().with_packed(qkv_BT3HD).check(
        qkv_BT3HD.dtype, dqkv_BT3HD=dqkv_BT3HD, qkv_BT3HD=qkv_BT3HD,
        q_weight_D=q_weight_D, k_weight_D=k_weight_D,
    ).check(torch.float32, dq_weight_D=dq_weight_D, dk_weight_D=dk_weight_D)  # fmt: skip
    fused_2SR = _fused_turns(sizes.check(torch.int32, positions_BT=positions_BT), turns_2SR)
    if turns_2SR is not None and fused_2SR is None:
        rotary(dqkv_BT3HD, turns_2SR, backward=True, positions_BT=positions_BT)
    constants, count = _constants("qk_norm_backward", sizes), qkv_BT3HD.numel() // sizes["D"]
    programs = take_programs(constants, triton.cdiv(count, constants["HEADS"]))
    sums = [out for out in (dq_weight_D, dk_weight_D) if out is not None]
    partials_2PD = scratch("partials", 2, programs, sizes["D"])
    _qk_norm_backward[(programs,)](
        dqkv_BT3HD, partials_2PD if sums else None, qkv_BT3HD, q_weight_D, k_weight_D, fused_2SR,
        positions_BT, count, float(eps), **constants,
    )  # fmt: skip
    if sums:
        first = 1 if dq_weight_D is None else 0
        sum_rows(sums, partials_2PD[first : first + len(sums)], accumulate)
