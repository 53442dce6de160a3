"""LayerNorm or RMSNorm, fused with the residual addition before it. The twin has the formulas.

A row is read several times, and stays in the L1 cache meanwhile.
"""

import math

import numpy as np

from kernels_cpu._support.dropout import dropped, threshold_for
from kernels_cpu._support.rows import add_to, block_count, partial_sums, rows_of, sum_rows
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, full, if_less, lane_numbers, lane_sum, load, store


@kernel
def _layernorm_forward(
    worker: int, out_NC: Array, mean_N: Array, rstd_N: Array, stream_NC: Array, residual_NC: Array,
    branch_NC: Array, branch_bias_C: Array, weight_C: Array, bias_C: Array, seeds_B: Array,
    eps: float, threshold: int,
) -> None:  # fmt: skip
    N, C = out_NC.shape
    for block in tasks(worker, block_count(N, C)):
        for n in rows_of(block, N, C):
            x_C, out_C = stream_NC[n], out_NC[n]
            if len(branch_NC):
                for c in range(0, C, LANES):
                    added = load(branch_NC[n], c)
                    if len(branch_bias_C):
                        added += load(branch_bias_C, c)
                    added = dropped(added, seeds_B, n, N, c, threshold)
                    store(x_C, c, load(residual_NC[n], c) + added)

            # The norm sees the stream as it is stored, as backward and recomputation do.
            mean, total, squares = np.float32(0), full(0.0), full(0.0)
            if len(mean_N):
                for c in range(0, C, LANES):
                    total += load(x_C, c)
                mean = mean_N[n] = lane_sum(total) / np.float32(C)
            for c in range(0, C, LANES):
                centred = if_less(lane_numbers(), C - c, load(x_C, c) - mean, 0.0)
                squares += centred * centred
            rstd = rstd_N[n] = np.float32(1) / math.sqrt(lane_sum(squares) / np.float32(C) + eps)

            for c in range(0, C, LANES):
                y = (load(x_C, c) - mean) * rstd * load(weight_C, c)
                store(out_C, c, y + load(bias_C, c) if len(bias_C) else y)


@kernel
def _layernorm_backward(
    worker: int, dstream_NC: Array, dweights_PC: Array, dbiases_PC: Array, out_NC: Array,
    dout_NC: Array, stream_NC: Array, mean_N: Array, rstd_N: Array, weight_C: Array,
    bias_C: Array, add_to_stream: bool,
) -> None:  # fmt: skip
    N, C = dout_NC.shape
    for block in tasks(worker, block_count(N, C)):
        rows = rows_of(block, N, C)
        for n in rows:
            x_C, dout_C, dx_C = stream_NC[n], dout_NC[n], dstream_NC[n]
            mean, rstd = mean_N[n] if len(mean_N) else np.float32(0), rstd_N[n]
            totals, alongs = full(0.0), full(0.0)
            for c in range(0, C, LANES):
                normed, dout = (load(x_C, c) - mean) * rstd, load(dout_C, c)
                dnormed = dout * load(weight_C, c)
                totals += dnormed
                alongs += dnormed * normed
                add_to(dweights_PC[block], c, dout * normed, n == rows.start)
                add_to(dbiases_PC[block], c, dout, n == rows.start)

            # dx = rstd * (dnormed - mean(dnormed) - normed * mean(dnormed * normed))
            centre = lane_sum(totals) / np.float32(C) if len(mean_N) else np.float32(0)
            along = lane_sum(alongs) / np.float32(C)
            for c in range(0, C, LANES):
                normed, weight = (load(x_C, c) - mean) * rstd, load(weight_C, c)
                dx = (load(dout_C, c) * weight - centre - normed * along) * rstd
                if add_to_stream:
                    dx += load(dx_C, c)
                store(dx_C, c, dx)
                if len(out_NC):
                    y = normed * weight
                    store(out_NC[n], c, y + load(bias_C, c) if len(bias_C) else y)


def layernorm_forward(
    out_NC: Array, mean_N: Array | None, rstd_N: Array,
    residual_NC: Array, weight_C: Array, bias_C: Array | None,
    *, eps: float, stream_NC: Array | None = None,
    branch_NC: Array | None = None, branch_bias_C: Array | None = None,
    dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    dtype = out_NC.dtype
    _layernorm_forward(
        out_NC, or_nothing(mean_N, np.float32), rstd_N,
        residual_NC if stream_NC is None else stream_NC, residual_NC,
        or_nothing(branch_NC, dtype, 2), or_nothing(branch_bias_C, dtype), weight_C,
        or_nothing(bias_C, dtype), or_nothing(seeds_B, np.int32), eps,
        threshold_for(seeds_B, dropout),
    )  # fmt: skip


def layernorm_backward(
    dstream_NC: Array, dweight_C: Array | None, dbias_C: Array | None,
    dout_NC: Array, stream_NC: Array, mean_N: Array | None, rstd_N: Array, weight_C: Array,
    *, add_to_stream: bool, accumulate: bool,
    out_NC: Array | None = None, bias_C: Array | None = None,
) -> None:  # fmt: skip
    dtype = dout_NC.dtype
    totals = dweight_C, dbias_C
    partials = [partial_sums(f"partials {i}", dout_NC, total) for i, total in enumerate(totals)]
    _layernorm_backward(
        dstream_NC, *partials, or_nothing(out_NC, dtype, 2), dout_NC, stream_NC,
        or_nothing(mean_N, np.float32), rstd_N, weight_C, or_nothing(bias_C, dtype), add_to_stream,
    )  # fmt: skip
    for total_C, partials_PC in zip(totals, partials, strict=True):
        sum_rows(total_C, partials_PC, accumulate)
