"""The Triton kernels of causal flash attention. `attention` explains and launches them.

Scores are kept in base 2: `SCALE` is log2(e) / sqrt(D), and `lse` is a base-2 log-sum-exp. Rows
past T load as zeros; the causal mask hides them as keys, and as queries they have no gradient.

`H` counts the heads of keys and values, and `G` heads of queries share each. A token's row of QKV
is G + 2 sets of H heads, and its row of the output is H groups of G heads.

Pass a loaded tile to `tl.dot` as it is. Computing on it first, to keep it in registers, gave wrong
results on Hopper with Triton 3.6 when the tile came from the copy engine.
"""

import triton
import triton.language as tl

from kernels_triton._support.limits import MAX_HEAD_SIZE
from kernels_triton._support.window import load_window, store_window

_LN_2 = tl.constexpr(0.6931471805599453)


def head_block(head_size: int) -> int:
    """The tile width for a head: a power of two, and at least the 16 that a product needs."""
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"attention takes head sizes up to {MAX_HEAD_SIZE}, not {head_size}")
    return max(16, triton.next_power_of_2(head_size))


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
def _store_column_sums(
    partials: tl.tensor, sums: tl.tensor, batch: tl.tensor, start: tl.tensor, column: tl.tensor,
    T: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's share of the QKV bias gradient."""
    if partials is not None:
        part = batch.to(tl.int64) * tl.cdiv(T, ROWS) + start // ROWS
        d = tl.arange(0, sums.shape[0])
        tl.store(partials + part * WIDTH + column + d, sums, d < D)


@triton.jit
def attention_forward(
    out: tl.tensor, lse: tl.tensor, queries: tl.tensor, keys: tl.tensor, T: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = H * G * D  # the width of the output
    W: tl.constexpr = (G + 2) * H * D  # and of QKV
    batch, head, rank = _place(T, H * G, QUERIES, GROUP)
    start = (tl.cdiv(T, QUERIES) - 1 - rank) * QUERIES
    rows = start + tl.arange(0, QUERIES)
    column = head * D
    q_column, k_column, v_column = _columns(head // G, head % G, H, G, D)
    q = load_window(queries, batch, start, q_column, T, D, W, QUERIES, BLOCK_D, WHOLE, TMA)

    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    normaliser = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK_D], tl.float32)
    for key in range(0, tl.minimum(start + QUERIES, T), KEYS):
        k = load_window(keys, batch, key, k_column, T, D, W, KEYS, BLOCK_D, WHOLE, TMA)
        v = load_window(keys, batch, key, v_column, T, D, W, KEYS, BLOCK_D, WHOLE, TMA)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        if key + KEYS > start:  # only tiles on the diagonal hold any of the future
            seen = (rows - key)[:, None] >= tl.arange(0, KEYS)[None, :]
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        p = tl.exp2(scores * SCALE - higher[:, None])
        shrink = tl.exp2(peak - higher)
        normaliser = normaliser * shrink + tl.sum(p, 1)
        mixed = tl.dot(p.to(v.dtype), v, mixed * shrink[:, None], input_precision=PRECISION)
        peak = higher

    mixed *= (1.0 / normaliser)[:, None]
    store_window(out, mixed.to(q.dtype), batch, start, column, T, D, C, WHOLE, TMA)
    lse += (batch.to(tl.int64) * (H * G) + head) * T
    tl.store(lse + rows, peak + tl.log2(normaliser), rows < T)


# Backward, from section 3.1 of FlashAttention-2 (Dao, 2023), with p recomputed from lse:
#   dv = p.T @ dout       ds = p * (dout @ v.T - delta),  delta = sum(dout * out) over each row
#   dq = ds @ k / sqrt(D)     dk = ds.T @ q / sqrt(D)


@triton.jit
def attention_backward_queries(
    dqkv: tl.tensor, deltas: tl.tensor, partials: tl.tensor, dout: tl.tensor, out: tl.tensor,
    lse: tl.tensor, queries: tl.tensor, keys: tl.tensor, T: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = H * G * D  # the width of the output
    W: tl.constexpr = (G + 2) * H * D  # and of QKV
    batch, head, rank = _place(T, H * G, QUERIES, GROUP)
    start = (tl.cdiv(T, QUERIES) - 1 - rank) * QUERIES
    rows = start + tl.arange(0, QUERIES)
    column = head * D
    q_column, k_column, v_column = _columns(head // G, head % G, H, G, D)
    q = load_window(queries, batch, start, q_column, T, D, W, QUERIES, BLOCK_D, WHOLE, TMA)
    do = load_window(dout, batch, start, column, T, D, C, QUERIES, BLOCK_D, WHOLE, TMA)
    o = load_window(out, batch, start, column, T, D, C, QUERIES, BLOCK_D, WHOLE, TMA)
    statistics = (batch.to(tl.int64) * (H * G) + head) * T + rows
    log_sum = tl.load(lse + statistics, rows < T, other=0.0)
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(deltas + statistics, delta, rows < T)

    dq = tl.zeros([QUERIES, BLOCK_D], tl.float32)
    for key in range(0, tl.minimum(start + QUERIES, T), KEYS):
        k = load_window(keys, batch, key, k_column, T, D, W, KEYS, BLOCK_D, WHOLE, TMA)
        v = load_window(keys, batch, key, v_column, T, D, W, KEYS, BLOCK_D, WHOLE, TMA)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        if key + KEYS > start:
            seen = (rows - key)[:, None] >= tl.arange(0, KEYS)[None, :]
            scores = tl.where(seen, scores, -float("inf"))
        p = tl.exp2(scores * SCALE - log_sum[:, None])
        ds = p * (tl.dot(do, v.T, input_precision=PRECISION) - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION)

    dq *= SCALE * _LN_2
    store_window(dqkv, dq.to(q.dtype), batch, start, q_column, T, D, W, WHOLE, TMA)
    _store_column_sums(partials, tl.sum(dq, 0), batch, start, q_column, T, D, C, QUERIES)


@triton.jit
def attention_backward_keys(
    dqkv: tl.tensor, partials: tl.tensor, dout: tl.tensor, deltas: tl.tensor,
    lse: tl.tensor, queries: tl.tensor, keys: tl.tensor, T: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = H * G * D
    W: tl.constexpr = (G + 2) * H * D
    batch, h, rank = _place(T, H, KEYS, GROUP)
    start = rank * KEYS
    rows = start + tl.arange(0, KEYS)
    _, k_column, v_column = _columns(h, 0, H, G, D)
    k = load_window(keys, batch, start, k_column, T, D, W, KEYS, BLOCK_D, WHOLE, TMA)
    v = load_window(keys, batch, start, v_column, T, D, W, KEYS, BLOCK_D, WHOLE, TMA)

    # Tiles here are transposed, keys by queries, so that p and ds feed products from registers.
    dk = tl.zeros([KEYS, BLOCK_D], tl.float32)
    dv = tl.zeros([KEYS, BLOCK_D], tl.float32)
    for g in range(G):  # a key's gradient comes from every query that shares it
        q_column, head = _columns(h, g, H, G, D)[0], h * G + g
        statistics = (batch.to(tl.int64) * (H * G) + head) * T
        for query in range(start // QUERIES * QUERIES, T, QUERIES):
            q = load_window(queries, batch, query, q_column, T, D, W, QUERIES, BLOCK_D, WHOLE, TMA)
            do = load_window(dout, batch, query, head * D, T, D, C, QUERIES, BLOCK_D, WHOLE, TMA)
            at = query + tl.arange(0, QUERIES)
            log_sum = tl.load(lse + statistics + at, (at < T) | WHOLE, other=0.0)
            delta = tl.load(deltas + statistics + at, (at < T) | WHOLE, other=0.0)
            scores = tl.dot(k, q.T, input_precision=PRECISION)
            if query < start + KEYS:
                seen = (rows - query)[:, None] <= tl.arange(0, QUERIES)[None, :]
                scores = tl.where(seen, scores, -float("inf"))
            p = tl.exp2(scores * SCALE - log_sum[None, :])
            dv = tl.dot(p.to(do.dtype), do, dv, input_precision=PRECISION)
            ds = p * (tl.dot(v, do.T, input_precision=PRECISION) - delta[None, :])
            dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=PRECISION)

    dk *= SCALE * _LN_2
    store_window(dqkv, dk.to(k.dtype), batch, start, k_column, T, D, W, WHOLE, TMA)
    store_window(dqkv, dv.to(v.dtype), batch, start, v_column, T, D, W, WHOLE, TMA)
    # A key bias shifts a whole row of scores, which softmax ignores: dk sums to exactly 0.
    zeros = tl.zeros([BLOCK_D], tl.float32)
    _store_column_sums(partials, zeros, batch, start, k_column - C, T, D, W - C, KEYS)
    _store_column_sums(partials, tl.sum(dv, 0), batch, start, v_column - C, T, D, W - C, KEYS)
