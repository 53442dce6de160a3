"""`perf/gpu_check.sh` gets few chances on a GPU, so it is rehearsed without one."""

import json
import os
import subprocess
import sys
import time

import pytest

from perf import gpu_check, machine_code
from perf.gpu_jobs import Job, all_stages, sanitizer_lanes
from tests import machine

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs bash and process groups")


def _check(*arguments):
    environment = os.environ | {"PYTHON": sys.executable}
    command = [machine.ROOT / "perf" / "gpu_check.sh", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def _run(lanes):
    gpu_check.run_lanes(lanes, time.monotonic() + 30, {}, lambda: None)


def test_a_crash_or_a_hang_stops_no_other_job():
    jobs = [
        Job("crash", ["-c", "raise SystemExit('boom')"]),
        Job("hang", ["-c", "import time; time.sleep(60)"], limit=0.5),
        Job("fine", ["-c", "print('done')"]),
    ]
    _run([jobs])
    assert [job.status for job in jobs] == ["FAILED", "TIMED OUT", "ok"]
    assert (jobs[0].last_line, jobs[2].last_line) == ("boom", "done")


_SCRIPTED = """
import json, os, pathlib, sys
name, outdir = sys.argv[1], pathlib.Path(sys.argv[2])
with open(outdir.parent / "calls", "a") as calls:
    print(name, file=calls)
tiles = pathlib.Path(os.environ["GPT2_CACHE"], "tiles", "card.json")
pathlib.Path(os.environ["GPT2_KERNEL_LOG"]).write_text(f"{name} 0123")
if name == "tune":
    tiles.parent.mkdir(exist_ok=True)
    tiles.write_text('{"tiles": 7}')
else:  # the earlier job's result is already on the disk, and its tiles are in the cache
    assert json.loads((outdir / "gpu_check.json").read_text())["jobs"][0]["status"] == "ok"
    assert json.loads(tiles.read_text()) == {"tiles": 7}
    sys.exit(not (outdir.parent / "mended").exists())
"""


def test_a_later_call_goes_on_from_single_jobs_and_keeps_the_tiles(tmp_path, monkeypatch):
    outdir, record = tmp_path / "out", tmp_path / "record.json"
    card = {"device": "Card", "target": "sm_90", "commit": "abc", "versions": {"triton": "3.6"}}

    def stages(rehearse):
        jobs = [Job(name, ["-c", _SCRIPTED, name, str(outdir)]) for name in ("tune", "time")]
        return [("phase", [jobs])]

    def call(*flags):
        (tmp_path / "calls").write_text("")
        monkeypatch.setattr(sys, "argv", ["gpu_check", str(outdir), *flags])
        return gpu_check.main(), (tmp_path / "calls").read_text().split()

    record.write_text("{}")
    monkeypatch.setattr(machine_code.add, "__defaults__", (record,))
    monkeypatch.setattr(gpu_check, "all_stages", stages)
    monkeypatch.setattr(gpu_check, "_describe_machine", lambda *_: card)
    assert call() == (1, ["tune", "time"])
    assert json.loads(record.read_text())["Card"]["kernels"] == ["tune 0123"]  # only of a pass
    (tmp_path / "mended").touch()
    assert call() == (0, ["time"])
    assert call() == (0, [])
    assert call("--only", "time") == (0, ["time"])
    monkeypatch.setattr(gpu_check, "_source_hash", lambda: "changed")
    assert call() == (0, ["tune", "time"])


def test_the_sanitizer_wraps_its_jobs_where_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sanitizer_lanes() == []
    (stand_in := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$2"; exit 1\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    _run(lanes := sanitizer_lanes())
    outcomes = {(job.status, job.last_line) for (job,) in lanes}
    assert outcomes == {("FAILED", "--tool=memcheck"), ("FAILED", "--tool=racecheck")}


@pytest.mark.slow
@pytest.mark.skipif(machine.ON_GPU, reason="needs a machine with no GPU")
def test_it_refuses_to_pass_without_a_gpu(tmp_path):
    refused = _check(tmp_path)
    assert refused.returncode == 2
    assert "--rehearse" in refused.stderr


_COLLECT = """
import contextlib, io, json, sys, pytest
for name, arguments in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stdout(io.StringIO()):
        status = pytest.main([*arguments, "--collect-only"])
    if status:
        print(name)
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@machine.needs_triton
def test_each_job_of_tests_selects_some():
    """A test that has moved or been renamed would otherwise be missed only on the card."""
    jobs = [job for _, lanes in all_stages(rehearse=False) for lane in lanes for job in lane]
    assert len({job.name for job in jobs}) == len(jobs)
    selections = {
        job.name: job.arguments[2:]
        for job in jobs
        if "pytest" in job.arguments and "--benchmark" not in job.arguments
    }
    command = [sys.executable, "-c", _COLLECT, json.dumps(selections)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=machine.ROOT)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.slow
@machine.needs_triton
def test_a_rehearsal_leaves_one_log_and_one_json_file(tmp_path):
    done = _check(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu_check.json", "gpu_check.log"]
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert report["rehearsal"]
    assert all("passed" in job["output"] for job in report["jobs"])
    assert report["machine"].keys() >= {"commit", "device", "target", "versions"}
    results = report["jobs"][-1]["results"]["results"]
    assert "step tiny B=4 T=32" in [result["name"] for result in results]
