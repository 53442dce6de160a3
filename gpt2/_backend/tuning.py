"""Measuring tiles for one model's shapes on this card, and storing the winners."""

import logging
from collections.abc import Iterator
from typing import Any

from gpt2._backend import tile_store
from gpt2._backend.choice import Backend, numpy_backend, triton_tuner
from gpt2.errors import UserError

log = logging.getLogger(__name__)


def tune(
    backend: Backend, *, batch_size: int, seq_len: int, heads: int, head_size: int, vocab_size: int,
    only: str = "",
) -> Iterator[Any]:  # fmt: skip
    """The `Outcome` of each kernel whose name starts with `only`, stored as it comes."""
    tuner = triton_tuner()
    shape = tuner.Shape(batch_size, seq_len, heads, head_size, vocab_size, backend.dtype)
    searches = tuner.searches_for(shape)
    wanted = [search for search in searches if search.kernel.startswith(only)]
    if not wanted:
        names = ", ".join(search.kernel for search in searches)
        raise UserError(f"--only {only} matches none of: {names}")
    stored = tile_store.load(backend.device, tuner.fingerprint())
    log.info("Compiling %d tiles on all cores.", sum(len(search.tiles) for search in wanted))
    tuner.precompile(shape, wanted)
    for outcome in tuner.tune(shape, wanted, numpy_backend().kernels):
        if outcome.winner.problem is None and outcome.winner.tile != outcome.present.tile:
            stored[outcome.key] = outcome.winner.tile
            tile_store.save(backend.device, tuner.fingerprint(), stored)
        yield outcome
