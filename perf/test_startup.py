"""Seconds from typing the command to its first finished step."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from perf.measure import OURS, Result, on_gpu
from tests.gpt2.builders import write_shard
from tests.gpt2.data.server import Server


def _first_step(flags, since=None, **environment):
    """Seconds from the command, or from the time that `since` gives."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "gpt2.train", "--out", out, *map(str, flags)]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True,
            env=os.environ | environment, cwd=Path(__file__).parent.parent,
        ) as process:  # fmt: skip
            seen = []
            for line in process.stderr:
                if line.startswith("step 1/"):
                    seconds = time.perf_counter() - (since() if since else start)
                    process.kill()
                    return seconds
                seen.append(line)
    pytest.fail("".join(seen))


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_no_arguments(cache, race, rehearsal, tmp_path):
    if on_gpu() or (rehearsal and cache == "cold"):
        pytest.skip("a figure for machines with no GPU")
    environment = {"NUMBA_CACHE_DIR": str(tmp_path)} if cache == "cold" else {}
    if cache == "warm":
        _first_step([])
    result = Result(f"first step, no arguments, {cache} kernel cache")
    race(result, {OURS: lambda: _first_step([], **environment)}, 1 if cache == "cold" else 5)


def test_first_shard(race, rehearsal, tmp_path_factory):
    """From the last byte of a shard of FineWeb's size, which comes once the command is waiting."""
    ids = np.random.default_rng(0).integers(0, 257, 10**5 if rehearsal else 10**8, np.uint16)
    folder = tmp_path_factory.mktemp("shards")
    with Server() as server:
        for name, part in (("val.bin", ids[:100_000]), ("train.bin", ids)):
            server.files[name] = write_shard(folder / name, part).read_bytes()
        flags = ["--data", f"{server.url}/train.bin", "--val-data", f"{server.url}/val.bin"]

        def start():
            server.gates["train.bin"] = gate = threading.Event()
            threading.Timer(12 if on_gpu() else 3, gate.set).start()
            with tempfile.TemporaryDirectory() as cache:
                arrival = lambda: server.sent_at["train.bin"]  # noqa: E731
                return _first_step(flags, arrival, GPT2_CACHE=cache, NO_PROXY="127.0.0.1")

        race(Result("first step, after its shard arrives"), {OURS: start}, 3)


@pytest.fixture(scope="module")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_d12(cache, race, kernel_cache, tmp_path):
    if not on_gpu():
        pytest.skip("needs a GPU")
    shard = write_shard(tmp_path / "ids.bin", np.random.default_rng(0).integers(0, 50257, 8 << 20))
    flags = ["--model", "d12", "--data", shard, "--total-batch-size", 65536, "--sample-every", 0]

    def start():
        return _first_step(flags, TRITON_CACHE_DIR=str(kernel_cache))

    if cache == "warm" and not any(kernel_cache.iterdir()):
        start()
    race(Result(f"first step, d12, {cache} kernel cache"), {OURS: start}, 1)
