"""Multiplying 32 by 32 tiles, and copying matrices into the two forms that a tile reads.

The left operand is 32 plain rows. The right one is a *panel*: an array of shape (K, 32), in which
bf16 has each even row interleaved with the next. `_tiles/tile.py` says why. The depth K of every
copy is padded with zeros to a multiple of 32.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kernels_cpu import _tiles
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.threads import Array
from kernels_cpu._support.vectors import LANES, full, load, prefetch, store_whole
from kernels_cpu._tiles import processor
from kernels_cpu._tiles.tile import BYTE, NUMBER, SIDE, WORD, Tile, offset

_BYTES = BYTE.as_pointer()
_ROWS_AHEAD = 8


def _tile_for(matrix: Any) -> Tile:
    return _tiles.for_type("bfloat16" if matrix.dtype == types.uint16 else str(matrix.dtype))


def _start_and_stride(context: Any, builder: Any, kind: Any, matrix: Any, *least_shape: Any) -> Any:
    """A matrix's address, and the bytes from row to row. Bounds checking demands its shape."""
    array = context.make_array(kind)(context, builder, matrix)
    if context.enable_boundscheck:
        for size, least in zip(
            cgutils.unpack_tuple(builder, array.shape), least_shape, strict=True
        ):
            least = NUMBER(least) if isinstance(least, int) else least
            cgutils.do_boundscheck(context, builder, builder.sub(least, NUMBER(1)), size)
    return builder.bitcast(array.data, _BYTES), builder.extract_value(array.strides, 0)


def _words(builder: Any, depth: Any, matrix: Any) -> Any:
    return builder.udiv(depth, NUMBER(32 // matrix.dtype.bitwidth))


@intrinsic
def prepare_tiles(_: Any, like: Any) -> Any:
    """Each task calls it before it multiplies arrays such as `like`."""
    return types.void(like), lambda context, builder, *_: _tile_for(like).emit_preparation(builder)


@intrinsic
def depth_multiple(_: Any, like: Any) -> Any:
    """`multiply` takes depths that are multiples of this."""
    return types.int64(like), lambda *_: NUMBER(_tile_for(like).depth_multiple)


@intrinsic
def bits_of(_: Any, like: Any) -> Any:
    """The bits of an array's type. The compiler knows them, and so drops the other types' code."""
    return types.int64(like), lambda *_: NUMBER(like.dtype.bitwidth)


def _call_tile(context: Any, builder: Any, signature: Any, args: Any) -> None:
    sums, a, panel, (_, depth), (_, adds), *ahead = zip(signature.args, args, strict=True)
    out, _ = _start_and_stride(context, builder, *sums, SIDE, SIDE)
    rows = _start_and_stride(context, builder, *a, SIDE, depth)
    columns, _ = _start_and_stride(context, builder, *panel, depth, SIDE)
    places = [x for matrix in ahead for x in _start_and_stride(context, builder, *matrix, 1, 1)]
    function = _tile_for(a[0]).function_in(builder.module, len(ahead))
    builder.call(function, [out, *rows, columns, _words(builder, depth, a[0]), adds, *places])


@intrinsic
def multiply(_: Any, sums: Any, a: Any, panel: Any, depth: Any, adds: Any) -> Any:
    """Overwrite `sums[:32]` with a[:32, :depth] @ panel[:depth], or add that to it."""
    return types.void(sums, a, panel, types.int64, types.boolean), _call_tile


@intrinsic
def multiply_and_fetch(
    _: Any, sums: Any, a: Any, panel: Any, depth: Any, adds: Any, first: Any, second: Any
) -> Any:
    """The same, while the first 32 rows and columns of two matrices are brought into the cache."""
    return types.void(sums, a, panel, types.int64, types.boolean, first, second), _call_tile


@intrinsic
def store_pair(_: Any, panel: Any, k: Any, column: Any, first: Any, second: Any) -> Any:
    """Store two vectors in rows k and k + 1 of a panel, where k is even. It does not round them."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, k, column, *vectors = args
        least = builder.add(k, NUMBER(2)), builder.add(column, NUMBER(LANES))
        start, stride = _start_and_stride(context, builder, panel, array, *least)
        if panel.dtype != types.float32:
            words = ir.VectorType(WORD, LANES)
            low, high = (builder.bitcast(x, words) for x in vectors)
            vectors = [builder.or_(builder.lshr(low, words([16] * LANES)), high)]
        for row, x in enumerate(vectors):
            place = offset(builder, start, (k, stride), (row, stride), (column, 4))
            builder.store(x, builder.bitcast(place, x.type.as_pointer()), align=4)

    return types.void(panel, types.int64, types.int64, first, second), codegen


def _transposer_in(module: Any) -> Any:
    """A function (target, its stride, source, its stride, rows, columns) on matrices of words."""
    if "transpose" in module.globals:
        return module.globals["transpose"]
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, NUMBER, _BYTES, NUMBER, NUMBER, NUMBER])
    function = ir.Function(module, kind, "transpose")
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    target, target_stride, source, source_stride, rows, columns = function.args
    builder, size = ir.IRBuilder(function.append_basic_block()), processor.register_lanes()
    words = ir.VectorType(WORD, size)

    def at(start: Any, stride: Any, row: Any, further: int, column: Any) -> Any:
        place = offset(builder, start, (row, stride), (further, stride), (column, 4))
        return builder.bitcast(place, words.as_pointer())

    with (
        cgutils.for_range_slice(builder, NUMBER(0), rows, NUMBER(size)) as (top, _),
        cgutils.for_range_slice(builder, NUMBER(0), columns, NUMBER(size)) as (left, _),
    ):
        square = [
            builder.load(at(source, source_stride, top, i, left), align=1) for i in range(size)
        ]
        # Swap the two off-diagonal halves, then the off-diagonal quarters of each half, and so on.
        for half in (size >> shift for shift in range(1, size.bit_length())):
            upper = words([size + j - half if j & half else j for j in range(size)])
            lower = words([size + j if j & half else j + half for j in range(size)])
            for i in (i for i in range(size) if not i & half):
                pair = square[i], square[i + half]
                square[i] = builder.shuffle_vector(*pair, upper)
                square[i + half] = builder.shuffle_vector(*pair, lower)
        for i, row in enumerate(square):
            builder.store(row, at(target, target_stride, left, i, top), align=1)
    builder.ret_void()
    return function


def _transposing(panel: Any, rows: Any, *, to_panel: bool) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        depth, words = args[2], _words(builder, args[2], rows)
        start, _ = _start_and_stride(context, builder, panel, args[0], depth, SIDE)
        of_panel = start, NUMBER(4 * SIDE)
        of_rows = _start_and_stride(context, builder, rows, args[1], SIDE, depth)
        if to_panel:
            builder.call(_transposer_in(builder.module), [*of_panel, *of_rows, NUMBER(SIDE), words])
        else:
            builder.call(_transposer_in(builder.module), [*of_rows, *of_panel, words, NUMBER(SIDE)])

    return types.void(panel, rows, types.int64), codegen


@intrinsic
def rows_into_panel(_: Any, panel: Any, rows: Any, depth: Any) -> Any:
    """Make 32 rows the columns of a panel. `depth` is a multiple of 32."""
    return _transposing(panel, rows, to_panel=True)


@intrinsic
def panel_into_rows(_: Any, panel: Any, rows: Any, depth: Any) -> Any:
    """Make the columns of a panel 32 rows. `depth` is a multiple of 32."""
    return _transposing(panel, rows, to_panel=False)


@inlined
def padded(size: int, multiple: int = SIDE) -> int:
    return (size + multiple - 1) // multiple * multiple


@inlined
def copy_rows(target: Array, source: Array, rows: int) -> None:
    """Copy a matrix into the first `rows` rows of a larger one, with zeros around it."""
    for i in range(rows):
        for k in range(0, padded(source.shape[1]), LANES):
            store_whole(target[i], k, load(source[i], k) if i < len(source) else full(0.0))


@inlined
def fill_panels(panels: Array, b_KN: Array) -> None:
    """Copy each 32 columns of a matrix into a panel."""
    K, N = b_KN.shape
    for k in range(0, padded(K), 2):
        for n in range(0, N, SIDE):  # the processor cannot foresee rows that lie so far apart
            prefetch(b_KN[min(k + _ROWS_AHEAD, K - 1)], n)
            prefetch(b_KN[min(k + _ROWS_AHEAD + 1, K - 1)], n)
        for n in range(0, padded(N), LANES):
            first = load(b_KN[k], n) if k < K else full(0.0)
            second = load(b_KN[k + 1], n) if k + 1 < K else full(0.0)
            store_pair(panels[n >> 5], k, n & 31, first, second)
