"""Tokenising a list of files in order, on all cores and in bounded memory.

The text is first cut into chunks that can be tokenised separately, with the same result.
"""

import io
import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files.documents import Fragment, Reading
from gpt2._data.files.locations import Location, name_of
from gpt2._data.files.records import PLAIN_TEXT
from gpt2._io import http
from gpt2._io.background import Background, Progress
from gpt2._io.files import reading
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT
from gpt2._tokenizer.tokenizers import Tokenizer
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


# A chunk's place: the number of its file, and its own number in that file.
Place = tuple[int, int]
_Job = list[tuple[Place, Chunk]]


@dataclass(frozen=True)
class Encoded:
    """The token ids of one chunk."""

    place: Place
    ids: NDArray[Any]
    documents: int  # how many begin in this chunk


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_location(file: Location, background: Background, versions: dict[str, str]) -> IO[bytes]:
    """Open a file or a URL for reading. `versions` holds the ETag of each URL read before."""
    if isinstance(file, Path):
        with reading(file):
            return file.open("rb")
    remote = http.RemoteFile(file, background.pause, versions.get(file))
    remote.connect()
    if remote.version:
        versions[file] = remote.version
    return io.BufferedReader(remote, 1 << 16)


class TokenStream:
    """The token ids of some files, with an end-of-text id between documents and between files.

    `notify(key, text)` is called with each warning about a file. The key names the kind of warning.
    """

    def __init__(
        self,
        files: Sequence[Location],
        sizes: Sequence[int | None],  # in bytes, where known
        tokenizer: Tokenizer,
        how: Reading,
        background: Background,
        notify: Callable[[str, str], None],
        workers: int | None = None,
    ) -> None:
        self._files, self._sizes, self._tokenizer, self._how = files, sizes, tokenizer, how
        self._background, self._notify, self._workers = background, notify, workers or cores()
        self.skip_to: Place = (0, 0)  # chunks before this are skipped; the caller may advance it
        self.versions: dict[str, str] = {}

    def _chunks_of(self, file: IO[bytes], name: str) -> Iterator[Chunk]:
        def on_literal() -> None:
            self._notify(
                "literal",
                f"{name} spells out {END_OF_TEXT}, which stays text. To end a document there, "
                f"pass --document-separator '{END_OF_TEXT}'.",
            )

        documents = self._how.open(file, name)
        if documents.notice:
            self._notify(documents.kind, documents.notice)
        fragments, decode = documents.fragments, self._tokenizer.decode
        if documents.kind != PLAIN_TEXT:
            start, end = decode(self._tokenizer.start_ids), decode([self._tokenizer.end_of_text])
            fragments = unwrapped(fragments, start, end)
        if self._how.separator:
            fragments = separated(fragments, self._how.separator)
        fragments = watching_for_end_of_text(fragments, on_literal)
        return chunked(fragments, self._tokenizer.cuts, name)

    def _chunks(self) -> Iterator[tuple[Place, Chunk]]:
        total = None if None in self._sizes else sum(size or 0 for size in self._sizes)
        before = 0
        for index, location in enumerate(self._files):
            read = self._sizes[index] or 0
            if index >= self.skip_to[0]:
                with open_location(location, self._background, self.versions) as file:
                    for number, chunk in enumerate(self._chunks_of(file, name_of(location))):
                        self._background.pause(0)
                        read = file.tell()
                        self._background.progress = Progress("tokenising", before + read, total)
                        if (index, number) >= self.skip_to:
                            yield (index, number), chunk
                        elif index < self.skip_to[0]:
                            break
            before += read

    def _jobs(self) -> Iterator[_Job]:
        """Group the chunks of small files into one job, since each job has an overhead."""
        job: _Job = []
        characters = 0
        try:
            for place, chunk in self._chunks():
                job.append((place, chunk))
                characters += sum(map(len, chunk)) + len(chunk)
                if characters >= CHUNK_CHARACTERS:
                    yield job
                    job, characters = [], 0
        except UserError:
            yield job
            raise
        yield job

    def _encode(self, job: _Job) -> list[Encoded]:
        encoded = []
        for (file, number), chunk in job:
            starts_file = number == 0
            try:
                ids = self._tokenizer.encode(*["", *chunk] if starts_file and file > 0 else chunk)
            except UserError as error:
                raise UserError(f"in {name_of(self._files[file])}, {error}") from error
            if starts_file and file == 0:
                ids = np.concatenate([np.array(self._tokenizer.start_ids, ids.dtype), ids])
            documents = len(chunk) if starts_file else len(chunk) - 1
            encoded.append(Encoded((file, number), ids, documents))
        return encoded

    def __iter__(self) -> Generator[Encoded, None, None]:
        """Yield each chunk's ids. An error in the input is raised after all chunks before it."""
        pending: deque[Future[list[Encoded]]] = deque()
        jobs, fault = self._jobs(), None
        with ThreadPoolExecutor(self._workers, "gpt2 tokeniser") as pool:
            while True:
                try:
                    while len(pending) < 3 * self._workers:
                        if (job := next(jobs, None)) is None:
                            break
                        pending.append(pool.submit(self._encode, job))
                except UserError as error:
                    fault = error
                if not pending:
                    break
                yield from pending.popleft().result()
        if fault:
            raise fault
