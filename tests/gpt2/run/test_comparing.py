"""Bits per byte, and the commands that compare runs by it."""

import contextlib
import math
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from gpt2 import compare as compare_command
from gpt2._evals.perplexity import ByteCounter
from gpt2._tokenizer.tokenizers import open_tokenizer
from gpt2.comparing import compare
from gpt2.evaluation import evaluate
from gpt2.plotting import figure_of
from tests.gpt2.builders import history, run

_TEXT = "".join(f"Es gab {n} Bären, и {n % 7} волков.\n" for n in range(600))
_HELD_OUT = "E" + _TEXT[3000:5000]


@pytest.fixture(scope="module", autouse=True)
def _runs(tmp_path_factory):
    """The run on long tokens is the better, though its loss on each is the higher."""
    with contextlib.chdir(tmp_path_factory.mktemp("comparing")):
        Path("book.txt").write_bytes(_TEXT.encode())
        Path("held.txt").write_bytes(_HELD_OUT.encode())
        flags = "--data book.txt --val-data held.txt --steps 8"
        assert run(f"{flags} --out bytes") == run(f"{flags} --new-tokenizer 400 --out pairs") == 0
        assert run("--data book.txt --steps 1 --val-every 0 --out blind") == 0
        yield


@pytest.mark.parametrize("name", ["bytes", "pairs"])
def test_bits_per_byte_are_the_whole_loss_over_the_texts_bytes(name):
    scores = evaluate(name, data="held.txt", seq_len=16, kernels="numpy")["data"]
    bits = scores["loss"] * scores["tokens"] / math.log(2)
    assert bits / scores["bits_per_byte"] == pytest.approx(len(_HELD_OUT.encode()), abs=2)
    assert history(name)[-1]["val_bits_per_byte"] == pytest.approx(
        scores["bits_per_byte"], rel=0.01
    )


def test_a_tokenizer_in_sentencepieces_style_counts_its_spaces(tmp_path):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.train_from_iterator([_TEXT], trainers.BpeTrainer(vocab_size=80, special_tokens=["</s>"]))
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = open_tokenizer(str(tmp_path)), " Es gab 12 Bären, и 3 волков."
    assert ByteCounter(tokenizer).count([np.array(made.encode(text).ids)]) == len(text.encode())


def test_compare_ranks_by_bits_and_shows_only_what_differs(capsys):
    pairs, in_bytes = compare(["bytes", "pairs"])
    assert (pairs.run, in_bytes.run) == ("pairs", "bytes") and pairs.val_loss > in_bytes.val_loss
    assert pairs.settings == {"new_tokenizer": 400, "vocab_size": 400}
    assert compare_command.main(["blind", "bytes", "pairs"]) == 0
    printed = capsys.readouterr()
    assert [line.split()[0] for line in printed.out.splitlines()[1:]] == ["pairs", "bytes", "blind"]
    assert f"{pairs.val_bits_per_byte:.4f}" in printed.out and "--new-tokenizer 400" in printed.out
    assert "not all validated on the same text" in printed.err


def test_compare_names_what_is_no_run(capsys):
    assert compare_command.main(["bytes", "book.txt"]) == 2
    assert "book.txt is not a run folder" in capsys.readouterr().err


def test_a_plot_of_two_tokenizers_shows_the_better_run_lower():
    pytest.importorskip("matplotlib")
    panel = figure_of(["bytes", "pairs"]).axes[1]
    ends = [line.get_ydata()[-1] for line in panel.lines]
    assert ends == [history(name)[-1]["val_bits_per_byte"] for name in ("bytes", "pairs")]
    assert ends[1] < ends[0] and panel.get_ylabel() == "bits per byte"
