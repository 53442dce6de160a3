"""What one GPU can show of several: NCCL at one rank, and two ranks that talk through gloo.

With no GPU the same jobs run on the CPU, so that a rare run on one does not fail on a slip here.
"""

import pytest

from tests import machine
from tests.gpt2.builders import history, run
from tests.gpt2.parallel.jobs import Job, run_all

pytestmark = pytest.mark.slow

_ONE_RANK = """
import numpy as np
import torch.distributed as dist
from gpt2._backend.choice import select_backend
from gpt2._ranks.group import Group

backend = select_backend("auto", dtype="float32")
dist.init_process_group("nccl" if backend.gpu else "gloo")
group, values = Group(1, 0, dist.group.WORLD), np.arange(64, dtype=np.float32)
for dtype in ("float32", "float16"):
    backend.kernels.upload(array := backend.kernels.zeros((64,), dtype), values)
    group.sum(array)
    group.start_sum(array, scatter=True)()
    group.gather(array)
    np.testing.assert_array_equal(backend.kernels.download(array), values)
np.testing.assert_array_equal(group.summed(values), values)
print("passed through", dist.get_backend())
dist.destroy_process_group()
"""

# NCCL refuses two ranks on one card, and so does the trainer. gloo takes a GPU's arrays too.
_SHARING_A_CARD = """
import dataclasses, os
from gpt2._backend import choice
from gpt2._ranks.world import World

on_a_gpu, divide = choice._gpu_backend, World.divide
choice._gpu_backend = lambda *args: dataclasses.replace(on_a_gpu(*args), gpu=os.environ["RANK"])
World.divide = lambda world, parts, on_gpu: divide(world, parts, False)
"""


def test_each_collective_runs_at_one_rank():
    with Job(1, ["-c", _ONE_RANK]) as job:
        assert job.statuses() == [0], job.printed()
        assert f"passed through {'nccl' if machine.ON_GPU else 'gloo'}" in job.printed()


def test_two_ranks_give_one_ranks_losses(in_an_empty_folder):
    """A pipeline is left out: gloo cannot send a GPU's array from one rank to another."""
    flags = "--n-layer 2 --n-head 4 --n-embd 64 --seq-len 32 --steps 4 --batch-size 2 --eps 1e-5"
    flags += " --total-batch-size 256 --val-tokens 128 --sample-every 0 --dtype float32"
    flags += " --require-gpu" if machine.ON_GPU else " --kernels numpy"
    layouts = {"data": "", "zero": "--zero 1", "tensor": "--tensor-parallel 2"}
    assert run(f"{flags} --out alone", base="") == 0
    commands = [f"{flags} {layout} --out {name}" for name, layout in layouts.items()]
    printed = run_all(2, *commands, prelude=_SHARING_A_CARD)[0]
    assert printed.count("status 0") == len(layouts), printed
    for name in layouts:
        for record, expected in zip(history(name), history("alone"), strict=True):
            assert record == pytest.approx(expected, rel=0, abs=1e-4)
