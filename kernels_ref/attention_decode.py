"""Attention for one new token against a cache of keys and values, which it also joins."""

import itertools
import math

import numpy as np

from kernels_ref._support.blocks import Array, quietly


@quietly()
def attention_decode(
    out_BHD: Array, cache_BH2SD: Array, qkv_B3HD: Array, position_1: Array,
    *, window: int | None = None,
) -> None:  # fmt: skip
    """Write the new key and value at `position_1` of the cache, and overwrite `out_BHD`.

    That has one position for all rows, or one for each. The caller keeps them inside the cache.
    With grouped queries, which `attention` explains, the cache has only the heads of keys and
    values. With a `window`, only that many of the latest keys are read.
    """
    start = 0
    for position, alike in itertools.groupby(np.broadcast_to(position_1, len(out_BHD)).tolist()):
        rows = slice(start, start + len(list(alike)))
        oldest = 0 if window is None else max(position + 1 - window, 0)
        seen_BH2TD = cache_BH2SD[rows, :, :, oldest : position + 1]
        _attend(out_BHD[rows], seen_BH2TD, qkv_B3HD[rows])
        start = rows.stop


def _attend(out_BHD: Array, seen_BH2TD: Array, qkv_B3HD: Array) -> None:
    seen_BH2TD[:, :, :, -1] = qkv_B3HD[:, -2:].swapaxes(1, 2)
    q_BHGD = qkv_B3HD[:, :-2].swapaxes(1, 2)
    k_BHTD, v_BHTD = np.moveaxis(seen_BH2TD, 2, 0)
    scores_BHGT = q_BHGD @ k_BHTD.mT / math.sqrt(out_BHD.shape[-1])
    p_BHGT = np.exp(scores_BHGT - scores_BHGT.max(-1, keepdims=True))
    out_BHD[...] = (p_BHGT @ v_BHTD / p_BHGT.sum(-1, keepdims=True)).reshape(out_BHD.shape)
