"""`python -m gpt2.export`: what it writes opens in transformers, and is what llm.c writes."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2 import export
from gpt2.evaluation import evaluate
from tests import machine
from tests.gpt2.builders import (
    BYTES,
    llmc_header,
    read_metrics,
    run,
    weights_of,
    write_huggingface,
    write_llmc,
    write_tokenizer,
)
from tests.gpt2.data.builders import write
from tests.gpt2.formats.builders import logits_of_source, open_model
from tests.gpt2.tokenizer.builders import open_tokenizer
from tests.internals import huggingface

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
TEXT = "the café's 東京\n  then"


def _export(flags):
    return export.main(flags.split())


def _assert_transformers_agrees(model, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = open_model(model)
    ids, words = source.tokenizer.encode(TEXT).tolist(), AutoTokenizer.from_pretrained(folder)
    assert words.encode(TEXT) == ids
    assert words.eos_token_id == source.tokenizer.end_of_text
    ours = logits_of_source(source, np.array([ids]))
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    expected = theirs(torch.tensor([ids])).logits.detach().numpy()
    assert np.linalg.norm(ours - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokenizer", ["byte", "words", "saved"])
def test_transformers_loads_a_run_and_gives_our_tokens_and_logits(tokenizer):
    from transformers import GPT2Tokenizer

    GPT2Tokenizer.from_pretrained(write_tokenizer(Path("words"))).save_pretrained("saved")
    run(f"--steps 20 --lr 0.03 --context 64 --seq-len 64 --tokenizer {tokenizer} --out run")
    assert _export("--model run --out hf") == 0
    _assert_transformers_agrees("run", "hf")
    np.testing.assert_equal(weights_of("hf"), weights_of("run"))
    tokenizers = open_model("hf").tokenizer, open_tokenizer(tokenizer)
    np.testing.assert_equal(*(each.encode(f"{TEXT}<|endoftext|>") for each in tokenizers))


@pytest.mark.slow
def test_transformers_loads_gpt2_after_a_trip_through_llmcs_format():
    assert _export("--model gpt2 --out gpt2.bin") == _export("--model gpt2.bin --out hf") == 0
    assert Path("gpt2.bin").stat().st_size == 497_904_640
    _assert_transformers_agrees("gpt2", "hf")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_large_model_is_written_in_shards(monkeypatch, dtype):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(huggingface, "_SHARD_BYTES", 10_000)
    write_llmc(Path("model.bin"), model=BYTES)
    Path("hf").mkdir()
    assert _export(f"--model model.bin --out hf --dtype {dtype}") == 0
    assert len(list(Path("hf").glob("model-*"))) > 3
    np.testing.assert_equal(weights_of("hf"), weights_of("model.bin"))
    theirs = AutoModelForCausalLM.from_pretrained("hf").lm_head.weight.detach()
    assert theirs.dtype == getattr(torch, dtype)
    np.testing.assert_equal(theirs.float().numpy(), weights_of("model.bin")["wte.weight"])


@pytest.mark.parametrize(("dtype", "version"), [("float32", 3), ("bfloat16", 5)])
def test_llmcs_files_have_its_layout(dtype, version):
    write_huggingface(Path("hf"), model=BYTES)
    assert _export(f"--model hf --format llmc --dtype {dtype} --out out/model") == 0
    expected = write_llmc(Path("expected"), version, BYTES)
    assert Path("out/model").read_bytes() == expected.read_bytes()
    tokens = b"".join(bytes([1, byte]) for byte in range(256)) + b"\x0d<|endoftext|>"
    assert (
        Path("out/gpt2_tokenizer.bin").read_bytes() == llmc_header(20240328, 2, 257, 256) + tokens
    )


@pytest.mark.parametrize(("name", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16")])
def test_files_that_llmc_wrote_come_back_byte_for_byte(name, dtype):
    original = machine.real_file(f"llmc/tiny_{name}.bin")
    assert _export(f"--model {original} --dtype {dtype} --tokenizer none --out hf") == 0
    for index, model in enumerate([original, "hf"]):
        assert _export(f"--model {model} --dtype {dtype} --tokenizer none --out {index}.bin") == 0
        assert Path(f"{index}.bin").read_bytes() == original.read_bytes()


def test_bfloat16_is_rounded_as_torch_rounds():
    run("--steps 1 --val-every 0 --context 16 --out run")
    _export("--model run --dtype bfloat16 --out model.bin")
    for name, values in weights_of("run").items():
        expected = torch.tensor(values).bfloat16().float().numpy()
        np.testing.assert_equal(weights_of("model.bin")[name], expected)


def test_another_models_tokenizer_file_is_left_alone():
    Path("gpt2_tokenizer.bin").write_bytes(b"mine")
    assert _export("--model tiny --out a.bin") == 0
    assert sorted(os.listdir()) == ["a.bin", "a_tokenizer_1.bin", "gpt2_tokenizer.bin"]
    assert Path("gpt2_tokenizer.bin").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model small.bin --out small.bin", "small.bin already exists"),
        ("--model tiny --out eps", "eps already exists"),
        ("--model tiny --out a.bin --dtype float16", "llm.c has no float16"),
        ("--model eps --out a.bin", "this model has --norm-eps 1e-06"),
        ("--model small.bin --tokenizer byte --out a", "257 tokens.*--tokenizer none"),
        ("--model huge.bin --dtype float16 --out a", "too large for float16"),
        ("--model nowhere --out a", "--model nowhere is not"),
        ("--model tiny --out small.bin/a", "cannot write"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(capsys, flags, message):
    write_llmc(Path("small.bin"))
    write_huggingface(Path("eps"), model=BYTES, layer_norm_epsilon=1e-6)
    raw = write_llmc(Path("huge.bin"), model=BYTES).read_bytes()
    Path("huge.bin").write_bytes(raw[:-4] + np.float32(1e6).tobytes())
    before = sorted(os.listdir())
    assert _export(flags) == 2
    assert re.search(message, capsys.readouterr().err)
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("flags", ["", "--architecture llama --biases qkv --new-tokenizer 300"])
def test_an_export_has_only_the_trained_positions_and_keeps_our_ids(flags):
    from transformers import AutoConfig, AutoTokenizer

    assert run(f"--steps 1 {flags} --out run") == _export("--model run --out hf") == 0
    words, text = AutoTokenizer.from_pretrained("hf"), "In 1999 (2024):\n\nthe otter"
    assert AutoConfig.from_pretrained("hf").max_position_embeddings == words.model_max_length == 16
    assert words.encode(text) == open_model("./run").tokenizer.encode(text).tolist()
    scores = [evaluate(Path(name), data=write("a.txt", TEXT)) for name in ("run", "hf")]
    assert scores[0]["data"] == pytest.approx(scores[1]["data"])


@pytest.mark.parametrize("flags", ["--lora-rank 2", "--freeze h.0 wte"])
def test_a_run_on_a_rounded_base_and_its_export_score_as_the_run_did(flags):
    write("a.txt", TEXT * 30)
    base = f"--model {write_huggingface(Path('model'), model=BYTES)} --kernels numpy --seq-len 16"
    data = "--data a.txt --val-data a.txt --steps 5 --lr 0.01"
    assert run(f"{data} {flags} --frozen-dtype int4 --out run", base=base) == 0
    assert _export("--model run --out hf") == 0
    reported = read_metrics(Path("run"), "val_loss")[5]
    for name in ("run", "hf"):
        loss = evaluate(Path(name), data="a.txt", seq_len=16)["data"]["loss"]
        assert loss == pytest.approx(reported, rel=1e-5)
    assert _export("--model run --format peft --out peft") == 2
