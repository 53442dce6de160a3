"""Our users' jobs on emulated cards, through the real commands. Their losses follow NumPy's.

Each takes the card's own type and tiles, passes the self-check, and replays graphs.
"""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gpt2 import export
from gpt2.evaluation import evaluate
from tests import machine
from tests.compare import TOLERANCE
from tests.gpt2.builders import read_metrics, run, weights_of
from tests.gpt2.parallel.jobs import Job

pytestmark = [
    pytest.mark.slow,
    machine.needs_emulator,
    pytest.mark.usefixtures("in_an_empty_folder", "empty_cache"),
]
_SMALL = "--n-layer 2 --n-head 2 --n-embd 32 --context 32 --seq-len 32 --batch-size 2"
_SMALL += " --data text.txt --tokenizer byte --steps 10 --warmup-steps 1"


@pytest.fixture(autouse=True)
def _text(in_an_empty_folder):
    text = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(150))
    if os.environ.get("GPT2_TEST_DATA"):
        text = machine.real_file("tinyshakespeare.txt").read_text()[:3000]
    Path("text.txt").write_text(text)


def _on(target, command, ranks=1, prelude=None):
    """What rank 0 printed, and the worst exit status."""
    start = ["-m", "tests.emulated_gpu"]
    if prelude:
        start = ["-c", f"{prelude}\nrunpy.run_module('tests.emulated_gpu', run_name='__main__')"]
    alone = {} if ranks > 1 else {"variables": lambda *_: {"TRITON_INTERPRET": "0"}}
    with Job(ranks, [*start, target, *command.split()], **alone) as job:
        status = max(job.statuses(seconds=900), key=abs)
        return job.printed(), status


def _assert_follows_numpy(target, flags, dtype, ranks=1, layout=""):
    printed, status = _on(target, f"gpt2.train {flags} {layout} --kernels triton --out card", ranks)
    assert status == 0, printed
    assert f"triton on emulated {target}, in {dtype}" in printed
    assert "Checking the kernels" in printed
    assert not re.search("portable|graph|on the CPU|skipped|overflowed", printed), printed

    assert run(f"{flags} --kernels numpy --dtype float32 --out numpy", base="") == 0
    for key in ("loss", "val_loss"):
        losses, expected = (list(read_metrics(Path(x), key).values()) for x in ("card", "numpy"))
        np.testing.assert_allclose(losses, expected, rtol=TOLERANCE[dtype])
        assert losses[-1] < 0.9 * losses[0]
    assert weights_of("card").keys() == weights_of("numpy").keys()
    return printed


@pytest.mark.parametrize("target", ["gfx90a", "sm_89"])
def test_a_small_model_trains_saves_and_samples(target):
    printed = _assert_follows_numpy(target, f"{_SMALL} --lr 0.01 --sample-tokens 8", "bfloat16")
    assert "--- sample at step 10 ---" in printed
    printed, status = _on(target, "gpt2.sample --model card --prompt First --max-tokens 8")
    assert status == 0 and re.search("^First.", printed, re.MULTILINE | re.DOTALL), printed


def test_a_small_forge_on_two_mi250x():
    """Each card shows as two GPUs. A card's two divide the model, and the cards ZeRO's state."""
    flags = f"--model forge-s {_SMALL} --vocab-size 257 --total-batch-size 128 --dtype float16"
    flags += " --lr 0.3 --zero 1 --sample-every 0"
    _assert_follows_numpy("gfx90a", flags, "float16", ranks=4, layout="--tensor-parallel 2")


def test_packed_lora_on_an_int8_llama_on_an_rx_7900():
    base = "--architecture llama --n-head 2 --n-kv-head 1 --n-embd 32 --context 64 --init-std 0.2"
    assert run(f"{base} --steps 1 --lr 0 --sample-every 0 --out llama") == 0
    pairs = ({"prompt": str(n), "completion": "ab" * (n % 3 + 1)} for n in range(60))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = "--model ./llama --data pairs.jsonl --lora-rank 4 --lora-targets all --lr 0.01"
    flags += " --frozen-dtype int8 --seq-len 64 --batch-size 2 --steps 8 --sample-every 0"
    printed = _assert_follows_numpy("gfx1100", flags, "bfloat16")
    assert "packed" in printed


_WITHOUT_A_BARRIER = """
import runpy
from kernels_triton.rotary import _rotary
kernel = _rotary.fn
kernel._unsafe_update_src(kernel.src.replace("tl.debug_barrier()", "pass"))
"""


def test_a_race_stops_the_run_and_names_its_kernel_and_both_lines():
    command = f"gpt2.train {_SMALL} --rotary-fraction 1 --self-check never"
    printed, status = _on("sm_89", command, prelude=_WITHOUT_A_BARRIER)
    assert status == 1
    assert "_rotary met a race" in printed and "Traceback" not in printed
    assert re.search(r"rotary.py:\d+: .*tl.load\(first", printed)
    assert re.search(r"rotary.py:\d+: tl.store\(first", printed)


def test_a_gemma_on_a_t4_computes_in_fp32():
    """Its stream passes 65,504, as that of the real Gemma 3 does."""
    sizes = "--architecture gemma3 --n-layer 1 --n-head 2 --context 16 --data text.txt"
    assert run(f"{sizes} --steps 1 --lr 0 --sample-every 0 --out gemma") == 0
    assert export.main("--model gemma --out large".split()) == 0
    tensors = load_file("large/model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] *= 100  # or the norm's epsilon would shrink it
    tensors["model.layers.0.post_feedforward_layernorm.weight"][:] = 50_000
    save_file(tensors, "large/model.safetensors")

    command = "gpt2.evaluate --model ./large --data text.txt --limit 2"
    printed, status = _on("sm_75", f"{command} --json t4.json")
    assert status == 0, printed
    expected = evaluate("./large", data=["text.txt"], limit=2, kernels="numpy")["data"]["loss"]
    assert json.loads(Path("t4.json").read_text())["data"]["loss"] == pytest.approx(expected, 1e-5)
    printed, status = _on("sm_75", f"{command} --dtype float16")
    assert status and "pass --dtype float32" in printed
    printed, status = _on("sm_75", "gpt2.train --model ./large --data text.txt --dry-run")
    assert "emulated sm_75, in float32" in printed
