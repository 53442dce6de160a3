"""The jobs of `perf/gpu_check.sh`, in the order of what is most worth knowing about a new card."""

import shutil
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tests.kernels_triton.shapes import SHAPES

_PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_KERNELS, _PARITY = "tests/kernels_triton", "tests/kernels_triton/test_parity.py"
_SMOKE, _RUNS = "tests/test_smoke.py", "tests/gpt2/run"
_MODEL = "tests/gpt2/model"
# Every model uses these kernels, so their tests come first.
_MOST_USED = ("attention_", "layernorm_", "embedding_")


@dataclass
class Job:
    name: str
    arguments: list[str]  # Python's; "{results}" stands for a JSON file that the job may write
    limit: float = 150  # in seconds
    required: bool = True
    wrapper: list[str] = field(default_factory=list)  # a program that runs Python

    RESULTS: ClassVar = ("status", "seconds", "output", "kernels", "results")
    status: str = "not run"
    seconds: float = 0.0
    output: str = field(default="", repr=False)
    kernels: list[str] = field(default_factory=list)  # that it has run: see machine_code.py
    results: dict[str, Any] | None = None

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:70]


Lanes = list[list[Job]]  # lanes run side by side, and the jobs of a lane in turn


def _tests(name: str, path: str, *options: str, limit: float = 150) -> Job:
    """Slow tests run too: what takes minutes in the interpreter takes a moment on a GPU."""
    return Job(name, [*_PYTEST, "-m", "", path, *options], limit)


def _benchmark(name: str, *options: str, limit: float = 150) -> Job:
    saving = ["--benchmark", "--benchmark-quiet", "--save-json={results}"]
    return Job(name, [*_PYTEST, *saving, *options], limit)


def _warm_up(peer: str, batch: int) -> Job:
    """Fills torch.compile's cache while other jobs run, so that the benchmark need not wait."""
    arguments = ["-m", "perf.step_worker", peer, "d12", str(batch), "1024"]
    return Job(f"warm {peer} B={batch}", arguments, required=False)


def _smoke_lanes() -> Lanes:
    def smoke(name: str, selection: str) -> Job:
        return _tests(name, _SMOKE, "-k", selection)

    race = "full_gpu and longest"
    return [
        [smoke("the default command", "default_command")],
        [smoke("llmc-124m", "llmc-124m")],
        [smoke("fast-124m", "fast-124m")],
        [smoke("the CPU's recipes", "recipe and cpu")],
        [smoke("packed LoRA", "lora")],
        [smoke("sampling", "sampling")],
        [_tests("hf.patch", "tests/library/test_hf.py", "-k", "on_triton and loss_gradients")],
        [_tests("masked races, forward", _PARITY, "-k", f"{race} and attention_forward")],
        [_tests("masked races, backward", _PARITY, "-k", f"{race} and attention_backward")],
        [_warm_up("compile", 64)],
    ]


def _parity_jobs(kernel: str) -> list[Job]:
    """Attention compiles three kernels for each case, which is too much for one job."""
    if kernel not in ("attention_forward", "attention_backward"):
        return [_tests(kernel, _PARITY, "--kernel", kernel)]
    selections = {
        "bf16": "awkward and bfloat16",
        "fp16": "awkward and float16 and not bfloat16",
        "fp32": "awkward and float32",
        "random": "random",
        "tiles": "not awkward and not random",
    }
    return [
        _tests(f"{kernel} {name}", _PARITY, "--kernel", kernel, "-k", selection, limit=240)
        for name, selection in selections.items()
    ]


def _test_lanes() -> Lanes:
    kernels = [*(builder.__name__ for builder in SHAPES), "others"]
    first = [job for name in kernels if name.startswith(_MOST_USED) for job in _parity_jobs(name)]
    last = [
        job for name in kernels if not name.startswith(_MOST_USED) for job in _parity_jobs(name)
    ]
    runs, library = f"{_RUNS}/test_train_triton.py", "tests/library"
    models = [
        _tests("graphs", f"{_RUNS}/test_graphs.py"),
        _tests("training", runs, "-k", "numpys or alike"),
        _tests("resuming", runs, "-k", "not (numpys or alike or d12)"),
        _tests("d12 in 6 GB", runs, "-k", "d12"),
        _tests("model", f"{_MODEL}/test_model.py", "-k", "triton and oracle"),
        _tests("steps", f"{_MODEL}/test_model.py", "-k", "triton and not oracle or fp16"),
        _tests("packing", f"{_MODEL}/test_packing.py", "-k", "triton"),
        _tests("dropout", f"{_MODEL}/test_dropout.py", "-k", "under_our_masks"),
        _tests("16 bits", f"{_MODEL}/test_sixteen_bits.py", "-m", "not slow", "-k", "triton"),
        _tests("NeoX and LAMB", f"{_MODEL}/test_neox.py", "-k", "triton or real_size"),
        _tests("Qwen", f"{_MODEL}/test_llama.py", "-k", "triton"),
        _tests("Gemma", f"{_MODEL}/test_families.py", "-k", "triton"),
        _tests("frozen types", f"{_MODEL}/test_frozen_dtype.py", "-k", "triton"),
        _tests("DPO", "tests/gpt2/train/test_preferences.py", "-k", "triton"),
        _tests("other losses", f"{_RUNS}/test_bench.py", "-k", "triton"),
        _tests("Muon", "tests/gpt2/train/test_muon.py", "-k", "triton"),
        _tests("generation", "tests/gpt2/inference", "-k", "triton"),
        _tests("scores", "tests/gpt2/evals", "-m", "not slow", "-k", "triton"),
        _tests("ranks on one card", "tests/gpt2/parallel/test_one_card.py"),
        _tests("alternatives", f"{_KERNELS}/test_alternatives.py", limit=240),
        _tests("operators", f"{library}/test_ops.py", "-k", "on_triton", limit=240),
        _tests("compiled operators", f"{library}/test_registration.py", "-k", "on_triton"),
        _tests("optimizers", f"{library}/test_optim.py", "-k", "on_triton or captured"),
        _tests("patched models", f"{library}/test_hf.py", "-k", "on_triton", limit=240),
    ]
    peers = [
        _warm_up("reduce-overhead", 64),
        _warm_up("reduce-overhead", 4),
        _warm_up("compile", 4),
    ]
    return [peers, *([job] for job in (*first, *models, *last))]


def _tuning_jobs() -> list[Job]:
    """The alternatives to today's paths come first, and then the tiles that nobody has timed."""
    flags = {
        "the fused head": "--batch-size 64 --only linear_cross_entropy",
        "GELU's backward": "--batch-size 64 --only linear_gelu_backward",
        "the resident loss": "--batch-size 64 --only resident",
        "the fused head at B=4": "--batch-size 4 --only linear_cross_entropy",
        "Qwen3": "--batch-size 16 --architecture qwen3 --only swiglu qk_norm",
        "head size 86": "--batch-size 4 --n-head 24 --n-embd 2064 --n-layer 2 --only attention",
    }
    command = ["-m", "gpt2.tune", "--model", "d12"]
    return [Job(f"tune {name}", [*command, *more.split()], 240) for name, more in flags.items()]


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
            job = _tests(f"{tool} {file}", f"{_KERNELS}/{file}.py", "-k", selection, limit=300)
            job.wrapper = [*wrapper, f"--tool={tool}"]
            lanes.append([job])
    return lanes


def _step(name: str, shape: str, peers: str, limit: float = 150) -> Job:
    return _benchmark(name, "perf/test_step.py", "-k", shape, f"--peers={peers}", limit=limit)


def _benchmarks() -> list[Job]:
    return [
        _step("step, tuned", "d12-B64", "reduce-overhead"),
        _step("step at B=4", "d12-B4", "compile,reduce-overhead"),
        _step("step of Qwen3", "qwen3", "compile", limit=240),
        _benchmark("start-up", "perf/test_startup.py", "-k", "not first_shard"),
        _benchmark("sampling speed", "perf/test_sampling.py"),
        _benchmark("the library's speed", "perf/test_library.py"),
        _benchmark("Muon's update", "perf/test_learning.py::test_muons_update_beside_a_step"),
        _benchmark("each kernel", "perf/test_kernels.py", limit=400),
    ]


def all_stages(rehearse: bool) -> list[tuple[str, Lanes]]:
    """Each stage's phase, and its lanes. A stage ends before the next begins."""
    if rehearse:
        return [
            ("smoke", [[_tests("packed LoRA", _SMOKE, "-k", "lora", limit=400)]]),
            ("tests", [_parity_jobs("gelu_forward")]),
            ("benchmarks", [[_benchmark("benchmarks", "perf", "--rehearse", limit=460)]]),
        ]
    large = [
        [_tests("past 2^31", f"{_KERNELS}/test_huge_tensors.py")],
        [_tests("model at full size", f"{_MODEL}/test_model.py", "-k", "sized")],
        [_tests("tuner", f"{_KERNELS}/test_tuner.py", "-k", "stores_a_winner")],
    ]
    return [
        ("smoke", _smoke_lanes()),
        ("smoke", [[_step("step", "d12-B64", "compile")]]),  # on a quiet GPU
        ("tests", _test_lanes()),
        ("large", large),
        ("tuning", [_tuning_jobs()]),
        ("benchmarks", [_benchmarks()]),
        # This peer times its own kernels as it compiles, so it cannot warm up beside the tests.
        ("strongest", [[_step("step beside the strongest", "d12-B64", "strongest", limit=460)]]),
        ("sanitizer", sanitizer_lanes()),
    ]
