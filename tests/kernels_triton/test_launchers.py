"""The two packages keep one interface, and launchers refuse what a kernel could not survive."""

import inspect

import pytest
import torch
import triton
import triton.language as tl

import kernels_ref
import kernels_triton as k
from kernels_triton._support import tiles, window
from tests import machine
from tests.internals import Kernels


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.name != "self"]


def test_both_packages_implement_the_interface_file_for_file():
    names = sorted(name for name in vars(Kernels) if not name.startswith("_"))
    library_only = "cross_entropy_backward rotate_heads silu_times_backward silu_times_forward"
    assert k.__all__ == kernels_ref.__all__
    assert set(k.__all__) == {*names, *library_only.split()}
    for name in k.__all__:
        kernel, twin = getattr(k, name), getattr(kernels_ref, name)
        assert _arguments(kernel) == _arguments(twin)
        assert name not in names or _arguments(getattr(Kernels, name)) == _arguments(twin)
        assert kernel.__module__.split(".")[1] == twin.__module__.split(".")[1]


def zeros(*shape, dtype="float32"):
    return k.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (lambda: zeros(4, 7), r"x_NF must have shape \(4, 8\)"),
        (lambda: zeros(32), "x_NF needs 2 non-empty axes"),
        (lambda: zeros(8, 4).t(), "x_NF must be contiguous"),
        (lambda: zeros(4, 8, dtype="float16"), "out_NF must be torch.float16"),
        (lambda: zeros(4, 8, dtype="float64"), "not in torch.float64"),
        (lambda: zeros(4, 8).to("meta"), "x_NF must be on"),
    ],
)
def test_a_wrong_tensor_is_named(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        k.gelu_forward(zeros(4, 8), x(), zeros(8))


def test_limits_are_stated():
    with pytest.raises(ValueError, match="head sizes up to 256, not 257"):
        k.attention_decode(
            zeros(1, 1, 257), zeros(1, 1, 2, 4, 257), zeros(1, 3, 1, 257), zeros(1, dtype="int32")
        )
    row, vector = zeros(1, 16385), zeros(16385)
    with pytest.raises(ValueError, match="widths up to 16384"):
        k.layernorm_forward(row, zeros(1), zeros(1), row, vector, vector, eps=1e-5)
    with pytest.raises(ValueError, match="rows of fewer than 16,777,216"):
        window.windows(torch.empty(1, 128, 2**24, device="meta"), 128, 64, 0)


def test_the_longest_key_wins_and_measurements_beat_the_table():
    default = tiles.choose("total", "a", "b")
    try:
        tiles.use_measured({"total/a": {"BLOCK": 1}, "total/a/b": {"BLOCK": 2}})
        assert [tiles.choose("total", "a", last)["BLOCK"] for last in "bc"] == [2, 1]
        assert tiles.choose("total", "z") == default
    finally:
        tiles.use_measured({})


@triton.jit
def _store_one(out, index, factor):
    tl.store(out + index * factor, 1.0)


@pytest.mark.skipif(machine.ON_GPU, reason="checks the interpreter")
@pytest.mark.parametrize(
    ("index", "factor", "message"), [(2, 2, "outside"), (2**30, 4, "overflow")]
)
def test_the_interpreter_catches_wild_accesses_and_overflow(index, factor, message):
    with pytest.raises(Exception, match=message):
        _store_one[(1,)](torch.zeros(8)[:4], index, factor)
