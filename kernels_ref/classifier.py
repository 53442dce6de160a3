"""Softmax cross-entropy that turns the logits into their own gradient.

loss = logsumexp(logits) - logits[target]
dlogits = (softmax(logits) - onehot(target)) * scale
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows, quietly


def _targets_among(logits_NV: Array, targets_N: Array, vocab_size: int) -> tuple[Array, Array]:
    """Whether each target is one of the columns, and a column to look it up in either way."""
    if not 0 < vocab_size <= logits_NV.shape[1]:
        raise ValueError(
            f"vocab_size {vocab_size} does not fit logits of width {logits_NV.shape[1]}"
        )
    here_N = (targets_N >= 0) & (targets_N < vocab_size)
    return here_N, np.where(here_N, targets_N, 0)


def _how_much_each_counts(scored_N: Array, weights_N: Array | None) -> Array:
    return scored_N if weights_N is None else np.where(scored_N, weights_N, 0)


def cross_entropy(
    losses_N: Array, logits_NV: Array, targets_N: Array,
    *, vocab_size: int, loss_scale_1: Array | None = None, scale: float = 1.0,
    weights_N: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `losses_N`. Columns from `vocab_size` on are padding, and stay out of the softmax.

    With `loss_scale_1`, also overwrite the logits with the gradient of
    `loss_scale * scale * sum(losses)`. A target outside the vocabulary, such as -1, is ignored:
    its loss and gradient are 0. Any `weights_N` multiply each row's loss, and so its gradient.
    """
    scored_N, columns_N = _targets_among(logits_NV, targets_N, vocab_size)
    counts_N = _how_much_each_counts(scored_N, weights_N)

    def block(rows: slice) -> None:
        logits = logits_NV[rows, :vocab_size]
        at_target = np.arange(len(logits)), columns_N[rows]
        peak = logits.max(1)
        p = np.exp(logits - peak[:, None])
        normaliser = p.sum(1)
        losses_N[rows] = np.where(scored_N[rows], peak - logits[at_target] + np.log(normaliser), 0)
        losses_N[rows] *= counts_N[rows]
        if loss_scale_1 is not None:
            factor = counts_N[rows] * (loss_scale_1 * scale)
            logits[...] = p * (factor / normaliser)[:, None]
            logits[at_target] -= factor
            logits_NV[rows, vocab_size:] = 0

    over_rows(block, logits_NV)


@quietly()
def cross_entropy_backward(
    dlogits_NV: Array, dlosses_N: Array, logits_NV: Array, targets_N: Array, *, vocab_size: int
) -> None:
    """Overwrite `dlogits_NV`, which may be the logits, given the gradient of each loss."""
    scored_N, _ = _targets_among(logits_NV, targets_N, vocab_size)
    dlogits_NV[...] = logits_NV
    losses_N, one_1 = np.empty_like(dlosses_N), np.ones(1, dlosses_N.dtype)
    cross_entropy(losses_N, dlogits_NV, targets_N, vocab_size=vocab_size, loss_scale_1=one_1)
    dlogits_NV *= np.where(scored_N, dlosses_N, 0)[:, None]


def logit_statistics(
    statistics_N3: Array, logits_NV: Array, targets_N: Array, *, vocab_size: int
) -> None:
    """Overwrite each row's largest logit, its sum of exp(logit - largest), and its target's logit.

    The last is -inf for a target outside these `vocab_size` columns.
    """
    here_N, columns_N = _targets_among(logits_NV, targets_N, vocab_size)
    statistics_N3[:, 2] = np.where(here_N, logits_NV[np.arange(len(here_N)), columns_N], -np.inf)

    def block(rows: slice) -> None:
        logits = logits_NV[rows, :vocab_size]
        statistics_N3[rows, 0] = peak = logits.max(1)
        statistics_N3[rows, 1] = np.exp(logits - peak[:, None]).sum(1)

    over_rows(block, logits_NV)


@quietly()
def split_cross_entropy(
    losses_N: Array, logits_NV: Array, targets_N: Array, statistics_PN3: Array,
    *, vocab_size: int, loss_scale_1: Array | None = None, scale: float = 1.0,
    weights_N: Array | None = None,
) -> None:  # fmt: skip
    """As `cross_entropy`, for one of P parts of a vocabulary, given each part's statistics.

    Targets count from this part's first column. One that lies in no part is ignored.
    """
    here_N, columns_N = _targets_among(logits_NV, targets_N, vocab_size)
    peaks_PN, sums_PN, targets_PN = np.moveaxis(statistics_PN3, 2, 0)
    peak_N, target_logit_N = peaks_PN.max(0), targets_PN.max(0)
    normaliser_N = (sums_PN * np.exp(peaks_PN - peak_N)).sum(0)
    scored_N = target_logit_N != -np.inf
    losses_N[:] = np.where(scored_N, peak_N - target_logit_N + np.log(normaliser_N), 0)
    counts_N = _how_much_each_counts(scored_N, weights_N)
    losses_N *= counts_N
    if loss_scale_1 is None:
        return
    factor_N = counts_N * (loss_scale_1 * scale)

    def block(rows: slice) -> None:
        p = logits_NV[rows, :vocab_size]
        p[...] = np.exp(p - peak_N[rows, None]) * (factor_N[rows] / normaliser_N[rows])[:, None]
        p[np.arange(len(p)), columns_N[rows]] -= here_N[rows] * factor_N[rows]
        logits_NV[rows, vocab_size:] = 0

    over_rows(block, logits_NV)
