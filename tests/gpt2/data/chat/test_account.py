"""Nothing in a record is dropped, or read in another way than it was meant, without a word."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

from gpt2.config import TrainConfig
from gpt2.errors import UserError
from tests.gpt2.builders import write_tokenizer
from tests.gpt2.data.builders import both_splits_of, tokens_of
from tests.gpt2.data.chat.builders import marked_examples
from tests.gpt2.inference.builders import write_records
from tests.gpt2.tokenizer.builders import like_llama_2, open_tokenizer
from tests.internals import plan_run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_PAIRS = [{"prompt": f"q{n}", "completion": f"a{n}"} for n in range(40)]
_CHAT = "{%% if tools %%}{{ tools | tojson }}{%% endif %%}{%% for m in messages %%}%s{%% endfor %%}"
_CHAT += "{%% if add_generation_prompt %%}<s>assistant:%s{%% endif %%}"
_CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"


def _plain(question, answer):
    return f"### User:\n{question}\n### Assistant:\n[{answer}<|endoftext|>]"


def _chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def _under(content, record, opening=""):
    """A record's examples under a template that writes each message's text as `content`."""
    template = _CHAT % (f"<s>{{{{ m.role }}}}:{content}</s>", opening)
    config = {"additional_special_tokens": ["<s>", "</s>", "<own>"], "chat_template": template}
    (write_tokenizer(Path("own")) / "tokenizer_config.json").write_text(json.dumps(config))
    return marked_examples(write_records([record]), "./own")


def _table(*rows, name="data.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


_THOUGHTS = {"messages": _chat("a", "<think>b</think>c", "d", "<think>e</think>f")}
_CUT = "m.content.split('</think>')[-1]"


def test_reasoning_that_a_template_cuts_from_earlier_answers_is_learnt_apart(caplog):
    assert _under(f"{{{{ m.content if loop.last else {_CUT} }}}}", _THOUGHTS) == [
        "<s>user:a</s><s>assistant:[<think>b</think>c</s>]",
        "<s>user:a</s><s>assistant:c</s><s>user:d</s><s>assistant:[<think>e</think>f</s>]",
    ]
    assert not caplog.text


def test_reasoning_that_a_template_always_cuts_is_learnt_after_its_prompt():
    assert _under(f"{{{{ {_CUT} }}}}", _THOUGHTS, opening="<think>") == [
        "<s>user:a</s><s>assistant:<think>[b</think>c</s>]",
        "<s>user:a</s><s>assistant:c</s><s>user:d</s><s>assistant:<think>[e</think>f</s>]",
    ]


_FUNCTION, _CALL = {"name": "tide"}, {"name": "tide", "arguments": {"at": 7}}
_AS_SENT = {"id": "1", "type": "function", "function": _CALL | {"arguments": '{"at": 7}'}}
_ASKED, _SAID = _chat("a", "c")


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": [{"type": "function", "function": _FUNCTION}],
            "messages": [
                _ASKED,
                {"role": "assistant", "content": None, "tool_calls": [_AS_SENT]},
                {"role": "tool", "tool_call_id": "1", "content": "b"},
                _SAID,
            ],
        },
        {
            "tools": json.dumps([_FUNCTION]),
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": json.dumps(_CALL)},
                {"from": "observation", "value": "b"},
                {"from": "gpt", "value": "c"},
            ],
        },
    ],
)
def test_the_template_gets_the_tools_and_calls_are_scored(record, caplog):
    tools = json.dumps([{"type": "function", "function": _FUNCTION}])
    turns = "<s>user:a</s><s>assistant:[%s</s>]<s>tool:b</s><s>assistant:[c</s>]"
    assert _under("{{ m.content }}" + _CALLS, record) == [tools + turns % json.dumps(_CALL)]
    assert not caplog.text
    (without_calls,) = _under("{{ m.content }}", record)
    assert without_calls.endswith("<s>assistant:</s><s>tool:b</s><s>assistant:[c</s>]")
    assert 'leaves out the "tool_calls" of the assistant' in caplog.text


def test_all_that_a_template_leaves_out_is_counted(caplog):
    record = {
        "system": "Be brief",
        "messages": [_ASKED | {"name": "Otter"}, _SAID | {"reasoning_content": "hm"}],
        "chat_template_kwargs": {"mood": "!", "enable_thinking": False},
    }
    (text,) = _under("{{ mood if m.role == 'system' else m.content }}", record)
    assert text == "<s>system:!</s><s>user:a</s><s>assistant:[c</s>]"
    parts = ['"enable_thinking"', "text of the system", '"name" of the user', '"reasoning_content"']
    assert len(caplog.messages) == len(parts)
    for part in parts:
        assert any(part in x and "1 of 1 record, first at line 1" in x for x in caplog.messages)


def test_an_answers_own_special_token_is_one_id_and_others_are_named(caplog):
    (text,) = _under("{{ m.content }}", {"messages": _chat("a", "<own>")})
    assert not caplog.text
    assert text.endswith("[<own></s>]")
    _under("{{ m.content }}", {"messages": _chat("<own>", "b</s>c")})
    assert "spells out <own>, which stays text" in caplog.text
    assert "spells out </s>, which stays text" in caplog.text


def test_a_passage_joins_the_question_and_other_fields_are_named(caplog):
    name = _table(["Instruction", "Input", "Output", "Source", ""], ["Say", "Hi", "Yo", "web", ""])
    fields = dict(prompt_field="Instruction", completion_field="Output")
    assert marked_examples(name) == marked_examples(name, **fields) == [_plain("Say\n\nHi", "Yo")]
    assert caplog.messages == ['These fields of data.csv are not used: "Source" (1 record).'] * 2


def test_bad_and_a_few_empty_answers_are_left_out_and_counted(caplog):
    changes = {3: {"completion": ""}, 7: {"completion": None}, 9: {"label": False}}
    records = [{"label": True} | pair | changes.get(n, {}) for n, pair in enumerate(_PAIRS)]
    assert len(marked_examples(write_records(records))) == 37
    assert "an answer is empty: 2 of 40 records, first at line 4 of data.jsonl" in caplog.text
    assert '"label" is false (rename that field to keep them): 1 of 40' in caplog.text
    with pytest.raises(UserError, match=r"line 4 of data.jsonl, an answer is empty. 2 of the 10"):
        marked_examples(write_records(records[:10]))


_AS_JSON = json.dumps(_chat("Hi", "Yo"))


@pytest.mark.parametrize(
    ("line", "question", "answer"),
    [
        ('{"question": "Hi", "answer": 19.90}', "Hi", "19.90"),
        ('{"prompt": "Hi", "completion": true}', "Hi", "true"),
        ('{"instruction": "Hi", "input": NaN, "output": "Yo"}', "Hi", "Yo"),
        ('{"instruction": "Hi", "context": "there", "response": "Yo"}', "Hi\n\nthere", "Yo"),
        ('{"prompt": "[{{1, 2}}]", "completion": "Yo"}', "[{{1, 2}}]", "Yo"),
        (json.dumps({"prompt": _AS_JSON, "completion": _AS_JSON}), _AS_JSON, _AS_JSON),
    ],
)
def test_json_is_read_as_typed(line, question, answer):
    Path("data.jsonl").write_text(line)
    assert marked_examples("data.jsonl") == [_plain(question, answer)]


def test_tables_are_read_as_people_save_them():
    expected, (user, answer) = [_plain("Hi, you", "Yo")], _chat("Hi, you", "Yo")
    Path("spaced.csv").write_text('"prompt", "completion"\n"Hi, you", "Yo"\n')
    assert marked_examples("spaced.csv") == expected
    Path("excel.txt").write_bytes("q\ta\r\nHi, you\tYo\r\n".encode("utf-16"))
    assert marked_examples("excel.txt", prompt_field="q", completion_field="a") == expected
    assert marked_examples(_table(["messages"], [f"[{user}\n {answer}]"])) == expected  # by pandas
    header = ["prompt", "completion"]
    assert marked_examples(_table(header, [f"[{user}]", f"[{answer}]"])) == expected
    assert marked_examples(_table(header, [" [{{1}}]", _AS_JSON])) == [_plain(" [{{1}}]", _AS_JSON)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["prompt", "completion", "Completion"], ["a", "b", "c"]], "several columns named"),
        ([["prompt", "completion"], ["[{'role': 'user', 'content': array(", "b"]], "not a list"),
    ],
)
def test_a_table_that_cannot_be_read_as_meant_is_refused(rows, cause):
    with pytest.raises(UserError, match=cause):
        marked_examples(_table(*rows))


def test_a_table_that_trains_as_text_names_its_other_columns(caplog):
    tokens_of(_table(["text", "label"], ["fine", "1"]))
    assert 'Only the "text" of data.csv is read, and not its "label".' in caplog.text
    tokens_of(write_records([{"text": "fine", "stars": math.pi}]))
    assert 'not its "stars"' in caplog.text
    assert marked_examples(_table(["Question", "Answer"], ["Hi", "Yo"])) == [_plain("Hi", "Yo")]


def test_rows_that_have_their_start_and_end_tokens_get_no_second_ones():
    like_llama_2().save("tokenizer.json")
    options = dict(tokenizer=open_tokenizer("tokenizer.json"), vocab_size=999)
    expected = tokens_of(write_records([{"text": "the otter"}] * 3), **options)
    wrapped = write_records([{"text": "<s>the otter</s>\n"}] * 3, "wrapped.jsonl")
    np.testing.assert_equal(tokens_of(wrapped, **options), expected)


def test_validation_data_is_never_trained_on():
    Path("data").mkdir()
    for name, some in (("all", _PAIRS), ("train", _PAIRS[:30]), ("valid", _PAIRS[30:])):
        write_records([pair | {"text": "words"} for pair in some], f"data/{name}.jsonl")
    settings = dict(loss_on="answers", kernels="numpy")
    for data, counts in (("data", 60), ("data/all.jsonl", 30), ("data/valid.jsonl", 10)):
        config = TrainConfig(data=data, val_data="data/valid.jsonl", **settings)
        examples = plan_run(config).examples
        assert (len(examples.inputs[0].training), len(examples.validation)) == (counts, 10)
    with pytest.raises(UserError, match=r"all\.jsonl lies beside the splits.*--val-data"):
        both_splits_of("data")


@pytest.mark.parametrize("texts", [("Hi", "Hello", "{}+1", "?"), ("Write a poem", "{} geese")])
def test_a_tenth_is_held_out_of_chats_that_open_alike(texts):
    write_records({"messages": _chat(*(x.format(n) for x in texts))} for n in range(100))
    assert len(plan_run(TrainConfig(data="data.jsonl", kernels="numpy")).examples.validation) == 10


@pytest.mark.parametrize(
    ("record", "limit"),
    [
        ({"prompt": "a", "completion": "word " * 4_000_000}, "1,000,000 characters"),
        ({"messages": _chat("a", "b") * 2000}, "1,000 messages"),
    ],
    ids=["characters", "messages"],
)
def test_a_record_past_a_limit_is_left_out_before_it_is_rendered(record, limit, caplog):
    assert marked_examples(write_records([record, _PAIRS[0]])) == [_plain("q0", "a0")]
    assert f"past the limit of {limit}: 1 of 2 records, first at line 1" in caplog.text


def _calling(function, content=""):
    answer = {"role": "assistant", "content": content, "tool_calls": [function]}
    return {"messages": [_ASKED, answer]}


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_calls_arguments_are_learnt_under_any_usual_name(key):
    (text,) = _under(_CALLS, _calling({"name": "f", key: {"x": 1}}))
    assert text.endswith('[{"name": "f", "arguments": {"x": 1}}</s>]')
    with pytest.raises(UserError, match='has "kwargs", and no "arguments"'):
        _under(_CALLS, _calling({"name": "f", "kwargs": {"x": 1}}))


def test_the_nulls_with_which_parquet_pads_objects_are_not_learnt():
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    records = [_calling({"name": "f", "arguments": {key: 1}}) for key in "xy"]
    expected = [_under(_CALLS, record)[0] for record in records]
    parquet.write_table(pyarrow.Table.from_pylist(records), "data.parquet")
    assert marked_examples("data.parquet", "./own") == expected


def test_what_a_template_drops_is_noticed_even_if_the_text_spells_it(caplog):
    record = _calling({"name": "search", "arguments": {}}, "Let me search")
    record["messages"] += _chat("0", "10")
    record["messages"][-1]["train"] = 0
    (text,) = _under("{{ m.content }}", record)
    assert "<s>assistant:Let me search</s>" in text
    assert 'the "tool_calls" of the assistant' in caplog.text and 'the "train" of' in caplog.text


def test_a_column_of_other_tools_is_only_unused(caplog):
    assert marked_examples(_table(["prompt", "completion", "Tools"], "ab!")) == [_plain("a", "b")]
    assert 'not used: "Tools"' in caplog.text
