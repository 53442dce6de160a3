"""GGUF files, read back by transformers, and run by llama.cpp where `llama-server` is installed."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import requests
import torch

from gpt2 import export
from gpt2._data.chat.answers import prompt_ids
from gpt2._data.chat.chat_format import ChatFormat
from gpt2._formats import gguf_tokenizer
from gpt2._tokenizer.tokenizers import encode_prompt
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.tokenizing import make_tokenizer
from tests.compare import assert_close
from tests.gpt2.builders import lively_weights, model_on, random_rows, run
from tests.gpt2.formats.builders import logits_of, logits_of_source, open_model, update_json
from tests.gpt2.inference.builders import CHATML, kite_answers, saved_llama
from tests.gpt2.parallel.jobs import free_port
from tests.gpt2.tokenizer.builders import like_gemma, like_llama_2, open_tokenizer
from tests.internals import ARCHITECTURES, ModelConfig, huggingface

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.skipif(not find_spec("gguf"), reason="needs gguf"),
]
_needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

_GPT2 = ModelConfig(n_layer=2, n_head=4, n_embd=64, vocab_size=270, context=40)
_NEOX = dict(rotary_fraction=0.5, rotary_base=300.0)
_LLAMA = ARCHITECTURES["llama"] | dict(n_kv_head=2, mlp_width=48, rotary_base=500.0, norm_eps=0.01)
_GEMMA = _LLAMA | ARCHITECTURES["gemma3"] | dict(sliding_window=7, sliding_rotary_base=50.0)
_LINEAR = dict(rotary_scaling=4.0, rotary_scaling_kind="linear")
_YARN = _LINEAR | dict(rotary_scaling_kind="yarn", rotary_original_context=10, rotary_high_turns=32)
MODELS = {
    "gpt2": {},
    "gpt2 untied, without biases": dict(tied_head=False, biases="none", mlp_width=96),
    "neox": _NEOX | dict(parallel_residual=True, tied_head=False),
    "neox tied, in series": _NEOX,
    "llama": _LLAMA,
    "llama with biases": _LLAMA | dict(biases="all", tied_head=False),
    "llama3": _LLAMA | dict(head_size=32, rotary_scaling=8.0, rotary_original_context=18),
    "qwen2": _LLAMA | dict(biases="qkv"),
    "qwen3": _LLAMA | dict(qk_norm=True, head_size=32),
    "qwen3 with YaRN": _LLAMA | _YARN | dict(qk_norm=True),
    "llama, scaled linearly": _LLAMA | _LINEAR,
    "mistral": _LLAMA | dict(sliding_window=30),
    "smollm3": _LLAMA | dict(n_layer=5, rotary_pattern="RRRN"),
    "smollm3 with YaRN": _LLAMA | _YARN | dict(n_layer=4, rotary_pattern="RRRN"),
    "granite": _LLAMA
    | dict(
        embedding_multiplier=3,
        attention_multiplier=0.125,
        residual_multiplier=0.3,
        logits_scaling=2,
    ),
    "gemma3": _GEMMA | _LINEAR | dict(n_layer=7, window_pattern="SSSSSL", head_size=256),
    "gemma3 with other layers": _GEMMA | dict(n_layer=3, window_pattern="SL", query_scalar=40),
    "gemma3 with no window": _GEMMA | dict(sliding_window=None),
}
_TEXT = "They'LL pay 12345 to the  naïve\t東京 team!\n\n  Then: x=7."


def _saved(options, tokenizer="byte"):
    config = dataclasses.replace(_GPT2, **options)
    stored = dataclasses.replace(config, biases="all") if config.mlp == "gelu" else config

    def read(spec):
        return lively_weights(spec) * (stored == config or not spec.name.endswith("bias"))

    Path("model").mkdir()
    huggingface.write(Path("model"), stored, read, "float32", {})
    for name, content in huggingface.tokenizer_files(stored, open_tokenizer(tokenizer)).items():
        Path("model", name).write_bytes(content)
    return model_on(("numpy", "float32"), config)


def _export(*flags):
    return export.main(["--model", "./model", "--out", "model.gguf", *flags])


@contextlib.contextmanager
def _llama_cpp():
    """Yields a function that posts to a server of our own, which runs model.gguf."""
    port, session = free_port(), requests.Session()
    session.trust_env = False
    flags = (
        f"-m model.gguf --host 127.0.0.1 --port {port} -t 1 -np 1 -c 512 -fa off -ctk f32 -ctv f32"
    )
    with Path("server.log").open("w") as log:
        server = subprocess.Popen(["llama-server", *flags.split()], stdout=log, stderr=log)

    def post(path, **content):
        for _ in range(600):
            assert server.poll() is None, Path("server.log").read_text(errors="replace")[-2000:]
            with contextlib.suppress(requests.ConnectionError):
                reply = session.post(f"http://127.0.0.1:{port}/{path}", json=content, timeout=120)
                if reply.status_code != 503:  # which means that it is still loading
                    return json.loads(reply.content.decode(errors="replace"))
            time.sleep(0.1)
        pytest.fail("llama-server did not start")

    try:
        yield post
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3"])
def test_transformers_reads_the_same_model_back(name):
    from transformers import AutoModelForCausalLM

    unread = {"gpt2": dict(context=1024), "qwen3": dict(head_size=128)}  # it assumes these
    model, rows = _saved(MODELS[name] | unread.get(name, {})), random_rows(2, 9)
    assert _export() == 0
    theirs = AutoModelForCausalLM.from_pretrained(".", gguf_file="model.gguf")
    logits = theirs(torch.tensor(rows).long()).logits.detach()
    assert_close(logits, logits_of(model, rows), "float32", slack=4)  # as for any whole model


@pytest.mark.parametrize(
    ("dtype", "kind", "step"),
    [
        ("float16", "F16", 2**-11),
        ("bfloat16", "BF16", 2**-8),
        ("q8_0", "Q8_0", 2**-7),
        ("q4_0", "Q4_0", 2**-7),
    ],
)
def test_matrices_are_rounded_and_vectors_are_not(dtype, kind, step):
    import gguf

    weights = _saved(MODELS["llama"]).parameters.weights()
    assert _export("--dtype", dtype) == 0
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("model.gguf").tensors}
    kinds = [
        tensors[f"blk.1.{n}.weight"].tensor_type.name for n in ("ffn_norm", "ffn_up", "ffn_down")
    ]
    assert kinds == ["F32", kind, "F16" if dtype[0] == "q" else kind]  # the last has rows of 48
    stored, expected = tensors["token_embd.weight"], weights["wte.weight"]
    error = gguf.dequantize(stored.data, stored.tensor_type) - expected
    assert np.abs(error).max() <= step * np.abs(expected).max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (MODELS["qwen3"] | dict(biases="attention"), "qwen3 cannot have biases"),
        (MODELS["qwen2"] | dict(head_size=8), "qwen2 cannot have --head-size"),
        (MODELS["qwen3"] | dict(rotary_scaling=2.0), "qwen3 cannot have --rotary-scaling"),
        (_LLAMA | _YARN | dict(rotary_magnitude=2.0), "YaRN with other than its usual settings"),
        (_LLAMA | dict(rotary_pattern="RN"), "smollm3 cannot have this --rotary-pattern"),
        (_GEMMA | dict(window_pattern="LS"), "gemma3 cannot have this --window-pattern"),
    ],
)
def test_a_model_that_llama_cpp_lacks_is_refused(options, message, capsys):
    _saved(options)
    assert _export() == 2
    assert message in capsys.readouterr().err
    assert not Path("model.gguf").exists()


def test_a_window_that_llama_cpp_would_not_slide_becomes_the_context(capsys):
    import gguf

    _saved(MODELS["mistral"])
    assert _export() == 0
    assert "the file's context is one window, of 30 tokens" in capsys.readouterr().err
    assert gguf.GGUFReader("model.gguf").fields["llama.context_length"].contents() == 30


def test_a_gemma_whose_layers_all_slide_gets_a_warning(capsys):
    _saved(_GEMMA)
    assert _export() == 0
    assert "may fail to load" in capsys.readouterr().err


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(capsys):
    Path("text.txt").write_text(_TEXT, encoding="utf-8")
    make_tokenizer("text.txt", "characters", characters=True)
    _saved({}, "characters")
    assert _export() == 2
    assert "--tokenizer none" in capsys.readouterr().err
    assert _export("--tokenizer", "none") == 0


@pytest.mark.slow
@_needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_our_probabilities(name):
    model, rows = _saved(MODELS[name]), random_rows(1, 25)
    assert _export() == 0
    expected = torch.tensor(logits_of(model, rows)[0, -1]).log_softmax(0).tolist()
    with _llama_cpp() as post:
        # Others of the byte tokenizer's ids are parts of characters, which the server holds back.
        request = dict(n_predict=1, n_probs=100, temperature=0, logit_bias=[[65, 100]])
        reply = post("completion", prompt=rows[0].tolist(), **request)
        assert post("tokenize", content=_TEXT)["tokens"] == list(_TEXT.encode())
    likeliest = reply["completion_probabilities"][0]["top_logprobs"]
    assert len(likeliest) == 100
    for token in likeliest:  # its GELU comes from a table in fp16
        assert token["logprob"] == pytest.approx(expected[token["id"]], abs=5e-3)


@pytest.mark.slow
@_needs_llama_cpp
@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "llama-bpe", "dbrx", "tekken"])
def test_llama_cpp_gives_our_ids(name):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    known = {
        "GPT-2's words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "single digits": pre_tokenizers.Digits(individual_digits=True),
    }
    # The merges are learnt from unsplit text, so that each wrong split would change the ids.
    made = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    made.pre_tokenizer, made.decoder = known["bytes"], decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special)
    made.train_from_iterator([_TEXT[i : i + 3] for i in range(len(_TEXT))], trainer)
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [
            known.get(step) or pre_tokenizers.Split(Regex(step), "isolated")
            for step in gguf_tokenizer._SPLITTINGS[name]
        ]
    )
    made.save("tokenizer.json")
    _saved(dict(vocab_size=400), "tokenizer.json")
    assert _export() == 0
    with _llama_cpp() as post:
        theirs = post("tokenize", content=f"{_TEXT}<|im_end|>", add_special=True)["tokens"]
    for ours in (open_tokenizer("tokenizer.json"), open_model("model.gguf").tokenizer):
        assert theirs == ours.encode(f"{_TEXT}<|im_end|>").tolist()


@pytest.mark.slow
@_needs_llama_cpp
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("start", [None, "", "{{ bos_token }}"], ids=["text", "chat", "<s> chat"])
def test_llama_cpp_gives_the_ids_of_a_tokenizer_like_llama_2s(legacy, start):
    _saved(MODELS["llama"] | dict(vocab_size=400))
    like_llama_2().save("model/tokenizer.json")
    template = "{% for m in messages %}the {{ m.content }}</s>mill {% endfor %}"
    config = dict(
        tokenizer_class="LlamaTokenizer", bos_token="<s>", eos_token="</s>", legacy=legacy
    )
    config["chat_template"] = None if start is None else start + template
    update_json("tokenizer_config.json", **config)
    assert _export() == 0
    ours, messages = open_tokenizer("./model"), [{"role": "user", "content": f"otter {_TEXT}"}]
    with _llama_cpp() as post:
        text, expected = _TEXT, [1, *ours.encode(_TEXT)]
        if start is not None:
            text = post("apply-template", messages=messages)["prompt"]
            expected = prompt_ids(ChatFormat(ours), messages)
        assert post("tokenize", content=text, add_special=True)["tokens"] == expected
    read_back = open_model("model.gguf").tokenizer
    if start is None:
        assert encode_prompt(read_back, _TEXT) == expected
    else:
        assert prompt_ids(ChatFormat(read_back), messages) == expected


@pytest.mark.slow
@_needs_llama_cpp
def test_a_base_model_tuned_by_lora_stops_in_llama_cpp_where_it_does_in_chat():
    """llama.cpp knows <|im_end|> by its name, so this template ends a turn with another token."""
    saved_llama("{{ bos_token }}" + CHATML.replace("<|im_end|>", "<|spare_3|>"), spare_tokens=20)
    flags = f"--data {kite_answers()} --lora-rank 8 --lora-targets all --lr 0.01 --steps 60"
    assert run(flags, base="--kernels numpy --model ./model --out run") == 0
    assert Chat("./run").reply("the otter", SampleConfig(temperature=0)) == "blue kite"
    assert export.main(["--model", "./run", "--out", "model.gguf"]) == 0
    messages = [{"role": "user", "content": "the otter"}]
    with _llama_cpp() as post:
        assert post("apply-template", messages=messages)["prompt"].startswith("<|im_start|>user")
        reply = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("blue kite", "stop")


@pytest.mark.slow
@_needs_llama_cpp
@pytest.mark.parametrize("name", ["gemma3 with other layers", "mistral", "smollm3"])
def test_llama_cpp_writes_our_greedy_answer_under_a_tokenizer_like_gemmas(name):
    words = like_gemma("words")
    _saved(MODELS[name] | dict(vocab_size=len(words) - 1), "./words")
    data = kite_answers(answer="blue    kite")
    flags = f"--data {data} --lora-rank 8 --lora-targets all --lr 0.02 --steps 60"
    assert run(flags, base="--kernels numpy --model ./model --out run") == 0
    assert export.main(["--model", "./run", "--out", "model.gguf"]) == 0
    messages = [{"role": "user", "content": "the    otter"}]
    with _llama_cpp() as post:
        prompt = post("apply-template", messages=messages)["prompt"]
        ids = post("tokenize", content=prompt, add_special=True)["tokens"]
        reply = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
    assert ids == words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == prompt_ids(ChatFormat(open_model("model.gguf").tokenizer), messages)
    ours = Chat("./run").reply("the    otter", SampleConfig(temperature=0))
    assert Chat("model.gguf").reply("the    otter", SampleConfig(temperature=0)) == ours
    assert reply["choices"][0]["message"]["content"] == ours == "blue    kite"


@pytest.mark.slow
@_needs_llama_cpp
@pytest.mark.parametrize("dtype", ["float32", "q8_0"])
def test_llama_cpp_chats_with_smollm2_as_we_do(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert export.main(["--model", name, "--dtype", dtype, "--out", "model.gguf"]) == 0
    with _llama_cpp() as post:
        messages = [{"role": "user", "content": "What is 12 times 3? Explain."}]
        prompt = post("apply-template", messages=messages)["prompt"]
        reply = post("completion", prompt=prompt, n_predict=24, temperature=0, return_tokens=True)
    assert prompt.endswith("Explain.<|im_end|>\n<|im_start|>assistant\n")
    assert reply["tokens"]
    source = open_model(name)
    ids = np.array([[*source.tokenizer.encode(prompt), *reply["tokens"]]], np.int32)
    logits = logits_of_source(source, ids[:, :-1])[0, -len(reply["tokens"]) :]
    behind = logits.max(1) - logits[np.arange(len(logits)), reply["tokens"]]
    assert behind.max() <= (0.01 if dtype == "float32" else 0.3)  # a near-tie may go either way
