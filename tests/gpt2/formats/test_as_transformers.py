"""A model that transformers opens gives the same loss here, and so does its export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gpt2._io import hub
from gpt2.errors import UserError
from gpt2.evaluation import evaluate
from gpt2.exporting import export as export_api
from gpt2.sampling import Sampler
from tests.gpt2.builders import random_rows
from tests.gpt2.data.builders import write
from tests.gpt2.formats.builders import open_model, saved_model, update_json
from tests.gpt2.tokenizer.builders import (
    like_llama_2,
    trained_bpe,
)

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")


def test_a_cached_model_opens_offline_whatever_side_files_it_lacks(monkeypatch):
    snapshot = Path("hub/models--me--model/snapshots/0")
    saved_model(folder=snapshot)
    trained_bpe().save(str(snapshot / "tokenizer.json"))
    write("hub/models--me--model/refs/main", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert hub.fetch_optional("me/model", ["tokenizer_config.json"]) == {}
    assert Sampler("me/model", kernels="numpy").complete("the") != [""]


def _resave(model, rename=str, without=()):
    state = {rename(n): x.clone() for n, x in model.state_dict().items() if n not in without}
    save_file(state, "model/model.safetensors")


def _with_its_own_head(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn(320, 16))
    _resave(model)


def _with_other_names_for_sizes(model):
    config = json.loads(Path("model/config.json").read_text())
    config["max_position_embeddings"] = config.pop("n_positions")
    config["hidden_size"] = config.pop("n_embd")
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, _resave),
        ({}, lambda model: _resave(model, lambda name: f"module._orig_mod.{name}")),
        ({}, lambda model: _resave(model, without=["transformer.wte.weight"])),
        ({}, _with_its_own_head),
        ({"activation_function": "gelu_python_tanh"}, _with_other_names_for_sizes),
        ({"neox": True}, _resave),
    ],
    ids=["state_dict", "wrapped", "head alone", "own head", "other names", "neox"],
)
def test_a_model_gives_its_loss_however_it_was_saved_and_after_an_export(options, change):
    from transformers import AutoModelForCausalLM

    change(model := saved_model(**options))
    np.save("row.npy", row := random_rows(1, 32, 320)[0])
    row = torch.tensor(row).long()
    export_api("./model", "again", tokenizer="none")
    ours = evaluate("./model", data="row.npy", tokenizer="byte", kernels="numpy")["data"]["loss"]
    for theirs in (model, AutoModelForCausalLM.from_pretrained("again")):
        loss = torch.nn.functional.cross_entropy(theirs(row[None, :-1]).logits[0], row[1:])
        assert ours == pytest.approx(loss.item(), rel=1e-5)
    assert "neox" in options or json.loads(Path("again/config.json").read_text())["n_ctx"] == 32
    assert len(load_file("again/model.safetensors")) >= 16


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
        {"is_causal": False},
    ],
)
def test_what_we_would_compute_in_another_way_is_refused_by_its_key(change):
    saved_model(neox=True)
    update_json("config.json", **change)
    with pytest.raises(UserError, match=r"rope_type = (linear|dynamic)|is_causal = False"):
        open_model("./model")


@pytest.mark.parametrize("model_type", ["llama", "mistral", "ministral"])
def test_the_class_of_a_tokenizer_counts_where_it_does_for_transformers(model_type):
    from tokenizers import pre_tokenizers
    from transformers import AutoTokenizer

    saved_model()
    made = like_llama_2()
    made.normalizer = None
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made.save("model/tokenizer.json")
    update_json("tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=True)
    update_json("config.json", model_type=model_type)
    theirs = AutoTokenizer.from_pretrained("model").encode("a</s>the", add_special_tokens=False)
    assert open_model("./model").tokenizer.encode("a</s>the").tolist() == theirs
