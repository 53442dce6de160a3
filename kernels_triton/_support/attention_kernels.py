"""The Triton kernels of causal flash attention. `attention` explains and launches them.

Scores are kept in base 2: `SCALE` is log2(e) / sqrt(D), and `lse` is a base-2 log-sum-exp. Rows
past T load as zeros; the causal mask hides them as keys, and as queries they have no gradient.

`H` counts the heads of keys and values, and `G` heads of queries share each. A token's row of QKV
is G + 2 sets of H heads, and its row of the output is H groups of G heads.

In a packed row, a query's position says how far back its document starts. The loops leave out the
tiles that lie wholly in other documents, or outside a sliding `window`. `seeds` has dropout's seed
for each head of each row.

A head is held as one tile or as two: `heads.py` has the few operations on it.

Pass a loaded tile to `tl.dot` as it is. Computing on it first, to keep it in registers, gave wrong
results on Hopper with Triton 3.6 when the tile came from the copy engine.
"""

import triton
import triton.language as tl

from kernels_triton._support import MAX_HEAD_SIZE
from kernels_triton._support.dropout import is_kept
from kernels_triton._support.heads import (
    add_weighted,
    dot_heads,
    load_head,
    scaled,
    store_column_sums,
    store_head,
    zero_head,
)
from kernels_triton._support.launch import kernel

_LN_2 = tl.constexpr(0.6931471805599453)


def head_block(head_size: int) -> int:
    """The tile width for a head: a power of two, and at least the 16 that a product needs."""
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"attention takes head sizes up to {MAX_HEAD_SIZE}, not {head_size}")
    return max(16, triton.next_power_of_2(head_size))


def tail_block(head_size: int) -> int:
    """The second tile's width, where half of `head_block` and that are narrower; or else 0."""
    half = head_block(head_size) // 2
    tail = max(16, triton.next_power_of_2(head_size - half))
    return tail if tail < half else 0


@triton.jit
def _place(T: tl.tensor, H: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """This program's batch row, head, and rank among that head's tiles.

    Programs start in order. Heads go in groups small enough for the L2 cache, and within a group
    all tiles of rank 0 come first. Rank 0 is the longest tile, so that short ones fill the end.
    """
    blocks = tl.cdiv(T, BLOCK)
    first = tl.program_id(0) // (GROUP * blocks) * GROUP
    members = tl.minimum(tl.num_programs(0) // blocks - first, GROUP)
    within = tl.program_id(0) - first * blocks
    pair = first + within % members
    return pair // H, pair % H, within // members


@triton.jit
def _columns(
    h: tl.tensor, g: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Where query [g, h] starts in a row of QKV, and where its key and its value do."""
    return (g * H + h) * D, (G * H + h) * D, ((G + 1) * H + h) * D


@triton.jit
def _first_keys(
    positions: tl.tensor, window: tl.tensor, batch: tl.tensor, rows: tl.tensor, T: tl.tensor
) -> tl.tensor:
    """Where each query's document or window starts. Rows past T count as the last."""
    rows = tl.minimum(rows, T - 1)
    if positions is None:
        earlier = window - 1
    else:
        earlier = tl.load(positions + batch.to(tl.int64) * T + rows)
        if window is not None:
            earlier = tl.minimum(earlier, window - 1)
    return tl.maximum(rows - earlier, 0)


@triton.jit
def _document_ends(
    positions: tl.tensor, batch: tl.tensor, start: tl.tensor, T: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """For each key of a tile, the first later token that starts a document; or else T."""
    rows, ends = start + tl.arange(0, KEYS), tl.zeros([KEYS], tl.int32) + T
    ahead = start
    while (ahead < T) & (tl.max(ends) == T):
        later = (ahead + tl.arange(0, 64))[None, :]
        starts_one = tl.load(positions + batch.to(tl.int64) * T + later, later < T, other=1) == 0
        ends = tl.minimum(ends, tl.min(tl.where(starts_one & (later > rows[:, None]), later, T), 1))
        ahead += 64
    return ends


@triton.jit
def _visible(
    scores: tl.tensor, rows: tl.tensor, firsts: tl.tensor, key: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """A tile of scores, queries by keys, with -inf for the future and for keys before `firsts`."""
    KEYS: tl.constexpr = scores.shape[1]
    columns = tl.arange(0, KEYS)[None, :]
    if key + KEYS > start:  # only tiles on the diagonal hold any of the future
        scores = tl.where((rows - key)[:, None] >= columns, scores, -float("inf"))
    if firsts is not None:
        scores = tl.where((firsts - key)[:, None] <= columns, scores, -float("inf"))
    return scores


@kernel
def attention_forward(
    out: tl.tensor, lse: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    positions: tl.tensor, window: tl.tensor, seeds: tl.tensor, T: tl.tensor, DROPOUT: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_D: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = H * G * D  # the width of the output
    W: tl.constexpr = (G + 2) * H * D  # and of QKV
    HEAD: tl.constexpr = (D, BLOCK_D, TAIL, WHOLE, TMA)
    batch, head, rank = _place(T, H * G, QUERIES, GROUP)
    start = (tl.cdiv(T, QUERIES) - 1 - rank) * QUERIES
    rows = start + tl.arange(0, QUERIES)
    column = head * D
    q_column, k_column, v_column = _columns(head // G, head % G, H, G, D)
    q = load_head(queries, batch, start, q_column, T, W, QUERIES, HEAD)

    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    normaliser = tl.zeros([QUERIES], tl.float32)
    mixed = zero_head(QUERIES, HEAD)
    firsts, first_key = None, 0
    if positions is not None or window is not None:
        firsts = _first_keys(positions, window, batch, rows, T)
        first_key = tl.min(firsts) // KEYS * KEYS
        peak = tl.full([QUERIES], -1e30, tl.float32)  # a query may see none of the first tile
    if seeds is not None:
        seed = tl.load(seeds + batch * (H * G) + head)
    for key in range(first_key, tl.minimum(start + QUERIES, T), KEYS):
        k = load_head(keys, batch, key, k_column, T, W, KEYS, HEAD)
        v = load_head(keys, batch, key, v_column, T, W, KEYS, HEAD)
        scores = _visible(dot_heads(q, k, PRECISION), rows, firsts, key, start)
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        p = tl.exp2(scores * SCALE - higher[:, None])
        shrink = tl.exp2(peak - higher)
        normaliser = normaliser * shrink + tl.sum(p, 1)
        if seeds is not None:
            kept = is_kept(seed, rows[:, None], (key + tl.arange(0, KEYS))[None, :], DROPOUT)
            p = tl.where(kept, p, 0.0)
        mixed = add_weighted(scaled(mixed, shrink[:, None]), p, v, PRECISION)
        peak = higher

    mixed = scaled(mixed, (1 / (1 - DROPOUT) / normaliser)[:, None])
    store_head(out, mixed, q[0].dtype, batch, start, column, T, C, HEAD)
    lse += (batch.to(tl.int64) * (H * G) + head) * T
    tl.store(lse + rows, peak + tl.log2(normaliser), rows < T)


# Backward, from section 3.1 of FlashAttention-2 (Dao, 2023), with p recomputed from lse:
#   dv = dropout(p).T @ dout    ds = p * (dropout(dout @ v.T) - delta), delta = sum(dout * out)
#   dq = ds @ k / sqrt(D)       dk = ds.T @ q / sqrt(D)


@kernel
def attention_backward_queries(
    dqkv: tl.tensor, deltas: tl.tensor, partials: tl.tensor, dout: tl.tensor, out: tl.tensor,
    lse: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    positions: tl.tensor, window: tl.tensor, seeds: tl.tensor, T: tl.tensor, DROPOUT: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_D: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = H * G * D  # the width of the output
    W: tl.constexpr = (G + 2) * H * D  # and of QKV
    HEAD: tl.constexpr = (D, BLOCK_D, TAIL, WHOLE, TMA)
    batch, head, rank = _place(T, H * G, QUERIES, GROUP)
    start = (tl.cdiv(T, QUERIES) - 1 - rank) * QUERIES
    rows = start + tl.arange(0, QUERIES)
    column = head * D
    q_column, k_column, v_column = _columns(head // G, head % G, H, G, D)
    q = load_head(queries, batch, start, q_column, T, W, QUERIES, HEAD)
    do = load_head(dout, batch, start, column, T, C, QUERIES, HEAD)
    o = load_head(out, batch, start, column, T, C, QUERIES, HEAD)
    statistics = (batch.to(tl.int64) * (H * G) + head) * T + rows
    log_sum = tl.load(lse + statistics, rows < T, other=0.0)
    delta = tl.sum(do[0].to(tl.float32) * o[0].to(tl.float32), 1)
    if TAIL:
        delta += tl.sum(do[1].to(tl.float32) * o[1].to(tl.float32), 1)
    tl.store(deltas + statistics, delta, rows < T)

    dq = zero_head(QUERIES, HEAD)
    firsts, first_key = None, 0
    if positions is not None or window is not None:
        firsts = _first_keys(positions, window, batch, rows, T)
        first_key = tl.min(firsts) // KEYS * KEYS
    if seeds is not None:
        seed = tl.load(seeds + batch * (H * G) + head)
    for key in range(first_key, tl.minimum(start + QUERIES, T), KEYS):
        k = load_head(keys, batch, key, k_column, T, W, KEYS, HEAD)
        v = load_head(keys, batch, key, v_column, T, W, KEYS, HEAD)
        scores = _visible(dot_heads(q, k, PRECISION), rows, firsts, key, start)
        p = tl.exp2(scores * SCALE - log_sum[:, None])
        dp = dot_heads(do, v, PRECISION)
        if seeds is not None:
            kept = is_kept(seed, rows[:, None], (key + tl.arange(0, KEYS))[None, :], DROPOUT)
            dp = tl.where(kept, dp * (1 / (1 - DROPOUT)), 0.0)
        ds = p * (dp - delta[:, None])
        dq = add_weighted(dq, ds, k, PRECISION)

    dq = scaled(dq, SCALE * _LN_2)
    store_head(dqkv, dq, q[0].dtype, batch, start, q_column, T, W, HEAD)
    store_column_sums(partials, dq, batch, start, q_column, T, C, QUERIES, D)


@kernel
def attention_backward_keys(
    dqkv: tl.tensor, partials: tl.tensor, dout: tl.tensor, deltas: tl.tensor,
    lse: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    positions: tl.tensor, window: tl.tensor, seeds: tl.tensor, T: tl.tensor, DROPOUT: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_D: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = H * G * D
    W: tl.constexpr = (G + 2) * H * D
    HEAD: tl.constexpr = (D, BLOCK_D, TAIL, WHOLE, TMA)
    batch, h, rank = _place(T, H, KEYS, GROUP)
    start = rank * KEYS
    rows = start + tl.arange(0, KEYS)
    _, k_column, v_column = _columns(h, 0, H, G, D)
    k = load_head(keys, batch, start, k_column, T, W, KEYS, HEAD)
    v = load_head(keys, batch, start, v_column, T, W, KEYS, HEAD)

    # Tiles here are transposed, keys by queries, so that p and ds feed products from registers.
    dk = zero_head(KEYS, HEAD)
    dv = zero_head(KEYS, HEAD)
    end = T
    if positions is not None:
        ends = _document_ends(positions, batch, start, T, KEYS)
    if window is not None:
        ends = tl.minimum(rows + window, T if positions is None else ends)
    if positions is not None or window is not None:
        end = tl.max(ends)
    for g in range(G):  # a key's gradient comes from every query that shares it
        q_column, head = _columns(h, g, H, G, D)[0], h * G + g
        statistics = (batch.to(tl.int64) * (H * G) + head) * T
        if seeds is not None:
            seed = tl.load(seeds + batch * (H * G) + head)
        for query in range(start // QUERIES * QUERIES, end, QUERIES):
            q = load_head(queries, batch, query, q_column, T, W, QUERIES, HEAD)
            do = load_head(dout, batch, query, head * D, T, C, QUERIES, HEAD)
            at = query + tl.arange(0, QUERIES)
            log_sum = tl.load(lse + statistics + at, (at < T) | WHOLE, other=0.0)
            delta = tl.load(deltas + statistics + at, (at < T) | WHOLE, other=0.0)
            scores = dot_heads(k, q, PRECISION)
            if query < start + KEYS:
                seen = (rows - query)[:, None] <= tl.arange(0, QUERIES)[None, :]
                scores = tl.where(seen, scores, -float("inf"))
            if positions is not None or window is not None:
                is_own = (ends - query)[:, None] > tl.arange(0, QUERIES)[None, :]
                scores = tl.where(is_own, scores, -float("inf"))
            p = tl.exp2(scores * SCALE - log_sum[None, :])
            if seeds is None:
                dv = add_weighted(dv, p, do, PRECISION)
                dp = dot_heads(v, do, PRECISION)
            else:
                kept = is_kept(seed, at[None, :], rows[:, None], DROPOUT)
                factors = tl.where(kept, 1 / (1 - DROPOUT), 0.0)
                dv = add_weighted(dv, p * factors, do, PRECISION)
                dp = dot_heads(v, do, PRECISION) * factors
            ds = p * (dp - delta[None, :])
            dk = add_weighted(dk, ds, q, PRECISION)

    store_head(dqkv, scaled(dk, SCALE * _LN_2), k[0].dtype, batch, start, k_column, T, W, HEAD)
    store_head(dqkv, dv, v[0].dtype, batch, start, v_column, T, W, HEAD)
    # A key bias shifts a whole row of scores, which softmax ignores: dk sums to exactly 0.
    store_column_sums(partials, zero_head(1, HEAD), batch, start, k_column - C, T, W - C, KEYS, D)
    store_column_sums(partials, dv, batch, start, v_column - C, T, W - C, KEYS, D)
