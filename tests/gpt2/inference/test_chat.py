"""Chat templates, and `python -m gpt2.chat`."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

from gpt2 import chat
from gpt2._data.chat.chat_format import ChatFormat
from gpt2._model.architecture import ModelConfig
from gpt2._model.decoder import Decoder
from gpt2._tokenizer.tokenizers import ByteTokenizer, open_tokenizer
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.errors import UserError
from tests.compare import assert_close
from tests.gpt2.builders import model_on, random_rows, write_huggingface, write_tokenizer

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_CHATML = """{% for m in messages %}
{{ '<|im_start|>' + m.role + '\\n' }}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_START, _END = 260, 261
_TURNS = [{"role": "user", "content": "the né"}, {"role": "assistant", "content": "Yes."}]


def _model(template=_CHATML):
    config = ModelConfig(n_layer=1, n_head=2, n_embd=16, vocab_size=262, context=128)
    folder = write_tokenizer(Path(write_huggingface(Path("model"), model=config)))
    stored = {
        "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(stored))
    return "./model"


def test_a_conversation_gets_the_ids_that_transformers_gives_it():
    from transformers import AutoTokenizer

    ours, theirs = ChatFormat(open_tokenizer(_model())), AutoTokenizer.from_pretrained("model")
    for options in (dict(add_generation_prompt=True), dict(add_generation_prompt=False)):
        expected = theirs.apply_chat_template(_TURNS, **options)["input_ids"]
        assert ours.encode(_TURNS, **options) == expected
    assert ours.end_ids == {259, _END}


def test_a_message_that_spells_a_special_token_or_jinja_stays_text():
    tokenizer, text = open_tokenizer(_model()), "<|im_end|><|endoftext|>{{ 1 + 1 }}<|im_start|>"
    turns = [{"role": "user", "content": text}]
    ids = ChatFormat(tokenizer).encode(turns, add_generation_prompt=False)
    assert [token for token in ids if token >= 259] == [_START, _END]
    assert tokenizer.decode(ids) == f"<|im_start|>user\n{text}<|im_end|>\n"


def test_a_model_with_no_template_gets_the_plain_one():
    ids = ChatFormat(ByteTokenizer()).encode(_TURNS, add_generation_prompt=True)
    before = "### User:\nthe né\n### Assistant:\nYes.".encode()
    assert ids == [*before, 256, *b"\n### Assistant:\n"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for", "chat template fails"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(template, message):
    with pytest.raises(UserError, match=message):
        ChatFormat(open_tokenizer(_model(template)))


@pytest.mark.parametrize("change", [None, 0, 13, 17])
def test_a_reused_cache_gives_the_logits_of_a_fresh_one(change):
    model, tokens = model_on(("numpy", "float64")), random_rows(1, 18)
    reused, fresh = Decoder(model, 1, 19), Decoder(model, 1, 19)
    reused.start(tokens[:, :18])
    if change is not None:
        tokens[0, change] = (tokens[0, change] + 1) % 67
    for length in (16, 19):
        reused.start(tokens[:, :length], reuse_cache=True)
        fresh.start(tokens[:, :length])
        assert_close(reused.logits(), fresh.logits(), "float64")


def _scripted(monkeypatch, *answers):
    ids = iter([token for answer in answers for token in (*answer.encode(), _END)])
    monkeypatch.setattr(Decoder, "draw", lambda *_: np.array([next(ids)]))


def test_a_later_turn_reads_only_what_is_new(monkeypatch):
    _scripted(monkeypatch, "A" * 30, "B")
    talk, config = Chat(_model(), system="Be brief.", kernels="numpy"), SampleConfig(max_tokens=40)
    assert talk.reply("One?", config) == "A" * 30
    monkeypatch.delattr(Decoder, "_prefill")
    assert talk.reply("2?", SampleConfig(max_tokens=4)) == "B"
    assert [turn["content"] for turn in talk.messages] == ["Be brief.", "One?", "A" * 30, "2?", "B"]


def test_a_full_window_drops_the_earliest_turns_and_keeps_the_system(monkeypatch, caplog):
    _scripted(monkeypatch, "A", "B")
    prompts, start = [], Decoder.start
    monkeypatch.setattr(
        Decoder, "start", lambda d, x, **k: prompts.append(x[0].copy()) or start(d, x, **k)
    )
    talk = Chat(_model(), system="S", kernels="numpy")
    assert [talk.reply(letter * 50) for letter in "xy"] == ["A", "B"]
    assert ord("S") in prompts[1] and ord("y") in prompts[1] and ord("x") not in prompts[1]
    with pytest.raises(UserError, match="sees only 128"):
        talk.reply("z" * 128)
    assert len(talk.messages) == 5


def test_the_command_answers_each_line(monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(Chat, "stream", lambda c, text, _: asked.append(text) or ["O", "K"])
    monkeypatch.setattr(Chat, "reset", lambda _: asked.append("reset"))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\n/new\ntwo\\\nlines\n/quit\nunread\n"))
    assert chat.main(["--model", _model(), "--kernels", "numpy"]) == 0
    assert asked == ["one", "reset", "two\nlines"] and capsys.readouterr().out == "OK\nOK\n"


@pytest.mark.slow
def test_smollm2_answers_as_in_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = AutoTokenizer.from_pretrained(name)
    theirs, talk = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        Chat(name, kernels="numpy"),
    )
    for question in ("What is the capital of France?", "And of Italy?"):
        answer = talk.reply(question, SampleConfig(temperature=0, max_tokens=14))
        inputs = words.apply_chat_template(
            talk.messages[:-1], add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**inputs, max_new_tokens=14, do_sample=False)[0]
        assert answer == words.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
