"""Causal attention on packed QKV: out = softmax(mask(q @ k.T / sqrt(D))) @ v.

In grouped-query attention G heads of queries share each head of keys and values. The 3 of
`qkv_BT3HD` then grows to G + 2: it has G sets of queries, the keys and the values, each with H
heads. Query [g, h] meets key [h]. The output and `lse` have H * G heads, and its is h * G + g.

A band of queries meets only the keys up to its own end. That skips the masked half of the scores,
and keeps memory linear in T. Scores are held as keys by queries, because NumPy is far quicker to
reduce and to broadcast down columns than along short rows. `lse` is in base 2, as the Triton kernel
wants it, but the sums here use `exp`: NumPy's `exp2` is far slower on -inf.
"""

import math

import numpy as np

from kernels_ref._support.blocks import Array, column_sums, over_heads, quietly, spans, store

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


def attention_forward(out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array) -> None:
    """Overwrite `out_BTHD`, and `lse_BHT` with each row's base-2 log-sum-exp."""
    B, T, sets, H, D = qkv_BT3HD.shape
    G = sets - 2
    out_GBHTD, lse_BHGT = _by_query_set(out_BTHD, G), lse_BHT.reshape(B, H, G, T)

    def some_heads(rows: slice, heads: slice) -> None:
        *queries, k_BHTD, v_BHTD = _by_set(qkv_BT3HD)[:, rows, heads]
        for g, q_BHTD in enumerate(queries):
            scaled_q_BHTD = q_BHTD * D**-0.5
            for band in spans(T, _BAND):
                p_BHKQ = _scores(scaled_q_BHTD, k_BHTD, band)
                peak_BHQ = p_BHKQ.max(2)
                p_BHKQ -= peak_BHQ[:, :, None]
                np.exp(p_BHKQ, out=p_BHKQ)
                normaliser_BHQ = np.einsum("bhkq->bhq", p_BHKQ)
                mixed_BHQD = p_BHKQ.mT @ v_BHTD[:, :, : band.stop]
                np.divide(
                    mixed_BHQD, normaliser_BHQ[..., None], out=out_GBHTD[g, rows, heads, band]
                )
                lse_BHGT[rows, heads, g, band] = (peak_BHQ + np.log(normaliser_BHQ)) / math.log(2)

    over_heads(some_heads, B, H, T, _BAND)


@quietly()
def attention_backward(
    dqkv_BT3HD: Array, dbias_3HD: Array | None, dout_BTHD: Array,
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array, *, accumulate: bool,
) -> None:  # fmt: skip
    """Overwrite `dqkv_BT3HD`. Overwrite, or add to, `dbias_3HD` with its sum over B and T."""
    B, T, sets, H, D = qkv_BT3HD.shape
    G = sets - 2
    out_GBHTD, dout_GBHTD = _by_query_set(out_BTHD, G), _by_query_set(dout_BTHD, G)
    lse_BHGT = lse_BHT.reshape(B, H, G, T) * math.log(2)

    # With p as keys by queries, and delta = sum(dout * out) for each query:
    # dv = p @ dout        ds = p * (v @ dout.T - delta)
    # dk = ds @ q / sqrt(D)     dq = ds.T @ k / sqrt(D)
    def some_heads(rows: slice, heads: slice) -> None:
        *queries, k_BHTD, v_BHTD = _by_set(qkv_BT3HD)[:, rows, heads]
        dqkv_3BHTD = _by_set(dqkv_BT3HD)[:, rows, heads]
        dk_BHTD, dv_BHTD = dkv_2BHTD = np.zeros((2, *k_BHTD.shape), k_BHTD.dtype)
        for g, q_BHTD in enumerate(queries):
            scaled_q_BHTD, dout_BHTD = q_BHTD * D**-0.5, dout_GBHTD[g, rows, heads]
            delta_BHT = np.einsum("bhtd,bhtd->bht", dout_BHTD, out_GBHTD[g, rows, heads])
            for band in spans(T, _BAND):
                seen = slice(band.stop)
                p_BHKQ = _scores(scaled_q_BHTD, k_BHTD, band)
                p_BHKQ -= lse_BHGT[rows, heads, g, None, band]
                np.exp(p_BHKQ, out=p_BHKQ)
                ds_BHKQ = v_BHTD[:, :, seen] @ dout_BHTD[:, :, band].mT
                ds_BHKQ -= delta_BHT[:, :, None, band]
                ds_BHKQ *= p_BHKQ
                dv_BHTD[:, :, seen] += p_BHKQ @ dout_BHTD[:, :, band]
                dk_BHTD[:, :, seen] += ds_BHKQ @ scaled_q_BHTD[:, :, band]
                dq_BHQD = ds_BHKQ.mT @ k_BHTD[:, :, seen]
                np.multiply(dq_BHQD, D**-0.5, out=dqkv_3BHTD[g, :, :, band])
        dqkv_3BHTD[G:] = dkv_2BHTD

    over_heads(some_heads, B, H, T, _BAND)
    if dbias_3HD is not None:
        sums = column_sums(dqkv_BT3HD.reshape(B * T, -1))
        store(dbias_3HD, sums.reshape(dbias_3HD.shape), accumulate)
