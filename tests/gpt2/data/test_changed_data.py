"""A resumed run knows its data, and a run survives what happens to its files and its streams."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from gpt2._data.tokens import fingerprints
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.monitor import Monitor
from gpt2.plotting import figure_of
from gpt2.trainer import train
from tests.gpt2.builders import SMALL_RUN, history, run, write_shard
from tests.gpt2.data.reading import as_bytes, tokens_of
from tests.gpt2.data.test_text import write
from tests.gpt2.run.test_resume import posix, start, wait_for

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

BOOK = "".join(f"line {n}\n" for n in range(1000))
SMALL = dict(n_layer=1, n_embd=16, seq_len=16, sample_every=0, kernels="numpy")


@pytest.fixture
def stopped():
    for name in "abc":
        write(f"books/{name}.txt", name + BOOK)
    assert run("--data books --steps 2 --batch-size 1 --out run") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write("books/b.txt", "b" + BOOK.replace("777", "778")), "b.txt is not as it was"),
        (lambda: Path("books/b.txt").unlink(), "b.txt is missing"),
        (lambda: write("books/b2.txt", "more"), "b2.txt is new"),
    ],
)
def test_a_change_is_refused_by_name_until_it_is_accepted(stopped, capsys, change, message):
    change()
    assert run("--resume --steps 3 --batch-size 1 --out run") == 2
    assert message in capsys.readouterr().err
    assert run("--resume --steps 3 --batch-size 1 --accept-changed-data --out run") == 0
    assert run("--resume --steps 4 --batch-size 1 --out run") == 0


def test_a_large_file_is_known_by_samples_and_its_time(monkeypatch, capsys):
    monkeypatch.setattr(fingerprints, "_WHOLE_BYTES", 0)
    monkeypatch.setattr("gpt2._io.files.sha256_of", None)
    ids = np.arange(100_000) % 251
    write_shard(Path("a.bin"), ids)
    assert run("--data a.bin --steps 1 --val-every 0 --out a") == run("--resume --out a") == 0
    assert "copied or written" not in capsys.readouterr().err
    os.utime("a.bin", (1, 1))
    assert run("--resume --out a") == 0 and "copied or written to" in capsys.readouterr().err
    write_shard(Path("a.bin"), [*ids[:-1], 7])
    assert run("--resume --out a") == 2 and "a.bin is not as it was" in capsys.readouterr().err


def test_the_split_stays_whether_or_not_the_run_goes_on_validating(stopped, capsys):
    shutil.copytree("run", "other")
    for flags in ("--out run", "--val-every 0 --out other"):
        assert run(f"--resume --steps 4 --batch-size 1 {flags}") == 0
    assert history("run")[-2] == history("other")[-1]
    assert run("--steps 1 --val-every 0 --out all") == 0
    assert run("--resume --val-every 1 --out all") == 2
    assert "has trained on all of its data" in capsys.readouterr().err


def test_damage_inside_the_token_cache_is_noticed_and_mended(empty_cache, caplog):
    write("a.txt", BOOK)
    tokens_of("a.txt", shard_tokens=3000)
    (shard,) = empty_cache.rglob("000001.bin")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:2000] + bytes(800) + whole[2800:])
    assert tokens_of("a.txt", shard_tokens=3000) == as_bytes(BOOK) and "is damaged" in caplog.text
    assert shard.read_bytes() == whole
    (state,) = empty_cache.rglob("state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"places": None, "counts": "x"}))
    assert tokens_of("a.txt", shard_tokens=3000) == as_bytes(BOOK)


@posix
def test_a_token_file_that_is_cut_short_during_a_run_is_named_and_the_run_saved():
    class Cutting(Monitor):
        def stepped(self, record):
            os.truncate("a.bin", 2000)

    write_shard(Path("a.bin"), np.arange(100_000) % 251)
    with pytest.raises(UserError, match=r"a\.bin has become shorter"):
        train(TrainConfig(**SMALL, data="a.bin", out="a"), Cutting())
    assert os.listdir("a/checkpoints") == ["step_00000001"]


def test_a_run_whose_checkpoints_were_moved_away_loses_nothing(stopped, capsys):
    before = Path("run/metrics.jsonl").read_bytes()
    Path("run/checkpoints").rename("elsewhere")
    assert run("--resume --out run", "") == 2 and "is missing" in capsys.readouterr().err
    assert Path("run/metrics.jsonl").read_bytes() == before
    Path("run/checkpoints").mkdir()
    assert run("--resume --out run", "") == 0 and "starts again" in capsys.readouterr().err
    assert Path("run/metrics-before-restart.jsonl").read_bytes() == before


@posix
@pytest.mark.parametrize(
    "flags",
    ["--sample-every 1 --sample-tokens 9999999", "--val-data long.bin --val-tokens 9999999"],
)
def test_a_signal_cuts_a_long_sample_or_validation_short(flags):
    assert run("--steps 1 --batch-size 1 --val-every 1 --out a") == 0
    write_shard(Path("long.bin"), np.ones(10**7))
    with start(f"--resume --steps 9 --out a {flags}") as process:
        wait_for(process, "step 2/")
        process.terminate()
        assert process.wait(15) == 128 + signal.SIGTERM
    assert Path("a/checkpoints/step_00000002").exists()


def test_long_metrics_are_streamed():
    train(TrainConfig(**SMALL, steps=1, out="a"))
    path = Path("a/metrics.jsonl")
    path.write_text(path.read_text().splitlines(keepends=True)[1] * 30_000)
    figure_of("a")  # and import matplotlib

    class Counting(Monitor):
        def started(self, start):
            counts.append(len(start.records))

    counts = []
    tracemalloc.start()
    assert len(train(TrainConfig(out="a", resume=True, val_every=0)).losses) == 30_000
    figure_of("a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # the records themselves would take 19 MB
    train(TrainConfig(out="a", resume=True, val_every=0), Counting())
    assert counts == [30_000]


def test_a_steps_token_ids_count_in_the_plan(capsys):
    assert run("--total-batch-size 268435456 --batch-size 2 --memory-limit 0.5") == 2
    assert "lower --total-batch-size" in capsys.readouterr().err


@posix
def test_escapes_in_names_and_keys_never_reach_the_terminal(capsys):
    write("d/\x1b[2Ja.txt", BOOK)
    write("b.jsonl", '{"\\u001b]0;x\\u0007": 1}')
    assert run("--data d/\x1b[2Ja.txt --steps 1 --out \x1b[1m") == 0 and run("--data b.jsonl") == 2
    printed = "".join(capsys.readouterr())
    assert "[2Ja.txt" in printed and "]0;x" in printed and not set(printed) & set("\x1b\x07")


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
    assert run(flags) == 2 and message in capsys.readouterr().err
    assert os.listdir("editor") == ["settings.json"]


def _shell(redirection, **variables):
    command = f"{sys.executable} -m gpt2.train {SMALL_RUN} --steps 2 --out é {redirection}"
    return subprocess.run(command, shell=True, capture_output=True, env=os.environ | variables)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_or_closed_stream_gives_no_traceback():
    done = _shell(">/dev/full")
    assert done.returncode == 2 and b"Traceback" not in done.stderr
    assert done.stderr.endswith(b"error: cannot write the output: No space left on device\n")
    done = _shell("--resume 2>&-")
    assert done.returncode == 0 and done.stdout.startswith(b"step 0: validation")


def test_redirected_output_is_utf_8_in_any_locale(monkeypatch):
    with Path("out").open("w", encoding="cp1252") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert run("--steps 1 --out 東京") == 0
    assert "東京" in Path("out").read_text(encoding="utf-8")


def test_ctrl_c_during_the_imports_gives_its_status():
    code = """
import sys
class Interrupting:
    def find_spec(self, name, *_):
        if name == "numpy":
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupting())
from gpt2.__main__ import main
sys.exit(main(["train"]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
