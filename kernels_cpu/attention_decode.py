"""Attention for one new token against a cache of keys and values, which it also joins."""

import math

import numpy as np

from kernels_cpu._support.activations import LOG2_E
from kernels_cpu._support.threads import Array, kernel, tasks, thread_of, workspace
from kernels_cpu._support.vectors import LANES, exp2, full, lane_sum, load, store


@kernel
def _attention_decode(
    worker: int,
    out_BHD: Array,
    cache_BH2SD: Array,
    qkv_B3HD: Array,
    positions: Array,
    window: int,
    all_scores: Array,
) -> None:
    (B, sets, H, D), scores_S = qkv_B3HD.shape, all_scores[thread_of(worker)]
    G, scale = sets - 2, np.float32(LOG2_E / math.sqrt(D))
    for task in tasks(worker, B * H):
        b, h = task // H, task % H
        position = positions[b % len(positions)]
        oldest = max(position + 1 - window, 0)
        k_SD, v_SD = cache_BH2SD[b, h, 0], cache_BH2SD[b, h, 1]
        for d in range(0, D, LANES):
            store(k_SD[position], d, load(qkv_B3HD[b, G, h], d))
            store(v_SD[position], d, load(qkv_B3HD[b, G + 1, h], d))

        for g in range(G):
            q_D, peak = qkv_B3HD[b, g, h], np.float32(-math.inf)
            for t in range(oldest, position + 1):
                products = full(0.0)
                for d in range(0, D, LANES):
                    products += load(q_D, d) * load(k_SD[t], d)
                scores_S[t] = lane_sum(products)
                peak = max(peak, scores_S[t])
            for t in range(oldest, position + 1, LANES):
                store(scores_S, t, exp2((load(scores_S, t) - peak) * scale))
            for d in range(0, D, LANES):
                mixed, normaliser = full(0.0), np.float32(0)
                for t in range(oldest, position + 1):
                    mixed += scores_S[t] * load(v_SD[t], d)
                    normaliser += scores_S[t]
                store(out_BHD[b, h * G + g], d, mixed / normaliser)


def attention_decode(
    out_BHD: Array, cache_BH2SD: Array, qkv_B3HD: Array, position_1: Array,
    *, window: int | None = None,
) -> None:  # fmt: skip
    S = cache_BH2SD.shape[3]
    if position_1.min() < 0 or position_1.max() >= S:
        raise ValueError(f"position {position_1} lies outside a cache of {S}")
    scores = workspace("scores", np.float32, S + -S % LANES)
    _attention_decode(out_BHD, cache_BH2SD, qkv_B3HD, position_1, window or S, scores)
