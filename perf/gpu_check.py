"""Test and time everything on this GPU, beginning with two minutes that answer the main questions.

Each job has its own process and time limit, because one bad access poisons a CUDA context, and a
failure stops nothing else. OUTDIR gets gpu_check.log and gpu_check.json, anew after each job. A
later call goes on from there: it skips the jobs that have passed, and keeps the tuned tiles.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpt2._io.files import write_bytes
from perf import machine_code
from perf.gpu_jobs import Job, Lanes, all_stages

_ROOT = Path(__file__).parent.parent
# The peers' compilers are warmed while the tests run, but must time their own tiles on a quiet GPU.
_ENVIRONMENT = {"TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0"}
_ENVIRONMENT |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
_DESCRIBE = "import json, perf.report; print(json.dumps(perf.report.machine()))"


def run_job(job: Job, deadline: float, variables: dict[str, str]) -> None:
    """Run the job, if there is time left, and fill in its results."""
    start = time.monotonic()
    if start >= deadline:
        return
    with tempfile.TemporaryDirectory() as folder:
        log, kernels, results = (Path(folder, name) for name in ("log", "kernels", "results"))
        arguments = [word.replace("{results}", str(results)) for word in job.arguments]
        environment = os.environ | _ENVIRONMENT | variables | {"GPT2_KERNEL_LOG": str(kernels)}
        with log.open("w") as output:
            process = subprocess.Popen(
                [*job.wrapper, sys.executable, *arguments], stdin=subprocess.DEVNULL,
                stdout=output, stderr=output, cwd=_ROOT, env=environment, start_new_session=True,
            )  # fmt: skip
        try:
            status = "FAILED" if process.wait(min(job.limit, deadline - start)) else "ok"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
            process.send_signal(signal.SIGINT)  # pytest then still reports what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(6)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
            process.wait()
        job.output, job.seconds = log.read_text(errors="replace"), time.monotonic() - start
        job.kernels = sorted(set(kernels.read_text().splitlines())) if kernels.exists() else []
        with contextlib.suppress(OSError, ValueError):  # only a finished benchmark has results
            job.results = json.loads(results.read_text())
        job.status = status
    print(f"{job.name}: {job.status}", file=sys.stderr, flush=True)


def run_lanes(
    lanes: Lanes, deadline: float, variables: dict[str, str], after_job: Callable[[], None]
) -> None:
    """Lanes run side by side, and the jobs of a lane in turn."""
    if len(lanes) > 1:
        variables = variables | {"OMP_NUM_THREADS": "1"}

    def run_lane(lane: list[Job]) -> None:
        for job in lane:
            run_job(job, deadline, variables)
            after_job()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 15)) as pool:
        list(pool.map(run_lane, lanes))


def winning_lines(jobs: list[Job]) -> list[str]:
    """What `gpt2 tune` has printed for the tile table."""
    outputs = [job.output for job in jobs if job.name.startswith("tune ")]
    return [line for output in outputs for line in output.split("\n") if line.startswith('    "')]


def _source_hash() -> str:
    digest = hashlib.sha256()
    for folder in ("gpt2", "kernels_ref", "kernels_triton", "perf", "tests"):
        for path in sorted((_ROOT / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Report:
    """The two files in OUTDIR. The JSON file has all that a later call needs to go on."""

    def __init__(self, outdir: Path, facts: dict[str, Any], jobs: list[Job], tiles: Path) -> None:
        self._outdir, self._facts, self._jobs, self._tiles = outdir, facts, jobs, tiles
        self._lock = threading.Lock()

    def go_on_from(self, earlier: dict[str, Any]) -> None:
        """Results count only for the same source on the same card. Tiles carry their own check."""
        for name, content in earlier.get("tiles", {}).items():
            write_bytes(self._tiles / Path(name).name, json.dumps(content).encode())
        if all(earlier.get(key) == self._facts[key] for key in ("rehearsal", "source", "card")):
            results = {job["name"]: job for job in earlier["jobs"]}
            for job in self._jobs:
                vars(job).update(
                    {k: results[job.name][k] for k in Job.RESULTS if job.name in results}
                )

    def summary(self) -> str:
        ran = [job for job in self._jobs if job.status != "not run"]
        lines = [
            f"{job.name:34}{job.status:10}{job.seconds:4.0f} s  {job.last_line}" for job in ran
        ]
        for job in ran:
            lines += ["", *job.results["table"]] if job.results else []
        if winners := winning_lines(ran):
            lines += ["", "These lines of the tile table have won:", *winners]
        if left := [job for job in self._jobs if job.required and job.status == "not run"]:
            lines += ["", f"{len(left)} jobs have not run. Call again with this OUTDIR to go on."]
        return "\n".join(lines)

    def write(self) -> dict[str, Any]:
        with self._lock:
            report = self._facts | {
                "jobs": [dataclasses.asdict(job) for job in self._jobs],
                "winners": winning_lines(self._jobs),
                "tiles": {x.name: json.loads(x.read_text()) for x in self._tiles.glob("*.json")},
            }
            logs = [
                f"===== {job.name}: python {' '.join(job.arguments)}\n{job.output}"
                for job in self._jobs
                if job.status != "not run"
            ]
            write_bytes(self._outdir / "gpu_check.json", json.dumps(report, indent=1).encode())
            write_bytes(self._outdir / "gpu_check.log", "\n".join([*logs, self.summary()]).encode())
            return report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("perf/gpu_check.sh", description=__doc__)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="a few jobs at toy sizes, on a CPU")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit for everything")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME",
        help="run these phases or jobs, even if they have passed; an unknown name lists them",
    )  # fmt: skip
    parser.add_argument(
        "--resume", type=Path, metavar="FILE",
        help="the gpu_check.json to go on from (default: the one in OUTDIR, if there is one)",
    )  # fmt: skip
    return parser


def _describe_machine(parser: argparse.ArgumentParser, rehearse: bool) -> dict[str, Any]:
    probe = Job("find a GPU", ["-m", "gpt2.train", "--dry-run", "--require-gpu"])
    described = Job("describe the machine", ["-c", _DESCRIBE])
    lanes = [[described]] if rehearse else [[described], [probe]]
    run_lanes(lanes, time.monotonic() + probe.limit, {}, lambda: None)
    if not rehearse and probe.status != "ok":  # tests in the interpreter would prove nothing
        parser.error(f"{probe.output.strip()}. Use --rehearse on a CPU")
    facts = [line for line in described.output.splitlines() if line.startswith("{")]
    if not facts:
        parser.error(f"a matrix product and a copy have failed here:\n{described.output}")
    return json.loads(facts[-1])


def main() -> int:
    args = (parser := _parser()).parse_args()
    deadline, stages = time.monotonic() + args.seconds, all_stages(args.rehearse)
    jobs = [job for _, lanes in stages for lane in lanes for job in lane]
    names = dict.fromkeys([*(phase for phase, _ in stages), *(job.name for job in jobs)])
    if unknown := set(args.only or ()) - set(names):
        parser.error(f"--only {unknown.pop()} is none of: {', '.join(names)}")
    if args.resume and not args.resume.is_file():
        parser.error(f"--resume {args.resume} is not a file")
    machine = _describe_machine(parser, args.rehearse)
    facts = {"rehearsal": args.rehearse, "source": _source_hash(), "card": machine["device"]}

    def is_wanted(phase: str, job: Job) -> bool:
        return bool({phase, job.name} & set(args.only)) if args.only else job.status != "ok"

    # The benchmarks use the tiles that have won here, and the user's own stay as they are.
    with tempfile.TemporaryDirectory() as cache:
        report = Report(args.outdir, facts | {"machine": machine}, jobs, Path(cache, "tiles"))
        if (earlier := args.resume or args.outdir / "gpu_check.json").exists():
            report.go_on_from(json.loads(earlier.read_text()))
        wanted = [[[x for x in lane if is_wanted(p, x)] for lane in lanes] for p, lanes in stages]
        for lanes in wanted:
            run_lanes([x for x in lanes if x], deadline, {"GPT2_CACHE": cache}, report.write)
        print(report.summary())
        machine_code.add(report.write())
    asked = [job for lanes in wanted for lane in lanes for job in lane]
    return int(any(job.required and job.status != "ok" for job in asked))


if __name__ == "__main__":
    sys.exit(main())
