"""Timing tiles on this GPU, each only after it has given the reference's result."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

import kernels_triton
from kernels_triton import memory
from kernels_triton._support import device, tiles
from kernels_triton._support.tiles import Tile, fingerprint, use_measured
from kernels_triton._tuning import stand_in, workloads
from kernels_triton._tuning.candidates import Search, searches
from kernels_triton._tuning.comparing import Comparison
from kernels_triton._tuning.workloads import Shape

__all__ = [
    "Outcome", "Shape", "Trial", "fingerprint", "precompile", "searches_for", "tune",
    "use_measured",
]  # fmt: skip

Timer = Callable[[Callable[[], None], int], float]

_CHECKED_ROWS = 2048  # enough to fill every processor, and few enough for the reference
_LEAST_GAIN = 1.02  # a smaller lead over the present tile may be noise
_FINALISTS = 4


@dataclass(frozen=True)
class Trial:
    tile: Tile
    seconds: float = float("inf")
    problem: str | None = None


@dataclass(frozen=True)
class Outcome:
    key: str
    present: Trial
    winner: Trial
    trials: list[Trial]


def searches_for(shape: Shape) -> list[Search]:
    return searches(device.current(), shape)


def _compile(target: stand_in.Target, shape: Shape, search: Search, tile: Tile) -> None:
    with (
        stand_in.compiling_for(target),
        tiles.forced({search.kernel: tile}),
        contextlib.suppress(OutOfResources),  # `tune` meets it again, and reports it
    ):
        workloads.launch(search.function, workloads.build(search.function, shape))


def precompile(shape: Shape, wanted: list[Search]) -> None:
    """Fill Triton's disk cache on all cores. The workers never touch the GPU."""
    driver = triton.runtime.driver.active
    gpu = driver.get_current_target()
    shared = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    processors = device.current().processors
    target = stand_in.Target(gpu.backend, gpu.arch, gpu.warp_size, shared, processors)
    workers = min(os.cpu_count() or 1, 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_compile, target, shape, s, tile) for s in wanted for tile in s.tiles]
        for job in jobs:
            job.result()


def time_on_gpu(work: Callable[[], None], rounds: int) -> float:
    """The median seconds of one call, replayed from a graph as in training."""
    calls = 5

    def several() -> None:
        for _ in range(calls):
            work()

    replay = memory.capture(several)
    replay()
    replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    marks[0].record()
    for mark in marks[1:]:
        replay()
        mark.record()
    marks[-1].synchronize()
    return (
        float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / calls / 1e3
    )


def _problem(comparison: Comparison, launcher: Callable[..., None]) -> str | None:
    """What is wrong with the launcher's results under the present tile, or None.

    It runs on all processors, which shows races, and then as if on one, so that each program of a
    persistent kernel takes several tiles.
    """
    try:
        problem = comparison.problem(launcher)
        with device.pretending(processors=1):
            return problem or comparison.problem(launcher, twice=False)
    except OutOfResources:
        return "too large for this card"


def tune(
    shape: Shape, wanted: list[Search], reference: Any, timer: Timer = time_on_gpu
) -> Iterator[Outcome]:
    """Each search's winner. `reference` has the twins. Later searches use earlier winners."""
    winners: dict[str, Tile] = {}
    for search in wanted:
        with tiles.forced(winners):
            outcome = _search(shape, search, getattr(reference, search.function), timer)
        winners[search.kernel] = outcome.winner.tile
        yield outcome


def _typical(trials: tuple[Trial, ...]) -> Trial:
    """The median of a tile's trials; but one wrong result, as from a race, rules the tile out."""
    ordered = sorted(trials, key=lambda trial: trial.seconds)
    return ordered[-1] if ordered[-1].problem else ordered[len(ordered) // 2]


def _search(shape: Shape, search: Search, twin: Callable[..., None], timer: Timer) -> Outcome:
    launcher = getattr(kernels_triton, search.function)
    checked_batch = min(shape.batch, triton.cdiv(_CHECKED_ROWS, shape.time))
    few_rows = dataclasses.replace(shape, batch=checked_batch)
    comparison = Comparison(workloads.build(search.function, few_rows), twin)
    work = functools.partial(launcher, **workloads.build(search.function, shape))
    with tiles.forced({}) as chosen:
        work()
    key = next(key for key in chosen if key.partition("/")[0] == search.kernel)

    def attempt(tile: Tile, rounds: int) -> Trial:
        with tiles.forced({search.kernel: tile}):
            problem = _problem(comparison, launcher)
            return Trial(tile, problem=problem) if problem else Trial(tile, timer(work, rounds))

    # A quick look at all, then the best few and the present tile in turns: a GPU's clock falls as
    # it warms, which would favour whichever came first.
    trials = sorted((attempt(tile, 3) for tile in search.tiles), key=lambda trial: trial.seconds)
    finalists = [chosen[key], *(trial.tile for trial in trials[:_FINALISTS])]
    turns = [[attempt(tile, 9) for tile in finalists] for _ in range(3)]
    present, *finals = map(_typical, zip(*turns, strict=True))
    best = min(finals, key=lambda trial: trial.seconds)
    winner = best if best.seconds * _LEAST_GAIN < present.seconds else present
    return Outcome(key, present, winner, trials)
