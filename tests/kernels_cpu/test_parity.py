"""Each compiled kernel gives its twin's results, with any number of threads and on any x86."""

import inspect
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernels_cpu
import kernels_ref
from kernels_cpu._support import threads
from kernels_cpu._tiles import processor
from tests import machine
from tests.compare import assert_close
from tests.internals import Kernels
from tests.kernels_cpu.parity import CASES, assert_matches_twin, launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the twins', about infinities
_TYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
_KERNELS = pytest.mark.parametrize("builder", CASES, ids=lambda builder: builder.__name__)


def test_the_package_implements_the_interface_file_for_file():
    def arguments(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name in (name for name in vars(Kernels) if not name.startswith("_")):
        kernel, twin = getattr(kernels_cpu, name), getattr(kernels_ref, name)
        assert arguments(kernel) == arguments(twin)
        assert kernel.__module__.split(".")[1] == twin.__module__.split(".")[1]


@_TYPES
@_KERNELS
def test_awkward_shapes(builder, dtype):
    for shape in CASES[builder]:
        assert_matches_twin(builder, dtype, shape)


@_TYPES
@given(sizes=st.tuples(*[st.integers(1, 70) | st.integers(1, 1300)] * 3))
def test_products_of_random_shapes(dtype, sizes):
    (N, C, F), rng = sizes, np.random.default_rng(0)
    x, weight, dout = (rng.normal(size=s).astype(dtype) for s in ((N, C), (F, C), (N, F)))
    out, dx, dweight = np.empty((N, F), dtype), np.empty_like(x), np.ones((F, C), np.float32)
    kernels_cpu.linear_forward(out, x, weight)
    kernels_cpu.linear_backward_input(dx, dout, weight)
    kernels_cpu.linear_backward_weight(dweight, dout, x, accumulate=True)
    x, weight, dout = (array.astype(np.float64) for array in (x, weight, dout))
    assert_close(out, x @ weight.T, dtype)
    assert_close(dx, dout @ weight, dtype)
    assert_close(dweight, 1 + dout.T @ x, "float32")


@pytest.fixture
def set_threads(monkeypatch):
    def choose(count):
        monkeypatch.setattr(threads, "blas_threads", lambda: count)
        threads.team.cache_clear()
        assert threads.team().size == count

    yield choose
    threads.team.cache_clear()


@_TYPES
def test_the_bits_do_not_depend_on_the_number_of_threads(dtype, set_threads):
    seen = {}
    for count in (1, 2, 5):
        set_threads(count)
        for builder, shapes in CASES.items():
            for shape in shapes:
                for name, array in launch(builder, dtype, shape)[1].items():
                    key, bits = f"{builder.__name__} {shape} {name}", hash(array.tobytes())
                    assert seen.setdefault(key, bits) == bits, f"{key} with {count} threads"


def _sweep(arguments, **variables):
    """Its last line, which names the tile."""
    command = [sys.executable, "-m", "tests.kernels_cpu.parity", *arguments]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=machine.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]
    return done.stdout.splitlines()[-1]


@pytest.mark.slow
@_TYPES
def test_with_bounds_checked(dtype):
    assert processor.name() in _sweep([dtype], NUMBA_BOUNDSCHECK="1")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("arguments", "tile"),
    [(["float32"], "fp32"), (["bfloat16", "--padded-as-for-amx"], "widened bf16")],
    ids=["float32", "bfloat16"],
)
def test_held_to_avx2(arguments, tile):
    assert _sweep(arguments, **machine.AS_AVX2) == f"skylake, with the {tile} tile"
