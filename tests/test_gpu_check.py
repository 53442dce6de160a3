"""`perf/gpu_check.sh` gets few chances on a GPU, so it is rehearsed without one."""

import json
import os
import subprocess
import sys
import time

import pytest

from perf.gpu_check import Job, run_lanes, sanitizer_lanes
from tests import machine

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs bash and process groups")


def _check(*arguments):
    environment = os.environ | {"PYTHON": sys.executable}
    command = [machine.ROOT / "perf" / "gpu_check.sh", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_crash_or_a_hang_stops_no_other_job():
    jobs = [
        Job("crash", ["-c", "raise SystemExit('boom')"]),
        Job("hang", ["-c", "import time; time.sleep(60)"], limit=0.5),
        Job("fine", ["-c", "print('done')"]),
    ]
    run_lanes([jobs], deadline=time.monotonic() + 30)
    assert [job.status for job in jobs] == ["FAILED", "TIMED OUT", "ok"]
    assert (jobs[0].last_line, jobs[2].last_line) == ("boom", "done")


def test_the_sanitizer_wraps_its_jobs_where_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sanitizer_lanes() == []
    (stand_in := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$2"; exit 1\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    run_lanes(lanes := sanitizer_lanes(), deadline=time.monotonic() + 30)
    outcomes = {(job.status, job.last_line) for (job,) in lanes}
    assert outcomes == {("FAILED", "--tool=memcheck"), ("FAILED", "--tool=racecheck")}


@pytest.mark.skipif(machine.ON_GPU, reason="needs a machine with no GPU")
def test_it_refuses_to_pass_without_a_gpu(tmp_path):
    refused = _check(tmp_path)
    assert refused.returncode == 2 and "--rehearse" in refused.stderr


@pytest.mark.slow
@machine.needs_triton
def test_a_rehearsal_leaves_one_log_and_one_json_file(tmp_path):
    done = _check(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu_check.json", "gpu_check.log"]
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert report["rehearsal"] and all("passed" in job["output"] for job in report["jobs"])
    assert report["machine"].keys() >= {"commit", "device", "versions"}
    assert "step tiny B=4 T=32" in [result["name"] for result in report["benchmarks"]["results"]]
