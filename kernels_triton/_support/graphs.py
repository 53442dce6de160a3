"""Recording work as CUDA or HIP graphs, which replay its launches without Python.

A message to another rank stays out of the graphs, because a timeout cannot reach into one. So work
is recorded in pieces: a graph up to the first message, that message, the next graph, and so on.
"""

import contextlib
import contextvars
import functools
import logging
import operator
import warnings
from collections.abc import Callable

import torch

from kernels_triton._support import device

log = logging.getLogger(__name__)

Call = Callable[[], None]

# While work is being recorded: what ends the present graph, notes a call, and begins the next.
# At any other time, the call is simply made.
_interrupt = contextvars.ContextVar[Callable[[Call], None]]("interrupt", default=operator.call)


def can_be_recorded() -> bool:
    if not device.current().is_gpu or recorder(torch.cuda.current_device()).has_failed:
        return False
    # On AMD before torch 2.13, RCCL's watchdog thread may spoil a recording as it polls.
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (torch.version.hip and has_ranks and torch.__version__ < "2.13")


def call_between(call: Call) -> None:
    _interrupt.get()(call)


def record(work: Call, begin_graph: Callable[[], torch.cuda.CUDAGraph]) -> list[Call]:
    """Record `work` without running it, and return the calls that replay it."""
    pieces: list[Call] = []
    graph = begin_graph()

    def end_graph() -> None:
        with warnings.catch_warnings():  # between two messages there may be nothing to launch
            warnings.filterwarnings("ignore", ".*Graph is empty")
            graph.capture_end()
        pieces.append(graph.replay)

    def interrupt(call: Call) -> None:
        nonlocal graph
        end_graph()
        pieces.append(call)
        graph = begin_graph()

    before = _interrupt.set(interrupt)
    try:
        work()
    except BaseException:
        with contextlib.suppress(Exception):  # a spoilt graph's own error would hide the cause
            end_graph()
        raise
    finally:
        _interrupt.reset(before)
    end_graph()
    return pieces


class _Recorder:
    """One device's graphs.

    They share a stream, because BLAS allocates a workspace for each stream that it meets, and a
    pool for temporaries, because they run one at a time. None is ever destroyed: torch would then
    free that workspace, which the others still write to.
    """

    def __init__(self, index: int) -> None:
        self._stream = torch.cuda.Stream(index)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.has_failed = False

    def _begin_graph(self) -> torch.cuda.CUDAGraph:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        return graph

    def run_and_record(self, work: Call) -> list[Call]:
        """Do `work`, and return the calls that repeat it: graphs, or else `work` itself."""
        caller = torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            try:
                work()  # on this very stream: libraries cannot set one up while it is recorded
            finally:
                caller.wait_stream(self._stream)
            try:
                return [work] if self.has_failed else record(work, self._begin_graph)
            except Exception as error:
                self.has_failed = True  # torch's allocator may refuse any further recording
                log.warning(
                    "Recording a graph failed, so kernels will be launched one by one, which gives "
                    "the same results more slowly. The cause was %s: %s",
                    type(error).__name__, error,
                )  # fmt: skip
                return [work]


recorder = functools.cache(_Recorder)
