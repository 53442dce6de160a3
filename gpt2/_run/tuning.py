"""Timing each kernel's tiles at one run's shapes on this card, and storing the fastest."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from gpt2._backend import tile_store
from gpt2._backend.choice import numpy_backend, triton_tuner
from gpt2._run.plan import RunPlan
from gpt2.errors import UserError

log = logging.getLogger(__name__)


def tune(plan: RunPlan, only: Sequence[str]) -> Iterator[Any]:
    """Yields the `Outcome` of each kernel whose name starts with one of `only`, and stores it."""
    from gpt2._backend.guard import explaining_failures

    with explaining_failures("tuning"):
        tuner, device = triton_tuner(), plan.backend.device
        shape = _shape_on_a_rank(plan)
        searches = tuner.searches_for(shape)
        names = [search.kernel for search in searches]
        for start in only:
            if not any(name.startswith(start) for name in names):
                raise UserError(f"--only {start} matches none of: {', '.join(names)}")
        wanted = [search for search in searches if search.kernel.startswith(tuple(only))]

        stored = tile_store.load(device, tuner.fingerprint())
        log.info("Compiling %d tiles on all cores.", sum(len(search.tiles) for search in wanted))
        tuner.precompile(shape, wanted)
        for outcome in tuner.tune(shape, wanted, numpy_backend().kernels):
            if outcome.winner.problem is None and outcome.winner.tile != outcome.present.tile:
                stored[outcome.key] = outcome.winner.tile
                tuner.use_measured(stored)
            # The file marks the card as tuned, so it is written even with no tiles.
            tile_store.save(device, tuner.fingerprint(), stored)
            yield outcome


def _shape_on_a_rank(plan: RunPlan) -> Any:
    model, settings, parts = plan.architecture, plan.settings, plan.mesh.tensor.size
    return triton_tuner().Shape(
        settings.batch_size, settings.seq_len, model.n_head // parts, model.head_dim,
        math.ceil(model.vocab_size / parts), plan.backend.dtype,
        queries_per_key=model.queries_per_key, width=model.n_embd,
        mlp_width=model.mlp_dim // parts,
        has_swiglu=model.is_gated, has_qk_norm=model.qk_norm,
    )  # fmt: skip
