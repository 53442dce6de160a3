"""RMSNorm over each head's query and key in packed QKV. The values pass through unchanged.

out = x * rstd * weight,  rstd = 1 / sqrt(mean(x^2) + eps)

All queries share one weight, and all keys another. `attention` explains the packing.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows, quietly, store
from kernels_ref.rotary import rotary


def _by_token(qkv_BT3HD: Array) -> Array:
    return qkv_BT3HD.reshape(-1, *qkv_BT3HD.shape[2:])


def _weights(qkv_N3HD: Array, q_weight_D: Array, k_weight_D: Array) -> Array:
    """A weight for each element of a token. NumPy is quicker on one long row than on many heads."""
    weights_3HD: Array = np.ones_like(qkv_N3HD[0])
    weights_3HD[:-2], weights_3HD[-2] = q_weight_D, k_weight_D
    return weights_3HD


def _rstd(x_N3HD: Array, eps: float) -> Array:
    squares_N3H = np.einsum("njhd,njhd->njh", x_N3HD, x_N3HD)
    rstd_N3H: Array = 1 / np.sqrt(squares_N3H / x_N3HD.shape[-1] + eps)
    rstd_N3H[:, -1] = 1
    return rstd_N3H


def qk_norm_forward(
    out_BT3HD: Array, qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array, *, eps: float,
    turns_2SR: Array | None = None, positions_BT: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_BT3HD` with the normalised queries and keys, and a copy of the values.

    With `turns_2SR`, the queries and keys are then turned as `rotary` turns them.
    """
    out_N3HD, qkv_N3HD = _by_token(out_BT3HD), _by_token(qkv_BT3HD)
    weights_3HD = _weights(qkv_N3HD, q_weight_D, k_weight_D)

    def block(rows: slice) -> None:
        x = qkv_N3HD[rows]
        out_N3HD[rows] = x * _rstd(x, eps)[..., None] * weights_3HD

    over_rows(block, qkv_N3HD)
    if turns_2SR is not None:
        rotary(out_BT3HD, turns_2SR, positions_BT=positions_BT)


@quietly()
def qk_norm_backward(
    dqkv_BT3HD: Array, dq_weight_D: Array | None, dk_weight_D: Array | None,
    qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array, *, eps: float, accumulate: bool,
    turns_2SR: Array | None = None, positions_BT: Array | None = None,
) -> None:  # fmt: skip
    """Turn `dqkv_BT3HD` from the output's gradient into the input's, in place.

    The weights' gradients are overwritten, or added to if `accumulate`. A frozen one is None.
    """
    if turns_2SR is not None:
        rotary(dqkv_BT3HD, turns_2SR, backward=True, positions_BT=positions_BT)
    dqkv_N3HD, qkv_N3HD = _by_token(dqkv_BT3HD), _by_token(qkv_BT3HD)
    weights_3HD = _weights(qkv_N3HD, q_weight_D, k_weight_D)

    # With g = dout * rstd:  dweight = sum(g * x)
    #                        dx = g * weight - x * rstd^2 * mean(g * weight * x)
    def block(rows: slice) -> Array:
        x, grad = qkv_N3HD[rows], dqkv_N3HD[rows]
        rstd_N3H = _rstd(x, eps)
        grad *= rstd_N3H[..., None]
        dweights_3HD: Array = np.einsum("njhd,njhd->jhd", grad, x)
        grad *= weights_3HD
        along_N3H = np.einsum("njhd,njhd->njh", grad, x) * rstd_N3H**2 / x.shape[-1]
        grad[:, :-1] -= x[:, :-1] * along_N3H[:, :-1, :, None]
        return dweights_3HD

    dweights_3HD = np.sum(over_rows(block, qkv_N3HD), 0)
    if dq_weight_D is not None:
        store(dq_weight_D, dweights_3HD[:-2].sum((0, 1)), accumulate)
    if dk_weight_D is not None:
        store(dk_weight_D, dweights_3HD[-2].sum(0), accumulate)
