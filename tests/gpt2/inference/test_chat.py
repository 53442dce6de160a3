"""`Chat`, and `python -m gpt2.chat`."""

import io

import numpy as np
import pytest

from gpt2 import chat
from gpt2._data.chat.answers import prompt_ids
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.errors import UserError
from tests.compare import assert_close
from tests.gpt2.builders import model_on, random_rows
from tests.gpt2.inference.builders import IM_END, chat_model
from tests.internals import Decoder

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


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
    ids = iter([token for answer in answers for token in (*answer.encode(), IM_END)])
    monkeypatch.setattr(Decoder, "draw", lambda *_: np.array([next(ids)]))


def test_a_later_turn_reads_only_what_is_new(monkeypatch):
    _scripted(monkeypatch, "A" * 30, "B")
    talk, config = (
        Chat(chat_model(), system="Be brief.", kernels="numpy"),
        SampleConfig(max_tokens=40),
    )
    assert talk.reply("One?", config) == "A" * 30
    monkeypatch.delattr(Decoder, "fill")
    assert talk.reply("2?", SampleConfig(max_tokens=4)) == "B"
    assert [turn["content"] for turn in talk.messages] == ["Be brief.", "One?", "A" * 30, "2?", "B"]


def test_a_full_window_drops_the_earliest_turns_and_keeps_the_system(monkeypatch, caplog):
    _scripted(monkeypatch, "A", "B")
    prompts, start = [], Decoder.start
    monkeypatch.setattr(
        Decoder, "start", lambda d, x, **k: prompts.append(x[0].copy()) or start(d, x, **k)
    )
    talk = Chat(chat_model(), system="S", kernels="numpy")
    assert [talk.reply(letter * 50) for letter in "xy"] == ["A", "B"]
    assert ord("S") in prompts[1]
    assert ord("y") in prompts[1]
    assert ord("x") not in prompts[1]
    with pytest.raises(UserError, match="sees only 128"):
        talk.reply("z" * 128)
    assert len(talk.messages) == 5


def test_the_command_answers_each_line(monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(Chat, "stream", lambda c, text, _: asked.append(text) or ["O", "K"])
    monkeypatch.setattr(Chat, "reset", lambda _: asked.append("reset"))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\n/new\ntwo\\\nlines\n/quit\nunread\n"))
    assert chat.main(["--model", chat_model(), "--kernels", "numpy"]) == 0
    assert asked == ["one", "reset", "two\nlines"]
    assert capsys.readouterr().out == "OK\nOK\n"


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


def test_a_long_chat_renders_little_of_what_no_longer_fits(monkeypatch):
    talk, lengths = Chat(chat_model(), kernels="numpy"), []
    monkeypatch.setattr(
        "gpt2.chatting.prompt_ids",
        lambda x, turns: lengths.append(len(turns)) or prompt_ids(x, turns),
    )
    talk.messages = [{"role": role, "content": "the"} for role in ("user", "assistant")] * 400
    talk.reply("the", SampleConfig(max_tokens=1))
    assert sum(lengths) < 2 * 800 and lengths[-1] > 2


def test_a_message_that_has_been_through_the_template_is_not_wrapped_again():
    talk = Chat(folder := chat_model(), kernels="numpy")
    asked = [{"role": "user", "content": "the"}]
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    templated = theirs.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    again = [{"role": "user", "content": templated}]
    assert talk._ids_that_fit(again, 1) == talk._ids_that_fit(asked, 1)
