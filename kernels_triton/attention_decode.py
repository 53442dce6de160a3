"""Attention for one new token against a cache of keys and values, which it also joins.

One program serves one head of queries of one sequence. Grouped queries read the same keys, which
the cache holds once. The position is read from the device, so one captured graph decodes every
token. Memory limits it.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.attention_kernels import head_block
from kernels_triton._support.launch import Sizes, kernel


@kernel
def _attention_decode(
    out: tl.tensor, cache: tl.tensor, qkv: tl.tensor, position: tl.tensor, S: tl.tensor,
    window: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_D: tl.constexpr, BY_ROW: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    pair, g = program // G, program % G  # `pair` is a sequence and a head of keys
    d = tl.arange(0, BLOCK_D)
    qkv += (pair // H * (G + 2) * H + pair % H) * D + d
    q = tl.load(qkv + g * H * D, d < D, other=0.0).to(tl.float32) * SCALE
    new_key = tl.load(qkv + G * H * D, d < D, other=0.0)
    new_value = tl.load(qkv + (G + 1) * H * D, d < D, other=0.0)
    keys = cache + pair * 2 * S * D
    values = keys + S * D
    if BY_ROW:
        position += pair // H
    length = tl.load(position)
    fits = (d < D) & (length >= 0) & (length < S) & (g == 0)
    tl.store(keys + length * D + d, new_key, fits)
    tl.store(values + length * D + d, new_value, fits)

    # The new token starts the running softmax from registers: the loop never reads its row.
    peak = tl.sum(q * new_key.to(tl.float32))
    normaliser = tl.full([], 1.0, tl.float32)
    mixed = new_value.to(tl.float32)
    length = tl.minimum(length, S)
    oldest = 0 if window is None else tl.maximum(length + 1 - window, 0)
    for start in range(oldest, length, KEYS):
        rows = start + tl.arange(0, KEYS)
        mask = (rows < length)[:, None] & (d < D)[None, :]
        at = rows[:, None] * D + d[None, :]
        k = tl.load(keys + at, mask, other=0.0).to(tl.float32)
        v = tl.load(values + at, mask, other=0.0).to(tl.float32)
        scores = tl.where(rows < length, tl.sum(k * q[None, :], 1), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores))
        p = tl.exp2(scores - higher)
        shrink = tl.exp2(peak - higher)
        normaliser = normaliser * shrink + tl.sum(p)
        mixed = mixed * shrink + tl.sum(p[:, None] * v, 0)
        peak = higher
    tl.store(out + program * D + d, mixed / normaliser, d < D)


def attention_decode(
    out_BHD: Tensor, cache_BH2SD: Tensor, qkv_B3HD: Tensor, position_1: Tensor,
    *, window: int | None = None,
) -> None:  # fmt: skip
    """Write the new key and value at `position_1` of the cache, and overwrite `out_BHD`.

    That has one position for all rows, or one for each. The caller keeps them inside the cache.
    With a `window`, only that many of the latest keys are read.
    """
    sizes = Sizes().with_packed(qkv_B3HD)
    sizes.check(qkv_B3HD.dtype, out_BHD=out_BHD, cache_BH2SD=cache_BH2SD, qkv_B3HD=qkv_B3HD)
    by_row = position_1.numel() > 1
    sizes.check(torch.int32, **{"position_B" if by_row else "position_1": position_1})
    B, H, G, S, D = (sizes[axis] for axis in "BHGSD")
    _attention_decode[(B * H * G,)](
        out_BHD, cache_BH2SD, qkv_B3HD, position_1, S, window or None, H, G, D,
        math.log2(math.e) / math.sqrt(D), head_block(D), by_row,
        **tiles.choose("attention_decode", *(["d256"] if D > 128 else [])),
    )  # fmt: skip
