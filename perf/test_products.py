"""What products in integers cost in loss, beside floats with the same seeds.

Every tile gives the same sums, so any processor can measure this for int8 too.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from perf.measure import Result
from perf.test_finetuning import write_pairs
from tests import machine

_MOST_RATIO = 1.003
_WIDE = "--n-layer 2 --n-embd 384 --n-head 6 --batch-size 32 --lr 0.005 --steps 130"
_TUNING = "--model HuggingFaceTB/SmolLM2-135M-Instruct --batch-size 1 --val-tokens 4096"
_GSM8K = "gsm8k/train.jsonl.gz", f"{_TUNING} --seq-len 512 --steps 24"
_TASKS = {
    "shakespeare": ("tinyshakespeare.txt", "--config fast-cpu"),
    "novels": ("novels.jsonl.xz", f"--config fast-cpu {_WIDE}"),
    "lora": (_GSM8K[0], f"{_GSM8K[1]} --lora-rank 8 --lora-targets all"),
    "full": _GSM8K,
    "dpo": (None, f"{_TUNING} --steps 16 --lora-rank 8 --lr 1e-4"),
}


@pytest.mark.parametrize("task", _TASKS)
def test_integers_end_where_floats_do(task, results, request, tmp_path):
    if not (seeds := request.config.getoption("seeds")):
        pytest.skip("needs --seeds, and five minutes of a core for each")
    name, flags = _TASKS[task]
    if task == "shakespeare":  # its seeds differ by 0.6%, and any rounding acts as another seed
        seeds *= 3
    data = machine.real_file(name) if name else write_pairs(tmp_path / "pairs.jsonl", 100)
    flags += " --kernels cpu --dtype float32 --val-every 100000 --sample-every 0"

    def last_loss(products, seed):
        out = tmp_path / f"{products}-{seed}"
        own = ["--data", data, "--out", out, "--products", products, "--seed", str(seed)]
        subprocess.run(
            [sys.executable, "-m", "gpt2.train", *flags.split(), *own], check=True,
            capture_output=True, cwd=machine.ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"},
        )  # fmt: skip
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {
            products: [pool.submit(last_loss, products, seed + 1) for seed in range(seeds)]
            for products in ("float", "int16", "int8")
        }
    losses = {products: [run.result() for run in each] for products, each in runs.items()}
    results.append(Result(f"losses on {task}", losses=losses))
    for products in ("int16", "int8"):
        assert np.mean(losses[products]) <= _MOST_RATIO * np.mean(losses["float"])
