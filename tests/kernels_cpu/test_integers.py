"""Products in integers give their twin's bits, and runs take them where they should."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernels_cpu
from gpt2._backend.choice import select_backend
from gpt2._backend.integers import fast_products
from gpt2._model.narrow_matrix import Grid, narrowed
from gpt2.config import TrainConfig
from gpt2.trainer import Trainer
from kernels_cpu import _tiles
from kernels_cpu._support import integer_product as products
from kernels_cpu._support.integer_product import integer_product, rounding
from kernels_cpu._support.rounding import Operand, size_to_keep
from kernels_cpu._tiles import processor
from kernels_ref._rounding import rounded_product
from tests.gpt2.builders import history, run
from tests.gpt2.run.test_resume import assert_same_run, cut_back
from tests.internals import hardware

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_INTEGERS = pytest.mark.parametrize("integers", ["int16", "int8"])
_SIDES = st.sampled_from([1, 15, 32, 33, 70, 129, 200])
_ORDERS = st.sampled_from("CF")
_JOB = "--kernels cpu --n-embd 96 --steps 4 --batch-size 8 --checkpoint-every 2 --val-tokens 256"


@pytest.fixture(autouse=True)
def _on_a_cpu_with_fast_int16(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gpt2")
    monkeypatch.setattr(hardware, "gpu_vendor", lambda: None)
    monkeypatch.setattr(_tiles, "fast_integers", lambda: ["int16"])
    monkeypatch.setattr(_tiles, "is_bfloat16_faster", lambda: False)
    monkeypatch.setattr(_tiles, "least_side", lambda: 96)


def _normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _product(a, b, integers):
    around = np.full((len(a) + 2, b.shape[1] + 2), np.nan, np.float32)
    integer_product(out := around[1:-1, 1:-1], a, Operand(b.T, integers))
    assert np.isnan(around[[0, -1]]).all() and np.isnan(around[:, [0, -1]]).all()
    return out


def _assert_is_twins(out, a, b, integers):
    twins = rounded_product(a, b, integers)
    fuses = "fma" in processor.features() or "neon" in processor.features()
    np.testing.assert_allclose(out, twins, rtol=0, atol=0 if fuses else 1e-6 * abs(twins).max())


@_INTEGERS
@settings(max_examples=60)
@given(_SIDES, _SIDES, st.sampled_from([1, 31, 33, 64, 96, 511, 512, 513, 1100]), _ORDERS, _ORDERS)
def test_a_product_has_the_bits_of_its_twin(integers, M, N, K, a_order, b_order):
    sizes = np.exp(4 * _normal(M, 1))
    a, b = np.asarray(_normal(M, K) * sizes, order=a_order), _normal(K, N, seed=1).copy(b_order)
    _assert_is_twins(_product(a, b, integers), a, b, integers)


@pytest.mark.parametrize(("integers", "error"), [("int16", 1e-3), ("int8", 1.2e-2)])
def test_the_twin_is_close_to_the_true_product(integers, error):
    a, b = _normal(50, 1100), _normal(1100, 60)
    assert np.linalg.norm(rounded_product(a, b, integers) - a @ b) < error * np.linalg.norm(a @ b)


def test_the_turn_keeps_an_outlier_from_drowning_its_neighbours():
    a, b = _normal(50, 512), _normal(512, 60)
    a[:, 7] = 100
    step = np.float32(100 / 127)
    plain, turned = (np.rint(a / step) * step) @ b, rounded_product(a, b, "int8")
    assert np.linalg.norm(turned - a @ b) < np.linalg.norm(plain - a @ b) / 3


@_INTEGERS
@pytest.mark.parametrize("order", "CF")
def test_the_largest_sums_do_not_overflow(integers, order):
    line = np.ones(1024, np.float32)
    if integers == "int8":  # the turn makes 32 equal values of a single one
        line = (np.arange(1024) % 32 == 3).astype(np.float32)
    a = np.array([line * 1e30, -line * 1e30, line * 1e-20], order=order)
    b = np.array([line, -line], order=order).T
    np.testing.assert_allclose(_product(a, b, integers), a.astype(np.float64) @ b, rtol=1e-6)


@_INTEGERS
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_shows_and_zeros_stay_zeros(integers, order, bad):
    a, b = _normal(40, 600).copy(order), _normal(600, 50).copy(order)
    a[3], b[:, 4], a[5, 555], b[17, 6] = 0, 0, bad, bad
    out = _product(a, b, integers)
    assert not np.isfinite(out[5]).any() and not np.isfinite(out[:, 6]).any()
    rest = np.delete(np.delete(out, 5, 0), 6, 1)
    assert np.isfinite(rest).all() and not rest[3].any() and not rest[:, 4].any()


@pytest.fixture
def in_small_parts(monkeypatch):
    monkeypatch.setattr(products, "_parts", products._parts.__wrapped__)
    monkeypatch.setattr(products, "_MOST_BYTES", 1)
    monkeypatch.setattr(products, "_LEAST_PART", 512)


@_INTEGERS
@pytest.mark.usefixtures("in_small_parts")
@pytest.mark.parametrize("order", "CF")
def test_parts_add_up_and_a_kept_operand_changes_no_bit(integers, order):
    a, b, bias, before = _normal(530, 1100), _normal(600, 1100), _normal(600), _normal(530, 600)
    kept, results = Operand(b.copy(order), integers), [before.copy(), before.copy()]
    kept.keep_in(np.empty(size_to_keep(600, 1100, integers), np.float32))
    for out, operand in zip(results, (Operand(b, integers), kept), strict=True):
        integer_product(out, a, operand, bias_N=bias, beta=1.0, scale=0.5)
    np.testing.assert_array_equal(*results)
    expected = before + bias + 0.5 * rounded_product(a, b.T, integers)
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=3e-5)


@_INTEGERS
@pytest.mark.usefixtures("in_small_parts")
def test_the_epilogues_of_gelu_follow_each_part(integers):
    x, weight, bias = _normal(530, 100), _normal(600, 100) / 10, _normal(600)
    out, pre, dpre, wanted = np.empty((4, 530, 600), np.float32)
    dbias, wanted_dbias = np.empty((2, 600), np.float32)
    with rounding(integers):
        kernels_cpu.linear_gelu_forward(out, pre, x, weight, bias)
        kernels_cpu.linear_gelu_backward(dpre, dbias, x, weight.T, pre, bias, accumulate=False)
    _assert_is_twins(pre, x, weight.T, integers)
    kernels_cpu.gelu_forward(wanted, pre, bias)
    np.testing.assert_allclose(out, wanted, atol=1e-5)
    wanted[...] = pre
    kernels_cpu.gelu_backward(wanted, wanted_dbias, pre, bias, accumulate=False)
    np.testing.assert_allclose(dpre, wanted, atol=1e-5)
    np.testing.assert_allclose(dbias, wanted_dbias, atol=1e-3)


@_INTEGERS
@pytest.mark.usefixtures("in_small_parts")
@pytest.mark.parametrize("is_backward", [False, True])
def test_an_int8_matrix_is_rounded_straight_from_its_codes(integers, is_backward):
    words, groups, _ = narrowed(_normal(550, 590), Grid(8))
    kernels_cpu.widen(wide := np.empty((550, 590), np.float32), words, groups, bits=8)
    codes = words.view(np.int8)[:, :590]
    codes, wide = (codes.T, wide.T) if is_backward else (codes, wide)
    a, out = _normal(20, wide.shape[1]), np.empty((20, len(wide)), np.float32)
    integer_product(out, a, Operand(codes, integers, groups))
    np.testing.assert_array_equal(out, _product(a, wide.T, integers))


def _products_of(folder):
    return json.loads(Path(folder, "settings.json").read_text())["products"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "int16"),
        ("--products int8", "int8"),
        ("--dtype float32", "float"),
        ("--products float", "float"),
        ("--n-embd 64", "float"),
        ("--kernels numpy --products int8", "float"),
    ],
)
def test_a_run_names_its_products_and_resumes_with_them(flags, expected, monkeypatch, capsys):
    assert run(f"{_JOB} {flags} --out whole") == 0
    assert _products_of("whole") == expected
    assert (f"products in {expected}" in capsys.readouterr().err) == (expected != "float")
    shutil.copytree("whole", "cut")
    cut_back("cut", 4)
    monkeypatch.setattr(_tiles, "fast_integers", lambda: ["int8", "int16"])
    assert run("--resume --out cut", base="") == 0
    assert_same_run("whole", "cut")


@pytest.mark.parametrize(
    ("has_bf16", "width", "expected"),
    [(True, 160, []), (True, 256, ["int16"]), (False, 96, ["int16"])],
)
def test_fast_bf16_keeps_a_narrow_model_in_floats(has_bf16, width, expected, monkeypatch):
    backend = select_backend("cpu")
    monkeypatch.setattr(_tiles, "is_bfloat16_faster", lambda: has_bf16)
    assert fast_products(backend, width) == expected


@pytest.mark.parametrize(("integers", "error"), [("int16", 1e-3), ("int8", 1e-2)])
def test_steps_are_rounded_and_validation_is_not(integers, error):
    assert run(f"{_JOB} --products float --out float") == 0
    assert run(f"{_JOB} --products {integers} --out rounded") == 0
    (validation, step, *_), (wanted, wanted_step, *_) = history("rounded"), history("float")
    assert validation == wanted and step["grad_norm"] != wanted_step["grad_norm"]
    assert step == pytest.approx(wanted_step, rel=error)


@pytest.mark.parametrize("frozen_dtype", [None, "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(("integers", "error"), [("int16", 2e-3), ("int8", 3e-2)])
def test_lora_follows_floats_on_each_kind_of_frozen_weight(frozen_dtype, integers, error):
    rows = np.random.default_rng(0).integers(0, 257, (2, 65))

    def first_step(products, **settings):
        config = TrainConfig(
            kernels="cpu", n_layer=2, lora_rank=4, batch_size=2, products=products,
            frozen_dtype=frozen_dtype, **settings,
        )  # fmt: skip
        record = Trainer(config).step(rows)
        return record["loss"], record["grad_norm"]

    rounded, in_floats = first_step(integers), first_step("float")
    assert rounded != in_floats and rounded == pytest.approx(in_floats, rel=error)
    assert first_step(integers, recompute="cheap") == rounded  # which keeps no rounded weights


def test_rounded_weights_are_kept_only_where_they_fit(capsys):
    def gigabytes(flags):
        assert run(f"--model d12 --lora-rank 4 --kernels cpu --dry-run {flags}", base="") == 0
        return float(capsys.readouterr().out.partition("memory ")[2].split()[0])

    least = gigabytes("--products float")
    assert gigabytes("--memory-limit 20") == pytest.approx(least + 4 * 0.124, abs=0.03)
    assert gigabytes(f"--memory-limit {least + 0.1}") == least


def test_a_wrong_integer_tile_gives_way_to_floats(monkeypatch, caplog):
    def with_one_wrong_code(out, a, b):
        wrong = a.copy()
        wrong[3, 530] += abs(a[3, 512:]).max() / 2047
        integer_product(out, wrong, b)

    monkeypatch.setattr(products, "integer_product", with_one_wrong_code)
    check = products.is_integer_tile_right.__wrapped__
    monkeypatch.setattr(products, "is_integer_tile_right", check)
    assert run(f"{_JOB} --steps 1 --out run") == 0
    assert _products_of("run") == "float" and "int16 products came out wrong" in caplog.text
