"""Tokenising, beside tiktoken alone; and the loader."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from gpt2._data.files.datasets import builtin_text
from gpt2._data.tokens.loader import Loader
from gpt2._data.tokens.opener import Opener
from gpt2._data.tokens.token_stream import cores
from gpt2._tokenizer.tokenizers import open_tokenizer
from perf.measure import OURS, Result
from tests.gpt2.builders import write_shard, write_tokenizer

_PREPARE = """
import json, sys
from gpt2.preparing import prepare
from perf.peak_memory import peak_host_bytes
made = prepare(sys.argv[1:2], sys.argv[2], tokenizer=sys.argv[3], val_fraction=0)
print(json.dumps([sum(made.training.values()), peak_host_bytes()]))
"""


def _sample(form):
    """Half a megabyte of text, and how a file holds it."""
    text = builtin_text().strip()
    if form == "JSON Lines":
        documents = [text[start : start + 2000] for start in range(0, len(text), 2000)]
        return documents, "".join(json.dumps({"text": each}) + "\n" for each in documents).encode()
    text = " " + (text.replace("\n", " ") if form == "one line" else text)
    return [text], text.encode()


@pytest.mark.parametrize(
    ("form", "megabytes"), [("text", 100), ("JSON Lines", 100), ("text", 1000), ("one line", 1000)]
)
def test_tokenising(form, megabytes, race, rehearsal, tmp_path):
    """The whole of `prepare`, from starting Python to the last synced shard, with a cold cache.

    The peer is tiktoken's rate on one core, on text in memory, times the number of cores.
    """
    name = str(write_tokenizer(tmp_path / "words")) if rehearsal else "gpt2"
    documents, stored = _sample(form)
    copies = 1 if rehearsal else round(megabytes * 1e6 / len(stored))
    encode = open_tokenizer(name)._vocabulary._encoding.encode_to_numpy
    ends = len(documents) * copies - 1 if form == "JSON Lines" else 0
    expected = copies * sum(len(encode(each)) for each in documents) + ends
    result = Result(f"tokenise {megabytes:,} MB, {form}", tokens=expected)

    def tiktoken_on_each_core():
        start, timed = time.perf_counter(), min(copies, 60)
        for each in documents * timed:
            encode(each, disallowed_special=())
        return (time.perf_counter() - start) * copies / timed / cores()

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            printed = subprocess.check_output(
                [sys.executable, "-c", _PREPARE, path, f"{folder}/out", name],
                env=os.environ | {"GPT2_CACHE": folder}, cwd=Path(__file__).parent.parent,
            )  # fmt: skip
            count, result.peak_bytes[OURS] = json.loads(printed)
            assert count == expected
            return time.perf_counter() - start

    path = tmp_path / ("a.jsonl" if form == "JSON Lines" else "a.txt")
    try:
        with path.open("wb") as file:
            file.writelines([stored] * copies)
        contenders = {OURS: ours, f"tiktoken x {cores()}": tiktoken_on_each_core}
        race(result, contenders, 3 if megabytes < 1000 else 1)
    finally:
        path.unlink()


@pytest.mark.parametrize("batch", [4, 64])
def test_loader(batch, race, rehearsal, tmp_path):
    ids = np.random.default_rng(0).integers(0, 50257, 10**5 if rehearsal else 2 * 10**7, np.uint16)
    for index in range(3):
        write_shard(tmp_path / f"{index}.bin", ids)
    rows = 4 * len(ids) // 1024 // batch * batch  # into the second epoch

    def read():
        with Opener() as opener:
            loader = Loader(
                opener.open([str(tmp_path)], open_tokenizer("byte"), 50257)[0], 1024, 50257, seed=0
            )
            start = time.perf_counter()
            for row in range(0, rows, batch):
                loader.rows(row, batch)
            return time.perf_counter() - start

    race(Result(f"loader B={batch} T=1024", tokens=rows * 1024), {OURS: read}, 5)
