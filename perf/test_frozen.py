"""What `--frozen-dtype` saves in memory, and what it costs in time and in loss."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from gpt2._formats import huggingface
from gpt2._model.architecture import ARCHITECTURES, ModelConfig
from gpt2._model.spec import random_weights
from gpt2.config import TrainConfig
from gpt2.trainer import Trainer, train
from perf.measure import OURS, Result, on_gpu, settle
from tests import machine

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
_LLAMA_1B = ModelConfig(
    n_layer=16, n_head=32, n_kv_head=8, n_embd=2048, mlp_width=8192, vocab_size=128256,
    **ARCHITECTURES["llama"],
)  # fmt: skip
_MOST_BYTES = {"int8": 2.5e9, "int4": 2e9}


@pytest.fixture(autouse=True)
def _at_full_size(request, rehearsal):
    if rehearsal or not request.config.getoption("benchmark"):
        pytest.skip("needs --benchmark, and has no toy size")


def _seconds_and_peak(command):
    """The peak is of the memory that no file backs, looked at every 5 ms."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon"):
                    peak = max(peak, int(line.split()[1]) * 1024)
            time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_of_lora_on_a_llama_of_1b(results, tmp_path):
    """The time is that of the whole command, with its loading and one step."""
    huggingface.write(tmp_path, _LLAMA_1B, random_weights(0), "bfloat16", {})
    flags = f"--model {tmp_path} --tokenizer byte --lora-rank 8 --seq-len 512 --batch-size 1"
    flags += " --recompute block --steps 1 --val-every 0 --sample-every 0 --overwrite"
    command = [sys.executable, "-m", "gpt2.train", *flags.split(), "--out", tmp_path / "run"]
    for kernels in ("cpu", "numpy"):
        for dtype, most in _MOST_BYTES.items():
            seconds, peak = _seconds_and_peak(
                [*command, "--kernels", kernels, "--frozen-dtype", dtype]
            )
            name = f"LoRA on 1.2B, {kernels}, {dtype}: {peak / 1e9:.2f} GB"
            results.append(Result(name, rounds={OURS: [seconds]}))
            assert peak <= most


def _steps_of(rows, **settings):
    config = TrainConfig(lora_rank=8, seq_len=512, batch_size=len(rows), **settings)
    (trainer := Trainer(config)).step(rows)
    return lambda: settle() or trainer.step(rows)["seconds"]


def test_a_step_in_int8_beside_wider_ones(race):
    rows = np.random.default_rng(0).integers(0, 49152, (16 if on_gpu() else 1, 513))
    dtypes = {OURS: "int8", "frozen in bf16": "bfloat16", "as it is": None}
    contenders = {x: _steps_of(rows, model=_SMOLLM2, frozen_dtype=dtypes[x]) for x in dtypes}
    race(Result("LoRA on SmolLM2, frozen in int8", tokens=512 * len(rows)), contenders, 5)


def test_a_step_of_a_llama_of_1b_beside_one_in_floats(race, tmp_path):
    huggingface.write(tmp_path, _LLAMA_1B, random_weights(0), "bfloat16", {})
    rows = np.random.default_rng(0).integers(0, 128256, (1, 513))
    settings = dict(model=str(tmp_path), tokenizer="byte", frozen_dtype="int8", recompute="block")
    contenders = {OURS: _steps_of(rows, **settings)}
    contenders["floats"] = _steps_of(rows, products="float", **settings)
    race(Result("LoRA on 1.2B, frozen in int8", tokens=512), contenders, 3)


def test_validation_loss_on_gsm8k(results, tmp_path):
    result = Result("30 steps of LoRA on GSM8K")
    for name, frozen_dtype in (("as it is", None), (OURS, "int8"), ("int4", "int4")):
        config = TrainConfig(
            model=_SMOLLM2, data=machine.real_file("gsm8k/train.jsonl.gz"), lora_rank=8, steps=30,
            seq_len=512, batch_size=1, val_tokens=8192, val_every=30, sample_every=0,
            dtype=None if on_gpu() else "float32", frozen_dtype=frozen_dtype, out=tmp_path / name,
        )  # fmt: skip
        start = time.perf_counter()
        result.losses[name] = [train(config).val_losses[30]]
        result.rounds[name] = [time.perf_counter() - start]
    results.append(result)
    assert result.losses[OURS][0] <= 1.005 * result.losses["as it is"][0]
