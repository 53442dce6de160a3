"""What differs on Windows and macOS. `.ci/windows` runs this under Wine, as a user would."""

import contextlib
import csv
import ctypes
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gpt2 import compare, export, generate
from gpt2._backend import hardware
from gpt2._io import files
from gpt2._settings import for_a_shell
from kernels_ref._support import blocks
from tests import machine
from tests.gpt2.builders import assert_same_history, history, run, write_shard

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="others can replace an open file")


def _start(command, **streams):
    return subprocess.Popen([sys.executable, "-m", *command.split()], **streams)


def _contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@_on_windows
def test_the_readmes_first_command_trains_and_prints_a_command_that_can_be_typed(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    command = [sys.executable, "-m", "gpt2.train", "--kernels", "triton", "--minutes", "0.1"]
    done = subprocess.run([*command, "--out", "my run"], capture_output=True, encoding="utf-8")
    assert done.returncode == 0 and '--model "my run"' in done.stderr, done.stderr
    assert history("my run")[-1]["val_loss"] < history("my run")[0]["val_loss"]


@_on_windows
def test_a_killed_run_resumes_bit_for_bit():
    flags = "--steps 60 --checkpoint-every 2 --keep-checkpoints 1 --sample-every 0"
    sizes = "--kernels numpy --n-layer 2 --n-embd 32 --seq-len 16"
    with _start(f"gpt2.train {sizes} {flags} --out killed") as process:
        while process.poll() is None and not list(Path("killed").glob("checkpoints/step_*")):
            time.sleep(0.01)
        process.kill()
    assert not Path("killed/checkpoints/step_00000060").exists()
    assert run("--resume --out killed", "") == run(f"{flags} --out whole", sizes) == 0
    assert history("killed") == history("whole")
    assert len(list(Path("killed").glob("checkpoints/step_*"))) == 1


def test_lora_from_excels_table_then_answers_and_both_exports():
    pytest.importorskip("gguf")
    with Path("pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [(f"Zoë's {n}; 模型", "oui") for n in range(20)]
        csv.writer(file, delimiter=";").writerows([("prompt", "completion"), *rows])
    assert run("--steps 2 --seq-len 64 --architecture llama --out base") == 0
    flags = "--model ./base --data pairs.csv --lora-rank 4 --steps 3 --out tuned"
    assert run(flags, "--kernels numpy") == 0
    flags = "--model ./tuned --data pairs.csv --max-tokens 3 --kernels numpy --out answers.jsonl"
    assert generate.main(flags.split()) == 0
    lines = Path("answers.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == [prompt for prompt, _ in rows]
    for out in ("tuned-hf", "tuned.gguf") * 2:
        assert export.main(["--model", "./tuned", "--out", out, "--overwrite"]) == 0
        assert run(f"--model ./{out} --data pairs.csv --steps 1 --overwrite --out next", "") == 0


def test_an_export_that_cannot_replace_a_file_leaves_the_old_one_whole(monkeypatch, capsys):
    monkeypatch.setattr(files, "_SECONDS_BETWEEN_TRIES", ())
    assert export.main(["--model", "tiny", "--out", "old"]) == 0
    before, real = _contents("old"), Path.replace

    def as_on_windows(path, target):
        if path == Path("old/model.safetensors").resolve():
            raise PermissionError(13, "Access is denied")
        return real(path, target)

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", as_on_windows)
    with Path("old/model.safetensors").open("rb"):
        assert export.main("--model tiny --dtype float16 --out old --overwrite".split()) == 2
    assert _contents("old") == before and "cannot write" in capsys.readouterr().err


@_on_windows
def test_a_save_waits_for_a_virus_scanner_and_an_open_log_gets_a_remedy(monkeypatch, capsys):
    assert run("--steps 2 --out run") == 0
    with Path("run/metrics.jsonl").open() as file:
        threading.Timer(0.5, file.close).start()
        assert run("--resume --steps 3 --out run", "") == 0
    monkeypatch.setattr(files, "_SECONDS_BETWEEN_TRIES", (0.01,))
    with Path("run/metrics.jsonl").open():
        assert run("--resume --steps 4 --out run", "") == 2
    assert "if another program has it open" in capsys.readouterr().err
    assert run("--resume --steps 4 --out run", "") == 0


def test_a_token_file_is_let_go_when_its_run_ends():
    ids = np.random.default_rng(0).integers(0, 257, 5000)
    for steps in (1, 2):
        write_shard(Path("ids.bin"), ids)
        assert run(f"--data ids.bin --steps {steps} --overwrite --out run") == 0
        with contextlib.suppress(FileNotFoundError):
            assert str(Path("ids.bin").resolve()) not in Path("/proc/self/maps").read_text()


def test_a_glob_that_no_shell_has_expanded_names_runs(capsys):
    assert run("--steps 1 --out runs/a") == run("--steps 2 --out runs/b") == 0
    capsys.readouterr()
    assert compare.main(["runs/*"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_a_closed_pipe_ends_a_command_quietly():
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with _start("gpt2.train --help-all", **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() in (0, 141)
    assert run("--steps 1 --out run") == 0
    with _start("gpt2.sample --model ./run --kernels numpy", **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 141


@pytest.mark.parametrize(("system", "line"), [("win32", '"a b" c'), ("darwin", "'a b' c")])
def test_quotes_are_those_of_the_system(system, line, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    assert for_a_shell(["a b", "c"]) == line


@pytest.mark.parametrize(("system", "free"), [("win32", 2), ("darwin", 12)])
def test_free_memory_needs_no_swap_and_a_mac_makes_room(system, free, monkeypatch):
    def no_counters():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", no_counters)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16, available=2))
    monkeypatch.setattr(sys, "platform", system)
    assert hardware.free_host_bytes() == free


@pytest.mark.parametrize(("known", "threads"), [(6, 6), (None, 10)])
def test_a_mac_gets_a_thread_for_each_performance_core(known, threads, monkeypatch):
    def sysctlbyname(name, value, size, *_):
        if known and name == b"hw.perflevel0.logicalcpu" and size.contents.value == 4:
            value.contents.value = known

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(
        blocks, "_blas", lambda: SimpleNamespace(info=list)
    )  # Apple's tells nothing
    monkeypatch.setattr(blocks, "_CGROUPS", "nowhere")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert blocks.blas_threads.__wrapped__() == threads


@machine.needs_numba
def test_products_that_are_left_to_apples_blas_give_the_same_run(monkeypatch):
    flags = "--kernels cpu --dtype float32 --steps 3 --sample-every 0"
    assert run(f"{flags} --out ours") == 0
    monkeypatch.setattr("kernels_cpu.linear._BLAS_IS_FASTER", True)
    monkeypatch.setattr("kernels_cpu.linear.layer_product", None)  # so that none can be ours
    assert run(f"{flags} --out apples") == 0
    assert_same_history("apples", "ours")
