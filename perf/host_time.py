"""Python's time in a step of one rank of a larger job, with stand-ins for the GPU and the others.

It needs a process without Triton's interpreter.
"""

import contextlib
import statistics
import time
import types

import numpy as np
import torch.distributed as dist

import kernels_triton
from gpt2._backend.choice import Backend
from gpt2._data.batch import Batch
from gpt2._model.model import Model
from gpt2._model.presets import PRESETS
from gpt2._parallel.drivers import step_for
from gpt2._ranks.group import Group
from gpt2._ranks.mesh import Mesh
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from kernels_triton._support import graphs
from kernels_triton._tuning import stand_in


@contextlib.contextmanager
def _one_rank(capture, ranks, zero):
    """Yields a function that takes a step of `d12` at the default batch."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        everyone = Group(ranks, 0, dist.group.WORLD, between_graphs=kernels_triton.between_graphs)
        stand_ins = {"capture": capture, "snapshot": lambda array: None}  # arrays have no values
        kernels = types.SimpleNamespace(**vars(kernels_triton) | stand_ins)
        backend, config = Backend(kernels, "triton", "sm_90", "bfloat16"), TrainConfig(zero=zero)
        mesh = Mesh(data=everyone, everyone=everyone)
        model = Model(PRESETS["d12"].config, backend, parameter_groups(config), mesh)
        shape = StepShape(batch_size=4, seq_len=1024)
        step = step_for(model, Optimizer(model, config, 4096), shape)
        yield lambda number: step.run(Batch.of_rows(np.full((4, 1025), number)), 0.1 * number)
    finally:
        dist.destroy_process_group()


def python_seconds(captures, ranks, zero):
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
        _one_rank(capture, ranks, zero) as take_step,
    ):
        for number in range(30):
            start = time.perf_counter()
            take_step(number)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
