"""Training and scoring on questions and chats, in the files in which people keep them."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pytest

from gpt2._data.chat.example_files import ExampleReader
from gpt2._data.chat.record_files import kind_of
from gpt2._tokenizer.tokenizers import ByteTokenizer
from gpt2.chatting import Chat
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError
from gpt2.evaluation import evaluate
from gpt2.exporting import export
from tests.gpt2.builders import history, read_metrics, run, write_tokenizer
from tests.gpt2.data.builders import opener_of
from tests.gpt2.data.chat.builders import marked_examples
from tests.gpt2.inference.builders import write_records
from tests.internals import plan_run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_SMALL = "--kernels numpy --n-layer 1 --n-embd 32"
_USER, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
_PLAIN = "### User:\nHi\n### Assistant:\n[Yo<|endoftext|>]"


def _sums(count, name="data.jsonl"):
    return write_records(
        [{"prompt": f"{n}+1", "completion": str(n + 1)} for n in range(count)], name
    )


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [_USER, _ANSWER]},
        {"messages": [x | {"content": [{"text": x["content"]}]} for x in (_USER, _ANSWER)]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"prompt": "Hi", "completion": "Yo", "id": 3},
        {"Prompt": [_USER], "Completion": [_ANSWER]},
        {"instruction": "Hi", "input": "", "output": "Yo"},
    ],
)
def test_each_form_is_known_by_its_fields_in_each_kind_of_file(record):
    import pyarrow.parquet

    write_records([record])
    Path("data.json").write_text(json.dumps([record], indent=2))
    Path("data.jsonl.gz").write_bytes(gzip.compress(Path("data.jsonl").read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "data.parquet")
    names = ["data.jsonl", "data.json", "data.jsonl.gz", "data.parquet", "data.csv"]
    with Path("data.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([record, record.values()])
    assert [marked_examples(name) for name in names] == [[_PLAIN]] * len(names)


def test_other_fields_are_named_and_every_token_may_be_scored():
    name = write_records([{"q": "Hi", "a": 42}])
    assert kind_of([name], opener_of()) == "text"
    fields = dict(prompt_field="q", completion_field="a")
    assert marked_examples(name, **fields) == [_PLAIN.replace("Yo", "42")]
    assert marked_examples(name, **fields, loss_on="all") == [
        "#[## User:\nHi\n### Assistant:\n42<|endoftext|>]"
    ]


def test_a_record_with_a_text_field_stays_text_unless_asked():
    name = write_records([{"instruction": "H", "input": "i", "output": "Yo", "text": "Hi Yo"}])
    assert kind_of([name], opener_of()) == "text"
    assert marked_examples(name, loss_on="answers") == [_PLAIN.replace("Hi", "H\n\ni")]
    name = write_records([{"question": "Who?", "answer": "The otter", "text": "A passage."}])
    with pytest.raises(UserError, match=r"--text-field text .* or --loss-on answers"):
        kind_of([name], opener_of())


_TURN = "<s>{{ m.role }}:{{ %s }}</s>\n"
_CHAT = "{%% for m in messages %%}%s{%% endfor %%}"
_CHAT += "{%% if add_generation_prompt %%}<s>assistant:{%% endif %%}"


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            _TURN % "m.content",
            "<s>user:a</s>\n<s>assistant:[b </s>]\n<s>user:c</s>\n<s>assistant:[d</s>]",
        ),
        (
            _TURN % "m.content | trim",
            "<s>user:a</s>\n<s>assistant:[b</s>]\n<s>user:c</s>\n<s>assistant:[d</s>]",
        ),
        (  # as Qwen3 adds an empty thought to the last answer alone
            _TURN % "('hm' if loop.last and m.role != 'user' else '') ~ m.content",
            "<s>user:a</s>\n<s>assistant:[b </s>]\n<s>user:c</s>\n<s>assistant:[hmd</s>]",
        ),
        (  # as Mistral moves the system's message to the last question
            _TURN % "('!' if loop.revindex < 3 and m.role == 'user' else '') ~ m.content",
            "<s>user:!a</s>\n<s>assistant:[b </s>] and then "
            "<s>user:a</s>\n<s>assistant:b </s>\n<s>user:!c</s>\n<s>assistant:[d</s>]",
        ),
        (
            "{{ m.content }};",
            "a;<s>assistant:[b <|endoftext|>] and then a;b ;c;<s>assistant:[d<|endoftext|>]",
        ),
    ],
)
def test_each_answer_is_scored_through_the_end_of_its_turn(turn, expected):
    config = {"additional_special_tokens": ["<s>", "</s>"], "chat_template": _CHAT % turn}
    (write_tokenizer(Path("own")) / "tokenizer_config.json").write_text(json.dumps(config))
    roles = ["user", "assistant"] * 2
    messages = [dict(role=r, content=x) for r, x in zip(roles, ["a", "b ", "c", "d"], strict=True)]
    examples = marked_examples(write_records([{"messages": messages}]), "./own")
    assert examples == expected.split(" and then ")


def test_a_special_token_in_a_message_stays_text():
    with opener_of() as opener:
        name = write_records([{"prompt": "<|endoftext|>", "completion": "a<|endoftext|>b"}])
        (example,) = ExampleReader(opener, ByteTokenizer()).read([name]).training
    assert example.ids[example.is_scored].tolist() == [*b"a<|endoftext|>b", 256]
    assert example.ids.tolist().count(256) == 1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [_USER]}, "no answer to learn"),
        ({"messages": [_USER, _ANSWER | {"weight": 0}]}, "no answer to learn"),
        ({"messages": [_USER, {"role": "narrator", "content": "x"}]}, "the role 'narrator'"),
        ({"messages": [_USER, {"role": "assistant", "tool_calls": [{}]}]}, 'needs a "name"'),
        ({"messages": ["Hi", "Yo"]}, 'needs a "role"'),
        ({"messages": "Hi"}, "is not a list"),
        ({"prompt": "Hi", "completion": None}, "an answer is empty"),
        ({"prompt": "Hi", "completion": " "}, "an answer is empty"),
        ({"prompt": "", "completion": "Yo"}, '"prompt" is empty'),
        ({"prompt": {"a": 1}, "completion": "Yo"}, '"prompt" is not text'),
        ({"prompt": "\ud83d", "completion": "Yo"}, "half of a character"),
        ({"text": "Hi"}, "Its fields are text"),
    ],
)
def test_a_bad_record_is_an_error_with_its_line(record, cause):
    with pytest.raises(UserError, match=f"line 2 of data.jsonl.*{cause}"):
        marked_examples(write_records([{"messages": [_USER, _ANSWER]}, record]))


def test_a_table_whose_first_row_is_bad_is_not_taken_for_plain_text(capsys):
    Path("data.csv").write_text("prompt,completion\nWell, why?,Because\n")
    assert run("--data data.csv") == 2
    assert "line 2 of data.csv has 3 cells" in capsys.readouterr().err


def test_a_run_counts_epochs_shows_an_example_and_reports_what_is_too_long(capsys):
    with Path(_sums(40)).open("a") as file:
        file.write(json.dumps({"prompt": "long " * 99, "completion": "no"}))
    assert run("--data data.jsonl --seq-len 80 --batch-size 2 --out run", base=_SMALL) == 0
    printed = capsys.readouterr().err
    assert "ends past a row of 80 tokens: 1 of 41 records" in printed
    assert "pass --seq-len 523 for line 41 of data.jsonl" in printed
    assert "36 examples" in printed
    assert "packed into 18 rows" in printed
    assert "| ### Assistant:" in printed
    assert "<|endoftext|>]]" in printed
    assert max(read_metrics(Path("run"), "loss")) == 3 * 18 // 2


def test_the_loss_is_the_mean_over_the_scored_tokens_of_the_update_as_in_evaluate():
    flags = f"--data {_sums(16)} --val-data data.jsonl --steps 1 --lr 0 --seq-len 80"
    assert run(f"{flags} --batch-size 2 --micro-batches 4 --out run", base=_SMALL) == 0
    scores = evaluate("./run", data="data.jsonl", kernels="numpy")["data"]
    assert (scores["tokens"], scores["examples"]) == (9 * 2 + 7 * 3, 16)
    _, step, validation = history("run")
    assert validation["val_tokens"] == scores["tokens"]
    assert [step["loss"], validation["val_loss"]] == pytest.approx([scores["loss"]] * 2, abs=1e-5)


def test_a_run_resumes_bit_for_bit_and_notices_other_examples(capsys):
    flags = f"--data {_sums(30)} {_sums(12, 'more.jsonl')} --data-weights 1 2 --dropout 0.1"
    assert run(f"{flags} --steps 6 --checkpoint-every 3 --out whole", base=_SMALL) == 0
    shutil.copytree("whole", "resumed")
    shutil.rmtree("resumed/checkpoints/step_00000006")
    assert run("--resume --out resumed", base="") == 0
    assert history("resumed") == history("whole")
    _sums(31)
    assert run("--resume --steps 7 --out whole", base="") == 2
    assert "examples have changed" in capsys.readouterr().err
    assert run("--resume --steps 7 --accept-changed-data --out whole", base="") == 0


def test_a_model_learns_its_answers_and_keeps_the_plain_template(caplog):
    from transformers import AutoTokenizer

    Path("facts.csv").write_text("prompt,completion\nsky,blue\ngrass,green\n")
    flags = "--data facts.csv --steps 250 --batch-size 2 --lr 0.01 --out run"
    assert run(flags, base="--kernels numpy --n-layer 2 --n-embd 48") == 0
    caplog.clear()
    chat = Chat("./run", kernels="numpy")
    assert "".join(chat.stream("grass", SampleConfig(temperature=0, max_tokens=20))) == "green"
    assert "no chat template" not in caplog.text

    export("./run", "hf")
    text = AutoTokenizer.from_pretrained("hf").apply_chat_template([_USER, _ANSWER], tokenize=False)
    assert text == _PLAIN.replace("[", "").replace("]", "") + "\n"


def test_a_question_is_never_both_trained_on_and_held_out():
    write_records([{"prompt": f"q{n % 25}", "completion": str(n)} for n in range(100)])
    examples = plan_run(TrainConfig(data="data.jsonl", kernels="numpy")).examples
    trained, held = (
        {x.ids[: x.answer_start].tobytes() for x in part}
        for part in (examples.inputs[0].training, examples.validation)
    )
    assert len(held) == 2
    assert len(trained) == 23
    assert not held & trained
    assert examples.seq_len == 64
