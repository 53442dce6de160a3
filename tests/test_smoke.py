"""The main jobs as a user starts them, with which `perf/gpu_check.sh` begins.

A fallback counts as a failure. With no GPU they are rehearsed on the stand-in for CUDA, at toy
sizes, so that a rare run on a card does not fail on a slip here.
"""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2 import sample
from tests import machine
from tests.gpt2.builders import read_metrics, run, write_shard

pytestmark = [
    pytest.mark.slow,
    machine.needs_triton,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about masked lanes
    pytest.mark.usefixtures("in_an_empty_folder", "empty_cache"),
]
_TOY = "--n-layer 1 --n-head 1 --n-embd 16 --context 8 --seq-len 8 --batch-size 2 --steps 3"
_TOY += " --total-batch-size 16 --val-tokens 8 --sample-tokens 2 --lr 0.01 --self-check never"


@contextlib.contextmanager
def _on_the_card(capsys):
    if machine.ON_GPU:
        yield
    else:
        from tests.fake_cuda import fake_cuda

        with fake_cuda():
            yield
    printed = capsys.readouterr()
    print(printed.err, printed.out)  # for the log
    assert not re.search("portable|graph|on the CPU", printed.err)


def _losses(flags, out):
    assert run(f"{flags} --out {out}", base="") == 0
    return np.array(list(read_metrics(Path(out), "loss").values()))


def test_the_default_command_learns(capsys):
    with _on_the_card(capsys):
        losses = _losses(f"--kernels triton {'' if machine.ON_GPU else _TOY}", "run")
    assert losses[-1] < (2.7 if machine.ON_GPU else losses[0])  # from 5.5


@pytest.mark.parametrize("recipe", ["llmc-124m", "fast-124m", "fast-cpu", "nanogpt-cpu"])
def test_twenty_steps_of_a_recipe_learn(recipe, capsys):
    """The data is a short cycle of ids, since the card may have no network."""
    is_large = machine.ON_GPU and recipe.endswith("124m")
    cycle = np.arange(997) * 50 if is_large else np.arange(5)
    flags = f"--config {recipe} --data {write_shard(Path('ids.bin'), np.resize(cycle, 2_000_000))}"
    flags += " --steps 20 --warmup-steps 2 --no-hellaswag --sample-every 0 --val-tokens 4096"
    if is_large:  # other jobs share the card
        share = max(torch.cuda.mem_get_info()[1] / 4e9, 3.5)
        flags += f" --total-batch-size 65536 --memory-limit {share}"
    if not machine.ON_GPU:
        flags += f" {_TOY} --vocab-size 257 --val-every 0"
    with _on_the_card(capsys):
        losses = _losses(flags, "run")
    assert losses[-1] < losses[0] - (1 if machine.ON_GPU else 0)


@pytest.fixture
def llama():
    """Two layers whose heads have size 64 and share their keys, as Llama 3's do."""
    sizes = "--n-layer 2 --n-head 8 --n-kv-head 2 --n-embd 512 --context 512"
    if not machine.ON_GPU:
        sizes = "--n-layer 1 --n-head 2 --n-kv-head 1 --n-embd 16 --context 48"
    flags = f"--architecture llama {sizes} --init-std 0.05 --steps 1 --lr 0 --batch-size 1"
    _losses(f"{flags} --kernels numpy --val-every 0 --sample-every 0", "llama")
    return "./llama"


def test_packed_lora_in_16_bits_follows_numpy(llama, capsys):
    pairs = ({"prompt": str(n), "completion": "ab" * (n % 7 + 1)} for n in range(400))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = f"--model {llama} --data pairs.jsonl --lora-rank 8 --lora-targets all --dropout 0.1"
    flags += " --lr 0.003 --val-every 0 --sample-every 0"
    if machine.ON_GPU:
        flags += " --steps 8 --batch-size 2 --seq-len 512"
    else:
        flags += " --steps 3 --batch-size 1 --seq-len 48"
    expected = _losses(f"{flags} --kernels numpy", "numpy")
    with _on_the_card(capsys):
        losses = _losses(f"{flags} --require-gpu", "triton")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=0.02)
    assert expected[-1] < expected[0] - (0.2 if machine.ON_GPU else 0.02)


def test_sampling_writes_numpys_text(llama, capsys):
    def text(flags):
        length = 40 if machine.ON_GPU else 4
        flags += f" --model {llama} --prompt Nothing --max-tokens {length} --num-samples 2"
        capsys.readouterr()
        assert sample.main(f"{flags} --no-stop-at-end".split()) == 0
        return capsys.readouterr()

    expected = text("--kernels numpy").out
    with _on_the_card(capsys):
        exact, rounded = text("--require-gpu --dtype float32"), text("--require-gpu")
    assert exact.out == expected
    assert rounded.out.count("Nothing") == 2
    assert "graph" not in exact.err + rounded.err
