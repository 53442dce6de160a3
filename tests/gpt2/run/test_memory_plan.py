"""The memory plan, `--batch-size auto` and `--dry-run`."""

import re
import tracemalloc

import pytest

from gpt2 import train
from gpt2.config import TrainConfig
from tests.gpt2.builders import model_on, step_of
from tests.internals import PRESETS, Ledger, MemoryPlanner, plan_run

SMALL_CARD = "--dtype bfloat16 --memory-limit 5.5 --dry-run"


@pytest.mark.parametrize("recompute", ["none", "cheap", "block"])
def test_the_plan_is_what_a_run_allocates(recompute):
    config = PRESETS["tiny"].config
    # The modules that a process's first step imports must not be counted.
    step_of(model_on(("numpy", "float32"), config), TrainConfig(), batch_size=1, seq_len=8)
    tracemalloc.start()
    model = model_on(("numpy", "float32"), config)
    _alive = step_of(model, TrainConfig(), batch_size=32, seq_len=128, recompute=recompute)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    planned = MemoryPlanner(config, model.backend, 128).plan(32, recompute).arrays
    assert allocated == pytest.approx(planned, rel=0.01)


@pytest.mark.parametrize(
    ("seq_len", "rows", "taken"), [(1024, 512, 64), (1024, 134, 67), (64, 4096, 1024)]
)
def test_auto_stops_at_a_batch_that_fills_a_gpu(seq_len, rows, taken):
    sizes = dict(seq_len=seq_len, total_batch_size=rows * seq_len, batch_size="auto")
    config = TrainConfig(model="d12", dtype="bfloat16", memory_limit=80, **sizes)
    assert plan_run(config, dry=True).settings.batch_size == taken


def test_recomputation_saves_memory():
    planner = MemoryPlanner(PRESETS["d12"].config, Ledger().backend("bfloat16"), 1024)
    none, cheap, block = (planner.plan(64, mode).activations for mode in ("none", "cheap", "block"))
    assert cheap < 0.8 * none and block < 0.25 * none


def test_auto_takes_the_largest_divisor_that_fits_a_6_gb_card():
    config = TrainConfig(
        model="d12", dtype="bfloat16", memory_limit=5.5,
        batch_size="auto", total_batch_size=524288,
    )  # fmt: skip
    plan = plan_run(config, dry=True)
    assert (plan.shape.batch_size, plan.shape.micro_batches, plan.shortfall) == (4, 128, None)
    assert (
        MemoryPlanner(plan.architecture, Ledger().backend("bfloat16"), 1024).plan(8, "none").total
        > 5.5e9
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model d12 --batch-size 64", "--batch-size 4 --total-batch-size 65536"),
        ("--model d24 --memory-limit 7.45", "--recompute block"),
        ("--model d24 --memory-limit 7.1", "--seq-len"),
    ],
)
def test_a_run_that_cannot_fit_gets_flags_that_do(capsys, flags, expected):
    assert train.main(f"{SMALL_CARD} {flags}".split()) == 0
    remedy = re.search(r"It does not fit: .* fits with (.*)\.$", capsys.readouterr().out)[1]
    assert expected in remedy
    train.main(f"{SMALL_CARD} {flags} {remedy}".split())
    assert "does not fit" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_dry_run_of_175_billion_parameters_allocates_nothing(capsys, tmp_path):
    flags = f"{SMALL_CARD} --model d12 --n-layer 96 --n-head 96 --n-embd 12288 --context 2048"
    # A process's first run imports Numba and much else, which must not be counted.
    assert train.main(f"{SMALL_CARD} --model tiny".split()) == 0
    tracemalloc.start()
    assert train.main([*flags.split(), "--out", str(tmp_path / "run")]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    printed = capsys.readouterr().out
    assert "174,604,259,328 parameters" in printed and "1.06e+12 a token" in printed
    assert peak < 20e6 and not (tmp_path / "run").exists()
