"""What a tile is: the innermost loop of a matrix product, written as LLVM's instructions.

    sums (+)= a @ panel

`sums` is 32 by 32 in fp32, and contiguous. `a` is 32 rows, each contiguous. `panel` is 32 columns
wide. Both are read in words of 32 bits, where a word is one fp32 number, or two bf16 numbers that
are neighbours along the dimension that is summed over. A step takes one word of each row of `a`,
and 32 words of the panel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

SIDE = 32
_UNROLL = 4
BYTE, WORD, NUMBER = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Operands(NamedTuple):
    """The arguments of a tile's function. The pointers are to bytes."""

    sums: Any
    a: Any
    a_stride: Any  # in bytes, from one row to the next
    panel: Any
    steps: Any
    adds: Any  # whether `sums` is added to, or overwritten


@dataclass(frozen=True)
class Tile:
    name: str
    emit: Callable[[Any, Operands], None]
    depth_multiple: int  # the summed dimension must be padded to a multiple of this
    emit_preparation: Callable[[Any], None] = lambda builder: None  # once on each thread

    def function_in(self, module: Any) -> Any:
        """The tile's function, which is added to the module if it is not there yet."""
        pointer, name = BYTE.as_pointer(), f"tile.{self.name}"
        if name not in module.globals:
            arguments = [pointer, pointer, NUMBER, pointer, NUMBER, ir.IntType(1)]
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name)
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            builder = ir.IRBuilder(function.append_basic_block())
            self.emit(builder, Operands(*function.args))
            builder.ret_void()
        return module.globals[name]


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def offset(builder: Any, pointer: Any, *terms: tuple[Any, Any]) -> Any:
    """`pointer` plus a sum of products, in bytes. A factor may be a Python integer."""
    for term in terms:
        factors = [NUMBER(x) if isinstance(x, int) else x for x in term]
        pointer = builder.gep(pointer, [builder.mul(*factors)])
    return pointer


def _in_own_register(builder: Any, pointer: Any) -> Any:
    """The same pointer, passed through empty assembly so that LLVM forgets how it was computed.

    Otherwise LLVM derives each row's address from that of the row above, in every step, and those
    additions take turns from the multiplications.
    """
    kind = ir.FunctionType(pointer.type, [pointer.type])
    return builder.asm(kind, "", "=r,0", [pointer], side_effect=False)


def _unrolled_loop(builder: Any, count: Any, body: Callable[[Any], None]) -> None:
    """Emit `for i in range(count): body(i)`, with several turns of the loop for each jump."""
    unrolled = builder.sub(count, builder.urem(count, NUMBER(_UNROLL)))
    with cgutils.for_range_slice(builder, NUMBER(0), unrolled, NUMBER(_UNROLL)) as (first, _):
        for turn in range(_UNROLL):
            body(builder.add(first, NUMBER(turn)))
    with cgutils.for_range_slice(builder, unrolled, count, NUMBER(1)) as (i, _):
        body(i)


def in_registers(
    multiply_add: Callable[[Any, Any, Any, Any], Any], lanes: int, vectors: int, bands: list[int]
) -> Callable[[Any, Operands], None]:
    """The code of a tile whose sums lie in SIMD registers of `lanes` numbers.

    There is no room for all the sums at once, so the rows go in `bands`, and the columns `vectors`
    registers at a time. In a step, each row's word is copied to every lane of a register, and
    `multiply_add(builder, sums, row_words, panel_words)` gives the new sums.
    """
    floats, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(WORD, lanes)

    def one_block(builder: Any, given: Operands, rows: int, top: Any, left: Any) -> None:
        places = {}
        for i in range(rows):
            for j in range(vectors):
                place = offset(
                    builder, given.sums, (top, 4 * SIDE), (left, 4), (i * SIDE + j * lanes, 4)
                )
                places[i, j] = builder.bitcast(place, floats.as_pointer())
        sums = {key: cgutils.alloca_once_value(builder, floats(None)) for key in places}
        with builder.if_then(given.adds):
            for key, place in places.items():
                builder.store(builder.load(place, align=4), sums[key])

        row_starts = [
            _in_own_register(
                builder, offset(builder, given.a, (top, given.a_stride), (i, given.a_stride))
            )
            for i in range(rows)
        ]

        def one_step(step: Any) -> None:
            columns = []
            for j in range(vectors):
                place = offset(builder, given.panel, (step, 4 * SIDE), (left, 4), (j * lanes, 4))
                columns.append(builder.load(builder.bitcast(place, words.as_pointer()), align=4))
            for i, row_start in enumerate(row_starts):
                place = offset(builder, row_start, (step, 4))
                word = builder.load(builder.bitcast(place, WORD.as_pointer()), align=1)
                one = builder.insert_element(words(None), word, WORD(0))
                spread = builder.shuffle_vector(one, one, words(None))
                for j, column in enumerate(columns):
                    total = multiply_add(builder, builder.load(sums[i, j]), spread, column)
                    builder.store(total, sums[i, j])

        _unrolled_loop(builder, given.steps, one_step)

        for key, place in places.items():
            builder.store(builder.load(sums[key]), place, align=4)

    def emit(builder: Any, given: Operands) -> None:
        def loop(start: int, stop: int, stride: int) -> Any:
            return cgutils.for_range_slice(builder, NUMBER(start), NUMBER(stop), NUMBER(stride))

        with loop(0, SIDE, vectors * lanes) as (left, _):
            start = 0
            for rows in sorted(set(bands), reverse=True):
                stop = start + rows * bands.count(rows)
                with loop(start, stop, rows) as (top, _):
                    one_block(builder, given, rows, top, left)
                start = stop

    return emit
