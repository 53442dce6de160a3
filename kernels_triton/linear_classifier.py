"""The head: a linear layer, its cross-entropy loss, and the way back through both.

The plain way is three products by BLAS, with `cross_entropy` after the first, which reads and
writes all the logits once more. The fused way needs no such pass. Softmax may measure a row's
logits z from any point, and the target's logit is one that is known before the product:

    e = exp(z - z_target)        rest = the sum of e over all tokens but the target
    loss = log(1 + rest)         dlogits = share * e, where share = loss_scale / (1 + rest)

That holds for the target too, once its e is replaced by -rest. So the product stores e, and each
row's `share` is applied to the small operands:

    dx = share * (e @ weight)        dweight = e.T @ (share * x)

The logits themselves are never rounded. It needs bf16, which has fp32's range.

The tile table chooses between the two ways. Arithmetic limits both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel, scratch
from kernels_triton._support.product import product_halves, take_grid
from kernels_triton._support.window import describable, store_window, windows
from kernels_triton.classifier import _weighted, cross_entropy
from kernels_triton.linear import linear_backward_input, linear_backward_weight, linear_forward


@triton.jit
def _logits_of_one_row(
    x: tl.tensor, w: tl.tensor, tokens: tl.tensor, known: tl.tensor,
    C: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The logits of a few tokens, without matrix instructions. `x` points to the row."""
    sums = tl.zeros([tokens.shape[0], DEPTH], tl.float32)
    for k in range(0, C, DEPTH):
        depth = (k + tl.arange(0, DEPTH))[None, :]
        left = tl.load(x + depth, depth < C, other=0.0)
        at = tokens.to(tl.int64)[:, None] * C + depth
        right = tl.load(w + at, known[:, None] & (depth < C), other=0.0)
        sums += left.to(tl.float32) * right.to(tl.float32)
    return tl.sum(sums, 1)


@kernel
def _target_logits(
    shifts: tl.tensor, x: tl.tensor, w: tl.tensor, targets: tl.tensor,
    VOCAB: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row that is not scored gets +inf, which makes all of its e 0."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row + tl.arange(0, 1))
    scored = (target >= 0) & (target < VOCAB)
    logit = _logits_of_one_row(x + row * C, w, target, scored, C, BLOCK)
    tl.store(shifts + row + tl.arange(0, 1), tl.where(scored, logit, float("inf")))


@triton.jit
def _store_exps(
    z: tl.tensor, exps: tl.tensor, shift: tl.tensor, target: tl.tensor, row: tl.tensor,
    column: tl.tensor, N: tl.tensor, VOCAB: tl.constexpr, V: tl.constexpr,
    WHOLE: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store e, with 0 for the target and the padding, and return each row's sum."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    columns = (column + tl.arange(0, z.shape[1]))[None, :]
    e = tl.exp2(z * LOG2_E - (shift * LOG2_E)[:, None])
    e = tl.where((columns < VOCAB) & (columns != target[:, None]), e, 0.0)
    store_window(exps, e.to(tl.bfloat16), 0, row, column, N, V - column, V, WHOLE, TMA)
    return tl.sum(e, 1)


@triton.jit
def _one_tile(
    tile: tl.tensor, exps: tl.tensor, partials: tl.tensor, x: tl.tensor, w: tl.tensor,
    shifts: tl.tensor, targets: tl.tensor, N: tl.tensor,
    VOCAB: tl.constexpr, V: tl.constexpr, C: tl.constexpr, WHOLE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    # Tiles go down the rows first. So x stays in the L2 cache, and the weights are read once.
    part = tl.cast(tile // tl.cdiv(N, ROWS), tl.int32)
    row, column = tl.cast(tile % tl.cdiv(N, ROWS) * ROWS, tl.int32), part * COLUMNS
    first, second = product_halves(
        x, w, row, column, N, V, C, True, "ieee", WHOLE, ROWS, COLUMNS, DEPTH, TMA
    )
    rows = row + tl.arange(0, ROWS)
    shift = tl.load(shifts + rows, rows < N, other=0.0)
    target = tl.load(targets + rows, rows < N, other=0)
    sums = _store_exps(first, exps, shift, target, row, column, N, VOCAB, V, WHOLE, TMA)
    column += COLUMNS // 2
    sums += _store_exps(second, exps, shift, target, row, column, N, VOCAB, V, WHOLE, TMA)
    tl.store(partials + part.to(tl.int64) * N + rows, sums, rows < N)


@kernel
def _linear_exp(
    exps: tl.tensor, partials: tl.tensor, x: tl.tensor, w: tl.tensor,
    shifts: tl.tensor, targets: tl.tensor, N: tl.tensor,
    VOCAB: tl.constexpr, V: tl.constexpr, C: tl.constexpr, WHOLE: tl.constexpr,
    PERSISTENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    TMA: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    if PERSISTENT:
        count = tl.cdiv(N, ROWS) * ((V + COLUMNS - 1) // COLUMNS)
        for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
            _one_tile(
                tile, exps, partials, x, w, shifts, targets, N,
                VOCAB, V, C, WHOLE, ROWS, COLUMNS, DEPTH, TMA,
            )  # fmt: skip
    else:
        _one_tile(
            tl.program_id(0), exps, partials, x, w, shifts, targets, N,
            VOCAB, V, C, WHOLE, ROWS, COLUMNS, DEPTH, TMA,
        )  # fmt: skip


@triton.jit
def _redo_from_the_peak(
    exps: tl.tensor, x: tl.tensor, w: tl.tensor, target: tl.tensor,
    VOCAB: tl.constexpr, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Write a row's e again, measured from its largest logit. Returns that, and the new `rest`."""
    TOKENS: tl.constexpr = 32
    peaks = tl.full([TOKENS], -float("inf"), tl.float32)
    for start in range(0, VOCAB, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        z = _logits_of_one_row(x, w, tokens, tokens < VOCAB, C, 64)
        peaks = tl.where(tokens < VOCAB, tl.maximum(peaks, z), peaks)
    peak, sums = tl.max(peaks), tl.zeros([TOKENS], tl.float32)
    for start in range(0, VOCAB, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        other = (tokens < VOCAB) & (tokens != target)
        e = tl.exp(_logits_of_one_row(x, w, tokens, other, C, 64) - peak)
        tl.store(exps + tokens, e, other)
        sums += tl.where(other, e, 0.0)
    return peak, tl.sum(sums)


@kernel
def _finish_losses(
    losses: tl.tensor, shares: tl.tensor, shared_x: tl.tensor, exps: tl.tensor,
    partials: tl.tensor, x: tl.tensor, w: tl.tensor, shifts: tl.tensor, targets: tl.tensor,
    weights: tl.tensor, loss_scale: tl.tensor, PARTS: tl.constexpr, VOCAB: tl.constexpr,
    V: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x, shared_x, exps = x + row * C, shared_x + row * C, exps + row * V
    sums = tl.zeros([256], tl.float32)
    for start in range(0, PARTS, 256):
        parts = start + tl.arange(0, 256)
        at = parts.to(tl.int64) * tl.num_programs(0) + row
        sums += tl.load(partials + at, parts < PARTS, other=0.0)
    rest, target = tl.sum(sums), tl.load(targets + row)
    scored = (target >= 0) & (target < VOCAB)

    # Past a loss of 41, e or the products with it might leave bf16's range. Such a row is all but
    # unknown in a healthy run, so it may be slow.
    behind = tl.zeros([], tl.float32)  # how far the target's logit lies below the point of measure
    if rest > 1e18:
        peak, rest = _redo_from_the_peak(exps, x, w, target, VOCAB, C)
        behind = peak - tl.load(shifts + row)

    normaliser = tl.exp(-behind) + rest
    share = tl.where(scored, _weighted(tl.load(loss_scale), weights, row) / normaliser, 0.0)
    tl.store(
        losses + row, tl.where(scored, _weighted(behind + tl.log(normaliser), weights, row), 0.0)
    )
    tl.store(shares + row, share)
    tl.store(exps + target, -rest, scored)
    for start in range(0, C, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns, columns < C).to(tl.float32)
        tl.store(shared_x + columns, values * share, columns < C)


@kernel
def _scale_rows(
    out: tl.tensor, x: tl.tensor, shares: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    share = tl.load(shares + row)
    for start in range(0, C, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * C + columns, columns < C).to(tl.float32)
        tl.store(out + row * C + columns, values * share, columns < C)


def _store_exps_and_sums(
    tile: tiles.Tile, exps_NV: Tensor, x_NC: Tensor, weight_VC: Tensor, shifts_N: Tensor,
    targets_N: Tensor, vocab_size: int,
) -> Tensor:  # fmt: skip
    """Launch the product. Returns P partial sums of each row's `rest`."""
    (N, V), C = exps_NV.shape, x_NC.shape[1]
    rows, columns, depth = tile["ROWS"], tile["COLUMNS"], tile["DEPTH"]
    tma = tile["TMA"] = tile["TMA"] and describable(exps_NV, x_NC, weight_VC)
    programs = take_grid(tile, N, V)
    partials_PN = scratch("partials", triton.cdiv(V, columns), N)
    _linear_exp[(programs,)](
        windows(exps_NV[None], rows, columns // 2, tma), partials_PN,
        windows(x_NC[None], rows, depth, tma), windows(weight_VC[None], columns, depth, tma),
        shifts_N, targets_N, N, vocab_size, V, C, N % rows == V % columns == C % depth == 0,
        **tile,
    )  # fmt: skip
    return partials_PN


def linear_cross_entropy(
    losses_N: Tensor, dx_NC: Tensor, dweight_VC: Tensor, work_NV: Tensor,
    x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor, loss_scale_1: Tensor,
    *, vocab_size: int, accumulate: bool, weights_N: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite the fp32 `losses_N`, as `cross_entropy` would for the logits x @ weight.T.

    The gradients are those of `loss_scale * sum(losses)`. `dx_NC` is overwritten, and so is the
    fp32 `dweight_VC` unless `accumulate`. What `work_NV` holds afterwards is not promised.
    """
    sizes = Sizes().check(x_NC.dtype, dx_NC=dx_NC, work_NV=work_NV, x_NC=x_NC, weight_VC=weight_VC)
    sizes.check(torch.float32, losses_N=losses_N, dweight_VC=dweight_VC, loss_scale_1=loss_scale_1)
    sizes.check(torch.int32, targets_N=targets_N).check(torch.float32, weights_N=weights_N)
    N, V, C = (sizes[axis] for axis in "NVC")
    if not 0 < vocab_size <= V:
        raise ValueError(f"vocab_size {vocab_size} does not fit logits of width {V}")
    tile = tiles.choose("linear_cross_entropy", f"{C}x{V}", "many" if N >= 2048 else "few")
    if tile == tiles.LIBRARY or x_NC.dtype != torch.bfloat16:
        linear_forward(work_NV, x_NC, weight_VC)
        cross_entropy(
            losses_N, work_NV, targets_N,
            vocab_size=vocab_size, loss_scale_1=loss_scale_1, weights_N=weights_N,
        )  # fmt: skip
        linear_backward_input(dx_NC, work_NV, weight_VC)
        linear_backward_weight(dweight_VC, work_NV, x_NC, accumulate=accumulate)
        return

    by_row = tiles.choose("head_rows")
    shifts_N, shares_N = scratch("target logits", N), scratch("shares", N)
    small_NC = scratch("head operand", N, C, dtype=x_NC.dtype)
    _target_logits[(N,)](shifts_N, x_NC, weight_VC, targets_N, vocab_size, C, **by_row)
    partials_PN = _store_exps_and_sums(
        tile, work_NV, x_NC, weight_VC, shifts_N, targets_N, vocab_size
    )
    _finish_losses[(N,)](
        losses_N, shares_N, small_NC, work_NV, partials_PN, x_NC, weight_VC, shifts_N, targets_N,
        weights_N, loss_scale_1, len(partials_PN), vocab_size, V, C, **by_row,
    )  # fmt: skip
    linear_backward_weight(dweight_VC, work_NV, small_NC, accumulate=accumulate)
    linear_backward_input(small_NC, work_NV, weight_VC)
    _scale_rows[(N,)](dx_NC, small_NC, shares_N, C, **by_row)
