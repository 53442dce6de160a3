"""Timing contenders side by side, and the machine's own ceilings."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from gpt2._backend.choice import Backend, select_backend
from gpt2._backend.integers import fast_products, with_products

OURS = "ours"
# Without these, PyTorch on a CPU loses up to half of a step to page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
Round = Callable[[], float]  # runs a contender for a moment, and returns its seconds for one call


@functools.cache
def backend() -> Backend:
    """What `python -m gpt2.train` would use here. "auto" never picks the interpreter."""
    chosen = select_backend("auto", trains=True)
    return with_products(chosen, [*fast_products(chosen, width=2048), "float"][0])


def on_gpu() -> bool:
    return backend().name == "triton"


def is_narrow() -> bool:
    """Whether both sides compute in 16 bits."""
    return backend().dtype != "float32"


def torch_device() -> str:
    return "cuda" if on_gpu() else "cpu"


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of the same memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("bfloat16")
    return tensor.numpy()


def settle() -> None:
    """Let one library's spinning threads fall asleep before another library is timed."""
    if not on_gpu():
        time.sleep(0.15)


def rounds_of(work: Callable[[], object]) -> Round:
    """Time only what the device does: on a GPU, nobody is charged for Python or launches."""

    def on_cpu() -> float:
        settle()
        work()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def by_events(calls: int = 10) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)  # about 10 ms, in which the host queues all the calls
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / calls / 1e3

    return by_events if on_gpu() else on_cpu


@dataclass
class Curve:
    """One training run. Its times are seconds since its command, and its losses nats a byte."""

    step_ends: list[float]
    losses: list[float]
    seconds: float
    val_loss: float


@dataclass
class Result:
    """One line of the final table."""

    name: str
    flops: int = 0
    moved_bytes: int = 0
    tokens: int = 0
    rounds: dict[str, list[float]] = field(default_factory=dict)  # seconds, by contender
    ours_beside: dict[str, float] = field(default_factory=dict)  # our seconds, by peer
    peak_bytes: dict[str, int] = field(default_factory=dict)
    losses: dict[str, list[float]] = field(default_factory=dict)  # on held-out data, for each seed
    curves: dict[str, Curve] = field(default_factory=dict)

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.rounds.items()}

    @property
    def speedups(self) -> dict[str, float]:
        """Each peer's time over ours, from the rounds in which the two took turns."""
        peers = [name for name in self.rounds if name != OURS]
        ours = {name: self.ours_beside.get(name, self.seconds[OURS]) for name in peers}
        return {name: self.seconds[name] / ours[name] for name in peers}

    @property
    def best_peer(self) -> str | None:
        return min(self.speedups, key=self.speedups.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.speedups.values(), default=None)

    def time_in_turns(self, peer: str, theirs: Round, ours: Round, rounds: int) -> None:
        for _ in range(rounds):
            self.time(peer, theirs)
            self.time(OURS, ours)
        self.ours_beside[peer] = statistics.median(self.rounds[OURS][-rounds:])

    def time(self, contender: str, one_round: Round) -> float:
        self.rounds.setdefault(contender, []).append(one_round())
        return self.rounds[contender][-1]


@functools.cache
def ceilings() -> tuple[float, float]:
    """The best FLOP/s of a large matrix product, and bytes/s, read plus written, of a copy."""
    dtype, size = getattr(torch, backend().dtype), 8192 if on_gpu() else 2048
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=torch_device())
    source, copy = torch.randn(2, 4 * size * size + (1 << 25), device=torch_device())
    products = [rounds_of(lambda: torch.mm(left, right, out=out))]
    if not on_gpu():
        operands = [as_numpy(tensor) for tensor in (out, left, right)]
        products.append(rounds_of(lambda: backend().kernels.linear_forward(*operands)))
    with backend().rounding(backend().products):
        product_seconds = min(product() for product in products * 3)
    copy_seconds = min(rounds_of(lambda: copy.copy_(source))() for _ in range(3))
    return 2 * size**3 / product_seconds, 2 * source.nbytes / copy_seconds
