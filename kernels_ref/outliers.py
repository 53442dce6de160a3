"""Skipping an update whose loss or gradient norm is far above those of the steps before."""

import numpy as np

from kernels_ref._support.blocks import Array


def skip_outliers(
    plan_3: Array, scores_2: Array, window_2W: Array, seen_1: Array, values_2: Array,
    *, loss_limit: float, norm_limit: float,
) -> None:  # fmt: skip
    """Put `values_2`, a loss and a gradient norm, in the window, and overwrite their z-scores.

    A score above its limit sets the plan's factor to 0, which skips the update; a limit of 0 is
    none. Scores are 0 for the first W steps, and for a step that the plan already skips, whose
    values stay out of the window.
    """
    scores_2[:] = 0
    if plan_3[0] == 0:
        return
    seen, size = seen_1.item(), window_2W.shape[1]
    window_2W[:, seen % size] = values_2
    seen_1 += 1
    if seen >= size:
        below_2W = values_2[:, None] - window_2W  # exactly 0 where all the values are equal
        deviation_2 = below_2W.std(1)
        np.divide(below_2W.mean(1), deviation_2, out=scores_2, where=deviation_2 > 0)
    if 0 < loss_limit < scores_2[0] or 0 < norm_limit < scores_2[1]:
        plan_3[0] = 0
