"""The compiled code on the disk: shared by processes, and never a reason to fail."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from kernels_cpu._support.compiler import Compiled
from tests import machine

pytestmark = pytest.mark.slow
_PROGRAM = """
import logging, sys
import ml_dtypes, numpy as np
import kernels_cpu
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
for dtype in sys.argv[1:]:
    out = np.zeros((3, 20), dtype)
    kernels_cpu.swiglu_forward(out, np.full((3, 2, 20), 32, dtype))
    assert (out == 1024).all()
print(kernels_cpu.__file__)
"""


def _start(*dtypes, cwd=machine.ROOT, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", _PROGRAM, *dtypes]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def _output(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed


def test_two_processes_compile_into_one_cache_at_once(tmp_path):
    both = [_start(dtype, NUMBA_CACHE_DIR=tmp_path) for dtype in ("float32", "bfloat16")]
    assert [_output(process).count("Compiling the CPU kernels") for process in both] == [1, 1]
    assert "Compiling" not in _output(_start("bfloat16", "float32", NUMBA_CACHE_DIR=tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_CACHE_HOME")
@pytest.mark.parametrize("has_a_home", [True, False])
def test_a_read_only_install(has_a_home, tmp_path):
    """A file that stands where a folder should be stops even root from writing there."""
    package, home = tmp_path / "kernels_cpu", tmp_path / "home"
    shutil.copytree(machine.ROOT / package.name, package, ignore=shutil.ignore_patterns("__pyc*"))
    for source in package.rglob("__init__.py"):
        source.with_name("__pycache__").touch()
    if not has_a_home:
        home.touch()
    for is_first in (True, False):
        printed = _output(_start("float32", cwd=tmp_path, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR=""))
        assert str(package) in printed
        assert ("Compiling" in printed) == (is_first or not has_a_home)


def test_a_damaged_cache_is_compiled_again(tmp_path):
    """A machine that loses power can leave files empty."""
    _output(_start("float32", NUMBA_CACHE_DIR=tmp_path))
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    later = [_output(_start("float32", NUMBA_CACHE_DIR=tmp_path)) for _ in range(3)]
    assert "Compiling" in later[0] and "Compiling" not in later[-1]
    for path in tmp_path.rglob("*.nbc"):  # or with a page of zeros
        raw = path.read_bytes()
        path.write_bytes(raw[:4096] + bytes(4096) + raw[8192:])
    assert "Compiling" in _output(_start("float32", NUMBA_CACHE_DIR=tmp_path))
    for path in tmp_path.rglob("*.nbi"):  # these can now be neither read nor written
        path.unlink()
        path.mkdir()
    assert "Compiling" in _output(_start("float32", NUMBA_CACHE_DIR=tmp_path))


def test_ctrl_c_inside_the_compiler_waits_for_the_code_and_is_then_raised(monkeypatch):
    @Compiled
    def doubled(x: int) -> int:
        return 2 * x

    finished, compile_it = [], doubled._dispatcher.compile

    def compile_with_ctrl_c(signature):
        signal.raise_signal(signal.SIGINT)
        finished.append(compile_it(signature))

    monkeypatch.setattr(doubled._dispatcher, "compile", compile_with_ctrl_c)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        doubled(1)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler and finished
