"""Running a kernel on all cores.

A kernel is a function whose first argument is its `worker`, and whose body is one loop:

    for task in tasks(worker, count):

When the calling thread enters that loop, it invites the helper threads to call the same function
with the same arguments. Each thread takes tasks from its own share of the range, and then from the
others' shares. A task's results must not depend on who does it, so the bits never depend on the
number of threads. The caller waits only for tasks that have begun, and never for a late helper.

Numba's own `prange` would serve where OpenMP is installed. Elsewhere, as on macOS, each launch
would cost over 100 microseconds, which is longer than most kernels of a small model take.
"""

import atexit
import functools
import math
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from kernels_cpu._support.compiler import Compiled, inlined
from kernels_ref import zeros
from kernels_ref._support.blocks import blas_threads

Array: TypeAlias = Any  # in a kernel, an array of bf16 appears as one of uint16

# The threads meet at a board in memory. A worker is the board's address plus the thread's number.
_MOST_THREADS = 1024
# Where each field lies, in bytes. Fields that different threads write have a cache line each.
_OPEN_CALL, _CALLS, _FUNCTION, _ARGUMENTS, _THREADS = 0, 8, 16, 24, 32
_HELPERS_INSIDE, _TAKEN = 128, 256  # `_TAKEN` is the first of one counter for each share

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# A waiting thread spins for about 0.1 ms. Then it naps, since a spinning thread uses up its share
# of a busy machine, and loses its core in the middle of a task. After some naps a helper sleeps.
_PAUSES, _NAPS = 4096, 8
_WORD, _NOTHING = ir.IntType(64), ir.VoidType()
_TAKES_TWO_WORDS = ir.FunctionType(_NOTHING, [_WORD, _WORD])


def _instruction(result: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic on two integers, the first of which is the address of an int64."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, builder.inttoptr(args[0], _WORD.as_pointer()), *args[1:])

    return result(types.int64, types.int64), codegen


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _WORD.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), codegen


@intrinsic
def _write(_: Any, address: Any, value: Any) -> Any:
    return _instruction(types.int64, lambda b, at, x: b.atomic_rmw("xchg", at, x, "seq_cst"))


@intrinsic
def _fetch_and_add(_: Any, address: Any, value: Any) -> Any:
    return _instruction(types.int64, lambda b, at, x: b.atomic_rmw("add", at, x, "seq_cst"))


def _calling(name: str, *arguments: Any) -> tuple[Any, Any]:
    """An intrinsic that calls a function of LLVM or of the system."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(_NOTHING, [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    return types.void(), codegen


@intrinsic
def _pause(_: Any) -> Any:
    """Idle for some tens of nanoseconds, so that the core's other thread runs faster."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return _calling("llvm.aarch64.isb", ir.IntType(32)(15))
    return _calling("llvm.x86.sse2.pause" if _IS_X86 else "llvm.donothing")


@intrinsic
def _nap(_: Any) -> Any:
    """Leave this core to others for a moment. Windows cannot sleep for less than a millisecond."""
    return _calling("SwitchToThread") if sys.platform == "win32" else _calling("usleep", _WORD(100))


@intrinsic
def _call(_: Any, function: Any, worker: Any, arguments: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _TAKES_TWO_WORDS.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64), codegen


@inlined
def _wait(looks: int) -> int:
    """Wait a little, after so many looks at the board. Returns their new count."""
    if looks < _PAUSES:
        _pause()
    else:
        _nap()
    return looks + 1


@inlined
def thread_of(worker: int) -> int:
    """The worker's number, by which it finds its part of a `workspace`."""
    return worker % _MOST_THREADS


def _open_call(worker: int, count: int, function: int, arguments: int) -> None:
    if worker % _MOST_THREADS == 0:  # the calling thread, whose worker is the board itself
        for share in range(_read(worker + _THREADS)):
            _write(worker + _TAKEN + 128 * share, 0)
        if count > 1:
            _write(worker + _FUNCTION, function)
            _write(worker + _ARGUMENTS, arguments)
            _write(worker + _OPEN_CALL, _fetch_and_add(worker + _CALLS, 1) + 1)


def _next_task(worker: int, count: int) -> int:
    """A task that nobody has taken, or -1. The calling thread gets -1 only once all are done."""
    thread = worker % _MOST_THREADS
    board = worker - thread
    threads = _read(board + _THREADS)
    for turn in range(threads):
        share = (thread + turn) % threads
        start, stop = share * count // threads, (share + 1) * count // threads
        taken = board + _TAKEN + 128 * share
        if start + _read(taken) < stop:
            task: int = start + _fetch_and_add(taken, 1)
            if task < stop:
                return task
    if thread == 0:
        _write(board + _OPEN_CALL, 0)
        looks = 0
        while _read(board + _HELPERS_INSIDE):
            looks = _wait(looks)
    return -1


@Compiled
def _help(worker: int) -> None:
    """Join each call that opens, and return after a while with none."""
    board, joined, idle = worker - worker % _MOST_THREADS, 0, 0
    while idle < _PAUSES + _NAPS:
        call = _read(board + _OPEN_CALL)
        if call == 0 or call == joined:
            idle = _wait(idle)
            continue
        _fetch_and_add(board + _HELPERS_INSIDE, 1)
        if _read(board + _OPEN_CALL) == call:  # still open, so the caller will now wait for us
            _call(_read(board + _FUNCTION), worker, _read(board + _ARGUMENTS))
        _fetch_and_add(board + _HELPERS_INSIDE, -1)
        joined, idle = call, 0


class _Tasks(types.SimpleIteratorType):  # type: ignore[misc]
    """What `tasks` returns: a worker and a count."""


@register_model(_Tasks)
class _TasksModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [("worker", types.int64), ("count", types.int64)])


@lower_builtin("iternext", _Tasks)
@iternext_impl(RefType.UNTRACKED)
def _iterate(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = cgutils.unpack_tuple(builder, args[0], 2)
    task = context.compile_internal(builder, _next_task, types.int64(*[types.int64] * 2), state)
    result.yield_(task)
    result.set_valid(builder.icmp_signed(">=", task, _WORD(0)))


@intrinsic
def tasks(_: Any, worker: Any, count: Any) -> Any:
    """The numbers below `count`, shared out among the threads. A kernel calls it once."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Numba gives a function two pointers, for its result and its error, before its arguments.
        running = builder.function
        result, error, _, *others = running.args
        saved = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, others))

        again = ir.Function(builder.module, _TAKES_TWO_WORDS, f"{running.name}.again")
        again.linkage, inner = "internal", ir.IRBuilder(again.append_basic_block())
        values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(again.args[1], saved.type)))
        outputs = [inner.alloca(pointer.type.pointee) for pointer in (result, error)]
        inner.call(running, [*outputs, again.args[0], *values], attrs=["noinline"])
        inner.ret_void()

        addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (again, saved)]
        opening = types.void(*[types.int64] * 4)
        context.compile_internal(builder, _open_call, opening, [*args, *addresses])
        return cgutils.make_anonymous_struct(builder, args)

    return _Tasks("tasks", types.int64)(types.int64, types.int64), codegen


class _Team:
    """This process's helper threads. There are as many threads in all as BLAS would use."""

    def __init__(self) -> None:
        # An error in a kernel would unwind the stack that the helpers read, and only bounds
        # checking raises any.
        self.size = 1 if numba.config.BOUNDSCHECK else min(blas_threads(), _MOST_THREADS)
        self.lock = threading.Lock()  # there is one board, so there is one call at a time
        self.asleep: list[threading.Lock] = []  # releasing one of these wakes a helper
        self._memory = np.zeros(_MOST_THREADS + _TAKEN + 128 * self.size, np.uint8)
        offset = -self._memory.ctypes.data % _MOST_THREADS
        self.board = self._memory.ctypes.data + offset
        self._memory[offset + _THREADS :][:8].view(np.int64)[0] = self.size
        if self.size > 1:
            _help.compile_for(self.board)
        for thread in range(1, self.size):
            threading.Thread(target=self._serve, args=[thread], daemon=True).start()

    def _serve(self, thread: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self.asleep.append(alarm)
            alarm.acquire()
            _help(self.board + thread)


team = functools.cache(_Team)
if hasattr(os, "register_at_fork"):  # a forked child inherits no threads
    os.register_at_fork(after_in_child=team.cache_clear)


@atexit.register
def _let_the_helpers_fall_asleep() -> None:
    """Python is about to free the machine code that they run."""
    deadline = time.monotonic() + 1
    while team.cache_info().currsize and time.monotonic() < deadline:
        if len(team().asleep) == team().size - 1:
            return
        time.sleep(0.001)


@functools.cache
def _is_bfloat16(dtype: Any) -> bool:
    return str(np.dtype(dtype)) == "bfloat16"


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function of a `worker` and other arguments. Callers pass only the others."""
    compiled, ndarray, uint16 = Compiled(function), np.ndarray, np.dtype(np.uint16)

    def launch(*arguments: Any) -> None:
        threads = team()
        plain = [
            x.view(uint16) if type(x) is ndarray and _is_bfloat16(x.dtype) else x for x in arguments
        ]
        with threads.lock:
            while threads.asleep:
                threads.asleep.pop().release()
            compiled(threads.board, *plain)

    return launch


class _Workspaces(threading.local):
    def __init__(self) -> None:
        self.memory: dict[str, Array] = {}
        self.views: dict[tuple[Any, ...], Array] = {}


_workspaces = _Workspaces()


def workspace(name: str, dtype: Any, *shape: int) -> Array:
    """Memory of this shape for each thread, with whatever its last user of this name has left."""
    return scratch(name, dtype, team().size, *shape)


def scratch(name: str, dtype: Any, *shape: int) -> Array:
    """Memory that is the launcher's until it returns. Its content is not promised."""
    key = name, dtype, shape
    if (view := _workspaces.views.get(key)) is None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(_workspaces.memory.get(name, ())) <= size or len(_workspaces.views) > 1000:
            _workspaces.views.clear()
            _workspaces.memory[name] = zeros((size + 1,), "uint8")
        view = _workspaces.memory[name][:size].view(np.uint16 if _is_bfloat16(dtype) else dtype)
        view = _workspaces.views[key] = view.reshape(shape)
    return view


@functools.cache
def nothing(dtype: Any, ndim: int = 1) -> Array:
    """An empty array, which a kernel takes in place of None so that one compilation serves both."""
    return np.empty((0,) * ndim, np.uint16 if _is_bfloat16(dtype) else dtype)


def or_nothing(array: Array | None, dtype: Any, ndim: int = 1) -> Array:
    return nothing(dtype, ndim) if array is None else array
