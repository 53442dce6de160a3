"""What needs no second process: schedules, launchers' variables, and plans for large jobs."""

import dataclasses
import re
from collections import Counter

import pytest

from gpt2 import train
from gpt2._parallel.pipeline import in_flight, one_forward_one_backward
from gpt2._ranks.group import talking
from gpt2._ranks.launch import Launch, detect
from gpt2.config import TrainConfig
from gpt2.errors import LostRankError, UserError
from tests.gpt2.builders import SMALL, lively_weights, random_rows, step_of, take_step
from tests.internals import (
    PRESETS,
    Group,
    Ledger,
    MemoryPlanner,
    Mesh,
    hardware,
    model_for,
    numpy_backend,
    parameter_groups,
    traffic,
)


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
@pytest.mark.parametrize("batches", [1, 2, 4, 9])
def test_the_schedule_holds_few_batches_and_has_the_least_bubble(stages, batches):
    queues = [one_forward_one_backward(stage, stages, batches) for stage in range(stages)]
    for stage, moves in enumerate(queues):
        held = [
            sum(1 if kind == "forward" else -1 for kind, _ in moves[:n])
            for n in range(len(moves) + 1)
        ]
        assert max(held) == in_flight(stage, stages, batches) <= stages - stage
    done, ticks = set(), 0
    while any(queues):
        ready = []
        for stage, moves in enumerate(queues):
            for kind, batch in moves[:1]:
                source = stage - 1 if kind == "forward" else stage + 1
                if not 0 <= source < stages or (source, kind, batch) in done:
                    ready.append((stage, *moves.pop(0)))
        assert ready
        done, ticks = done | set(ready), ticks + 1
    assert len(done) == 2 * stages * batches and ticks == 2 * (batches + stages - 1)


@pytest.mark.parametrize(("layers", "sizes"), [(4, [1] * 4), (6, [1, 2, 2, 1]), (7, [2, 2, 2, 1])])
def test_uneven_layers_favour_the_middle(layers, sizes):
    parts = [mesh.layers(layers) for mesh in Mesh.planned(4, 1, 4).stages()]
    assert list(map(len, parts)) == sizes and [n for part in parts for n in part] == list(
        range(layers)
    )


_SRUN = dict(SLURM_STEP_NUM_TASKS="16", SLURM_PROCID="11", SLURM_LOCALID="3", SLURM_JOB_ID="100")
_SRUN |= dict(SLURM_STEP_ID="2", SLURM_STEP_NODELIST="frontier[00123-00124,00200],login1")
_MPIRUN = dict(RANK="3", SIZE="8", LOCAL_RANK="3", LOCAL_SIZE="8")
_MPIRUN = {f"OMPI_COMM_WORLD_{name}": value for name, value in _MPIRUN.items()}
_TORCHRUN = dict(RANK="5", WORLD_SIZE="8", LOCAL_RANK="1", MASTER_ADDR="a", MASTER_PORT="9")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, Launch()),
        (dict(SLURM_NTASKS="16", SLURM_PROCID="0", SLURM_JOB_ID="100"), Launch()),
        (_SRUN, Launch(11, 16, 3, "frontier00123", 21602)),
        (
            _SRUN | dict(MASTER_ADDR="b", MASTER_PORT="7", WORLD_SIZE="16"),
            Launch(11, 16, 3, "b", 7),
        ),
        (_SRUN | dict(SLURM_STEP_NODELIST="r[1-2]n[07,09]"), Launch(11, 16, 3, "r1n07", 21602)),
        (_SRUN | dict(SLURM_PTY_PORT="4"), Launch()),
        (_SRUN | _MPIRUN, Launch(3, 8, 3, "127.0.0.1", 29500)),
        (_SRUN | _TORCHRUN, Launch(5, 8, 1, "a", 9)),
    ],
)
def test_launchers_variables_are_read(environment, expected):
    assert detect(environment) == expected


def test_a_missing_variable_is_named():
    with pytest.raises(UserError, match="RANK"):
        detect(_TORCHRUN | {"RANK": ""})


def _plan(tensor=1, pipeline=1, zero=False):
    config, mesh = TrainConfig(zero=zero), Mesh.planned(8, tensor, pipeline)
    return MemoryPlanner(
        PRESETS["d24"].config, Ledger().backend("bfloat16"), 1024, config, mesh
    ).plan(1, "none")


def test_a_rank_holds_only_its_part():
    whole, zero = _plan(), _plan(zero=True)
    assert zero.optimizer == pytest.approx(whole.optimizer / 8, rel=0.01)
    assert zero.parameters == pytest.approx(whole.parameters * (6 + 4 / 8) / 10, rel=0.01)
    assert _plan(tensor=4).parameters == pytest.approx(whole.parameters / 4, rel=0.02)
    assert _plan(pipeline=4).parameters < 0.4 * whole.parameters


@dataclasses.dataclass(frozen=True)
class _Recording(Group):
    """Passes nothing, and notes what a ring would send."""

    name: str = ""
    events: list = dataclasses.field(default_factory=list)

    def _note(self, array, times):
        if self.size > 1:
            self.events.append((self.name, array.nbytes * times * (self.size - 1) / self.size))
        return lambda: None

    def start_sum(self, array, *, scatter=False, in_16_bits=False):
        return self._note(array, (1 if scatter else 2) / (2 if in_16_bits else 1))

    def start_gather(self, array):
        return self._note(array, 1)

    def exchange(self, sends, takes):
        self.events.extend((self.name, array.nbytes) for array, _ in sends)


def _recorded_step(mesh, recompute="none", zero=False, events=None):
    events = [] if events is None else events
    names = {"data": "data", "tensor": "tensor", "pipeline": "pipeline", "ends": "pipeline"}
    groups = {
        f: _Recording((g := getattr(mesh, f)).size, g.rank, name=n, events=events)
        for f, n in names.items()
    }
    if not (mesh.is_first or mesh.is_last):
        del groups["ends"]
    config, mesh = TrainConfig(zero=zero), dataclasses.replace(mesh, **groups)
    model = model_for(SMALL, numpy_backend(), parameter_groups(config), mesh)
    model.parameters.load(lively_weights)
    step = step_of(model, config, batch_size=2, seq_len=7, micro_batches=3, recompute=recompute)
    take_step(step, random_rows(6, 7), 0.1)
    return step, events


@pytest.mark.parametrize("recompute", ["none", "block"])
@pytest.mark.parametrize("layout", [(3, 1, 1, False), (2, 2, 1, False), (24, 2, 3, True)])
def test_the_planned_traffic_is_what_a_step_sends(layout, recompute):
    for mesh in Mesh.planned(*layout[:3]).stages():
        sent = Counter()
        step, events = _recorded_step(mesh, recompute, zero=layout[3])
        for name, size in events:
            sent[name] += size
        planned = traffic(step.model, step.shape)
        assert {name: size for name, size in planned.items() if size} == pytest.approx(sent, abs=1)


def test_reductions_start_during_the_last_backward_pass_and_no_earlier(monkeypatch):
    import kernels_ref

    events, backward = [], kernels_ref.attention_backward
    monkeypatch.setattr(
        kernels_ref, "attention_backward", lambda *a, **k: events.append("B") or backward(*a, **k)
    )
    _recorded_step(Mesh.planned(2, 1, 1), events=events)
    # The first message is the count of scored tokens. The final norm's and the tied embedding's
    # follow the head. Only the positions' gradient, and the tokens' rows and ids, come last.
    assert "".join(event[0][0] for event in events) == "d" + "BBB" * 2 + "dd" + "Bd" * 3 + "ddd"


def test_a_plan_says_what_share_of_the_time_a_link_would_take(capsys, monkeypatch):
    monkeypatch.setattr(hardware, "product_flops", lambda *_: 1e11)
    flags = "--model d6 --kernels numpy --dry-run --world-size 2 --link-speed 100".split()
    shares = []
    for more in ([], ["--reduce-dtype", "bfloat16"], ["--local-steps", "50"]):
        assert train.main([*flags, "--seq-len", "256", *more]) == 0
        printed = capsys.readouterr().out
        sending, computing = map(float, re.search(r"(\S+) s a step.* (\S+) s of", printed).groups())
        assert f"about {sending / (sending + computing):.0%} of the time" in printed
        assert ("--local-steps would send less" in printed) == ("--local-steps" not in more)
        shares.append(sending)
    # 30.4M parameters in fp32, and the last rows of the embedding's gradient.
    assert shares == pytest.approx([9.85, 4.99, 0.0972], rel=0.01)


def test_nccls_own_account_of_an_error_is_shown():
    pytest.importorskip("torch")
    message = "NCCL error in: x.cpp:1\nncclSystemError\nLast error:\nNo space left in /dev/shm"
    with pytest.raises(LostRankError, match="No space left in /dev/shm"), talking():
        raise RuntimeError(message)


def test_a_job_of_256_gpus_is_planned_on_one_cpu(capsys):
    flags = "--model forge-m --dtype bfloat16 --memory-limit 64 --dry-run"
    assert train.main(f"{flags} --world-size 256 --tensor-parallel 2".split()) == 0
    printed = capsys.readouterr().out
    assert (
        "13,120,358,400" in printed and "ranks      256: data 128 with ZeRO-1, tensor 2" in printed
    )
    sent = re.search(r"data parallelism +([\d.]+) GB", printed)[1]
    assert float(sent) == pytest.approx(13.12 / 2 * 6 * 127 / 128, rel=0.01)
    assert "does not fit" not in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--world-size 8 --tensor-parallel 8",
            "12 heads. Try --tensor-parallel 4 --pipeline-parallel 1",
        ),
        (
            "--world-size 6 --pipeline-parallel 4",
            "6 ranks. Try --tensor-parallel 1 --pipeline-parallel 3",
        ),
        ("--world-size 16 --pipeline-parallel 16", "12 layers. Try .* --pipeline-parallel 8"),
        ("--world-size 3 --total-batch-size 8000", "--seq-len, which is 1024: try 8192"),
    ],
)
def test_what_does_not_divide_is_refused_with_the_nearest_that_does(capsys, flags, message):
    assert train.main(f"--model d12 --kernels numpy --dry-run {flags}".split()) == 2
    assert re.search(message, capsys.readouterr().err)
