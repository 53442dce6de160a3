"""What a release stored opens whole. The folders format_N/ are never changed.

format_1_tables/ has a run of format 1 on files that are now read in another way: a CSV that was
plain text then, a special token that was spelled out, and a small file that was all held out.
format_2_chats/ has more runs of format 2, written by commit 744d07f: on packed chats of several
turns, with --freeze, and with --keep-best. format_2_edges/ has runs by that commit on records that
are now read in another way: with tools, reasoning, labels, their own end tokens, and so on.
"""

import json
import shutil
from pathlib import Path

import pytest

from gpt2._formats.checkpoint import FORMAT_VERSION
from gpt2.config import TrainConfig
from gpt2.exporting import export
from gpt2.trainer import train
from tests.gpt2.builders import history
from tests.released.store import sample_of

_RUNS = sorted(Path(__file__).parent.glob("format_*/expected/*.json"))
every_run = pytest.mark.parametrize(
    ("stored", "name"),
    [pytest.param(x.parent.parent, x.stem, id=f"{x.parent.parent.name}-{x.stem}") for x in _RUNS],
)


@pytest.fixture
def expected(stored, name, tmp_path, monkeypatch):
    """Leaves the test in a copy of that version's folder."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    return json.loads(Path("expected", f"{name}.json").read_text())


def test_every_format_has_stored_runs():
    folders = {path.parent.parent.name for path in _RUNS}
    assert folders >= {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}


@every_run
def test_a_run_goes_on_as_it_would_have(name, expected):
    assert 0 < len(history(name)) < len(expected["metrics"])
    assert train(TrainConfig(out=name, resume=True, kernels="numpy")).finished
    records = history(name)
    if "val_bits_per_byte" not in expected["metrics"][0]:  # it came with format 3
        records = [{key: r[key] for key in r if key != "val_bits_per_byte"} for r in records]
    # Another CPU's BLAS rounds differently.
    assert records == [pytest.approx(record, rel=1e-3) for record in expected["metrics"]]


@every_run
def test_a_run_can_stop_again_on_its_way(name, expected):
    for steps in (32, 40):
        train(TrainConfig(out=name, resume=True, kernels="numpy", steps=steps, decay_steps=40))
    losses = [record for record in expected["metrics"] if "loss" in record]
    assert [r for r in history(name) if "loss" in r] == [pytest.approx(r, rel=1e-3) for r in losses]


@every_run
def test_a_run_and_its_export_write_what_they_did(name, expected):
    export(Path(name), "exported")
    written = expected["sample"].partition("<e>")[0]  # format 2 wrote on past the end of a turn
    assert sample_of(Path(name)) == sample_of(Path("exported")) == written


@pytest.mark.parametrize(("stored", "name"), [(Path(__file__).with_name("format_2_chats"), "best")])
def test_the_best_checkpoint_outlasts_a_resume(name, expected):
    train(TrainConfig(out=name, resume=True, kernels="numpy", keep_checkpoints=1))
    best = Path(name, "checkpoints", "step_00000008")
    assert sample_of(Path(name)) == sample_of(best) == expected["sample"]
