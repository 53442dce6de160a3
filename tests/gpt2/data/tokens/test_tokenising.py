"""The cache of tokenised text, and `python -m gpt2.prepare`."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpt2 import prepare
from gpt2.errors import UserError
from tests.gpt2.builders import read_metrics, run, write_tokenizer
from tests.gpt2.data.builders import as_bytes, opener_of, tokens_of
from tests.gpt2.tokenizer.builders import ByteTokenizer, open_tokenizer
from tests.internals import token_store, token_stream

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")


def test_a_vocabulary_above_65536_is_stored_and_trains():
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocab = {f"w{n}": n for n in range(70_000)} | {"<stop>": 70_000}
    tokenizer = Tokenizer(models.WordLevel(vocab, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("mine.json")
    Path("a.txt").write_text("w69999 w7 w65536 " * 30)
    with pytest.raises(UserError, match="has no end-of-text token"):
        open_tokenizer("mine.json").encode("w1")
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    assert _prepare("a.txt --tokenizer mine.json --val-fraction 0") == 0
    assert tokens_of("out", vocab_size=70_001) == [69999, 7, 65536] * 30
    assert run("--data a.txt --tokenizer mine.json --steps 1 --batch-size 1 --out run") == 0


@pytest.fixture
def encoded(monkeypatch):
    """How many characters the byte tokenizer has been given."""
    counts, encode = [], ByteTokenizer.encode
    monkeypatch.setattr(
        ByteTokenizer, "encode", lambda self, *t: counts.append(len("".join(t))) or encode(self, *t)
    )
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 100)
    return lambda: sum(counts.pop() for _ in counts[:])


BOOK = "".join(f"line {n}\n" for n in range(1100))  # 9,890 characters


@pytest.mark.parametrize("hashed_at_once", [0, 10**9])
def test_the_cache_goes_by_content_and_tokenizer(encoded, monkeypatch, hashed_at_once):
    monkeypatch.setattr(token_store, "_HASHED_AT_ONCE_BYTES", hashed_at_once)
    Path("a.txt").write_text(BOOK)
    assert tokens_of("a.txt") == as_bytes(BOOK)
    assert encoded() == len(BOOK)
    assert tokens_of(shutil.copy("a.txt", "copy.txt")) == as_bytes(BOOK)
    assert encoded() == 0
    time.sleep(0.02)  # past the tick of the file system's clock
    Path("a.txt").write_text(edited := BOOK.replace("line 555", "LINE 555"))
    assert tokens_of("a.txt") == as_bytes(edited)
    assert tokens_of("copy.txt") == as_bytes(BOOK)
    assert encoded() == len(BOOK)
    assert tokens_of("a.txt", document_separator="\n") == as_bytes(*edited.split("\n"))
    words = open_tokenizer(str(write_tokenizer(Path("words"))))
    assert tokens_of("a.txt", "a.txt", tokenizer=words).count(259) == 1


def test_a_damaged_cache_is_made_anew(empty_cache):
    Path("a.txt").write_text(BOOK)
    for name in ("000001.bin", "state.json"):
        tokens_of("a.txt", shard_tokens=4000)
        for path in empty_cache.rglob(name):
            path.write_bytes(path.read_bytes()[:-2])
        assert tokens_of("a.txt", shard_tokens=4000) == as_bytes(BOOK)


def test_only_what_is_asked_for_is_tokenised_and_the_rest_follows_later(encoded):
    Path("a.txt").write_text(BOOK)
    with opener_of(shard_tokens=3050) as opener:
        assert opener.open(["a.txt", "a.txt"])[0].shard(3).count == 3050
    most_in_flight = 3 * 100 * os.cpu_count() + 100
    assert 12_199 <= encoded() <= 12_200 + most_in_flight
    assert tokens_of("a.txt", "a.txt", shard_tokens=3050) == as_bytes(BOOK, BOOK)
    assert encoded() <= 2 * len(BOOK) - 12_100


def test_readers_that_share_a_cache_take_turns(encoded):
    Path("a.txt").write_text(BOOK)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: tokens_of("a.txt", "a.txt", shard_tokens=777), range(3)))
    assert results == [as_bytes(BOOK, BOOK)] * 3


def test_training_starts_before_a_late_fault_and_goes_on_once_that_is_mended(monkeypatch, capsys):
    monkeypatch.setattr(token_store, "SHARD_TOKENS", 1000)
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr("gpt2._data.tokens.holding_out.MAX_VAL_TOKENS", 100)
    lines = [json.dumps({"text": f"document number {n}"}) for n in range(400)]
    Path("a.jsonl").write_text("\n".join([*lines[:300], "oops", *lines[300:]]))
    assert run("--data a.jsonl --steps 30 --out a") == 2
    assert "line 301 of a.jsonl" in capsys.readouterr().err
    assert 15 < len(read_metrics(Path("a"), "loss")) < 30
    Path("a.jsonl").write_text("\n".join(lines))
    assert (
        run("--resume --accept-changed-data --out a")
        == run("--data a.jsonl --steps 30 --out b")
        == 0
    )
    assert read_metrics(Path("a"), "loss") == read_metrics(Path("b"), "loss")


def _prepare(flags):
    return prepare.main(f"--tokenizer byte --out out {flags}".split())


def test_prepare_writes_shards_of_a_fixed_size_after_a_capped_prefix(capsys):
    Path("My book.v2.txt").write_text(BOOK)
    assert _prepare("*.txt --name book --shard-tokens 4000 --val-fraction 0.2") == 0
    listed = re.findall(r"(\w+\.bin): ([\d,]+)", capsys.readouterr().out)
    assert listed == [
        ("book_val_000000.bin", "1,978"),
        ("book_train_000001.bin", "2,022"),
        ("book_train_000002.bin", "4,000"),
        ("book_train_000003.bin", "1,890"),
    ]
    assert tokens_of("out/*val*", "out/*train*") == as_bytes(BOOK)
    assert (
        prepare.main(
            ["My book.v2.txt", "--tokenizer", "byte", "--out", "out", "--shard-tokens", "500"]
        )
        == 0
    )
    assert len(tokens_of("out/My_book_val_000000.bin")) == 500


def test_prepared_shards_train_as_their_text_does():
    Path("a.txt").write_text(BOOK)
    _prepare(r"a.txt --document-separator \n")
    run(r"--data a.txt --document-separator \n --steps 3 --out text")
    run("--data out --steps 3 --out shards")
    assert tokens_of("out").count(256) > 900
    for key in ("loss", "val_loss"):
        assert read_metrics(Path("text"), key) == read_metrics(Path("shards"), key)


def test_prepare_can_be_repeated_but_replaces_nothing(capsys):
    Path("a.txt").write_text(BOOK)
    assert _prepare("a.txt") == _prepare("a.txt") == 0
    before = tokens_of("out")
    Path("a.txt").write_text(BOOK.upper())
    assert _prepare("a.txt") == 2
    assert "holds other tokens" in capsys.readouterr().err
    assert tokens_of("out") == before


@pytest.mark.slow
def test_prepare_survives_being_killed(empty_cache):
    Path("a.txt").write_text(BOOK * 100)
    flags = "a.txt --shard-tokens 5000"
    command = [sys.executable, "-m", "gpt2.prepare", "--tokenizer", "byte", "--out", "out"]
    with subprocess.Popen([*command, *flags.split()]) as process:
        while not (made := list(empty_cache.rglob("000009.bin"))):
            assert process.poll() is None
        process.kill()
    first = made[0].with_name("000000.bin").stat().st_mtime_ns
    assert _prepare(flags) == 0
    assert tokens_of("out/*val*", "out/*train*") == as_bytes(BOOK * 100)
    assert made[0].with_name("000000.bin").stat().st_mtime_ns == first
