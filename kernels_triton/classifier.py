"""Softmax cross-entropy that turns the logits into their own gradient.

    loss = logsumexp(logits) - logits[target]
    dlogits = (softmax(logits) - onehot(target)) * scale

One program walks a row twice: first for the normaliser, then to write the gradient. Memory limits
it, and the second walk finds the row in the L2 cache, so each logit is read once and written once.
Where ranks share the vocabulary, each walk is a kernel, and they swap statistics in between.

A card with a small L2 cache reads the row from memory twice. For it there is a second kernel, which
keeps the whole row in registers. It is used where the tuner has found it quicker.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel


@triton.jit
def _load(
    logits: tl.tensor, columns: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr,
    EDGE: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Logits in fp32. Only blocks at the `EDGE` pay for masks; there padding reads as -inf."""
    if EDGE:
        # The load is masked by the padded width, which is aligned and so keeps it wide.
        x = tl.load(logits + columns, columns < PADDED, eviction_policy=EVICTION)
        x = tl.where(columns < VOCAB, x.to(tl.float32), -float("inf"))
    else:
        x = tl.load(logits + columns, eviction_policy=EVICTION).to(tl.float32)
    return x


@triton.jit
def _walk(
    logits: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A row's largest logit, and the sum of exp(logit - that)."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    LEAST: tl.constexpr = -3.4028234663852886e38  # finite, so that peak - peak is never NaN
    INNER: tl.constexpr = VOCAB // BLOCK * BLOCK  # where the edge begins

    # Each group of 8 lies in one thread and keeps its own maximum, so the loops have no barrier.
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    peaks = tl.full([BLOCK // 8], LEAST, tl.float32)
    sums = tl.zeros([BLOCK // 8], tl.float32)
    for edge in tl.static_range(2):
        for start in tl.range(
            edge * INNER, VOCAB if edge else INNER, BLOCK, loop_unroll_factor=UNROLL
        ):
            x = _load(logits, start + offsets, VOCAB, PADDED, edge, "evict_last")
            higher = tl.maximum(peaks, tl.max(x, 1))
            sums *= tl.exp2((peaks - higher) * LOG2_E)
            sums += tl.sum(tl.exp2((x - higher[:, None]) * LOG2_E), 1)
            peaks = higher
    peak = tl.max(peaks)
    normaliser = tl.sum(sums * tl.exp2((peaks - peak) * LOG2_E))
    return peak, normaliser


@triton.jit
def _load_target(
    logits: tl.tensor, target_at: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's target, whether that is one of these columns, and if so its logit."""
    target = tl.load(target_at)
    here = (target >= 0) & (target < VOCAB)
    return target, here, tl.load(logits + target, here, other=0.0).to(tl.float32)


@triton.jit
def _weighted(x: tl.tensor, weights: tl.tensor, row: tl.tensor) -> tl.tensor:
    """`x` times the row's weight. Without weights, this compiles to nothing."""
    if weights is not None:
        x *= tl.load(weights + row)
    return x


@triton.jit
def _write_gradient(
    dlogits: tl.tensor, logits: tl.tensor, target: tl.tensor, here: tl.tensor,
    target_logit: tl.tensor, peak: tl.tensor, normaliser: tl.tensor, factor: tl.tensor,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """`dlogits` may be `logits`. `here` says whether the target is one of these columns."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    INNER: tl.constexpr = VOCAB // BLOCK * BLOCK
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    share = factor / normaliser
    tl.debug_barrier()  # every warp has read the target's logit before one overwrites it
    for start in range(INNER, PADDED, BLOCK):
        x = _load(logits, start + offsets, VOCAB, PADDED, True, "evict_first")
        dx = tl.exp2((x - peak) * LOG2_E) * share
        tl.store(dlogits + start + offsets, dx, start + offsets < PADDED)
    # From the end, which was cached last. The compiler cannot move a load above a store to
    # the same row, so each turn loads the next block before it stores its own.
    if INNER > 0:
        x = _load(logits, INNER - BLOCK + offsets, VOCAB, PADDED, False, "evict_first")
        for back in tl.range(BLOCK, INNER, BLOCK, loop_unroll_factor=UNROLL):
            columns = INNER - back + offsets
            upcoming = _load(logits, columns - BLOCK, VOCAB, PADDED, False, "evict_first")
            dx = tl.exp2((x - peak) * LOG2_E) * share
            tl.store(dlogits + columns, dx, eviction_policy="evict_first")
            x = upcoming
        tl.store(dlogits + offsets, tl.exp2((x - peak) * LOG2_E) * share)
    tl.debug_barrier()  # and the whole row is written before the target's entry is corrected
    tl.store(dlogits + target, tl.exp2((target_logit - peak) * LOG2_E) * share - factor, here)


@kernel
def _cross_entropy(
    losses: tl.tensor, logits: tl.tensor, targets: tl.tensor, weights: tl.tensor,
    loss_scale: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * PADDED  # rows times vocabulary passes 2^31 at batch 42
    target, scored, target_logit = _load_target(logits, targets + row, VOCAB)
    peak, normaliser = _walk(logits, VOCAB, PADDED, BLOCK, UNROLL)
    loss = _weighted(peak - target_logit + tl.log(normaliser), weights, row)
    tl.store(losses + row, tl.where(scored, loss, 0.0))
    if loss_scale is not None:
        factor = tl.where(scored, _weighted(tl.load(loss_scale) * scale, weights, row), 0.0)
        _write_gradient(
            logits, logits, target, scored, target_logit, peak, normaliser, factor,
            VOCAB, PADDED, BLOCK, UNROLL,
        )  # fmt: skip


@kernel
def _resident_cross_entropy(
    losses: tl.tensor, logits: tl.tensor, targets: tl.tensor, weights: tl.tensor,
    loss_scale: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    LOG2_E: tl.constexpr = 1.4426950408889634
    BLOCKS: tl.constexpr = (PADDED + BLOCK - 1) // BLOCK
    row = tl.program_id(0)
    logits += row.to(tl.int64) * PADDED
    target, scored, target_logit = _load_target(logits, targets + row, VOCAB)

    # Each group of 8 lies in one thread, as in `_walk`. The loops are unrolled as they compile.
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    blocks: tl.tuple = ()
    peaks = tl.full([BLOCK // 8], -3.4028234663852886e38, tl.float32)
    for i in tl.static_range(BLOCKS):
        x = _load(logits, i * BLOCK + offsets, VOCAB, PADDED, (i + 1) * BLOCK > VOCAB, "")
        blocks, peaks = blocks + (x,), tl.maximum(peaks, tl.max(x, 1))  # noqa: RUF005
    peak = tl.max(peaks)

    exps: tl.tuple = ()
    sums = tl.zeros([BLOCK // 8], tl.float32)
    for i in tl.static_range(BLOCKS):
        e = tl.exp2((blocks[i] - peak) * LOG2_E)
        exps, sums = exps + (e,), sums + tl.sum(e, 1)  # noqa: RUF005
    normaliser = tl.sum(sums)
    loss = _weighted(peak - target_logit + tl.log(normaliser), weights, row)
    tl.store(losses + row, tl.where(scored, loss, 0.0))

    factor = tl.where(scored, _weighted(tl.load(loss_scale) * scale, weights, row), 0.0)
    share = factor / normaliser
    tl.debug_barrier()  # every warp has read the row before one overwrites it
    for i in tl.static_range(BLOCKS):
        tl.store(logits + i * BLOCK + offsets, exps[i] * share, i * BLOCK + offsets < PADDED)
    tl.debug_barrier()  # and the whole row is written before the target's entry is corrected
    tl.store(logits + target, tl.exp2((target_logit - peak) * LOG2_E) * share - factor, scored)


@kernel
def _cross_entropy_backward(
    dlogits: tl.tensor, dlosses: tl.tensor, logits: tl.tensor, targets: tl.tensor,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * PADDED
    target, scored, target_logit = _load_target(logits, targets + row, VOCAB)
    peak, normaliser = _walk(logits, VOCAB, PADDED, BLOCK, UNROLL)
    factor = tl.where(scored, tl.load(dlosses + row), 0.0)
    _write_gradient(
        dlogits + row * PADDED, logits, target, scored, target_logit, peak, normaliser, factor,
        VOCAB, PADDED, BLOCK, UNROLL,
    )  # fmt: skip


@kernel
def _logit_statistics(
    statistics: tl.tensor, logits: tl.tensor, targets: tl.tensor,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * PADDED
    _, here, target_logit = _load_target(logits, targets + row, VOCAB)
    peak, normaliser = _walk(logits, VOCAB, PADDED, BLOCK, UNROLL)
    tl.store(statistics + row * 3, peak)
    tl.store(statistics + row * 3 + 1, normaliser)
    tl.store(statistics + row * 3 + 2, tl.where(here, target_logit, -float("inf")))


@kernel
def _split_cross_entropy(
    losses: tl.tensor, logits: tl.tensor, targets: tl.tensor, statistics: tl.tensor,
    weights: tl.tensor, loss_scale: tl.tensor, scale: tl.tensor, P: tl.constexpr,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    statistics += row * 3
    peak, normaliser = tl.load(statistics), tl.load(statistics + 1)
    target_logit = tl.load(statistics + 2)
    for _ in tl.static_range(1, P):
        statistics += tl.num_programs(0).to(tl.int64) * 3
        other, found = tl.load(statistics), tl.load(statistics + 2)
        higher = tl.maximum(peak, other)
        normaliser *= tl.exp(peak - higher)
        normaliser += tl.load(statistics + 1) * tl.exp(other - higher)
        peak, target_logit = higher, tl.where(found == -float("inf"), target_logit, found)
    scored = target_logit != -float("inf")
    loss = _weighted(peak - target_logit + tl.log(normaliser), weights, row)
    tl.store(losses + row, tl.where(scored, loss, 0.0))
    if loss_scale is not None:
        target = tl.load(targets + row)
        factor = tl.where(scored, _weighted(tl.load(loss_scale) * scale, weights, row), 0.0)
        logits += row * PADDED
        _write_gradient(
            logits, logits, target, (target >= 0) & (target < VOCAB), target_logit,
            peak, normaliser, factor, VOCAB, PADDED, BLOCK, UNROLL,
        )  # fmt: skip


def _checked(
    logits_NV: Tensor, targets_N: Tensor, vocab_size: int, **wide: Tensor | None
) -> tuple[Sizes, tiles.Tile]:
    sizes = Sizes().check(logits_NV.dtype, logits_NV=logits_NV)
    sizes.check(torch.float32, **wide).check(torch.int32, targets_N=targets_N)
    if not 0 < vocab_size <= sizes["V"]:
        raise ValueError(f"vocab_size {vocab_size} does not fit logits of width {sizes['V']}")
    tile = tiles.choose("cross_entropy", "wide" if sizes["V"] > 8192 else "narrow")
    return sizes, tile | {"VOCAB": vocab_size, "PADDED": sizes["V"]}


def cross_entropy(
    losses_N: Tensor, logits_NV: Tensor, targets_N: Tensor,
    *, vocab_size: int, loss_scale_1: Tensor | None = None, scale: float = 1.0,
    weights_N: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `losses_N`. Columns from `vocab_size` on are padding, and stay out of the softmax.

    With `loss_scale_1`, also overwrite the logits with the gradient of
    `loss_scale * scale * sum(losses)`. A target outside the vocabulary, such as -1, is ignored:
    its loss and gradient are 0. Any `weights_N` multiply each row's loss, and so its gradient.
    """
    sizes, tile = _checked(
        logits_NV, targets_N, vocab_size,
        losses_N=losses_N, loss_scale_1=loss_scale_1, weights_N=weights_N,
    )  # fmt: skip
    chosen, facts = _cross_entropy, (f"{8 * logits_NV.itemsize}bit", f"v{sizes['V']}")
    resident = tiles.choose("resident_cross_entropy", *facts)
    if loss_scale_1 is not None and resident != tiles.UNUSED:
        chosen = _resident_cross_entropy
        tile = resident | {"VOCAB": vocab_size, "PADDED": sizes["V"]}
    chosen[(sizes["N"],)](
        losses_N, logits_NV, targets_N, weights_N, loss_scale_1, float(scale), **tile
    )


def cross_entropy_backward(
    dlogits_NV: Tensor, dlosses_N: Tensor, logits_NV: Tensor, targets_N: Tensor, *, vocab_size: int
) -> None:
    """Overwrite `dlogits_NV`, which may be the logits, given the fp32 gradient of each loss."""
    sizes, tile = _checked(logits_NV, targets_N, vocab_size, dlosses_N=dlosses_N)
    sizes.check(logits_NV.dtype, dlogits_NV=dlogits_NV)
    _cross_entropy_backward[(sizes["N"],)](dlogits_NV, dlosses_N, logits_NV, targets_N, **tile)


def logit_statistics(
    statistics_N3: Tensor, logits_NV: Tensor, targets_N: Tensor, *, vocab_size: int
) -> None:
    """Overwrite each row's largest logit, its sum of exp(logit - largest), and its target's logit.

    The last is -inf for a target outside these `vocab_size` columns.
    """
    sizes, tile = _checked(logits_NV, targets_N, vocab_size, statistics_N3=statistics_N3)
    _logit_statistics[(sizes["N"],)](statistics_N3, logits_NV, targets_N, **tile)


def split_cross_entropy(
    losses_N: Tensor, logits_NV: Tensor, targets_N: Tensor, statistics_PN3: Tensor,
    *, vocab_size: int, loss_scale_1: Tensor | None = None, scale: float = 1.0,
    weights_N: Tensor | None = None,
) -> None:  # fmt: skip
    """As `cross_entropy`, for one of P parts of a vocabulary, given each part's statistics.

    Targets count from this part's first column. One that lies in no part is ignored.
    """
    sizes, tile = _checked(
        logits_NV, targets_N, vocab_size,
        losses_N=losses_N, statistics_PN3=statistics_PN3, loss_scale_1=loss_scale_1,
        weights_N=weights_N,
    )  # fmt: skip
    _split_cross_entropy[(sizes["N"],)](
        losses_N, logits_NV, targets_N, statistics_PN3, weights_N, loss_scale_1, float(scale),
        sizes["P"], **tile,
    )  # fmt: skip
