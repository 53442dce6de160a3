"""GGUF files as `--model`: every family, every quantised type, and files that are not whole."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import kernels_ref
from gpt2._model.narrow_matrix import Grid, narrowed
from gpt2._model.parameters import FROZEN
from gpt2.errors import UserError
from gpt2.evaluation import evaluate
from gpt2.exporting import export
from tests.compare import assert_close
from tests.gpt2.builders import ON_CPU, history, model_on, random_rows, run
from tests.gpt2.formats.builders import logits_of, logits_of_source, open_model
from tests.gpt2.formats.test_gguf import _TEXT, MODELS, _saved
from tests.gpt2.inference.builders import kite_answers, saved_llama

gguf = pytest.importorskip("gguf")
gguf_reading = pytest.importorskip("gpt2._formats.gguf_reading")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("name", MODELS)
def test_an_export_opens_as_the_same_model(name):
    changes = dict(rotary_original_context=16) if name == "llama3" else {}
    model, rows = _saved(MODELS[name] | changes), random_rows(2, 25)
    export("./model", "model.gguf")
    source = open_model(str(Path("model.gguf").rename("sha256-0123")))  # as Ollama names it
    assert_close(logits_of_source(source, rows), logits_of(model, rows), "float32", slack=4)
    assert source.tokenizer.encode(_TEXT).tolist() == list(_TEXT.encode())


def _random_blocks(name, rng):
    """Any bytes are a block, but for scales that are not finite. Half of them use few codes."""
    kind = gguf.GGMLQuantizationType[name]
    raw = rng.integers(
        0,
        256,
        (400, 256 // gguf.GGML_QUANT_SIZES[kind][0] * gguf.GGML_QUANT_SIZES[kind][1]),
        np.uint8,
    )
    raw[::2] &= 0x37
    with np.errstate(all="ignore"):
        values = gguf.dequantize(raw, kind)
    return values[np.isfinite(values).all(1)]


@pytest.mark.parametrize("name", gguf_reading._GRIDS)
@pytest.mark.parametrize("is_beside_others", [False, True])
def test_a_grid_holds_the_values_of_its_type(name, is_beside_others):
    values, grid = _random_blocks(name, np.random.default_rng(0)), gguf_reading._GRIDS[name]
    grid = Grid(max(grid.bits, 6), 16, True) if is_beside_others else grid
    stored = narrowed(values, grid._replace(is_exact=True))
    kernels_ref.widen(wide := np.empty_like(values), *stored, bits=grid.bits)
    largest = np.abs(values.reshape(-1, 32)).max(1, keepdims=True)
    assert len(values) > 200 and (np.abs(wide - values).reshape(-1, 32) <= 1e-4 * largest).all()


@pytest.mark.parametrize("kind", [("numpy", "float32"), ON_CPU[0]])
def test_lora_trains_on_the_files_own_values_and_its_export_scores_as_the_run(kind, capsys):
    saved_llama()
    export("./model", "base.gguf", dtype="q4_0")
    flags = f"--kernels {kind[0]} --dtype float32 --model base.gguf --lora-rank 4 --lr 0.01"
    flags += f" --data {kite_answers()} --val-data data.jsonl --sample-every 0"
    assert run("--steps 4 --out run", flags) == 0
    assert "as the file has them" in capsys.readouterr().err
    assert run("--steps 14 --resume --out run", "") == 0
    assert "as the file has them" in capsys.readouterr().err
    export("./run", "tuned.gguf")
    losses = [x["val_loss"] for x in history("run") if "val_loss" in x]
    for model, loss in (("base.gguf", losses[0]), ("tuned.gguf", losses[-1])):
        scores = evaluate(model, data="data.jsonl", kernels="numpy")["data"]
        assert scores["loss"] == pytest.approx(loss, rel=1e-5)
    assert losses[-1] < losses[0] / 2


def _with_key(key, value):
    writer = gguf.GGUFWriter("model.gguf", "llama" if key != "general.architecture" else value)
    if key == "tensor":
        writer.add_tensor(value, np.zeros(4, np.float32))
    elif key != "general.architecture":
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return Path("model.gguf").read_bytes()


def _with_count(whole, after, skipped):
    at = whole.index(after) + len(after) + skipped
    return whole[:at] + struct.pack("<Q", 2**60) + whole[at + 8 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole[:-100], "cut short"),
        (lambda whole: whole[:500], "cut short"),
        (lambda whole: b"", "not a little-endian GGUF"),
        (lambda whole: b"<!DOCTYPE html>" * 9, "not a little-endian GGUF"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda whole: _with_count(whole, b"GGUF", 4), "claims 1,152,921,504,606,846,976 entries"),
        (lambda whole: _with_count(whole, b"ggml.tokens", 8), "claims a list of 1,152,921"),
        (lambda whole: _with_count(whole, b"token_embd.weight", 4), "cut short|damaged"),
        (lambda whole: whole.replace(b"blk.1.ffn_up", b"blk.7.ffn_up"), "lacks the tensor blk.1"),
        (lambda whole: _with_key("split.count", 3), "llama-gguf-split --merge"),
        (lambda whole: _with_key("general.type", "adapter"), "of the type adapter"),
        (lambda whole: _with_key("general.architecture", "bert"), "holds a bert; only"),
        (lambda whole: _with_key("tensor", "blk.0.ssm_a"), "has Mamba layers"),
        (lambda whole: _with_key("tensor", "blk.0.ffn_up_exps.weight"), "has experts"),
    ],
)
def test_a_file_that_is_no_whole_model_is_refused_by_its_cause(change, message):
    _saved(MODELS["llama"])
    (path, _) = export("./model", "model.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        open_model("model.gguf")


def test_a_damaged_header_opens_or_is_refused_and_never_crashes():
    _saved(MODELS["gemma3 with other layers"])
    whole, rng = export("./model", "model.gguf")[0].read_bytes(), np.random.default_rng(0)
    refused = 0
    for number in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(whole.index(b"tokenizer.ggml.tokens"))] = rng.choice([0, 4, 6, 7, 255])
        Path(f"{number}.gguf").write_bytes(damaged)
        try:
            open_model(f"{number}.gguf").tokenizer.files()
        except UserError:
            refused += 1
    assert refused > 50


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
def test_smollm2_in_each_of_llama_cpps_types_has_transformers_loss():
    from transformers import AutoModelForCausalLM

    original = open_model(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    export(name, "whole.gguf", dtype="float16")
    ids = original.tokenizer.encode(text := Path(__file__).read_text()[:600])[None].astype(int)
    for kind in ("Q4_0", "Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q2_K", "Q3_K_M", "Q4_1", "IQ4_XS"):
        subprocess.run(
            ["llama-quantize", "whole.gguf", f"{kind}.gguf", kind], check=True, capture_output=True
        )
        source = open_model(f"{kind}.gguf")
        assert source.tokenizer.encode(text).tolist() == ids[0].tolist()
        model = model_on(
            ("numpy", "float32"), source.config, source.weights(), [FROZEN], grids=source.grids
        )
        ours = torch.nn.functional.cross_entropy(
            torch.tensor(logits_of(model, ids)[0, :-1]), torch.tensor(ids[0, 1:])
        )
        theirs = AutoModelForCausalLM.from_pretrained(
            ".", gguf_file=f"{kind}.gguf", dtype=torch.float32
        )
        expected = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
        arrays = [x for matrix in model.parameters.narrow for x in matrix.stored(slice(None))]
        size = sum(x.nbytes for x in arrays if x is not None) / Path(f"{kind}.gguf").stat().st_size
        print(kind, ours.item(), expected, size)
        assert ours.item() == pytest.approx(expected, rel=1e-4)
        assert len(model.parameters.narrow) == 1 + 4 * 30
        assert size <= 1.4 or kind not in ("Q4_0", "Q4_K_M", "Q8_0")
