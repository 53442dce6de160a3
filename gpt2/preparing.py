"""Tokenising text once, into llm.c's shards."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2._data.files import shards
from gpt2._data.files.shards import Shard
from gpt2._data.tokens import holding_out
from gpt2._data.tokens.corpus import Corpus, describe_inputs
from gpt2._data.tokens.holding_out import VAL_FRACTION
from gpt2._data.tokens.opener import Opener
from gpt2._data.tokens.token_store import SHARD_TOKENS
from gpt2._io import files
from gpt2._io.background import Watcher
from gpt2._settings import Name, as_text, as_texts
from gpt2._tokenizer.tokenizers import open_tokenizer
from gpt2.config import DataConfig
from gpt2.errors import UserError

__all__ = ["Prepared", "prepare"]

_log = logging.getLogger(__name__)

_COPY_TOKENS = 1 << 22


@dataclass(frozen=True)
class Prepared:
    """The shards that `prepare` wrote: each one's path, with its number of tokens."""

    training: dict[Path, int]
    validation: dict[Path, int]


def prepare(
    inputs: Name | Sequence[Name],
    out: str | os.PathLike[str],
    *,
    tokenizer: Name = "gpt2",
    name: str | None = None,
    val_fraction: float = VAL_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
    reading: DataConfig = DataConfig(),  # noqa: B008  (it is frozen)
    watcher: Watcher | None = None,
) -> Prepared:
    """Write NAME_train_000001.bin and up, and NAME_val_000000.bin, in the folder `out`.

    Validation is the first `val_fraction` of each file, and at most one shard, unless the data
    comes with its own. The same call again goes on where it stopped, or finds it all done.
    """
    if not 0 <= val_fraction < 1:
        raise UserError(f"--val-fraction must be at least 0 and below 1, not {val_fraction}")
    if not 0 < shard_tokens <= shards.MAX_TOKENS:
        raise UserError(f"--shard-tokens must be from 1 to {shards.MAX_TOKENS:,}")
    patterns, folder = as_texts(inputs), Path(out).expanduser()
    if not patterns:
        raise UserError("there is no input to prepare")
    name = name or _name_for(patterns[0])
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise UserError(f"--name {name} should be letters, digits, dots and dashes")
    words = open_tokenizer(as_text(tokenizer))
    with Opener(reading, watcher) as opener:
        corpus, held_out = opener.open(patterns, words, words.vocab_size, shard_tokens=shard_tokens)
        opener.warn_of_idle_flags()
        training = [part for shard in corpus for part in _cut(shard, shard_tokens)]
        validation = [part for shard in held_out or () for part in _cut(shard, shard_tokens)]
        for line in [*describe_inputs(corpus), *(describe_inputs(held_out) if held_out else ())]:
            _log.info("Read %s.", line)
        if not training:
            raise UserError(f"{corpus.name} is empty")
        wanted = int(val_fraction * sum(shard.count for shard in training))
        if held_out is None and wanted and len(corpus.sources) > 1:
            training, validation = _split_each_file(corpus, val_fraction, shard_tokens)
        elif held_out is None and wanted:
            first = training.pop(0)
            validation = [first.part(0, min(wanted, first.count))]
            training[:0] = _cut(first.part(validation[0].count, first.count), shard_tokens)
        planned = {
            folder / f"{name}_{split}_{number:06d}.bin": shard
            for split, start, some in (("val", 0, validation), ("train", 1, training))
            for number, shard in enumerate(some, start)
        }
        _write(planned, folder, name, words.vocab_size)
    written = [(path, shard.count) for path, shard in planned.items()]
    return Prepared(dict(written[len(validation) :]), dict(written[: len(validation)]))


def _split_each_file(
    corpus: Corpus, fraction: float, shard_tokens: int
) -> tuple[list[Shard], list[Shard]]:
    """The training shards, and one validation shard with a piece from the start of each file."""
    sizes = [size.tokens for size in corpus.sizes(wait=False)]  # all is tokenised, so all is exact
    wanted = min(int(fraction * sum(sizes)), shard_tokens)
    pieces = holding_out.spread_pieces(corpus, sizes, range(len(sizes)), wanted, least=1)
    rest = holding_out.Remainder(corpus, pieces)
    training = [part for shard in rest for part in _cut(shard, shard_tokens)]
    held_out = list(holding_out.held_out(corpus, pieces))
    return training, [holding_out.joined(held_out, corpus.name)] if held_out else []


def _cut(shard: Shard, size: int) -> list[Shard]:
    return [shard.part(at, min(at + size, shard.count)) for at in range(0, shard.count, size)]


def _content(shard: Shard, vocab_size: int) -> Iterator[bytes]:
    dtype = shards.id_type(vocab_size)
    yield shards.header(dtype, shard.count)
    tokens = shard.open()
    for start in range(0, shard.count, _COPY_TOKENS):
        part = tokens[start : start + _COPY_TOKENS]
        shard.check(part, vocab_size)
        yield part.astype(dtype).tobytes()


def _holds(path: Path, content: Iterator[bytes]) -> bool:
    """Whether the file has exactly this content."""
    with files.reading(path), path.open("rb") as file:
        return all(file.read(len(piece)) == piece for piece in content) and not file.read(1)


def _write(planned: dict[Path, Shard], folder: Path, name: str, vocab_size: int) -> None:
    """Write the shards. Identical ones from an earlier call are kept, and others are an error."""
    present = {path for split in ("val", "train") for path in folder.glob(f"{name}_{split}_*.bin")}
    for path in sorted(present):
        if path not in planned or not _holds(path, _content(planned[path], vocab_size)):
            raise UserError(
                f"{path} holds other tokens: remove the old shards, or choose another --out or "
                "--name. The tokenised text is cached, so that will be quick"
            )
    for path in (path for path in planned if path not in present):
        with files.replacing(path) as temporary, temporary.open("wb") as file:
            file.writelines(_content(planned[path], vocab_size))


def _name_for(pattern: str) -> str:
    """A name from the last part of a path that has no wildcard, without its extensions."""
    fixed = re.split(r"[*?\[{]", pattern)[0]
    path = Path(fixed if "://" in fixed else Path(fixed).expanduser().resolve())
    return re.sub(r"[\W_]+", "_", path.name.partition(".")[0]).strip("_") or "data"
