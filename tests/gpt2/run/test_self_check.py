"""The self-check names a kernel with a planted fault, and the GPU's failures are no tracebacks."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from gpt2 import sample
from tests import machine
from tests.gpt2.builders import history, run, weights_of

if machine.ON_GPU or not machine.HAS_TRITON:
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

import kernels_ref
import kernels_triton
from kernels_triton._support import attention_kernels, tile_table, tiles
from kernels_triton._tuning.comparing import Comparison
from tests import fake_cuda as stand_in
from tests.fake_cuda import fake_cuda

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about masked lanes
    pytest.mark.usefixtures("in_an_empty_folder", "empty_cache"),
]
_LEAST = "--n-layer 1 --n-head 1 --n-embd 16 --context 8 --seq-len 8 --batch-size 1 --steps 2"
_LEAST += " --val-every 0 --sample-every 0"
_CHECKING = "Checking the kernels"


@pytest.fixture
def train(capsys):
    """Returns the command's exit status and its notices."""

    def train_on_the_stand_in(flags="", **card):
        with fake_cuda(**card):
            return run(flags, base=_LEAST), capsys.readouterr().err

    return train_on_the_stand_in


@pytest.fixture
def plant(monkeypatch):
    """Puts `fault(kernel, *arguments)` in the place of a launcher."""

    def replace(name, fault):
        kernel = getattr(kernels_triton, name)
        monkeypatch.setattr(kernels_triton, name, lambda *a, **k: fault(kernel, *a, **k))

    return replace


def _in_attention(monkeypatch, name, change):
    """Gives one of attention's three kernels other constants, as a miscompilation might."""
    kernel = getattr(attention_kernels, name)

    class Changed:
        def __getitem__(self, grid):
            return lambda *args, **constants: kernel[grid](*args, **constants | change(constants))

    monkeypatch.setattr(attention_kernels, name, Changed())


def _assert_stopped_by(outcome, kernel):
    status, notices = outcome
    assert status == 1
    assert f"even with the portable tiles: the kernel {kernel} gave" in notices
    assert "perf/gpu_check.sh" in notices
    assert not list(Path().glob("runs/*/checkpoints/*"))


def test_a_wrong_scale_is_named(train, monkeypatch):
    _in_attention(monkeypatch, "attention_forward", lambda given: {"SCALE": 1.1 * given["SCALE"]})
    _assert_stopped_by(train(), "attention_forward")


def test_a_missed_store_is_named(train, plant):
    def all_but_one_row(kernel, out_NC, *args, **kwargs):
        last_C = out_NC[-1].clone()
        kernel(out_NC, *args, **kwargs)
        out_NC[-1] = last_C

    plant("layernorm_forward", all_but_one_row)
    _assert_stopped_by(train(), "layernorm_forward")


def test_a_wrong_mask_is_named(train, monkeypatch):
    """Only the gradient of the keys lets an example see the one before it."""
    Path("pairs.csv").write_text("prompt,completion\n" + "a,b\nc,d\n" * 9)
    _in_attention(monkeypatch, "attention_backward_keys", lambda given: {"positions": None})
    _assert_stopped_by(train("--data pairs.csv --context 48 --seq-len 48"), "attention_backward")


def test_a_race_is_named(train, plant):
    calls = itertools.count()

    def off_by_a_bit_at_times(kernel, out_NC, *args, **kwargs):
        kernel(out_NC, *args, **kwargs)
        out_NC[0, 0] *= 1 + next(calls) % 2 / 128

    plant("embedding_forward", off_by_a_bit_at_times)
    outcome = train()
    _assert_stopped_by(outcome, "embedding_forward")
    assert "in one of two calls" in outcome[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "flags", "change"),
    [
        ("adamw_update", "", lambda given: {"beta1": 0.8}),
        ("adamw_update", "", lambda given: {"decayed": 0}),
        ("plan_update", "--dtype float16", lambda given: {"max_norm": 2.0}),
        ("muon_update", "--optimizer muon", lambda given: {"scale": 1.05 * given["scale"]}),
        ("cross_entropy", "--vocab-size 1100", lambda given: {"vocab_size": 1024}),
        ("rotary", "--architecture llama", lambda given: {"backward": False}),
        ("dropout_backward", "--dropout 0.1", lambda given: {"dropout": 0.2}),
    ],
)
def test_a_fault_in_any_kernel_of_the_run_is_named(train, plant, kernel, flags, change):
    def changed(launcher, *args, **given):
        is_spared = given.get("vocab_size", np.inf) < 1024  # so only the full vocabulary shows it
        launcher(*args, **given | ({} if is_spared else change(given)))

    plant(kernel, changed)
    _assert_stopped_by(train(flags), kernel)


@pytest.mark.slow
def test_a_verdict_is_kept_and_the_check_changes_no_bit(train):
    status, notices = train("--out checked")
    assert status == 0
    assert _CHECKING in notices
    assert "graphs" not in notices
    assert _CHECKING not in train("--out cached")[1]
    assert history("checked") == history("cached")
    np.testing.assert_equal(weights_of("checked"), weights_of("cached"))


def test_the_verdict_depends_on_the_card_the_kernels_and_the_shapes(train, monkeypatch):
    checks = []
    monkeypatch.setattr("gpt2._run.self_check._check", lambda *_: checks.append(1) or True)
    monkeypatch.setattr("gpt2._train.step.Step.run", lambda *_: None)

    def is_checked(flags=""):
        checks.clear()
        assert train(f"--steps 1 {flags}")[0] == 0
        return bool(checks)

    assert not is_checked("--self-check never")
    assert is_checked()
    assert not is_checked("--lr 0.1 --seed 3")
    for flags in ("--self-check always", "--n-head 2", "--dtype float16", "--dropout 0.1"):
        assert is_checked(flags), flags
    monkeypatch.setattr(tiles, "fingerprint", lambda: "another Triton")
    assert is_checked()
    monkeypatch.setattr(stand_in, "NAME", "Another card")
    assert is_checked()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_mean_that_is_near_zero_raises_no_false_alarm(dtype):
    """In decoding a norm has one row, whose mean is that of the rounded stream."""
    residual, branch = torch.randn(2, 1, 64, generator=torch.manual_seed(0)).to(
        getattr(torch, dtype)
    )
    branch[0, 0] -= (residual.float() + branch.float()).sum()
    arguments = dict(out_NC=branch * 0, mean_N=torch.zeros(1), rstd_N=torch.zeros(1), eps=1e-5)
    arguments |= dict(residual_NC=residual, branch_NC=branch, stream_NC=branch * 0)
    comparison = Comparison(
        arguments | dict(weight_C=branch[0] + 1, bias_C=None), kernels_ref.layernorm_forward
    )
    assert comparison.problem(kernels_triton.layernorm_forward) is None


def test_a_check_that_runs_out_of_memory_stops_no_run(train, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("gpt2._backend.checking.Comparison", too_large)
    status, notices = train("--steps 1")
    assert status == 0
    assert "this run's kernels are unchecked" in notices


def test_always_also_checks_in_the_interpreter(plant, capsys):
    plant("embedding_forward", lambda kernel, *args, **kwargs: None)
    status = run("--kernels triton --self-check always", base=_LEAST)
    _assert_stopped_by((status, capsys.readouterr().err), "embedding_forward")


@pytest.mark.slow
def test_a_wrong_tile_gives_way_to_the_portable_one_for_good(train, monkeypatch):
    """The fault is in the tile of a full batch, which the check's few rows must get too."""
    suspect = tile_table.attention(16, 16, 1, 1)
    monkeypatch.setitem(tile_table.HOPPER, "attention_forward/16bit/d64/small", suspect)
    monkeypatch.setattr(tiles, "_SMALL_ROWS", 24)

    def wrong_in_that_tile(given):
        return {"SCALE": 1.0} if given["num_warps"] == 1 else {}

    _in_attention(monkeypatch, "attention_forward", wrong_in_that_tile)
    flags = "--batch-size 3"
    status, notices = train(f"{flags} --out first")
    assert status == 0
    assert "attention_forward gave wrong out_BTHD" in notices
    assert "takes the portable tiles" in notices
    assert train(f"{flags} --out later --self-check never")[0] == 0
    assert history("first") == history("later")


@pytest.mark.slow
def test_graphs_that_replay_wrongly_are_not_used(train, monkeypatch):
    monkeypatch.setattr(stand_in._Graph, "replay", lambda graph: None)
    for name in ("first", "cached"):
        status, notices = train(f"--out {name}")
        assert status == 0
        assert "goes without graphs" in notices
    assert train("--out plain --no-graphs --self-check never")[0] == 0
    assert history("first") == history("cached") == history("plain")


@pytest.mark.slow
def test_graphs_that_could_not_be_recorded_get_no_verdict(train, monkeypatch):
    def spoilt(*_, **__):
        raise RuntimeError("CUDA error: the recording was spoilt")

    monkeypatch.setattr(stand_in._Graph, "replay", lambda graph: None)
    with monkeypatch.context() as patch:
        patch.setattr(stand_in._Graph, "capture_begin", spoilt)
        assert "Recording a graph failed" in train("--out first")[1]
    notices = train("--out later")[1]
    assert _CHECKING in notices and "goes without graphs" in notices
    assert history("later") == history("first")


def test_a_failed_capture_names_its_cause_and_goes_on(train, plant):
    with fake_cuda() as card:
        assert run("--out plain --no-graphs --self-check never", base=_LEAST) == 0
    assert "replay" not in card.events

    def reading_back(kernel, partials_P, x_N):
        kernel(partials_P, x_N)
        partials_P[0].item()

    plant("sum_squares", reading_back)
    status, notices = train("--out failed --self-check never")
    assert status == 0
    assert notices.count("Recording a graph failed") == 1
    assert "_local_scalar_dense.default is not permitted while a graph is recorded" in notices
    assert history("failed") == history("plain")


def test_a_tile_that_does_not_fit_gives_way_to_a_portable_one(train, monkeypatch):
    def too_large_with_the_copy_engine(given):
        if given["num_stages"] == 3:
            raise OutOfResources(131072, 101376, "shared memory")
        return {}

    _in_attention(monkeypatch, "attention_backward_keys", too_large_with_the_copy_engine)
    status, notices = train("--self-check never")
    assert status == 0
    assert notices.count("attention_backward needs more shared memory than this GPU has") == 1


@pytest.mark.parametrize(
    "error",
    [
        OutOfResources(131072, 65536, "shared memory"),
        CompilationError(None, None, "no such instruction"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
    ],
    ids=type,
)
def test_a_kernel_that_cannot_run_is_named_with_its_cause(train, plant, capsys, error):
    def failing(*_, **__):
        raise error

    plant("embedding_forward", failing)
    with fake_cuda():
        sampled = sample.main(["--model", "tiny"]), capsys.readouterr().err
    for status, notices in (train(), train("--self-check never"), sampled):
        assert status == 1
        assert "embedding_forward" in notices
        assert str(error) in notices


def test_running_out_of_memory_gives_the_planners_remedy(train, capsys):
    status, notices = train("--batch-size 64 --self-check never", allocatable=500_000)
    assert status == 2
    assert "the GPU ran out of memory" in notices
    assert "The same training fits with --batch-size 32 --total-batch-size 512" in notices
    with fake_cuda(allocatable=0):
        assert sample.main(["--model", "tiny"]) == 2
    assert "the GPU ran out of memory: close other programs" in capsys.readouterr().err
