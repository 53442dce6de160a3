"""Frozen matrices in 16, 8 and 4 bits."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kernels_ref
from gpt2._model import frozen_products
from gpt2._model.narrow_matrix import Grid, narrowed
from gpt2._model.spec import reader_of
from gpt2._train.optimizer import parameter_groups
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.evaluation import evaluate
from gpt2.exporting import export
from gpt2.sampling import Sampler
from tests.compare import assert_close
from tests.gpt2.builders import (
    BYTES,
    MODERN,
    ON_CPU,
    ON_TRITON,
    SMALL,
    gradients_of,
    history,
    lively_weights,
    model_on,
    random_rows,
    run,
    weights_of,
    write_huggingface,
)
from tests.gpt2.inference.builders import kite_answers
from tests.internals import ARCHITECTURES, Decoder, Lora, logits_of

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds


def _widened(values, bits):
    kernels_ref.widen(out := np.empty_like(values), *narrowed(values, Grid(bits)), bits=bits)
    return out


@pytest.mark.parametrize("bits", [8, 4])
def test_each_weight_lies_within_a_step_of_its_own_group(bits):
    values = np.random.default_rng(0).standard_normal((9, 70), np.float32)
    values[0, :32], values[1, 32:64], values[2, 64:] = 0, 1e30 * values[1, 32:64], 1e-30
    wide = _widened(values, bits)
    for columns in (slice(0, 32), slice(32, 64), slice(64, 70)):
        steps = np.abs(values[:, columns]).max(1, keepdims=True) / 2 ** (bits - 1)
        errors = np.abs(wide - values)[:, columns]
        assert (errors <= steps).all() and np.mean(errors <= 0.501 * steps) > 0.95
    assert np.array_equal(_widened(wide, bits), wide)


def test_16_bits_are_bf16():
    values = np.random.default_rng(0).standard_normal((9, 70), np.float32)
    assert np.array_equal(_widened(values, 16), values.astype(ml_dtypes.bfloat16))


_GEMMA = dataclasses.replace(MODERN, **ARCHITECTURES["gemma3"], tied_head=False, mlp_width=150)


@pytest.mark.parametrize("kind", [("numpy", "float32"), *ON_CPU, *ON_TRITON])
@pytest.mark.parametrize(
    ("config", "frozen_dtype"),
    [(dataclasses.replace(SMALL, n_embd=40, vocab_size=300), "int4"), (_GEMMA, "int8")],
    ids=["gpt2", "gemma"],
)
def test_it_is_the_model_whose_weights_are_the_rounded_ones(
    kind, config, frozen_dtype, monkeypatch
):
    monkeypatch.setattr(frozen_products, "_WIDE_ON_A_CPU", 1)  # so that most matrices come in parts
    monkeypatch.setattr(frozen_products, "_WIDE_ON_A_GPU", 1)
    targets = frozenset({"h.0.attn.c_proj", "h.1.mlp.c_proj"})
    options = dict(
        groups=parameter_groups(TrainConfig(lora_rank=2)), lora=Lora(2, 2, targets, (3,))
    )
    narrow = model_on(kind, config, frozen_dtype=frozen_dtype, **options)
    weights, rows = narrow.parameters.weights(), random_rows(2, 9)
    for matrix in narrow.parameters.narrow:
        error = np.abs(weights[matrix.whole.name] - lively_weights(matrix.whole)).mean()
        assert 0 < error < 2.0**-matrix.bits
    assert len(narrow.parameters.narrow) == 4 * config.n_layer + 2 - config.tied_head

    plain = model_on(("numpy", "float64"), config, reader_of(weights), **options)
    logits = logits_of(plain, rows)
    assert_close(logits_of(narrow, rows), logits, kind[1], slack=_DEEP)
    expected = gradients_of(plain, rows)[1]
    for name, gradient in gradients_of(narrow, rows, "block", passes=2)[1].items():
        assert_close(gradient, expected[name], kind[1], name, slack=_DEEP)
    decoder = Decoder(narrow, 2, 10)
    decoder.start(rows)
    assert_close(decoder.logits(), logits[:, -1], kind[1], slack=_DEEP)


_TUNE = "--kernels numpy --steps 6 --checkpoint-every 3 --lr 0.03 --sample-every 0"


@pytest.mark.parametrize(
    "flags",
    [
        "--model ./base --lora-rank 2 --frozen-dtype int4",
        "--model ./base --freeze wte h.0 --frozen-dtype bfloat16",
        "--n-layer 1 --n-embd 32 --lora-rank 2 --lora-targets c_attn --frozen-dtype int8",
    ],
)
def test_it_resumes_bit_for_bit_and_exports_the_weights_that_it_trained_on(flags):
    write_huggingface(Path("base"), model=BYTES)
    assert run(f"{flags} --seq-len 16 --out whole", base=_TUNE) == 0
    shutil.copytree("whole", "parts")
    shutil.rmtree("parts/checkpoints/step_00000006")
    assert run("--resume --out parts", base="") == 0
    assert history("parts") == history("whole")

    assert run(f"{flags.partition(' --frozen')[0]} --seq-len 16 --out plain", base=_TUNE) == 0
    assert history("plain") != history("whole")
    export("./parts", "exported")
    ours, plain = weights_of("exported"), weights_of("plain")
    for name in ("wte.weight", "h.0.mlp.c_fc.weight"):
        # Only bf16 holds these weights exactly.
        assert np.array_equal(ours[name], plain[name]) == ("bfloat16" in flags)
        np.testing.assert_allclose(ours[name], plain[name], atol=np.abs(plain[name]).max() / 8)


def test_scoring_with_or_without_the_flag_gives_the_loss_that_training_saw():
    write_huggingface(Path("base"), model=dataclasses.replace(BYTES, context=128))
    flags = f"--model ./base --lora-rank 2 --frozen-dtype int4 --data {kite_answers()} --out run"
    assert run(f"{flags} --val-data data.jsonl", base=_TUNE) == 0
    seen = [record["val_loss"] for record in history("run") if "val_loss" in record][-1]
    losses = [
        evaluate("./run", data="data.jsonl", kernels="numpy", frozen_dtype=x)["data"]["loss"]
        for x in ("int4", None)
    ]
    assert losses == pytest.approx([seen, seen], abs=1e-5)
    assert Sampler("./run", kernels="numpy", frozen_dtype="int8").complete("a") != [""]
    with pytest.raises(UserError, match="one of bfloat16, int8, int4"):
        Sampler("./run", frozen_dtype="nf4")


def test_a_llama_of_7b_is_planned_for_a_6_gb_card_in_int4(capsys):
    sizes = dict(hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, vocab_size=32000)
    Path("llama").mkdir()
    Path("llama/config.json").write_text(json.dumps(sizes | dict(model_type="llama")))
    flags = "--model ./llama --tokenizer byte --lora-rank 8 --lora-targets all --seq-len 512"
    flags += " --batch-size 1 --dtype bfloat16 --memory-limit 6 --dry-run"
    run(flags, base="")
    advice = re.search(r"It fits with (--frozen-dtype int4[^.]*)", "".join(capsys.readouterr()))[1]
    assert run(f"{flags} {advice}", base="") == 0
    assert 4 < float(re.search(r"memory +(\S+) GB", capsys.readouterr().out)[1]) < 6
