"""Test and time everything on this GPU, beginning with what has never run on one.

Each job has its own process and time limit, because one bad access poisons a CUDA context, and a
failure stops nothing else. OUTDIR gets gpu_check.log and gpu_check.json.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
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
_PHASES = ("tests", "large", "tuning", "sanitizer", "benchmarks", "strongest")
# These have passed on an H200, and so are tested after all the others.
_HAVE_RUN = ("attention_", "layernorm_", "gelu_", "linear_gelu_", "embedding_", "adamw_")
_DESCRIBE = "import json, perf.report; print(json.dumps(perf.report.machine()))"


@dataclass
class Job:
    name: str
    arguments: list[str]  # Python's
    limit: float = 150
    required: bool = True
    wrapper: list[str] = field(default_factory=list)  # a program that runs Python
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
                [*self.wrapper, sys.executable, *self.arguments], stdin=subprocess.DEVNULL,
                stdout=output, stderr=output, cwd=_ROOT, env=environment, start_new_session=True,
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


Lanes = list[list[Job]]


def run_lanes(lanes: Lanes, deadline: float) -> None:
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


def _parity(kernel: str) -> Job:
    return _tests(kernel, f"{_TESTS}/test_parity.py", "--kernel", kernel)


def _test_lanes(rehearse: bool) -> Lanes:
    runs, model = "tests/gpt2/run/test_train_triton.py", "tests/gpt2/model/test_model.py"
    training = _tests("training", runs, "-k", "numpys" if rehearse else "numpys or alike")
    ranks = _tests("ranks on one card", "tests/gpt2/parallel/test_one_card.py", "-m", "")
    if rehearse:
        return [
            [job] for job in (_parity("gelu_forward"), _parity("cross_entropy"), training, ranks)
        ]

    kernels = [*(builder.__name__ for builder in SHAPES), "others"]
    never_run = [
        _tests("operators", "tests/library/test_ops.py", "-k", "on_triton"),
        _tests("compiled operators", "tests/library/test_registration.py", "-k", "on_triton"),
        _tests("optimizers", "tests/library/test_optim.py", "-k", "on_triton"),
        _tests("patched models", "tests/library/test_hf.py", "-k", "on_triton"),
        _tests("captured optimizers", "tests/library/test_optim.py", "-k", "captured"),
        _tests(
            "fine-tuning",
            *(f"tests/gpt2/model/test_{x}.py" for x in ("packing", "dropout")),
            "-k",
            "triton",
        ),
        _tests("alternatives", f"{_TESTS}/test_alternatives.py"),
        ranks,
        training,
        _tests("steps", model, "-k", "triton and not oracle or fp16"),
        _tests("16 bits", "tests/gpt2/model/test_sixteen_bits.py", "-k", "triton"),
        _tests("sampling", "tests/gpt2/inference/test_generation.py", "-k", "triton"),
        _tests("NeoX and LAMB", "tests/gpt2/model/test_neox.py", "-k", "triton or real_size"),
        _tests("Qwen", "tests/gpt2/model/test_llama.py", "-k", "triton"),
        _tests("Muon", "tests/gpt2/train/test_muon.py", "-k", "triton"),
        *(_parity(name) for name in kernels if not name.startswith(_HAVE_RUN)),
    ]
    others = [
        _tests("model", model, "-k", "triton and oracle"),
        _tests(
            "scores",
            "tests/gpt2/evals/test_evaluate.py",
            "tests/gpt2/evals/test_verify.py",
            "-k",
            "triton",
        ),
        _tests("resuming", runs, "-k", "not (numpys or alike or d12)"),
        _tests("d12 in 6 GB", runs, "-k", "d12"),
        *(_parity(name) for name in kernels if name.startswith(_HAVE_RUN)),
    ]
    return [_warm_up(64), _warm_up(4), *([job] for job in (*never_run, *others))]


def _tuning_jobs() -> list[Job]:
    """The alternatives to today's paths come first, and then the tiles that nobody has timed."""
    alternatives = "linear_cross_entropy linear_gelu_backward resident folded_norms"
    flags = {
        "d12": f"--batch-size 64 --only {alternatives}",
        "d12 at B=4": "--batch-size 4 --only linear_cross_entropy folded_norms",
        "Qwen3": "--batch-size 16 --architecture qwen3 --only swiglu qk_norm",
        "head size 86": "--batch-size 4 --n-head 24 --n-embd 2064 --n-layer 2 --only attention",
    }
    command = ["-m", "gpt2.tune", "--model", "d12"]
    return [Job(f"tune {name}", [*command, *more.split()], 90) for name, more in flags.items()]


def sanitizer_lanes() -> Lanes:
    """NVIDIA's checks for stray accesses and for races in shared memory, on the small shapes."""
    if not (sanitizer := shutil.which("compute-sanitizer")):
        return []
    selections = {
        "test_parity": "awkward_shapes and float16 and not bfloat16",
        "test_alternatives": "not full_gpu",
    }
    lanes = []
    for tool in ("memcheck", "racecheck"):
        # Under torch's own allocator, an access past a tensor's end would land in its pool.
        wrapper = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
        for file, selection in selections.items():
            arguments = [*_PYTEST, f"{_TESTS}/{file}.py", "-k", selection]
            lanes.append(
                [Job(f"{tool} {file}", arguments, 90, wrapper=[*wrapper, f"--tool={tool}"])]
            )
    return lanes


def _benchmark(name: str, folder: Path, *options: str) -> Job:
    saving = ["--benchmark", "--benchmark-quiet", f"--save-json={folder / name}.json"]
    return Job(name, [*_PYTEST, *saving, *options], limit=460)


def phases(folder: Path, rehearse: bool) -> dict[str, Lanes]:
    """The lanes of each of `_PHASES`. Benchmarks save their results in `folder`."""
    if rehearse:
        return {
            "tests": _test_lanes(rehearse),
            "tuning": [[_tests("tuner", f"{_TESTS}/test_tuner.py", "-k", "scripted")]],
            "benchmarks": [[_benchmark("benchmarks", folder, "perf", "--rehearse")]],
        }
    files = [
        f"perf/test_{name}.py" for name in ("step", "startup", "sampling", "library", "kernels")
    ]
    files += ["perf/test_learning.py::test_muons_update_beside_a_step"]
    usual = [*files, "-k", "not first_shard", "--peers=compile,reduce-overhead"]
    # It times its own kernels as it compiles, so it cannot warm up beside the tests.
    strongest = ["perf/test_step.py", "-k", "d12-B", "--peers=strongest"]
    return {
        "tests": _test_lanes(rehearse),
        "large": [
            [_tests("past 2^31", f"{_TESTS}/test_huge_tensors.py")],
            [_tests("model at full size", "tests/gpt2/model/test_model.py", "-k", "sized")],
            [_tests("tuner", f"{_TESTS}/test_tuner.py", "-k", "stores_a_winner")],
        ],
        "tuning": [_tuning_jobs()],
        "sanitizer": sanitizer_lanes(),
        "benchmarks": [[_benchmark("benchmarks", folder, *usual)]],
        "strongest": [[_benchmark("strongest", folder, *strongest)]],
    }


def winning_lines(jobs: list[Job]) -> list[str]:
    """What `gpt2 tune` has printed for the tile table."""
    lines = [
        line for job in jobs if job.name.startswith("tune ") for line in job.output.split("\n")
    ]
    return [line for line in lines if line.startswith('    "')]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("perf/gpu_check.sh", description=__doc__)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="a few jobs at toy sizes, on a CPU")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit for everything")
    parser.add_argument("--only", nargs="+", choices=_PHASES, default=_PHASES, help="these phases")
    return parser


def main() -> int:
    args = (parser := _parser()).parse_args()
    deadline = time.monotonic() + args.seconds
    probe = Job("find a GPU", ["-m", "gpt2.train", "--dry-run", "--require-gpu"])
    if not args.rehearse:
        probe.run(deadline, None)
        if probe.status != "ok":  # the tests would pass in the interpreter, and prove nothing
            parser.error(f"{probe.output.strip()}. Use --rehearse on a CPU")
    args.outdir.mkdir(parents=True, exist_ok=True)
    (described := Job("describe the machine", ["-c", _DESCRIBE])).run(deadline, None)
    facts = [line for line in described.output.splitlines() if line.startswith("{")]

    with tempfile.TemporaryDirectory() as folder:
        # The benchmarks use the tiles that have just won, and the user's own stay as they are.
        _ENVIRONMENT["GPT2_CACHE"] = str(Path(folder, "cache"))
        jobs, unfinished = [], []
        for name, lanes in phases(Path(folder), args.rehearse).items():
            if name in args.only:
                run_lanes(lanes, deadline)
                jobs += (ran := [job for lane in lanes for job in lane])
                if any(job.required and job.status in ("not run", "TIMED OUT") for job in ran):
                    unfinished.append(name)
        saved = sorted(Path(folder).glob("*.json"))
        benchmarks = {path.stem: json.loads(path.read_text()) for path in saved}

    lines = [f"{job.name:28}{job.status:10}{job.seconds:4.0f} s  {job.last_line}" for job in jobs]
    for results in benchmarks.values():
        lines += ["", *results["table"]]
    if winners := winning_lines(jobs):
        lines += ["", "These lines of the tile table have won:", *winners]
    if unfinished:
        lines += ["", f"Time ran out. Go on with --only {' '.join(unfinished)}"]
    summary = "\n".join(lines)
    logs = [f"===== {job.name}: python {' '.join(job.arguments)}\n{job.output}" for job in jobs]
    (args.outdir / "gpu_check.log").write_text("\n".join([*logs, summary, ""]))
    report = {
        "rehearsal": args.rehearse,
        "machine": json.loads(facts[-1]) if facts else described.output,
        "jobs": [dataclasses.asdict(job) | {"output": job.last_line} for job in jobs],
        "winners": winners,
        **benchmarks,
    }
    (args.outdir / "gpu_check.json").write_text(json.dumps(report, indent=1) + "\n")
    print(summary)
    return int(any(job.required and job.status != "ok" for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
