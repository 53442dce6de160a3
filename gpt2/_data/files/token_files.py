"""Opening files of token ids: llm.c's, NumPy's, Megatron's, and those with no header."""

import itertools
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpt2._data.files import llmc_header, records, shards
from gpt2._data.files.locations import Location, base_name
from gpt2._data.files.shards import Shard
from gpt2._io import text
from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.config import DataConfig
from gpt2.errors import UserError

_NUMPY = b"\x93NUMPY"
_HEADERLESS_SUFFIXES = (".bin", ".dat", ".ids", ".tokens", "")
_SAMPLE_BYTES = 1 << 16
_PLAUSIBLE_IDS = 1 << 18  # more than any common vocabulary has
_CONVINCING = 32  # how many non-zero ids a guess of the dtype needs
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def first_bytes(path: Path) -> bytes:
    """Enough of a file's start to tell its kind."""
    with reading(path), path.open("rb", buffering=0) as file:
        return file.read(_SAMPLE_BYTES)


def holds_tokens(location: Location, start: bytes | None, config: DataConfig) -> bool:
    """Whether a file holds token ids. `start` is its `first_bytes`, unless it is remote."""
    suffix = Path(base_name(location)).suffix.lower()
    if start is None:
        return suffix in (".bin", ".npy")
    if shards.is_llmc(start) or start.startswith(_NUMPY):
        return True
    if llmc_header.magic_of(start) in llmc_header.KINDS:
        raise UserError(f"{location} is one of llm.c's files, but not a token shard")
    if records.has_magic(start) or text.foreign_kind(start):
        return False
    if suffix == ".bin" and (config.token_dtype or not start):
        return True
    if suffix not in _HEADERLESS_SUFFIXES and not config.token_dtype:
        return False
    if suffix != ".bin" and text.why_not_text(start, config.encoding) is None:
        return False
    return bool(_CONTROL_BYTES.search(start))


def is_surely_tokens(location: Location) -> bool:
    """Whether a file that `holds_tokens` says so, by its header or by a name like val.bin."""
    if re.search("train|val|test|token|shard", base_name(location), re.IGNORECASE):
        return True
    start = first_bytes(location) if isinstance(location, Path) else b""
    return shards.is_llmc(start) or start.startswith(_NUMPY)


def open_token_file(
    path: Path, name: str, config: DataConfig, vocab_size: int
) -> tuple[Shard, str]:
    """The shard in a file that `holds_tokens`, and its kind in words."""
    start = first_bytes(path)
    if shards.is_llmc(start):
        return shards.open_llmc(path, name), "token ids in llm.c's format"
    if start.startswith(_NUMPY):
        return _open_npy(path, name), "token ids in NumPy's format"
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
    return shard, f"{dtype} token ids{guess}"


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


# Megatron's indexed datasets have all sequences back to back in a .bin, and offsets in a .idx.

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of an id, sequences, document bounds
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def index_of(path: Path) -> Path | None:
    """The .idx of the dataset that `path` names, by its prefix or by one of its files; or None."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    index = Path(f"{prefix}.idx")
    with reading(path):
        return index if index.is_file() and (prefix != path or not path.exists()) else None


def indices_among(locations: Sequence[Path | str]) -> dict[Path | str, Path]:
    """A map from each file that belongs to a Megatron dataset to that dataset's .idx."""
    paths = [path for path in locations if isinstance(path, Path)]
    pairs = [(path, index_of(path)) for path in paths if path.suffix in (".bin", ".idx")]
    return {path: index for path, index in pairs if index is not None}


def _bounds(count: int, shares: list[float]) -> list[int]:
    """Where each split ends, by Megatron's rounding."""
    ends = list(itertools.accumulate(round(share / sum(shares) * count) for share in shares))
    return [max(end - (ends[-1] - count), 0) for end in ends]


def open_megatron(index: Path, shares: list[float] | None) -> tuple[Shard, Shard | None]:
    """The training and validation data, split by `shares`. A third share, for tests, is unused."""
    data = index.with_suffix(".bin")
    with reading(index):
        start, index_size = first_bytes(index), index.stat().st_size
    with reading(data):
        data_size = data.stat().st_size
    refuse_lfs_pointer(index, start)
    magic, version, code, count, documents = _HEADER.unpack_from(start.ljust(_HEADER.size, b"\0"))
    if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
        raise UserError(
            f"{index} is not the index of a Megatron dataset of ids, with data-impl mmap"
        )
    damaged = UserError(f"{index} is cut off, or does not match {data.name}: copy both again")
    if index_size != _HEADER.size + 12 * count + 8 * documents or not count:
        raise damaged
    dtype = np.dtype(_TYPES[code])
    with reading(index):
        lengths = np.memmap(index, "<i4", "r", _HEADER.size, (count,))  # in ids
        offsets = np.memmap(index, "<i8", "r", _HEADER.size + lengths.nbytes, (count,))  # in bytes
    if offsets[0] or int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize != data_size:
        raise damaged
    whole = shards.mapped(data, str(data), dtype, 0, data_size // dtype.itemsize)
    if shares is None:
        return whole, None
    middle, end = (
        whole.count if bound == count else int(offsets[bound]) // dtype.itemsize
        for bound in _bounds(count, [*shares, 0])[:2]
    )
    if not 0 <= middle <= end <= whole.count:
        raise damaged
    return whole.part(0, middle), whole.part(middle, end) if end > middle else None
