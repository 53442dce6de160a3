"""CSV, TSV and JSON arrays, as people save them."""

import csv
import gzip
import io
import json
import tracemalloc
from collections import deque

import pytest

from gpt2 import prepare
from gpt2._data.files.documents import Reading
from gpt2.errors import UserError
from tests.gpt2.data.builders import as_bytes, tokens_of, write
from tests.internals import records

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

TEXTS = ['She said, "hello; you"', "two\nlines\tand a tab", "café 🙂 [1, {2}]", '"quoted"']
RECORDS = [{"id": n, "text": text, "score": float("nan")} for n, text in enumerate(TEXTS)]


def table(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "A.TSV"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [("id", "text"), (" Text ", "id"), ("text",)])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_each_row_of_a_table_is_a_document(name, delimiter, header, quoting):
    rows = [[text if "ext" in column else "1,5" for column in header] for text in TEXTS]
    content = table([header, *rows], delimiter=delimiter, quoting=quoting)
    assert tokens_of(write(name, content.encode("utf-8-sig"))) == as_bytes(*TEXTS)


def test_titles_empty_rows_and_compression_change_nothing(caplog):
    rows = [["My export"], [], ["id", "body", ""], *([1, text, ""] for text in TEXTS), ["", "", ""]]
    path = write("a.csv.gz", gzip.compress(table(rows, delimiter=";").encode("utf-16")))
    assert tokens_of(path, text_field="body") == as_bytes(*TEXTS)
    assert caplog.text.count("Line 3 of a.csv.gz is taken as its header") == 1


def test_a_table_with_no_text_column_is_refused(capsys):
    with pytest.raises(UserError, match=r"it has id, body\), or two with --prompt-field.* \.txt"):
        tokens_of(write("a.csv", "id,body\n1,one\n"))
    for field in ("text", "content"):
        assert prepare.main(f"a.csv --tokenizer byte --out o --text-field {field}".split()) == 2
        assert f'error: a.csv has no "{field}"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        " \n" + json.dumps(RECORDS, indent=4, ensure_ascii=False).replace("\n", "\r\n"),
        json.dumps(TEXTS),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        json.dumps(RECORDS[:1]) + "\n[]\n" + json.dumps(RECORDS[1:]),
    ],
    ids=["one line", "indented", "strings", "as jq writes", "joined"],
)
def test_each_record_of_a_json_array_is_a_document(tiny_pieces, content):
    assert tokens_of(write("a.json", content)) == as_bytes(*TEXTS)


def test_a_named_field_finds_records_in_a_file_of_any_name():
    path = write("part-00000", content := '{"body": "one"}\n{"body": "two"}\n')
    assert tokens_of(path, text_field="body") == as_bytes("one", "two")
    assert tokens_of(path) == as_bytes(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4 of a.csv has 3 cells"),
        ("a.csv", 'id,text\n1,ok\n2,"never closed\n3,x\n', "line 3 of a.csv .* stray quote"),
        ("a.tsv", 'id\ttext\n1\t"Hello," she said\n', "line 2 of a.tsv .* stray quote"),
        ("a.csv", "id,text\n1\n", 'line 2 of a.csv has no "text"'),
        ("a.csv", "text,text\na,b\n", 'several columns named "text"'),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3 of a.json .* cut off"),
        ("a.json", '[\n{"text": "a"},\n{"text": \n"b}]', "line 4 of a.json is not JSON"),
        ("a.json", '[{"text": "a"},\n {"body": "b"}]', r'record 2 of a.json \(line 2\) has no "t'),
        ("a.json", "[1, 2]", "record 1 .* should be an object"),
        ("a.txt", "words " * 2000 + "\0" * 200_000, "run of zero bytes at character 12,000"),
    ],
    ids=lambda value: value[:12].replace("\0", ""),
)
def test_a_fault_is_named_with_its_place(name, content, message):
    with pytest.raises(UserError, match=message):
        tokens_of(write(name, content))


def test_a_record_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(UserError, match="a record is over 100 characters"):
        tokens_of(write("a.json", '[{"text": "' + "x" * 10**6))


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_memory_does_not_grow_with_the_file(name):
    texts = ["word, " * 200] * 10_000
    content = table([["text"], *zip(texts)]) if name == "a.csv" else json.dumps(texts)
    file = io.BytesIO(content.encode())
    tracemalloc.start()
    (last,) = deque(enumerate(Reading().open(file, name).fragments), maxlen=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last == (19_998, texts[0])
    assert peak < len(content) / 4
