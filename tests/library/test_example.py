"""examples/pytorch_gpt.py gets PyTorch's losses."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests import machine

_WITHOUT_TRITON = """
import runpy, sys
sys.modules["triton"] = None
sys.argv[:1] = []
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def _losses(steps, *launcher, **variables):
    done = subprocess.run(
        [sys.executable, *launcher, "examples/pytorch_gpt.py", str(steps)], cwd=machine.ROOT,
        env=os.environ | variables | {"PYTHONPATH": str(machine.ROOT)},
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    _, theirs, ours = np.loadtxt(done.stdout.splitlines(), skiprows=1).T
    assert len(ours) == steps
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    return ours


@pytest.mark.slow
def test_on_a_laptop_with_no_triton():
    losses = _losses(20, "-c", _WITHOUT_TRITON, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.slow
@machine.needs_triton
def test_on_triton():
    losses = _losses(20 if machine.ON_GPU else 2)
    assert losses[-1] < losses[0]
