"""Which files a folder or a glob gives, and what the start says of them."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.gpt2.builders import history, run, write_shard
from tests.gpt2.data.builders import as_bytes, both_splits_of, tokens_of, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

BOOK = "".join(f"line {n}\n" for n in range(300))


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("pattern", ["d", "d/**/*.txt", "d/**", "**/*.txt", "d/**/**/*.txt"])
def test_links_give_no_second_copy(pattern):
    write("d/a.txt", "one")
    write("d/e/b.txt", "two")
    for name, target in (("x", "."), ("y", ".."), ("c.txt", "a.txt")):
        Path("d", name).symlink_to(target)
    assert tokens_of(pattern) == as_bytes("one", "two")


@pytest.mark.parametrize(
    ("pattern", "out"), [("books", "books/run"), ("books", "books"), ("books/**/*", "books/a/run")]
)
def test_a_runs_own_files_are_never_data(pattern, out):
    write("books/a.txt", BOOK)
    assert run(f"--data {pattern} --steps 2 --out {out}") == 0
    assert tokens_of(pattern) == as_bytes(BOOK)
    assert run(f"--resume --steps 3 --out {out}") == 0
    assert history(out)[-1]["step"] == 3


def test_pictures_in_text_are_left_out(caplog):
    write("notes/a.md", "words")
    write("notes/figure.svg", "<svg></svg>")
    assert tokens_of("notes") == as_bytes("words")
    assert "figure.svg" in caplog.text


@pytest.mark.parametrize("layout", ["d/{}-00000.jsonl", "d/{}/0000.jsonl", "d/wiki.{}.jsonl"])
def test_splits_are_kept_apart(layout, caplog):
    for split in ("train", "validation", "test"):
        write(layout.format(split), f'{{"text": "{split}"}}')
    assert both_splits_of("d") == [as_bytes("train"), as_bytes("validation")]
    assert f"Leaving out the test split: {Path(layout.format('test'))}" in caplog.text


def test_titles_and_code_are_not_taken_for_splits():
    names = ["A Valid Point.txt", "The Great Train Robbery.txt", "test.py", "test.txt", "train.py"]
    for name in names:
        write(f"d/{name}", name)
    assert tokens_of("d") == as_bytes(*names)


def test_the_start_says_what_each_input_was_read_as(capsys):
    write("notes", BOOK.encode("utf-16-le"))
    write("a.csv", "text\n" + BOOK)
    write("books/a.md", BOOK)
    write("books/b.md", BOOK)
    assert run("--data notes a.csv books --steps 1") == 0
    report = capsys.readouterr().err
    assert re.search(r"notes: uint16 token ids \(a guess.*; 2,590 tokens; 258 held out", report)
    assert 'a.csv: a table, column "text"; 300 documents, 2,589 tokens; 258 held out' in report
    assert "books: 2 .md files as plain text; 2 documents, 5,182 tokens; 518 held out" in report


@pytest.mark.parametrize(
    "flags",
    [
        "--text-field text",
        "--token-dtype int32",
        "--split 9,1",
        "--cache-limit 1",
        "--encoding cp1252 --data ids.bin",
        "--document-separator x --data ids.bin",
        "--rotary-base 500",
        "--warmup-steps 5 --lr-schedule constant",
        "--hellaswag-data a.txt",
        "--neox-era 2023",
    ],
)
def test_a_flag_that_applies_to_nothing_gets_a_warning(flags, capsys):
    write("a.txt", BOOK)
    write_shard(Path("ids.bin"), np.arange(999) % 200)
    assert run(f"--steps 1 {flags}" + ("" if "--data" in flags else " --data a.txt")) == 0
    assert re.findall(r"(--\S+) has no effect", capsys.readouterr().err) == flags.split()[:1]


def test_ids_or_a_vocabulary_that_need_a_tokenizer_say_how_to_make_one(capsys):
    write("data/meta.pkl", b"not even a pickle")
    (np.arange(999, dtype="<u2") % 65).tofile("data/train.bin")
    for flags, status in (("--data data", 2), ("--vocab-size 1024", 0)):
        assert run(f"{flags} --steps 1") == status
        assert "`gpt2 tokenizer" in capsys.readouterr().err
    assert run("--data data --tokenizer byte --steps 1") == 0


@pytest.mark.parametrize("start", [b"PK\x03\x04", b"\x7fELF\x02\x01"])
def test_a_stray_binary_file_does_not_push_out_the_books(start):
    write("books/a.txt", "The otter.")
    write("books/backup.bin", start + bytes(range(250)) * 8)
    assert tokens_of("books") == list(b"The otter.")
