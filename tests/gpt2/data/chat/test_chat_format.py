"""Chat templates."""

import os
import sys
import threading

import psutil
import pytest

from gpt2._data.chat import sandbox
from gpt2._data.chat.answers import prompt_ids
from gpt2._data.chat.chat_format import ChatFormat
from gpt2.errors import UserError
from tests.gpt2.inference.builders import IM_END, IM_START, chat_model
from tests.gpt2.tokenizer.builders import ByteTokenizer, open_tokenizer

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_TURNS = [{"role": "user", "content": "the né"}, {"role": "assistant", "content": "Yes."}]


def test_a_conversation_gets_the_ids_that_transformers_gives_it():
    from transformers import AutoTokenizer

    ours, theirs = ChatFormat(open_tokenizer(chat_model())), AutoTokenizer.from_pretrained("model")
    expected = theirs.apply_chat_template(_TURNS, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(ours, _TURNS) == expected


def test_a_message_that_spells_a_special_token_or_jinja_stays_text():
    tokenizer, text = open_tokenizer(chat_model()), "<|im_end|><|endoftext|>{{ 1 + 1 }}<|im_start|>"
    turns = [{"role": "user", "content": text}]
    ids = prompt_ids(ChatFormat(tokenizer), turns)
    assert [token for token in ids if token >= 259] == [IM_START, IM_END, IM_START]
    assert tokenizer.decode(ids) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_a_model_with_no_template_gets_the_plain_one():
    ids = prompt_ids(ChatFormat(ByteTokenizer()), _TURNS)
    before = "### User:\nthe né\n### Assistant:\nYes.".encode()
    assert ids == [*before, 256, *b"\n### Assistant:\n"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for", "chat template fails"),
        ("{{ 'a' * 10**7 }}", "limit of 2,000,000 characters"),
        pytest.param(
            "{% set x = namespace(s='a') %}{% for _ in range(40) %}{% set x.s = x.s ~ x.s %}"
            "{% endfor %}",
            "limit of 500 MB",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits"),
        ),
        pytest.param("{{ 9 ** (9 ** 9) > 0 }}", "limit of 5 seconds", marks=pytest.mark.slow),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(template, message):
    with pytest.raises(UserError, match=message):
        ChatFormat(open_tokenizer(chat_model(template)))
    assert prompt_ids(ChatFormat(ByteTokenizer()), _TURNS)  # the next template runs as ever


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer of the process's own time")
def test_a_pause_of_the_machine_does_not_count_against_a_template():
    slow = "{% for _ in range(99999) %}{% for _ in range(99) %}{% endfor %}{% endfor %}done"
    sandbox.render("", {})
    process = psutil.Process(sandbox._process(os.getpid()).pid)
    threading.Timer(0.05, process.suspend).start()
    threading.Timer(sandbox.MOST_SECONDS + 1, process.resume).start()
    assert sandbox.render(slow, {}) == "done"
