"""Token ids depend on the text alone, and not on where it is cut into chunks."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._io import text
from gpt2.errors import UserError
from tests import machine
from tests.gpt2.data.builders import tokens_of
from tests.gpt2.tokenizer.builders import open_tokenizer
from tests.internals import token_stream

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
    documents = [d for content in files for d in content.split(separator or "<|endoftext|>")]
    expected = [i for d in documents for i in (ours.end_of_text, *theirs.encode(d).ids)][1:]
    with (
        mock.patch.multiple(text, START_BYTES=4, PIECE_BYTES=sizes[0]),
        mock.patch.object(token_stream, "CHUNK_CHARACTERS", sizes[1]),
    ):
        options = dict(shard_tokens=sizes[2], workers=workers, document_separator=separator)
        assert tokens_of(*paths, tokenizer=ours, **options) == expected


def test_text_with_no_safe_cut_has_a_limit(pair, monkeypatch):
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(token_stream, "MAX_UNCUT_CHARACTERS", 100)
    Path("a.txt").write_text("a" * 200 + " b")
    with pytest.raises(UserError, match=r"a.txt has .* over 100 characters.*--document-separator"):
        tokens_of("a.txt", tokenizer=pair[0])
    assert len(tokens_of("a.txt")) == 202


@pytest.mark.parametrize("line", ["ada\ngrace\n", "東に山。\n"])
def test_lines_with_no_spaces_are_within_that_limit(line, monkeypatch):
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(token_stream, "MAX_UNCUT_CHARACTERS", 100)
    theirs = _trained(Path(), "plain")
    Path("a.txt").write_text(line * 100, encoding="utf-8")
    ours = open_tokenizer("tokenizer.json")
    assert tokens_of("a.txt", tokenizer=ours) == theirs.encode(line * 100).ids


@pytest.mark.slow
def test_gpt2s_tokenizer_gives_the_published_ids_in_batches_of_any_size(monkeypatch):
    tokenizer, path = open_tokenizer("gpt2"), machine.real_file("tinyshakespeare.txt")
    whole = tokenizer.encode(path.read_text()).tolist()
    assert (len(whole), whole[:6]) == (338_025, [5962, 22307, 25, 198, 8421, 356])
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 37)
    assert tokens_of(path, tokenizer=tokenizer) == whole
