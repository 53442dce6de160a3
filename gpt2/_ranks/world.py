"""All the processes of a job, which pass Python objects over gloo. One alone needs no torch."""

import atexit
import contextlib
import datetime
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gpt2._ranks.group import Group, talking
from gpt2._ranks.launch import Launch, detect
from gpt2.errors import DivergedError, LostRankError, UserError, require_library

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_SECONDS_UNTIL_NOTICE = 20  # of waiting for the other ranks to start


class StoppedError(Exception):
    """A monitor ended the run while it was waiting for data."""


_SHARED = (DivergedError, StoppedError, UserError)


class World:
    """All the processes of a job. Its calls also carry any rank's error to all the others."""

    def __init__(self, launch: Launch | None = None, timeout: float = 0) -> None:
        launch = launch or Launch()
        self.rank, self.size, self.local_rank = launch.rank, launch.size, launch.local_rank
        self._timeout = datetime.timedelta(seconds=timeout)
        self._groups: dict[tuple[tuple[int, ...], bool], Any] = {}
        self._known: BaseException | None = None
        self._broken = False
        self._hosts = None
        if self.size > 1:
            require_library("a job of several processes", "torch")
            with talking() as dist, _announcing_a_long_wait(launch):
                self._hosts = _connect(dist, launch, self._timeout, self._leave)
        machine = socket.gethostname()
        self.local_size = self.gather(machine).count(machine)  # the ranks on this machine

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which alone prints and writes the run's metrics."""
        return self.rank == 0

    def _swap(self, message: Any) -> list[Any]:
        messages = [message] * self.size
        if self.size > 1:
            with talking() as dist:
                dist.all_gather_object(messages, message, self._hosts)
        return messages

    def gather(self, value: _T) -> list[_T]:
        """All-gather a small value. If a rank has called `share` instead, raise its error."""
        values, errors = zip(*self._swap((value, None)), strict=True)
        for rank, error in enumerate(errors):
            if error is not None:
                self._known = error[0](f"on rank {rank}, {error[1]}" if rank else error[1])
                raise self._known
        return list(values)

    def meet(self) -> None:
        """Wait for all ranks. If one of them has failed, its error is raised here.

        Ranks meet before each piece of work on the devices. Otherwise one rank's error would leave
        the others waiting for it inside that work, until the timeout.
        """
        self.gather(None)

    def any(self, condition: bool) -> bool:
        """Whether the condition holds on any rank."""
        return any(self.gather(condition))

    def any_of_each(self, *conditions: bool) -> list[bool]:
        """`any` for several conditions, in one message."""
        return [any(on_ranks) for on_ranks in zip(*self.gather(conditions), strict=True)]

    def merged(self, own: dict[str, _T]) -> dict[str, _T]:
        """All ranks' dictionaries as one."""
        return {name: value for part in self.gather(own) for name, value in part.items()}

    def broadcast(self, value: _T, source: int = 0) -> _T:
        """The value of rank `source`, of any size."""
        self.meet()
        box = [value]
        if self.size > 1:
            with talking() as dist:
                dist.broadcast_object_list(box, source, self._hosts)
        return box[0]

    def share(self, error: BaseException) -> None:
        """Raise `error` in the other ranks' next `gather`, unless they know of it."""
        if error is not self._known:
            self._known = error
            kind = next((kind for kind in _SHARED if isinstance(error, kind)), UserError)
            with contextlib.suppress(LostRankError):
                self._swap((None, (kind, str(error))))

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except (*_SHARED, OSError) as error:
            self.share(error)
            raise
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if not is_clean_exit and not isinstance(error, GeneratorExit):
                self._broken = True
            raise

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Guard work on the devices, during which the other ranks cannot be told of an error.

        This rank then exits at once, and the others notice that, instead of waiting for it.
        """
        try:
            yield
        except (UserError, OSError) as error:
            if self.size == 1:
                raise
            raise LostRankError(
                f"rank {self.rank} failed inside a step: {error}. --resume goes on from the last "
                "checkpoint"
            ) from error

    def _leave(self) -> None:
        """Runs at exit. After a failure NCCL's shutdown would wait for ever, so it is skipped."""
        with talking() as dist:
            if self._broken and any(on_gpu for _, on_gpu in self._groups):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(1)
            if dist.is_initialized():
                dist.destroy_process_group()

    def divide(self, parts: Sequence[Sequence[int]], on_gpu: bool) -> Group:
        """This rank's group among `parts`. All ranks must call it alike."""
        own = Group()
        for ranks in (tuple(ranks) for ranks in parts if len(ranks) > 1):
            with talking() as dist:
                if (ranks, on_gpu) not in self._groups:
                    kind = "nccl" if on_gpu else "gloo"
                    self._groups[ranks, on_gpu] = dist.new_group(ranks, self._timeout, kind)
            if self.rank in ranks:
                own = Group(len(ranks), ranks.index(self.rank), self._groups[ranks, on_gpu])
        own.summed(np.zeros(1, np.float32))  # NCCL wants a group's first call from all its ranks
        return own


@contextlib.contextmanager
def _announcing_a_long_wait(launch: Launch) -> Iterator[None]:
    """Say so if joining takes long. It is logged as an error, which every rank prints."""
    notice = (
        f"This is rank {launch.rank} of {launch.size}, and it is still waiting for the others to "
        f"meet at {launch.address}:{launch.port}."
    )
    timer = threading.Timer(_SECONDS_UNTIL_NOTICE, log.error, ["%s", notice])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _fresh_prefix(store: Any, launch: Launch, seconds: float) -> str:
    """A prefix for this job's keys that all its ranks agree on, and no earlier job has used.

    A restarted job meets the same store, which still holds the addresses of the dead one.
    """
    if launch.rank:
        name = uuid.uuid4().hex
        store.set(f"gpt2/caller/{launch.rank}", name)
        prefix: str = store.get(f"gpt2/answer/{name}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    while store.add(f"{prefix}/arrived", 0) < launch.size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all ranks have started")
        for rank in range(1, launch.size):
            store.set(f"gpt2/answer/{store.get(f'gpt2/caller/{rank}').decode()}", prefix)
        time.sleep(0.05)
    return prefix


def _connect(
    dist: Any, launch: Launch, timeout: datetime.timedelta, leave: Callable[[], None]
) -> Any:
    if dist.is_initialized():  # by the program that called us
        return dist.new_group(timeout=timeout, backend="gloo")
    os.environ.update(MASTER_ADDR=launch.address, MASTER_PORT=str(launch.port))
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=timeout))
    store.set_timeout(timeout)
    store = dist.PrefixStore(_fresh_prefix(store, launch, timeout.total_seconds()), store)
    dist.init_process_group(
        "gloo", store=store, rank=launch.rank, world_size=launch.size, timeout=timeout
    )
    atexit.register(leave)
    return None


_joined: dict[Launch, World] = {}


def join(timeout: float) -> World:
    """This process's world. The first call waits for the other ranks, and fixes the timeout."""
    if (launch := detect()) not in _joined:
        _joined[launch] = World(launch, timeout)
    return _joined[launch]


def is_joined() -> bool:
    return detect() in _joined
