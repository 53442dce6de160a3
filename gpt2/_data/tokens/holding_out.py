"""Splitting a run's text: choosing the tokens that are held out of training, for validation.

A `Feed` is one corpus of a run with that split.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2._data.files import datasets
from gpt2._data.files.shards import Shard
from gpt2._data.source import ALL_FILES, FeedState, Piece
from gpt2._data.tokens import token_store
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus, SourceFile, sum_if_known
from gpt2.config import TrainConfig
from gpt2.errors import UserError

VAL_FRACTION = 0.1
MAX_VAL_TOKENS = 2_000_000
_MOST_PIECES = 100  # each may mean opening a file before training has reached it


def choose_pieces(
    corpus: Corpus,
    files: Sequence[int],
    seq_len: int,
    share_of_limit: float = 1,
    needs_one: bool = True,
) -> list[Piece]:
    """The pieces to hold out: the first tenth of each file, or less if that passes the limit."""
    sizes = [size.tokens for size in corpus.sizes()]
    total = sum(sizes[file] for file in files)
    wanted = min(int(total * VAL_FRACTION), int(MAX_VAL_TOKENS * share_of_limit))
    pieces = spread_pieces(corpus, sizes, files, wanted, least=seq_len + 1)
    if files and needs_one and not pieces:  # there must be one row, however small the data is
        largest = max(files, key=sizes.__getitem__)
        groups = _groups(corpus, files, sizes, enough=math.inf)
        group = next(group for group in groups if largest in group)
        pieces = [_piece_of(corpus, group, sizes, seq_len + 1)]
        if pieces[0].tokens <= seq_len:
            raise UserError(
                f"{corpus.name} is too short: it has {total:,} tokens, and a row each for training "
                f"and validation needs {2 * (seq_len + 1):,} in one piece. Add data, or lower "
                "--seq-len"
            )
    return pieces


def start_of_all(corpus: Corpus, seq_len: int, at_least: int) -> list[Piece]:
    """The first tenth of a whole corpus, which is what a run of format 1 holds out.

    The run's own count was `at_least`, to within a row. If a tenth is now less, the text gives
    fewer tokens than it did, and that count still covers all that was held out.
    """
    shards: list[Shard] = []
    total, enough = 0, max(MAX_VAL_TOKENS, seq_len + 1) / VAL_FRACTION
    while total < enough and (shard := corpus.shard(len(shards))) is not None:
        shards.append(shard)
        total += shard.count
    tenth = int(total * VAL_FRACTION)
    wanted = min(tenth if tenth >= at_least else at_least + seq_len, MAX_VAL_TOKENS)
    wanted, pieces = max(wanted, seq_len + 1), list[Piece]()
    for file, shard in enumerate(shards):  # token files come first, and each is a shard
        if not wanted:
            break
        if corpus.sources[file].is_text_file:
            return [*pieces, Piece(file, len(corpus.sources) - 1, wanted)]
        if shard.rows(seq_len):
            pieces.append(Piece(file, file, min(wanted, shard.count)))
            wanted -= pieces[-1].tokens
    return pieces


def spread_pieces(
    corpus: Corpus, sizes: list[int], files: Sequence[int], wanted: int, least: int
) -> list[Piece]:
    """Pieces from the starts of these files, in proportion to their sizes.

    They have about `wanted` tokens in all, and at least `least` each. A file too small for that is
    grouped with its neighbours, and the group's piece comes from its largest file. No file gives
    more than half of its tokens, except in a group of very small texts.
    """
    total = max(sum(sizes[file] for file in files), 1)
    smallest = max(least, wanted // _MOST_PIECES)
    pieces = []
    for group in _groups(corpus, files, sizes, enough=smallest * total / max(wanted, 1)):
        tokens = sum(sizes[file] for file in group) * wanted // total
        if tokens >= least:
            pieces.append(_piece_of(corpus, group, sizes, tokens))
    return [piece for piece in pieces if piece.tokens >= least]


def _groups(
    corpus: Corpus, files: Sequence[int], sizes: list[int], enough: float
) -> Iterator[list[int]]:
    """Runs of neighbouring files, each with `enough` tokens unless no neighbour is left."""
    group: list[int] = []
    tokens = 0
    for file in files:
        if group and not _are_neighbours(corpus, group[-1], file):
            yield group
            group, tokens = [], 0
        group.append(file)
        tokens += sizes[file]
        # Remote token files are grouped, to fetch only one.
        is_download_next = file + 1 < len(corpus.sources) and _is_download(corpus.sources[file + 1])
        if tokens >= enough and not is_download_next:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _are_neighbours(corpus: Corpus, earlier: int, later: int) -> bool:
    first, second = corpus.sources[earlier], corpus.sources[later]
    if later != earlier + 1 or first.is_text_file != second.is_text_file:
        return False
    return first.input == second.input or not (_is_download(first) or _is_download(second))


def _is_download(source: SourceFile) -> bool:
    """Whether it is a token file at a URL."""
    return isinstance(source.location, str) and not source.is_text


def _piece_of(corpus: Corpus, group: list[int], sizes: list[int], tokens: int) -> Piece:
    """A piece of up to `tokens` from a group of files, and at most half of what it is cut from."""
    largest = max(group, key=sizes.__getitem__)
    piece = Piece(largest, largest, 2 * tokens)
    if sizes[largest] < 2 * tokens and corpus.sources[largest].is_text_file:
        piece = Piece(group[0], group[-1], 2 * tokens)
    # A size may be an estimate, so reading shows whether twice the piece is really there.
    return piece._replace(tokens=len(corpus.read(piece)) // 2)


def held_out(corpus: Corpus, pieces: Sequence[Piece]) -> Corpus:
    """The pieces as a corpus in memory, so that a download that they came from can be evicted."""
    sources = [corpus.sources[piece.first_file] for piece in pieces]
    pairs = zip(sources, pieces, strict=True)
    return Corpus(
        corpus.name, [Shard.of(s.name, corpus.read(piece)) for s, piece in pairs], sources
    )


class Remainder(JoinedCorpus):
    """A corpus without the pieces that are held out of it."""

    def __init__(self, whole: Corpus, pieces: Sequence[Piece]) -> None:
        super().__init__(whole.name, [whole])
        self._pieces, self._held_tokens = pieces, sum(piece.tokens for piece in pieces)

    def _kept(self, index: int, count: int) -> list[tuple[int, int]]:
        """The token ranges of shard `index` that are not held out."""
        gaps = self.gaps(index, self._pieces)
        edges = [0, *(min(edge, count) for gap in gaps for edge in gap), count]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b] or [(0, 0)]

    def shard(self, index: int) -> Shard | None:
        shard = super().shard(index)
        if shard is None:
            return None
        return joined([shard.part(*span) for span in self._kept(index, shard.count)], shard.name)

    def tokens(self) -> int | None:
        return sum_if_known([super().tokens(), -self._held_tokens])

    def counts(self) -> list[int]:
        kept = [self._kept(index, count) for index, count in enumerate(super().counts())]
        return [sum(stop - start for start, stop in spans) for spans in kept]


def joined(parts: Sequence[Shard], name: str) -> Shard:
    """Several shards as one. Opening it copies them, so they should be small."""
    if len(parts) == 1:
        return parts[0]

    def open_all() -> np.ndarray:
        return np.concatenate([part.open() for part in parts], dtype=np.int32, casting="unsafe")

    return Shard(name, sum(part.count for part in parts), open_all)


class Feed:
    """One stream of training rows. A run has one, or with `--data-weights` one for each input.

    `own_validation` is validation data that came with the corpus, as a named dataset's does.
    `share_to_hold_out` is this feed's share of the limit on held-out tokens, or 0 to hold none out.
    """

    def __init__(
        self,
        whole: JoinedCorpus,
        own_validation: Corpus | None,
        seq_len: int,
        share_to_hold_out: float,
        saved: FeedState | None = None,
    ) -> None:
        self.whole, self.own_validation, self.saved = whole, own_validation, saved
        self._seq_len, self._share = seq_len, share_to_hold_out
        self.inherited: list[Piece] = []  # from the run that the model comes from
        # The files that give no further pieces. At first, those with their own validation data.
        spared = {each.input for each in own_validation.sources} if own_validation else set()
        self.settled = {file for file, each in enumerate(whole.sources) if each.input in spared}

    @property
    def holds_out(self) -> bool:
        """Whether validation needs any of the training files."""
        if self.saved is not None:
            return bool(self.saved.held_out)
        return self._share > 0 and bool(
            self.inherited or len(self.settled) < len(self.whole.sources)
        )

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The pieces that are held out for validation."""
        if not self.holds_out:
            return []
        if self.saved is None:
            files = [file for file in range(len(self.whole.sources)) if file not in self.settled]
            new = choose_pieces(self.whole, files, self._seq_len, self._share, not self.inherited)
            old = [x._replace(tokens=max(x.tokens, self._seq_len + 1)) for x in self.inherited]
            return sorted(old + new)
        if (first := self.saved.held_out[0]).last_file != ALL_FILES:
            return self.saved.held_out
        # Only token files and named datasets had validation data of their own in format 1.
        own = self.own_validation.sources if self.own_validation else ()
        if any(not source.is_text or source.input in datasets.NAMES for source in own):
            return []
        return start_of_all(self.whole, self._seq_len, first.tokens)

    @functools.cached_property
    def is_one_shard(self) -> bool:
        """Whether several small inputs are shuffled as one shard, so that early steps see all."""
        if self.saved is not None:
            return self.saved.is_one_shard
        whole, limit = self.whole, token_store.SHARD_TOKENS
        local = [part for part in whole.parts if part.is_local]
        if len({source.input for source in whole.sources}) == 1 or not local:
            return False  # text alone is in one shard anyway, if it is small
        if sum(part.tokens() or 0 for part in local) > limit:
            return False
        sizes = whole.sizes()
        return all(size.is_exact for size in sizes) and sum(size.tokens for size in sizes) <= limit

    @functools.cached_property
    def training(self) -> Corpus:
        """The corpus without its held-out pieces. This may wait for the first shard."""
        corpus = Remainder(self.whole, self.pieces) if self.pieces else self.whole
        if self.is_one_shard:
            return Corpus(corpus.name, [joined(list(corpus), corpus.name)])
        return corpus

    def validation(self) -> list[Corpus]:
        """The held-out pieces, and the data's own validation files."""
        parts = [] if self.own_validation is None else [self.own_validation]
        if self.pieces:
            parts.insert(0, held_out(self.whole, self.pieces))
        return parts


def inputs_of(config: TrainConfig) -> list[Sequence[str]]:
    """The patterns of `--data`: all as one input, or with `--data-weights` each as its own."""
    return [[each] for each in config.data] if config.data_weights else [config.data]


def share_to_hold_out(config: TrainConfig) -> float:
    """Each feed's share of the limit on held-out tokens."""
    if config.val_every == 0 or config.val_data or config.overfit_single_batch:
        return 0
    return 1 / (len(config.data_weights) or 1)
