"""Passing arrays between devices: over NCCL or RCCL, or over gloo where they are NumPy's."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpt2._ranks.launch import detect
from gpt2.errors import LostRankError

_T = TypeVar("_T")
Wait = Callable[[], None]


@contextlib.contextmanager
def talking() -> Iterator[Any]:
    """Yields torch.distributed, and reports its errors as the loss of another rank."""
    import torch.distributed

    try:
        yield torch.distributed
    except torch.OutOfMemoryError as error:
        raise MemoryError("the GPU ran out of memory") from error
    except RuntimeError as error:
        _, found, last_error = str(error).partition("Last error:")
        if found and last_error.strip():  # NCCL's own account, as of a /dev/shm that is too small
            cause = " ".join(last_error.split())[:400]
            raise LostRankError(f"NCCL failed on rank {detect().rank}: {cause}") from error
        cause = str(error).strip().partition("\n")[0].rpartition("] ")[2][:160]
        raise LostRankError(
            f"rank {detect().rank} lost contact with another, which has died or gave no answer "
            f"within --timeout ({cause}). --resume goes on from the last checkpoint"
        ) from error


def _tensor(array: Any) -> Any:
    import torch

    tensor = array
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":  # unknown to from_numpy
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    elif isinstance(array, np.ndarray):
        tensor = torch.from_numpy(array)
    return tensor.view(-1)  # this refuses a strided array, of which gloo would send wrong elements


def _waiting_for(*works: Any) -> Wait:
    def wait() -> None:
        for work in works:
            with talking():
                work.wait()

    return wait


@dataclass(frozen=True)
class Group:
    """Ranks that send each other arrays. One rank, or a planned group, has no `handle` for it.

    Without a handle, the methods send nothing. Work that a GPU records as graphs may call any of
    them, but must wrap `start_sum`, `start_gather` and their waits in `between_graphs`.
    """

    size: int = 1
    rank: int = 0  # within the group
    handle: Any = None
    hosts: Any = None  # the same ranks over gloo, where `collect` is needed
    between_graphs: Callable[[Callable[[], None]], None] = operator.call  # or the kernels' own

    def own(self, count: int) -> slice:
        """This rank's share of `count` elements. The shares differ by at most one."""
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def start_sum(self, array: Any, *, scatter: bool = False, in_16_bits: bool = False) -> Wait:
        """Sum in place. With `scatter`, only each rank's `own` share is sure to get its sum."""
        if self.handle is None:
            return _waiting_for()
        flat, options = _tensor(array), {"group": self.handle, "async_op": True}
        kept = self.own(len(flat)) if scatter else slice(None)
        with talking() as dist:
            sent = flat.bfloat16() if in_16_bits else flat
            if scatter and not flat.is_cpu:  # gloo's takes three times as long as its all-reduce
                call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
                wait = _waiting_for(call(sent[kept], sent, **options))
            else:
                wait = _waiting_for(dist.all_reduce(sent, **options))

        def wait_and_widen() -> None:
            wait()
            flat[kept] = sent[kept]

        return wait_and_widen if in_16_bits else wait

    def start_gather(self, array: Any) -> Wait:
        """Fill the array in place, from each rank's `own` share of it."""
        if self.handle is None:
            return _waiting_for()
        flat, options = _tensor(array), {"group": self.handle, "async_op": True}
        with talking() as dist:
            if flat.is_cpu:  # gloo's all-gather copies, and takes four times as long as these
                shares = enumerate(flat.view(self.size, -1))
                return _waiting_for(*(dist.broadcast(x, group_src=n, **options) for n, x in shares))
            call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return _waiting_for(call(flat, flat[self.own(len(flat))], **options))

    def sum(self, array: Any) -> None:
        self.between_graphs(lambda: self.start_sum(array)())

    def gather(self, array: Any) -> None:
        self.between_graphs(lambda: self.start_gather(array)())

    @contextlib.contextmanager
    def summing(self, array: Any) -> Iterator[None]:
        """Sum the array while the block does other work."""
        waits: list[Wait] = []
        self.between_graphs(lambda: waits.append(self.start_sum(array)))
        yield
        self.between_graphs(lambda: waits.pop()())

    def exchange(self, sends: Sequence[tuple[Any, int]], takes: Sequence[tuple[Any, int]]) -> None:
        """Send and receive arrays, each paired with the other rank.

        All the messages start together, so no order among them can block.
        """

        def send_and_take() -> None:
            with talking() as dist:
                operations = [
                    dist.P2POp(
                        call, _tensor(x), dist.get_global_rank(self.handle, peer), self.handle
                    )
                    for call, pairs in ((dist.isend, sends), (dist.irecv, takes))
                    for x, peer in pairs
                ]
                _waiting_for(*dist.batch_isend_irecv(operations))()

        if self.handle is not None and (sends or takes):
            self.between_graphs(send_and_take)

    def summed(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum over the ranks of an array that is on the host."""
        if self.handle is None:
            return values
        tensor = self._placed(values)
        self.sum(tensor)
        return np.asarray(tensor.cpu())

    def _placed(self, values: NDArray[Any]) -> Any:
        import torch

        on_gpu = torch.distributed.get_backend(self.handle) == "nccl"
        return torch.tensor(values, device="cuda" if on_gpu else "cpu")

    def greet_neighbours(self) -> None:
        """Connect to the ranks before and after this one.

        NCCL connects two ranks at their first message, and blocks unless both mean the same.
        """
        if self.handle is not None:
            peers = [peer for peer in (self.rank - 1, self.rank + 1) if 0 <= peer < self.size]
            sends = [(self._placed(np.zeros(1)), peer) for peer in peers]
            takes = [(self._placed(np.zeros(1)), peer) for peer in peers]
            self.exchange(sends, takes)
            takes[0][0].item()  # waits for the device

    def collect(self, value: _T) -> list[_T]:
        """Every rank's value on the group's first, and an empty list on the others."""
        if self.handle is None:
            return [value]
        values: list[Any] = [] if self.rank else [None] * self.size
        with talking() as dist:
            first = dist.get_global_rank(self.hosts, 0)
            dist.gather_object(value, values or None, first, self.hosts)
        return values
