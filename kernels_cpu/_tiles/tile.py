"""What a tile is: the innermost loop of a matrix product, written as LLVM's instructions.

    sums (+)= a @ panel

`sums` is 32 by 32 in fp32, and contiguous. `a` is 32 rows, each contiguous. `panel` is 32 columns
wide. Both are read in words of 32 bits, where a word is one fp32 number, or two bf16 numbers that
are neighbours along the dimension that is summed over. A step takes one word of each row of `a`,
and 32 words of the panel.

In a tile for integers, a word is two int16 or four int8. Its steps are a multiple of 16, and it
always overwrites its sums, which are int32.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

SIDE = 32
_UNROLL = 4
BYTE, WORD, NUMBER, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Operands(NamedTuple):
    """The arguments of a tile's function. The pointers are to bytes."""

    sums: Any
    a: Any
    a_stride: Any  # in bytes, from one row to the next
    panel: Any
    steps: Any
    adds: Any  # whether `sums` is added to, or overwritten
    # A pointer and a stride for any 32 rows that the caller will touch next. A tile may fetch them.
    ahead: list[tuple[Any, Any]]


@dataclass(frozen=True)
class Tile:
    name: str
    emit: Callable[[Any, Operands], None]
    depth_multiple: int = 1  # the summed dimension must be padded to a multiple of this
    a_offset: int = 0  # what must be added to the integers of `a`, if it takes them without a sign
    emit_preparation: Callable[[Any], None] = lambda builder: None  # once on each thread

    def function_in(self, module: Any, fetched: int = 0) -> Any:
        """The tile's function, which is added to the module if it is not there yet."""
        pointer, name = BYTE.as_pointer(), f"tile.{self.name}.{fetched}"
        if name not in module.globals:
            arguments = [pointer, pointer, NUMBER, pointer, NUMBER, ir.IntType(1)]
            arguments += [pointer, NUMBER] * fetched
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name)
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            builder = ir.IRBuilder(function.append_basic_block())
            ahead = list(zip(function.args[6::2], function.args[7::2], strict=True))
            self.emit(builder, Operands._make([*function.args[:6], ahead]))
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
    multiply_add: Callable[[Any, Any, Any, Any], Any],
    lanes: int,
    vectors: int,
    bands: list[int],
    number: Any = FLOAT,
) -> Callable[[Any, Operands], None]:
    """The code of a tile whose sums lie in SIMD registers of `lanes` times a `number`.

    There is no room for all the sums at once, so the rows go in `bands`, and the columns `vectors`
    registers at a time. In a step, each row's word is copied to every lane of a register, and
    `multiply_add(builder, sums, row_words, panel_words)` gives the new sums.
    """
    numbers, words = ir.VectorType(number, lanes), ir.VectorType(WORD, lanes)

    def one_block(builder: Any, given: Operands, rows: int, top: Any, left: Any) -> None:
        places = {}
        for i in range(rows):
            for j in range(vectors):
                place = offset(
                    builder, given.sums, (top, 4 * SIDE), (left, 4), (i * SIDE + j * lanes, 4)
                )
                places[i, j] = builder.bitcast(place, numbers.as_pointer())
        sums = {key: cgutils.alloca_once_value(builder, numbers(None)) for key in places}
        with builder.if_then(given.adds):
            for key, place in places.items():
                builder.store(builder.load(place, align=4), sums[key])

        for (ahead, stride), i in itertools.product(given.ahead, range(rows)):
            to_read, into_l2, is_data = WORD(0), WORD(2), WORD(1)
            place = offset(builder, ahead, (top, stride), (i, stride), (left, 4))
            call(builder, "llvm.prefetch.p0", ir.VoidType(), place, to_read, into_l2, is_data)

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

        if number == FLOAT:
            _unrolled_loop(builder, given.steps, one_step)
        else:  # with more turns, LLVM would regroup the additions, and run out of registers
            with cgutils.for_range_slice(builder, NUMBER(0), given.steps, NUMBER(2)) as (step, _):
                one_step(step)
                one_step(builder.add(step, NUMBER(1)))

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
