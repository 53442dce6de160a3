"""The Triton kernels as commands call them, with the GPU's failures turned into plain errors.

Importing this module imports torch and Triton.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray
from triton.runtime.errors import OutOfResources

import kernels_ref
import kernels_triton
from gpt2.errors import DeviceError, LostRankError, UserError
from kernels_triton._support import tiles
from kernels_triton.memory import Snapshot

log = logging.getLogger(__name__)

# torch's allocator, the driver and BLAS each have their own words for it.
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED")
_LONGEST_LAUNCH = 0.2  # seconds

WHAT_TO_SEND = (
    "Please send us this message, your command, and the files that `perf/gpu_check.sh OUTDIR` "
    "writes. Meanwhile, --kernels numpy runs on the CPU"
)


@contextlib.contextmanager
def explaining_failures(what: str) -> Iterator[None]:
    """Raise a failure of torch, Triton or the driver as a MemoryError or a DeviceError."""
    try:
        yield
    except (DeviceError, LostRankError, MemoryError, UserError):
        raise
    except Exception as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            raise MemoryError("the GPU ran out of memory") from error
        cause = f"{type(error).__name__}: {error}".strip()
        raise DeviceError(f"{what} failed on the GPU.\n{cause}\n{WHAT_TO_SEND}") from error


class GuardedKernels:
    """Stands in for `kernels_triton`. A tile that does not fit gives way to a portable one.

    Calling a launcher again is safe, because each launches all its kernels whose tiles may not fit
    before it adds to any output.
    """

    seconds_compiling = 0.0

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        """A launch only queues its kernel, so one that takes long has compiled it."""
        start = time.monotonic()
        yield
        seconds = time.monotonic() - start
        if seconds > _LONGEST_LAUNCH and name not in kernels_ref.memory.__all__:
            self.seconds_compiling += seconds

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(kernels_triton, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            with explaining_failures(name), tiles.forced({}) as chosen, self._timing(name):
                try:
                    return function(*args, **kwargs)
                except OutOfResources as error:
                    if not tiles.use_portable(chosen):
                        raise
                    log.warning(
                        "The tile of %s needs more %s than this GPU has (%s, against %s), so it "
                        "takes a portable one.", name, error.name, error.required, error.limit,
                    )  # fmt: skip
                    return function(*args, **kwargs)

        return call

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return explaining_failures("a graph of launches")(kernels_triton.capture(work))

    def snapshot(self, array: Any) -> "_GuardedSnapshot":
        return _GuardedSnapshot(array)


class _GuardedSnapshot(Snapshot):
    """A GPU works behind the host, so a kernel's failure may only show when a result is read."""

    @explaining_failures("an earlier kernel")
    def __init__(self, array: Any) -> None:
        super().__init__(array)

    @explaining_failures("an earlier kernel")
    def ready(self) -> bool:
        return super().ready()

    @explaining_failures("an earlier kernel")
    def values(self) -> NDArray[Any]:
        return super().values()

    @explaining_failures("an earlier kernel")
    def seconds_since(self, earlier: Snapshot) -> float:
        return super().seconds_since(earlier)
