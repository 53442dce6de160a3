"""The text of a file: plain, JSON Lines or Parquet, compressed or not."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from importlib import import_module
from pathlib import Path, PurePath
from typing import IO, Any

from gpt2._data.text import decoded
from gpt2._extras import require_library
from gpt2._io.files import reading
from gpt2.config import DataConfig
from gpt2.errors import UserError

# A piece of a document, or None between two documents.
Fragment = str | None
Record = tuple[str, dict[str, Any]]  # where it stands, in words, and its fields

MAX_LINE_CHARACTERS = 1 << 26
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PARQUET = re.compile(rb"PAR1[\x00-\x1f]")
_COMPRESSIONS = {
    ".gz": re.compile(rb"\x1f\x8b\x08"),
    ".zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # or a frame to skip
    ".bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    ".xz": re.compile(rb"\xfd7zXZ\x00"),
}


def has_magic(start: bytes) -> bool:
    """Whether a file is compressed, or is Parquet."""
    return any(magic.match(start) for magic in (_PARQUET, *_COMPRESSIONS.values()))


def holds_records(name: str) -> bool:
    """Whether a file of this name is JSON Lines."""
    path = PurePath(name.lower())
    compressed = path.suffix in (*_COMPRESSIONS, ".zstd", ".gzip")
    return (PurePath(path.stem) if compressed else path).suffix in _RECORD_SUFFIXES


def _decompressed(file: IO[bytes], start: bytes) -> Any:
    kind = next((kind for kind, magic in _COMPRESSIONS.items() if magic.match(start)), None)
    if kind == ".zst":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    if kind is None:
        return file
    module = import_module({".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}[kind])
    return module.open(file)


@contextlib.contextmanager
def _clean_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, CancelledError, MemoryError):
        raise
    except Exception as error:  # each decompressor, and Arrow, has errors of its own
        raise UserError(f"cannot read {name} ({error}): copy or download it again") from error


def _pieces(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str] | None:
    """None for Parquet."""
    start = file.read(16)
    file.seek(0)
    if _PARQUET.match(start):
        return None
    if name.lower().endswith(".parquet") and not start.startswith(b"version"):
        raise UserError(f"{name} is not a Parquet file: copy or download it again")
    return decoded(_decompressed(file, start), name, encoding)


def fragments(file: IO[bytes], name: str, config: DataConfig) -> Iterator[Fragment]:
    """A text file is one document. JSON Lines and Parquet have one for each record."""
    field = config.text_field
    with _clean_errors(name):
        if (pieces := _pieces(file, name, config.encoding)) is None:
            yield from _between(_texts(_parquet_records(file, name, field), field))
        elif holds_records(name):
            yield from _between(_texts(_json_records(pieces, name), field))
        else:
            yield from pieces


def records(path: Path) -> Iterator[Record]:
    """Those of a JSON Lines or Parquet file."""
    with reading(path), path.open("rb") as file, _clean_errors(name := str(path)):
        pieces = _pieces(file, name, None)
        yield from _parquet_records(file, name) if pieces is None else _json_records(pieces, name)


def _between(texts: Iterable[str]) -> Iterator[Fragment]:
    for index, text in enumerate(texts):
        if index:
            yield None
        yield text


def _lines(pieces: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    """With their numbers. Only "\\n" ends one: JSON's strings may hold Unicode's other ends."""
    number, open_line, length = 0, list[str](), 0
    for piece in pieces:
        first, *others = piece.split("\n")
        open_line.append(first)
        length += len(first)
        if length > MAX_LINE_CHARACTERS:
            raise UserError(
                f"line {number + 1:,} of {name} is past the limit of {MAX_LINE_CHARACTERS:,} "
                "characters: JSON Lines has one record on each line"
            )
        for other in others:
            number += 1
            yield number, "".join(open_line)
            open_line, length = [other], len(other)
    yield number + 1, "".join(open_line)


def _json_records(pieces: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in _lines(pieces, name):
        line = line.lstrip("\ufeff")  # files that were joined keep their byte-order marks
        if not line or line.isspace():
            continue
        where = f"line {number:,} of {name}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
            raise UserError(
                f"{where} is not JSON ({cause}): JSON Lines has one whole object on each line"
            ) from error
        if not isinstance(record, dict):
            raise UserError(
                f"{where} holds a {type(record).__name__}: JSON Lines has one object on each line"
            )
        yield where, record


def _texts(found: Iterable[Record], field: str) -> Iterator[str]:
    for where, record in found:
        text = record.get(field)
        if not isinstance(text, str):
            raise _no_text(where, field, record)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise UserError(f"{where} holds {half}, which is half of a character") from error
        yield text


def _no_text(where: str, field: str, fields: Iterable[str]) -> UserError:
    if field in fields:
        return UserError(f'in {where}, "{field}" is not text: mend it, or change --text-field')
    listed = ", ".join(list(fields)[:12]) or "none"
    return UserError(f'{where} has no "{field}": name one with --text-field (it has {listed})')


def _parquet_records(file: IO[bytes], name: str, field: str | None = None) -> Iterator[Record]:
    """With one field, or with all."""
    require_library(f"{name} is Parquet, which", "pyarrow")
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    if field and field not in (columns := table.schema_arrow.names):
        raise _no_text(name, field, columns)
    batches = table.iter_batches(128, columns=[field] if field else None, use_threads=False)
    for number, record in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
        yield f"row {number:,} of {name}", record
