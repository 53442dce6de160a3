"""Text, JSON Lines and Parquet, as people save them."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2.errors import UserError
from tests.gpt2.data.builders import as_bytes, tokens_of, write
from tests.internals import records

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

TEXT = "Café au lait\n\n“quoted” line\n"
DOCUMENTS = [TEXT, "", "two\u2028lines\r\nin one 🙂"]
LINES = "".join(json.dumps({"id": 1, "text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)


def _zstd(raw):
    zstd = pytest.importorskip(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    return zstd.compress(raw)


def _parquet(**columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": _zstd,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_gives_the_same_tokens_however_it_was_saved(tiny_pieces, saved_as, line_end):
    path = write("Mes écrits [1].TXT", TEXT.replace("\n", line_end).encode(saved_as))
    assert tokens_of(path, encoding="cp1252" if saved_as == "cp1252" else None) == as_bytes(TEXT)


@pytest.mark.parametrize(("saved_as", "named"), [("utf-8-sig", "UTF8"), ("utf-16", "utf-16-le")])
def test_a_byte_order_mark_must_agree_with_the_flag(saved_as, named):
    path = write("a.txt", TEXT.encode(saved_as))
    assert tokens_of(path, encoding=named) == as_bytes(TEXT)
    with pytest.raises(UserError, match="so it is not cp1252: drop --encoding"):
        tokens_of(path, encoding="cp1252")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\n", "\n\ufeff"])
@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_give_the_same_tokens_however_they_were_saved(tiny_pieces, saved_as, line_end):
    path = write("A.JSONL", LINES.rstrip().replace("\n", line_end).encode(saved_as))
    assert tokens_of(path) == as_bytes(*DOCUMENTS)


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_compressed_files_open_also_when_joined(suffix):
    compress = COMPRESSIONS[suffix]
    assert tokens_of(write(f"a{suffix}", compress(TEXT.encode()) * 2)) == as_bytes(TEXT * 2)
    path = write(f"a.json{suffix.upper()}", compress(LINES.replace('"text"', '"body"').encode()))
    assert tokens_of(path, text_field="body") == as_bytes(*DOCUMENTS)


def test_parquet_gives_a_document_for_each_row():
    assert tokens_of(write("a.parquet", _parquet(n=[1, 2, 3], text=DOCUMENTS))) == as_bytes(
        *DOCUMENTS
    )


def test_the_system_locale_changes_nothing():
    write("a.txt", TEXT)
    plain = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "gpt2.prepare", "a.txt", "--tokenizer", "byte", "--out", "é"]
    subprocess.run([*command, "--val-fraction", "0"], env=plain, check=True, capture_output=True)
    assert tokens_of("é") == as_bytes(TEXT)


def test_a_folder_gives_its_data_in_order_and_names_what_it_leaves_out(caplog):
    for name in ("b.txt", "a/z.md", "a b.py", "README.md", ".hidden", "__MACOSX/._b.txt"):
        write(f"books/{name}", name)
    write("books/c.jsonl.gz", gzip.compress(LINES.encode()))
    write("books/cover.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    assert tokens_of("books") == as_bytes("a/z.md", "a b.py", "b.txt", *DOCUMENTS)
    assert f"not text to train on: {Path('books/README.md')} and 1 more" in caplog.text
    assert tokens_of("books/**/?.md", "books/b.*") == as_bytes("a/z.md", "b.txt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", TEXT.encode("cp1252"), "a is not utf-8 at byte 3: .*--encoding"),
        ("a", b"x" * 300_000 + b"\xe2\x82", "not utf-8 at byte 300,000"),
        ("a", b"\xef\xbb\xbfab\xff", "not utf-8 at byte 5"),
        ("a.txt", TEXT.encode("utf-16-le"), "zero bytes.*utf-16-le"),
        ("a", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.docx", b"PK\x03\x04\0\0", "zip archive or an Office document"),
        ("a.jsonl", LINES + "\n{oops", "line 5 of a.jsonl is not JSON .*column 2"),
        ("a.jsonl", '{"body": "x"}', 'line 1 of a.jsonl has no "text".*--text-field .*body'),
        ("a.jsonl", '\n{"text": null}', 'line 2 of a.jsonl, "text" is not text'),
        ("a.jsonl", '{"text": "x"}\n[1]', "holds a list: JSON Lines has one object on each line"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 .* half of a character"),
        ("a.parquet", lambda: _parquet(body=["x"]), 'has no "text".*--text-field .*body'),
        ("a.parquet", lambda: _parquet(text=["x", "y", None]), "row 3 of a.parquet"),
        ("a.parquet", b"<html>", "not a Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_fault_is_named_with_its_place(name, content, message):
    with pytest.raises(UserError, match=message):
        tokens_of(write(name, content() if callable(content) else content))


def test_a_line_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(UserError, match=r"line 4 of a.jsonl is past the limit of 100"):
        tokens_of(write("a.jsonl", LINES + "x" * 9000))


@pytest.mark.parametrize("kind", [".gz", ".zst", ".bz2", ".xz", ".parquet"])
@settings(max_examples=25)
@given(data=st.data())
def test_a_cut_file_is_refused_and_a_damaged_one_gives_only_clean_errors(kind, data):
    raw = _parquet(text=DOCUMENTS) if kind == ".parquet" else COMPRESSIONS[kind](LINES.encode())
    at = data.draw(st.integers(10, len(raw) - 1))
    with pytest.raises(UserError):
        tokens_of(write(f"a.jsonl{kind}", raw[:at]))
    with contextlib.suppress(UserError):
        tokens_of(write(f"a.jsonl{kind}", raw[:at] + bytes([raw[at] ^ 0x55]) + raw[at + 1 :]))


def test_a_literal_end_of_text_ends_a_document_of_plain_text(tiny_pieces):
    story = "one<|endoftext|>two<|endoftext|>"
    assert tokens_of(write("a.txt", story)) == as_bytes("one", "two", "")
    assert tokens_of("a.txt", document_separator="\f") == as_bytes(story)
    record = write("a.jsonl", '{"text": "one<|endoftext|>two"}')
    assert tokens_of(record) == as_bytes("one<|endoftext|>two")
