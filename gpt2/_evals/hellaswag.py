"""HellaSwag, by Zellers, Holtzman, Bisk, Farhadi and Choi, scored by llm.c's rule."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files import llmc_header
from gpt2._data.files.records import read_records
from gpt2._data.tokens.opener import Opener
from gpt2._evals.scorer import Report, Scorer, share_with_error, silent
from gpt2._io.files import read_small
from gpt2._tokenizer.tokenizers import GPT2_VOCAB_SIZE, Tokenizer
from gpt2.errors import UserError

NAME = "hellaswag"
URL = "https://raw.githubusercontent.com/rowanz/hellaswag/master/data/hellaswag_val.jsonl"
_MARKER = 65535


class UnavailableError(UserError):
    """The examples cannot be downloaded. The caller appends its own flag to the message."""


@dataclass(frozen=True)
class Example:
    context: NDArray[Any]
    endings: list[NDArray[Any]]
    label: int


def _from_records(path: Path, raw: bytes, tokenizer: Tokenizer) -> Iterator[Example]:
    for where, record in read_records(io.BytesIO(raw), str(path)):
        context, endings, label = (record.get(key) for key in ("ctx", "endings", "label"))
        texts = [context, *endings] if isinstance(endings, list) and endings else [None]
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f'{where} needs a "ctx" and a list of "endings"')
        label = str(label).removesuffix(".0")  # the data set has it as text, and pandas as a float
        if label not in map(str, range(len(texts) - 1)):
            raise UserError(f'{where} has no "label" that numbers an ending')
        ids = np.array([*tokenizer.start_ids, *tokenizer.encode(str(context))], np.int64)
        if not len(ids):
            ids = np.array([tokenizer.end_of_text])
        yield Example(ids, [tokenizer.encode(f" {text}") for text in texts[1:]], int(label))


def _from_llmc(path: Path, raw: bytes) -> Iterator[Example]:
    """The examples in llm.c's .bin.

    Each is a marker, its size, number, label and count of endings; then the context and each
    ending, as a length followed by that many ids.
    """
    damaged = UserError(f"{path} is cut off or damaged: copy it again")
    _, version, count, *_ = llmc_header.unpack(raw)
    if len(raw) < llmc_header.BYTES or len(raw) % 2 or version != 1:
        raise damaged
    values, at = np.frombuffer(raw, "<u2", offset=llmc_header.BYTES), 0
    try:
        for _ in range(count):
            marker, size, _, label, endings = values[at : at + 5].tolist()
            end, at, runs = at + size // 2, at + 5, []
            for _ in range(endings + 1):
                runs.append(values[at + 1 : (at := at + 1 + int(values[at]))])
            if (marker, at) != (_MARKER, end) or label >= endings or not all(map(len, runs)):
                raise damaged
            yield Example(runs[0], runs[1:], label)
    except (IndexError, ValueError) as error:
        raise damaged from error
    if at != len(values):
        raise damaged


def load(source: str | None, opener: Opener, tokenizer: Tokenizer) -> list[Example]:
    """The examples in JSON Lines, Parquet or llm.c's .bin. With no `source`, downloads them."""
    try:
        path = Path(source).expanduser() if source else opener.download(URL)
    except UserError as error:
        cause = str(error).partition(". ")[0]
        raise UnavailableError(
            f"{cause}. Its repository was taken down in 2026, so bring your own copy of "
            "hellaswag_val.jsonl"
        ) from error
    if llmc_header.magic_of(raw := read_small(path)) != llmc_header.EVALUATION:
        examples = list(_from_records(path, raw, tokenizer))
    elif tokenizer.vocab_size == GPT2_VOCAB_SIZE:
        examples = list(_from_llmc(path, raw))
    else:
        raise UserError(f"{path} holds GPT-2's token ids: for this model, pass the JSON Lines")
    if not examples:
        raise UserError(f"{path} holds no examples")
    return examples


def evaluate(
    scorer: Scorer, examples: Sequence[Example], report: Report = silent
) -> dict[str, float]:
    """The accuracies. acc picks the ending by its summed loss, and acc_norm by its mean loss."""
    requests = [(example.context, ending) for example in examples for ending in example.endings]
    scores, right = iter(scorer.score(requests, report)), np.zeros(2)
    for example in examples:
        sums = np.array([next(scores).log_probability for _ in example.endings])
        means = sums / [max(len(ending), 1) for ending in example.endings]
        right += [sums.argmax() == example.label, means.argmax() == example.label]
    count = len(examples)
    acc, acc_norm = (right / count).tolist()
    return share_with_error("acc", acc, count) | share_with_error("acc_norm", acc_norm, count)
