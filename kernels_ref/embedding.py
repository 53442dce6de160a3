"""Token plus position embedding: out[b, t] = wte[tokens[b, t]] + wpe[start + t]."""

import numpy as np

from kernels_ref._support.blocks import Array, quietly, store
from kernels_ref._support.dropout import drop

__all__ = ["embedding_backward", "embedding_forward"]


def _look_up(table: Array, ids: Array) -> Array:
    rows: Array = table.take(ids, 0, mode="clip")
    rows[(ids < 0) | (ids >= len(table))] = 0
    return rows


def embedding_forward(
    out_NC: Array, tokens_BT: Array, wte_VC: Array, wpe_SC: Array | None,
    start_1: Array | None = None, *, mean_row_C: Array | None = None,
    positions_BT: Array | None = None, dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC`. Positions count from `start_1`. An id outside the table embeds as 0.

    Any fp32 `mean_row_C` has been taken out of each row of `wte_VC`, and is added back. Any
    `positions_BT` take the place of 0, 1, 2... With `seeds_B`, the result has dropout.
    """
    out_NC[...] = _look_up(wte_VC, tokens_BT.ravel())
    if mean_row_C is not None:
        out_NC[((tokens_BT >= 0) & (tokens_BT < len(wte_VC))).ravel()] += mean_row_C
    if wpe_SC is not None:
        positions = np.arange(tokens_BT.shape[1]) if positions_BT is None else positions_BT
        out_BTC = out_NC.reshape(*tokens_BT.shape, -1)
        out_BTC += _look_up(wpe_SC, positions + (0 if start_1 is None else start_1))
    drop(out_NC, slice(None), len(out_NC), seeds_B, dropout)


@quietly()
def embedding_backward(
    dwte_VC: Array, dwpe_SC: Array | None, dout_NC: Array, tokens_BT: Array, *, accumulate: bool
) -> None:
    """Add to `dwte_VC`, always. Overwrite the first T rows of `dwpe_SC`, or add if `accumulate`."""
    order_N = tokens_BT.argsort(None, kind="stable")
    ids, run_starts = np.unique(tokens_BT.ravel()[order_N], return_index=True)
    known = (ids >= 0) & (ids < len(dwte_VC))
    dwte_VC[ids[known]] += np.add.reduceat(dout_NC[order_N], run_starts)[known]
    if dwpe_SC is not None:
        dout_BTC = dout_NC.reshape(*tokens_BT.shape, -1)
        store(dwpe_SC[: tokens_BT.shape[1]], dout_BTC.sum(0), accumulate)
