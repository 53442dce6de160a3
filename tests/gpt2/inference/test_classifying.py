"""A table of texts and labels makes a classifier."""

import contextlib
import csv
import json
from pathlib import Path

import pytest
import torch

from gpt2 import compare, evaluate
from gpt2._data.chat import record_files
from gpt2.chatting import Chat
from gpt2.exporting import export
from gpt2.generating import generate
from tests.gpt2.builders import history, run
from tests.gpt2.formats.builders import open_model
from tests.gpt2.inference.builders import saved_llama

_LABELS = {"otter": "blue", "mill": "blue kite", "kite": "=red"}  # one starts as another does
_BASE = "--kernels numpy --model ./model --sample-every 0"


def _table(name, rows, header=("Text", "Label")):
    with Path(name).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def _rows(numbers):
    return [(f"{n} {word}", label) for n in numbers for word, label in _LABELS.items()]


def _labels_of(model):
    return open_model(model).generation_config.get("answer_labels")


@pytest.fixture(scope="module", autouse=True)
def _runs(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("classifying")):
        saved_llama()
        _table("train.csv", _rows(range(30)))
        _table("test.csv", [*_rows(range(30, 34)), ("7 otter", "=red"), ("8 mill", "green")])
        assert run("--data train.csv --lr 0.003 --steps 150 --out good", _BASE) == 0
        assert run("--data train.csv --lr 0 --steps 1 --out poor", _BASE) == 0
        yield


def test_the_start_says_so_and_validations_give_the_accuracy(capsys):
    assert run("--data train.csv --steps 1 --out said", _BASE) == 0
    printed = capsys.readouterr()
    assert "one of 3 labels: =red, blue, blue kite" in printed.err and "accuracy 0." in printed.out
    assert history("good")[-1]["exact_match"] == 1


def test_the_table_is_read_once_for_its_labels_and_once_for_its_examples(monkeypatch):
    readings, read = [], record_files.records_in
    monkeypatch.setattr(record_files, "records_in", lambda *x: readings.append(x) or read(*x))
    assert run("--data train.csv --steps 1 --out once", _BASE) == 0
    assert len(readings) == 2


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--text-field text", _rows(range(30))),
        ("--model tiny", _rows(range(30))),
        ("", [(f"the otter {n}", n) for n in range(90)]),
    ],
    ids=["by a flag", "with random weights", "with labels that never repeat"],
)
def test_it_stays_text(flags, rows):
    _table("other.csv", rows)
    assert (
        run(
            f"--data other.csv --steps 1 --seq-len 16 --out text --overwrite {flags}",
            _BASE,
        )
        == 0
    )
    assert _labels_of("./text") is None and "exact_match" not in history("text")[-1]


def test_even_an_untaught_model_answers_with_a_label_and_its_probability():
    generate("./poor", "test.csv", "answers.jsonl", kernels="numpy", batch_size=5)
    theirs, words = saved_llama()
    labels = {x: words.encode(f"{x}<|im_end|>") for x in _LABELS.values()}
    for line in map(json.loads, Path("answers.jsonl").read_text().splitlines()):
        chat, own = [{"role": "user", "content": line["text"]}], labels[line["generated"]]
        asked = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        logits, expected = theirs(torch.tensor([asked + own])).logits[0, len(asked) - 1 :], 1
        for n in range(len(own)):
            allowed = sorted({ids[n] for ids in labels.values() if ids[:n] == own[:n]})
            assert allowed[logits[n, allowed].argmax()] == own[n]
            expected *= logits[n, allowed].softmax(0).max().item()
        assert line["confidence"] == pytest.approx(expected, abs=2e-4)
    assert Chat("./poor", kernels="numpy").reply("anything") in labels


@pytest.mark.parametrize("model", ["./good", "good-hf", "good.gguf"])
def test_evaluation_goes_by_label_also_for_an_export(model, capsys):
    if model != "./good":
        export("./good", model)
    flags = f"--model {model} --data test.csv --kernels numpy --json scores.json"
    assert evaluate.main([*flags.split(), "--out", "scored.csv"]) == 0
    scores = json.loads(Path("scores.json").read_text())["data"]
    assert scores["accuracy"] == pytest.approx(12 / 14)
    assert scores["per_label"] == {
        "=red": {"precision": 1, "recall": 0.8, "examples": 5},
        "blue": {"precision": 0.8, "recall": 1, "examples": 4},
        "blue kite": {"precision": 0.8, "recall": 1, "examples": 4},
        "green": {"precision": 0, "recall": 0, "examples": 1},
    }
    assert "=red was taken for blue: 1" in capsys.readouterr().out
    assert ",'=red,'=red,stop," in Path("scored.csv").read_text(encoding="utf-8")


def test_a_run_from_a_classifier_keeps_its_columns_and_labels_only_for_more_such_rows():
    more = _table("more.csv", [(text, label) for text, label in _rows(range(20)) if "b" in label])
    Path("book.txt").write_text("the otter and the mill " * 200)
    base = "--kernels numpy --model ./good --sample-every 0 --steps 1 --overwrite --out next"
    for flags, labels in ((f"--data {more}", 3), ("", 3), ("--data book.txt", 0)):
        assert run(flags, base) == 0 and len(_labels_of("./next") or ()) == labels
    assert run("--resume --steps 3 --out poor", "") == 0 and len(_labels_of("./poor")) == 3


def test_compare_shows_the_accuracy_and_only_the_settings_that_matter(capsys):
    assert compare.main(["poor", "good"]) == 0
    best = capsys.readouterr().out.splitlines()[1]
    assert best.startswith("good") and "100.0%" in best and best.endswith("--steps 150 --lr 0.003")


def test_a_system_message_is_computed_once_a_step_and_the_loss_stays():
    rows = [(*row, "Name the colour of this.") for row in _rows(range(30))]
    flags = f"--data {_table('told.csv', rows, ('text', 'label', 'system'))} --val-data told.csv"
    assert run(f"{flags} --steps 2 --val-tokens 9999 --out told", _BASE) == 0
    assert open_model("./told").data.shared_prefix > 20
    assert json.loads(Path("told/settings.json").read_text())["batch_size"] == 1
    plain = evaluate.evaluate("./told", data="told.csv", kernels="numpy")["data"]["loss"]
    assert history("told")[-1]["val_loss"] == pytest.approx(plain, rel=1e-5)


def test_spaces_around_labels_change_nothing_and_other_spellings_are_refused(capsys):
    _table("spaced.csv", [(text, f" {label} ") for text, label in _rows(range(30))])
    assert run("--data spaced.csv --lr 0 --steps 1 --out spaced", _BASE) == 0
    assert history("spaced")[0] == history("poor")[0]
    _table("typed.csv", [*_rows(range(30)), ("an otter", "Blue.")])
    assert run("--data typed.csv --steps 1", _BASE) == 2
    assert "'blue' and 'Blue.' are spelt almost alike" in capsys.readouterr().err
