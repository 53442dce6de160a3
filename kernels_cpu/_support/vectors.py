"""Vectors of 16 numbers, which the compiler keeps in this processor's SIMD registers.

A kernel walks along a row 16 elements at a time, much as a Triton kernel walks over tiles:

    for c in range(0, len(row), LANES):
        store(out_row, c, 2 * load(row, c))

`load` widens bf16 or int8 to fp32 and gives zeros past the row's end. `store` rounds, and leaves
out what lies past the end. The elements of a row must be neighbours in memory. Vectors take
+ - * / with each other and with scalars, and vectors of integers take + * ^ >> <<.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kernels_cpu._support.compiler import inlined
from kernels_cpu._tiles.processor import features
from kernels_cpu._tiles.tile import call

LANES = 16
Vector: TypeAlias = Any

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_F32S = ir.VectorType(ir.FloatType(), LANES)
_I32S, _I16S, _I8S = (ir.VectorType(ir.IntType(bits), LANES) for bits in (32, 16, 8))


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


_FLOATS, _BITS = _Vector(types.float32), _Vector(types.uint32)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _F32S if kind == _FLOATS else _I32S)


def _spread(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    """A vector as it is, or a scalar in every lane."""
    if isinstance(kind, _Vector):
        return value
    undefined = context.get_value_type(wanted)(ir.Undefined)
    one = builder.insert_element(
        undefined, context.cast(builder, value, kind, wanted.element), _I32(0)
    )
    return builder.shuffle_vector(one, undefined, _I32S(None))


def _vector_among(*kinds: Any) -> _Vector | None:
    return next((kind for kind in kinds if isinstance(kind, _Vector)), None)


def _define(operation: Any, for_floats: str | None, for_bits: str | None) -> None:
    """Let a Python operator work on vectors, by these instructions of LLVM."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.return_type
        a, b = (_spread(context, builder, *x, kind) for x in zip(args, signature.args, strict=True))
        if kind == _FLOATS:  # the flag lets a multiplication fuse with an addition
            return getattr(builder, str(for_floats))(a, b, flags=["contract"])
        return getattr(builder, str(for_bits))(a, b)

    type_callable(operation)(lambda context: lambda a, b: _vector_among(a, b))
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(operation, *kinds)(lower)


for _name, _for_floats, _for_bits in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", None),
    ("xor", None, "xor"),
    ("rshift", None, "lshr"),
    ("lshift", None, "shl"),
]:
    _define(getattr(operator, _name), _for_floats, _for_bits)
    _define(getattr(operator, f"i{_name}"), _for_floats, _for_bits)


def _emitting(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic whose code is `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


@intrinsic
def full(_: Any, value: Any) -> Any:
    """A vector with this number in every lane: of fp32 for a float, and of uint32 for an int."""
    kind = _BITS if isinstance(value, types.Integer) else _FLOATS

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(context, builder, args[0], value, kind)

    return kind(value), codegen


@intrinsic
def lane_numbers(_: Any) -> Any:
    """0, 1, 2 and so on, as integers."""
    return _emitting(_BITS(), lambda builder: _I32S(list(range(LANES))))


@intrinsic
def as_bits(_: Any, x: Any) -> Any:
    return _emitting(_BITS(_FLOATS), lambda builder, x: builder.bitcast(x, _I32S))


@intrinsic
def as_floats(_: Any, x: Any) -> Any:
    return _emitting(_FLOATS(_BITS), lambda builder, x: builder.bitcast(x, _F32S))


@intrinsic
def to_floats(_: Any, x: Any) -> Any:
    """Convert integers that have a sign."""
    return _emitting(_FLOATS(_BITS), lambda builder, x: builder.sitofp(x, _F32S))


@intrinsic
def to_integers(_: Any, x: Any) -> Any:
    """Round numbers below 2^22 to the nearest. Adding 1.5 * 2^23 leaves that in the lowest bits."""

    def emit(builder: Any, x: Any) -> Any:
        shift = _F32S([12582912.0] * LANES)
        return builder.sub(*(builder.bitcast(y, _I32S) for y in (builder.fadd(x, shift), shift)))

    return _emitting(_BITS(_FLOATS), emit)


def _exchange(builder: Any, x: Any, distance: int) -> Any:
    return builder.shuffle_vector(x, x, _I32S([lane ^ distance for lane in range(LANES)]))


@intrinsic(prefer_literal=True)
def exchanged(_: Any, x: Any, distance: Any) -> Any:
    """Each lane changes places with the one that lies 1, 2, 4 or 8 away."""
    return _emitting(x(x, distance), lambda b, x, _: _exchange(b, x, distance.literal_value))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _emitting(
        _FLOATS(_FLOATS), lambda builder, x: call(builder, "llvm.sqrt.v16f32", _F32S, x)
    )


@intrinsic
def log2(_: Any, x: Any) -> Any:
    """One lane at a time, so it is slow."""
    return _emitting(
        _FLOATS(_FLOATS), lambda builder, x: call(builder, "llvm.log2.v16f32", _F32S, x)
    )


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a < b, and else `otherwise`. Scalars stand for vectors."""
    compared, chosen = _vector_among(a, b), _vector_among(then, otherwise) or _FLOATS

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wanted = zip(args, signature.args, [compared, compared, chosen, chosen], strict=True)
        a, b, then, otherwise = (_spread(context, builder, *each) for each in wanted)
        compare = builder.fcmp_ordered if compared == _FLOATS else builder.icmp_unsigned
        return builder.select(compare("<", a, b), then, otherwise)

    return chosen(a, b, then, otherwise), codegen


def _folding(combine: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic that combines a vector's halves, then its quarters, and so on."""

    def emit(builder: Any, x: Any) -> Any:
        for half in (8, 4, 2, 1):
            x = combine(builder, x, _exchange(builder, x, half))
        return builder.extract_element(x, _I32(0))

    return _emitting(types.float32(_FLOATS), emit)


@intrinsic
def lane_sum(_: Any, x: Any) -> Any:
    return _folding(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def lane_max(_: Any, x: Any) -> Any:
    return _folding(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def _widen(builder: Any, raw: Any) -> Any:
    """bf16 is the upper half of an fp32."""
    if raw.type == _F32S:
        return raw
    if raw.type == _I8S:
        return builder.sitofp(raw, _F32S)
    return builder.bitcast(builder.shl(builder.zext(raw, _I32S), _I32S([16] * LANES)), _F32S)


def _narrow(builder: Any, x: Any, row: Any) -> Any:
    """Round to the row's type: to the nearest, and ties to even."""
    if row.dtype == types.float32:
        return x
    if "avx512bf16" in features():
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _I16S, x)
    bits, sixteen = builder.bitcast(x, _I32S), _I32S([16] * LANES)
    is_odd = builder.and_(builder.lshr(bits, sixteen), _I32S([1] * LANES))
    bits = builder.add(bits, builder.add(is_odd, _I32S([0x7FFF] * LANES)))
    return builder.trunc(builder.lshr(bits, sixteen), _I16S)


def _place(context: Any, builder: Any, kind: Any, row: Any, start: Any) -> tuple[Any, Any, Any]:
    """A pointer to the vector at `start`, whether it all lies in the row, and the bytes that do."""
    array = context.make_array(kind)(context, builder, row)
    raw = {32: _F32S, 16: _I16S, 8: _I8S}[kind.dtype.bitwidth]
    left = builder.sub(builder.extract_value(array.shape, 0), start)
    inside = builder.select(builder.icmp_signed("<", left, _I64(0)), _I64(0), left)
    return (
        builder.bitcast(builder.gep(array.data, [start]), raw.as_pointer()),
        builder.icmp_signed(">=", left, _I64(LANES)),
        builder.mul(inside, _I64(kind.dtype.bitwidth // 8)),
    )


def _is_row(kind: Any) -> bool:
    return kind.ndim == 1 and kind.dtype in (types.float32, types.uint16, types.int8)


@intrinsic
def load(_: Any, row: Any, start: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, is_whole, size = _place(context, builder, row, *args)
        raw = pointer.type.pointee
        result, padded = cgutils.alloca_once(builder, raw), cgutils.alloca_once(builder, raw)
        with builder.if_else(is_whole, likely=True) as (whole, ragged):
            with whole:
                builder.store(builder.load(pointer, align=1), result)
            with ragged:
                builder.store(raw(None), padded)
                cgutils.raw_memcpy(builder, padded, pointer, size, 1)
                builder.store(builder.load(padded), result)
        return _widen(builder, builder.load(result))

    return (_FLOATS(row, types.int64), codegen) if _is_row(row) else None


@intrinsic
def store(_: Any, row: Any, start: Any, x: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, is_whole, size = _place(context, builder, row, *args[:2])
        raw = _narrow(builder, args[2], row)
        with builder.if_else(is_whole, likely=True) as (whole, ragged):
            with whole:
                builder.store(raw, pointer, align=1)
            with ragged:
                cgutils.raw_memcpy(
                    builder, pointer, cgutils.alloca_once_value(builder, raw), size, 1
                )

    return (types.void(row, types.int64, _FLOATS), codegen) if _is_row(row) else None


def _whole_place(context: Any, builder: Any, kind: Any, row: Any, start: Any) -> Any:
    if context.enable_boundscheck:
        size = builder.extract_value(context.make_array(kind)(context, builder, row).shape, 0)
        cgutils.do_boundscheck(context, builder, builder.add(start, _I64(LANES - 1)), size)
    return _place(context, builder, kind, row, start)[0]


@intrinsic
def load_whole(_: Any, row: Any, start: Any) -> Any:
    """For a workspace that has all 16 lanes. It is quicker, as it need not look."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widen(builder, builder.load(_whole_place(context, builder, row, *args), align=1))

    return _FLOATS(row, types.int64), codegen


@intrinsic
def store_whole(_: Any, row: Any, start: Any, x: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = _whole_place(context, builder, row, *args[:2])
        builder.store(_narrow(builder, args[2], row), place, align=1)

    return types.void(row, types.int64, _FLOATS), codegen


@intrinsic
def prefetch(_: Any, row: Any, place: Any) -> Any:
    """Ask for an element to be brought into the cache. It may lie anywhere, even past the row."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(row)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(8).as_pointer())
        to_read, keep_near, is_data = _I32(0), _I32(3), _I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, keep_near, is_data)

    return types.void(row, types.int64), codegen


@intrinsic
def rounded(_: Any, x: Any, like: Any) -> Any:
    """What `load` would give after `store` into an array such as `like`."""
    return _emitting(_FLOATS(x, like), lambda b, x, _: _widen(b, _narrow(b, x, like)))


@inlined
def nearest_whole(x: Vector) -> Vector:
    """Adding 1.5 * 2^23 leaves no bits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@inlined
def exp2(x: Vector) -> Vector:
    """2^x, to within 2e-7 of its size. It is 0 from -127 down, and a NaN stays one."""
    x = if_less(x, -127.0, -127.0, if_less(128.0, x, 128.0, x))
    # Adding 1.5 * 2^23 rounds to a whole number, which then stands in the lowest bits.
    shifted = x + 12582912.0
    f = x - (shifted - 12582912.0)
    # A polynomial that is close to 2^f from -1/2 to 1/2, and exact at 0.
    power = f * 1.32647272e-3 + 9.67151265e-3
    power = (power * f + 5.55073374e-2) * f + 2.40222421e-1
    power = (power * f + 6.93146978e-1) * f + 1.0
    return power * as_floats((as_bits(shifted) + 127) << 23)
