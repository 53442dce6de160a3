"""Decoding text files, in any encoding and with any line ends."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.errors import UserError

START_BYTES = 4096  # how much of a file is examined to decide whether it is text
PIECE_BYTES = 1 << 18

_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")  # these codecs read a byte-order mark, and drop it
_NOT_TEXT = {
    b"PK\x03\x04": "is a zip archive or an Office document: unpack it, or save it as plain text",
    b"%PDF-": "is a PDF: save its text as a plain file",
    b"{\\rtf": "is in Rich Text Format: save it as plain text",
}


def _codec_for(start: bytes, encoding: str | None) -> str:
    """The codec for a file that begins with `start`: its mark's, or `encoding`, or UTF-8."""
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except (LookupError, ValueError) as error:
        raise UserError(
            f"--encoding {encoding} is not a text encoding that Python knows"
        ) from error
    detected = json.detect_encoding(start)
    return detected if detected in _WITH_A_MARK else encoding or "utf-8"


def foreign_kind(start: bytes) -> str | None:
    """What a file that begins with `start` is, as in "is a PDF", if that is known and of no use."""
    if start[257:262] == b"ustar":
        return "is a tar archive: unpack it first"
    return next((why for magic, why in _NOT_TEXT.items() if start.startswith(magic)), None)


def why_not_text(start: bytes, encoding: str | None) -> str | None:
    """Why a file that begins with `start` is not text; or None if it is."""
    if problem := foreign_kind(start):
        return problem
    encoding = _codec_for(start, encoding)
    if "\0" in start.decode(encoding, "ignore"):
        return (
            f"holds zero bytes, so it is not {encoding} text. If it is UTF-16 with no byte-order "
            "mark, pass --encoding utf-16-le; if it holds token ids, pass --token-dtype"
        )
    return None


def decoded(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """Yield a file's text in pieces, with "\\n" line ends."""
    piece = file.read(START_BYTES)
    refuse_lfs_pointer(name, piece)
    if problem := why_not_text(piece, encoding):
        raise UserError(f"{name} {problem}")
    codec, seen = _codec_for(piece, encoding), len(piece)
    family = codec.removesuffix("-sig")
    if encoding and codec != encoding and not codecs.lookup(encoding).name.startswith(family):
        raise UserError(
            f"{name} starts with the byte-order mark of {family}, so it is not {encoding}: drop "
            "--encoding, and save any files that need it as UTF-8"
        )
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    while True:
        try:
            yield decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            raise UserError(
                f"{name} is not {family} at byte {seen - len(error.object) + error.start:,}: "
                "save it as UTF-8, or for data name its encoding, as in --encoding cp1252"
            ) from error
        except UnicodeError as error:
            raise UserError(f"{name} is not {family}: {error}; change --encoding") from error
        if not piece:
            return
        piece = file.read(PIECE_BYTES)
        seen += len(piece)


def read_text(path: Path) -> str:
    """The whole text of a small file."""
    with reading(path), path.open("rb") as file:
        return "".join(decoded(file, str(path), None))
