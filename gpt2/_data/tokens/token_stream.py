"""Tokenising a list of files in order, on all cores and in bounded memory.

The text is first cut into chunks that can be tokenised separately, with the same result.
"""

import io
import itertools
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
from gpt2._data.files.downloads import Versions
from gpt2._data.files.locations import Location, name_of
from gpt2._data.files.records import PLAIN_TEXT
from gpt2._io.background import Background, Progress
from gpt2._io.files import reading
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError, explained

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


def stamp_of(file: Location) -> list[int]:
    """A file's size, inode and times, which change whenever it does. Empty for a URL."""
    if not isinstance(file, Path):
        return []
    with reading(file):
        stat = file.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def open_location(file: Location, versions: Versions) -> IO[bytes]:
    """Open a file or a URL for reading."""
    if isinstance(file, Path):
        with reading(file):
            return file.open("rb")
    return io.BufferedReader(versions.open(file), 1 << 16)


class TokenStream:
    """The token ids of some files, with an end-of-text id between documents and between files.

    `notify(text, key)` is called with each warning about a file. The key names its kind.
    """

    def __init__(
        self,
        files: Sequence[Location],
        tokenizer: Tokenizer,
        how: Reading,
        background: Background,
        versions: Versions,
        notify: Callable[[str, str], None],
        workers: int | None = None,
    ) -> None:
        self.files, self.tokenizer, self.how, self.background = files, tokenizer, how, background
        self.versions, self.notify, self._workers = versions, notify, workers or cores()
        self.stamps = [stamp_of(file) for file in files]
        self.sizes = [stamp[0] if stamp else None for stamp in self.stamps]  # in bytes
        self.skip_to: Place = (0, 0)  # chunks before this are skipped; the caller may advance it
        self.notices: dict[str, str] = {}  # by their keys

    def _chunks_of(self, file: IO[bytes], name: str) -> Iterator[Chunk]:
        documents = self.how.open(file, name)
        if documents.notice:
            self.notices.setdefault(documents.kind, documents.notice)
            self.notify(documents.notice, documents.kind)
        fragments, decode = documents.fragments, self.tokenizer.decode
        if documents.kind != PLAIN_TEXT:
            start, end = decode(self.tokenizer.start_ids), decode([self.tokenizer.end_of_text])
            fragments = unwrapped(fragments, start, end)
        if separator := self.how.separator_for(documents):
            fragments = separated(fragments, separator)
        return chunked(fragments, self.tokenizer.cuts, name)

    def _chunks(self) -> Iterator[tuple[Place, Chunk]]:
        total = None if None in self.sizes else sum(size or 0 for size in self.sizes)
        before = 0
        for index, location in enumerate(self.files):
            read = self.sizes[index] or 0
            if index >= self.skip_to[0]:
                with open_location(location, self.versions) as file:
                    for number, chunk in enumerate(self._chunks_of(file, name_of(location))):
                        self.background.pause(0)
                        read = file.tell()
                        self.background.progress = Progress("tokenising", before + read, total)
                        if (index, number) >= self.skip_to:
                            yield (index, number), chunk
                        elif index < self.skip_to[0]:
                            break
            before += read

    def _jobs(self, pool: ThreadPoolExecutor) -> Iterator[Future[list[Encoded]]]:
        """Start to encode the chunks. Small files share a job, since each job has an overhead."""
        job: _Job = []
        characters = 0
        try:
            for place, chunk in self._chunks():
                job.append((place, chunk))
                characters += sum(map(len, chunk)) + len(chunk)
                if characters >= CHUNK_CHARACTERS:
                    yield pool.submit(self._encode, job)
                    job, characters = [], 0
        except UserError as error:  # it waits for its turn, as a job that has failed
            yield pool.submit(self._encode, job)
            failed: Future[list[Encoded]] = Future()
            failed.set_exception(error)
            yield failed
        else:
            yield pool.submit(self._encode, job)

    def _encode(self, job: _Job) -> list[Encoded]:
        encoded = []
        for (file, number), chunk in job:
            starts_file = number == 0
            with explained(f"in {name_of(self.files[file])}, "):
                ids = self.tokenizer.encode(*["", *chunk] if starts_file and file > 0 else chunk)
            if starts_file and file == 0:
                ids = np.concatenate([np.array(self.tokenizer.start_ids, ids.dtype), ids])
            documents = len(chunk) if starts_file else len(chunk) - 1
            encoded.append(Encoded((file, number), ids, documents))
        return encoded

    def __iter__(self) -> Generator[Encoded, None, None]:
        """Yield each chunk's ids. An error in the input is raised after all chunks before it."""
        with ThreadPoolExecutor(self._workers, "gpt2 tokeniser") as pool:
            jobs = self._jobs(pool)
            pending = deque(itertools.islice(jobs, 3 * self._workers))
            while pending:
                yield from pending.popleft().result()
                pending.extend(itertools.islice(jobs, 1))
