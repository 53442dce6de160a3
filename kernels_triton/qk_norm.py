"""RMSNorm over each head's query and key in packed QKV. The values pass through unchanged.

    out = x * rstd * weight,  rstd = 1 / sqrt(mean(x^2) + eps)

All queries share one weight, and all keys another. The kernels see QKV as a matrix with one row for
each head of each token. Backward needs the input, and computes `rstd` again. Memory limits both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import device, tiles
from kernels_triton._support.launch import Sizes, kernel, scratch
from kernels_triton._support.sum_rows import sum_rows

__all__ = ["qk_norm_backward", "qk_norm_forward"]


@triton.jit
def _heads(
    block: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, count: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of heads: their offsets and mask, which are queries and keys, and their weights."""
    first = tl.cast(block, tl.int64) * HEADS
    heads, d = tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    PER_TOKEN: tl.constexpr = (G + 2) * H
    which_set = ((first % PER_TOKEN).to(tl.int32) + heads) % PER_TOKEN // H
    is_query, is_key = which_set < G, which_set == G
    weight = tl.where(
        is_query, tl.load(q_weight + d, d < D, other=0.0), tl.load(k_weight + d, d < D, other=0.0)
    )
    mask = (first + heads < count) & (d < D)
    return first * D + (heads * D + d), mask, is_query, is_key, weight.to(tl.float32)


@kernel
def _qk_norm_forward(
    out: tl.tensor, qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, count: tl.tensor,
    eps: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    at, mask, is_query, is_key, weight = _heads(
        tl.program_id(0), q_weight, k_weight, count, H, G, D, BLOCK_D, HEADS
    )
    x = tl.load(qkv + at, mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
    tl.store(out + at, tl.where(is_query | is_key, x * rstd * weight, x), mask)


@kernel
def _qk_norm_backward(
    dqkv: tl.tensor, partials: tl.tensor, qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    count: tl.tensor, eps: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    dq_weight = tl.zeros([HEADS, BLOCK_D], tl.float32)
    dk_weight = tl.zeros([HEADS, BLOCK_D], tl.float32)
    for block in range(program, tl.cdiv(count, HEADS), programs):
        at, mask, is_query, is_key, weight = _heads(
            block, q_weight, k_weight, count, H, G, D, BLOCK_D, HEADS
        )
        mask &= is_query | is_key  # the values' gradient stays as it is
        x = tl.load(qkv + at, mask, other=0.0).to(tl.float32)
        dy = tl.load(dqkv + at, mask, other=0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        normed = x * rstd

        # dx = rstd * (dnormed - normed * mean(dnormed * normed))
        dnormed = dy * weight
        along = tl.sum(dnormed * normed, 1, keep_dims=True) / D
        # A tile outnumbers the threads, so each element has one owner, which has read it by now.
        tl.store(dqkv + at, rstd * (dnormed - normed * along), mask)
        dq_weight += tl.where(is_query, dy * normed, 0.0)
        dk_weight += tl.where(is_key, dy * normed, 0.0)

    d = tl.arange(0, BLOCK_D)
    tl.store(partials + program * D + d, tl.sum(dq_weight, 0), d < D)
    tl.store(partials + (programs + program) * D + d, tl.sum(dk_weight, 0), d < D)


def _tile(name: str, sizes: Sizes) -> tiles.Tile:
    tile, block = tiles.choose(name), triton.next_power_of_2(sizes["D"])
    elements = max(tile.pop("BLOCK"), 64 * tile["num_warps"])  # one at least for each thread
    heads = max(elements // block, 1)
    return tile | {axis: sizes[axis] for axis in "HGD"} | {"BLOCK_D": block, "HEADS": heads}


def qk_norm_forward(
    out_BT3HD: Tensor, qkv_BT3HD: Tensor, q_weight_D: Tensor, k_weight_D: Tensor, *, eps: float
) -> None:
    """Overwrite `out_BT3HD` with the normalised queries and keys, and a copy of the values."""
    sizes = Sizes().with_packed(qkv_BT3HD).check(
        qkv_BT3HD.dtype, out_BT3HD=out_BT3HD, qkv_BT3HD=qkv_BT3HD,
        q_weight_D=q_weight_D, k_weight_D=k_weight_D,
    )  # fmt: skip
    tile, count = _tile("qk_norm_forward", sizes), qkv_BT3HD.numel() // sizes["D"]
    _qk_norm_forward[(triton.cdiv(count, tile["HEADS"]),)](
        out_BT3HD, qkv_BT3HD, q_weight_D, k_weight_D, count, float(eps), **tile
    )


def qk_norm_backward(
    dqkv_BT3HD: Tensor, dq_weight_D: Tensor, dk_weight_D: Tensor,
    qkv_BT3HD: Tensor, q_weight_D: Tensor, k_weight_D: Tensor, *, eps: float, accumulate: bool,
) -> None:  # fmt: skip
    """Turn `dqkv_BT3HD` from the output's gradient into the input's, in place.

    The weights' fp32 gradients are overwritten, or added to if `accumulate`.
    """
    sizes = Sizes().with_packed(qkv_BT3HD).check(
        qkv_BT3HD.dtype, dqkv_BT3HD=dqkv_BT3HD, qkv_BT3HD=qkv_BT3HD,
        q_weight_D=q_weight_D, k_weight_D=k_weight_D,
    ).check(torch.float32, dq_weight_D=dq_weight_D, dk_weight_D=dk_weight_D)  # fmt: skip
    tile, count = _tile("qk_norm_backward", sizes), qkv_BT3HD.numel() // sizes["D"]
    resident = device.current().processors * tile.pop("programs_per_processor")
    programs = min(resident, triton.cdiv(count, tile["HEADS"]))
    partials_2PD = scratch("partials", 2, programs, sizes["D"])
    _qk_norm_backward[(programs,)](
        dqkv_BT3HD, partials_2PD, qkv_BT3HD, q_weight_D, k_weight_D, count, float(eps), **tile
    )
    sum_rows([dq_weight_D, dk_weight_D], partials_2PD, accumulate)
