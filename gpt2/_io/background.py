"""A thread that downloads and tokenises ahead of training, and the progress that it reports."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gpt2._io.files import writing

_T = TypeVar("_T")
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Progress:
    """How far a long task has come. `done` and `total` count bytes if `in_bytes`, or else items."""

    task: str  # such as "downloading a.bin"
    done: int
    total: int | None
    in_bytes: bool = True


# A callback that shows progress. It is called ten times a second during a wait, and once with None
# at the end. It may end the wait by raising.
Watcher = Callable[[Progress | None], None]


class Background:
    """One thread, which runs jobs in the order given and never keeps the process from exiting."""

    def __init__(self, watcher: Watcher | None = None) -> None:
        self.progress = Progress("waiting for data", 0, None)  # the running job keeps it current
        self._watcher = watcher or (lambda progress: None)
        self._closed = threading.Event()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="gpt2 data", daemon=True)

    def _serve(self) -> None:
        while job := self._jobs.get():
            future, work = job
            try:
                self.pause(0)
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        for cleanup in self._cleanups:
            cleanup()

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        self.pause(0)
        if self._thread.ident is None:
            self._thread.start()
        future: Future[_T] = Future()
        self._jobs.put((future, work))
        return future

    def result(self, future: Future[_T]) -> _T:
        """Wait for a job's result, while the watcher shows its progress."""
        if not wait([future], _POLL_SECONDS).done:
            try:
                while not wait([future], _POLL_SECONDS).done:
                    self._watcher(self.progress)
            finally:
                self._watcher(None)
        return future.result()

    def run(self, work: Callable[[], _T]) -> _T:
        """Run a job and wait for its result, while the watcher shows its progress."""
        return self.result(self.submit(work))

    def report(self, progress: Progress) -> None:
        """Called by a job to publish its progress. Raises CancelledError after `close`."""
        self.pause(0)
        self.progress = progress

    def pause(self, seconds: float) -> None:
        """Called by a job to sleep. Raises CancelledError as soon as `close` is called."""
        if self._closed.wait(seconds):
            raise CancelledError

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Called by a job to take a file lock against other processes."""
        from filelock import FileLock, Timeout

        lock = FileLock(path, timeout=0)
        with writing(path), suppress(NotImplementedError):  # for a file system with no locks
            while not lock.is_locked:
                try:
                    lock.acquire()
                except Timeout:
                    self.progress = Progress("waiting for another process's data", 0, None)
                    self.pause(_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def close(self, cleanups: Sequence[Callable[[], None]] = ()) -> None:
        """Cancel all jobs. The thread calls `cleanups` once the running job has stopped."""
        self._cleanups = cleanups
        self._closed.set()
        self._jobs.put(None)
        if self._thread.ident is not None:
            self._thread.join(1)  # it may be stuck on a silent server
