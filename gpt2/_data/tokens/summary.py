"""Describing how each input was read, for the report at the start of a run."""

from collections import Counter
from collections.abc import Sequence

from gpt2._data.files import records
from gpt2._data.files.locations import describe
from gpt2._data.state import Piece
from gpt2._data.tokens.corpus import Corpus, Size, SourceFile

_MOST_INPUTS = 8  # a shell's glob may give thousands, which are then summed up on one line


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """A number with its noun, as in "1 layer" and "1,024 tokens"."""
    number = f"{count:,}" if isinstance(count, int) else f"{count:g}"
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


def _kinds(sources: Sequence[SourceFile]) -> str:
    if len(sources) == 1:
        return sources[0].kind
    counts = Counter((source.kind, records.suffix_of(source.name)) for source in sources)
    parts = [
        f"{counted(count, f'{suffix} file'.strip())} as {kind}"
        for (kind, suffix), count in counts.most_common(5)
    ]
    others = len(sources) - sum(count for _, count in counts.most_common(5))
    return ", ".join([*parts, counted(others, "other file")] if others else parts)


def _amount(sizes: Sequence[Size]) -> str:
    exact = [size for size in sizes if size.is_exact]
    tokens = counted(sum(size.tokens for size in exact), "token")
    if exact and all(size.documents is not None for size in exact):
        tokens = f"{counted(sum(size.documents or 0 for size in exact), 'document')}, {tokens}"
    if len(exact) == len(sizes):
        return tokens
    return f"{tokens} so far, and more as it is needed" if exact else "read as it is needed"


def describe_inputs(corpus: Corpus, held_out: Sequence[Piece] = ()) -> list[str]:
    """A line for each input: how it is read, how large it is, and how much is held out of it."""
    files_of: dict[str, list[int]] = {}
    for file, source in enumerate(corpus.sources):
        files_of.setdefault(source.input, []).append(file)
    if len(files_of) > _MOST_INPUTS:
        files_of = {describe(list(files_of)): list(range(len(corpus.sources)))}

    sizes, lines = corpus.sizes(wait=False), []
    for name, files in files_of.items():
        kinds = _kinds([corpus.sources[file] for file in files])
        line = f"{name}: {kinds}; {_amount([sizes[file] for file in files])}"
        held = sum(piece.tokens for piece in held_out if piece.first_file in files)
        lines.append(f"{line}; {held:,} held out" if held else line)
    return lines
