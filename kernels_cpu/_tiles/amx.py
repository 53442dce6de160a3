"""The tiles for Intel's AMX, whose eight registers each hold a matrix of 16 rows of 16 words.

Registers 0 to 3 are the four quarters of the sums, 4 and 5 the upper and lower rows of `a`, and 6
and 7 the left and right columns of the panel. A product takes 16 steps at once.
"""

import ctypes
import sys
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kernels_cpu._tiles.tile import BYTE, NUMBER, SIDE, Operands, Tile, call, offset

_QUARTERS = [(0, 0), (0, 1), (1, 0), (1, 1)]
_ROW_BYTES = 4 * SIDE  # of the sums and of the panel


def is_permitted() -> bool:
    """Linux lets a process use these registers only after it has asked, by `arch_prctl`."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def _do(builder: Any, name: str, *args: Any) -> None:
    """A Python integer among the arguments is a register's number."""
    args = tuple(BYTE(arg) if isinstance(arg, int) else arg for arg in args)
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *args)


def _configure(builder: Any) -> None:
    """Palette 1, and then each register's bytes in a row, and its rows."""
    settings = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]
    place = cgutils.alloca_once_value(builder, ir.ArrayType(BYTE, 64)(settings))
    _do(builder, "ldtilecfg", builder.bitcast(place, BYTE.as_pointer()))


def _emit(instruction: str, builder: Any, given: Operands) -> None:
    row_bytes = NUMBER(_ROW_BYTES)
    quarters = [offset(builder, given.sums, (i, 16 * _ROW_BYTES), (j, 64)) for i, j in _QUARTERS]
    with builder.if_else(given.adds) as (adding, overwriting):
        with adding:
            for register, place in enumerate(quarters):
                _do(builder, "tileloadd64", register, place, row_bytes)
        with overwriting:
            for register in range(4):
                _do(builder, "tilezero", register)
    with cgutils.for_range_slice(builder, NUMBER(0), given.steps, NUMBER(16)) as (step, _):
        for half in range(2):
            rows = offset(builder, given.a, (16 * half, given.a_stride), (step, 4))
            columns = offset(builder, given.panel, (step, _ROW_BYTES), (half, 64))
            _do(builder, "tileloadd64", 4 + half, rows, given.a_stride)
            _do(builder, "tileloadd64", 6 + half, columns, row_bytes)
        for register, (i, j) in enumerate(_QUARTERS):
            _do(builder, instruction, register, 4 + i, 6 + j)
    for register, place in enumerate(quarters):
        _do(builder, "tilestored64", register, place, row_bytes)


BFLOAT16 = Tile("AMX", partial(_emit, "tdpbf16ps"), depth_multiple=32, emit_preparation=_configure)
INT8 = Tile("AMX int8", partial(_emit, "tdpbssd"), emit_preparation=_configure)
