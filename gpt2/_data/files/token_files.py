"""Recognising files of token ids by their content: llm.c's, NumPy's, and those with no header."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpt2._data.files import llmc_header, records, shards
from gpt2._data.files.shards import Shard
from gpt2._io import text
from gpt2._io.files import reading
from gpt2.config import DataConfig
from gpt2.errors import UserError

SUFFIXES = (".bin", ".npy")
_HEADERLESS_SUFFIXES = (".bin", ".dat", ".ids", ".tokens", "")
_SAMPLE_BYTES = 1 << 16
_PLAUSIBLE_IDS = 1 << 18  # more than any common vocabulary has
_CONVINCING = 32  # how many non-zero ids a guess of the dtype needs
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


@dataclass(frozen=True)
class TokenFile:
    shard: Shard
    kind: str  # in words
    has_no_header: bool = False


def first_bytes(path: Path) -> bytes:
    """Enough of a file's start to tell its kind."""
    with reading(path), path.open("rb", buffering=0) as file:
        return file.read(_SAMPLE_BYTES)


def open_token_file(
    path: Path, name: str, start: bytes, config: DataConfig, vocab_size: int
) -> TokenFile | None:
    """Open a file of token ids, or return None if it is not one. `start` is `first_bytes`."""
    if shards.is_llmc(start):
        return TokenFile(shards.open_llmc(path, name), "token ids in llm.c's format")
    if start.startswith(b"\x93NUMPY"):
        return TokenFile(_open_npy(path, name), "token ids in NumPy's format")
    if llmc_header.magic_of(start) in llmc_header.KINDS:
        raise UserError(f"{name} is one of llm.c's files, but not a token shard")
    if records.has_magic(start) or not _is_headerless(path, start, config):
        return None
    with reading(path):
        size = path.stat().st_size
    dtype = np.dtype(config.token_dtype or _guess_type(name, start, size, vocab_size))
    if size % dtype.itemsize:
        raise UserError(
            f"{name} has {size:,} bytes, which is no whole number of {dtype} ids: it is cut off, "
            "or --token-dtype should name another type"
        )
    shard = shards.mapped(path, name, dtype.newbyteorder("<"), 0, size // dtype.itemsize)
    guess = "" if config.token_dtype else " (a guess, as there is no header; see --token-dtype)"
    return TokenFile(shard, f"{dtype} token ids{guess}", has_no_header=True)


def _is_headerless(path: Path, start: bytes, config: DataConfig) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".bin" and (config.token_dtype or not start):
        return True
    if suffix not in _HEADERLESS_SUFFIXES and not config.token_dtype:
        return False
    if suffix != ".bin" and text.why_not_text(start, config.encoding) is None:
        return False
    return bool(_CONTROL_BYTES.search(start))


def _guess_type(name: str, start: bytes, size: int, vocab_size: int) -> str:
    """The widest dtype under which every id is plausible. A narrower one would add zero ids."""
    for wider, narrower in (("int64", "int32"), ("int32", "uint16")):
        if size % np.dtype(wider).itemsize:
            continue
        ids = np.frombuffer(start, np.dtype(wider).newbyteorder("<"))
        if ids.min(initial=0) < 0 or ids.max(initial=0) >= max(vocab_size, _PLAUSIBLE_IDS):
            continue
        tiny_alphabet = np.frombuffer(start, "<u2").max(initial=0) <= ids.max(initial=0) >> 16
        if size and (np.count_nonzero(ids) < _CONVINCING or tiny_alphabet):
            raise UserError(
                f"{name} has no header, and its ids could be {wider} or {narrower}: "
                "say which with --token-dtype"
            )
        return wider
    return "uint16"


def _open_npy(path: Path, name: str) -> Shard:
    """Open a .npy file. A matrix is read row after row."""
    npy = np.lib.format
    with reading(path), path.open("rb") as file:
        try:
            old = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, by_columns, dtype = read_header(file)
        except Exception as error:  # its parser lets several of Python's own errors through
            raise UserError(f"{name} is not a whole .npy file: {error}") from error
        offset = file.tell()
    if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
        raise UserError(f"{name} should hold integers in C order, but holds {dtype} of {shape}")
    return shards.after_header(path, name, dtype, offset, math.prod(shape))
