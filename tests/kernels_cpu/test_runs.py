"""Which runs take the compiled kernels, and that such runs resume as any other."""

import json
import logging
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from gpt2._backend import choice
from kernels_cpu import _tiles
from kernels_cpu._support import product
from tests.gpt2.builders import SMALL_RUN, assert_same_history, history, run
from tests.gpt2.parallel.jobs import run_all
from tests.gpt2.run.test_resume import assert_same_run, cut_back, start, wait_for
from tests.internals import hardware, select_backend

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_IS_BFLOAT16_FASTER = _tiles.is_bfloat16_faster
_JOB = "--steps 8 --batch-size 4 --checkpoint-every 4 --val-tokens 64"


@pytest.fixture(autouse=True)
def _no_gpu_and_fast_bf16(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gpt2")
    monkeypatch.setattr(hardware, "gpu_vendor", lambda: None)
    monkeypatch.setattr(_tiles, "is_bfloat16_faster", lambda: True)


def _kind(*args, **kwargs):
    backend = select_backend(*args, **kwargs)
    return backend.name, backend.dtype


def _remove_numba(monkeypatch):
    monkeypatch.setattr(choice, "find_spec", lambda name: name != "numba")


def test_only_training_takes_bf16_unasked_and_only_where_it_is_faster(monkeypatch, caplog):
    assert _kind("auto", trains=True) == ("cpu", "bfloat16")
    assert "GPU" not in caplog.text  # having none is no fault
    assert _kind("auto") == _kind("cpu", trains=True, dtype="float32") == ("cpu", "float32")
    assert _kind("auto", dtype="bfloat16") == ("cpu", "bfloat16")
    assert _kind("numpy", trains=True) == ("numpy", "float32")
    monkeypatch.setattr(_tiles, "is_bfloat16_faster", lambda: False)
    assert _kind("auto", trains=True) == ("cpu", "float32")


def test_a_broken_numba_gives_a_notice_and_numpy(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "kernels_cpu", None)
    assert _kind("auto") == ("numpy", "float32")
    assert "cannot run, so NumPy takes over (ModuleNotFoundError" in caplog.text


@pytest.mark.parametrize(
    ("wrong", "kind"), [(["bfloat16"], "cpu"), (["bfloat16", "float32"], "numpy")]
)
def test_a_wrong_tile_gives_way(wrong, kind, monkeypatch, caplog):
    right = product.product

    def off_by_one(out, *args, **kwargs):
        right(out, *args, **kwargs)
        out[0, -1, -1] += out.dtype.name in wrong

    monkeypatch.setattr(product, "product", off_by_one)
    monkeypatch.setattr(product, "is_tile_right", product.is_tile_right.__wrapped__)
    assert _kind("auto", trains=True) == (kind, "float32")
    assert "came out wrong" in caplog.text


def _recorded(folder):
    settings = json.loads(Path(folder, "settings.json").read_text())
    return settings["kernels"], settings["dtype"]


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("--kernels auto", ("cpu", "bfloat16")),
        ("--kernels auto --dtype float32", ("cpu", "float32")),
        ("--kernels numpy", ("numpy", "float32")),
    ],
)
def test_a_resumed_run_keeps_its_kernels_and_type(flags, kind):
    assert run(f"{_JOB} {flags} --out whole") == 0
    shutil.copytree("whole", "cut")
    cut_back("cut", 8)
    assert run("--resume --out cut", base="") == 0
    assert _recorded("cut") == kind
    assert_same_run("whole", "cut")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dry_run_names_the_tile_of_its_type(dtype, capsys):
    assert run(f"--kernels auto --dtype {dtype} --dry-run") == 0
    assert f"with the {_tiles.for_type(dtype).name} tile" in "".join(capsys.readouterr())


def test_a_run_in_bf16_resumes_in_the_base_install(monkeypatch, caplog):
    assert run(f"{_JOB} --kernels auto --out whole") == 0
    shutil.copytree("whole", "cut")
    cut_back("cut", 8)
    _remove_numba(monkeypatch)
    assert run("--resume --out cut", base="") == 0
    assert _recorded("cut") == ("numpy", "float32") and "computes in float32" in caplog.text
    assert history("cut")[-1]["val_loss"] == pytest.approx(history("whole")[-1]["val_loss"], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("products", ["float", "int8"])
def test_a_killed_run_resumes_bit_for_bit_with_other_threads(products, monkeypatch):
    monkeypatch.setattr(_tiles, "is_bfloat16_faster", _IS_BFLOAT16_FASTER)  # as in the processes
    flags = f"--kernels cpu --dtype bfloat16 --products {products} --optimizer muon"
    flags += " --dropout 0.1 --n-embd 128"
    flags += " --steps 100 --batch-size 16 --checkpoint-every 7 --val-tokens 64 --resume"
    assert run(f"{flags} --out whole") == 0
    for threads in "121":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        with start(f"{flags} --out killed") as process:
            wait_for(process, "step ")
            saved = set(Path("killed").glob("checkpoints/step*"))
            while process.poll() is None and set(Path("killed").glob("checkpoints/step*")) <= saved:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert run(f"{flags} --out killed") == 0
    assert_same_run("whole", "killed")


@pytest.mark.slow
def test_two_ranks_follow_one():
    job = f"{_JOB} --kernels cpu --total-batch-size 128"
    layouts = ["--zero 0", "--zero 1", "--tensor-parallel 2", "--pipeline-parallel 2"]
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.03)):
        assert run(f"{job} --dtype {dtype} --out {dtype}") == 0
        flags = f"{SMALL_RUN} {job} --dtype {dtype}"
        run_all(2, *(f"{flags} {each} --out {dtype}-{i}" for i, each in enumerate(layouts)))
        for i in range(len(layouts)):
            assert _recorded(f"{dtype}-{i}") == ("cpu", dtype)
            assert_same_history(f"{dtype}-{i}", dtype, tolerance)


@pytest.mark.slow
def test_ranks_whose_machines_differ_agree_on_what_all_have():
    prelude = "import os, sys\nif os.environ['RANK'] == '1': sys.modules['numba'] = None\n"
    printed = run_all(2, f"{SMALL_RUN} {_JOB} --kernels auto --out mixed", prelude=prelude)
    assert "all take the numpy kernels in float32" in printed[0]
    assert _recorded("mixed") == ("numpy", "float32")
