"""The time and the tokens that it takes to reach a loss.

The corpora are tinyshakespeare.txt and novels.jsonl.xz, in the folder that GPT2_TEST_DATA names.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpt2._model.model import Model
from gpt2._model.spec import random_weights
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2.config import TrainConfig
from perf import sweep
from perf.measure import KEEP_FREED_MEMORY, OURS, Curve, Result, backend, on_gpu, rounds_of
from perf.step_worker import MODELS, build

_ROOT = Path(__file__).parent.parent
_NANOGPTS_LOSS = 1.88
_MINUTES_TO_NANOGPTS_LOSS = 0.1

# GPT-2 as it is, at nanoGPT's size, under the settings that did best for each optimizer.
_GPT2 = "--config nanogpt-cpu --biases all --lr-schedule linear --final-lr-frac 0"
_MUON = "--optimizer muon --muon-lr-factor 1 --muon-momentum 0.9 --beta1 0.8"
_RUNS = {
    "nanogpt-cpu": "--config nanogpt-cpu",
    "AdamW, tuned": f"{_GPT2} --lr 1e-2",
    "Muon, half the tokens": f"{_GPT2} --lr 1e-2 {_MUON} --steps 1000",
    "fast-cpu, a quarter of the tokens": "--config fast-cpu",
    "fast-cpu, with plain embeddings": "--config fast-cpu --embedding-std 0.02"
    " --embedding-lr-factor 1",
}


def _corpus(name):
    path = Path(os.environ.get("GPT2_TEST_DATA", ""), name)
    if not path.exists():
        pytest.skip(f"needs {name} in the folder that GPT2_TEST_DATA names")
    return path.resolve()


def _our_run(data, flags, **environment):
    """The curve of `python -m gpt2.train`, whose clock runs from the command to its exit."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "gpt2.train", "--data", data, "--out", out, *flags.split()]
        start, first_step, printed = time.perf_counter(), 0.0, []
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=_ROOT,
            env=os.environ | environment,
        ) as process:  # fmt: skip
            for line in process.stderr:
                printed.append(line)
                if line.startswith("step 1/"):
                    first_step = time.perf_counter() - start
        seconds = time.perf_counter() - start
        assert process.returncode == 0, "".join(printed)
        records = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    steps = [record for record in records if "loss" in record]
    ends = np.cumsum([first_step, *(record["seconds"] for record in steps[1:])]).tolist()
    val_loss = records[-1]["val_bits_per_byte"] * math.log(2)
    tokens_per_byte = val_loss / records[-1]["val_loss"]
    return Curve(ends, [record["loss"] * tokens_per_byte for record in steps], seconds, val_loss)


def _nanogpts_run(mode, steps):
    """Its clock stops at its last step, so that it pays for no validation, sample or checkpoint."""
    data = _corpus("tinyshakespeare.txt")
    command = [sys.executable, "-m", "perf.nanogpt_peer", data, str(steps), mode, backend().dtype]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=_ROOT, env=os.environ | KEEP_FREED_MEMORY
    ) as process:
        lines = [(time.perf_counter() - start, float(line)) for line in process.stdout]
    assert process.returncode == 0
    ends, losses = map(list, zip(*lines[:-1], strict=True))
    return Curve(ends, losses, ends[-1], lines[-1][1])


@pytest.fixture
def dial_on_shakespeare(tmp_path):
    """Runs `--minutes` on nanoGPT's split, and scores the whole last tenth as nanoGPT's run is."""
    if on_gpu():
        pytest.skip("a figure for machines with no GPU")
    training, validation = sweep.split(str(_corpus("tinyshakespeare.txt")), tmp_path)

    def run(minutes, flags=""):
        scoring = f"--val-data {validation} --whole-val-tokens {validation.stat().st_size}"
        return _our_run(training, f"--minutes {minutes} {scoring} {flags}")

    run(0.02)  # which compiles the kernels
    return run


def test_time_to_nanogpts_loss(race, rehearsal, dial_on_shakespeare):
    result, seeds = Result(f"to a loss of {_NANOGPTS_LOSS}"), itertools.count(1)

    def in_pytorch(mode):
        def one_round():
            curve = _nanogpts_run(mode, 3 if rehearsal else 2000)
            result.curves[f"nanoGPT's CPU recipe, {mode}"] = curve
            result.losses.setdefault(mode, []).append(curve.val_loss)
            return curve.seconds

        _nanogpts_run(mode, 1)  # which fills the compiler's cache
        return one_round

    def ours():
        curve = dial_on_shakespeare(_MINUTES_TO_NANOGPTS_LOSS, f"--seed {next(seeds)}")
        assert rehearsal or curve.val_loss <= _NANOGPTS_LOSS
        result.curves[f"--minutes {_MINUTES_TO_NANOGPTS_LOSS}"] = curve
        result.losses.setdefault(OURS, []).append(curve.val_loss)
        return curve.seconds

    modes = ["eager"] if rehearsal else ["eager", "compile"]
    race(result, {mode: in_pytorch(mode) for mode in modes} | {OURS: ours}, 3)


@pytest.mark.parametrize(
    ("minutes", "kernels"), [(0.25, "cpu"), (0.45, "cpu"), (0.7, "numpy"), (2.5, "cpu")]
)
def test_the_dials_loss_and_time(minutes, kernels, race, rehearsal, dial_on_shakespeare):
    if rehearsal:
        pytest.skip("it has no toy size")
    name = f"--minutes {minutes}" + (", base install" if kernels == "numpy" else "")
    result, curves = Result(name), []

    def one_seed():
        curves.append(dial_on_shakespeare(minutes, f"--kernels {kernels} --seed {len(curves) + 1}"))
        return curves[-1].seconds

    race(result, {OURS: one_seed}, 3)
    result.losses[OURS] = [curve.val_loss for curve in curves]
    result.curves[name] = max(curves, key=lambda curve: curve.val_loss)
    assert result.seconds[OURS] == pytest.approx(60 * minutes, rel=0.05, abs=1)


def test_half_of_the_cores_time_gives_about_half_of_the_speed(race, rehearsal):
    if rehearsal or on_gpu():
        pytest.skip("a figure for machines with no GPU, which has no toy size")

    def beside(busy_programs):
        command = [sys.executable, "-c", "while True: pass"]
        others = [subprocess.Popen(command) for _ in range(busy_programs)]
        try:
            ends = _our_run(
                _corpus("tinyshakespeare.txt"), "--config fast-cpu --steps 70"
            ).step_ends
        finally:
            for process in others:
                process.kill()
                process.wait()
        return ends[-1] - ends[5]

    result = Result("steps, beside a busy program for each core")
    race(result, {"busy": lambda: beside(os.cpu_count()), OURS: lambda: beside(0)}, 3)
    assert result.seconds["busy"] < 2.5 * result.seconds[OURS]


@pytest.mark.parametrize("corpus", ["tinyshakespeare.txt", "novels.jsonl.xz"])
def test_tokens_to_adamws_best_loss(corpus, results, request):
    seeds = range(1, request.config.getoption("seeds") + 1)
    if not seeds:
        pytest.skip("needs --seeds, and twelve minutes of a core for each")
    data, result = _corpus(corpus), Result(f"losses on {corpus}")
    common = "--kernels numpy --val-every 100000 --val-tokens 131072 --sample-every 0"

    def last_loss(name, seed):
        flags = f"{_RUNS[name]} {common} --seed {seed}"
        return _our_run(data, flags, OMP_NUM_THREADS="1").val_loss

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {name: [pool.submit(last_loss, name, seed) for seed in seeds] for name in _RUNS}
    result.losses = {name: [run.result() for run in each] for name, each in runs.items()}
    results.append(result)


_LORA = "--model HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 --prompt-field question"
_LORA += " --completion-field answer --steps 30 --batch-size 1 --total-batch-size 512 --seq-len 512"


@pytest.mark.parametrize(
    ("name", "corpus", "flags"),
    [
        ("fast-cpu", "tinyshakespeare.txt", "--config fast-cpu"),
        ("LoRA", "gsm8k/train.jsonl.gz", f"{_LORA} --val-tokens 4096 --val-every 1000"),
    ],
    ids=["fast-cpu", "LoRA"],
)
def test_bf16_ends_where_fp32_does(name, corpus, flags, race, rehearsal):
    if rehearsal or on_gpu():
        pytest.skip("a figure for machines with no GPU, which has no toy size")
    data, result = _corpus(corpus), Result(f"{name}, ours being bf16")

    def in_type(dtype):
        def one_round():
            curve = _our_run(data, f"{flags} --kernels cpu --dtype {dtype} --sample-every 0")
            result.losses[dtype] = [curve.val_loss]
            return curve.seconds

        return one_round

    race(result, {"float32": in_type("float32"), OURS: in_type("bfloat16")}, 1)
    assert result.losses["bfloat16"] == pytest.approx(result.losses["float32"], rel=0.005)


def test_fast_124m_against_llmcs_recipe(race):
    """Both make one pass over the novels, in steps that are small enough to leave a few hundred."""
    if not on_gpu():
        pytest.skip("needs a GPU")
    data, result = _corpus("novels.jsonl.xz"), Result("124M to llmc-124m's loss on the novels")
    common = "--total-batch-size 65536 --warmup-steps 20 --no-hellaswag --val-tokens 524288"
    common += " --val-every 100000 --sample-every 0"

    def contender(name, flags):
        def one_round():
            result.curves[name] = curve = _our_run(data, f"{flags} {common}")
            result.losses[name] = [curve.val_loss]
            return curve.step_ends[-1] - curve.step_ends[0]

        return one_round

    contenders = {"llmc-124m": contender("llmc-124m", "--config llmc-124m --epochs 1")}
    contenders[OURS] = contender("fast-124m, 0.45 of a pass", "--config fast-124m --epochs 0.45")
    race(result, contenders, 1)
    contender("fast-124m", "--config fast-124m --epochs 1")()


def test_muons_update_beside_a_step(race, rehearsal):
    """The speed-up is how many times longer a step of 524,288 tokens takes. 50 would be 2%."""
    if not on_gpu() and not rehearsal:
        pytest.skip("needs a GPU")
    name, batch, seq_len = ("tiny", 4, 32) if rehearsal else ("d12", 16, 1024)
    config = TrainConfig(optimizer="muon")
    model = Model(MODELS[name], backend(), parameter_groups(config))
    model.parameters.load(random_weights(0))
    for bucket in model.parameters.buckets:  # zeros would draw less power, and so run faster
        bucket.grads[...] = bucket.master
    update = rounds_of(model.captured(Optimizer(model, config, batch * seq_len).update))
    step, _ = build(OURS, name, batch, seq_len)
    rows = np.random.default_rng(0).integers(0, 257, (524_288 // 1024, seq_len + 1), np.int32)

    def whole_step():
        start = time.perf_counter()
        step(rows[: 2 * batch] if rehearsal else rows)()
        return time.perf_counter() - start

    for warm_up in (update, whole_step) * 2:
        warm_up()
    race(Result("Muon's update, beside a step"), {"a step": whole_step, OURS: update}, 3)
