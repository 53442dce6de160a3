"""Muon against torch.optim.Muon and against its formulas. test_layouts.py has it on many ranks."""

import dataclasses
import functools
from collections import Counter

import numpy as np
import pytest
import torch

from gpt2._train import muon
from gpt2._train.muon import is_block_matrix
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from tests.compare import assert_close
from tests.gpt2.builders import (
    MODERN,
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    history,
    model_on,
    random_rows,
    run,
    step_of,
    take_step,
    weights_of,
)
from tests.internals import Group, Ledger, Mesh, model_for, parameter_groups, traffic

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

CONFIG = TrainConfig(optimizer="muon", weight_decay=0.3, muon_momentum=0.8, muon_lr_factor=2)
LR = 0.01
TWO_LAYERS = dataclasses.replace(SMALL, n_layer=2)


def steps_on(kind, count=3, model=TWO_LAYERS, config=CONFIG):
    """The first weights; and after each step its clipped gradients, and the weights."""
    model = model_on(kind, model, groups=parameter_groups(config))
    step = step_of(model, config, batch_size=2, seq_len=19)
    first, steps = model.parameters.weights(), []
    for seed in range(count):
        report = take_step(step, random_rows(2, 19, seed=seed), LR)
        assert report.applied and report.grad_norm > CONFIG.grad_clip
        factor = 1 / (report.grad_norm + 1e-6) / report.loss_scale
        gradients = {name: x * factor for name, x in model.parameters.gradients().items()}
        steps.append((gradients, model.parameters.weights()))
    return first, steps


_usual_steps_on = functools.cache(steps_on)  # the interpreter is slow, and two tests read these


def matrices_of(tensors):
    """The blocks' matrices, with Q, K and V apart."""
    return {
        (name, index): part.astype(np.float64)
        for name, values in tensors.items()
        if name.startswith("h.") and values.ndim == 2
        for index, part in enumerate(np.split(values, 3 if "c_attn" in name else 1))
    }


def orthogonalised(x):
    """What the iteration does to each singular value."""
    u, s, vt = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


@pytest.mark.parametrize("kind", [*ON_NUMPY, *ON_CPU, *ON_TRITON])
def test_each_update_is_the_orthogonalised_momentum(kind):
    first, steps = _usual_steps_on(kind)
    before, momentum = matrices_of(first), Counter()
    assert len(before) == 6 * TWO_LAYERS.n_layer
    for gradients, weights in steps:
        after = matrices_of(weights)
        for key, g in matrices_of(gradients).items():
            momentum[key] = 0.8 * momentum[key] + 0.2 * g
            update = ((1 - 2 * LR * 0.3) * before[key] - after[key]) / (2 * LR)
            expected = orthogonalised(0.8 * momentum[key] + 0.2 * g) * 0.2 * max(g.shape) ** 0.5
            if kind[1] == "bfloat16":  # five steps multiply a rounding error by up to 485
                assert_close(update, expected, "bfloat16", str(key), slack=12)
            else:
                assert_close(update, expected, kind[1].replace("16", "32"), str(key))
        before = after


@pytest.mark.parametrize("kind", [ON_NUMPY[0], *ON_CPU, *ON_TRITON])
def test_it_matches_pytorchs_muon_and_adamw(kind):
    first, steps = _usual_steps_on(kind)

    def tensors_of(values):
        others = {n: x for n, x in values.items() if not (n.startswith("h.") and x.ndim == 2)}
        return {key: torch.tensor(x).float() for key, x in (matrices_of(values) | others).items()}

    start, theirs = tensors_of(first), tensors_of(first)
    others = [x for key, x in theirs.items() if isinstance(key, str)]
    optimizers = [
        torch.optim.Muon(
            [x for key, x in theirs.items() if isinstance(key, tuple)],
            lr=2 * LR, weight_decay=0.3, momentum=0.8, adjust_lr_fn="match_rms_adamw",
        ),
        torch.optim.AdamW([x for x in others if x.ndim == 2], LR, (0.9, 0.95), weight_decay=0.3),
        torch.optim.AdamW([x for x in others if x.ndim == 1], LR, (0.9, 0.95), weight_decay=0),
    ]  # fmt: skip
    for gradients, _ in steps:
        for key, gradient in tensors_of(gradients).items():
            theirs[key].grad = gradient
        for optimizer in optimizers:
            optimizer.step()

    for key, ours in tensors_of(steps[-1][1]).items():
        if isinstance(key, str):
            assert_close(ours, theirs[key], "float32", key)
        else:  # PyTorch iterates in bf16, which takes it up to 5% from the exact result here
            assert_close(ours - start[key], theirs[key] - start[key], "bfloat16", str(key), slack=8)


def test_grouped_queries_are_one_matrix_and_swiglus_gate_is_another():
    first, [(gradients, weights)] = steps_on(("numpy", "float64"), 1, MODERN)
    queries, keys = MODERN.n_head * MODERN.head_dim, MODERN.kv_heads * MODERN.head_dim
    for layer, cuts in ("attn.c_attn", [queries, queries + keys]), ("mlp.c_fc", [MODERN.mlp_dim]):
        name = f"h.1.{layer}.weight"
        update = ((1 - 2 * LR * 0.3) * first[name] - weights[name]) / (2 * LR)
        for part, g in zip(np.split(update, cuts), np.split(gradients[name], cuts), strict=True):
            assert_close(part, orthogonalised(g) * 0.2 * max(g.shape) ** 0.5, "float64", name)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "lamb"])
def test_the_embeddings_rate_changes_its_update_alone(optimizer):
    config = dataclasses.replace(CONFIG, optimizer=optimizer)
    first, [(_, usual)] = steps_on(("numpy", "float64"), 1, config=config)
    config = dataclasses.replace(config, embedding_lr_factor=5)
    _, [(_, faster)] = steps_on(("numpy", "float64"), 1, config=config)
    for name, start in first.items():
        factor = 5 if name == "wte.weight" else 1
        assert_close(faster[name] - start, factor * (usual[name] - start), "float64", name)


def test_the_size_of_the_batches_changes_nothing(monkeypatch):
    _, together = steps_on(("numpy", "float32"))
    monkeypatch.setattr(muon, "_BATCH_ELEMENTS", 3 * SMALL.n_embd**2)
    _, apart = steps_on(("numpy", "float32"))
    np.testing.assert_equal(apart[-1][1], together[-1][1])


@pytest.mark.parametrize("kind", [ON_NUMPY[0], ON_CPU[0], ON_TRITON[0]])
def test_a_gradient_that_is_not_finite_changes_nothing(kind):
    model = model_on(kind, groups=parameter_groups(CONFIG))
    step = step_of(model, CONFIG, batch_size=2, seq_len=7)
    take_step(step, random_rows(2, 7), LR)
    momenta = step.optimizer.state()["momentum"]

    def everything():
        return [model.parameters.weights(), *map(model.kernels.download, momenta.values())]

    before = everything()
    model.kernels.upload(next(iter(momenta)).grads[:1], np.array([np.nan], np.float32))
    step.optimizer.update()
    np.testing.assert_equal(everything(), before)


def test_a_resumed_run_goes_on_bit_for_bit():
    flags = "--optimizer muon --lr-schedule constant --val-every 0 --sample-every 0"
    assert run(f"{flags} --steps 6 --out whole") == 0
    assert run(f"{flags} --steps 3 --out halves") == 0
    assert run("--resume --steps 6 --out halves", "") == 0
    assert history("halves") == history("whole")
    np.testing.assert_equal(weights_of("halves"), weights_of("whole"))


def test_a_preset_for_lamb_gives_muon_a_rate_of_adamws_size(capsys):
    assert run("--model forge-s --optimizer muon --memory-limit 999 --dry-run", "") == 0
    assert "rises to 0.0002 " in "".join(capsys.readouterr())


def test_muons_flags_without_it_get_a_warning(capsys):
    assert run("--steps 1 --muon-momentum 0.5") == 0
    assert "--muon-momentum has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(("data", "tensor", "zero"), [(5, 1, 1), (3, 2, 1), (2, 2, 0), (40, 1, 1)])
def test_each_matrix_has_one_owner_and_each_message_a_taker(data, tensor, zero):
    groups = parameter_groups(dataclasses.replace(CONFIG, zero=zero))
    sent, taken, owned = {}, {}, 0
    for rank in range(data * tensor):
        mesh = Mesh(data=Group(data, rank // tensor), tensor=Group(tensor, rank % tensor))
        model = model_for(SMALL, Ledger().backend("float32"), groups, mesh)
        buckets = [x for x in model.parameters.buckets if is_block_matrix(x.specs[0])]
        elements = 0
        for number, batch in enumerate(muon.batches_of(buckets, mesh)):
            owned += batch.owned_matrices
            filled = np.zeros(batch.buffer_size, int)
            for place in [x.in_buffer for x in (*batch.pieces, *batch.from_holders)]:
                filled[place] += 1
            assert (filled == 1).all()
            for place, owner in batch.to_owners:
                sent.setdefault((number, rank, owner), []).append(place.stop - place.start)
            for place, holder in batch.from_holders:
                taken.setdefault((number, holder, rank), []).append(place.stop - place.start)
            elements += sum(sum(v) for k, v in sent.items() if k[:2] == (number, rank))
            elements += sum(sum(v) for k, v in taken.items() if (k[0], k[2]) == (number, rank))
        assert traffic(model, StepShape(batch_size=1, seq_len=4))["muon"] == 4 * elements
    assert sent == taken != {}
    assert owned == 6 * SMALL.n_layer * (1 if zero else data)


def test_muons_rate_may_be_given_outright(tmp_path):
    flags = "--optimizer muon --lr 0.002 --steps 2 --sample-every 0"
    rates = {"outright": "--muon-lr 0.008", "factor": "--muon-lr-factor 4", "default": ""}
    for name, rate in rates.items():
        assert run(f"{flags} {rate} --out {tmp_path / name}") == 0
    outright, factor, default = (history(tmp_path / name) for name in rates)
    assert outright == factor != default
