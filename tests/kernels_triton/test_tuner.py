"""The tuner's choices, on a scripted clock; and on a GPU, the whole command."""

import ast
import functools
import types

import pytest

import kernels_ref
import kernels_triton
from gpt2 import tune
from kernels_triton._support import device, tile_table, tiles
from kernels_triton._tuning import tuner
from kernels_triton._tuning.candidates import Search
from perf.gpu_check import winning_lines
from perf.gpu_jobs import Job
from tests import machine
from tests.internals import select_backend, tile_store

_SHAPE = tuner.Shape(batch=1, time=24, heads=2, head_size=16, vocab_size=300, dtype="float16")
_TILES = [tile_table.patch(rows, 128, 1) for rows in (2, 4, 16)]


def _tune(seconds_by_rows, reference=kernels_ref):
    def timer(work, rounds):
        return seconds_by_rows.get(tiles.choose("gelu_forward")["ROWS"], 1.0)

    (outcome,) = tuner.tune(
        _SHAPE, [Search("gelu_forward", "gelu_forward", _TILES)], reference, timer
    )
    return outcome


def test_the_fastest_tile_wins():
    outcome = _tune({2: 0.9, 4: 0.5, 16: 2.0})
    assert (outcome.key, outcome.winner.tile) == ("gelu_forward", _TILES[1])


def test_a_lead_within_the_noise_changes_nothing():
    assert _tune({4: 0.99}).winner.tile == tiles.choose("gelu_forward")


def test_a_tile_that_disagrees_with_the_reference_cannot_win():
    def without_bias(out_NF, x_NF, bias_F):
        kernels_ref.gelu_forward(out_NF, x_NF, 0 * bias_F)

    outcome = _tune({4: 0.1}, types.SimpleNamespace(gelu_forward=without_bias))
    assert {trial.problem for trial in outcome.trials} == {"wrong out_NF"}
    assert outcome.winner == outcome.present


@pytest.mark.slow
def test_every_search_starts_from_a_tile_that_matches_the_reference():
    firsts = [Search(s.kernel, s.function, s.tiles[-1:]) for s in tuner.searches_for(_SHAPE)]
    outcomes = list(tuner.tune(_SHAPE, firsts, kernels_ref, lambda work, rounds: 1.0))
    assert [outcome.key.split("/")[0] for outcome in outcomes] == [s.kernel for s in firsts]
    assert [outcome.present.problem for outcome in outcomes] == [None] * len(firsts)
    assert not any("wrong" in (outcome.trials[0].problem or "") for outcome in outcomes)


def test_a_persistent_loop_that_fails_on_its_second_turn_cannot_win(monkeypatch):
    """With a processor for each tile, as on a large card, the loop would turn only once."""
    gelu_forward = kernels_triton.gelu_forward

    def faulty(out_NF, x_NF, bias_F):
        gelu_forward(out_NF, x_NF, bias_F)
        if device.current().processors == 1:
            out_NF[-1] = 0

    monkeypatch.setattr(kernels_triton, "gelu_forward", faulty)
    with device.pretending(processors=132):
        assert {trial.problem for trial in _tune({4: 0.1}).trials} == {"wrong out_NF"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_command_on_a_scripted_clock(monkeypatch, empty_cache, capsys):
    def timer(work, rounds):
        return 0.5 if tiles.choose("gelu_forward") == fastest else 1.0

    fastest = tile_table.patch(16, 256, 8)
    backend = select_backend("triton", dtype="float16")
    monkeypatch.setattr(tuner, "tune", functools.partial(tuner.tune, timer=timer))
    monkeypatch.setattr(tuner, "precompile", lambda *_: None)
    monkeypatch.setattr(tiles, "_measured", {})
    monkeypatch.setattr("gpt2._run.layout.select_backend", lambda *_, **__: backend)
    flags = "--model tiny --n-layer 2 --n-head 1 --n-embd 16 --seq-len 8 --batch-size 1 --lr 0.1"

    assert tune.main(f"{flags} --only nothing".split()) == 2
    assert "matches none of" in capsys.readouterr().err
    assert tune.main(f"{flags} --only gelu_forward".split()) == 0
    winner = {"gelu_forward": fastest}
    assert tile_store.load(backend.device, tiles.fingerprint()) == winner
    assert tiles.choose("gelu_forward") == fastest
    (line,) = winning_lines([Job("tune tiny", [], output=capsys.readouterr().out)])
    assert ast.literal_eval(f"{{{line}}}") == winner


@machine.needs_gpu
def test_the_command_stores_a_winner_that_later_runs_load(monkeypatch, tmp_path):
    import torch

    monkeypatch.setenv("GPT2_CACHE", str(tmp_path))
    monkeypatch.setitem(tile_table.PORTABLE, "gelu_forward", tile_table.patch(1, 32, 1))  # slow
    assert tune.main(["--only", "gelu_forward"]) == 0
    stored = tile_store.load(torch.cuda.get_device_name(), tiles.fingerprint())
    assert stored["gelu_forward"]["COLUMNS"] > 32
