"""DPO's reference: how much the starting model preferred each pair's chosen answer.

That is one number for each pair, so no second model is needed. The numbers are computed before the
first step, for the pairs that the run will meet, and each checkpoint keeps them.
"""

from collections.abc import Iterator

import numpy as np

from gpt2._data.batch import Batch
from gpt2._data.chat.batches import PairBatches
from gpt2._data.chat.packing import batch_of
from gpt2._formats.checkpoint import REFERENCES, Checkpoint
from gpt2._formats.sources import find_base, open_model
from gpt2._io.background import Progress, Watcher
from gpt2._model.spec import WeightReader
from gpt2._run.kinds import OnPairs
from gpt2._run.plan import with_fresh_adapters
from gpt2._run.run import Run
from gpt2._train.preferences import score_pairs
from gpt2.errors import explained


def score_references(
    run: Run, batches: PairBatches, checkpoint: Checkpoint | None, watch: Watcher
) -> None:
    """Give the run's loss a reference for each pair that is to come. All ranks call it."""
    kind = run.plan.kind
    assert isinstance(kind, OnPairs)
    keys = [example.fingerprint() for example in kind.examples.pairs]
    known: dict[int, float] = {}
    if checkpoint is not None and checkpoint.holds(REFERENCES):
        stored = checkpoint.arrays(REFERENCES)
        known = dict(zip(stored["pairs"].tolist(), stored["preferences"].tolist(), strict=True))

    # They are scored in the run's own rows, so that its first margins are exactly 0.
    rows = [
        row_4T
        for row_4T in batches.rows_to_come()
        if any(keys[mark - 1] not in known for mark in np.unique(row_4T[3]) if mark > 0)
    ]
    if rows:
        if checkpoint is not None:  # it has more steps or other data than at its first start
            run.model.parameters.load(_starting_weights(run, checkpoint))
        own = batch_of(np.array(rows))[run.plan.mesh.data.own(len(rows))]
        scored = score_pairs(run.model, run.step.network, _watched(own, run, watch))
        known = {keys[number]: float(x) for number, x in zip(*scored, strict=True)} | known
        if checkpoint is not None:
            run.model.parameters.load(run.plan.starting_weights())

    kind.preferences.references[:] = [known.get(key, np.nan) for key in keys]
    pairs, preferences = np.array(list(known), np.int64), np.array(list(known.values()))
    run.saver.others[REFERENCES] = {"pairs": pairs, "preferences": preferences}


def _watched(rows: Batch, run: Run, watch: Watcher) -> Iterator[Batch]:
    size = run.settings.batch_size
    for done, batch in enumerate(rows.split(size)):
        watch(Progress("scoring the pairs with the starting model", done, rows.count(size), False))
        yield batch
    watch(None)


def _starting_weights(run: Run, checkpoint: Checkpoint) -> WeightReader:
    """The weights that a resumed run began with."""
    began_as, settings = checkpoint.manifest.began_as, run.settings
    with explained("the run now has pairs that its starting model has not scored: "):
        if began_as is None:
            source = open_model(settings.model)  # a preset
        else:
            source = find_base(began_as, checkpoint.folder, settings.base_model)
    if source.unmerged is not None and source.lora and source.lora == run.plan.additions.lora:
        return source.unmerged()  # the run went on training these very adapters
    source = source.with_vocabulary(run.plan.architecture.vocab_size)
    return with_fresh_adapters(source, settings.seed)
