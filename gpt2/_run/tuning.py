"""Timing the ways to compute one run's step on this card, and storing the winners."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpt2._backend import tile_store
from gpt2._backend.choice import numpy_backend, triton_tuner
from gpt2._data.batch import Batch
from gpt2._model.folded import can_fold, folded_transformer
from gpt2._model.model import Model
from gpt2._model.spec import random_weights
from gpt2._model.transformer import Transformer
from gpt2._run.plan import RunPlan
from gpt2._train.optimizer import parameter_groups
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_FOLDING = "folded_norms"
_FEW_TOKENS = 256  # a vocabulary so small that the head takes no time
# How far the two arrangements' gradients may differ, as a share of their size. Each has rounded in
# tens of kernels, and a fault is far larger.
_MOST_DIFFERENCE = {"float32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}


def tune(plan: RunPlan, only: Sequence[str] = ("",)) -> Iterator[Any]:
    """The `Outcome` of each kernel whose name starts with one of `only`, stored as it comes."""
    tuner, device = triton_tuner(), plan.backend.device
    shape = _shape_on_a_rank(plan)
    searches = tuner.searches_for(shape)
    names = [search.kernel for search in searches]
    if can_fold(plan.architecture, plan.mesh, plan.settings.recompute):
        names.append(_FOLDING)
    for start in only:
        if not any(name.startswith(start) for name in names):
            raise UserError(f"--only {start} matches none of: {', '.join(names)}")
    wanted = [search for search in searches if search.kernel.startswith(tuple(only))]

    def outcomes() -> Iterator[Any]:
        yield from tuner.tune(shape, wanted, numpy_backend().kernels)
        if _FOLDING in names and _FOLDING.startswith(tuple(only)):
            yield tuner.tune_folding(shape, *passes_to_compare(plan))

    stored = tile_store.load(device, tuner.fingerprint())
    log.info("Compiling %d tiles on all cores.", sum(len(search.tiles) for search in wanted))
    tuner.precompile(shape, wanted)
    for outcome in outcomes():
        if outcome.winner.problem is None and outcome.winner.tile != outcome.present.tile:
            stored[outcome.key] = outcome.winner.tile
            tuner.use_measured(stored)
        tile_store.save(device, tuner.fingerprint(), stored)  # even if empty: the card is tuned
        yield outcome


def _shape_on_a_rank(plan: RunPlan) -> Any:
    model, settings, parts = plan.architecture, plan.settings, plan.mesh.tensor.size
    return triton_tuner().Shape(
        settings.batch_size, settings.seq_len, model.n_head // parts, model.head_dim,
        math.ceil(model.vocab_size / parts), plan.backend.dtype,
        queries_per_key=model.queries_per_key, width=model.n_embd,
        mlp_width=model.mlp_dim // parts,
        has_swiglu=model.mlp == "swiglu", has_qk_norm=model.qk_norm,
    )  # fmt: skip


def passes_to_compare(plan: RunPlan) -> tuple[Callable[[], None], Callable[[], None], str | None]:
    """Forward and backward through a few layers, with plain and with folded norms; and any fault.

    Each has at most half of the run's layers, so that both fit where the run does.
    """
    layers = min(max(plan.architecture.n_layer // 2, 1), 4)
    config = dataclasses.replace(plan.architecture, n_layer=layers, vocab_size=_FEW_TOKENS)
    model = Model(config, plan.backend, parameter_groups(TrainConfig()))
    model.parameters.load(random_weights(0))
    B, T, recompute = plan.settings.batch_size, plan.settings.seq_len, plan.settings.recompute
    batch = Batch.of_rows(np.random.default_rng(0).integers(0, _FEW_TOKENS, (B, T + 1), np.int32))
    dloss_1 = model.kernels.zeros((1,), "float32")
    model.kernels.upload(dloss_1, np.ones(1, np.float32))

    def pass_through(network: Transformer) -> Callable[[], None]:
        network.set_batch(batch)

        def work() -> None:
            network.forward()
            network.loss_and_head_backward(dloss_1, accumulate=False)
            network.backward(accumulate=False)

        return work

    plain = pass_through(model.build(Transformer, B, T, recompute))
    folded = pass_through(model.build(folded_transformer, B, T, recompute))
    plain()
    expected = model.parameters.gradients()
    folded()
    for name, gradient in model.parameters.gradients().items():
        allowed = _MOST_DIFFERENCE[plan.backend.dtype] * np.linalg.norm(expected[name])
        if not np.linalg.norm(gradient - expected[name]) <= allowed:
            return plain, folded, f"wrong gradient of {name}"
    return plain, folded, None
