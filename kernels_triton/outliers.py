"""Skipping an update whose loss or gradient norm is far above those of the steps before.

    z = (value - mean(window)) / std(window)

The window includes the new value, as in llm.c. The host could do this sum, but would have to stall
every step for it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support.launch import Sizes, kernel


@triton.jit
def _score(
    window: tl.tensor, value: tl.tensor, seen: tl.tensor, applied: tl.tensor,
    W: tl.constexpr, BLOCK_W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = tl.arange(0, BLOCK_W)
    others = (at < W) & (at != seen % W)
    below = tl.where(others, value - tl.load(window + at, others, other=0.0), 0.0)
    mean = tl.sum(below) / W
    centred = tl.where(at < W, below - mean, 0.0)
    deviation = tl.sqrt_rn(tl.sum(centred * centred) / W)
    tl.store(window + seen % W, value, applied)
    return tl.where(applied & (seen >= W) & (deviation > 0.0), mean / deviation, 0.0)


@kernel
def _skip_outliers(
    plan: tl.tensor, scores: tl.tensor, window: tl.tensor, count: tl.tensor, values: tl.tensor,
    loss_limit: tl.tensor, norm_limit: tl.tensor, W: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    applied = tl.load(plan) != 0.0
    seen = tl.load(count)
    loss_score = _score(window, tl.load(values), seen, applied, W, BLOCK_W)
    norm_score = _score(window + W, tl.load(values + 1), seen, applied, W, BLOCK_W)
    tl.store(scores, loss_score)
    tl.store(scores + 1, norm_score)
    tl.store(count, seen + 1, applied)
    tl.store(plan, 0.0, (loss_score > loss_limit) | (norm_score > norm_limit))


def skip_outliers(
    plan_3: Tensor, scores_2: Tensor, window_2W: Tensor, seen_1: Tensor, values_2: Tensor,
    *, loss_limit: float, norm_limit: float,
) -> None:  # fmt: skip
    """Put `values_2`, a loss and a gradient norm, in the window, and overwrite their z-scores.

    A score above its limit sets the plan's factor to 0, which skips the update; a limit of 0 is
    none. Scores are 0 for the first W steps, and for a step that the plan already skips, whose
    values stay out of the window.
    """
    sizes = Sizes().check(torch.int32, seen_1=seen_1)
    sizes.check(
        torch.float32, plan_3=plan_3, scores_2=scores_2, window_2W=window_2W, values_2=values_2
    )
    limits = [float(limit) or math.inf for limit in (loss_limit, norm_limit)]
    # One warp runs in lockstep, so it may overwrite a scalar that it has read.
    _skip_outliers[(1,)](
        plan_3, scores_2, window_2W, seen_1, values_2, *limits,
        sizes["W"], triton.next_power_of_2(sizes["W"]), num_warps=1,
    )  # fmt: skip
