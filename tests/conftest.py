"""Triton kernels run on the GPU if there is one, and otherwise in the interpreter."""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests import machine

if not machine.ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, on import

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=10,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")

collect_ignore = [] if machine.HAS_TRITON else ["kernels_triton", "emulated_gpu"]
collect_ignore += [] if machine.HAS_TORCH else ["library"]
collect_ignore += (
    [] if machine.HAS_NUMBA else ["kernels_cpu", "emulated_gpu"]
)  # Numba brings llvmlite


def pytest_addoption(parser):
    parser.addoption("--kernel", help="run only the parity cases of this kernel, or the `others`")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # each worker has a core, and so one thread
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if machine.ON_GPU and (path := os.environ.get("GPT2_KERNEL_LOG")):  # perf/gpu_check.sh sets it
        from perf.machine_code import note_loaded_kernels

        note_loaded_kernels(Path(path))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Under `--dist loadgroup` a file's tests share a worker, and so its fixtures. The sweeps of the
    # kernels are too long for one worker, and go to whichever is free.
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        if item.path.name not in ("test_compile.py", "test_parity.py", "test_sweeps.py"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))

    def kernel(item):
        builder = item.callspec.params.get("builder") if hasattr(item, "callspec") else None
        return getattr(builder, "__name__", "others")

    if wanted := config.getoption("kernel", None):
        items[:] = [item for item in items if kernel(item) == wanted]


def pytest_report_header():
    if not machine.HAS_TRITON:
        return "Triton is not installed, so its kernels are not tested"
    return f"Triton kernels run {'on the GPU' if machine.ON_GPU else 'in the interpreter'}"


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [str(machine.ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPT2_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="module")
def apart():
    """Call a function in a process that compiles kernels, which the interpreter's cannot."""
    # Without fusion by default, as Triton 3.10 will be, so that each kernel must ask for it.
    variables = dict(TRITON_INTERPRET="0", TRITON_DEFAULT_FP_FUSION="0")
    pool, calls = None, itertools.count()

    def call(job, *args, **kwargs):
        nonlocal pool
        if next(calls) % 500 == 0:  # a process keeps all that it has compiled, so it must not stay
            stack.close()
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            with mock.patch.dict(os.environ, variables):
                pool.submit(os.getpid).result()
        return pool.submit(job, *args, **kwargs).result()

    with contextlib.ExitStack() as stack:
        yield call


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test reads or changes the user's tuned tiles or cached data."""
    os.environ["GPT2_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _own_options():
    """A test that starts pytest must not pass on the options of this run, such as its workers."""
    for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):  # a worker's benchmarks are turned off
        os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _strict_interpreter():
    if machine.HAS_TRITON and not machine.ON_GPU:
        from tests.kernels_triton import strict_interpreter

        strict_interpreter.install()


def _lacks_a_library(error):
    """Whether a test itself, and not the product, imports what the base install leaves out."""
    if machine.HAS_TORCH or not isinstance(error, ModuleNotFoundError):
        return False
    frames = [x.filename for x in traceback.extract_tb(error.__traceback__) if x.filename[0] != "<"]
    return Path(frames[-1]).is_relative_to(machine.ROOT / "tests")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and _lacks_a_library(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (*report.location[:2], str(call.excinfo.value))
    return report


def pytest_ignore_collect(collection_path):
    if machine.HAS_TORCH or not collection_path.match("test_*.py"):
        return None
    try:
        importlib.import_module(
            ".".join(collection_path.relative_to(machine.ROOT).with_suffix("").parts)
        )
    except BaseException as error:
        return _lacks_a_library(error) or None
    return None
