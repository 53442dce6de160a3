"""GPT-NeoX's YAML files."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2 import train
from gpt2._cli.parser import parse_training
from gpt2._settings import values_of
from gpt2.errors import UserError
from tests import machine
from tests.gpt2.builders import read_metrics
from tests.gpt2.data.builders import (
    tokens_of,
    write_megatron,
)
from tests.internals import plan_run, scheduled_rate

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

MODEL = """
# JSON's braces, but YAML
{
  "num-layers": 2, "hidden_size": 32, "num-attention-heads": 4, "pos-emb": "rotary",
  "seq-length": 16, "max-position-embeddings": 32, "no-weight-tying": True, "rotary-pct": 0.5,
  "hidden-dropout": 0, "attention-dropout": 0.0, "gpt_j_residual": true,
  "optimizer": {"type": "Lamb", "params": {"lr": 12e-3, "betas": [0.8, 0.999], "eps": 1e-8,}},
  "min_lr": 6e-5, "train-iters": 4650, "lr-decay-style": "cosine", "warmup": 0.01,
  "train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2, "gas": 7,
  "zero_optimization": {"stage": 1, "reduce_bucket_size": 5.0e8},
  "fp16": {"enabled": true, "type": "bfloat16", "hysteresis": 2},
  "checkpoint-activations": true, "checkpoint-factor": 40, "eval-iters": 2, "split": "6,3,1",
}
"""
SITE = "data-path: ids\nsave: ckpt\nload: ckpt\nlauncher: slurm\ncheckpoint_factor: 50\n"


def _config(*flags, extra=""):
    Path("model.yml").write_text(MODEL)
    Path("site.YAML").write_text(SITE + extra)
    return parse_training(["--config", "model.yml", "site.YAML", *flags])[0]


@pytest.mark.parametrize(
    ("keys", "mlp_width", "biases"),
    [
        ("activation: swiglu\nintermediate_size: 32768\nmlp_multiple_of: 256", 11008, "mlp"),
        ("activation: swiglu\nintermediate_size: 43008\nuse_bias_in_mlp: false", 14336, "none"),
        ("activation: silu\nmlp_type: llama", 11008, "none"),
    ],
)
def test_llamas_keys_give_llamas_sizes(keys, mlp_width, biases):
    extra = "hidden_size: 4096\nnum_attention_heads: 32\nnum_kv_heads: 8\nnorm: rmsnorm\n"
    extra += f"use_bias_in_attn_linear: false\nuse_bias_in_norms: false\n{keys}"
    model = plan_run(_config(extra=extra), dry=True).architecture
    assert (model.norm, model.norm_eps, model.mlp) == ("rmsnorm", 1e-8, "swiglu")
    assert (model.mlp_dim, model.kv_heads, model.biases) == (mlp_width, 8, biases)


def test_keys_become_our_settings_and_flags_override_them(caplog):
    caplog.set_level("INFO", "gpt2")
    expected = dict(
        n_layer=5,
        n_embd=32,
        context=32,
        rotary_fraction=0.5,
        tied_head=False,
        gelu="erf",
        parallel_residual=True,
        optimizer="lamb",
        lr=0.012,
        eps=1e-8,
        beta1=0.8,
        weight_decay=0.01,
        batch_size=3,
        micro_batches=2,
        zero=1,
        dtype="bfloat16",
        recompute="block",
        seed=1234,
        checkpoint_every=50,
        data=("ids",),
        split="6,3,1",
        out="ckpt",
        resume=True,
    )
    assert values_of(_config("--n-layer", "5")).items() >= expected.items()
    assert caplog.messages == [
        "These keys have no effect here: gas, zero_optimization.reduce_bucket_size, "
        "fp16.hysteresis, launcher.",
        "Following the defaults and the cosine of GPT-NeoX before August 2023. --neox-era 2023 "
        "follows the others.",
    ]


def test_the_schedule_and_the_padded_vocabulary_are_neoxs():
    flags = ["--vocab-size", "52000", "--kernels", "numpy"]
    plan = plan_run(_config(*flags, extra="min_lr: 0\nmodel-parallel-size: 2"), dry=True)
    rates = [scheduled_rate(plan.settings, step) for step in (1, 47, 48, 2372, 4605, 4650)]
    assert rates == pytest.approx(
        [0, 0.012 * 46 / 46.5, 0.012, 0.006002, 1.184e-5, 1.184e-5], rel=1e-3
    )
    assert plan.architecture.vocab_size == 52224
    assert plan.settings.total_batch_size == 2 * 3 * 16
    assert scheduled_rate(plan_run(_config(*flags), dry=True).settings, 4650) == pytest.approx(6e-5)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("norm: scalenorm", "norm is scalenorm, and only layernorm or rmsnorm"),
        ("activation: geglu", "activation is geglu"),
        ("activation: silu", "activation is silu"),
        ("use_qk_layernorm: true", "use_qk_layernorm is True"),
        ("use_bias_in_norms: false", "use_bias_in_norms is false"),
        ("use_bias_in_mlp: false\nuse_bias_in_attn_linear: false", "only supported with rmsnorm"),
        ("hidden-dropout: 1.5", "dropout must be at least 0 and below 1"),
        ("pos-emb: alibi", "pos_emb is alibi"),
        ("attention_config: [[[gmlp], all]]", "more than global attention"),
        ("zero_optimization: {stage: 3}", "zero_optimization.stage is 3"),
        ("optimizer: {type: sm3}", "optimizer.type is sm3"),
        ("load: other", "load differs from save"),
        ("num-layerz: 3", "unknown or not supported: num_layerz"),
        ("num-layers: two", "--n-layer must be a whole number"),
        ("a: [", "site.YAML is not valid YAML.*line"),
        ("a: &x [1]\nb: *x", "alias"),
    ],
)
def test_what_would_change_the_mathematics_is_an_error(extra, message):
    with pytest.raises(UserError, match=message):
        _config(extra=extra)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    key=st.sampled_from([*re.findall(r'"([\w-]+)":', MODEL), "attention_config", "vocab-file"]),
    value=st.sampled_from(
        [None, True, -1, 0, 0.5, 1e400, 10**30, "", "1e3", [], [[1]], {"a": {"b": {}}}]
    ),
)
def test_any_value_of_any_key_gives_only_clean_errors(key, value):
    with contextlib.suppress(UserError):
        config = _config(
            "--vocab-size", "99", "--kernels", "numpy", extra=f"{key}: {json.dumps(value)}"
        )
        assert 0 <= scheduled_rate(plan_run(config, dry=True).settings, 2) < float("inf")


def test_a_later_neox_has_its_own_cosine_and_defaults():
    later = "train-iters: 320000\nmin_lr: 1.2e-3\nhidden-dropout: null\n"
    flags = ["--kernels", "numpy"]
    for era, extra in (([], "rope_fusion: false"), (["--neox-era", "2023"], "")):
        plan = plan_run(_config(*flags, *era, extra=later + extra), dry=True)
        rates = [
            scheduled_rate(plan.settings, step + 1) / 20 for step in (0, 1600, 256_000, 320_000)
        ]
        assert rates == pytest.approx([0, 3e-4, 1.126e-4, 6e-5], rel=1e-3)
        assert plan.settings.weight_decay == 0.1
        assert plan.additions.dropout == 0
    earlier = _config("--neox-era", "2022", extra=later + "rope_fusion: false")
    assert (earlier.dropout, earlier.attention_dropout) == (0.1, 0)


def test_weighted_paths_become_a_mix():
    paths = "data-path: null\ntrain-data-paths: [a, b]\n"
    assert _config(extra=paths + "train-data-weights: [3, 1.5]").data_weights == (3, 1.5)
    assert _config(extra=paths).data_weights == (1, 1)
    assert _config("--data", "c", extra=paths).data_weights == ()


@pytest.mark.parametrize(
    ("name", "count"),
    [("125M", "162,322,944"), ("19M", "70,426,624"), ("pythia-160m", "162,322,944")],
)
def test_eleutherais_own_files_open(capsys, name, count):
    path = str(machine.real_file(f"neox/{name}.yml"))
    assert train.main(["--config", path, "--dry-run", "--kernels", "numpy"]) == 0
    assert f"{count} parameters" in capsys.readouterr().out


def test_one_command_line_trains_and_is_then_requeued():
    write_megatron("ids")
    _config()
    command = "--config model.yml site.YAML --kernels numpy --tokenizer byte --steps".split()
    assert train.main([*command, "2"]) == train.main([*command, "4"]) == 0
    assert list(read_metrics(Path("ckpt"), "lr").values()) == pytest.approx(
        [0.012 * n / 46.5 for n in range(4)]
    )
    assert json.loads(Path("ckpt/settings.json").read_text())["vocab_size"] == 384


@pytest.mark.parametrize(("name", "count"), [("mat", "1,442,608,032"), ("m", "13,120,358,400")])
def test_forges_own_files_give_its_parameter_counts(capsys, name, count):
    files = [str(machine.real_file(f"forge/{each}.yml")) for each in (f"forge-{name}", "frontier")]
    assert (
        train.main(["--config", *files, "--vocab-size", "52000", "--dry-run", "--kernels", "numpy"])
        == 0
    )
    assert f"{count} parameters" in capsys.readouterr().out


@pytest.mark.slow
def test_forge_mat_shrunk_by_flags_trains_on_a_dataset_that_forge_wrote():
    files = [str(machine.real_file(f"forge/{name}.yml")) for name in ("forge-mat", "frontier")]
    data = machine.real_file("megatron/shakespeare_text_document")
    tokens = tokens_of(data, vocab_size=50257)
    assert (len(tokens), tokens[:3]) == (32760, [5962, 22307, 25])
    flags = (
        "--n-layer 1 --n-head 1 --n-embd 86 --seq-len 32 --batch-size 4 --steps 30 --warmup-steps 3"
    )
    flags += " --lr 0.1 --kernels numpy --tokenizer byte --vocab-size 50257 --val-steps 2 --data"
    assert train.main(["--config", *files, *flags.split(), str(data)]) == 0
    losses = read_metrics(Path("checkpoints"), "val_loss")
    assert losses[30] < losses[0] - 1


def test_a_deeply_nested_file_is_refused_at_its_twentieth_level():
    with pytest.raises(UserError, match="nested past the limit of 20 levels"):
        _config(extra="a: " + "[" * 50_000)
