"""Gemma 3, Mistral, SmolLM3 and Granite, and scaled positions, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from gpt2._data.batch import Batch
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.errors import UserError
from gpt2.exporting import export
from tests import machine
from tests.compare import assert_close
from tests.gpt2.builders import ON_CPU, ON_TRITON, gradients_of, model_on, random_rows, run
from tests.gpt2.formats.builders import logits_of_source, update_json
from tests.gpt2.inference.builders import kite_answers
from tests.gpt2.peers import saved_lively, their_results
from tests.gpt2.tokenizer.builders import like_gemma
from tests.internals import Decoder, logits_of, open_model

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds
_IN_FP32 = ("numpy", "float32")

_SIZES = dict(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, hidden_size=48)
_SIZES |= dict(intermediate_size=28, vocab_size=67, max_position_embeddings=64)
_SIZES |= dict(pad_token_id=None, bos_token_id=None, eos_token_id=None)
_S, _L = "sliding_attention", "full_attention"
_LINEAR = dict(rope_type="linear", factor=4.0, rope_theta=900.0)
_YARN = dict(rope_type="yarn", factor=4.0, rope_theta=100.0, original_max_position_embeddings=300)
_GEMMA = dict(head_dim=16, sliding_window=5, layer_types=[_S, _L])
_GEMMA["rope_parameters"] = {_L: _LINEAR, _S: dict(rope_type="default", rope_theta=30.0)}
_GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.125, residual_multiplier=0.3)
_GRANITE |= dict(logits_scaling=2.0, rms_norm_eps=0.01)
_HYBRID = dict(layer_types=["attention"] * 2, num_local_experts=0, num_experts_per_tok=0)
_HYBRID |= dict(position_embedding_type="rope", shared_intermediate_size=20, mamba_n_heads=2)
MODELS = {
    "gemma3": ("gemma3_text", _GEMMA | dict(query_pre_attn_scalar=24)),
    "mistral": ("mistral", dict(sliding_window=5, head_dim=16)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0], rope_parameters=_YARN)),
    "granite": ("granite", _GRANITE | dict(tie_word_embeddings=True)),
    "gemma3 with heads of 256": ("gemma3_text", _GEMMA | dict(head_dim=256, num_key_value_heads=1)),
    "gemma3 as by default": (
        "gemma3_text",
        dict(head_dim=8, num_hidden_layers=7, sliding_window=4),
    ),
    "gemma3 with biases": (
        "gemma3_text",
        _GEMMA | dict(attention_bias=True, hidden_activation="gelu", tie_word_embeddings=False),
    ),
    "gemma3 with no window": ("gemma3_text", _GEMMA | dict(layer_types=[_L, _L])),
    "smollm3 with windows": (
        "smollm3",
        dict(num_hidden_layers=5, use_sliding_window=True, sliding_window=3, mlp_bias=True),
    ),
    "llama, scaled linearly": ("llama", dict(rope_parameters=_LINEAR)),
    "qwen3 with YaRN": (
        "qwen3",
        dict(head_dim=32, rope_parameters=_YARN | dict(attention_factor=1.3, beta_fast=9.0)),
    ),
}


def _their_model(name, **changes):
    model_type, settings = MODELS[name]
    settings = json.loads(json.dumps(_SIZES | settings | changes))  # transformers changes these
    return saved_lively(transformers.AutoConfig.for_model(model_type, **settings))


def _packed(rows):
    """Two rows of documents in one."""
    positions = np.tile(np.arange(rows.shape[1] - 1), len(rows))
    return Batch(rows[:, :-1].reshape(1, -1), rows[:, 1:].reshape(1, -1), positions[None])


def _assert_matches(kind, name):
    theirs, source, rows = _their_model(name), open_model("./theirs"), random_rows(2, 13)
    logits, gradients = their_results(theirs, source.config, rows)
    model = model_on(kind, source.config, source.weights())
    assert_close(logits_of(model, rows[:, :-1]), logits, kind[1], slack=_DEEP)
    for ours in (
        gradients_of(model, rows, "cheap", 2),
        gradients_of(model, _packed(rows), "block"),
    ):
        for name, gradient in ours[1].items():
            assert_close(gradient, gradients[name], kind[1], name, slack=_DEEP)
    decoder = Decoder(model, 2, 13)
    decoder.start([rows[0, :12], rows[1, :3]])
    decoder.feed([rows[0, 12], rows[1, 3]], [12, 3])
    assert_close(decoder.logits(), logits[[0, 1], [12, 3]], kind[1], slack=_DEEP)
    return theirs, torch.tensor(rows).long()


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_decoding_match_and_the_export_is_the_same_model(name):
    theirs, rows = _assert_matches(_IN_FP32, name)
    export("./theirs", "again", tokenizer="none")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        "again", output_loading_info=True
    )
    assert type(again) is type(theirs) and not any(report.values())
    assert_close(again(rows).logits.detach(), theirs(rows).logits.detach(), "float32")


@pytest.mark.parametrize("kind", [*ON_CPU, ON_TRITON[0], ON_TRITON[-1]])
@pytest.mark.parametrize("name", machine.slow_but(["gemma3"], list(MODELS)[:5]))
def test_the_fast_kernels_match(kind, name):
    _assert_matches(kind, name)


def test_a_dense_hybrid_granite_opens_and_exports_as_a_plain_one():
    config = transformers.AutoConfig.for_model("granitemoehybrid", **_SIZES | _GRANITE | _HYBRID)
    theirs, ids = saved_lively(config), torch.tensor(random_rows(2, 11)).long()
    expected = theirs(ids, use_cache=False).logits.detach()
    assert_close(
        logits_of_source(open_model("./theirs"), ids.numpy()), expected, "float32", slack=_DEEP
    )
    export("./theirs", "again", tokenizer="none")
    again = transformers.GraniteForCausalLM.from_pretrained("again")
    assert_close(again(ids).logits.detach(), expected, "float32", slack=_DEEP)

    update_json("config.json", folder="theirs", num_local_experts=4)
    with pytest.raises(UserError, match="mixture of experts"):
        open_model("./theirs")
    update_json("config.json", folder="theirs", layer_types=["mamba", "attention"])
    with pytest.raises(UserError, match="Mamba layers"):
        open_model("./theirs")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_granites_real_weights_give_transformers_logits():
    source = open_model(name := "ibm-granite/granite-4.0-350m")
    ids = source.tokenizer.encode("Granite is an igneous rock, with 20% of quartz.")[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = theirs(torch.tensor(ids.astype(int)), use_cache=False).logits.detach()
    assert_close(logits_of_source(source, ids), expected, "float32", slack=_DEEP)


def test_gemmas_config_of_transformers_4_means_the_same():
    _their_model("gemma3")
    expected, path = open_model("./theirs").config, Path("theirs/config.json")
    stored = json.loads(path.read_text())
    del stored["rope_parameters"], stored["layer_types"]
    stored |= dict(rope_theta=900, rope_local_base_freq=30, sliding_window_pattern=2)
    path.write_text(json.dumps(stored | {"rope_scaling": {"rope_type": "linear", "factor": 4}}))
    assert open_model("./theirs").config == expected


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma3", "layer_types", [_S, "chunked_attention"]),
        ("gemma3", "layer_types", [_S]),
        ("gemma3", "sliding_window_pattern", 0),
        ("gemma3", "rope_parameters", {_S: _LINEAR}),
        ("smollm3", "no_rope_layers", [[1], 0]),
        ("mistral", "rope_parameters", {"rope_type": "dynamic", "factor": 2.0}),
        ("mistral", "rope_parameters", _YARN | {"truncate": False}),
    ],
)
def test_what_we_lack_is_refused_by_its_key(name, key, value):
    _their_model(name)
    update_json("config.json", folder="theirs", **{key: value})
    with pytest.raises(UserError, match="(rope_type|truncate) =" if "rope_p" in key else key):
        open_model("./theirs")


def _tuned_adapters_match(base_model):
    from peft import PeftModel

    flags = "--kernels numpy --model ./theirs --lora-rank 2 --lora-targets all --lr 0.03 --steps 3"
    assert run(f"{flags} --tokenizer byte --seq-len 16 --sample-every 0 --out run", base="") == 0
    export("./run", "adapters", format="peft")
    ids = random_rows(2, 11)
    before = base_model(torch.tensor(ids).long()).logits.detach()
    theirs = PeftModel.from_pretrained(base_model, "adapters")(torch.tensor(ids).long()).logits
    assert (theirs - before).abs().max() > 0.1
    for name in ("./run", "./adapters"):
        assert_close(logits_of_source(open_model(name), ids), theirs.detach(), "float32", slack=4)


@pytest.mark.parametrize("name", ["gemma3", "mistral", "smollm3", "granite"])
def test_adapters_go_to_peft_and_back(name):
    _tuned_adapters_match(_their_model(name, vocab_size=257))


def test_a_gemma_with_a_vision_tower_gives_its_text_model(caplog):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    text = json.loads(json.dumps(_SIZES | _GEMMA | dict(vocab_size=257)))
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | dict(image_size=32), mm_tokens_per_image=4
    )
    theirs, ids = saved_lively(config), random_rows(2, 11)
    with caplog.at_level("INFO"):
        ours = logits_of_source(open_model("./theirs"), ids)
    assert "Only its text model is used" in caplog.text and "no place for" not in caplog.text
    assert_close(ours, theirs(torch.tensor(ids).long()).logits.detach(), "float32", slack=_DEEP)
    _tuned_adapters_match(theirs)

    from peft import LoraConfig, get_peft_model

    base = transformers.AutoModelForCausalLM.from_pretrained("theirs")
    both = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    both.save_pretrained("both")  # these adapt the vision tower too
    expected = both(torch.tensor(ids).long()).logits.detach()
    assert_close(logits_of_source(open_model("./both"), ids), expected, "float32", slack=_DEEP)


def test_a_gemma_learns_chats_in_its_own_tokens_and_template():
    words = like_gemma("theirs")
    _their_model("gemma3", vocab_size=len(words) - 1)  # Gemma's token for images has no row
    flags = f"--data {kite_answers()} --lora-rank 8 --lora-targets all --lr 0.02 --steps 60"
    assert (
        run(f"{flags} --frozen-dtype int8", base="--kernels numpy --model ./theirs --out run") == 0
    )
    assert open_model("./run").config.vocab_size == len(words) - 1
    assert Chat("./run").reply("the otter", SampleConfig(temperature=0)) == "blue kite"

    export("./run", "tuned")
    model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    question = [{"role": "user", "content": "the otter"}]
    asked = dict(add_generation_prompt=True, return_tensors="pt")
    inputs = transformers.AutoTokenizer.from_pretrained("tuned").apply_chat_template(
        question, **asked
    )
    assert inputs["input_ids"].equal(words.apply_chat_template(question, **asked)["input_ids"])
    written = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert words.decode(written) == "blue kite<end_of_turn>"
