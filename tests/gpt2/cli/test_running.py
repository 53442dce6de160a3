"""A command survives signals, odd input, and whatever happens to its streams."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.gpt2.builders import SMALL_RUN, run, write_shard
from tests.gpt2.data.builders import posix, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")


_LONG_VALIDATION = "--val-data long.bin --val-tokens 9999999"


@posix
@pytest.mark.parametrize(
    ("validated", "flags", "cue", "saved"),
    [
        (1, "--sample-every 1 --sample-tokens 9999999", "step 2/", 2),
        pytest.param(0, _LONG_VALIDATION, "step 2/", 2, marks=pytest.mark.slow),
        pytest.param(1, _LONG_VALIDATION, "The validation data has", 1, marks=pytest.mark.slow),
    ],
    ids=["a sample", "a validation", "the validation on new data that comes before any step"],
)
def test_a_signal_cuts_a_long_sample_or_validation_short(validated, flags, cue, saved):
    assert run(f"--steps 1 --batch-size 1 --val-every {validated} --val-tokens 64 --out a") == 0
    write_shard(Path("long.bin"), np.ones(3 * 10**6))
    words = f"-m gpt2.train {SMALL_RUN} --resume --steps 9 --val-every 2 --out a {flags}".split()
    streams = dict(stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, *words], **streams) as process:
        assert any(line.startswith(cue) for line in process.stderr)
        process.terminate()
        assert process.wait(15) == 128 + signal.SIGTERM
    assert Path(f"a/checkpoints/step_{saved:08}").exists()


def test_a_steps_token_ids_count_in_the_plan(capsys):
    assert run("--total-batch-size 268435456 --batch-size 2 --memory-limit 0.5") == 2
    assert "lower --total-batch-size" in capsys.readouterr().err


@posix
def test_escapes_in_names_and_keys_never_reach_the_terminal(capsys):
    write("d/\x1b[2Ja.txt", "some words\n" * 900)
    write("b.jsonl", '{"\\u001b]0;x\\u0007": 1}')
    assert run("--data d/\x1b[2Ja.txt --steps 1 --out \x1b[1m") == 0
    assert run("--data b.jsonl") == 2
    printed = "".join(capsys.readouterr())
    assert "[2Ja.txt" in printed
    assert "]0;x" in printed
    assert not set(printed) & set("\x1b\x07")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory-limit 1e300", "--memory-limit must be"),
        ("--steps 1" + "0" * 400, "--steps must have at most 38 digits"),
        ("--out editor", "was not written by a run"),
        ("--out editor --resume", "was not written by a run"),
    ],
    ids=lambda value: value[:20],
)
def test_odd_input_gets_one_line(flags, message, capsys):
    write("editor/settings.json", '{"tabSize": 4}')
    assert run(flags) == 2
    assert message in capsys.readouterr().err
    assert os.listdir("editor") == ["settings.json"]


def _shell(redirection, **variables):
    flags = f"{SMALL_RUN} --steps 2 --val-tokens 64 --out é"
    command = f"{sys.executable} -m gpt2.train {flags} {redirection}"
    return subprocess.run(command, shell=True, capture_output=True, env=os.environ | variables)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_or_closed_stream_gives_no_traceback():
    done = _shell(">/dev/full")
    assert done.returncode == 2
    assert b"Traceback" not in done.stderr
    assert done.stderr.endswith(b"error: cannot write the output: No space left on device\n")
    done = _shell("--resume 2>&-")
    assert done.returncode == 0
    assert done.stdout.startswith(b"step 0: validation")


def test_redirected_output_is_utf_8_in_any_locale(monkeypatch):
    with Path("out").open("w", encoding="cp1252") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert run("--steps 1 --val-tokens 64 --out 東京") == 0
    assert "東京" in Path("out").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["gpt2 train", "gpt2.train --steps 1"])
def test_ctrl_c_during_the_imports_gives_its_status(command, in_an_empty_folder):
    Path("numpy.py").write_text("raise KeyboardInterrupt")
    done = subprocess.run([sys.executable, "-m", *command.split()], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
