"""Run the parity tests, short training runs and the benchmarks on this GPU.

Each job has its own process and time limit, because one bad access poisons a CUDA context, and a
failure stops nothing else. OUTDIR gets gpu_check.log and gpu_check.json.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.kernels_triton.shapes import SHAPES

_ROOT = Path(__file__).parent.parent
_TESTS = "tests/kernels_triton"
_PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# The peers' compilers are warmed while the tests run, but must time their own tiles on a quiet GPU.
_ENVIRONMENT = {"TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0"}
_ENVIRONMENT |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


@dataclass
class Job:
    name: str
    arguments: list[str]  # Python's
    limit: float = 150
    required: bool = True
    status: str = "not run"
    seconds: float = 0.0
    output: str = field(default="", repr=False)

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:70]

    def run(self, deadline: float, threads: str | None) -> None:
        start = time.monotonic()
        if start >= deadline:
            return
        environment = os.environ | _ENVIRONMENT | ({"OMP_NUM_THREADS": threads} if threads else {})
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, *self.arguments], stdin=subprocess.DEVNULL, stdout=output,
                stderr=output, cwd=_ROOT, env=environment, start_new_session=True,
            )  # fmt: skip
            try:
                failed = process.wait(min(self.limit, deadline - start))
                self.status = "FAILED" if failed else "ok"
            except subprocess.TimeoutExpired:
                self.status = "TIMED OUT"
                process.send_signal(signal.SIGINT)  # pytest then still reports what it has
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(6)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
                process.wait()
            output.seek(0)
            self.output, self.seconds = output.read(), time.monotonic() - start
        print(f"{self.name}: {self.status}", file=sys.stderr, flush=True)


def run_lanes(lanes: list[list[Job]], deadline: float) -> None:
    """Lanes run side by side, and the jobs of a lane in turn."""
    threads = "1" if len(lanes) > 1 else None
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 15)) as pool:
        list(pool.map(lambda lane: [job.run(deadline, threads) for job in lane], lanes))


def _tests(name: str, path: str, *options: str) -> Job:
    return Job(name, [*_PYTEST, path, *options])


def _warm_up(batch: int) -> list[Job]:
    return [
        Job(f"warm {mode} B={batch}", ["-m", "perf.step_worker", mode, "d12", str(batch), "1024"],
            required=False)
        for mode in ("compile", "reduce-overhead")
    ]  # fmt: skip


def phases(benchmarks: Path, rehearse: bool) -> list[list[list[Job]]]:
    kernels = [*(builder.__name__ for builder in SHAPES), "others"]
    suite = [*_PYTEST, "--benchmark", "--benchmark-quiet", f"--save-json={benchmarks}"]
    runs = "tests/gpt2/test_train_triton.py"
    training = _tests("training", runs, "-k", "numpys" if rehearse else "numpys or alike")
    if rehearse:
        kernels = ["gelu_forward", "cross_entropy"]
    parity = [[_tests(name, f"{_TESTS}/test_parity.py", "--kernel", name)] for name in kernels]
    if rehearse:
        return [[*parity, [training]], [[Job("benchmarks", [*suite, "perf", "--rehearse"])]]]

    model = "tests/gpt2/test_model.py"
    others = [
        _tests("model", model, "-k", "triton and oracle"),
        _tests("steps", model, "-k", "triton and not oracle or fp16"),
        training,
        _tests("NeoX and LAMB", "tests/gpt2/test_neox.py", "-k", "triton or real_size"),
        _tests("Qwen", "tests/gpt2/test_llama.py", "-k", "triton"),
        _tests("Muon", "tests/gpt2/test_muon.py", "-k", "triton"),
        _tests(
            "scores", "tests/gpt2/test_evaluate.py", "tests/gpt2/test_verify.py", "-k", "triton"
        ),
        _tests("operators", "tests/library/test_ops.py", "-k", "on_triton"),
        _tests("compiled operators", "tests/library/test_registration.py", "-k", "on_triton"),
        _tests("optimizers", "tests/library/test_optim.py", "-k", "on_triton"),
        _tests("resuming", runs, "-k", "not (numpys or alike or d12)"),
        _tests("d12 in 6 GB", runs, "-k", "d12"),
    ]
    large = [
        [_tests("past 2^31", f"{_TESTS}/test_huge_tensors.py")],
        [_tests("model at full size", model, "-k", "sized")],
        [_tests("tuner", f"{_TESTS}/test_tuner.py", "-k", "command")],
    ]
    files = [f"perf/test_{name}.py" for name in ("step", "startup", "sampling", "kernels")]
    files += ["perf/test_learning.py::test_muons_update_beside_a_step"]
    return [
        [_warm_up(64), _warm_up(4), *([job] for job in others), *parity],
        large,
        [[Job("benchmarks", [*suite, *files, "-k", "not first_shard"], limit=400)]],
    ]


def main() -> int:
    parser = argparse.ArgumentParser("perf/gpu_check.sh", description=__doc__)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="a few jobs at toy sizes, on a CPU")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit for everything")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    probe = Job("find a GPU", ["-m", "gpt2.train", "--dry-run", "--require-gpu"])
    if not args.rehearse:
        probe.run(deadline, None)
        if probe.status != "ok":  # the tests would pass in the interpreter, and prove nothing
            parser.error(f"{probe.output.strip()}. Use --rehearse on a CPU")
    args.outdir.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        saved, jobs = Path(folder, "benchmarks.json"), []
        for lanes in phases(saved, args.rehearse):
            run_lanes(lanes, deadline)
            jobs += [job for lane in lanes for job in lane]
        benchmarks = json.loads(saved.read_text()) if saved.exists() else {"table": []}

    table = [f"{job.name:28}{job.status:10}{job.seconds:4.0f} s  {job.last_line}" for job in jobs]
    summary = "\n".join([*table, "", *benchmarks["table"]])
    logs = [f"===== {job.name}: python {' '.join(job.arguments)}\n{job.output}" for job in jobs]
    (args.outdir / "gpu_check.log").write_text("\n".join([*logs, summary, ""]))
    records = [dataclasses.asdict(job) | {"output": job.last_line} for job in jobs]
    report = {"rehearsal": args.rehearse, "jobs": records, "benchmarks": benchmarks}
    (args.outdir / "gpu_check.json").write_text(json.dumps(report, indent=1) + "\n")
    print(summary)
    return int(any(job.required and job.status != "ok" for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
