"""The self-check: before a run trusts a GPU, two layers like its own must pass three trials.

1. On a few rows, each kernel gives what its NumPy twin gives, and gives the same bits twice.
2. On enough rows to fill the GPU, where races show, each kernel gives the same bits twice.
3. Replayed graphs give the bits of the second trial.

The layers have weights, data and an optimizer of their own, so no bit of the run changes.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array, Kernels
from gpt2._data.batch import IGNORED, Batch
from gpt2._io import files
from gpt2._model.architecture import ModelConfig, vocabulary_padding
from gpt2._model.decoder import Decoder
from gpt2._model.layer_setup import Additions
from gpt2._model.lora import Lora
from gpt2._model.model import Model
from gpt2._model.spec import Spec, WeightReader
from gpt2._parallel.drivers import step_for
from gpt2._ranks.group import Group
from gpt2._ranks.mesh import Mesh
from gpt2._run.plan import RunPlan
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from gpt2.errors import DeviceError, UserError

log = logging.getLogger(__name__)

# The twins run on the CPU, so the layers get short rows and a small vocabulary. The loss kernels
# are checked apart, at the run's vocabulary.
_SHORT_ROW = 256
_SMALL_VOCABULARY = 512
_TOKENS_THAT_FILL_A_GPU = 16384
_FP16_LOSS_SCALE = 64  # for each token: gradients then neither overflow nor underflow


@dataclass(frozen=True)
class _Subject:
    """What the check takes from a run. Runs that agree in all of it share a verdict."""

    model: ModelConfig
    vocab_size: int  # of one tensor-parallel rank in the run
    additions: Additions
    optimizer: dict[str, Any]  # the settings that decide which kernels update the weights
    shape: StepShape
    is_packed: bool
    has_weights: bool
    sample_window: int
    ranks: tuple[int, int]  # data-parallel and tensor-parallel


class _OnlyRankWithTargets(Group):
    """Tensor-parallel rank 0, checked alone. The head gathers the softmax's statistics."""

    def gather(self, statistics_PN3: Array) -> None:
        statistics_PN3[1:, :, 2] = -math.inf  # no target lies in the others' vocabularies


def checked_backend(plan: RunPlan) -> Backend:
    """The plan's backend once it has passed, and without graphs if their replay was wrong."""
    backend, when = plan.backend, plan.settings.self_check
    if backend.name != "triton" or when == "never" or (when == "once" and backend.gpu is None):
        return backend
    from gpt2._backend import checking, guard

    subject = _subject_of(plan)

    def verdict_path() -> Path:
        # If recording has failed, no graph was checked: the verdict is one for runs without graphs.
        has_graphs = backend.uses_graphs and checking.can_be_recorded()
        card = backend.device, backend.dtype, plan.settings.tf32, has_graphs
        facts = json.dumps([card, checking.versions(), dataclasses.asdict(subject)], default=sorted)
        name = hashlib.sha256(facts.encode()).hexdigest()[:32]
        return files.cache_folder() / "self-checks" / f"{name}.json"

    graphs_are_right = None
    if when == "once":
        with contextlib.suppress(UserError, OSError):  # there is no verdict yet
            graphs_are_right = files.read_json(verdict_path()).get("graphs_are_right")
    if graphs_are_right is None:
        log.info("Checking the kernels on %s against their NumPy twins.", backend.device)
        tiles_before = checking.versions()["tiles"]
        try:
            with guard.explaining_failures("the self-check"):
                graphs_are_right = _check_until_it_passes(subject, backend)
        except MemoryError:  # its copies may not fit where a run of few layers does
            log.warning("The self-check ran out of memory, so this run's kernels are unchecked.")
        checking.empty_cache()  # the run's arrays have other sizes than the check's
        if graphs_are_right is None:
            return backend
        with contextlib.suppress(UserError, OSError):  # with no cache, each start checks again
            if checking.versions()["tiles"] != tiles_before:
                checking.store_tiles(backend.device)
            verdict = {"graphs_are_right": graphs_are_right}
            files.write_bytes(verdict_path(), files.json_bytes(verdict))
    if not graphs_are_right:
        log.warning(
            "In the self-check, replayed graphs gave other results than plain launches, so this "
            "run goes without graphs, as with --no-graphs."
        )
        return dataclasses.replace(backend, uses_graphs=False)
    return backend


def _subject_of(plan: RunPlan) -> _Subject:
    model, settings, mesh, lora = plan.architecture, plan.settings, plan.mesh, plan.additions.lora
    layers, vocab_size = min(model.n_layer, 2), min(model.vocab_size, _SMALL_VOCABULARY)
    if lora is not None:  # the first layer gets each kind of adapter that any layer has
        targets = {f"h.0.{name.split('.', 2)[2]}" for name in lora.targets}
        tokens = tuple(range(min(len(lora.tokens), vocab_size)))
        # A large scale would overflow fp16 with the check's weights.
        alpha = lora.rank if lora.scale == 1 else lora.rank / 2
        lora = Lora(lora.rank, alpha, frozenset(targets), tokens)
    kept = "optimizer", "lora_rank", "zero", "skip_loss_z", "skip_grad_z"
    optimizer = {name: getattr(settings, name) for name in kept}
    optimizer["weight_decay"] = 10.0  # enough to show beside an update
    if settings.freeze:
        optimizer["freeze"] = ("h.1",)  # one layer of each kind
    shape = dataclasses.replace(
        plan.shape,
        batch_size=min(settings.batch_size, math.ceil(_TOKENS_THAT_FILL_A_GPU / plan.row_length)),
        micro_batches=min(plan.shape.micro_batches, 2),
    )
    window = model.sliding_window
    if window is not None and window < plan.row_length:  # it must slide in a short row too
        window = min(window, 96)
    small = dataclasses.replace(  # one layer of each kind
        model,
        n_layer=layers,
        vocab_size=vocab_size,
        sliding_window=window,
        window_pattern="SL" if "L" in model.window_pattern else "S",
        rotary_pattern="".join(sorted(set(model.rotary_pattern))),
    )
    # The check's random weights lie on no file's grid.
    grids = {name: x._replace(is_exact=False) for name, x in plan.additions.grids.items()}
    return _Subject(
        has_weights=plan.kind.preferences is not None,
        model=small,
        vocab_size=math.ceil(model.vocab_size / mesh.tensor.size),
        additions=dataclasses.replace(plan.additions, lora=lora, grids=grids),
        optimizer=optimizer,
        shape=shape,
        is_packed=plan.examples is not None,
        sample_window=plan.planner.sample_window,
        ranks=(plan.model_mesh.data.size, mesh.tensor.size),
    )


def _check_until_it_passes(subject: _Subject, backend: Backend) -> bool:
    """A kernel that fails is tried again with its portable tiles. Returns `_check`'s verdict."""
    from gpt2._backend import checking, guard

    while True:
        try:
            return _check(subject, backend)
        except checking.WrongResultError as error:
            if not error.has_new_tiles:
                raise DeviceError(
                    f"the self-check failed on {backend.device} ({checking.versions()['versions']})"
                    f", even with the portable tiles: {error}\nThis run would have trained a wrong "
                    f"model. {guard.WHAT_TO_SEND}"
                ) from error
            log.warning("In the self-check, %s\nIt takes the portable tiles from now on.", error)


def _check(subject: _Subject, backend: Backend) -> bool:
    """The three trials. Raises if a kernel is wrong, and returns whether the graphs are right."""
    from gpt2._backend import checking

    def on(kernels: object) -> Backend:
        return dataclasses.replace(backend, kernels=cast(Kernels, kernels), uses_graphs=False)

    read, full = functools.cache(_lively_weights), subject.shape
    # A short row ends within a tile where the run's rows do, so it compiles to the same code.
    seq_len = min(full.seq_len, _SHORT_ROW + full.seq_len % _SHORT_ROW)
    few = dataclasses.replace(full, batch_size=min(full.batch_size, 2), seq_len=seq_len)
    twinned = checking.CheckedKernels(backend, against_twins=True)
    with checking.as_if_rows(few.batch_size * few.seq_len, full.batch_size * full.seq_len):
        plain, optimizer = _exercise(subject, on(twinned), few, read)
    twinned.checked.clear()
    optimizer.update()  # again, now that the moments are no longer zero
    del optimizer
    _score_at_full_vocabulary(subject, on(twinned))

    if few != full:
        repeated = checking.CheckedKernels(backend, against_twins=False)
        plain = _exercise(subject, on(repeated), full, read)[0]
    if not (backend.uses_graphs and checking.can_be_recorded()):
        return True
    replayed = _exercise(subject, backend, full, read)[0]
    pairs = list(zip(plain, replayed, strict=True))
    if backend.library_attention:  # PyTorch's attention varies in its last bits
        return all(np.linalg.norm(a - b) <= 0.05 * np.linalg.norm(a) for a, b in pairs)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _lively_weights(spec: Spec) -> NDArray[Any]:
    """Random weights that are large enough to show a kernel's faults.

    Real starting weights would hide faults: biases are zero, and attention is almost uniform.
    """
    values = np.random.default_rng(zlib.crc32(spec.name.encode())).random(spec.shape, np.float32)
    std = spec.shape[-1] ** -0.5 if spec.decays else 0.2
    return (values - 0.5) * (std * math.sqrt(12)) + spec.mean


def _exercise(
    subject: _Subject, backend: Backend, shape: StepShape, read: WeightReader
) -> tuple[list[NDArray[Any]], Optimizer]:
    """Validate, sample, and take two steps, of which the second replays any graphs."""
    (data, tensor), config = subject.ranks, TrainConfig(**subject.optimizer)
    mesh = Mesh.planned(data * tensor, tensor, 1)  # rank 0's share, with no messages
    mesh = dataclasses.replace(mesh, tensor=_OnlyRankWithTargets(tensor))
    additions = subject.additions
    model = Model(subject.model, backend, parameter_groups(config), mesh, additions)
    model.parameters.load(read)
    batch = _batch(subject, shape, seed=0)
    optimizer = Optimizer(model, config, batch.scored_tokens)
    if optimizer.scales_loss:
        optimizer.set_loss_scale(_FP16_LOSS_SCALE * batch.scored_tokens)
    step = step_for(model, optimizer, shape)

    step.network.set_batch(batch[: shape.batch_size])
    step.network.forward()
    results = [backend.kernels.download(step.network.losses())]
    if subject.sample_window:
        decoder = Decoder(model, 1, subject.sample_window)
        prompt_1T = batch.inputs_BT[:1, : min(subject.sample_window, _SHORT_ROW) - 1 or 1]
        decoder.start(prompt_1T.tolist())
        decoder.feed(prompt_1T[:, 0].tolist(), min(prompt_1T.shape[1], subject.sample_window - 1))
        results.append(decoder.logits())
    watched = [optimizer.buckets[0].master, optimizer.buckets[-1].master]
    before = list(map(backend.kernels.download, watched))
    for number in (1, 2):
        batch = _batch(subject, shape, seed=number)
        if subject.has_weights:  # DPO's targets have weights
            weights_BT = np.random.default_rng(number).uniform(-0.5, 1, batch.targets_BT.shape)
            batch = dataclasses.replace(batch, weights_BT=weights_BT)
        step.run(batch.with_dropout(0, number, 0) if additions.has_dropout else batch, lr=1e-3)
        results += list(backend.kernels.download(optimizer.status.loss_and_grad_norm_2))
    # The first weights and the last show whether both updates were made.
    results += [
        backend.kernels.download(x) - start for x, start in zip(watched, before, strict=True)
    ]
    return results, optimizer


def _batch(subject: _Subject, shape: StepShape, seed: int) -> Batch:
    B, T = shape.batch_size * shape.micro_batches, shape.seq_len
    # Another tensor-parallel rank's token would embed as zeros, and its norm's gradient overflow.
    own_tokens = math.ceil(subject.model.vocab_size / subject.ranks[1])
    rows = np.random.default_rng(seed).integers(0, own_tokens, (B, T + 1), np.int32)
    batch = Batch.of_rows(rows)
    if not subject.is_packed:
        return batch
    # The examples' length differs from row to row, and the first half of each is not scored.
    lengths_B1 = (T // (2 + np.arange(B) % 3) + 2)[:, None]
    positions_BT = np.arange(T) % lengths_B1
    is_scored_BT = (positions_BT >= lengths_B1 // 2) | (np.arange(T) == T - 1)
    if subject.additions.row_growth > 1:  # the last quarter is a second answer
        is_second_BT = (positions_BT >= lengths_B1 * 3 // 4) & (lengths_B1 >= 4)
        positions_BT = positions_BT - is_second_BT * (lengths_B1 // 4)
    return Batch(batch.inputs_BT, np.where(is_scored_BT, batch.targets_BT, IGNORED), positions_BT)


def _score_at_full_vocabulary(subject: _Subject, backend: Backend) -> None:
    """Check the kernels that read logits at the real vocabulary, for which they are compiled."""
    kernels, V, N, rng = backend.kernels, subject.vocab_size, 4, np.random.default_rng(0)

    def array(values: NDArray[Any], dtype: str = "float32") -> Array:
        return backend.copy_of(values.astype(np.int32 if dtype == "int32" else np.float32), dtype)

    logits_NV = rng.normal(0, 4, (N, V + vocabulary_padding(V)))
    targets_N, losses_N = array(np.array([0, IGNORED, V // 2, V - 1]), "int32"), array(np.zeros(N))
    weights_N = array(np.array([0.5, 1, -2, 0])) if subject.has_weights else None
    for_training = dict(loss_scale_1=array(np.ones(1)), weights_N=weights_N)
    for dtype, options in (("float32", {}), (backend.dtype, for_training)):
        arguments = losses_N, array(logits_NV, dtype), targets_N
        if subject.ranks[1] == 1:
            kernels.cross_entropy(*arguments, vocab_size=V, **options)
        else:
            statistics_PN3 = array(np.zeros((subject.ranks[1], N, 3)))
            kernels.logit_statistics(statistics_PN3[0], *arguments[1:], vocab_size=V)
            _OnlyRankWithTargets().gather(statistics_PN3)
            kernels.split_cross_entropy(*arguments, statistics_PN3, vocab_size=V, **options)
    if subject.sample_window:
        uniforms_N, settings_3 = array(rng.random(N)), array(np.array([0.8, min(40, V), 1.0]))
        kernels.draw_tokens(targets_N, array(logits_NV), uniforms_N, settings_3, vocab_size=V)
