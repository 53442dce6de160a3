"""Nothing that is scored is trained on, and nothing that is given is dropped."""

import csv
import gzip
import io
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._data.chat.example_files import ExampleReader
from gpt2._data.chat.record_files import kind_of
from gpt2._run.plan import open_batches, plan_run
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.trainer import Trainer, train
from tests.gpt2.builders import run
from tests.gpt2.data.builders import ids_in, opener_of, tokens_of, write
from tests.gpt2.tokenizer.builders import ByteTokenizer
from tests.internals import Opener

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")
_SMALL = dict(kernels="numpy", n_layer=1, n_embd=16, seq_len=8, steps=1, sample_every=0)


def _book(name, lines=300):
    return write(f"books/{name}.txt", "".join(f"{name}{n} " for n in range(lines)))


def _split(**settings):
    """The words that a new run would train on, and those that it would validate on."""
    config = TrainConfig(**{"kernels": "numpy", "seq_len": 8, "steps": 1} | settings)
    with Opener(config) as opener:
        plan, batches = open_batches(plan_run(config, opener), opener)
        parts = [feed.training for feed in batches._feeds], [batches._validation.corpus]
        texts = [" ".join(plan.tokenizer.decode(ids_in(x)) for x in each) for each in parts]
    return [set(text.replace("<|endoftext|>", " ").split()) for text in texts]


@given(
    data=st.sampled_from(["books", "books/*.txt", ("books/a.txt", "books/b.txt", "books/c.txt")]),
    val_data=st.sampled_from(["books/b.txt", "./books/../books/b.txt", "copy.txt", "books/[bc]*"]),
)
def test_validation_files_that_the_data_also_reaches_are_left_out_of_training(data, val_data):
    shutil.copy([_book(name) for name in "abc"][1], "copy.txt")
    trained, scored = _split(data=data, val_data=val_data)
    assert "b7" in scored and not trained & scored and len(trained | scored) == 900


def test_one_file_for_both_is_meant_but_a_copy_is_not():
    trained, scored = _split(data=_book("a"), val_data="./books/a.txt")
    assert trained == scored
    with pytest.raises(UserError, match="is validation data: pass other --data"):
        _split(data="books/a.txt", val_data=shutil.copy("books/a.txt", "copy.txt"))


@settings(max_examples=8)
@given(
    new_tokenizer=st.sampled_from([None, 300]),
    lines=st.integers(300, 900),
    later=st.sampled_from([(), "books/b.txt", "books", ("books/a.txt", "books/b.txt")]),
)
def test_a_run_from_another_holds_out_what_that_held_out(new_tokenizer, lines, later):
    _book("a"), _book("b", lines)
    first = dict(data="books/b.txt", new_tokenizer=new_tokenizer)
    train(TrainConfig(**_SMALL, **first, out="run", overwrite=True))
    before, after = _split(**first), _split(model="./run", data=later, seq_len=4)
    for old, new in zip(before, after, strict=True):
        differing = {word for word in old ^ new if word.startswith("b")}
        assert len(differing) <= 2, differing  # the end of a text before it may move the cut by one
    assert ("a299" in after[0]) == (later not in ((), "books/b.txt"))


def test_a_run_from_another_reads_its_data_and_columns_or_asks_for_data(capsys):
    for name in ("a.csv", "b.csv"):
        write(name, "q,a\n" + "".join(f"{n},{n + 1}\n" for n in range(20)))
    flags = "--data a.csv --prompt-field q --completion-field a --seq-len 64"
    assert run(f"{flags} --steps 1 --out run") == 0
    for flags, name in (("", "a.csv"), ("--data b.csv", "b.csv")):
        capsys.readouterr()
        assert run(f"--model ./run --steps 1 {flags}", base="--kernels numpy") == 0
        assert f'{name}: questions in "q" and answers in "a"' in capsys.readouterr().err
    with Trainer(TrainConfig(**_SMALL, out="own")) as trainer:
        trainer.step([range(9)])
        trainer.save()
    with pytest.raises(UserError, match="a loop of your own: pass --data"):
        train(TrainConfig(model="./own"))


def test_a_folder_of_books_is_not_dropped_for_a_few_records():
    _book("a"), write("books/notes.jsonl", '{"prompt": "a", "completion": "b"}')
    with pytest.raises(UserError, match="holds both records and more text"):
        train(TrainConfig(**_SMALL, data="books"))


_TEXTS = ['Hi, "you"', "two\nlines; né", "question", "7"]
_TABLES = {
    "text": [{"id": str(n), "text": x} for n, x in enumerate(_TEXTS)],
    "examples": [{"question": x, "answer": y} for x, y in zip(_TEXTS, _TEXTS[::-1], strict=True)],
    "chats": [
        {"messages": [{"role": role, "content": x} for role in ("user", "assistant")]}
        for x in _TEXTS
    ],
    "pairs": [{"prompt": x, "chosen": "yes", "rejected": x} for x in _TEXTS],
}


def _content(name):
    with opener_of() as opener:
        if (kind := kind_of([name], opener)) == "text":
            return kind, tokens_of(name)
        examples = ExampleReader(opener, ByteTokenizer(), kind == "pairs").read([name]).training
    return kind, [example.as_bytes() for example in examples]


@pytest.mark.parametrize("table", _TABLES)
@settings(max_examples=25)
@given(
    dialect=st.fixed_dictionaries(
        dict(
            delimiter=st.sampled_from(",;\t"),
            lineterminator=st.sampled_from(["\n", "\r\n"]),
            quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        )
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    above=st.sampled_from(["", "\n", "My table\n\n", "sep=;\n"]),
    spell=st.sampled_from([json.dumps, repr]),
    case=st.sampled_from([str.lower, str.title, str.upper]),
    has_index=st.booleans(),
    name=st.sampled_from(["a.csv", "a.tsv", "A.CSV", "a.csv.gz"]),
)
def test_a_table_gives_what_json_does_however_it_is_saved(
    table, dialect, encoding, above, spell, case, has_index, name
):
    records = _TABLES[table]
    expected = _content(write("a.jsonl", "\n".join(map(json.dumps, records))))
    assert expected[0] == table.replace("chats", "examples")
    rows = [[x if isinstance(x, str) else spell(x) for x in each.values()] for each in records]
    rows = [[""] * has_index + list(map(case, records[0]))] + [
        [str(n)] * has_index + row for n, row in enumerate(rows)
    ]
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    raw = (above + text.getvalue()).encode(encoding)
    assert _content(write(name, gzip.compress(raw) if name.endswith("gz") else raw)) == expected
