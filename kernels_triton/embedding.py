"""Token plus position embedding: out[b, t] = wte[tokens[b, t]] + wpe[t].

Backward sorts the tokens, so that one program owns each distinct token and adds its rows in a fixed
order, with no atomics. The commonest token has thousands of rows, too many for one program: runs
are cut into segments, and a second launch adds up what the later segments carry. Memory limits
both directions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.dropout import checked_rate, dropped
from kernels_triton._support.launch import Sizes, kernel, scratch

_SEGMENT = 64


@kernel
def _embedding_forward(
    out: tl.tensor, tokens: tl.tensor, wte: tl.tensor, mean_row: tl.tensor, wpe: tl.tensor,
    positions: tl.tensor, seeds: tl.tensor,
    N: tl.tensor, T: tl.tensor, V: tl.tensor, S: tl.tensor,
    C: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < N) & (columns < C)
    token = tl.load(tokens + rows, rows < N, other=0)
    position = rows % T
    if positions is not None:
        position = tl.load(positions + rows, rows < N, other=0)
    known = mask & (token >= 0) & (token < V)
    x = tl.load(wte + token.to(tl.int64) * C + columns, known, other=0.0).to(tl.float32)
    if mean_row is not None:
        x += tl.where(known, tl.load(mean_row + columns, columns < C), 0.0)
    if wpe is not None:
        placed = mask & (position >= 0) & (position < S)
        x += tl.load(wpe + position.to(tl.int64) * C + columns, placed, other=0.0).to(tl.float32)
    x = dropped(x, seeds, rows, columns, N, T, DROPOUT)
    tl.store(out + rows.to(tl.int64) * C + columns, x, mask)


@kernel
def _embedding_backward(
    dwte: tl.tensor, carries: tl.tensor, carried_tokens: tl.tensor,
    dout: tl.tensor, tokens: tl.tensor, order: tl.tensor, N: tl.tensor, V: tl.tensor,
    C: tl.constexpr, SEGMENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Add each run of equal `tokens` to `dwte`. With `carries`, cut runs at each segment's end."""
    place = tl.program_id(0)
    token = tl.load(tokens + place)
    opens = token != tl.load(tokens + place - 1, place > 0, other=-1)
    works, stop, segment = opens, N, place // SEGMENT
    if carries is not None:
        works |= place % SEGMENT == 0
        stop = tl.minimum((segment + 1) * SEGMENT, N)
        tl.store(carried_tokens + segment, tl.where(opens, -1, token), place % SEGMENT == 0)

    if works & (token >= 0) & (token < V):
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros([COLUMNS], tl.float32)
        upcoming = token
        while upcoming == token:
            places = (place + tl.arange(0, ROWS))[:, None]
            same = tl.load(tokens + places, places < stop, other=-1) == token
            rows = places.to(tl.int64)
            if order is not None:
                rows = tl.load(order + places, places < stop, other=0)
            mask = same & (columns < C)[None, :]
            tile = tl.load(dout + rows * C + columns[None, :], mask, other=0.0)
            sums += tl.sum(tile.to(tl.float32), 0)
            place += ROWS
            upcoming = tl.load(tokens + place, place < stop, other=-1)
        at = dwte + token.to(tl.int64) * C + columns
        sums += tl.load(at, opens & (columns < C), other=0.0)
        tl.debug_barrier()  # several warps may hold a column: all read before one writes
        tl.store(at, sums, opens & (columns < C))
        if carries is not None:
            tl.store(carries + segment.to(tl.int64) * C + columns, sums, ~opens & (columns < C))


def embedding_forward(
    out_NC: Tensor, tokens_BT: Tensor, wte_VC: Tensor, wpe_SC: Tensor | None,
    *, mean_row_C: Tensor | None = None,
    positions_BT: Tensor | None = None, dropout: float = 0.0, seeds_B: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC`. An id outside the table embeds as 0.

    Any fp32 `mean_row_C` has been taken out of each row of `wte_VC`, and is added back. Any
    `positions_BT` take the place of 0, 1, 2... With `seeds_B`, the result has dropout.
    """
    sizes = Sizes().check(torch.int32, tokens_BT=tokens_BT)
    sizes["N"] = tokens_BT.numel()
    sizes.check(wte_VC.dtype, wte_VC=wte_VC, wpe_SC=wpe_SC, out_NC=out_NC)
    if sizes["T"] > sizes.setdefault("S", sizes["T"]) and positions_BT is None:
        raise ValueError(f"{sizes['T']} positions do not fit a table of {sizes['S']}")
    sizes.check(torch.int32, positions_BT=positions_BT, seeds_B=seeds_B)
    sizes.check(torch.float32, mean_row_C=mean_row_C)
    tile = tiles.choose("embedding_forward")
    grid = triton.cdiv(sizes["N"], tile["ROWS"]), triton.cdiv(sizes["C"], tile["COLUMNS"])
    _embedding_forward[grid](
        out_NC, tokens_BT, wte_VC, mean_row_C, wpe_SC, positions_BT, seeds_B,
        *(sizes[axis] for axis in "NTVSC"), checked_rate(seeds_B, dropout), **tile,
    )  # fmt: skip


def embedding_backward(dwte_VC: Tensor, dout_NC: Tensor, tokens_BT: Tensor) -> None:
    """Add each token's gradient to its row of `dwte_VC`. An id outside the table has none."""
    sizes = Sizes().check(torch.int32, tokens_BT=tokens_BT).check(torch.float32, dwte_VC=dwte_VC)
    sizes["N"] = tokens_BT.numel()
    sizes.check(dout_NC.dtype, dout_NC=dout_NC)
    sorted_N = scratch("sorted tokens", sizes["N"], dtype=torch.int32)
    order_N = scratch("token order", sizes["N"], dtype=torch.int64)
    torch.sort(tokens_BT.view(-1), stable=True, out=(sorted_N, order_N))
    tile = tiles.choose("embedding_backward")
    N, V, C = (sizes[axis] for axis in "NVC")
    across, segments = triton.cdiv(C, tile["COLUMNS"]), triton.cdiv(N, _SEGMENT)
    carries = scratch("partials", segments, C)
    carried = scratch("carried tokens", segments, dtype=torch.int32)
    _embedding_backward[N, across](
        dwte_VC, carries, carried, dout_NC, sorted_N, order_N, N, V, C, _SEGMENT, **tile
    )
    _embedding_backward[segments, across](
        dwte_VC, None, None, carries, carried, None, segments, V, C, _SEGMENT, **tile
    )
