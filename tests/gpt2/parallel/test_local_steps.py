"""DiLoCo, against a plain implementation in PyTorch."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch

from gpt2._data.tokens.opener import Opener
from gpt2._run.plan import open_batches
from gpt2.config import TrainConfig
from tests import oracle
from tests.gpt2.builders import assert_same_history, history, read_metrics, run, weights_of
from tests.gpt2.parallel.jobs import run_all
from tests.internals import plan_run, scheduled_rate, specs

_RUN = "--kernels numpy --n-layer 2 --n-head 2 --n-embd 16 --context 12 --seq-len 12 --steps 11"
_RUN += " --total-batch-size 60 --lr 0.01 --eps 1e-4 --local-steps 3 --val-every 4 --val-tokens 96"
_RUN += " --sample-every 11 --sample-tokens 5 --checkpoint-every 5 --keep-checkpoints 0"
_RUNS = {
    "adamw": f"{_RUN} --outer-lr 0.7 --outer-momentum 0.9",
    "muon": f"{_RUN} --optimizer muon --dropout 0.1",
}

# Each rank notes the messages that start while it is in a round.
_SILENT_ROUNDS = """
import torch.distributed as dist
from gpt2._parallel.local_steps import OuterOptimizer as Outer
begin, end = Outer.begin_round, Outer.end_round
sent = lambda: dist.group.WORLD._get_sequence_number_for_group()
def counts(outer):
    return sent(), outer._replicas.handle._get_sequence_number_for_group()
def begin_round(outer):
    outer.before = counts(outer)
    begin(outer)
def end_round(outer):
    assert counts(outer) == outer.before
    end(outer)
    assert counts(outer) != outer.before
Outer.begin_round, Outer.end_round = begin_round, end_round
"""


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("local")):
        commands = [f"{flags} --out {name}" for name, flags in _RUNS.items()]
        assert run_all(2, *commands, prelude=_SILENT_ROUNDS)[0].count("status 0") == 2
        yield folder


def _plain_diloco(plan, batches):
    """Each step's loss, and the shared weights at the end. The replicas have two and three rows."""
    read = plan.starting_weights()
    start = {spec.name: read(spec) for spec in specs(plan.architecture)}
    shared, *replicas = (oracle.leaves(start) for _ in range(3))
    outer = torch.optim.SGD(shared.values(), 0.7, momentum=0.9, nesterov=True)
    inner = []
    for own in replicas:
        groups = [
            {"params": [x for x in own.values() if x.ndim == n], "weight_decay": decay}
            for n, decay in ((2, 0.1), (1, 0))
        ]
        inner.append(torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-4))

    losses = []
    for step in range(1, 12):
        batch = batches.training_batch(step)
        losses.append(0)
        shares = np.split(np.hstack([batch.inputs_BT, batch.targets_BT[:, -1:]]), [2])
        for own, optimizer, rows in zip(replicas, inner, shares, strict=True):
            optimizer.zero_grad()
            (loss := oracle.loss(own, rows, plan.architecture)).backward()
            torch.nn.utils.clip_grad_norm_(own.values(), 1.0)
            for group in optimizer.param_groups:
                group["lr"] = scheduled_rate(plan.settings, step)
            optimizer.step()
            losses[-1] += loss.item() * len(rows) / 5
        if step % 3 == 0 or step == 11:
            for name, weight in shared.items():
                changes = [(weight - own[name]).detach().bfloat16() for own in replicas]
                weight.grad = sum(changes).double() / 2
            outer.step()
            for own in replicas:
                for name, weight in own.items():
                    weight.data.copy_(shared[name])
    return losses, shared


def test_losses_and_weights_are_those_of_a_plain_implementation(folder):
    stored = json.loads((folder / "adamw/settings.json").read_text())
    names = ("n_layer", "n_head", "n_embd", "context", "seq_len", "steps", "total_batch_size", "lr")
    plan = plan_run(TrainConfig(kernels="numpy", **{name: stored[name] for name in names}))
    with Opener(plan.settings) as opener:
        losses, shared = _plain_diloco(*open_batches(plan, opener))
    assert list(read_metrics(folder / "adamw", "loss").values()) == pytest.approx(losses, abs=1e-4)
    for name, values in weights_of("adamw").items():
        # A change of 0.03 that is nearly a tie may round the other way in bf16, by 2e-4.
        np.testing.assert_allclose(values, shared[name].detach(), rtol=0, atol=5e-4, err_msg=name)


def test_validations_and_checkpoints_wait_for_the_end_of_a_round(folder):
    assert list(read_metrics(folder / "muon", "val_loss")) == [0, 6, 9, 11]
    assert sorted(int(path.name[5:]) for path in folder.glob("muon/checkpoints/*")) == [6, 11]


def _at_step_6(source, name):
    shutil.copytree(source, name)
    shutil.rmtree(f"{name}/checkpoints/step_00000011")
    return name


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_on_one_rank():
    run_all(2, *(f"--resume --out {_at_step_6(name, f'{name}-again')}" for name in _RUNS))
    for name in _RUNS:
        assert history(f"{name}-again") == history(name)
        np.testing.assert_equal(weights_of(f"{name}-again"), weights_of(name))
    for number, flags in enumerate(("", "--local-steps 0")):
        assert run(f"--resume {flags} --out {_at_step_6('muon', f'one{number}')}", base="") == 0
        assert history(f"one{number}")[-1]["val_loss"] < history("muon")[7]["val_loss"]


@pytest.mark.slow
def test_a_replica_may_span_several_ranks():
    commands = [
        f"--resume {flags} --out {_at_step_6('muon', name)}"
        for name, flags in (
            ("tp", "--tensor-parallel 2"),
            ("pp", "--pipeline-parallel 2"),
            ("dp", ""),
        )
    ]
    assert run_all(4, *commands)[0].count("status 0") == 3
    for name in ("tp", "pp"):  # a change that is nearly a tie may round the other way in bf16
        assert_same_history(name, "muon", tolerance=1e-3)
    assert history("dp")[-1]["val_loss"] < history("muon")[7]["val_loss"]
