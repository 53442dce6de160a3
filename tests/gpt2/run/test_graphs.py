"""Through the real commands, replayed graphs give the bits of plain launches.

With no GPU they run on the stand-in for CUDA, and the plain launches in the bare interpreter.
"""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from gpt2 import sample
from gpt2._model.head import Head
from tests import machine
from tests.gpt2.builders import history, run, weights_of
from tests.gpt2.parallel.jobs import run_all
from tests.internals import Model

pytestmark = [
    machine.needs_triton,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about masked lanes
    pytest.mark.usefixtures("in_an_empty_folder"),
]
_needs_the_stand_in = pytest.mark.skipif(machine.ON_GPU, reason="needs Triton's interpreter")

_STEPS = f"--kernels triton --dtype {machine.DTYPES[-1]} --self-check never --steps 3"
_STEPS += " --batch-size 1 --warmup-steps 1 --val-every 2 --val-tokens 8 --sample-every 0"
_SIZES = "--n-layer 1 --n-head 2 --n-embd 16 --context 8 --seq-len 8 --total-batch-size 16"
_RECIPE = f"{_SIZES} --data text.txt --tokenizer byte --no-hellaswag"
_LORA = "--model ./base --data pairs.jsonl --lora-rank 2 --lora-targets all --dropout 0.1 --lr 0.03"
_RUNS = {
    "llmc-124m": f"--config llmc-124m {_RECIPE}",
    "fast-124m": f"--config fast-124m {_RECIPE} --n-kv-head 1",
    "fp16": f"{_SIZES} --dtype float16 --skip-grad-z 9 --recompute block",
    "neox": f"{_SIZES} --optimizer lamb --rotary-fraction 0.5 --parallel-residual --no-tied-head",
    "lora": f"{_LORA} --seq-len 48 --steps 4 --sample-every 4 --sample-tokens 3",
    "gemma": f"{_SIZES} --architecture gemma3 --sliding-window 3 --recompute block",
    "int4": f"{_LORA} --seq-len 48 --frozen-dtype int4 --sample-every 3 --sample-tokens 3",
    "dpo": "--model ./base --data preferences.jsonl --lr 0.01 --seq-len 32 --total-batch-size 64",
}


@pytest.fixture(autouse=True)
def _inputs(in_an_empty_folder):
    Path("text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(99)))
    pairs = ({"prompt": str(n), "completion": "ab" * (n % 7 + 1)} for n in range(40))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    ranked = ({"prompt": str(n), "chosen": "a" * (n % 3 + 1), "rejected": "c"} for n in range(12))
    Path("preferences.jsonl").write_text("\n".join(map(json.dumps, ranked)))
    base = "--architecture llama --n-layer 1 --n-head 2 --n-kv-head 1 --n-embd 16 --context 48"
    assert run(f"{base} --steps 2 --sample-every 0 --out base") == 0


@contextlib.contextmanager
def _with_graphs():
    if machine.ON_GPU:
        yield
    else:
        from tests.fake_cuda import fake_cuda

        with fake_cuda(arch="interpreter") as card:
            yield
        assert "replay" in card.events


def _results(folder):
    return history(folder), weights_of(folder)


def _samples(capsys):
    printed = capsys.readouterr()
    assert "Recording a graph failed" not in printed.err
    return printed.out.split("---")[2::2]


def _assert_graphs_give_the_same_bits(flags, capsys):
    capsys.readouterr()
    assert run(f"{flags} --no-graphs --out plain", base=_STEPS) == 0
    expected = _samples(capsys), _results("plain")
    with _with_graphs():
        status = run(f"{flags} --out replayed", base=_STEPS)
    assert status == 0, capsys.readouterr().err
    np.testing.assert_equal((_samples(capsys), _results("replayed")), expected)


@pytest.mark.parametrize("name", machine.slow_but(["llmc-124m"], _RUNS))
def test_a_run_gives_the_same_bits(name, capsys):
    _assert_graphs_give_the_same_bits(_RUNS[name], capsys)


@pytest.mark.slow
def test_the_tuners_paths_give_the_same_bits(capsys):
    from kernels_triton._support import device, tile_table, tiles

    product = tile_table.product(64, 64, 32, 4, 2, TMA=int(device.current().has_descriptors))
    fused = ("linear_gelu_forward", "linear_gelu_backward", "linear_cross_entropy")
    with tiles.forced(dict.fromkeys(fused, product)):
        _assert_graphs_give_the_same_bits(_SIZES, capsys)


@pytest.mark.slow
def test_samples_are_the_same(capsys):
    flags = "--model ./base --kernels triton --dtype float16 --max-tokens 6 --num-samples 2"
    flags = [*flags.split(), "--top-k", "20", "--prompt", "1 and 1"]
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "captured", lambda model, work: work)
        assert sample.main(flags) == 0
    expected = capsys.readouterr().out
    with _with_graphs():
        assert sample.main(flags) == 0
    assert capsys.readouterr().out == expected


def _one_graph_for_any_count_of_scored_tokens(patch):
    captured = Model.captured
    patch.setattr(Model, "captured", lambda model, work, **_: captured(model, work))


def _new_memory_for_each_batch(patch):
    set_targets = Head.set_targets

    def allocating(head, targets_BT):
        head.targets_N = head.kernels.zeros((targets_BT.size,), "int32")
        set_targets(head, targets_BT)

    patch.setattr(Head, "set_targets", allocating)


@pytest.mark.slow
@_needs_the_stand_in
@pytest.mark.parametrize(
    ("plant", "name", "symptom"),
    [
        (_one_graph_for_any_count_of_scored_tokens, "lora", "Items are not equal"),
        (_new_memory_for_each_batch, "fp16", "memory that has been freed"),
    ],
)
def test_the_stand_in_shows_a_planted_fault(plant, name, symptom, monkeypatch, capsys):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        _assert_graphs_give_the_same_bits(f"{_RUNS[name]} --val-every 0 --sample-every 0", capsys)


_LAYOUTS = {
    "zero": "--zero 1 --optimizer muon --architecture qwen3 --n-kv-head 1",
    "data": "--reduce-dtype bfloat16",
    "tensor": "--tensor-parallel 2 --optimizer lamb --total-batch-size 8"
    " --architecture llama --dtype float16",
    "pipeline": "--pipeline-parallel 2 --n-layer 2",
}
# A run into a folder named "replayed..." goes on the stand-in, and prints the card's events.
_ON_THE_STAND_IN = """
from tests.fake_cuda import fake_cuda
import json
from gpt2 import train
from gpt2._model.parameters import Parameters

def main(flags, plain_main=train.main):
    if not flags[-1].startswith("replayed"):
        return plain_main(flags)
    if flags[-1] == "replayed-too-soon":
        Parameters.wait_for = lambda parameters, *modules: None
    with fake_cuda(arch="interpreter") as card:
        status = plain_main(flags)
    print(flags[-1], json.dumps(card.events), flush=True)
    return status

train.main = main
"""


@pytest.mark.slow
@_needs_the_stand_in
def test_two_ranks_give_the_same_bits():
    common = f"{_STEPS} {_SIZES} --val-every 0"
    commands = [
        f"{common} {flags} --out {kind}-{name}"
        for name, flags in _LAYOUTS.items()
        for kind in ("plain", "replayed")
    ]
    for index in (1, 5):  # the self-check on a rank's share, under ZeRO and tensor parallelism
        commands[index] = commands[index].replace("never", "once")
    too_soon = f"{common} {_LAYOUTS['zero']} --steps 2 --out replayed-too-soon"
    printed = run_all(2, *commands, too_soon, prelude=_ON_THE_STAND_IN)[0]
    assert printed.count("status 0") == len(commands) + 1, printed[-3000:]
    assert "graph" not in printed.replace("no-graphs", "")
    lines = (line.partition(" ") for line in printed.splitlines() if line.startswith("replayed"))
    events = {name.removeprefix("replayed-"): json.loads(listed) for name, _, listed in lines}

    for name in _LAYOUTS:
        np.testing.assert_equal(_results(f"replayed-{name}"), _results(f"plain-{name}"), name)
        # In the last step the host launches no kernel: it only replays, and sends messages.
        last_launch = max(i for i, event in enumerate(events[name]) if event.startswith("_"))
        assert events[name][last_launch:].count("replay") > 4, name
        assert "start sum" in events[name][last_launch:], name

    # A sum would queue behind ZeRO's gathers, so none may start while one is on its way.
    gathers_in_flight = 0
    for event in events["zero"]:
        gathers_in_flight += (event == "start gather") - (event == "wait for gather")
        assert not (event == "start sum" and gathers_in_flight)

    # The stand-in shows a forward pass that has not waited for its weights.
    assert "Step 2 was skipped: its loss or gradient is not finite" in printed
