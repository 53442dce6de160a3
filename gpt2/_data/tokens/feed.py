"""A feed: one corpus of a run, split into training and validation data."""

import functools
from collections.abc import Sequence

from gpt2._data.files import datasets
from gpt2._data.state import ALL_FILES, FeedState, Piece
from gpt2._data.tokens import holding_out, token_store
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus
from gpt2._data.tokens.opener import Opener
from gpt2.config import TrainConfig


class Feed:
    """A run has one feed, or with `--data-weights` one for each input.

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
        # Nothing is held out of an input that has its own validation data.
        self._spared = {each.input for each in own_validation.sources} if own_validation else set()

    @property
    def holds_out(self) -> bool:
        """Whether validation needs any of the training files."""
        if self.saved is not None:
            return bool(self.saved.held_out)
        return self._share > 0 and any(s.input not in self._spared for s in self.whole.sources)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The pieces that are held out for validation."""
        if not self.holds_out:
            return []
        if self.saved is None:
            return holding_out.choose_pieces(self.whole, self._seq_len, self._share, self._spared)
        if (first := self.saved.held_out[0]).last_file != ALL_FILES:
            return self.saved.held_out
        # Only token files and named datasets had validation data of their own in format 1.
        own = self.own_validation.sources if self.own_validation else ()
        if any(not source.is_text or source.input in datasets.NAMES for source in own):
            return []
        return holding_out.start_of_all(self.whole, self._seq_len, first.tokens)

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
        corpus = holding_out.Remainder(self.whole, self.pieces) if self.pieces else self.whole
        if self.is_one_shard:
            return Corpus(corpus.name, [holding_out.joined(list(corpus), corpus.name)])
        return corpus

    def validation(self) -> list[Corpus]:
        """The held-out pieces, and the data's own validation files."""
        parts = [] if self.own_validation is None else [self.own_validation]
        if self.pieces:
            parts.insert(0, holding_out.held_out(self.whole, self.pieces))
        return parts


def inputs_of(config: TrainConfig) -> list[Sequence[str]]:
    """The patterns of `--data`: all as one input, or with `--data-weights` each as its own."""
    return [[each] for each in config.data] if config.data_weights else [config.data]


def open_inputs(
    opener: Opener, config: TrainConfig
) -> list[tuple[JoinedCorpus, JoinedCorpus | None]]:
    """The corpus of each feed, and any validation data that comes with it."""
    return [opener.open(patterns) for patterns in inputs_of(config)]


def share_to_hold_out(config: TrainConfig) -> float:
    """Each feed's share of the limit on held-out tokens."""
    if config.val_every == 0 or config.val_data or config.overfit_single_batch:
        return 0
    return 1 / (len(config.data_weights) or 1)


def open_feeds(opener: Opener, config: TrainConfig, seq_len: int) -> list[Feed]:
    """The feeds of a new run."""
    share = share_to_hold_out(config)
    return [Feed(whole, own, seq_len, share) for whole, own in open_inputs(opener, config)]
