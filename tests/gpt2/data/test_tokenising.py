"""Tokenizers; and that ids depend on the text alone, not on how the work is divided."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2 import prepare
from gpt2._data.files import text
from gpt2._data.tokens import chunks, token_store
from gpt2._data.tokens.opener import Opener
from gpt2._tokenizer.tokenizers import ByteTokenizer, open_tokenizer
from gpt2.errors import UserError
from tests import machine
from tests.gpt2.builders import read_metrics, run, write_tokenizer
from tests.gpt2.data.reading import as_bytes, tokens_of

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

PIECES = [
    *"a1 \n\t'.!_é\u0301\xa0\x1c東。🙂",
    "  ",
    "\n\n",
    "'s",
    "'ll",
    "the",
    "42",
    "<|endoftext|>",
    "==",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=60).map("".join)


def _trained(folder, kind):
    """A tokenizer that merges across every place that its rules allow."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(kind == "neox", use_regex=kind != "whole")
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "neox":
        tokenizer.normalizer = normalizers.NFKC()
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<|endoftext|>"],
        show_progress=False,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    rng = np.random.default_rng(0)
    tokenizer.train_from_iterator(["".join(rng.choice(PIECES, 50)) for _ in range(400)], trainer)
    if kind == "merges":
        tokenizer.model.save(str(folder))
    else:
        tokenizer.add_tokens(["   "])
        tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.fixture(scope="module", params=["merges", "neox", "whole"])
def pair(request, tmp_path_factory):
    """Our tokenizer, and the library's own that it was saved from."""
    theirs = _trained(folder := tmp_path_factory.mktemp("tokenizer"), request.param)
    theirs.encode_special_tokens = True
    ours = open_tokenizer(str(folder))
    assert (ours.cuts is None) == (request.param == "whole")
    return ours, theirs


@settings(max_examples=80)
@given(
    files=st.lists(TEXTS, min_size=1, max_size=3),
    separator=st.sampled_from([None, "\n\n", "===", "<|endoftext|>"]),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 12), st.integers(20, 99)),
    workers=st.integers(1, 3),
)
def test_ids_are_those_of_each_whole_document(pair, files, separator, sizes, workers):
    ours, theirs = pair
    paths = [Path(f"{index}.txt") for index in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        path.write_bytes(content.encode())
    documents = [
        d for content in files for d in (content.split(separator) if separator else [content])
    ]
    expected = [i for d in documents for i in (ours.end_of_text, *theirs.encode(d).ids)][1:]
    with (
        mock.patch.multiple(text, START_BYTES=4, PIECE_BYTES=sizes[0]),
        mock.patch.object(chunks, "CHUNK_CHARACTERS", sizes[1]),
    ):
        options = dict(shard_tokens=sizes[2], workers=workers, document_separator=separator)
        assert tokens_of(*paths, tokenizer=ours, **options) == expected


def test_text_with_no_safe_cut_has_a_limit(pair, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(chunks, "MAX_UNCUT_CHARACTERS", 100)
    Path("a.txt").write_text("a" * 200 + " b")
    with pytest.raises(UserError, match=r"a.txt has .* over 100 characters.*--document-separator"):
        tokens_of("a.txt", tokenizer=pair[0])
    assert len(tokens_of("a.txt")) == 202


@pytest.mark.parametrize("line", ["ada\ngrace\n", "東に山。\n"])
def test_lines_with_no_spaces_are_within_that_limit(line, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(chunks, "MAX_UNCUT_CHARACTERS", 100)
    theirs = _trained(Path(), "plain")
    Path("a.txt").write_text(line * 100, encoding="utf-8")
    ours = open_tokenizer("tokenizer.json")
    assert tokens_of("a.txt", tokenizer=ours) == theirs.encode(line * 100).ids


def test_byte_pairs_follow_the_merges():
    tokenizer = open_tokenizer(str(write_tokenizer(Path("words"))))
    assert tokenizer.encode("the the thé").tolist() == [257, 258, 32, 256, 195, 169]
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (260, 259)


@pytest.mark.parametrize(("merges", "ids"), [("th e\nt h\nĠ the\n", [257]), ("t h\n", [256, 101])])
def test_merges_out_of_the_order_of_the_vocabulary_are_followed(merges, ids):
    (write_tokenizer(Path("words")) / "merges.txt").write_text(merges, encoding="utf-8")
    assert open_tokenizer("words").encode("the").tolist() == ids


@pytest.mark.parametrize("merges", ["t h x\n", "q z\n"])
def test_merges_that_do_not_fit_the_vocabulary_are_refused(merges):
    (write_tokenizer(Path("words")) / "merges.txt").write_text(merges, encoding="utf-8")
    with pytest.raises(UserError, match=r"merges\.txt"):
        open_tokenizer("words").encode("the")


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
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 100)
    return lambda: sum(counts.pop() for _ in counts[:])


BOOK = "".join(f"line {n}\n" for n in range(1100))  # 9,890 characters


@pytest.mark.parametrize("hashed_at_once", [0, 10**9])
def test_the_cache_goes_by_content_and_tokenizer(encoded, monkeypatch, hashed_at_once):
    monkeypatch.setattr(token_store, "_HASHED_AT_ONCE_BYTES", hashed_at_once)
    Path("a.txt").write_text(BOOK)
    assert tokens_of("a.txt") == as_bytes(BOOK) and encoded() == len(BOOK)
    assert tokens_of(shutil.copy("a.txt", "copy.txt")) == as_bytes(BOOK) and encoded() == 0
    time.sleep(0.02)  # past the tick of the file system's clock
    Path("a.txt").write_text(edited := BOOK.replace("line 555", "LINE 555"))
    assert tokens_of("a.txt") == as_bytes(edited)
    assert tokens_of("copy.txt") == as_bytes(BOOK) and encoded() == len(BOOK)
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
    with Opener(ByteTokenizer(), 257, shard_tokens=3050) as opener:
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
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 100)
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
    assert _prepare("a.txt") == 2 and "holds other tokens" in capsys.readouterr().err
    assert tokens_of("out") == before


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


@pytest.mark.slow
def test_gpt2s_tokenizer_gives_the_published_ids_in_batches_of_any_size(monkeypatch):
    tokenizer, path = open_tokenizer("gpt2"), machine.real_file("tinyshakespeare.txt")
    whole = tokenizer.encode(path.read_text()).tolist()
    assert (len(whole), whole[:6]) == (338_025, [5962, 22307, 25, 198, 8421, 356])
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 37)
    assert tokens_of(path, tokenizer=tokenizer) == whole
