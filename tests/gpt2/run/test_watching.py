"""`python -m gpt2.plot` and `--tensorboard`."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gpt2 import plot
from gpt2.plotting import figure_of
from tests.gpt2.builders import read_metrics, run

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_each_run_has_its_curve_in_each_panel():
    run("--steps 4 --out a")
    run("--steps 6 --val-every 0 --out _b")
    with Path("_b/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "loss": null}\n{"step": 8, "lo')
    figure = figure_of(["a", "_b"])
    for axes, key in zip(figure.axes, ("loss", "val_loss", "tokens_per_second"), strict=True):
        assert dict(axes.lines[0].get_xydata()) == read_metrics(Path("a"), key)
    assert list(figure.axes[0].lines[1].get_xdata()) == [1, 2, 3, 4, 5, 6]
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "_b"]


def test_another_axis_smoothing_and_the_learning_rate():
    run("--steps 4 --batch-size 2 --out a")
    losses, rates, seconds = (
        list(read_metrics(Path("a"), x).values()) for x in ("loss", "lr", "seconds")
    )
    loss, validation, _, lr = figure_of("a", x="tokens", smooth=2, lr=True).axes
    means = [np.mean(losses[max(n - 1, 0) : n + 1]) for n in range(4)]
    np.testing.assert_allclose(loss.lines[1].get_xydata().T, [[32, 64, 96, 128], means])
    np.testing.assert_allclose(validation.lines[0].get_xdata(), [0, 128])
    assert list(lr.lines[0].get_ydata()) == rates
    timed = figure_of("a", x="seconds").axes[0].lines[0].get_xdata()
    np.testing.assert_allclose(timed, np.cumsum(seconds))
    assert plot.main("a --x seconds --lr --smooth 3".split()) == 0
    assert plot.main("a --smooth 0".split()) == 2


def test_the_command_writes_a_picture(capsys):
    Path("a").mkdir()
    Path("a/metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss": 1}}\n' for n in range(999)))
    assert plot.main(["a"]) == 0 and Path("a/plot.png").read_bytes().startswith(b"\x89PNG")
    assert (
        plot.main(["a/metrics.jsonl", "--out", "b.SVG"]) == 0
        and "<svg" in Path("b.SVG").read_text()
    )
    assert plot.main(["a", "--out", "b.doc"]) == plot.main(["nowhere"]) == 2
    assert "nowhere is not a run folder" in capsys.readouterr().err


def test_tensorboard_reads_each_step_once_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run("--steps 6 --checkpoint-every 3 --tensorboard --out a")
    shutil.rmtree("a/checkpoints/step_00000006")
    run("--resume --out a")
    events = EventAccumulator("a/tensorboard", purge_orphaned_data=False).Reload()
    for key in ("loss", "val_loss", "lr"):
        expected = [(step, np.float32(x)) for step, x in read_metrics(Path("a"), key).items()]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected
    assert [event.step for event in events.Tensors("sample")] == [6]


def test_a_missing_extra_is_named_before_anything_is_written(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert (
        run("--tensorboard --out a") == 2 and "pip install tensorboard" in capsys.readouterr().err
    )
    assert not Path("a").exists()
