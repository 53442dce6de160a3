"""Megatron's indexed datasets: all sequences back to back in a .bin, their offsets in a .idx."""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpt2._data.files import shards
from gpt2._data.files.shards import Shard
from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.errors import UserError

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


def open_dataset(index: Path, shares: list[float] | None) -> tuple[Shard, Shard | None]:
    """The training and validation data, split by `shares`. A third share, for tests, is unused."""
    data = index.with_suffix(".bin")
    with reading(index), index.open("rb") as file:
        start, index_size = file.read(64), index.stat().st_size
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
        lengths = np.memmap(index, "<i4", "r", _HEADER.size, (count,))
        offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * count, (count,))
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
