"""The same steps on several ranks, beside one. CPU ranks have one thread each."""

import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from perf.measure import OURS, Result, on_gpu
from tests import machine
from tests.gpt2.builders import read_metrics, write_shard
from tests.gpt2.parallel.hosts import Hosts
from tests.gpt2.parallel.jobs import run_all


@pytest.mark.parametrize("zero", [0, 1])
def test_data_parallelism(zero, race, rehearsal, tmp_path):
    if on_gpu() and torch.cuda.device_count() < 2:
        pytest.skip("needs several GPUs")
    ranks = torch.cuda.device_count() if on_gpu() else 2
    model, rows, seq_len, steps = ("d12", 64, 1024, 12) if on_gpu() else ("d6", 4, 256, 4)
    if rehearsal:
        model, seq_len = "tiny", 8
    tokens = ranks * rows * seq_len
    data = write_shard(tmp_path / "ids.bin", np.random.default_rng(0).integers(0, 257, 4 * tokens))
    flags = f"--model {model} --data {data} --seq-len {seq_len} --total-batch-size {tokens}"
    flags += f" --steps {steps} --zero {zero} --val-every 0 --sample-every 0 --tokenizer byte"
    flags += " --vocab-size 50257" * (not rehearsal)
    folders, losses = (tmp_path / str(n) for n in itertools.count()), []

    def on(size):
        printed = run_all(size, f"{flags} --out {(folder := next(folders))}")[0]
        assert "status 0" in printed, printed
        losses.append(list(read_metrics(folder, "loss").values()))
        np.testing.assert_allclose(losses[-1], losses[0], rtol=0.02 if on_gpu() else 1e-4)
        return statistics.median(list(read_metrics(folder, "seconds").values())[1:])

    result = Result(f"step {model} on {ranks} ranks{', ZeRO-1' * zero}", tokens=tokens)
    race(result, {OURS: lambda: on(ranks), "one rank": lambda: on(1)}, 3)


@pytest.mark.parametrize(
    ("optimizer", "tokens", "steps"),
    [("adamw", 768, 600), ("adamw", 3072, 400), ("muon", 3072, 400)],
)
def test_local_steps_on_a_slow_network(
    optimizer, tokens, steps, results, rehearsal, request, tmp_path
):
    """Two one-core hosts at 100 Mbit/s, beside one host with the same tokens in each step."""
    if rehearsal or not request.config.getoption("benchmark"):
        pytest.skip("needs --benchmark, and has no toy size")
    flags = "--kernels numpy --architecture llama"
    flags += " --n-layer 4 --n-head 4 --n-embd 256 --context 64 --seq-len 64"
    flags += f" --data {machine.real_file('tinyshakespeare.txt')} --total-batch-size {tokens}"
    flags += f" --steps {steps} --val-every {steps} --val-tokens 32768 --sample-every 0"
    flags += " --lr 2e-3" if optimizer == "adamw" else " --optimizer muon"
    local = f"--local-steps {steps // 20}"
    title = f"3M parameters by {optimizer} on two hosts, {tokens} tokens a step"
    result = Result(title, tokens=tokens)
    with Hosts(tmp_path, 2) as hosts:
        for name, used, more in ((OURS, [1, 2], local), ("one host", [1], "")):
            hosts.train(used, f"{flags} {more} --out run{len(used)}")
            folder = hosts.folder(1) / f"run{len(used)}"
            result.rounds[name] = [statistics.mean(read_metrics(folder, "seconds").values())]
            result.losses[name] = [read_metrics(folder, "val_loss")[steps]]
    results.append(result)


def test_pythons_time_for_a_data_parallel_step(results, request):
    """On the stand-in driver, where launches, replays and messages take no time of their own."""
    if not request.config.getoption("benchmark"):
        pytest.skip("needs --benchmark")
    if request.config.getoption("rehearse") or not machine.HAS_TRITON:
        pytest.skip("compiles a whole step with Triton")
    from perf.host_time import python_seconds

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for zero in (0, 1):
            result = Result(f"Python in a d12 step on 8 ranks{', ZeRO-1' * zero}")
            for name, captures in ((OURS, True), ("uncaptured", False)):
                seconds = pool.submit(python_seconds, captures, ranks=8, zero=zero).result()
                result.rounds[name] = [seconds]
            results.append(result)
