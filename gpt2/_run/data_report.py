"""What the start of a run says of its data, and what it warns of."""

import logging

from gpt2._data.files.locations import describe
from gpt2._data.tokens.feed import Feed
from gpt2._data.tokens.summary import describe_inputs
from gpt2._run.batches import Batches
from gpt2._run.example_batches import ExampleBatches

log = logging.getLogger(__name__)

_MANY_EPOCHS = 4  # up to about here, a repeated token is worth almost as much as a new one


def _epochs(feed: Feed, tokens: int) -> float | None:
    """How often a run that takes so many tokens passes over this source, if that is known yet."""
    total = feed.training.tokens()
    return tokens / total if total else None


def describe_data(batches: Batches) -> str:
    """A line for each input, one for the number of passes, and lines for the validation data."""
    if isinstance(batches, ExampleBatches):
        return batches.describe()
    settings, lines = batches.plan.settings, []
    for feed, share, rows in zip(batches.feeds, batches.shares, batches.rows_needed(), strict=True):
        lines += describe_inputs(feed.whole, feed.pieces)
        epochs = _epochs(feed, rows * settings.seq_len)
        facts = []
        if settings.data_weights:
            facts.append(f"{share / sum(batches.shares):.1%} of the rows")
        if epochs is not None and not settings.overfit_single_batch:
            facts.append(f"{epochs:,.3g} epochs (passes) over {feed.training.tokens():,} tokens")
        if facts:
            lines.append("  training takes " + ", which is ".join(facts))
    separate = [batches.val_data] if batches.val_data else [f.own_validation for f in batches.feeds]
    for corpus in separate:
        if corpus is not None:
            lines += [f"validation on {line}" for line in describe_inputs(corpus)]
    return "\n".join(lines)


def warn_of_unbalanced_data(batches: Batches) -> None:
    """Say so if the run would repeat its data many times, or would never reach some input."""
    settings = batches.plan.settings
    if settings.overfit_single_batch or isinstance(batches, ExampleBatches):
        return
    for feed, rows in zip(batches.feeds, batches.rows_needed(), strict=True):
        tokens = rows * settings.seq_len
        epochs = _epochs(feed, tokens)
        if epochs is not None and epochs > _MANY_EPOCHS + 0.5:
            log.warning(
                "This run passes over %s %.0f times, so the model may learn it by heart. Watch for "
                "the validation loss to rise; fewer --steps or more data would help.",
                feed.whole.name, epochs,
            )  # fmt: skip
        if feed.is_one_shard:
            continue
        first_tokens: dict[str, int] = {}
        for source, before in zip(
            feed.whole.sources, feed.whole.tokens_before_each_file(), strict=True
        ):
            first_tokens.setdefault(source.input, before)
        if unreached := [name for name, before in first_tokens.items() if before >= tokens]:
            log.warning(
                "This run is likely to end before it reaches %s, since the first pass takes large "
                "inputs in turn. --data-weights mixes them from the first step.",
                describe(unreached),
            )  # fmt: skip
