"""GPT-NeoX's options against transformers, and LAMB against a plain implementation."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2 import export
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError
from gpt2.sampling import Sampler
from tests import machine, oracle
from tests.compare import assert_close
from tests.gpt2.builders import (
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    gradients_of,
    model_on,
    random_rows,
    run,
    step_of,
    take_step,
    weights_of,
    write_shard,
)
from tests.gpt2.parallel.jobs import run_all
from tests.gpt2.peers import saved_lively, their_results
from tests.internals import (
    PRESETS,
    Decoder,
    ModelConfig,
    ParameterGroup,
    logits_of,
    open_model,
    parameter_count,
    random_weights,
    specs,
)

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds
FORGE = dict(hidden_size=172, use_parallel_residual=False, rotary_pct=1.0, hidden_act="gelu_new")
PYTHIA = dict(hidden_size=32, use_parallel_residual=True, rotary_pct=0.25, rotary_emb_base=500)


def _their_model(**settings):
    """Saved in the folder `theirs`. Every bias matters, and every weight is exact in 16 bits."""
    from transformers import GPTNeoXConfig

    config = GPTNeoXConfig(
        num_hidden_layers=2, num_attention_heads=2, vocab_size=67, max_position_embeddings=19,
        **{"intermediate_size": 4 * settings["hidden_size"]} | settings,
    )  # fmt: skip
    return saved_lively(config)


@pytest.mark.parametrize("kind", [ON_NUMPY[1], *ON_CPU, ON_TRITON[0], ON_TRITON[-1]])
@pytest.mark.parametrize(
    "settings",
    [FORGE, PYTHIA, PYTHIA | dict(attention_bias=False, intermediate_size=50)],
    ids=["forge", "pythia", "other"],
)
def test_logits_gradients_and_decoding_match_transformers(kind, settings):
    theirs, source, rows = _their_model(**settings), open_model("./theirs"), random_rows(2, 9)
    logits, gradients = their_results(theirs, source.config, rows)
    model = model_on(kind, source.config, source.weights())
    for name, gradient in gradients_of(model, rows, "block", passes=2)[1].items():
        assert_close(gradient, gradients[name], kind[1], name, slack=_DEEP)
    decoder = Decoder(model, 2, 9)
    decoder.start(rows[:, :8])
    decoder.feed(rows[:, 8], 8)
    assert_close(decoder.logits(), logits[:, 8], kind[1], slack=_DEEP)


@pytest.mark.parametrize(("tied", "recompute"), [(True, "none"), (False, "cheap")])
def test_a_tied_or_untied_head_goes_with_either_residual(tied, recompute):
    theirs = _their_model(**PYTHIA, tie_word_embeddings=tied)
    source, rows = open_model("./theirs"), random_rows(2, 9)
    model = model_on(("numpy", "float32"), source.config, source.weights())
    gradients_of(model, random_rows(2, 9, seed=5))  # of which no trace may stay
    ours = gradients_of(model, rows, recompute)[1]
    for name, gradient in their_results(theirs, source.config, rows)[1].items():
        assert_close(ours[name], gradient, "float32", name, slack=_DEEP)


@pytest.mark.parametrize(
    "flags",
    [
        "--rotary-fraction 1 --no-tied-head",
        "--rotary-fraction 0.5 --rotary-base 300 --parallel-residual --gelu erf",
        "--no-tied-head --gelu erf",
    ],
)
def test_transformers_loads_what_we_trained(flags):
    from transformers import AutoModelForCausalLM

    assert run(f"{flags} --steps 15 --lr 0.03 --context 16 --out run") == 0
    assert export.main(["--model", "run", "--out", "hf"]) == 0
    theirs, report = AutoModelForCausalLM.from_pretrained("hf", output_loading_info=True)
    source, rows = open_model("run"), random_rows(2, 16, 257)
    ours = logits_of(model_on(("numpy", "float32"), source.config, source.weights()), rows[:, :-1])
    assert not any(report.values()) and open_model("hf").config == source.config
    assert_close(ours, theirs(torch.tensor(rows[:, :-1])).logits.detach(), "float32")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type = yarn"),
        ({"hidden_act": "silu"}, "only GELU"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(change, message):
    _their_model(**PYTHIA)
    path = Path("theirs/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        open_model("./theirs")


@pytest.mark.slow
def test_pythia_gives_what_transformers_gives_and_its_export_loads_there():
    """Pythia magnifies rounding, so the yardstick is transformers' own fp32 against its fp64."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = (
        "EleutherAI/pythia-14m",
        "The capital of France is Paris, and    that of Japan is 東京.",
    )
    source = open_model(name)
    rows = source.tokenizer.encode(text).astype(np.int32)[None]
    assert rows[0].tolist() == AutoTokenizer.from_pretrained(name).encode(text)
    # PyTorch's fused attention loses these gradients in fp32, and the eager one is never fp64.
    plain = dict(dtype="float32", attn_implementation="eager")
    rounded, exact = (
        their_results(AutoModelForCausalLM.from_pretrained(name, **how), source.config, rows)
        for how in (plain, dict(dtype="float64"))
    )
    model = model_on(("numpy", "float32"), source.config, source.weights())
    ours = logits_of(model, rows[:, :-1]), gradients_of(model, rows)[1]

    def errors(results):
        pairs = [(results[0], exact[0]), *((results[1][n], exact[1][n]) for n in exact[1])]
        return np.array(
            [np.linalg.norm(x - wanted) / np.linalg.norm(wanted) for x, wanted in pairs]
        )

    assert errors(ours)[0] < 3 * errors(rounded)[0] < 1e-3
    assert errors(ours).max() < 3 * errors(rounded).max() < 0.03

    assert export.main(["--model", name, "--out", "hf"]) == 0
    words, again = (
        AutoTokenizer.from_pretrained("hf"),
        AutoModelForCausalLM.from_pretrained("hf", **plain),
    )
    np.testing.assert_array_equal(again(torch.tensor(rows[:, :-1])).logits.detach(), rounded[0])
    ids = again.generate(**words(text, return_tensors="pt"), max_new_tokens=20, do_sample=False)
    greedy = SampleConfig(temperature=0, max_tokens=20)
    assert [words.decode(ids[0, rows.size :])] == Sampler(name, kernels="numpy").complete(
        text, greedy
    )
    assert run(f"--model {name} --steps 2 --seq-len 16 --out tuned", "--kernels numpy") == 0


def _plain_lamb(weights, batches, config, lr, decay, betas=(0.9, 0.95), eps=1e-4):
    """DeepSpeed's arithmetic on the oracle. Returns the trust ratios that it met."""
    m, v = (dict.fromkeys(weights, 0) for _ in range(2))
    ratios = []
    for t, rows in enumerate(batches, 1):
        gradients = torch.autograd.grad(oracle.loss(weights, rows, config), list(weights.values()))
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        for (name, w), g in zip(weights.items(), gradients, strict=True):
            g = g / max(1, norm + 1e-6)
            m[name] = betas[0] * m[name] + (1 - betas[0]) * g
            v[name] = betas[1] * v[name] + (1 - betas[1]) * g * g
            u = m[name] / (v[name].sqrt() + eps) + decay * (w.ndim > 1) * w.data
            ratios.append(float((w.data.norm() / u.norm()).clamp(0.01, 10)) if w.any() else 1.0)
            w.data -= lr * (1 - betas[1] ** t) ** 0.5 / (1 - betas[0] ** t) * ratios[-1] * u
    return ratios


@pytest.mark.parametrize("kind", [ON_NUMPY[0], ON_CPU[0], ON_TRITON[0]])
@pytest.mark.parametrize(("eps", "bound"), [(1e-4, 0.01), (0.1, 10)])
def test_lamb_matches_a_plain_implementation(kind, eps, bound):
    one_layer = ModelConfig(**vars(SMALL) | {"n_layer": 1})
    model = model_on(kind, one_layer, random_weights(0), [ParameterGroup("lamb")])
    weights, batches = (
        oracle.leaves(model.parameters.weights()),
        [random_rows(2, 7, seed=n) for n in range(3)],
    )
    config = TrainConfig(weight_decay=0.3, eps=eps)
    stepper = step_of(model, config, batch_size=2, seq_len=7)
    for rows in batches:
        take_step(stepper, rows, 0.002)
    assert {1, bound} < set(_plain_lamb(weights, batches, one_layer, 0.002, 0.3, eps=eps))
    for name, values in model.parameters.weights().items():
        assert_close(values, weights[name].detach(), kind[1], name, slack=_DEEP)


@pytest.mark.slow
def test_lamb_matches_it_on_two_ranks_under_zero():
    ids = np.random.default_rng(0).integers(0, 257, 33)
    flags = (
        "--kernels numpy --n-layer 2 --n-head 2 --n-embd 24 --seq-len 16 --batch-size 2 --steps 4"
    )
    flags += " --optimizer lamb --lr 0.02 --lr-schedule constant --weight-decay 0.3 --eps 1e-4"
    run_all(
        2,
        f"{flags} --overfit-single-batch --data {write_shard(Path('a.bin'), ids)} --zero 1 --out a",
    )
    config = open_model("a").config
    initial = {spec.name: random_weights(42)(spec) for spec in specs(config)}
    weights = oracle.leaves(initial)
    _plain_lamb(weights, itertools.repeat(np.stack([ids[:17], ids[16:]]), 4), config, 0.02, 0.3)
    for name, values in weights_of("a").items():
        assert_close(values, weights[name].detach(), "float32", name, slack=_DEEP)


def test_forges_presets_have_the_published_sizes():
    counts = [parameter_count(PRESETS[f"forge-{size}"].config) for size in "sml"]
    assert counts == [1_442_608_032, 13_120_358_400, 22_388_846_592]


def test_neoxs_initialisations_have_their_deviations():
    config = ModelConfig(
        n_layer=4, n_head=2, n_embd=160, tied_head=False, rotary_fraction=1,
        init="small_init", output_init="wang_init",
    )  # fmt: skip
    for spec in (spec for spec in specs(config) if spec.decays):
        assert spec.std == pytest.approx(0.039528 if "c_proj" in spec.name else 0.05, rel=1e-4)


@machine.needs_gpu
def test_a_block_of_forge_matches_transformers_at_its_real_size():
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = dict(
        num_hidden_layers=1, num_attention_heads=24, intermediate_size=8256, vocab_size=512
    )
    theirs = GPTNeoXForCausalLM(GPTNeoXConfig(**FORGE | sizes | {"hidden_size": 2064}))
    for weight in theirs.parameters():  # and not the rotary frequencies, which must stay in fp32
        weight.data = weight.data.half().bfloat16().float()
    theirs.save_pretrained("theirs")
    source, rows = open_model("./theirs"), random_rows(1, 1024, 512)
    model = model_on(("triton", machine.DTYPES[-1]), source.config, source.weights())
    expected = their_results(theirs, source.config, rows)[1]
    for name, gradient in gradients_of(model, rows)[1].items():
        assert_close(gradient, expected[name], machine.DTYPES[-1], name, slack=_DEEP)
