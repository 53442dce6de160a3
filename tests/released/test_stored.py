"""What a release stored opens whole. The folders format_N/ are never changed."""

import json
import shutil
from pathlib import Path

import pytest

from gpt2._formats.checkpoint import FORMAT_VERSION
from gpt2.config import TrainConfig
from gpt2.exporting import export
from gpt2.trainer import train
from tests.gpt2.builders import history
from tests.released.store import RUNS, sample_of

pytestmark = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format_{}".format)
def expected(request, name, tmp_path, monkeypatch):
    """Leaves the test in a copy of that version's folder."""
    stored = Path(__file__).with_name(f"format_{request.param}")
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    return json.loads(Path("expected", f"{name}.json").read_text())


def test_a_run_goes_on_as_it_would_have(name, expected):
    assert 0 < len(history(name)) < len(expected["metrics"])
    assert train(TrainConfig(out=name, resume=True, kernels="numpy")).finished
    # Another CPU's BLAS rounds differently.
    assert history(name) == [pytest.approx(record, rel=1e-3) for record in expected["metrics"]]


def test_a_run_and_its_export_write_what_they_did(name, expected):
    export(Path(name), "exported")
    assert sample_of(Path(name)) == sample_of(Path("exported")) == expected["sample"]
