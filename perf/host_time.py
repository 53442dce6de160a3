"""One rank of a larger job under the stand-in driver, with stand-ins for graphs and for the others.

Like `compile_jobs.py`, it is for a process without the interpreter.
"""

import contextlib
import dataclasses
import statistics
import time
import types
from unittest import mock

import numpy as np
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kernels_triton
from gpt2._backend.choice import Backend
from gpt2._data.batch import Batch
from gpt2._model.presets import PRESETS
from gpt2._parallel.drivers import model_for, step_for
from gpt2._ranks.group import Group
from gpt2._ranks.mesh import Mesh
from gpt2._ranks.world import World
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from kernels_triton._support import graphs
from kernels_triton._tuning import stand_in
from tests.kernels_triton.compile_jobs import identity


def _one_by_one(operations):
    return [each.op(each.tensor, each.peer, each.group) for each in operations]


@contextlib.contextmanager
def _one_rank(capture, layers, micro_batches, ranks, tensor=1, pipeline=1, rank=0, **settings):
    """Yields a function that takes a step of `d12` at the default batch."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)

    def divide(parts, on_gpu):
        made = [(part, dist.new_group(part)) for part in parts if len(part) > 1]
        return next((Group(len(x), x.index(rank), h) for x, h in made if rank in x), Group())

    world = World()
    world.size, world.divide = ranks, divide
    try:
        with mock.patch.object(Group, "greet_neighbours"):
            mesh = Mesh.planned(ranks, tensor, pipeline).connected(
                world, True, kernels_triton.between_graphs
            )
        stand_ins = {"capture": capture, "snapshot": lambda array: None}  # arrays have no values
        kernels = types.SimpleNamespace(**vars(kernels_triton) | stand_ins)
        config, shape = TrainConfig(**settings), dict(batch_size=4, seq_len=1024)
        architecture = dataclasses.replace(PRESETS["d12"].config, n_layer=layers)
        backend = Backend(kernels, "triton", "sm_90", "bfloat16")
        model = model_for(architecture, backend, parameter_groups(config), mesh)
        shape |= dict(micro_batches=micro_batches, reduces_in_16_bits="reduce_dtype" in settings)
        step = step_for(model, Optimizer(model, config, 4096), StepShape(**shape))
        with mock.patch.object(dist, "batch_isend_irecv", _one_by_one):  # it needs a real device
            yield lambda n: step.run(Batch.of_rows(np.full((4 * micro_batches, 1025), n)), 0.1 * n)
    finally:
        dist.destroy_process_group()


class _Events(TorchDispatchMode):
    """PyTorch's calls and Triton's launches, in order. Views are no work for a device."""

    def __init__(self, launches):
        super().__init__()
        self._launches, self._events = launches, []

    def _note_launches(self):
        for each in self._launches:
            self._events.append((each.kernel.name, each.grid, tuple(map(identity, each.arguments))))
        self._launches.clear()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self._note_launches()
        result = function(*args, **kwargs or {})
        if not function.is_view:
            touched = tree_leaves([args, kwargs, result])
            self._events.append((str(function), (), tuple(map(identity, touched))))
        return result

    def take(self):
        self._note_launches()
        taken, self._events = self._events, []
        return taken


def recorded_and_uncaptured(**layout):
    """Three steps that each record their graphs anew and replay them; and a step with no graphs."""
    with stand_in.compiling_for(stand_in.TARGETS["sm_90"]) as launches, _Events(launches) as events:
        steps, mode = [], types.SimpleNamespace(records=False)

        def note_the_hosts():
            names = [name for name, _, _ in events.take()]
            steps[-1].on_the_host += names
            steps[-1].replayed += names

        class Graph:
            def capture_end(self):
                self.events = events.take()
                steps[-1].in_graphs += self.events

            def replay(self):
                note_the_hosts()
                steps[-1].replayed += [name for name, _, _ in self.events]

        def capture(work):
            def run():
                if not mode.records:
                    return work()
                note_the_hosts()
                for piece in graphs.record(work, Graph):
                    piece()

            return run

        with _one_rank(capture, layers=4, micro_batches=2, **layout) as take_step:
            for number in range(2):  # the first also allocates scratch
                events.take()
                take_step(number)
            uncaptured, mode.records = [name for name, _, _ in events.take()], True
            for number in range(3):
                steps.append(types.SimpleNamespace(in_graphs=[], on_the_host=[], replayed=[]))
                take_step(number)
                note_the_hosts()
    return steps, uncaptured


def python_seconds(captures, **layout):
    """The host's time for a step. Here neither a replay nor a message costs any."""
    graph = types.SimpleNamespace(capture_end=lambda: None, replay=lambda: None)
    seconds = []

    def capture(work):
        pieces = []

        def run():
            for piece in pieces:
                piece()
            if not pieces:
                work()
                pieces.extend(graphs.record(work, lambda: graph))

        return run if captures else work

    with (
        stand_in.compiling_for(stand_in.TARGETS["sm_90"]),
        _one_rank(capture, layers=12, micro_batches=1, **layout) as take_step,
    ):
        for number in range(30):
            start = time.perf_counter()
            take_step(number)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
