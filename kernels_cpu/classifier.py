"""Softmax cross-entropy that turns the logits into their own gradient.

A row's exponentials are kept in fp32 in the L2 cache, so each is computed only once.
"""

import math

import numpy as np

import kernels_ref
from kernels_cpu._support.activations import LOG2_E
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks, thread_of, workspace
from kernels_cpu._support.vectors import (
    LANES,
    Vector,
    exp2,
    full,
    if_less,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    store,
)


@inlined
def _load_logits(logits_V: Array, v: int, vocab_size: int) -> Vector:
    """The padding gets -inf, which keeps it out of the softmax."""
    return if_less(lane_numbers(), vocab_size - v, load(logits_V, v), -math.inf)


@kernel
def _cross_entropy(
    worker: int, losses_N: Array, logits_NV: Array, targets_N: Array, weights_N: Array,
    vocab_size: int, wants_gradient: bool, scale: float, all_exps: Array,
) -> None:  # fmt: skip
    (N, V), exps_V = logits_NV.shape, all_exps[thread_of(worker)]
    for block in tasks(worker, block_count(N, V)):
        for n in rows_of(block, N, V):
            logits_V, target = logits_NV[n], targets_N[n]
            losses_N[n], written = 0, 0
            if 0 <= target < vocab_size:
                peaks, sums = full(-math.inf), full(0.0)
                for v in range(0, vocab_size, LANES):
                    logits = _load_logits(logits_V, v, vocab_size)
                    peaks = if_less(peaks, logits, logits, peaks)
                peak = lane_max(peaks)
                for v in range(0, vocab_size, LANES):
                    exps = exp2((_load_logits(logits_V, v, vocab_size) - peak) * LOG2_E)
                    store(exps_V, v, exps)
                    sums += exps
                normaliser = lane_sum(sums)
                of_target = lane_sum(if_less(lane_numbers(), 1, load(logits_V, target), 0.0))
                losses_N[n], factor = math.log(normaliser) - (of_target - peak), scale
                if len(weights_N):
                    losses_N[n] *= weights_N[n]
                    factor *= weights_N[n]

                # dlogits = (exps - normaliser * onehot) * factor / normaliser
                exps_V[target] -= normaliser
                written = vocab_size if wants_gradient else 0
                for v in range(0, written, LANES):
                    store(logits_V, v, load(exps_V, v) * (factor / normaliser))
            for v in range(written, V if wants_gradient else 0, LANES):
                store(logits_V, v, full(0.0))


def cross_entropy(
    losses_N: Array, logits_NV: Array, targets_N: Array,
    *, vocab_size: int, loss_scale_1: Array | None = None, scale: float = 1.0,
    weights_N: Array | None = None,
) -> None:  # fmt: skip
    if not 0 < vocab_size <= (V := logits_NV.shape[1]):
        raise ValueError(f"vocab_size {vocab_size} does not fit logits of width {V}")
    if loss_scale_1 is not None:
        scale *= loss_scale_1.item()
    _cross_entropy(
        losses_N, logits_NV, targets_N, or_nothing(weights_N, np.float32), vocab_size,
        loss_scale_1 is not None, scale, workspace("exps", np.float32, V + -V % LANES),
    )  # fmt: skip


# The twins serve tensor parallelism, on an fp32 copy of the logits.


def logit_statistics(
    statistics_N3: Array, logits_NV: Array, targets_N: Array, *, vocab_size: int
) -> None:
    wide_NV = logits_NV.astype(np.float32, copy=False)
    kernels_ref.logit_statistics(statistics_N3, wide_NV, targets_N, vocab_size=vocab_size)


def split_cross_entropy(
    losses_N: Array, logits_NV: Array, targets_N: Array, statistics_PN3: Array,
    *, vocab_size: int, loss_scale_1: Array | None = None, scale: float = 1.0,
    weights_N: Array | None = None,
) -> None:  # fmt: skip
    wide_NV = logits_NV.astype(np.float32, copy=False)
    kernels_ref.split_cross_entropy(
        losses_N, wide_NV, targets_N, statistics_PN3,
        vocab_size=vocab_size, loss_scale_1=loss_scale_1, scale=scale, weights_N=weights_N,
    )  # fmt: skip
    logits_NV[...] = wide_NV
