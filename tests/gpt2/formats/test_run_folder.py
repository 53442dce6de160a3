"""A run's folder: its checkpoints and its metrics."""

import tracemalloc
from pathlib import Path

import pytest

from gpt2.config import TrainConfig
from gpt2.plotting import figure_of
from gpt2.trainer import train
from tests.gpt2.builders import run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")
SMALL = dict(n_layer=1, n_embd=16, seq_len=16, sample_every=0, kernels="numpy")


def test_a_run_whose_checkpoints_were_moved_away_loses_nothing(capsys):
    assert run("--steps 2 --val-tokens 64 --out run") == 0
    before = Path("run/metrics.jsonl").read_bytes()
    Path("run/checkpoints").rename("elsewhere")
    assert run("--resume --out run", "") == 2
    assert "is missing" in capsys.readouterr().err
    assert Path("run/metrics.jsonl").read_bytes() == before
    Path("run/checkpoints").mkdir()
    assert run("--resume --out run", "") == 0
    assert "starts again" in capsys.readouterr().err
    assert Path("run/metrics-before-restart.jsonl").read_bytes() == before


@pytest.mark.slow
def test_long_metrics_are_streamed():
    train(TrainConfig(**SMALL, steps=1, out="a"))
    path = Path("a/metrics.jsonl")
    path.write_text(path.read_text().splitlines(keepends=True)[1] * 30_000)
    figure_of("a")  # and import matplotlib

    tracemalloc.start()
    assert len(train(TrainConfig(out="a", resume=True, val_every=0)).losses) == 30_000
    figure_of("a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # the records themselves would take 19 MB
