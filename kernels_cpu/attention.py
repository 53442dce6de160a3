"""Causal flash attention on packed QKV. The twin has the formulas, and explains the packing.

A task takes one head of keys in one document, and goes through its queries 32 at a time. So the T
by T scores never exist, and a packed row needs no mask between its documents. Scores are held as
keys by queries. Each query is then a lane of a vector, and softmax never has to sum across lanes.
Backward computes the scores again from QKV and `lse`.
"""

import functools
import math

import numpy as np

from kernels_cpu._support.activations import LOG2_E
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.dropout import dropout_factors, threshold_for
from kernels_cpu._support.panels import (
    copy_rows,
    fill_panels,
    multiply,
    padded,
    panel_into_rows,
    prepare_tiles,
    rows_into_panel,
    store_pair,
)
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks, thread_of, workspace
from kernels_cpu._support.vectors import (
    LANES,
    Vector,
    exp2,
    full,
    if_less,
    lane_numbers,
    lane_sum,
    load,
    load_whole,
    log2,
    rounded,
    store,
    store_whole,
)
from kernels_cpu._tiles.tile import SIDE
from kernels_cpu.branch import bias_backward


@inlined
def _transpose(out_DT: Array, x_TD: Array, panels: Array) -> None:
    """Copy a head's rows into columns, with zeros around them, by way of panels."""
    fill_panels(panels, x_TD)
    for p in range(len(panels)):
        panel_into_rows(panels[p], out_DT[p * SIDE :], padded(len(x_TD)))


@inlined
def _store_transposed(out_TD: Array, sums_DS: Array, rows_SD: Array) -> None:
    """Round the columns of `sums_DS` into the rows of `out_TD`."""
    panel_into_rows(sums_DS, rows_SD, len(sums_DS))
    for i in range(len(out_TD)):
        for d in range(0, out_TD.shape[1], LANES):
            store(out_TD[i], d, load_whole(rows_SD[i], d))


@inlined
def _visible(x: Vector, distance: int, window: int, hidden: float) -> Vector:
    """`x` for the queries that see a key, else `hidden`. The first lies `distance` after it."""
    if distance < 0:
        x = if_less(lane_numbers(), -distance, hidden, x)
    if distance + LANES > window:
        x = if_less(lane_numbers(), max(window - distance, 0), x, hidden)
    return x


@inlined
def _first_tile(query: int, window: int) -> int:
    """Where the first tile of keys starts that this query sees."""
    return max(query + 1 - window, 0) // SIDE * SIDE


@kernel
def _attention_forward(
    worker: int, out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array, documents_X3: Array,
    window: int, seeds_BH: Array, threshold: int, all_keys: Array, all_values: Array,
    all_panels: Array, all_queries: Array, all_scores: Array, all_sums: Array, all_rows: Array,
) -> None:  # fmt: skip
    thread, (_, _, sets, H, D) = thread_of(worker), qkv_BT3HD.shape
    k_TD, v_DT, panels = all_keys[thread], all_values[thread], all_panels[thread]
    q_DS, p_TS, scores_TS = all_queries[thread], panels[0], all_scores[thread]
    sums_DS, rows_SD = all_sums[thread], all_rows[thread]
    G, depth, scale = sets - 2, padded(D), np.float32(LOG2_E / math.sqrt(D))

    for task in tasks(worker, len(documents_X3) * H):
        prepare_tiles(k_TD)
        h, b = task % H, documents_X3[task // H, 0]
        start, stop = documents_X3[task // H, 1], documents_X3[task // H, 2]
        qkv_T3D, T = qkv_BT3HD[b, start:stop, :, h], stop - start
        _transpose(v_DT, qkv_T3D[:, G + 1], panels)
        copy_rows(k_TD[SIDE:], qkv_T3D[:, G], padded(T))

        for head in range(h * G, (h + 1) * G):
            for top in range(0, T, SIDE):  # the first of 32 queries
                oldest, seen = _first_tile(top, window), top + SIDE
                copy_rows(k_TD, qkv_T3D[top:seen, head - h * G], SIDE)
                rows_into_panel(q_DS, k_TD, depth)
                for key in range(oldest, seen, SIDE):
                    multiply(scores_TS[key:], k_TD[SIDE + key :], q_DS, depth, False)

                normalisers = full(0.0), full(0.0)
                for lane in (0, LANES):
                    query, peak, normaliser = top + lane, full(-math.inf), full(0.0)
                    for key in range(oldest, query + LANES):
                        score = _visible(
                            load_whole(scores_TS[key], lane), query - key, window, -math.inf
                        )
                        peak = if_less(peak, score, score, peak)
                    for key in range(oldest, query + LANES, 2):
                        first = exp2((load_whole(scores_TS[key], lane) - peak) * scale)
                        second = exp2((load_whole(scores_TS[key + 1], lane) - peak) * scale)
                        first = _visible(first, query - key, window, 0.0)
                        second = _visible(second, query - key - 1, window, 0.0)
                        normaliser += first + second
                        if threshold:
                            seed, lines = seeds_BH[b, head], lane_numbers() + (start + query)
                            first *= dropout_factors(seed, lines, full(start + key), threshold)
                            second *= dropout_factors(seed, lines, full(start + key + 1), threshold)
                        store_pair(p_TS, key, lane, rounded(first, p_TS), rounded(second, p_TS))
                    for key in range(query + LANES, seen, 2):
                        store_pair(p_TS, key, lane, full(0.0), full(0.0))
                    store(lse_BHT[b, head, start:stop], query, peak * scale + log2(normaliser))
                    normalisers = normalisers[1], 1.0 / normaliser

                for d in range(0, depth, SIDE):
                    multiply(sums_DS[d:], v_DT[d:, oldest:], p_TS[oldest:], seen - oldest, False)
                for d in range(D):
                    store_whole(sums_DS[d], 0, load_whole(sums_DS[d], 0) * normalisers[0])
                    store_whole(sums_DS[d], LANES, load_whole(sums_DS[d], LANES) * normalisers[1])
                _store_transposed(
                    out_BTHD[b, start + top : min(start + seen, stop), head], sums_DS, rows_SD
                )


@kernel
def _attention_backward(
    worker: int, dqkv_BT3HD: Array, dout_BTHD: Array, out_BTHD: Array, lse_BHT: Array,
    qkv_BT3HD: Array, documents_X3: Array, window: int, seeds_BH: Array, threshold: int,
    all_heads: Array, all_columns: Array, all_panels: Array, all_transposed: Array,
    all_plain: Array, all_squares: Array, all_scores: Array, all_gradients: Array,
    all_sums: Array, all_rows: Array,
) -> None:  # fmt: skip
    thread, (_, _, sets, H, D) = thread_of(worker), qkv_BT3HD.shape
    kv_2TD, k_DT, panels = all_heads[thread], all_columns[thread], all_panels[thread]
    transposed_2DS, plain_2PSS = all_transposed[thread], all_plain[thread]  # of q and of dout
    p_SS, ds_SS, ds_TS = all_squares[thread, 0], all_squares[thread, 1], panels[0]
    scores_SS, dp_SS, delta_S = (
        all_scores[thread, 0],
        all_scores[thread, 1],
        all_scores[thread, 2, 0],
    )
    dkv_2PTS, sums_DS, rows_SD = all_gradients[thread], all_sums[thread], all_rows[thread]
    G, depth, root = sets - 2, padded(D), np.float32(1 / math.sqrt(D))

    # With p as keys by queries, and delta = sum(dout * out) for each query:
    # dv = dropout(p) @ dout      ds = p * (dropout(v @ dout.T) - delta) / sqrt(D)
    # dk = ds @ q                 dq.T = k.T @ ds
    for task in tasks(worker, len(documents_X3) * H):
        prepare_tiles(k_DT)
        h, b = task % H, documents_X3[task // H, 0]
        start, stop = documents_X3[task // H, 1], documents_X3[task // H, 2]
        qkv_T3D, dqkv_T3D = qkv_BT3HD[b, start:stop, :, h], dqkv_BT3HD[b, start:stop, :, h]
        T = stop - start
        _transpose(k_DT, qkv_T3D[:, G], panels)
        for which in range(2):
            copy_rows(kv_2TD[which, SIDE:], qkv_T3D[:, G + which], padded(T))

        for g in range(G):
            head = h * G + g
            for top in range(0, T, SIDE):  # the first of 32 queries
                times = slice(start + top, min(start + top + SIDE, stop))
                dout_SD, out_SD = dout_BTHD[b, times, head], out_BTHD[b, times, head]
                for which in range(2):
                    x_SD = dout_SD if which else qkv_BT3HD[b, times, g, h]
                    copy_rows(kv_2TD[0], x_SD, SIDE)
                    rows_into_panel(transposed_2DS[which], kv_2TD[0], depth)
                    fill_panels(plain_2PSS[which], x_SD)
                for i in range(SIDE):
                    products = full(0.0)
                    for d in range(0, D if i < len(out_SD) else 0, LANES):
                        products += load(dout_SD[i], d) * load(out_SD[i], d)
                    delta_S[i] = lane_sum(products)

                oldest, seen = _first_tile(top, window), top + SIDE
                for left in range(oldest, seen, SIDE):  # the first of 32 keys
                    multiply(scores_SS, kv_2TD[0, SIDE + left :], transposed_2DS[0], depth, False)
                    multiply(dp_SS, kv_2TD[1, SIDE + left :], transposed_2DS[1], depth, False)
                    for lane in (0, LANES):
                        query, earlier = top + lane, full(0.0)
                        lse, delta = (
                            load(lse_BHT[b, head, start:stop], query),
                            load_whole(delta_S, lane),
                        )
                        for i in range(SIDE):
                            p = exp2(load_whole(scores_SS[i], lane) * (root * LOG2_E) - lse)
                            p, kept = _visible(p, query - left - i, window, 0.0), full(1.0)
                            if threshold:
                                lines, key = (
                                    lane_numbers() + (start + query),
                                    full(start + left + i),
                                )
                                kept = dropout_factors(seeds_BH[b, head], lines, key, threshold)
                            ds = rounded(
                                p * (load_whole(dp_SS[i], lane) * kept - delta) * root, ds_SS
                            )
                            store_whole(p_SS[i], lane, p * kept)
                            store_whole(ds_SS[i], lane, ds)
                            if i % 2:
                                store_pair(ds_TS, left + i - 1, lane, earlier, ds)
                            earlier = ds
                    adds = g > 0 or left < top  # these keys have met earlier queries
                    for part in range(depth // SIDE):
                        multiply(dkv_2PTS[0, part, left:], ds_SS, plain_2PSS[0, part], SIDE, adds)
                        multiply(dkv_2PTS[1, part, left:], p_SS, plain_2PSS[1, part], SIDE, adds)

                for d in range(0, depth, SIDE):
                    multiply(sums_DS[d:], k_DT[d:, oldest:], ds_TS[oldest:], seen - oldest, False)
                _store_transposed(dqkv_BT3HD[b, times, g, h], sums_DS, rows_SD)

        for t in range(T):
            for which in range(2):
                for d in range(0, D, LANES):
                    store(dqkv_T3D[t, G + which], d, load_whole(dkv_2PTS[which, d >> 5, t], d & 31))


@functools.lru_cache(16)
def _whole_rows(B: int, T: int) -> Array:
    return np.array([(row, 0, T) for row in range(B)])


def _documents(B: int, T: int, positions_BT: Array | None) -> Array:
    """The row, start and stop of each document. A row that is not packed is one."""
    if positions_BT is None:
        return _whole_rows(B, T)
    starts = np.flatnonzero(positions_BT == 0)
    rows, stops = starts // T, np.append(starts[1:], B * T)
    return np.stack([rows, starts - rows * T, stops - rows * T], 1)


def attention_forward(
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array,
    *, positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
    window: int | None = None,
) -> None:  # fmt: skip
    (B, T, _, _, D), dtype = qkv_BT3HD.shape, qkv_BT3HD.dtype
    length, depth = T + -T % SIDE, D + -D % SIDE
    _attention_forward(
        out_BTHD, lse_BHT, qkv_BT3HD, _documents(B, T, positions_BT),
        window or length, or_nothing(seeds_BH, np.int32, 2), threshold_for(seeds_BH, dropout),
        workspace("heads", dtype, SIDE + length, depth),  # 32 queries, and then the keys
        workspace("columns", dtype, depth, length + SIDE),
        workspace("panels", dtype, depth // SIDE, length, SIDE),
        workspace("transposed", dtype, depth, SIDE),
        workspace("scores", np.float32, length, SIDE),
        workspace("sums", np.float32, depth, SIDE),
        workspace("rows", np.float32, SIDE, depth),
    )  # fmt: skip


def attention_backward(
    dqkv_BT3HD: Array, dbias_3HD: Array | None, dout_BTHD: Array,
    out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array, *, accumulate: bool,
    positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
    window: int | None = None,
) -> None:  # fmt: skip
    (B, T, _, _, D), dtype = qkv_BT3HD.shape, qkv_BT3HD.dtype
    length, depth = T + -T % SIDE, D + -D % SIDE
    _attention_backward(
        dqkv_BT3HD, dout_BTHD, out_BTHD, lse_BHT, qkv_BT3HD, _documents(B, T, positions_BT),
        window or length, or_nothing(seeds_BH, np.int32, 2), threshold_for(seeds_BH, dropout),
        workspace("heads", dtype, 2, SIDE + length, depth),  # 32 spare rows, and then k or v
        workspace("columns", dtype, depth, length + SIDE),
        workspace("panels", dtype, depth // SIDE, length, SIDE),
        workspace("transposed", dtype, 2, depth, SIDE),
        workspace("plain", dtype, 2, depth // SIDE, SIDE, SIDE),
        workspace("squares", dtype, 2, SIDE, SIDE),
        workspace("scores", np.float32, 3, SIDE, SIDE),
        workspace("gradients", np.float32, 2, depth // SIDE, length, SIDE),
        workspace("sums", np.float32, depth, SIDE),
        workspace("rows", np.float32, SIDE, depth),
    )  # fmt: skip
    if dbias_3HD is not None:
        bias_backward(dbias_3HD.reshape(-1), dqkv_BT3HD.reshape(B * T, -1), accumulate=accumulate)
