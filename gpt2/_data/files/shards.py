"""Shards, which are flat arrays of token ids, and llm.c's files that hold them."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files import llmc_header
from gpt2._io.files import reading
from gpt2.errors import UserError

MAX_TOKENS = 2**31 - 1
# By magic number: the version, and the type of an id.
_FORMATS = {llmc_header.TOKENS_16: (1, "<u2"), llmc_header.TOKENS_32: (7, "<u4")}


@dataclass(frozen=True)
class Shard:
    """An array of token ids, mapped only while in use so that many shards hold no open files."""

    name: str
    count: int
    open: Callable[[], NDArray[Any]]

    @staticmethod
    def of(name: str, tokens: NDArray[Any]) -> "Shard":
        return Shard(name, len(tokens), lambda: tokens)

    def part(self, start: int, stop: int) -> "Shard":
        return Shard(self.name, stop - start, lambda: self.open()[start:stop])

    def rows(self, seq_len: int) -> int:
        """The number of rows of `seq_len + 1` tokens. Neighbouring rows share one token."""
        return max(self.count - 1, 0) // seq_len

    def check(self, tokens: NDArray[Any], vocab_size: int) -> None:
        """Refuse `tokens`, which came from this shard, if an id is outside the vocabulary."""
        if tokens.size and (largest := int(tokens.max())) >= vocab_size:
            raise UserError(
                f"{self.name} holds token id {largest}, beyond the model's vocabulary of "
                f"{vocab_size}: pass the --tokenizer that made it, or a larger --vocab-size"
            )
        if tokens.size and tokens.dtype.kind == "i" and (least := int(tokens.min())) < 0:
            raise UserError(f"{self.name} holds token id {least}, and no id is negative")


def require_whole(tokens: NDArray[Any], name: str) -> None:
    """Raise if the file behind these mapped tokens was truncated: reading it would crash."""
    memory: Any = tokens
    while isinstance(memory, np.ndarray):
        memory = memory.base
    if isinstance(memory, mmap.mmap) and memory.size() < len(memory):
        raise UserError(f"{name} has become shorter since it was opened")


def mapped(path: Path, name: str, dtype: Any, offset: int, count: int) -> Shard:
    """A shard that memory-maps `count` ids from byte `offset` of a file."""

    def open_tokens() -> NDArray[Any]:
        try:
            with reading(path):
                return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))
        except ValueError as error:
            raise UserError(f"{name} has become shorter since it was opened") from error

    return Shard(name, count, open_tokens) if count else Shard.of(name, np.empty(0, dtype))


def after_header(path: Path, name: str, dtype: Any, offset: int, count: int) -> Shard:
    """A mapped shard whose count comes from a header. Refuses a file of another size."""
    with reading(path):
        size, expected = path.stat().st_size, offset + count * np.dtype(dtype).itemsize
    if size != expected:
        raise UserError(
            f"{name} has {size:,} bytes, but the {count:,} tokens in its header need "
            f"{expected:,}: copy or download it again"
        )
    return mapped(path, name, dtype, offset, count)


def id_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def header(dtype: str, count: int) -> bytes:
    magic, version = next((m, v) for m, (v, kind) in _FORMATS.items() if kind == dtype)
    return llmc_header.pack(magic, version, count)


def is_llmc(start: bytes) -> bool:
    return llmc_header.magic_of(start) in _FORMATS


def stated_tokens(start: bytes) -> int | None:
    """How many tokens a file holds, if these first bytes are those of an llm.c token file."""
    return llmc_header.unpack(start)[2] if is_llmc(start) else None


def stated_size(start: bytes) -> int | None:
    """How many bytes a file has, if these first bytes are those of an llm.c token file."""
    if len(start) < 12 or not is_llmc(start):
        return None
    magic, _, count, *_ = llmc_header.unpack(start)
    return llmc_header.BYTES + count * np.dtype(_FORMATS[magic][1]).itemsize


def open_llmc(path: Path, name: str) -> Shard:
    with reading(path), path.open("rb") as file:
        start = file.read(llmc_header.BYTES)
    if len(start) < llmc_header.BYTES or not is_llmc(start):
        raise UserError(f"{name} is cut off inside its header: copy or download it again")
    magic, version, count, *_ = llmc_header.unpack(start)
    known_version, dtype = _FORMATS[magic]
    if version != known_version:
        raise UserError(f"{name} is a version {version} token file; only {known_version} is known")
    return after_header(path, name, dtype, llmc_header.BYTES, count)
