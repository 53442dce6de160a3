"""Llama, Qwen2 and Qwen3 against transformers."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2 import export
from gpt2._backend.choice import Backend
from gpt2.config import SampleConfig
from gpt2.errors import UserError
from gpt2.sampling import Sampler
from tests.compare import assert_close
from tests.gpt2.builders import (
    MODERN,
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    gradients_of,
    model_on,
    random_rows,
    run,
)
from tests.gpt2.peers import saved_lively, their_results
from tests.internals import Decoder, Scorer, logits_of, open_model

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds

# Of a head's eight pairs, this keeps one, blends one and slows the others.
_LLAMA3 = dict(rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0)
_LLAMA3 |= dict(high_freq_factor=2.0, original_max_position_embeddings=18)
MODELS = {
    "llama": ("llama", dict(tie_word_embeddings=True)),
    "llama3": ("llama", dict(rope_parameters=_LLAMA3, head_dim=16, num_key_value_heads=1)),
    "llama with attention's biases": ("llama", dict(attention_bias=True, num_key_value_heads=6)),
    "llama with the MLP's biases": ("llama", dict(mlp_bias=True, rms_norm_eps=0.01)),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", dict(head_dim=16)),
    "qwen3 with biases": ("qwen3", dict(head_dim=4, attention_bias=True)),
}


def _their_model(name):
    from transformers import AutoConfig

    model_type, settings = MODELS[name]
    sizes = dict(num_hidden_layers=2, num_attention_heads=6, num_key_value_heads=2, hidden_size=48)
    sizes |= dict(intermediate_size=28, vocab_size=67, max_position_embeddings=19)
    return saved_lively(AutoConfig.for_model(model_type, **sizes | settings))


def _loaded(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def _assert_matches(kind, name):
    theirs, source, rows = _their_model(name), open_model("./theirs"), random_rows(2, 9)
    logits, gradients = their_results(theirs, source.config, rows)
    model = model_on(kind, source.config, source.weights())
    assert_close(logits_of(model, rows[:, :-1]), logits, kind[1], slack=_DEEP)
    for name, gradient in gradients_of(model, rows, "cheap", passes=2)[1].items():
        assert_close(gradient, gradients[name], kind[1], name, slack=_DEEP)
    decoder = Decoder(model, 2, 9)
    decoder.start(rows[:, :8])
    decoder.feed(rows[:, 8], 8)
    assert_close(decoder.logits(), logits[:, 8], kind[1], slack=_DEEP)
    return theirs, torch.tensor(rows).long()


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_decoding_match_and_the_export_is_the_same_model(name):
    theirs, rows = _assert_matches(("numpy", "float32"), name)
    assert export.main(["--model", "./theirs", "--tokenizer", "none", "--out", "again"]) == 0
    again = _loaded("again")
    assert type(again) is type(theirs)
    assert torch.equal(again(rows).logits, theirs(rows).logits)


@pytest.mark.parametrize("kind", [*ON_CPU, ON_TRITON[0], ON_TRITON[-1]])
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_triton_kernels_match(kind, name):
    _assert_matches(kind, name)


@pytest.mark.parametrize(
    "flags",
    [
        "--architecture llama --n-kv-head 2 --rotary-scaling 4 --rotary-original-context 16",
        "--architecture llama --biases qkv --no-tied-head",
        "--architecture qwen3 --head-size 6 --mlp-width 50 --n-head 3 --optimizer muon",
        "--architecture gemma3 --sliding-window 4 --window-pattern LS --optimizer muon",
        "--architecture llama --sliding-window 4 --rotary-scaling 2 --rotary-scaling-kind yarn",
        "--architecture llama --rotary-pattern NR --sliding-window 4 --window-pattern SL",
        "--biases none --mlp-width 50",
        "--biases qkv --rotary-fraction 0.5",
    ],
)
def test_transformers_loads_what_we_trained(flags):
    from transformers import AutoTokenizer

    assert run(f"{flags} --steps 10 --lr 0.01 --out run") == 0
    assert run(f"{flags} --steps 12 --lr 0.01 --out run --resume") == 0
    assert export.main(["--model", "run", "--out", "hf"]) == 0
    source, rows = open_model("run"), random_rows(2, 15, 257)
    ours = logits_of(model_on(ON_NUMPY[1].values[0], source.config, source.weights()), rows)
    assert_close(ours, _loaded("hf")(torch.tensor(rows)).logits.detach(), "float32")
    text = "cafe\u0301  1234 東京"  # Qwen's own tokenizer would join the accent to its letter
    words = AutoTokenizer.from_pretrained("hf")
    assert words.encode(text) == list(text.encode())


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--mlp swiglu --rotary-fraction 1", "--norm layernorm"),
        ("--architecture llama --rotary-fraction 0", "learned positions"),
        ("--architecture llama --rotary-fraction 0.5", "--rotary-fraction 0.5"),
        ("--architecture llama --parallel-residual", "--parallel-residual"),
        ("--architecture llama --n-head 3 --head-size 8", "heads that do not divide"),
        ("--architecture qwen3 --biases all", "--biases all"),
        ("--architecture qwen3 --biases mlp", "--biases mlp"),
        ("--architecture qwen3 --sliding-window 4", "--sliding-window 4"),
        ("--architecture llama --branch-norms", "--branch-norms"),
        ("--architecture gemma3 --no-scaled-embedding", "--no-scaled-embedding"),
        ("--architecture gemma3 --rotary-pattern RN", "--rotary-pattern RN"),
        ("--architecture gemma3 --sliding-window 4 --rotary-scaling 2", "--rotary-scaling 2"),
        ("--norm rmsnorm", "--norm rmsnorm"),
        ("--n-kv-head 2", "--n-kv-head 2"),
        ("--qk-norm --rotary-fraction 1", "--qk-norm"),
    ],
)
def test_a_mixture_that_transformers_lacks_is_not_exported(flags, problem, capsys):
    assert run(f"{flags} --steps 1 --val-every 0 --sample-every 0 --out run") == 0
    assert export.main(["--model", "run", "--out", "hf"]) != 0
    assert f"cannot have {problem}" in capsys.readouterr().err


def _changed(name, change, dropped=()):
    _their_model(name)
    path = Path("theirs/config.json")
    stored = {key: x for key, x in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(stored | change))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type = longrope"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = dynamic"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 2}}, "lacks its low_freq_factor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = gelu"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"num_key_value_heads": 4}, "cannot share 4"),
        ("llama", {"model_type": "mixtral"}, "model_type = mixtral"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window = True"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = "),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_its_key(name, change, message):
    _changed(name, change)
    with pytest.raises(UserError, match=message):
        open_model("./theirs")


def test_the_rotary_keys_of_transformers_4_mean_the_same():
    _their_model("llama3")
    expected = open_model("./theirs").config
    scaling = {key: value for key, value in _LLAMA3.items() if key != "rope_theta"}
    _changed("llama3", {"rope_theta": 500.0, "rope_scaling": scaling}, ["rope_parameters"])
    assert open_model("./theirs").config == expected
    assert (expected.rotary_base, expected.rotary_scaling) == (500, 8)


def test_trained_weights_keep_their_architecture(capsys):
    _their_model("llama")
    assert run("--model ./theirs --architecture qwen3 --dry-run", "") != 0
    assert "--architecture cannot resize or change" in capsys.readouterr().err


@pytest.mark.slow
def test_smollm2_gives_what_transformers_gives_and_its_export_loads_there():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "HuggingFaceTB/SmolLM2-135M", "In 1969,    the capital of Japan (東京) was"
    source = open_model(name)
    rows = source.tokenizer.encode(text).astype(np.int32)[None]
    assert rows[0].tolist() == AutoTokenizer.from_pretrained(name).encode(text)
    # In fp32, transformers' gradients for this model are 3e-3 from its own in fp64.
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    logits, gradients = their_results(theirs, source.config, rows)
    model = model_on(("numpy", "float64"), source.config, source.weights())
    assert_close(logits_of(model, rows[:, :-1]), logits, "float32", slack=_DEEP)
    for key, gradient in gradients_of(model, rows)[1].items():
        assert_close(gradient, gradients[key], "float32", key, slack=_DEEP)
    in_fp32 = theirs.float()(torch.tensor(rows[:, :-1])).logits.detach()
    del model, theirs, gradients

    assert export.main(["--model", name, "--out", "hf"]) == 0
    words, again = AutoTokenizer.from_pretrained("hf"), _loaded("hf")
    np.testing.assert_array_equal(again(torch.tensor(rows[:, :-1])).logits.detach(), in_fp32)
    ids = again.generate(**words(text, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    greedy = SampleConfig(temperature=0, max_tokens=12)
    ours = Sampler(name, kernels="numpy").complete(text, greedy)
    assert ours == [words.decode(ids[0, rows.size :])]


def test_a_window_that_memory_cannot_hold_is_refused_before_it_is_scored(monkeypatch):
    model = model_on(("numpy", "float32"), dataclasses.replace(MODERN, context=8192))
    monkeypatch.setattr(Backend, "free_bytes", lambda self: 1_000_000)
    with pytest.raises(UserError, match=r"8,192 tokens needs .* lower --seq-len"):
        Scorer(model, 8192).score([([1], [2] * 8192)])
