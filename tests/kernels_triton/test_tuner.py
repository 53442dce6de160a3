"""The tuner's choices, on a scripted clock; and on a GPU, the whole command."""

import types

import kernels_ref
from gpt2 import tune
from gpt2._backend import tile_store
from kernels_triton._support import tile_table, tiles
from kernels_triton._tuning import tuner
from kernels_triton._tuning.candidates import Search
from tests import machine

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


def test_every_search_starts_from_a_tile_that_matches_the_reference():
    firsts = [Search(s.kernel, s.function, s.tiles[-1:]) for s in tuner.searches_for(_SHAPE)]
    outcomes = list(tuner.tune(_SHAPE, firsts, kernels_ref, lambda work, rounds: 1.0))
    assert [outcome.key.split("/")[0] for outcome in outcomes] == [s.kernel for s in firsts]
    assert [outcome.present.problem for outcome in outcomes] == [None] * len(firsts)
    assert not any("wrong" in (outcome.trials[0].problem or "") for outcome in outcomes)


@machine.needs_gpu
def test_the_command_stores_a_winner_that_later_runs_load(monkeypatch, tmp_path):
    import torch

    monkeypatch.setenv("GPT2_CACHE", str(tmp_path))
    monkeypatch.setitem(tile_table.PORTABLE, "gelu_forward", tile_table.patch(1, 32, 1))  # slow
    assert tune.main(["--only", "gelu_forward"]) == 0
    stored = tile_store.load(torch.cuda.get_device_name(), tiles.fingerprint())
    assert stored["gelu_forward"]["COLUMNS"] > 32
