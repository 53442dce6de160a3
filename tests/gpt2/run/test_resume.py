"""A run survives kills, signals, damage and full disks, and goes on as if nothing had happened."""

import errno
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from gpt2._formats import checkpoint
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.monitor import Monitor
from gpt2.trainer import train
from tests.gpt2.builders import SMALL_RUN, history, read_metrics, run, weights_of, write_tokenizer

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

JOB = "--steps 12 --val-every 3 --checkpoint-every 4"


def checkpoints(name):
    return sorted(x for x in os.listdir(f"{name}/checkpoints") if not x.startswith("best_"))


def assert_same_run(first, second):
    assert history(first) == history(second)
    np.testing.assert_equal(weights_of(first), weights_of(second))


def cut_back(name, *steps):
    for step in steps:
        shutil.rmtree(f"{name}/checkpoints/step_{step:08d}")


def start(flags, prelude="", **options):
    code = f"{prelude}\nimport runpy; runpy.run_module('gpt2.train', run_name='__main__')"
    command = [sys.executable, "-c", code, *f"{SMALL_RUN} {flags}".split()]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for(process, prefix):
    return next((line for line in process.stderr if line.startswith(prefix)), None)


@pytest.fixture
def twins():
    """Two copies of a finished run."""
    assert run(f"{JOB} --out a") == 0
    shutil.copytree("a", "b")


# Dies in the nth of the calls by which files reach the disk or leave it.
_KILL_WHILE_SAVING = """
import itertools, os, signal
calls = itertools.count()
def deadly(call):
    def counted(*args, **kwargs):
        return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == {} else call(*args, **kwargs)
    return counted
for name in ("fsync", "replace", "rename", "unlink"):
    setattr(os, name, deadly(getattr(os, name)))
"""


@pytest.mark.slow
@posix
def test_a_run_killed_again_and_again_ends_as_the_uninterrupted_one():
    flags = "--steps 150 --batch-size 4 --total-batch-size 128 --val-every 4 --val-tokens 64"
    flags += " --checkpoint-every 3 --keep-checkpoints 2 --skip-loss-z 0.5 --resume"
    assert run(f"{flags} --out whole") == 0
    rng, killed_mid_save = random.Random(0), 0
    for attempt in range(16):
        prelude = (
            _KILL_WHILE_SAVING.format(rng.randrange(8 + 14 * attempt)) if attempt % 2 == 0 else ""
        )
        with start(f"{flags} --out killed", prelude) as process:
            if not prelude:
                wait_for(process, "step ")
                time.sleep(rng.uniform(0, 0.05))
                process.kill()
            assert process.wait(60) in (-signal.SIGKILL, 0), process.stderr.read()
        killed_mid_save += any(Path("killed/checkpoints").glob(".*"))
    assert killed_mid_save >= 2
    assert run(f"{flags} --out killed") == 0
    assert_same_run("killed", "whole")
    assert checkpoints("killed") == ["step_00000147", "step_00000150"]


def test_the_folder_alone_resumes_the_run_from_anywhere(monkeypatch):
    write_tokenizer(Path("words"))
    Path("book.txt").write_text("the cat, the hat and the mat\n" * 99)
    run("--steps 1 --tokenizer words --out base")
    run(f"{JOB} --model base --data book.txt --batch-size auto --seed 7 --keep-every 4 --out a")
    shutil.copytree("a", "elsewhere/b")
    for gone in ("words", "base"):
        shutil.rmtree(gone)
    monkeypatch.chdir("elsewhere")
    cut_back("b", 8, 12)
    assert run("--resume --out b --keep-every 0 --keep-checkpoints 1", base="") == 0
    assert_same_run("../a", "b")
    assert sorted(Path("b/checkpoints").glob("*/*.txt")) == [
        Path("b/checkpoints/step_00000012/merges.txt")
    ]


def test_a_run_that_never_saved_starts_again_with_its_settings(twins):
    cut_back("b", 4, 8, 12)
    assert run("--resume --out b", base="") == 0
    assert_same_run("a", "b")


def test_resuming_a_finished_run_changes_nothing(twins):
    assert run(f"{JOB} --resume --out b") == 0
    assert Path("a/metrics.jsonl").read_bytes() == Path("b/metrics.jsonl").read_bytes()


def test_a_torn_line_and_a_missed_validation_are_made_good(twins):
    Path("b/metrics.jsonl").write_bytes(Path("b/metrics.jsonl").read_bytes()[:-9])
    result = train(TrainConfig(out=Path("b"), resume=True))
    assert_same_run("a", "b")
    assert result.losses == list(read_metrics(Path("a"), "loss").values()) and result.step == 12


def test_more_steps_stretch_the_schedule(twins, capsys):
    assert run(f"{JOB} --resume --steps 20 --out b") == 0
    assert "from 12 to 20, so the learning-rate schedule stretches" in capsys.readouterr().err
    rates = read_metrics(Path("b"), "lr")
    assert list(rates) == list(range(1, 21)) and rates[12] < rates[13] > rates[20]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "b already holds a run: add --resume"),
        (
            "--resume --seed 1 --n-layer 3",
            "cannot change --n-layer from 2 to 3, --seed from 42 to 1",
        ),
        ("--resume --model d6", "cannot change --model from tiny to d6"),
        ("--resume --total-batch-size 512", "--total-batch-size from 256 to 512"),
        ("--resume --steps 11", "--steps 11 is fewer than the 12 that are done"),
        ("--resume --data other.txt", "other.txt does not give the rows that this run trained on"),
    ],
)
def test_what_cannot_be_honoured_is_named_and_the_run_left_alone(twins, capsys, flags, message):
    Path("other.txt").write_text("other text " * 999)
    assert run(f"{flags} --out b") == 2 and message in capsys.readouterr().err
    for name in ("metrics.jsonl", "settings.json"):
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()


def test_a_flag_at_its_default_value_still_counts_as_a_change(capsys):
    run("--steps 1 --seed 7 --out a")
    assert run("--resume --seed 42 --out a") == 2 and "from 7 to 42" in capsys.readouterr().err


def test_the_micro_batch_may_change_and_the_data_may_move():
    Path("book.txt").write_text("the cat, the hat and the mat\n" * 99)
    run(f"{JOB} --data book.txt --out a")
    shutil.copytree("a", "b")
    cut_back("b", 12)
    Path("book.txt").rename("moved.txt")
    assert run("--resume --data moved.txt --batch-size 4 --out b") == 0
    first, second = (list(read_metrics(Path(name), "loss").values()) for name in "ab")
    np.testing.assert_allclose(second, first, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["checkpoint.json", "weights-00002.safetensors", "moment_v-00004.safetensors"]
)
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_is_reported_kept_and_passed_over(twins, capsys, name, harm):
    path = Path("b/checkpoints/step_00000012", name)
    raw = bytearray(path.read_bytes())
    raw[raw.index(b"12") if name.endswith("json") else -3] ^= 2
    path.write_bytes(raw if harm == "flip" else raw[:-20])
    if harm == "delete":
        path.unlink()
    assert run("--resume --out b") == 0
    assert re.search(f"{name} is .*Using step_00000008 instead", capsys.readouterr().err)
    assert_same_run("a", "b")
    assert checkpoints("b") == ["damaged_step_00000012", *checkpoints("a")]


def test_a_run_with_no_whole_checkpoint_does_not_start_afresh(twins, capsys):
    for path in Path("b").glob("checkpoints/*/weights-00001.*"):
        path.write_bytes(b"")
    assert run("--resume --out b") == 2 and "no checkpoint in b is whole" in capsys.readouterr().err
    assert history("a") == history("b")


def test_a_later_format_asks_for_an_upgrade(monkeypatch, capsys):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "FORMAT_VERSION", checkpoint.FORMAT_VERSION + 1)
        run("--steps 1 --out a")
    assert run("--resume --out a") == 2 and "upgrade the package" in capsys.readouterr().err


def test_the_last_few_and_the_milestones_are_kept():
    run("--steps 9 --checkpoint-every 1 --keep-checkpoints 2 --keep-every 3 --out a")
    assert checkpoints("a") == [f"step_{step:08d}" for step in (3, 6, 8, 9)]
    run("--steps 5 --checkpoint-every 2 --keep-checkpoints 0 --out b")
    assert checkpoints("b") == [f"step_{step:08d}" for step in (2, 4, 5)]


def test_by_default_checkpoints_follow_the_clock(monkeypatch):
    run("--steps 3 --out a")
    monkeypatch.setattr("gpt2._run.checkpoints.saver._SECONDS_BETWEEN", 0)
    run("--steps 3 --out b")
    assert (len(checkpoints("a")), len(checkpoints("b"))) == (1, 3)


@posix
def test_a_checkpoint_is_on_the_disk_before_an_older_one_goes(monkeypatch):
    synced, fsync, rename = set(), os.fsync, os.rename

    def checked_rename(old, new):
        newest = Path("a/checkpoints", checkpoints("a")[-1])
        assert {p.stat().st_ino for p in [newest.parent, newest, *newest.iterdir()]} <= synced
        synced.clear()
        rename(old, new)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(os, "rename", checked_rename)
    run("--steps 3 --checkpoint-every 1 --keep-checkpoints 1 --val-every 0 --out a")
    assert checkpoints("a") == ["step_00000003"]


@pytest.mark.parametrize("name", ["weights-00003.safetensors", "checkpoint.json"])
def test_a_full_disk_is_named_and_harms_no_earlier_checkpoint(twins, monkeypatch, capsys, name):
    write_bytes = Path.write_bytes

    def until_full(path, content):
        write_bytes(path, content[:50] if path.name == name else content)
        if path.name == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cut_back("b", 8, 12)
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", until_full)
        assert run("--resume --keep-checkpoints 1 --out b") == 2
    assert re.search("cannot write .*checkpoints.*the disk is full", capsys.readouterr().err)
    assert checkpoints("b") == ["step_00000004"]
    assert run("--resume --out b") == 0
    assert_same_run("a", "b")


def test_a_failure_beside_the_model_saves_it_first(twins):
    class Failing(Monitor):
        def stepped(self, record):
            if record["step"] == 7:
                raise UserError("the data is gone")

    cut_back("b", 8, 12)
    with pytest.raises(UserError, match="the data is gone"):
        train(TrainConfig(out="b", resume=True), Failing())
    assert checkpoints("b")[-1] == "step_00000007" and run("--resume --out b") == 0
    assert_same_run("a", "b")


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_finishes_the_step_and_saves(name, capsys):
    flags = "--lr-schedule constant --val-every 99999 --sample-every 0 --out"
    with start(f"--steps 99999 {flags} a") as process:
        wait_for(process, "step 1/")
        assert run("--resume --out a") == 2 and "another process" in capsys.readouterr().err
        process.send_signal(getattr(signal, name))
        assert process.wait(30) == 128 + getattr(signal, name)
        assert wait_for(process, "To continue: python -m gpt2.train --resume --out a")
    done = history("a")[-1]["step"]
    assert checkpoints("a") == [f"step_{done:08d}"]
    run(f"--resume --steps {done + 2} --out a")
    run(f"--steps {done + 2} {flags} b")
    assert_same_run("a", "b")


def test_ctrl_c_in_python_saves_the_run_before_it_is_raised():
    class Pressing(Monitor):
        def stepped(self, record):
            if record["step"] == 3:
                signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(TrainConfig(kernels="numpy", n_layer=1, seq_len=8, out="pressed"), Pressing())
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert Path("pressed/checkpoints/step_00000003").exists()
