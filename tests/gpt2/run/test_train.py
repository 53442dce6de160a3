"""`python -m gpt2.train` as a user meets it, on NumPy."""

import gc
import json
import os
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest

from gpt2._train.schedules import learning_rate
from gpt2.config import TrainConfig
from gpt2.trainer import train as train_api
from tests.gpt2.builders import read_metrics, run, write_shard, write_tokenizer
from tests.internals import Model

_BARE = """
import runpy, socket, sys
sys.modules.update(torch=None, triton=None, numba=None)
socket.socket.connect = socket.getaddrinfo = None
runpy.run_module("gpt2.train", run_name="__main__")
"""


pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def metric(tmp_path, name, key="loss"):
    return list(read_metrics(tmp_path / name, key).values())


def test_with_no_torch_and_no_network_it_falls_back_and_learns(tmp_path):
    command = [sys.executable, "-c", _BARE, "--kernels", "triton", "--steps", "30"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, capture_output=True, env=environment, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("no GPU found") == 1 and "[cpu]" in done.stderr
    assert "Try it" in done.stderr
    assert "--- sample at step 30 ---" in done.stdout
    (folder,) = (tmp_path / "runs").iterdir()
    losses = read_metrics(folder, "val_loss")
    assert losses[30] < losses[0] - 1.5


def test_metrics_have_a_line_for_each_update_and_validation(tmp_path):
    assert run("--steps 5 --val-every 2 --lr 0.01 --warmup-steps 2 --out a") == 0
    records = list(map(json.loads, (tmp_path / "a/metrics.jsonl").read_text().splitlines()))
    assert [r["step"] for r in records] == [0, 1, 2, 2, 3, 4, 4, 5, 5]
    assert list(records[1]) == ["step", "loss", "grad_norm", "lr", "seconds", "tokens_per_second"]
    assert records[1]["tokens_per_second"] * records[1]["seconds"] == pytest.approx(16 * 16)
    assert metric(tmp_path, "a", "lr") == pytest.approx([0.005, 0.01, 0.01, 0.00775, 0.00325])


def test_accumulation_gives_the_losses_of_one_large_batch(tmp_path):
    run("--steps 6 --batch-size 6 --val-tokens 112 --out a")
    run("--steps 6 --batch-size 2 --total-batch-size 96 --val-tokens 112 --out b")
    for key in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(
            metric(tmp_path, "b", key), metric(tmp_path, "a", key), rtol=1e-5
        )


def test_a_run_repeats_bit_for_bit_however_often_it_is_watched(tmp_path):
    run("--steps 6 --val-every 6 --sample-every 0 --out a")
    run("--steps 6 --val-every 1 --sample-every 1 --recompute block --out b")
    run("--steps 6 --val-every 6 --seed 1 --out c")
    assert metric(tmp_path, "a") == metric(tmp_path, "b") != metric(tmp_path, "c")


def test_saved_settings_repeat_the_run(tmp_path):
    run("--steps 3 --batch-size auto --total-batch-size 64 --out a")
    settings = json.loads((tmp_path / "a/settings.json").read_text())
    assert settings.pop("format_version") == 4 and settings.pop("automatic") == [
        "dtype",
        "products",
    ]
    assert settings["batch_size"] == 4
    assert train_api(TrainConfig(**settings | {"out": "b"})).losses == metric(tmp_path, "a")


def test_overfitting_repeats_the_first_tokens(tmp_path):
    ids = np.random.default_rng(0).integers(0, 257, 500)
    write_shard(tmp_path / "all.bin", ids)
    write_shard(tmp_path / "first.bin", ids[:33])
    for name in ("all", "first"):
        flags = "--overfit-single-batch --batch-size 2 --steps 40 --lr 0.02"
        run(f"{flags} --data {name}.bin --out {name}")
    assert metric(tmp_path, "all") == metric(tmp_path, "first")
    assert metric(tmp_path, "all")[-1] < 0.5


def test_a_run_folder_is_a_model_with_its_tokenizer(tmp_path):
    write_tokenizer(tmp_path / "words")
    run("--steps 4 --tokenizer words --val-steps 8 --out a")
    (tmp_path / "words").rename(tmp_path / "gone")
    flags = "--model a --steps 1 --seq-len 16 --batch-size 16 --val-steps 8 --out b"
    assert run(flags, "--kernels numpy") == 0
    assert metric(tmp_path, "b", "val_loss")[0] == metric(tmp_path, "a", "val_loss")[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "no such file: missing.txt"),
        ("--data none", "none holds no text"),
        ("--data short.txt", "short.txt is too short: it has 5 tokens"),
        ("--data empty.txt --val-every 0", "empty.txt is too short: it has 0 tokens"),
        ("--val-data short.txt", "short.txt is too short"),
        ("--data ids.bin", "ids.bin holds token id 50256, beyond the model's vocabulary of 257"),
        ("--data ids.bin --vocab-size 50257 --overfit-single-batch", "needs 257"),
        ("--data short.txt --encoding klingon", "--encoding klingon"),
        ("--seq-len 257", "--seq-len 257 is longer than the model's context of 256"),
        ("--n-head 5", "5 heads do not divide a width of 32"),
        ("--batch-size 3 --total-batch-size 100", "100 is not a multiple.*try 96"),
        ("--batch-size many", "a whole number or auto"),
        ("--steps 0", "--steps must be at least 1"),
        ("--lr nan", "--lr must be finite"),
        ("--beta2 1", "--beta2 must be"),
        ("--model d13", "--model d13 is not"),
        ("--model ./nowhere", "--model ./nowhere is not"),
        ("--tokenizer nowhere", "--tokenizer nowhere is not"),
        ("--require-gpu", "--kernels numpy runs on the CPU"),
        ("--memory-limit 0.1", "needs 0.4. GB of memory.*smaller --model"),
        ("--n-layer 1000000000", "--n-layer must be at most"),
        ("--batch-size 1000000000000", "--batch-size"),
        ("--out short.txt/run", "cannot write"),
        ("--step 3", "unrecognized arguments"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(tmp_path, capsys, flags, message):
    (tmp_path / "short.txt").write_text("hello")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "none").mkdir()
    write_shard(tmp_path / "ids.bin", [1] * 99 + [50256])
    assert run(flags) == 2
    printed = capsys.readouterr()
    assert re.fullmatch(f"error: .*{message}.*\n", printed.err) and not printed.out
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("flags", ["--model gpt2", "--model d6 --data ids.bin"])
def test_a_failed_download_exits_2(tmp_path, flags):
    write_shard(tmp_path / "ids.bin", [1] * 5000)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "gpt2.train", "--kernels", "numpy", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=offline)
    assert done.returncode == 2
    assert re.fullmatch("error: could not download .* of openai-community/gpt2 .*\n", done.stderr)


def test_divergence_exits_1_and_leaves_the_last_good_checkpoint(tmp_path, capsys):
    flags = "--steps 50 --lr 1e30 --lr-schedule constant --sample-every 2 --checkpoint-every 1"
    assert run(f"{flags} --out a") == 1
    assert "training diverged" in capsys.readouterr().err
    assert metric(tmp_path, "a", "grad_norm")[1:] == [None] * 5
    assert sorted(os.listdir(tmp_path / "a/checkpoints")) == ["best_00000000", "step_00000001"]


def test_weights_that_are_not_finite_are_never_saved(tmp_path, capsys):
    assert run("--steps 1 --lr 1e300 --out a") == 1
    assert "no longer finite, and was not saved" in capsys.readouterr().err
    assert os.listdir(tmp_path / "a/checkpoints") == ["best_00000000"]


def test_a_config_file_sets_options_and_flags_override_it(tmp_path):
    text = 'steps = 9\nlr_schedule = "constant"\nlr = 1\ntensorboard = true\nval-every = 2e0\n'
    (tmp_path / "a.toml").write_text(text, encoding="utf-16")
    (tmp_path / "b.toml").write_text("lr = 0.25")
    assert run("--config a.toml b.toml --steps 3 --no-tensorboard --out a") == 0
    assert metric(tmp_path, "a", "lr") == [0.25] * 3
    assert list(read_metrics(tmp_path / "a", "val_loss")) == [0, 2, 3]
    assert not (tmp_path / "a/tensorboard").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 3", "in a.toml, step is not one of the options"),
        ('steps = "3"', "in a.toml, --steps must be a whole number, not '3'"),
        ("steps = 0", "in a.toml, --steps must be at least 1"),
        ("data = [1]", "in a.toml, --data must be a path or a list of paths"),
        ("[train]\nsteps = 3", "train is not one of the options"),
        ("steps: 3", "a.toml is not valid TOML.*line 1"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, capsys, text, message):
    (tmp_path / "a.toml").write_text(text)
    assert run("--config a.toml") == 2 and re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("cosine", [0.05, 1, 0.6, 0.317157, 0.200308]),
        ("linear", [0.05, 1, 0.6, 0.4, 0.21]),
        ("wsd", [0.05, 1, 1, 1, 0.220256]),
    ],
)
def test_schedules_follow_llmc(schedule, rates):
    settings = {"steps": 100, "peak": 1.0, "warmup": 20, "final_fraction": 0.2}
    ours = [learning_rate(schedule, step, **settings) for step in (0, 19, 60, 80, 99)]
    assert ours == pytest.approx(rates, abs=1e-6)


def test_the_model_is_freed_as_soon_as_train_returns(monkeypatch):
    models, build = [], Model.build
    monkeypatch.setattr(Model, "build", lambda m, *a: models.append(weakref.ref(m)) or build(m, *a))
    gc.disable()
    try:
        assert run("--steps 2 --keep-best --val-tokens 32") == 0
        assert models[-1]() is None
    finally:
        gc.enable()
