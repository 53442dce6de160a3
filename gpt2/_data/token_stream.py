"""The ids of many files in turn, tokenised on all cores and in bounded memory."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from gpt2._data import chunks, documents
from gpt2._data.background import Background, Progress
from gpt2._data.locations import Location, name_of
from gpt2._data.tokenizers import Tokenizer
from gpt2._io import http
from gpt2._io.files import reading
from gpt2.config import DataConfig
from gpt2.errors import UserError

# A chunk's place: the number of its file, and its own number in that file.
Place = tuple[int, int]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TokenStream:
    """An end-of-text id lies between each two documents, and so between each two files."""

    def __init__(
        self,
        files: Sequence[Location],
        tokenizer: Tokenizer,
        config: DataConfig,
        background: Background,
        on_literal: Callable[[str], None],
    ) -> None:
        self.files, self.tokenizer, self.config = files, tokenizer, config
        self.background, self.on_literal = background, on_literal
        self.skip_to: Place = (0, 0)  # earlier chunks are not wanted; it may rise at any time
        self.versions: dict[str, str] = {}  # of the URLs that have been read from
        self._sizes = [file.stat().st_size if isinstance(file, Path) else None for file in files]

    def _open(self, file: Location) -> IO[bytes]:
        if isinstance(file, Path):
            with reading(file):
                return file.open("rb")
        remote = http.RemoteFile(file, self.background.pause, self.versions.get(file))
        remote.connect()
        if remote.version:
            self.versions[file] = remote.version
        return io.BufferedReader(remote, 1 << 16)

    def _chunks_of(self, file: IO[bytes], name: str) -> Iterator[chunks.Chunk]:
        fragments = documents.fragments(file, name, self.config)
        if self.config.document_separator:
            fragments = chunks.separated(fragments, self.config.document_separator)
        fragments = chunks.noticing_literals(fragments, lambda: self.on_literal(name))
        return chunks.chunked(fragments, self.tokenizer.cuts, name)

    def _chunks(self) -> Iterator[tuple[Place, chunks.Chunk]]:
        total = None if None in self._sizes else sum(size or 0 for size in self._sizes)
        before = 0
        for index, location in enumerate(self.files):
            read = self._sizes[index] or 0
            if index >= self.skip_to[0]:
                with self._open(location) as file:
                    for number, chunk in enumerate(self._chunks_of(file, name_of(location))):
                        self.background.pause(0)
                        read = file.tell()
                        self.background.progress = Progress("tokenising", before + read, total)
                        if (index, number) >= self.skip_to:
                            yield (index, number), ["", *chunk] if index and not number else chunk
                        elif index < self.skip_to[0]:
                            break
            before += read

    def _encode(self, place: Place, chunk: chunks.Chunk) -> tuple[Place, NDArray[Any]]:
        try:
            return place, self.tokenizer.encode(*chunk)
        except UserError as error:
            raise UserError(f"in {name_of(self.files[place[0]])}, {error}") from error

    def __iter__(self) -> Generator[tuple[Place, NDArray[Any]], None, None]:
        """Each chunk's place and ids. A fault of the input comes after all that precedes it."""
        workers = self.config.workers or cores()
        pending: deque[Future[tuple[Place, NDArray[Any]]]] = deque()
        source, fault = self._chunks(), None
        with ThreadPoolExecutor(workers, "gpt2 tokeniser") as pool:
            while True:
                try:
                    while len(pending) < 3 * workers and (chunk := next(source, None)):
                        pending.append(pool.submit(self._encode, *chunk))
                except UserError as error:
                    fault = error
                if not pending:
                    break
                yield pending.popleft().result()
        if fault:
            raise fault
