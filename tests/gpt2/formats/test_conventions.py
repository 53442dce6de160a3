"""A model starts, stops and samples in transformers and in a GGUF file as it does here."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpt2 import sample
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.exporting import export
from gpt2.sampling import Sampler
from tests.gpt2.builders import run
from tests.gpt2.formats.builders import open_model, update_json
from tests.gpt2.inference.builders import CHATML, kite_answers, saved_llama
from tests.gpt2.tokenizer.builders import LINES, TEXT, like_llama_2, open_tokenizer
from tests.internals import Decoder

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_TUNE = "--kernels numpy --model ./model --sample-every 0 --out run"
_ASKED = [{"role": "user", "content": "the otter"}]


def _gguf_fields(model="./model"):
    reader = pytest.importorskip("gguf").GGUFReader(export(model, "a.gguf", format="gguf")[0])
    return {name.removeprefix("tokenizer."): x.contents() for name, x in reader.fields.items()}


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_tuned_by_lora_stops_in_transformers_where_it_does_in_chat(tied, capsys):
    saved_llama(spare_tokens=20, tied=tied)
    flags = f"--data {kite_answers()} --lora-rank 8 --lora-targets all --lr 0.01 --steps 60"
    assert run(flags, base=_TUNE) == 0
    assert "<|im_start|>, <|im_end|> were never trained, so LoRA trains" in capsys.readouterr().err
    config = SampleConfig(temperature=0, max_tokens=12)
    assert Chat("./run", kernels="numpy").reply("the otter", config) == "blue kite"

    export("./run", "hf")
    words = AutoTokenizer.from_pretrained("hf")
    inputs = words.apply_chat_template(_ASKED, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained("hf").generate(**inputs, max_new_tokens=12)[0]
    assert words.decode(ids[inputs["input_ids"].shape[1] :]) == "blue kite<|im_end|>"


def test_every_format_names_each_token_that_ends_an_answer():
    """This template ends the last answer with another token than the earlier ones."""
    template = CHATML.replace("<|im_end|>", "{{ '<|spare_0|>' if loop.last else '<|im_end|>' }}")
    _, words = saved_llama(template, spare_tokens=1)
    ends = words.convert_tokens_to_ids(["<|endoftext|>", "<|spare_0|>", "<|im_end|>"])
    export("./model", "hf")
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("hf", name).read_text())["eos_token_id"] == ends
    fields = _gguf_fields()
    assert [fields[f"ggml.{kind}_token_id"] for kind in ("eos", "eot", "eom")] == ends
    assert fields["ggml.eos_token_ids"] == ends


def test_a_generation_config_is_obeyed_and_outlasts_a_run_and_its_exports(monkeypatch, capsys):
    _, words = saved_llama(None, spare_tokens=1)
    ends = words.convert_tokens_to_ids(["<|endoftext|>", "<|spare_0|>"])
    sampling = dict(temperature=0.5, top_k=20, top_p=0.75, repetition_penalty=1.25)
    update_json("generation_config.json", eos_token_id=ends, do_sample=True, min_p=0.1, **sampling)
    Path("text.txt").write_text("\n".join(LINES))
    assert run("--data text.txt --seq-len 16 --steps 1", base=_TUNE) == 0
    export("./run", "hf")
    kept = AutoModelForCausalLM.from_pretrained("hf").generation_config.to_dict()
    assert kept.items() >= (sampling | dict(eos_token_id=ends, min_p=0.1, do_sample=True)).items()
    fields = _gguf_fields("./run")
    keys = ("temp", "top_k", "top_p", "penalty_repeat")
    assert [fields[f"general.sampling.{key}"] for key in keys] == list(sampling.values())

    configs, drawn = [], iter([words.encode("a")[0], ends[1]] * 3)
    monkeypatch.setattr(Decoder, "draw", lambda *x: configs.append(x[2]) or np.array([next(drawn)]))
    assert Sampler("./run", kernels="numpy").complete("the") == ["a"]
    assert Chat("./run", kernels="numpy").reply("the") == "a"
    assert sample.main(["--model", "./run", "--kernels", "numpy", "--temperature", "0.8"]) == 0
    assert [(x.temperature, x.top_k) for x in configs[::2]] == [(0.5, 20), (0.5, 20), (0.8, 20)]
    assert "generation config sets --top-k 20" in capsys.readouterr().err


def test_a_leftover_end_token_and_settings_that_cannot_work_are_ignored(caplog):
    saved_llama(None)
    update_json("generation_config.json", eos_token_id=2, temperature="hot", top_k=None)
    export("./model", "hf")
    assert json.loads(Path("hf/config.json").read_text())["eos_token_id"] == 0
    assert "Ignoring the temperature" in caplog.text


@pytest.mark.parametrize("start", [None, "<|begin|>"])
def test_a_template_gets_the_start_token_that_transformers_gives_it(start, capsys):
    _, words = saved_llama("{{ bos_token }}" + CHATML, bos_token=start)
    assert run(f"--data {kite_answers()} --steps 1", base=_TUNE) == 0
    assert f"| {start or ''}<|im_start|>user" in capsys.readouterr().err
    export("./run", "hf")
    expected = words.apply_chat_template(_ASKED, tokenize=False)
    assert (
        AutoTokenizer.from_pretrained("hf").apply_chat_template(_ASKED, tokenize=False) == expected
    )

    fields = _gguf_fields()
    in_llama_cpp = words.decode([fields["ggml.bos_token_id"]])
    template = fields["chat_template"]
    options = dict(chat_template=template, bos_token=in_llama_cpp, tokenize=False)
    assert words.apply_chat_template(_ASKED, **options) == expected
    assert not fields["ggml.add_bos_token"]


def _qwen_without_its_whole_file():
    from transformers import Qwen2Tokenizer

    words = Qwen2Tokenizer().train_new_from_iterator([TEXT, *LINES], 330, show_progress=False)
    words.save_pretrained("model")
    words.backend_tokenizer.model.save("model")
    Path("model/tokenizer.json").unlink()


def _llama_2(**config):
    Path("model").mkdir()
    like_llama_2().save("model/tokenizer.json")
    named = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    update_json("tokenizer_config.json", tokenizer_class="LlamaTokenizer", **named, **config)


@pytest.mark.parametrize(
    "save",
    [
        _qwen_without_its_whole_file,
        lambda: _llama_2(legacy=False),
        lambda: _llama_2(legacy=True),
        lambda: _llama_2(add_prefix_space=False),
    ],
)
def test_a_tokenizers_class_decides_its_ids_as_in_transformers(save):
    save()
    ours, theirs = open_tokenizer("./model"), AutoTokenizer.from_pretrained("model")
    for text in ("the otter</s>mill</s>\n1234 (geese).\n\ncafe\u0301", " the"):
        assert [*ours.start_ids, *ours.encode(text)] == theirs.encode(text)


def test_a_class_that_transformers_gets_wrong_is_named_once_and_only_by_an_export(caplog):
    from tokenizers import Tokenizer, pre_tokenizers

    saved_llama()
    made = Tokenizer.from_file("model/tokenizer.json")
    digits = pre_tokenizers.Digits(individual_digits=True)
    made.pre_tokenizer = pre_tokenizers.Sequence([digits, made.pre_tokenizer])
    made.save("model/tokenizer.json")
    update_json("tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    caplog.set_level(logging.INFO)
    ids = open_model("./model").tokenizer.encode("while 7 geese").tolist()
    Chat("./model", kernels="numpy")
    assert "GPT2Tokenizer" not in caplog.text
    export("./model", "hf")
    assert caplog.text.count("Load the tokenizer from this export") == 1
    assert AutoTokenizer.from_pretrained("hf").encode("while 7 geese") == ids


def test_a_temperature_counts_only_with_do_sample_and_what_is_ignored_is_named(caplog):
    saved_llama()
    update_json("generation_config.json", temperature=0.25, repetition_penalty=1.5, typical_p=0.1)
    with caplog.at_level("INFO"):
        config = Sampler("./model", kernels="numpy").config()
    assert config.temperature != 0.25 and config.repetition_penalty == 1.5
    assert "Ignoring the typical_p" in caplog.text


@given(
    stored=st.fixed_dictionaries(
        {},
        optional=dict(
            temperature=st.sampled_from([0.5, 2.0]),
            top_k=st.sampled_from([0, 7]),
            top_p=st.sampled_from([0.3, 0.9]),
            min_p=st.sampled_from([0.05, 0.5, 1.0]),
        ),
    )
)
def test_a_generation_config_leaves_the_tokens_that_it_leaves_in_transformers(stored):
    from transformers import AutoModelForCausalLM

    _, words = saved_llama()
    update_json("generation_config.json", do_sample=True, **stored)
    ids = words.encode("the otter", return_tensors="pt")
    options = dict(max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    scores = AutoModelForCausalLM.from_pretrained("model").generate(ids, **options).scores
    theirs = scores[0][0].softmax(0).numpy()
    sampler = Sampler("./model", kernels="numpy")
    decoder = Decoder(sampler._model.model, 500, 8)
    decoder.start([ids[0].tolist()] * 500)
    drawn = decoder.draw(np.linspace(0.001, 0.999, 500), sampler.config())
    assert theirs[drawn].all()
    np.testing.assert_allclose(np.bincount(drawn, minlength=len(theirs)) / 500, theirs, atol=0.003)


def test_a_generation_configs_stop_strings_end_a_sample():
    saved_llama()
    update_json("generation_config.json", stop_strings=["e"])
    assert Sampler("./model", kernels="numpy").config().stop == ("e",)
