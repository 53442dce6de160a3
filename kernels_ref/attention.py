"""Causal attention on packed QKV: out = softmax(mask(q @ k.T / sqrt(D))) @ v.

In grouped-query attention G heads of queries share each head of keys and values. The 3 of
`qkv_BT3HD` then grows to G + 2: it has G sets of queries, the keys and the values, each with H
heads. Query [g, h] meets key [h]. Query head (g, h) writes head h * G + g of the output.

A row may be packed with several documents. `positions_BT` then counts from 0 within each, and a
query sees only its own document. With `seeds_BH`, the softmax's result has dropout.

A band of queries meets only the keys up to its own end. That skips the masked half of the scores,
and keeps memory linear in T. Scores are held as keys by queries, because NumPy is far quicker to
reduce and to broadcast down columns than along short rows. `lse` is in base 2, as the Triton kernel
wants it, but the sums here use `exp`: NumPy's `exp2` is far slower on -inf.
"""

import itertools
import math

import numpy as np

from kernels_ref._support.blocks import Array, column_sums, over_heads, quietly, spans, store
from kernels_ref._support.dropout import is_kept

__all__ = ["attention_backward", "attention_forward"]

_BAND = 128
# `fmin` with this hides the future, and leaves other scores as they are, since it passes over NaN.
_MASK_KQ = np.where(np.tri(_BAND, k=-1), -np.inf, np.nan).astype(np.float32)


def _by_set(qkv_BT3HD: Array) -> Array:
    """A view of packed QKV as (G + 2, B, H, T, D)."""
    return qkv_BT3HD.transpose(2, 0, 3, 1, 4)


def _by_query_set(x_BTHD: Array, G: int) -> Array:
    """A view of an output as (G, B, H, T, D)."""
    B, T, _, D = x_BTHD.shape
    return x_BTHD.reshape(B, T, -1, G, D).transpose(3, 0, 2, 1, 4)


def _scores(scaled_q_BHTD: Array, k_BHTD: Array, band: slice) -> Array:
    scores_BHKQ: Array = k_BHTD[:, :, : band.stop] @ scaled_q_BHTD[:, :, band].mT
    size = band.stop - band.start
    np.fmin(scores_BHKQ[:, :, band], _MASK_KQ[:size, :size], out=scores_BHKQ[:, :, band])
    return scores_BHKQ


def _documents(B: int, T: int, positions_BT: Array | None) -> list[tuple[slice, slice]]:
    """The rows and times of each document. Rows that are not packed all go together."""
    if positions_BT is None:
        return [(slice(0, B), slice(0, T))]
    documents = []
    for row, positions_T in enumerate(positions_BT):
        for start, stop in itertools.pairwise([*np.flatnonzero(positions_T == 0).tolist(), T]):
            documents.append((slice(row, row + 1), slice(start, stop)))
    return documents


def _dropout_factors(seeds_BH: Array, times: slice, band: slice, rate: float, like: Array) -> Array:
    """What dropout multiplies a band of scores by: 0, or 1 / (1 - rate)."""
    keys_K = times.start + np.arange(band.stop)
    is_kept_BHKQ = is_kept(seeds_BH[:, :, None, None], keys_K[band], keys_K[:, None], rate)
    return np.asarray(is_kept_BHKQ * like.dtype.type(1 / (1 - rate)))


def attention_forward(
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array,
    *, positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_BTHD`, and `lse_BHT` with each row's base-2 log-sum-exp."""
    B, T, sets, H, D = qkv_BT3HD.shape
    G = sets - 2
    out_GBHTD, lse_BHGT = _by_query_set(out_BTHD, G), lse_BHT.reshape(B, H, G, T)

    def some_heads(rows: slice, times: slice, heads: slice) -> None:
        *queries, k_BHTD, v_BHTD = _by_set(qkv_BT3HD)[:, rows, heads, times]
        for g, q_BHTD in enumerate(queries):
            scaled_q_BHTD = q_BHTD * D**-0.5
            out_BHTD, own_lse_BHT = (
                out_GBHTD[g, rows, heads, times],
                lse_BHGT[rows, heads, g, times],
            )
            for band in spans(times.stop - times.start, _BAND):
                p_BHKQ = _scores(scaled_q_BHTD, k_BHTD, band)
                peak_BHQ = p_BHKQ.max(2)
                p_BHKQ -= peak_BHQ[:, :, None]
                np.exp(p_BHKQ, out=p_BHKQ)
                normaliser_BHQ = np.einsum("bhkq->bhq", p_BHKQ)
                if seeds_BH is not None:
                    seeds = seeds_BH[rows, g::G][:, heads]
                    p_BHKQ *= _dropout_factors(seeds, times, band, dropout, p_BHKQ)
                mixed_BHQD = p_BHKQ.mT @ v_BHTD[:, :, : band.stop]
                np.divide(mixed_BHQD, normaliser_BHQ[..., None], out=out_BHTD[:, :, band])
                own_lse_BHT[:, :, band] = (peak_BHQ + np.log(normaliser_BHQ)) / math.log(2)

    over_heads(some_heads, _documents(B, T, positions_BT), H, _BAND)


@quietly()
def attention_backward(
    dqkv_BT3HD: Array, dbias_3HD: Array | None, dout_BTHD: Array,
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array, *, accumulate: bool,
    positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `dqkv_BT3HD`. Overwrite, or add to, `dbias_3HD` with its sum over B and T."""
    B, T, sets, H, D = qkv_BT3HD.shape
    G = sets - 2
    out_GBHTD, dout_GBHTD = _by_query_set(out_BTHD, G), _by_query_set(dout_BTHD, G)
    lse_BHGT = lse_BHT.reshape(B, H, G, T) * math.log(2)

    # With p as keys by queries, and delta = sum(dout * out) for each query:
    # dv = dropout(p) @ dout      ds = p * (dropout(v @ dout.T) - delta)
    # dk = ds @ q / sqrt(D)       dq = ds.T @ k / sqrt(D)
    def some_heads(rows: slice, times: slice, heads: slice) -> None:
        *queries, k_BHTD, v_BHTD = _by_set(qkv_BT3HD)[:, rows, heads, times]
        dqkv_3BHTD = _by_set(dqkv_BT3HD)[:, rows, heads, times]
        dk_BHTD, dv_BHTD = dkv_2BHTD = np.zeros((2, *k_BHTD.shape), k_BHTD.dtype)
        for g, q_BHTD in enumerate(queries):
            scaled_q_BHTD, dout_BHTD = q_BHTD * D**-0.5, dout_GBHTD[g, rows, heads, times]
            delta_BHT = np.einsum("bhtd,bhtd->bht", dout_BHTD, out_GBHTD[g, rows, heads, times])
            for band in spans(times.stop - times.start, _BAND):
                seen = slice(band.stop)
                p_BHKQ = _scores(scaled_q_BHTD, k_BHTD, band)
                p_BHKQ -= lse_BHGT[rows, heads, g, times][:, :, None, band]
                np.exp(p_BHKQ, out=p_BHKQ)
                ds_BHKQ, dropped_BHKQ = v_BHTD[:, :, seen] @ dout_BHTD[:, :, band].mT, p_BHKQ
                if seeds_BH is not None:
                    seeds = seeds_BH[rows, g::G][:, heads]
                    factors_BHKQ = _dropout_factors(seeds, times, band, dropout, p_BHKQ)
                    ds_BHKQ *= factors_BHKQ
                    dropped_BHKQ = p_BHKQ * factors_BHKQ
                ds_BHKQ -= delta_BHT[:, :, None, band]
                ds_BHKQ *= p_BHKQ
                dv_BHTD[:, :, seen] += dropped_BHKQ @ dout_BHTD[:, :, band]
                dk_BHTD[:, :, seen] += ds_BHKQ @ scaled_q_BHTD[:, :, band]
                dq_BHQD = ds_BHKQ.mT @ k_BHTD[:, :, seen]
                np.multiply(dq_BHQD, D**-0.5, out=dqkv_3BHTD[g, :, :, band])
        dqkv_3BHTD[G:] = dkv_2BHTD

    over_heads(some_heads, _documents(B, T, positions_BT), H, _BAND)
    if dbias_3HD is not None:
        sums = column_sums(dqkv_BT3HD.reshape(B * T, -1))
        store(dbias_3HD, sums.reshape(dbias_3HD.shape), accumulate)
