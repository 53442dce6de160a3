"""Compiling Python functions with Numba for this processor, and keeping the results on the disk."""

import contextlib
import functools
import hashlib
import logging
import pickle
import signal
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import numba
from numba import types
from numba.core.caching import IndexDataCacheFile

from kernels_cpu import _tiles

log = logging.getLogger(__name__)

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No function allocates, so none needs Numba's reference counts, which threads would fight over.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SCALARS = {float: types.float32, int: types.int64, bool: types.boolean}
durations: list[float] = []  # the seconds of each compilation in this process


def inlined(function: _Function) -> _Function:
    """For a function that only compiled code calls."""
    options = {"forceinline": True, "no_cpython_wrapper": True}
    return cast(_Function, numba.njit(function, **options, **_OPTIONS))


@functools.cache
def _version() -> str:
    """Numba's cache notices a change only in a function's own file, so its name carries this."""
    digest = hashlib.sha256(
        f"{_tiles.for_type('bfloat16').name} {numba.config.BOUNDSCHECK}".encode()
    )
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def _announce() -> None:
    log.info("Compiling the CPU kernels for this processor. Later runs will find them on the disk.")


class Compiled:
    """A function that is compiled when it first meets arrays of some types and ranks.

    Its scalars have the types of their annotations, where a float is fp32. Its arrays may have any
    strides, so views cause no further compilation.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        function.__qualname__ += f"_{_version()}"
        self._annotations = [x for name, x in function.__annotations__.items() if name != "return"]
        self._dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
        self.call = self._compile_and_call

    def _compile_and_call(self, *arguments: Any) -> Any:
        self.compile_for(*arguments)
        return self._dispatcher(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.call(*arguments)
        except TypeError:  # there is no code for these types yet
            return self._compile_and_call(*arguments)

    def compile_for(self, *arguments: Any) -> None:
        signature = tuple(
            _SCALARS.get(annotation) or numba.typeof(argument).copy(layout="A", readonly=False)
            for annotation, argument in zip(self._annotations, arguments, strict=True)
        )
        dispatcher = self._dispatcher
        with contextlib.ExitStack() as stack:
            stack.enter_context(_postponing_ctrl_c())
            # Two processes that add to one function's cache at once could mix up its files.
            with contextlib.suppress(RuntimeError, OSError):  # no folder can be written: no cache
                dispatcher.enable_caching()
                dispatcher._cache._cache_file.__class__ = _CheckedCacheFile
                stack.enter_context(filelock.FileLock(Path(dispatcher.stats.cache_path, "lock")))
            stack.enter_context(numba.core.event.install_listener("numba:compile", _OnCompiling()))
            stack.enter_context(numba.core.event.install_timer("numba:compile", durations.append))
            if dispatcher.signatures:
                dispatcher.disable_compile(False)
            try:
                dispatcher.compile(signature)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError, zlib.error):
                # The disk is full, or the cache is damaged.
                with contextlib.suppress(OSError):
                    dispatcher._cache.flush()
                dispatcher._cache.disable()
                dispatcher.compile(signature)
            dispatcher.disable_compile()  # so that it converts arguments to the types that it has
        self.call = dispatcher


@contextlib.contextmanager
def _postponing_ctrl_c() -> Iterator[None]:
    """LLVM calls back into Python, where a KeyboardInterrupt would be lost and spoil the code."""
    pressed = []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            before = signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
            stack.callback(signal.signal, signal.SIGINT, before or signal.SIG_DFL)
        yield
    if pressed:
        signal.raise_signal(signal.SIGINT)


class _CheckedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Numba would run damaged machine code from its cache. zlib gives that a checksum."""

    def _save_data(self, name: str, data: Any) -> None:
        super()._save_data(name, zlib.compress(self._dump(data), level=0))

    def _load_data(self, name: str) -> Any:
        return pickle.loads(zlib.decompress(super()._load_data(name)))


class _OnCompiling(numba.core.event.Listener):  # type: ignore[misc]
    def on_start(self, event: Any) -> None:
        _announce()

    def on_end(self, event: Any) -> None:
        pass
