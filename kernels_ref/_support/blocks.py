"""The one place where the twins are blocked and threaded.

NumPy makes a pass over memory for each operation, on one core. Giving a formula a cache-sized block
of rows at a time keeps its temporaries in the cache, and since NumPy releases the GIL, blocks run
on all cores. Blocks depend on shapes alone, so results do not depend on the number of threads.
"""

import contextlib
import contextvars
import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

Array = NDArray[Any]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

BLOCK_ELEMENTS = 1 << 18  # 1 MiB of fp32: within the caches, yet long enough to hide Python
THREADED_ELEMENTS = 1 << 19  # on less, waking a thread costs more than it saves
_SCORE_COST = 4  # an attention score takes as long as this many elements of the other kernels
_CGROUPS = "/sys/fs/cgroup"
_MAX_THREADS = 16  # each operation takes the GIL for a moment, so more threads only queue for it

# Whether this thread is one of several that share some work, and so has no others to call on.
_is_shared_out = contextvars.ContextVar("is shared out", default=False)

# glibc hands freed memory back to the system, and each block's temporaries then fault in anew,
# until it has once seen a larger array freed. This one is never touched.
np.empty(16 << 20, np.uint8)


def spans(count: int, size: int) -> list[slice]:
    """`range(count)`, cut into slices of `size`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def over_rows(work: Callable[[slice], _Result], like: Array) -> list[_Result]:
    """Call `work(rows)` for each block of the rows of `like`. Results are in order of rows."""
    count = -(-like.size // BLOCK_ELEMENTS)
    count += count % 2 if count > 1 else 0  # equal blocks, which two threads can share evenly
    threads = _free_threads() if like.size >= THREADED_ELEMENTS else 1
    return _run(work, spans(len(like), -(-len(like) // count)), threads)


def over_heads(
    work: Callable[[slice, slice, slice], None], stretches: Sequence[tuple[slice, slice]], H: int,
    band: int,
) -> None:  # fmt: skip
    """Call `work(batch_rows, times, heads)`, on as many as fill a block with two bands of scores.

    Each of the `stretches` is some rows of the batch, and the times within them that go together.
    """
    tasks, scores = [], 0
    for rows, times in stretches:
        B, T = rows.stop - rows.start, times.stop - times.start
        count = max(1, BLOCK_ELEMENTS // 2 // (min(T, band) * T))
        for some in spans(B, max(1, count // H)):
            some_rows = slice(rows.start + some.start, rows.start + some.stop)
            tasks += [(some_rows, times, heads) for heads in spans(H, count)]
        scores += B * H * T * T
    if _SCORE_COST * scores >= THREADED_ELEMENTS:
        side_by_side(lambda task: work(*task), tasks)
    else:
        _run(lambda task: work(*task), tasks, threads=1)


def over_matrices(work: Callable[[slice], None], like_KRC: Array) -> None:
    """Call `work(matrices)` on a stack of them. Small ones go to the threads in blocks."""
    K, R, C = like_KRC.shape
    if R * C > BLOCK_ELEMENTS:  # BLAS shares out a product of this size by itself
        _run(work, spans(K, 1), threads=1)
    else:
        side_by_side(work, spans(K, min(BLOCK_ELEMENTS // (R * C), -(-K // 2))))


def side_by_side(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Call `work(item)` for each item, on all cores. Results are in the order of the items.

    The work may multiply matrices and call other twins. They keep to the thread that calls them.
    """
    if len(items) == 1 or _free_threads() == 1:
        return _run(work, items, threads=1)
    with _blas().limit(limits=1):
        return _run(work, items, _threads())


def store(out: Array, values: Any, accumulate: bool) -> None:
    """Overwrite `out`, or add to it."""
    if accumulate:
        out += values
    else:
        out[...] = values


def store_sum(out: Array | None, parts: Sequence[Any], accumulate: bool) -> None:
    """Overwrite `out` with the sum of the blocks' results, or add that to it. It may be None."""
    if out is not None:
        store(out, sum(parts[1:], parts[0]), accumulate)


def column_sums(x_NC: Array) -> Array:
    return np.asarray(np.einsum("nc->c", x_NC))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Let overflow give inf and NaN with no warning, as on a GPU. The optimizer looks for them."""
    with np.errstate(all="ignore"):  # which also restores the buffer's size
        np.setbufsize(1024)  # NumPy copies rows that are much shorter than it, to broadcast
        yield


def _run(work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    if threads == 1 or len(items) == 1:
        with quietly():
            return [work(item) for item in items]

    results: dict[int, _Result] = {}
    queue = enumerate(items)  # shared: the GIL hands each item to one thread

    @quietly()
    def drain() -> None:
        before = _is_shared_out.set(True)
        try:
            for index, item in queue:
                results[index] = work(item)
        finally:
            _is_shared_out.reset(before)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(threads, len(items)) - 1)]
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return [results[index] for index in range(len(items))]


def _free_threads() -> int:
    return 1 if _is_shared_out.get() else _threads()


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _cores_of_quota() -> float:
    """The cores' worth of time that a container is given, by cgroups of either version."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" and -1 mean that there is no quota
            text = " ".join(Path(_CGROUPS, name).read_text() for name in names)
            quota, period = map(int, text.split())
            return math.ceil(quota / period) if quota > 0 else math.inf
    return math.inf


def _performance_cores() -> float:
    """A Mac's other cores are several times slower, and each kernel waits for its last task."""
    count, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    if sys.platform == "darwin":  # before macOS 12 the name is unknown, and the count stays 0
        ask, name = ctypes.CDLL(None).sysctlbyname, b"hw.perflevel0.logicalcpu"
        ask(name, ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return count.value or math.inf


def numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (slow to import; it registers bfloat16 with NumPy)
    return np.dtype(name)


@functools.cache
def blas_threads() -> int:
    """How many threads BLAS uses, and so we do. OMP_NUM_THREADS governs that.

    Threads wait for each other by spinning, so there must be no more of them than there are cores.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = int(min(cores or 1, _cores_of_quota(), _performance_cores()))
    asked = os.environ.get("OMP_NUM_THREADS", "")  # Apple's BLAS does not tell its number
    counts = [library["num_threads"] for library in _blas().info()]
    count = max(counts, default=max(int(asked), 1) if asked.isdecimal() else most)
    if count > most:
        _blas().limit(limits=most)
    return int(min(count, most))


def _threads() -> int:
    return min(blas_threads(), _MAX_THREADS)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """This process's threads. A forked child inherits none, and so gets a pool of its own."""
    return ThreadPoolExecutor(_MAX_THREADS - 1, "kernels_ref")
