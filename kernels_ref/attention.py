"""Causal attention on packed QKV: out = softmax(mask(q @ k.T / sqrt(D))) @ v.

In grouped-query attention G heads of queries share each head of keys and values. The 3 of
`qkv_BT3HD` then grows to G + 2: it has G sets of queries, the keys and the values, each with H
heads. Query [g, h] meets key [h]. Query head (g, h) writes head h * G + g of the output.

A row may be packed with several documents. `positions_BT` then counts from 0 within each, and a
query sees only its own document. With a `window`, it sees only that many keys, the last of which is
its own. With `seeds_BH`, the softmax's result has dropout.

`_attend` and `_attend_backward` are the formulas. The rest gives them a band of queries at a time,
with the keys up to the band's end. That skips the masked half, and keeps memory linear in T.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernels_ref._support.blocks import Array, column_sums, over_heads, quietly, spans, store
from kernels_ref._support.dropout import is_kept

_BAND = 128
_IS_FUTURE_QK = np.tri(_BAND, k=-1, dtype=bool).T


def _scores(q_QD: Array, k_KD: Array, window: int | None) -> Array:
    """q @ k.T / sqrt(D), with -inf for the future. The last query belongs with the last key."""
    (Q, D), K = q_QD.shape[-2:], k_KD.shape[-2]
    scores_QK = _times_transposed(q_QD / math.sqrt(D), k_KD)
    np.copyto(scores_QK[..., -Q:], -np.inf, where=_IS_FUTURE_QK[:Q, :Q])
    if window is not None and window < K:
        np.copyto(scores_QK, -np.inf, where=np.tri(Q, K, K - Q - window, bool))
    return scores_QK


def _attend(
    q_QD: Array, k_KD: Array, v_KD: Array, kept_QK: Array | None, window: int | None
) -> tuple[Array, Array]:
    """The output, and each query's log-sum-exp in base 2. Axes before these are rows and heads."""
    scores_QK = _scores(q_QD, k_KD, window)
    peak_Q1 = scores_QK.max(-1, keepdims=True)
    p_QK = np.exp(scores_QK - peak_Q1)
    total_Q1 = p_QK.sum(-1, keepdims=True)
    out_QD = _dropped(p_QK, kept_QK) @ v_KD / total_Q1
    return out_QD, (peak_Q1 + np.log(total_Q1)) / math.log(2)


def _attend_backward(
    dout_QD: Array, out_QD: Array, lse_Q1: Array,
    q_QD: Array, k_KD: Array, v_KD: Array, kept_QK: Array | None, window: int | None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The gradients of q, k and v."""
    p_QK = np.exp(_scores(q_QD, k_KD, window) - lse_Q1 * math.log(2))
    dv_KD = _dropped(p_QK, kept_QK).mT @ dout_QD
    dp_QK = _dropped(_times_transposed(dout_QD, v_KD), kept_QK)
    # Softmax's backward is p * (dp - sum(p * dp)), and that sum equals sum(dout * out).
    dscores_QK = p_QK * (dp_QK - np.vecdot(dout_QD, out_QD)[..., None])
    root = math.sqrt(q_QD.shape[-1])
    return dscores_QK @ k_KD / root, dscores_QK.mT @ (q_QD / root), dv_KD


def _dropped(x_QK: Array, kept_QK: Array | None) -> Array:
    return x_QK if kept_QK is None else x_QK * kept_QK


def _times_transposed(a_QD: Array, b_KD: Array) -> Array:
    """a @ b.T, stored column by column, since NumPy is then far quicker to sum along its rows."""
    return np.asarray(b_KD @ a_QD.mT).mT


def _split(qkv_BT3HD: Array) -> tuple[Array, Array, Array]:
    """Views of q as (B, H, G, T, D), and of k and v as (B, H, 1, T, D)."""
    qkv_BH3TD = qkv_BT3HD.transpose(0, 3, 2, 1, 4)
    return qkv_BH3TD[:, :, :-2], qkv_BH3TD[:, :, -2:-1], qkv_BH3TD[:, :, -1:]


def _like_queries(x_BTHD: Array, H: int) -> Array:
    """A view of an output as (B, H, G, T, D)."""
    B, T, _, D = x_BTHD.shape
    return x_BTHD.reshape(B, T, H, -1, D).transpose(0, 2, 3, 1, 4)


def _documents(B: int, T: int, positions_BT: Array | None) -> list[tuple[slice, slice]]:
    """The rows and times of each document. Rows that are not packed all go together."""
    if positions_BT is None:
        return [(slice(0, B), slice(0, T))]
    documents = []
    for row, positions_T in enumerate(positions_BT):
        for start, stop in itertools.pairwise([*np.flatnonzero(positions_T == 0).tolist(), T]):
            documents.append((slice(row, row + 1), slice(start, stop)))
    return documents


def _over_bands(
    work: Callable[[Any, Any, Array | None], None], qkv_BT3HD: Array, positions_BT: Array | None,
    dropout: float, seeds_BH: Array | None, window: int | None,
) -> None:  # fmt: skip
    """Call `work(queries, keys, kept)`. The first two index what `_split` gives.

    `kept` is what dropout multiplies each score by: 0, or 1 / (1 - dropout).
    """
    B, T, sets, H, _ = qkv_BT3HD.shape

    def some_heads(rows: slice, times: slice, heads: slice) -> None:
        for g in range(sets - 2):
            for band in spans(times.stop - times.start, _BAND):
                first, stop = times.start + band.start, times.start + band.stop
                oldest, kept = max(times.start, first + 1 - (window or T)), None
                if seeds_BH is not None:
                    seeds = seeds_BH.reshape(B, H, -1)[rows, heads, g, None, None]
                    lines, columns = np.arange(first, stop), np.arange(oldest, stop)
                    kept = is_kept(seeds, lines, columns[:, None], dropout).mT
                    kept = kept * qkv_BT3HD.dtype.type(1 / (1 - dropout))
                queries, keys = slice(first, stop), slice(oldest, stop)
                work((rows, heads, g, queries), (rows, heads, 0, keys), kept)

    over_heads(some_heads, _documents(B, T, positions_BT), H, _BAND)


def attention_forward(
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array,
    *, positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
    window: int | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_BTHD`, and `lse_BHT` with each row's base-2 log-sum-exp."""
    B, T, _, H, _ = qkv_BT3HD.shape
    q, k, v = _split(qkv_BT3HD)
    out, lse = _like_queries(out_BTHD, H), lse_BHT.reshape(B, H, -1, T, 1)

    def band(queries: Any, keys: Any, kept: Array | None) -> None:
        out[queries], lse[queries] = _attend(q[queries], k[keys], v[keys], kept, window)

    _over_bands(band, qkv_BT3HD, positions_BT, dropout, seeds_BH, window)


@quietly()
def attention_backward(
    dqkv_BT3HD: Array, dbias_3HD: Array | None, dout_BTHD: Array,
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array, *, accumulate: bool,
    positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
    window: int | None = None,
) -> None:  # fmt: skip
    """Overwrite `dqkv_BT3HD`. Overwrite, or add to, `dbias_3HD` with its sum over B and T."""
    B, T, _, H, _ = qkv_BT3HD.shape
    (q, k, v), (dq, dk, dv) = _split(qkv_BT3HD), _split(dqkv_BT3HD)
    out, dout = _like_queries(out_BTHD, H), _like_queries(dout_BTHD, H)
    lse = lse_BHT.reshape(B, H, -1, T, 1)
    dk[...] = dv[...] = 0

    def band(queries: Any, keys: Any, kept: Array | None) -> None:
        dq[queries], dk_KD, dv_KD = _attend_backward(
            dout[queries], out[queries], lse[queries], q[queries], k[keys], v[keys], kept, window
        )
        dk[keys] += dk_KD
        dv[keys] += dv_KD

    _over_bands(band, qkv_BT3HD, positions_BT, dropout, seeds_BH, window)
    if dbias_3HD is not None:
        sums = column_sums(dqkv_BT3HD.reshape(B * T, -1))
        store(dbias_3HD, sums.reshape(dbias_3HD.shape), accumulate)
