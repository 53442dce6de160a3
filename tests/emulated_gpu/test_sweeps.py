"""As compiled for each card, every kernel gives its twin's results, and has no race."""

from unittest import mock

import pytest

from kernels_triton._support import device
from kernels_triton._tuning import stand_in
from tests import machine
from tests.emulated_gpu import TARGETS, jobs
from tests.kernels_triton import cases, tile_trials
from tests.kernels_triton.shapes import SHAPES, case_name, quick_shapes

pytestmark = [pytest.mark.slow, machine.needs_emulator]

_IN_CI = {"gfx942": "bfloat16", "gfx1100": "float16", "sm_90": "bfloat16"}
_UNDER_ANY_TRITON = ("gfx942", "sm_90")


def _marks(is_in_ci, is_for_any_triton=False):
    return [pytest.mark.any_triton] * is_for_any_triton + [pytest.mark.exhaustive] * (not is_in_ci)


def _cases():
    for target in TARGETS:
        for dtype in ["float32", "float16", *([] if target == "sm_75" else ["bfloat16"])]:
            is_in_ci = _IN_CI.get(target) == dtype
            for builder, shapes in SHAPES.items():
                for shape in shapes:
                    is_quick = target in _UNDER_ANY_TRITON and shape in quick_shapes(builder)
                    yield pytest.param(
                        *(target, builder, dtype, shape),
                        marks=_marks(is_in_ci, is_in_ci and is_quick),
                        id=f"{target}-{dtype}-{case_name(builder, shape)}",
                    )


@pytest.mark.parametrize(("target", "builder", "dtype", "shape"), list(_cases()))
def test_every_case(apart, target, builder, dtype, shape):
    apart(jobs.match_twin, target, builder, dtype, shape)


def _device(target):
    card = stand_in.TARGETS[target]
    return device._describe(stand_in.Driver(card), card)


def _trials(listing, is_in_ci):
    for target in TARGETS:
        with mock.patch.object(device, "INTERPRETED", False):  # as in the process that runs them
            trials = listing(_device(target))
        for trial in trials:
            marks = _marks(is_in_ci(target, trial))
            yield pytest.param(target, trial, marks=marks, id=f"{target}-{trial.name}")


def _is_of_a_familys_own_table(target, trial):
    """CI takes each family's own tiles on one of its cards. The RTX 40's are the portable ones."""
    if target == "sm_89":  # all but attention's run in the other cards' cases too
        return "attention" in trial.name and "16bit" in trial.name
    return target in (*_IN_CI, "sm_75", "sm_120") and trial.name.startswith("table")


@pytest.mark.parametrize(
    ("target", "trial"), list(_trials(tile_trials.of_the_table, _is_of_a_familys_own_table))
)
def test_every_tile_of_the_table(apart, target, trial):
    assert apart(jobs.try_tile, target, trial) == len(trial.shapes)


@pytest.mark.parametrize(
    ("target", "trial"), list(_trials(tile_trials.of_the_tuner, lambda *_: False))
)
def test_every_tile_of_the_tuner(apart, target, trial):
    if not apart(jobs.try_tile, target, trial):
        pytest.skip("the tuner drops a tile that the card cannot hold")


_EACH_TARGET = pytest.mark.parametrize(
    "target", [pytest.param(target, marks=_marks(target in _IN_CI)) for target in TARGETS]
)


@_EACH_TARGET
def test_the_librarys_update_of_many_tensors(apart, target):
    if target == "sm_75":
        pytest.skip("the T4 has no bf16")
    apart(jobs.update_many_tensors, target)


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_attention_in_tf32(apart, target):
    apart(jobs.match_twin_in_tf32, target, cases.attention_forward, dict(B=1, T=70, H=1, D=64))
