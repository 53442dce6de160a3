"""Keeping account of a run's minutes, and timing its step before it begins."""

import contextlib
import time
from collections.abc import Iterator

from gpt2._data.source import BatchSource
from gpt2._model.sizes import parameter_count
from gpt2._run.checkpoints.output import Output
from gpt2._run.plan import RunPlan
from gpt2._run.run import Run, StartingPoint
from gpt2.config import TrainConfig

_PYTHON_SECONDS = 1.0  # to start the interpreter, import the modules, and exit
_LOADING_SECONDS = 2.0  # for kernels that are already compiled; any more is put down to compiling
LEAST_SHARE = 0.25  # of the time goes to the steps, however long the start has taken
_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.05, 30.0

# Measured on two cores with a solid-state disk, for each parameter: loading it and writing two
# samples with it, and saving it with the optimizer's state.
_SECONDS_TO_USE, _SECONDS_TO_SAVE = 3e-8, 3e-8


class Clock:
    """The time that a command has left."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds - _PYTHON_SECONDS
        self.is_late = False

    def seconds_for_steps(self, other_seconds: float = 0.0) -> float:
        left = self._deadline - time.monotonic() - other_seconds
        self.is_late = left < LEAST_SHARE * self.seconds
        return max(left, LEAST_SHARE * self.seconds)

    def excuse_compiling(self, seconds: float) -> None:
        """Compiling happens only once on a machine, and is not counted."""
        self._deadline += max(seconds - _LOADING_SECONDS, 0)

    @contextlib.contextmanager
    def excusing_compilation(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.excuse_compiling(time.monotonic() - start)


def time_a_step(plan: RunPlan, batches: BatchSource, clock: Clock) -> float:
    """The mean seconds of a step, on a model that is then thrown away. All ranks call it."""
    world = plan.mesh.world
    unused_folder = Output(TrainConfig(), world, contextlib.ExitStack())
    with plan.explaining_lack_of_memory():
        run = Run(StartingPoint(plan, None, unused_folder, None))

        def seconds_of_one() -> float:
            start, batch = time.monotonic(), batches.training_batch(run.log.steps_done + 1)
            world.meet()
            run.take_step(batch, plan.rows_per_step, lr=0.0)
            run.log.read()
            return time.monotonic() - start

        # The first step compiles the kernels, and a GPU then records its graphs.
        first_steps = [seconds_of_one() for _ in range(3 if plan.backend.gpu else 1)]
        allowed, timed = min(_TIMED_SHARE * clock.seconds, _MOST_TIMED_SECONDS), list[float]()
        while world.broadcast(sum(timed) < allowed):
            timed.append(seconds_of_one())
    seconds = sum(timed) / len(timed)
    clock.excuse_compiling(sum(first_steps) - len(first_steps) * seconds)
    return float(world.broadcast(seconds))


def validation_in_steps(plan: RunPlan, batches: BatchSource, is_last: bool) -> float:
    """How many steps take as long as one validation."""
    # A forward pass is a third of a step, or half of one whose frozen weights get no gradient.
    forward_share = 1 / 2 if plan.settings.lora_rank else 1 / 3
    own_rows = sum(len(batch) for batch in batches.validation_batches(is_last))
    return own_rows * plan.mesh.data.size / plan.rows_per_step * forward_share


def seconds_around_the_steps(plan: RunPlan) -> float:
    """An estimate for loading the model, sampling from it and saving it."""
    saving = 0 if plan.settings.lora_rank else _SECONDS_TO_SAVE
    return parameter_count(plan.architecture) * (_SECONDS_TO_USE + saving)
