"""Token plus position embedding: out[b, t] = wte[tokens[b, t]] + wpe[t]."""

import numpy as np

from kernels_ref._support.blocks import Array, quietly
from kernels_ref._support.dropout import drop


def _look_up(table: Array, ids: Array) -> Array:
    rows: Array = table.take(ids, 0, mode="clip")
    rows[(ids < 0) | (ids >= len(table))] = 0
    return rows


def embedding_forward(
    out_NC: Array, tokens_BT: Array, wte_VC: Array, wpe_SC: Array | None,
    *, mean_row_C: Array | None = None,
    positions_BT: Array | None = None, dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC`. An id outside the table embeds as 0.

    Any fp32 `mean_row_C` has been taken out of each row of `wte_VC`, and is added back. Any
    `positions_BT` take the place of 0, 1, 2... With `seeds_B`, the result has dropout.
    """
    out_NC[...] = _look_up(wte_VC, tokens_BT.ravel())
    if mean_row_C is not None:
        out_NC[((tokens_BT >= 0) & (tokens_BT < len(wte_VC))).ravel()] += mean_row_C
    if wpe_SC is not None:
        positions = np.arange(tokens_BT.shape[1]) if positions_BT is None else positions_BT
        out_BTC = out_NC.reshape(*tokens_BT.shape, -1)
        out_BTC += _look_up(wpe_SC, positions)
    drop(out_NC, slice(None), len(out_NC), seeds_B, dropout)


@quietly()
def embedding_backward(dwte_VC: Array, dout_NC: Array, tokens_BT: Array) -> None:
    """Add each token's gradient to its row of `dwte_VC`. An id outside the table has none."""
    order_N = tokens_BT.argsort(None, kind="stable")
    ids, run_starts = np.unique(tokens_BT.ravel()[order_N], return_index=True)
    known = (ids >= 0) & (ids < len(dwte_VC))
    dwte_VC[ids[known]] += np.add.reduceat(dout_NC[order_N], run_starts)[known]
