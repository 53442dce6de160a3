"""However ranks divide a run, it is the run of one process."""

import contextlib
import functools
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from gpt2 import export, sample
from tests import machine
from tests.gpt2.builders import (
    assert_same_history,
    history,
    run,
    write_huggingface,
    write_tokenizer,
)
from tests.gpt2.parallel.jobs import run_all
from tests.internals import ModelConfig

# Five layers divide unevenly, and so do 257 tokens. The clip is active from the first step.
_RUN = "--kernels numpy --n-layer 5 --n-head 6 --n-embd 24 --context 16 --seq-len 12 --steps 6"
_RUN += " --batch-size 2 --total-batch-size 288 --val-tokens 156 --val-every 3 --sample-every 6"
_RUN += " --sample-tokens 30 --lr 0.01 --grad-clip 0.5 --eps 1e-5 --checkpoint-every 3"
_TUNING = _RUN.replace("--n-layer 5 --n-head 6 --n-embd 24 --context 16 ", "")
MODELS = {
    "gpt2": _RUN,
    "neox": f"{_RUN} --rotary-fraction 0.5 --no-tied-head --parallel-residual --gelu erf"
    " --optimizer lamb --lr 0.1",
    "muon": f"{_RUN} --optimizer muon",
    "qwen": f"{_RUN} --architecture qwen3 --n-head 12 --n-kv-head 6 --head-size 4 --mlp-width 30"
    " --biases attention --optimizer muon --ema 0.7",
    "chat": f"{_RUN} --data chats.jsonl --dropout 0.2 --freeze h.1.attn --parallel-residual"
    " --tokenizer ./terse",
    "last": f"{_RUN} --no-tied-head --freeze wte wpe h.[0-3]",  # the first stages learn nothing
    "lora": f"{_RUN} --architecture llama --n-kv-head 6 --mlp-width 30 --lora-rank 2"
    " --lora-targets all --dropout 0.1 --lr 0.03 --grad-clip 1e-3 --eps 1e-7",
    # Two new tokens, whose rows LoRA trains in the tied embedding and head.
    "rows": f"{_TUNING} --model ./base --tokenizer ./longer --data chats.jsonl --lora-rank 2"
    " --dropout 0.1 --grad-clip 1e-3 --eps 1e-7",
    "gemm": f"{_RUN} --architecture gemma3 --n-kv-head 6 --mlp-width 30 --sliding-window 5"
    " --window-pattern SSL --biases attention --dropout 0.1",
    "bf16": f"{_TUNING} --model ./base --lora-rank 2 --frozen-dtype bfloat16 --tokenizer ./terse"
    " --grad-clip 1e-3 --eps 1e-7",
    "dpo1": f"{_TUNING} --model ./base --tokenizer ./terse --data pairs.jsonl --grad-clip 0.01",
}
LAYOUTS = {
    "data": (2, ""),
    "zero": (2, "--zero 1"),
    "tensor": (2, "--tensor-parallel 2"),
    "pipeline": (2, "--pipeline-parallel 2 --recompute cheap"),
    "data3": (3, "--batch-size 8"),
    "zero3": (3, "--zero 1"),
    "tensor3": (3, "--tensor-parallel 3 --recompute block"),
    "pipeline3": (3, "--pipeline-parallel 3 --batch-size 12"),
    "all": (8, "--tensor-parallel 2 --pipeline-parallel 2 --zero 1 --recompute block"),
}
_QUICK = "gpt2"  # the model of the quick tests, which have two ranks
_USUAL = ("qwen", "lora", "dpo1")  # the others that CI has time for on more ranks
_RARE = tuple(model for model in MODELS if model not in (_QUICK, *_USUAL))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("layouts")):
        template = "{% for m in messages %}{{ m.content }}:{% endfor %}"
        (write_tokenizer(Path("terse")) / "chat_template.jinja").write_text(template)
        added = json.dumps({"10": 260, "25": 261})
        (shutil.copytree("terse", Path("longer")) / "added_tokens.json").write_text(added)
        sizes = dict(n_layer=5, n_head=6, n_embd=24, vocab_size=260, context=16)
        write_huggingface(Path("base"), model=ModelConfig(**sizes))
        pairs = [{"prompt": str(n), "completion": str(n**2 % 997)} for n in range(300)]
        Path("chats.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        ranked = [{"prompt": str(n), "chosen": str(n % 7), "rejected": "no"} for n in range(300)]
        Path("pairs.jsonl").write_text("\n".join(map(json.dumps, ranked)))
        yield folder


@pytest.fixture(scope="module")
def printed(folder):
    """Makes a model's runs on some number of ranks, when a test first asks for them.

    Gives each rank's output. Starting the ranks takes long, so several models share one start.
    """

    @functools.cache
    def run_on(size, models):
        layouts = {name: flags for name, (ranks, flags) in LAYOUTS.items() if ranks == size}
        commands = [
            f"{MODELS[model]} {flags} --out {model}-{name}"
            for model in models
            for name, flags in (layouts or {"alone": ""}).items()
        ]
        outputs = run_all(size, *commands)
        for output in outputs:
            assert re.findall(r"status (\d+)", output) == ["0"] * len(commands), output
        return outputs

    def on(size, only_quick=False, with_rare=False):
        groups = [(_QUICK,), _USUAL, _RARE][: 1 if only_quick else 3 if with_rare else 2]
        outputs = [run_on(size, models) for models in groups]
        if size > 1:
            on(1, only_quick, with_rare)
        return ["".join(parts) for parts in zip(*outputs, strict=True)]

    return on


def assert_same_checkpoint(first, second):
    folders = [max(Path(name, "checkpoints").glob("step_*")) for name in (first, second)]
    assert sorted(os.listdir(folders[0])) == sorted(os.listdir(folders[1]))
    for path in folders[0].glob("*.safetensors"):
        ours, expected = load_file(path), load_file(folders[1] / path.name)
        assert ours.keys() == expected.keys()
        for name, values in expected.items():
            error = np.abs(ours[name] - values).max()
            assert error <= 2e-3 * np.abs(values).max(), (path.name, name)


def _each_model_in_each_layout():
    for model in MODELS:
        for layout, (size, _) in LAYOUTS.items():
            marks = [pytest.mark.slow] * (model != _QUICK or size > 2)
            marks += [pytest.mark.exhaustive] * (
                size > 2 if model in _RARE else size > 4 and model != _QUICK
            )
            yield pytest.param(model, layout, marks=marks)


@pytest.mark.parametrize(("model", "layout"), list(_each_model_in_each_layout()))
def test_losses_norms_and_checkpoints_are_those_of_one_process(printed, model, layout):
    printed(LAYOUTS[layout][0], only_quick=model == _QUICK, with_rare=model in _RARE)
    clip = json.loads(Path(f"{model}-alone/settings.json").read_text())["grad_clip"]
    assert min(record.get("grad_norm", 1) for record in history(f"{model}-alone")[:3]) > clip
    assert_same_history(f"{model}-{layout}", f"{model}-alone")
    assert_same_checkpoint(f"{model}-{layout}", f"{model}-alone")


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 8])
def test_rank_0_alone_prints_and_its_samples_are_those_of_one_process(printed, size):
    def samples(output):
        return list(dict.fromkeys(re.findall(r"(?s)--- sample.*?\n---", output)))

    assert samples(printed(size)[0]) == samples(printed(1)[0]) != []
    assert {word for output in printed(size)[1:] for word in output.split()} == {"status", "0"}


def _at_step_3(source, name):
    shutil.copytree(source, name)
    shutil.rmtree(f"{name}/checkpoints/step_00000006")


@pytest.mark.slow
@pytest.mark.parametrize(
    "models", [(_QUICK, *_USUAL), pytest.param(_RARE, marks=pytest.mark.exhaustive)]
)
def test_a_run_resumes_under_any_other_layout(printed, models):
    printed(2, with_rare=models == _RARE)
    moves = {"alone": "--zero 1", "zero": "--pipeline-parallel 2", "tensor": "--tensor-parallel 1"}
    moves |= {"pipeline": "--tensor-parallel 2 --pipeline-parallel 1"}
    for model in models:
        for before in moves:
            _at_step_3(f"{model}-{before}", f"{model}-{before}-on")
            _at_step_3(f"{model}-{before}", f"{model}-{before}-back")
            assert run(f"--resume --out {model}-{before}-back", base="") == 0
    run_all(
        2, *(f"--resume --out {m}-{b}-on {flags}" for m in models for b, flags in moves.items())
    )
    for name in (
        f"{m}-{before}-{way}" for m in models for before in moves for way in ("on", "back")
    ):
        assert_same_history(name, f"{name[:4]}-alone")
        assert_same_checkpoint(name, f"{name[:4]}-alone")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2", "chat"])
def test_ranks_need_not_divide_the_rows(printed, model):
    """With one row in a step, one of the ranks has none."""
    commands = [
        f"{MODELS[model]} --batch-size 1 --total-batch-size {12 * rows} --out {model}-{rows}-rows"
        for rows in (1, 5)
    ]
    run_all(2, *commands)
    for command, rows in zip(commands, (1, 5), strict=True):
        assert run(f"{command}-alone", base="") == 0
        assert_same_history(f"{model}-{rows}-rows", f"{model}-{rows}-rows-alone")


@pytest.mark.slow
def test_gradients_may_be_summed_in_16_bits(printed):
    printed(1, only_quick=True)
    run_all(2, *(f"{_RUN} --reduce-dtype bfloat16 --zero {n} --out narrow{n}" for n in (0, 1)))
    for name in ("narrow0", "narrow1"):
        assert history(name) != history("gpt2-alone")
        assert_same_history(
            name, "gpt2-alone", tolerance=0.01
        )  # bf16 rounds to 0.4% of a norm of 2


@pytest.mark.slow
def test_the_same_layout_resumes_bit_for_bit(printed):
    printed(3)
    names = [
        f"{model}-{layout}" for model in (_QUICK, *_USUAL) for layout in ("zero3", "pipeline3")
    ]
    for name in names:
        _at_step_3(name, f"{name}-again")
    run_all(3, *(f"--resume --out {name}-again" for name in names))
    assert [history(f"{name}-again") for name in names] == list(map(history, names))


def test_one_process_samples_and_exports_what_many_trained(printed, capsys):
    printed(2, only_quick=True)
    texts = []
    for name in ("gpt2-tensor", "gpt2-alone"):
        assert export.main(["--model", name, "--out", f"{name}-hf"]) == 0
        capsys.readouterr()
        assert sample.main(["--model", name, "--kernels", "numpy", "--max-tokens", "20"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_machines_with_no_shared_folder_save_and_resume(printed, folder):
    printed(1, only_quick=True)
    homes = [folder / name for name in ("first", "second")]
    for home in homes:
        home.mkdir()
    flags = f"{MODELS['gpt2']} --pipeline-parallel 2 --decay-steps 6 --out run"
    run_all(
        2,
        f"{flags} --steps 3",
        "--resume --steps 6 --pipeline-parallel 1 --zero 1 --out run",
        folders=homes,
    )
    assert_same_history("first/run", "gpt2-alone")
    assert_same_checkpoint("first/run", "gpt2-alone")
    assert os.listdir("second") == []


@pytest.mark.slow
def test_slurms_variables_start_a_job_too(printed):
    def as_srun(rank, size, port):
        names = dict(PROCID=rank, LOCALID=rank, STEP_NUM_TASKS=size, JOB_ID=port, STEP_ID=0)
        names["STEP_NODELIST"] = "127.0.0.[1-2]"
        return {f"SLURM_{name}": str(value) for name, value in names.items()}

    printed(1, only_quick=True)
    assert "ranks      2" in run_all(2, f"{MODELS['gpt2']} --out srun", variables=as_srun)[0]
    assert_same_history("srun", "gpt2-alone")


@pytest.mark.slow
@machine.needs_triton
@pytest.mark.skipif(machine.ON_GPU, reason="needs the interpreter")
def test_the_triton_kernels_run_on_several_ranks(folder):
    flags = "--n-layer 2 --n-head 2 --n-embd 16 --context 8 --seq-len 8 --steps 2 --batch-size 1"
    flags += " --total-batch-size 16 --val-every 0 --sample-every 0 --eps 1e-5"
    assert run(f"--kernels numpy {flags} --out twins", base="") == 0
    layouts = ["--tensor-parallel 2", "--pipeline-parallel 2", "--zero 1 --dtype bfloat16"]
    run_all(2, *(f"--kernels triton {flags} {x} --out triton{n}" for n, x in enumerate(layouts)))
    assert_same_history("triton0", "twins")
    assert_same_history("triton1", "twins")
    assert_same_history("triton2", "twins", tolerance=0.03)  # one rounding of a loss near 5 in bf16
    assert run("--resume --kernels numpy --steps 3 --out triton2", base="") == 0
