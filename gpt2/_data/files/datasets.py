"""The datasets that `--data` knows by name, and the text that a run takes without it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError


@dataclass(frozen=True)
class Dataset:
    """The patterns of a dataset's two splits, and how they are read."""

    training: str
    validation: str
    tokenizer: str | None = None  # the tokenizer that made it, if it holds token ids


_STORIES = "hf://datasets/roneneldan/TinyStories/TinyStoriesV2-GPT4"
_FINEWEB = "hf://datasets/kjj0/fineweb10B-gpt2/fineweb"
_FINEWEB_EDU = "hf://datasets/karpathy/fineweb-edu-100B-gpt2-token-shards/edu_fineweb"

DATASETS = {
    "tinystories": Dataset(f"{_STORIES}-train.txt", f"{_STORIES}-valid.txt"),
    "fineweb10b": Dataset(
        f"{_FINEWEB}_train_{{000001..000103}}.bin", f"{_FINEWEB}_val_000000.bin", "gpt2"
    ),
    "fineweb-edu100b": Dataset(
        f"{_FINEWEB_EDU}_train_*.bin", f"{_FINEWEB_EDU}_val_000000.bin", "gpt2"
    ),
}

# Tiny Shakespeare, from Andrej Karpathy's char-rnn, is split by `shakespeare_ids`.
SHAKESPEARE = "tinyshakespeare"
SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
NAMES = (SHAKESPEARE, *DATASETS)


def shakespeare_ids(
    text: str, tokenizer: Tokenizer, splits_by_speeches: bool = False
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids for training and for validation, as llm.c makes them: each speech is a document.

    llm.c validates on the first 32,768 tokens. A run that makes its own tokenizer must split before
    it has one, so it takes the first tenth of the speeches.
    """
    *speeches, last = text.split("\n\n")
    documents = ["", *(f"{speech}\n\n" for speech in speeches), last]
    held_out = 32768
    if splits_by_speeches:
        held_out = len(tokenizer.encode(*documents[: len(documents) // 10]))
    validation, training = np.split(tokenizer.encode(*documents), [held_out])
    return training, validation


def builtin_text() -> str:
    """About half a megabyte of English that every Python ships: the topics of `help()`."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise UserError(
            "this Python lacks its pydoc_data, the default text: pass --data"
        ) from error
    # Several topics repeat whole paragraphs, which would leak into the validation split.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
