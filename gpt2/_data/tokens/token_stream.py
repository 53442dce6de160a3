"""Tokenising a list of files in order, on all cores and in bounded memory."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.files.documents import Reading
from gpt2._data.files.locations import Location, name_of
from gpt2._data.files.records import PLAIN_TEXT
from gpt2._data.tokens import chunks
from gpt2._io import http
from gpt2._io.background import Background, Progress
from gpt2._io.files import reading
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError

# A chunk's place: the number of its file, and its own number in that file.
Place = tuple[int, int]
_Job = list[tuple[Place, chunks.Chunk]]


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

    def _chunks_of(self, file: IO[bytes], name: str) -> Iterator[chunks.Chunk]:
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
            fragments = chunks.unwrapped(fragments, start, end)
        if self._how.separator:
            fragments = chunks.separated(fragments, self._how.separator)
        fragments = chunks.watching_for_end_of_text(fragments, on_literal)
        return chunks.chunked(fragments, self._tokenizer.cuts, name)

    def _chunks(self) -> Iterator[tuple[Place, chunks.Chunk]]:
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
                if characters >= chunks.CHUNK_CHARACTERS:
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
