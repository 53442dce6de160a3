"""The forms in which preferences come, and the pairs that are left out."""

from pathlib import Path

import pytest

from gpt2._data.chat.conversations import PAIR_FORMS, form_of, pair_in
from gpt2._data.chat.record_files import kind_of
from tests.gpt2.builders import run
from tests.gpt2.data.builders import opener_of
from tests.gpt2.inference.builders import chat_model, write_records

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def _user(text):
    return {"role": "user", "content": text}


def _model(text):
    return {"role": "assistant", "content": text}


_ASKED, _EARLIER = [_user("Sky?")], [_user("Hi"), _model("Hello")]
_TEXTS = dict(chosen="Blue", rejected="Red")
_TURNS = {key: [_model(text)] for key, text in _TEXTS.items()}
_CHATS = {key: _ASKED + turns for key, turns in _TURNS.items()}
_SHARE_GPT = {key: {"from": "gpt", "value": text} for key, text in _TEXTS.items()}
_TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"
_FORMS = {
    "texts": (_TEXTS | dict(prompt="Sky?"), _ASKED),
    "messages": (_TURNS | dict(prompt=_EARLIER + _ASKED), _EARLIER + _ASKED),
    "whole chats": (_CHATS, _ASKED),
    "whole chats and a prompt": (_CHATS | dict(prompt="Sky?"), _ASKED),
    "Alpaca": (_TEXTS | dict(instruction="Sky?", input=""), _ASKED),
    "ShareGPT": (_SHARE_GPT | dict(conversations=[{"from": "human", "value": "Sky?"}]), _ASKED),
    "history": (_TEXTS | dict(instruction="Sky?", history=[["Hi", "Hello"]]), _EARLIER + _ASKED),
    "Argilla's Orca": (_TEXTS | dict(input="Sky?"), _ASKED),
    "whole chats and an input": (_CHATS | dict(input="Sky?"), _ASKED),
    "HH-RLHF": ({key: f"{_TRANSCRIPT} {x}" for key, x in _TEXTS.items()}, _EARLIER + _ASKED),
    "HH-RLHF with a prompt": (_TEXTS | dict(prompt=_TRANSCRIPT), _EARLIER + _ASKED),
    "Orca": (
        _TEXTS | dict(system="Be brief", question="Sky?"),
        [{"role": "system", "content": "Be brief"}, *_ASKED],
    ),
}


@pytest.mark.parametrize(("record", "question"), _FORMS.values(), ids=_FORMS)
def test_each_form_is_recognised(record, question):
    assert kind_of([write_records([record])], opener_of()) == "pairs"
    chosen, rejected = pair_in(record, form_of(record, PAIR_FORMS), None)
    assert chosen.messages == [*question, _model("Blue")]
    assert rejected.messages == [*question, _model("Red")]
    assert chosen.answers == rejected.answers == [len(question)]


def test_two_whole_texts_are_cut_between_words():
    chosen, rejected = pair_in(
        dict(chosen="It is blue", rejected="It is black"), PAIR_FORMS[0], None
    )
    assert chosen.messages == [_user("It is "), _model("blue")]
    assert rejected.messages[-1] == _model("black")
    chosen, rejected = pair_in(
        dict(chosen="天是什么色。是蓝的", rejected="天是什么色。是红的"), PAIR_FORMS[0], None
    )
    assert chosen.messages == [_user("天是什么色。"), _model("是蓝的")]


def _start(flags, capsys):
    status = run(f"--model {chat_model()} --steps 1 --sample-every 0 {flags}", base="")
    printed = capsys.readouterr()
    return status, " ".join((printed.out + printed.err).split())


def test_only_the_answers_that_differ_are_scored(capsys):
    data = write_records([_TURNS | dict(prompt=_EARLIER + _ASKED)])
    status, printed = _start(f"--data {data}", capsys)
    assert status == 0 and printed.count("[[") == 3  # one is the legend
    assert "[[Blue<|im_end|>]]" in printed and "[[Red<|im_end|>]]" in printed


def test_a_spreadsheet_holds_pairs_too(capsys):
    Path("a.csv").write_text("Prompt;Chosen;Rejected\r\nSky?;Blue;Red\r\n", encoding="utf-8-sig")
    status, printed = _start("--data a.csv", capsys)
    assert status == 0 and "1 pair of" in printed


def test_pairs_that_are_equal_or_too_long_are_left_out_and_counted(capsys):
    pair = _TEXTS | dict(prompt="Sky?")
    data = write_records([pair, pair | dict(rejected="Blue"), pair | dict(rejected="Red" * 20)])
    status, printed = _start(f"--data {data} --seq-len 40", capsys)
    assert status == 0 and "1 pair of" in printed
    assert "the two answers are equal" in printed and "line 2 of data.jsonl" in printed
    assert "ends past a row of 40 tokens: 1 of 3 records" in printed


def test_records_that_are_examples_too_are_pairs_unless_examples_are_asked_for(capsys):
    data = write_records([_CHATS | dict(messages=_CHATS["chosen"])])
    assert "1 pair of" in _start(f"--data {data}", capsys)[1]
    assert "1 example of" in _start(f"--data {data} --loss-on answers", capsys)[1]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        (dict(question="Sky?", response_chosen="Blue", response_rejected="Red", history=[]), ""),
        (dict(prompt="Sky?", chosen_response="Blue", rejected_response="Red"), ""),
        (dict(messages=[*_ASKED, _model("Blue")], rejected_response="Red"), ""),
        (dict(query="Sky?", response="Blue", rejected_response="Red"), ""),
        (
            dict(
                input=dict(messages=_ASKED),
                preferred_output=[_model("Blue")],
                non_preferred_output=[_model("Red")],
            ),
            "",
        ),
        (dict(prompt="Sky?", good="Blue", bad="Red"), "--chosen-field good --rejected-field bad"),
    ],
)
def test_pairs_under_other_names_are_the_same_pairs(record, flags, capsys):
    printed = _start(f"--data {write_records([record])} {flags}", capsys)[1]
    sides = [f"user | Sky?<|im_end|> | <|im_start|>assistant | [[{x}<|im" for x in ("Blue", "Red")]
    assert (
        sides[0] in printed.partition("rejected:")[0]
        and sides[1] in printed.partition("rejected:")[2]
    )


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        ([dict(prompt="a", completion="b")], "--dpo-beta 0.1", 'has no pairs of answers in "ch'),
        ([_FORMS["texts"][0], dict(prompt="a", chosen="b")], "", "line 2 of data.jsonl has no"),
        ([dict(prompt=None, chosen="It is a", rejected="It is b")], "", "is empty"),
        ([_CHATS | dict(rejected="Red")], "", "one answer is a whole chat"),
        ([_FORMS["texts"][0]], "--loss-on all", "drop --completion-field and --loss-on"),
        ([_FORMS["texts"][0]], "--prompt-field asked", 'there is no "asked"'),
    ],
)
def test_a_mistake_is_named(records, flags, message, capsys):
    status, printed = _start(f"--data {write_records(records)} {flags}", capsys)
    assert status == 2 and message in printed
