"""`gpt2 generate`, `gpt2 evaluate --generate`, and the repetition penalty."""

import csv
import io
import json
import re
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

from gpt2 import chat, evaluate, generate, generating, sample
from gpt2._inference.generation import generate as draw_tokens
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.errors import UserError
from gpt2.sampling import Sampler
from tests.compare import assert_close
from tests.gpt2.builders import MODERN, ON_CPU, ON_NUMPY, ON_TRITON, SMALL, history, model_on, run
from tests.gpt2.inference.builders import saved_llama, write_records
from tests.gpt2.tokenizer.builders import LINES
from tests.internals import Decoder, logits_of

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_QUESTIONS = [line[: 3 + 7 * n] for n, line in enumerate(LINES[:9])]


@pytest.mark.parametrize("config", [SMALL, MODERN], ids=["gpt2", "qwen3"])
@pytest.mark.parametrize("kind", [ON_NUMPY[0], *ON_CPU, *ON_TRITON])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_prompts_of_different_lengths_get_the_logits_of_each_alone(kind, config):
    prompts = [[5, 6, 7, 8, *range(20, 33)], [5, 6, 7], [5, 6, 9, 1], [5, 6, 9, 1], [5, 6, 7, 8, 2]]
    decoder, exact = Decoder(model_on(kind, config), 6, 19), model_on(("numpy", "float64"), config)
    decoder.start(prompts)
    decoder.move(4, 1)
    kept = [prompts[0], prompts[4], prompts[2]]
    decoder.feed([3, 3, 3], list(map(len, kept)))
    expected = [logits_of(exact, np.array([[*prompt, 3]]))[0, -1] for prompt in kept]
    assert_close(decoder.logits(), np.array(expected), kind[1], slack=4)


def test_rows_that_end_or_outgrow_the_window_leave_the_others_as_they_are():
    model, config = model_on(("numpy", "float64")), SampleConfig(max_tokens=25, temperature=2)
    prompts = {number: list(range(1, 2 + 3 * number)) for number in range(6)}

    def written(some):
        texts, ended = {number: [] for number in some}, set()
        for number, token in draw_tokens(Decoder(model, len(some), 12), some, config, ended=ended):
            texts[number].append(token)
            if len(texts[number]) == 3 + 5 * (number * 5 % 6):
                ended.add(number)
        return texts

    assert written(prompts) == {n: written({n: prompt})[n] for n, prompt in prompts.items()}


def _generate(*flags, data="data.jsonl"):
    common = f"--model ./model --data {data} --out out.jsonl --kernels numpy --max-tokens 8"
    return generate.main([*common.split(), *flags])


def _lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def test_each_record_gets_the_answer_that_chat_or_sample_gives_it_alone():
    saved_llama()
    records = [{"id": n, "question": question} for n, question in enumerate(_QUESTIONS)]
    write_records(records)
    config = SampleConfig(max_tokens=8, temperature=0)
    assert _generate("--batch-size", "4", "--system", "Be brief") == 0
    talk, expected = Chat("./model", system="Be brief", kernels="numpy"), []
    for record in records:
        talk.reset()
        expected.append(record | {"generated": talk.reply(record["question"], config)})
    assert [{key: line[key] for key in expected[0]} for line in _lines()] == expected
    assert len({line["generated"] for line in expected}) > 5

    Path("lines.txt").write_text("\n".join(_QUESTIONS), encoding="utf-8")
    assert _generate("--no-template", "--overwrite", data="lines.txt") == 0
    plain = Sampler("./model", kernels="numpy").complete(_QUESTIONS, config)
    assert [line["generated"] for line in _lines()] == plain


def test_an_interrupted_file_goes_on_to_the_same_answers(monkeypatch):
    saved_llama()
    write_records({"prompt": question} for question in _QUESTIONS)
    flags = "--temperature", "1", "--batch-size", "4"
    assert _generate(*flags) == 0
    whole, start, batches = Path("out.jsonl").read_bytes(), Decoder.start, []

    def interrupted(decoder, prompts, **options):
        batches.append(len(prompts))
        if len(batches) == 2:
            raise KeyboardInterrupt
        start(decoder, prompts, **options)

    monkeypatch.setattr(Decoder, "start", interrupted)
    assert _generate(*flags, "--overwrite") == 130
    assert len(_lines()) == 4
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-5])  # a torn line
    assert _generate(*flags) == 0
    assert Path("out.jsonl").read_bytes() == whole
    assert batches == [4, 4, 4, 2]


def test_a_file_with_anything_else_in_it_is_left_as_it_is(capsys):
    saved_llama()
    write_records([{"prompt": "the otter"}])
    assert _generate() == 0
    before = Path("out.jsonl").read_bytes()
    assert _generate("--max-tokens", "9") == 2
    assert "answers from another value of max_tokens" in capsys.readouterr().err
    saved_llama(spread=0.1)
    assert _generate() == 2
    assert "answers from another model" in capsys.readouterr().err
    assert _generate(data=write_records([{"prompt": "mill"}], "other.jsonl")) == 2
    assert "something else than these answers, at line 1" in capsys.readouterr().err
    assert _generate("--overwrite", data="out.jsonl") == 2
    assert Path("out.jsonl").read_bytes() == before


def test_a_question_that_cannot_be_asked_gets_null_and_is_counted(capsys):
    saved_llama()
    write_records({"prompt": text} for text in ("7 " * 200, "the otter", ""))
    assert _generate() == 0
    assert [line["generated"] is None for line in _lines()] == [True, False, True]
    printed = capsys.readouterr().err
    assert "longer than the model's context: 1 of 3 records, first at line 1" in printed
    assert "the question is empty: 1 of 3 records, first at line 3" in printed


@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_the_repetition_penalty_is_that_of_transformers(penalty):
    model, words = saved_llama(None, spread=0.05)
    inputs = words("the otter mends the", return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=30, do_sample=False, repetition_penalty=penalty)
    sampler = Sampler("./model", kernels="numpy")
    with_it, without = (
        sampler.complete(
            "the otter mends the", sampler.config(max_tokens=30, temperature=0, **more)
        )
        for more in ({"repetition_penalty": penalty}, {})
    )
    written = ids[0, inputs["input_ids"].shape[1] :]
    assert with_it == [words.decode(written, skip_special_tokens=True)] != without


def test_a_run_and_evaluate_give_the_share_of_right_answers(capsys):
    rows = [["sky", "blue"], ["grass", "green"], ["coal", "black"]]
    for name, some in (
        ("facts.csv", [*rows, ["sky", "blue"], ["sky", "blue?"]]),
        ("test.csv", [*rows, ["snow", "blue?"]]),
    ):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([["thing", "colour"], *some])
    flags = "--data facts.csv --val-data facts.csv --prompt-field thing --completion-field colour"
    flags += " --steps 300 --batch-size 2 --lr 0.01 --out run"
    assert run(flags, base="--kernels numpy --n-layer 2 --n-embd 48") == 0
    summary = r"Exact match on 5 held-out examples: 0.0% before training, and 80.0% after step \d+."
    assert re.search(summary, capsys.readouterr().err)
    assert [x["exact_match"] for x in history("run") if "exact_match" in x][::4] == [0, 0.8]

    flags = "--model ./run --data test.csv --generate --kernels numpy --json scores.json --out"
    for _ in range(2):  # the second replaces the answers of the first
        assert evaluate.main([*flags.split(), "all.jsonl"]) == 0
    scores = json.loads(Path("scores.json").read_text())["data"]
    assert (scores["exact_match"], scores["examples"]) == (0.75, 4)
    assert "line 5 of test.csv\n  asked     snow\n  expected  blue?" in capsys.readouterr().err
    assert [line["exact_match"] for line in _lines("all.jsonl")] == [True, True, True, False]
    assert evaluate.main([*flags.split(), "test.csv"]) == 2

    Path("prose.txt").write_text("The sky is blue.")  # which has none of the run's columns
    assert evaluate.main("--model ./run --data prose.txt --kernels numpy".split()) == 0


def test_sample_and_a_piped_chat_point_to_the_right_command(monkeypatch, capsys):
    saved_llama()
    flags = ["--model", "./model", "--kernels", "numpy", "--max-tokens", "2"]
    assert sample.main(flags) == 0
    assert "use `gpt2 chat`" in capsys.readouterr().err

    asked, stream = [], Chat.stream
    monkeypatch.setattr(Chat, "stream", lambda *x: asked.append(x[1]) or stream(*x))
    piped = io.BytesIO("東京\nmill\nkite\n".encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped, "cp1252"))  # as on Windows
    assert chat.main(flags) == 0
    assert asked[0] == "東京"
    assert capsys.readouterr().err.count("`gpt2 generate` answers each alone") == 1
    with pytest.raises(UserError, match="must be text, and not a list"):
        Sampler("./model", kernels="numpy").stream(["a", "b"])


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", "id,text\n1,the otter", ["--template"]),
        ("a.csv", "prompt,completion,,\nthe otter,a,,", []),
        ("a.txt", "question\tid\r\nthe otter\t1", []),
        ("a.jsonl", '{"question": "the otter", "answer": ["a", "b"], "x": [NaN, 1e999]}', []),
        ("a.jsonl", '{"prompt": "the otter", "completion": {"a": 1}}', []),
    ],
)
def test_ordinary_files_ask_the_same_question(name, content, flags):
    saved_llama()
    Path(name).write_text(content)
    assert _generate(*flags, data=name) == 0
    config = SampleConfig(max_tokens=8, temperature=0)
    expected = Chat("./model", kernels="numpy").reply("the otter", config)
    assert [line["generated"] for line in _lines()] == [expected]
    assert "NaN" not in Path("out.jsonl").read_text()


def test_answers_of_another_template_or_of_no_known_model_are_not_taken_as_done(capsys):
    saved_llama()
    write_records([{"prompt": "the otter"}])
    assert _generate() == 0
    Path("model/chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert _generate() == 2
    assert "answers from another chat template" in capsys.readouterr().err
    Path(".out.jsonl.origin").unlink()
    assert _generate() == 2
    assert "no .out.jsonl.origin says which model's" in capsys.readouterr().err


def test_columns_of_one_name_all_reach_the_answers():
    saved_llama()
    Path("data.csv").write_text("note,prompt,note,,\na,the otter,b,c,d\n", encoding="utf-8")
    assert _generate(data="data.csv") == 0
    [line] = _lines()
    del line["generated"], line["finish_reason"]
    kept = {"note": "a", "note (column 3)": "b", "": "c", "(column 5)": "d"}
    assert line == {"prompt": "the otter", **kept}


@pytest.mark.parametrize("name", ["answers.csv", "answers.tsv"])
def test_a_table_of_answers_is_text_to_a_spreadsheet_and_goes_on_after_any_cut(name):
    saved_llama()
    prompts = ["=1+1", 'two\nlines, "né"', "-5", " @sum"]
    write_records({"prompt": prompt, "n": n} for n, prompt in enumerate(prompts))
    arguments = dict(model="./model", data="data.jsonl", out=name, max_tokens=3, kernels="numpy")
    generating.generate(**arguments)
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="," if name.endswith("csv") else "\t"))
    assert [row["prompt"] for row in rows] == ["'=1+1", prompts[1], "-5", "' @sum"]
    assert list(rows[3].items())[1::2] == [("n", "3"), ("finish_reason", "length")]
    whole = Path(name).read_bytes()
    for cut in (2, whole.index(b"lines"), len(whole) - 1):
        Path(name).write_bytes(whole[:cut])
        generating.generate(**arguments)
        assert Path(name).read_bytes() == whole


def test_a_records_numbers_stay_as_written_and_an_answer_says_why_it_ends():
    saved_llama()
    start = '{"prompt": "a", "n": [12345678901234567890.5, 19.90, 1e999], "generated": '
    Path("data.jsonl").write_text(start.replace(', "generated": ', "}"))
    assert _generate() == 0
    assert Path("out.jsonl").read_text(encoding="utf-8").startswith(start)
    [line] = _lines()
    assert line["finish_reason"] == "length"
    assert _generate("--overwrite", f"--stop={line['generated'][0]}") == 0
    assert _lines()[0]["finish_reason"] == "stop"


def test_a_second_process_may_not_write_the_same_answers(capsys):
    saved_llama()
    write_records([{"prompt": "a"}])
    with filelock.FileLock(".out.jsonl.lock"):
        assert _generate() == 2
    assert "another process is writing" in capsys.readouterr().err
