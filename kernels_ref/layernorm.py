"""Layer normalisation, with the residual addition before it.

stream = residual + dropout(branch + branch_bias)
out = (stream - mean) * rstd * weight + bias

RMSNorm is the same with no mean and no bias: pass None for both.
"""

import numpy as np

from kernels_ref._support.blocks import Array, column_sums, over_rows, quietly, store, store_sum
from kernels_ref.branch import add_rows


def _row_means(x_NC: Array) -> Array:
    return np.asarray(np.einsum("nc->n", x_NC) / x_NC.shape[1])  # quicker than mean on short rows


def _scaled_and_shifted(normed_NC: Array, weight_C: Array, bias_C: Array | None) -> Array:
    return np.asarray(normed_NC * weight_C if bias_C is None else normed_NC * weight_C + bias_C)


def layernorm_forward(
    out_NC: Array, mean_N: Array | None, rstd_N: Array,
    residual_NC: Array, weight_C: Array, bias_C: Array | None,
    *, eps: float, stream_NC: Array | None = None,
    branch_NC: Array | None = None, branch_bias_C: Array | None = None,
    dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC` and the statistics with the norm of `residual_NC`.

    With a branch, first overwrite `stream_NC` with residual + branch + any branch bias, and
    normalise that. `stream_NC` may be `residual_NC`. With `seeds_B`, what is added has dropout.
    """
    if (stream_NC is None) != (branch_NC is None):
        raise ValueError("stream_NC and branch_NC must be given together")
    if branch_NC is None and branch_bias_C is not None:
        raise ValueError("branch_bias_C must be given together with branch_NC")

    def block(rows: slice) -> None:
        x = residual_NC[rows]
        if stream_NC is not None and branch_NC is not None:
            x = add_rows(stream_NC, residual_NC, branch_NC, branch_bias_C, rows, seeds_B, dropout)
        if mean_N is not None:
            mean_N[rows] = _row_means(x)
            x = x - mean_N[rows, None]
        rstd_N[rows] = 1 / np.sqrt(np.vecdot(x, x) / len(weight_C) + eps)
        out_NC[rows] = _scaled_and_shifted(x * rstd_N[rows, None], weight_C, bias_C)

    over_rows(block, out_NC)


@quietly()
def layernorm_backward(
    dstream_NC: Array, dweight_C: Array | None, dbias_C: Array | None,
    dout_NC: Array, stream_NC: Array, mean_N: Array | None, rstd_N: Array, weight_C: Array,
    *, add_to_stream: bool, accumulate: bool,
    out_NC: Array | None = None, bias_C: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `dstream_NC` with the input's gradient, or add that to it if `add_to_stream`.

    The two vectors are overwritten, or added to if `accumulate`. The gradient of a frozen
    parameter is None. Any `out_NC` is overwritten as in forward, for which a norm that has a bias
    must pass it as `bias_C`.
    """
    has_bias = bias_C is not None or dbias_C is not None
    if (bias_C is not None) != (out_NC is not None and has_bias):
        raise ValueError("out_NC and bias_C must be given together, if the norm has a bias")

    def block(rows: slice) -> tuple[Array | None, ...]:
        x, dout, rstd = stream_NC[rows], dout_NC[rows], rstd_N[rows, None]
        normed = (x if mean_N is None else x - mean_N[rows, None]) * rstd
        if out_NC is not None:
            out_NC[rows] = _scaled_and_shifted(normed, weight_C, bias_C)

        # dx = rstd * (dnormed - mean(dnormed) - normed * mean(dnormed * normed))
        dnormed = dout * weight_C
        dx = dnormed - normed * (np.vecdot(dnormed, normed)[:, None] / len(weight_C))
        if mean_N is not None:
            dx -= _row_means(dnormed)[:, None]
        store(dstream_NC[rows], rstd * dx, add_to_stream)

        dweight = None if dweight_C is None else np.einsum("nc,nc->c", dout, normed)
        dbias = None if dbias_C is None else column_sums(dout)
        return dweight, dbias

    dweights, dbiases = zip(*over_rows(block, dout_NC), strict=True)
    store_sum(dweight_C, dweights, accumulate)
    store_sum(dbias_C, dbiases, accumulate)
