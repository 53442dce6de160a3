"""Decoding text files, in any encoding and with any line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.errors import UserError

START_BYTES = 4096  # how much of a file is examined to decide whether it is text
PIECE_BYTES = 1 << 18

_BYTE_ORDER_MARKS = (  # UTF-32's first, because its mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "is a zip archive or an Office document: unpack it, or save it as plain text",
    b"%PDF-": "is a PDF: save its text as a plain file",
    b"{\\rtf": "is in Rich Text Format: save it as plain text",
}


def _encoding_of(start: bytes, encoding: str | None) -> tuple[bytes, str]:
    """A file's byte-order mark and its encoding. A mark overrides `encoding`."""
    marked = (pair for pair in _BYTE_ORDER_MARKS if start.startswith(pair[0]))
    mark, encoding = next(marked, (b"", encoding or "utf-8"))
    try:
        b"a".decode(encoding, "ignore")
    except (LookupError, ValueError) as error:
        raise UserError(
            f"--encoding {encoding} is not a text encoding that Python knows"
        ) from error
    return mark, encoding


def why_not_text(start: bytes, encoding: str | None) -> str | None:
    """Why a file that begins with `start` is not text, as in "is a PDF"; or None if it is."""
    if problem := next((why for magic, why in _NOT_TEXT.items() if start.startswith(magic)), None):
        return problem
    if start[257:262] == b"ustar":
        return "is a tar archive: unpack it first"
    mark, encoding = _encoding_of(start, encoding)
    if "\0" in start[len(mark) :].decode(encoding, "ignore"):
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
    mark, encoding = _encoding_of(piece, encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    seen, piece = len(piece), piece[len(mark) :]
    while True:
        try:
            yield decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            raise UserError(
                f"{name} is not {encoding} at byte {seen - len(error.object) + error.start:,}: "
                "name its encoding, as in --encoding cp1252"
            ) from error
        except UnicodeError as error:
            raise UserError(f"{name} is not {encoding}: {error}; change --encoding") from error
        if not piece:
            return
        piece = file.read(PIECE_BYTES)
        seen += len(piece)


def refusing_junk(pieces: Iterator[str], name: str) -> Iterator[str]:
    """Pass text through, but refuse a server's login page or a long run of zero bytes."""
    is_download = "://" in name and not re.search(r"\.(x?html?|php|aspx?)$", name, re.IGNORECASE)
    seen = 0
    for piece in pieces:
        if not seen and is_download and re.match(r"\s*<(!doctype html|html)", piece, re.IGNORECASE):
            raise UserError(
                f"{name} answered with a web page, such as one to sign in, and not with the file. "
                "Use the address of the raw file; to train on the page itself, save it first"
            )
        if (at := piece.find("\0" * 64)) >= 0:
            raise UserError(
                f"{name} has a run of zero bytes at character {seen + at:,}, as a broken copy "
                "leaves: copy or download it again, or remove them"
            )
        seen += len(piece)
        yield piece


def read_text(path: Path) -> str:
    """The whole text of a small file."""
    with reading(path), path.open("rb") as file:
        return "".join(decoded(file, str(path), None))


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
