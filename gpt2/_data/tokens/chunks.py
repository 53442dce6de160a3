"""Cutting a stream of text into chunks that can be tokenised separately, with the same result."""

import re
from collections.abc import Callable, Iterable, Iterator

from gpt2._data.files.documents import Fragment
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT
from gpt2.errors import UserError

CHUNK_CHARACTERS = 1 << 18
MAX_UNCUT_CHARACTERS = 1 << 22  # tokenizers take about a hundred bytes of memory for each

# Texts to be joined by end-of-text tokens. The last text continues in the next chunk's first.
Chunk = list[str]


def unwrapped(documents: Iterable[Fragment], start: str, end: str) -> Iterator[Fragment]:
    """Take the start and end tokens off whole documents, as a template may have written them."""
    for text in documents:
        if text and (trimmed := text.rstrip()).endswith(end):
            text = trimmed.removesuffix(end)
        yield text and text.removeprefix(start)


def separated(fragments: Iterable[Fragment], separator: str) -> Iterator[Fragment]:
    """End a document at each `separator`, which is itself left out."""
    held = ""  # the end of the text so far, which may be the start of a separator
    for fragment in fragments:
        if fragment is None:
            yield from (held, None)
            held = ""
            continue
        *whole, last = (held + fragment).split(separator)
        for text in whole:
            yield from (text, None)
        sure = max(len(last) - len(separator) + 1, 0)
        yield last[:sure]
        held = last[sure:]
    yield held


def watching_for_end_of_text(
    fragments: Iterable[Fragment], found: Callable[[], None]
) -> Iterator[Fragment]:
    """Pass fragments through, and call `found` at each literal "<|endoftext|>"."""
    tail, reach = "", len(END_OF_TEXT)
    for fragment in fragments:
        if fragment and (END_OF_TEXT in fragment or END_OF_TEXT in tail + fragment[:reach]):
            found()
        tail = "" if fragment is None else (tail + fragment[-reach:])[-reach:]
        yield fragment


def chunked(
    fragments: Iterable[Fragment], cuts: re.Pattern[str] | None, name: str
) -> Iterator[Chunk]:
    """Group fragments into chunks. A full chunk ends at the next safe cut or end of a document."""
    chunk: Chunk = []
    room, text, searched = CHUNK_CHARACTERS, "", 0  # `text` is not in any chunk yet
    for fragment in fragments:
        if fragment is None:
            chunk.append(text)
            room, text, searched = room - len(text) - 1, "", 0
            if room <= 0:
                yield [*chunk, ""]
                chunk, room = [], CHUNK_CHARACTERS
            continue
        text, start = text + fragment, 0
        while cuts and (cut := cuts.search(text, max(start + room - 1, searched))):
            _require_short(cut.end() - start - room, cuts, name)
            yield [*chunk, text[start : cut.end()]]
            chunk, room, start, searched = [], CHUNK_CHARACTERS, cut.end(), 0
        text = text[start:]
        searched = max(len(text) - 1, 0)
        _require_short(len(text) - (room if cuts else 0), cuts, name)
    yield [*chunk, text]


def _require_short(uncut: int, cuts: re.Pattern[str] | None, name: str) -> None:
    if uncut > MAX_UNCUT_CHARACTERS:
        what = "an unbroken run" if cuts else "a document"
        raise UserError(
            f"{name} has {what} of over {MAX_UNCUT_CHARACTERS:,} characters, which this tokenizer "
            "gives no safe place to split. Divide it with --document-separator, or use "
            "--tokenizer byte"
        )
