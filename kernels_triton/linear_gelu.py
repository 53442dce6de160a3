"""Matrix products with GELU as their epilogue, which saves passes over the widest activations.

    forward:   pre = x @ weight.T,  out = gelu(pre + bias)
    backward:  dpre = (dnext @ next_weight) * gelu'(pre + bias),  dbias = column sums of dpre

Arithmetic limits both, so they pay only where Triton's product keeps up with BLAS. Wherever the
tile table has no measured winner, or there is no bias, the launchers call BLAS and then the kernels
of `gelu`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import device, tiles
from kernels_triton._support.launch import Sizes, kernel, scratch
from kernels_triton._support.product import product_halves, take_grid
from kernels_triton._support.sum_rows import sum_rows
from kernels_triton._support.window import describable, load_window, store_window, windows
from kernels_triton.gelu import form, gelu, gelu_backward, gelu_forward, gelu_slope
from kernels_triton.linear import linear_backward_input, linear_forward


@triton.jit
def _epilogue(
    product: tl.tensor, fetched: tl.tensor, out: tl.tensor, pre: tl.tensor, partials: tl.tensor,
    bias: tl.tensor, row: tl.tensor, column: tl.tensor, N: tl.tensor,
    F: tl.constexpr, FORM: tl.constexpr, WHOLE: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """`fetched` is this window of `pre`, if backward has loaded it already."""
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    columns = column + tl.arange(0, COLUMNS)
    shift = tl.load(bias + columns, columns < F, other=0.0).to(tl.float32)[None, :]
    if partials is None:
        # GELU sees what is stored, as it does in backward and in recomputation.
        stored = product.to(bias.dtype.element_ty)
        store_window(pre, stored, 0, row, column, N, F - column, F, WHOLE, TMA)
        result = gelu(stored.to(tl.float32) + shift, FORM)
    else:
        if fetched is None:
            stored = load_window(pre, 0, row, column, N, F - column, F, ROWS, COLUMNS, WHOLE, TMA)
        else:
            stored = fetched
        result = product * gelu_slope(stored.to(tl.float32) + shift, FORM)
    store_window(out, result.to(stored.dtype), 0, row, column, N, F - column, F, WHOLE, TMA)
    if partials is not None:
        part = (row // ROWS).to(tl.int64)
        tl.store(partials + part * F + columns, tl.sum(result, 0), columns < F)


@triton.jit
def _one_tile(
    tile: tl.tensor, out: tl.tensor, pre: tl.tensor, partials: tl.tensor,
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, N: tl.tensor, F: tl.constexpr, C: tl.constexpr,
    FORM: tl.constexpr, PRECISION: tl.constexpr, WHOLE: tl.constexpr, PREFETCH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (F + COLUMNS - 1) // COLUMNS
    HALF: tl.constexpr = COLUMNS // 2
    row = tl.cast(tile // ACROSS * ROWS, tl.int32)
    left = tl.cast(tile % ACROSS * COLUMNS, tl.int32)

    # Backward may ask for `pre` before the product, and not wait for it twice at the end. These are
    # plain loads, which nothing waits for until they are used. The copy engine's would stall here.
    left_pre, right_pre = None, None
    if PREFETCH:
        left_pre = load_window(pre, 0, row, left, N, F - left, F, ROWS, HALF, WHOLE, False)
        right_pre = load_window(
            pre, 0, row, left + HALF, N, F - left - HALF, F, ROWS, HALF, WHOLE, False
        )
    first, second = product_halves(
        x, w, row, left, N, F, C, partials is None, PRECISION, WHOLE, ROWS, COLUMNS, DEPTH, TMA
    )
    _epilogue(first, left_pre, out, pre, partials, bias, row, left, N, F, FORM, WHOLE, TMA)
    _epilogue(second, right_pre, out, pre, partials, bias, row, left + HALF, N, F, FORM, WHOLE, TMA)


@kernel
def _linear_gelu(
    out: tl.tensor, pre: tl.tensor, partials: tl.tensor,
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, N: tl.tensor, F: tl.constexpr, C: tl.constexpr,
    FORM: tl.constexpr, PRECISION: tl.constexpr, WHOLE: tl.constexpr, PERSISTENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
    FLATTEN: tl.constexpr, PREFETCH: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Backward if there are `partials` for the bias gradient, and otherwise forward."""
    if PERSISTENT:
        count = tl.cdiv(N, ROWS) * ((F + COLUMNS - 1) // COLUMNS)
        for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
            _one_tile(
                tile, out, pre, partials, x, w, bias, N, F, C,
                FORM, PRECISION, WHOLE, PREFETCH, ROWS, COLUMNS, DEPTH, TMA,
            )  # fmt: skip
    else:  # a loop of one turn would still cost a staging buffer in shared memory
        _one_tile(
            tl.program_id(0), out, pre, partials, x, w, bias, N, F, C,
            FORM, PRECISION, WHOLE, PREFETCH, ROWS, COLUMNS, DEPTH, TMA,
        )  # fmt: skip


def _tile(name: str, sizes: Sizes, dtype: torch.dtype) -> tiles.Tile:
    shape = f"{sizes['C']}x{sizes['F']}"
    return tiles.choose(name, f"{8 * dtype.itemsize}bit", shape, tiles.load(sizes["N"]))


def _launch(
    tile: tiles.Tile, out_NF: Tensor, pre_NF: Tensor, partials: Tensor | None,
    x_NC: Tensor, weight: Tensor, bias_F: Tensor, erf: bool,
) -> None:  # fmt: skip
    (N, F), C = out_NF.shape, x_NC.shape[1]
    rows, columns, depth = tile["ROWS"], tile["COLUMNS"], tile["DEPTH"]
    tma = tile["TMA"] = tile["TMA"] and describable(out_NF, pre_NF, x_NC, weight)
    programs = take_grid(tile, N, F)
    half = rows, columns // 2
    weights = (columns, depth) if partials is None else (depth, columns)
    pre = windows(pre_NF[None], *half, tma and not tile.get("PREFETCH"))
    _linear_gelu[(programs,)](
        windows(out_NF[None], *half, tma), pre, partials,
        windows(x_NC[None], rows, depth, tma), windows(weight[None], *weights, tma),
        bias_F, N, F, C, form(x_NC.dtype, erf), device.dot_precision(x_NC.dtype),
        N % rows == F % columns == C % depth == 0, **tile,
    )  # fmt: skip


def linear_gelu_forward(
    out_NF: Tensor, pre_NF: Tensor, x_NC: Tensor, weight_FC: Tensor, bias_F: Tensor | None,
    *, erf: bool = False,
) -> None:  # fmt: skip
    """Overwrite `pre_NF` with x @ weight.T, and `out_NF` with gelu(pre + bias)."""
    sizes = Sizes().check(
        x_NC.dtype, out_NF=out_NF, pre_NF=pre_NF, x_NC=x_NC, weight_FC=weight_FC, bias_F=bias_F
    )
    tile = _tile("linear_gelu_forward", sizes, x_NC.dtype)
    if tile == tiles.LIBRARY or bias_F is None:
        linear_forward(pre_NF, x_NC, weight_FC)
        gelu_forward(out_NF, pre_NF, bias_F, erf=erf)
    else:
        _launch(tile, out_NF, pre_NF, None, x_NC, weight_FC, bias_F, erf)


def linear_gelu_backward(
    dpre_NF: Tensor, dbias_F: Tensor | None, dnext_NC: Tensor, next_weight_CF: Tensor,
    pre_NF: Tensor, bias_F: Tensor | None, *, accumulate: bool, erf: bool = False,
) -> None:  # fmt: skip
    """Go back through the linear layer that follows a GELU, and through that GELU.

    Overwrites `dpre_NF`. The fp32 `dbias_F` is overwritten, or added to if `accumulate`.
    """
    sizes = Sizes().check(
        pre_NF.dtype, dpre_NF=dpre_NF, dnext_NC=dnext_NC, next_weight_CF=next_weight_CF,
        pre_NF=pre_NF, bias_F=bias_F,
    ).check(torch.float32, dbias_F=dbias_F)  # fmt: skip
    tile = _tile("linear_gelu_backward", sizes, pre_NF.dtype)
    if tile == tiles.LIBRARY or bias_F is None or dbias_F is None:
        linear_backward_input(dpre_NF, dnext_NC, next_weight_CF)
        gelu_backward(dpre_NF, dbias_F, pre_NF, bias_F, accumulate=accumulate, erf=erf)
    else:
        partials_1PF = scratch("partials", 1, triton.cdiv(sizes["N"], tile["ROWS"]), sizes["F"])
        _launch(tile, dpre_NF, pre_NF, partials_1PF, dnext_NC, next_weight_CF, bias_F, erf)
        sum_rows([dbias_F], partials_1PF, accumulate)
