"""The ways of computing that only `gpt2 tune` turns on give their twins' results too."""

import numpy as np
import pytest

import kernels_triton
from kernels_triton._support import device, tile_table, tiles
from tests import machine
from tests.compare import assert_close
from tests.kernels_triton import cases, parity
from tests.kernels_triton.expected import twin_results
from tests.kernels_triton.parity import assert_matches_twin, assert_repeats_its_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about masked lanes
_needs_bf16 = pytest.mark.skipif(not machine.HAS_BF16, reason="needs a card from Ampere on")
_ATTENTION = ("attention_forward", "attention_backward_queries", "attention_backward_keys")
_SPLIT_HEADS = dict.fromkeys(_ATTENTION, tile_table.attention(32, 32, 4, 1, split_heads=1))
_RESIDENT = {"resident_cross_entropy": tile_table.strip(4096, 16)}


def _product(**more):
    if more.pop("copy_engine", False):
        more["TMA"] = int(device.current().has_descriptors)
    return tile_table.product(64, 64, 32, 4, 2, **more)


_PRODUCT_OPTIONS = pytest.mark.parametrize(
    "options", [{}, dict(programs_per_processor=1, copy_engine=True)], ids=["plain", "persistent"]
)


@_needs_bf16
@_PRODUCT_OPTIONS
@pytest.mark.parametrize(
    "shape",
    [
        dict(N=1, C=5, V=3),
        dict(N=128, C=64, V=256),
        dict(N=70, C=40, V=257, padding=127, accumulate=True),
        dict(N=5, C=1100, V=70, padding=2),
        dict(N=9, C=72, V=99, lost=90, weighted=True),
        *(dict(N=6, C=72, V=99, lost=lost) for lost in (40, 43, 90, 3000)),
    ],
    ids=str,
)
def test_the_head_without_a_cross_entropy_pass(shape, options):
    with tiles.forced({"linear_cross_entropy": _product(**options)}) as chosen:
        assert_matches_twin(cases.linear_cross_entropy, "bfloat16", shape)
    assert "head_rows" in chosen


@_needs_bf16
def test_that_heads_losses_never_see_a_rounded_logit():
    builder = cases.linear_cross_entropy
    arguments = parity.arguments_for(builder, "bfloat16", dict(N=9, C=32, V=99))
    arguments["x_NC"][:, 0], arguments["weight_VC"][:, 0] = -64, 2  # logits near -128, as GPT-2's
    expected = twin_results(builder, arguments)["losses_N"]
    with tiles.forced({"linear_cross_entropy": _product()}):
        losses, _ = parity.launch(builder, "bfloat16", arguments)["losses_N"]
    assert_close(kernels_triton.download(losses), expected, "float32")


@_needs_bf16
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_that_head_hides_no_divergence(value):
    builder = cases.linear_cross_entropy
    arguments = parity.arguments_for(builder, "bfloat16", dict(N=1, C=32, V=99))
    arguments["x_NC"][0, 3] = value
    with tiles.forced({"linear_cross_entropy": _product()}):
        losses, _ = parity.launch(builder, "bfloat16", arguments)["losses_N"]
    assert not losses.isfinite().any()


@_needs_bf16
@_PRODUCT_OPTIONS
@pytest.mark.parametrize("shape", [dict(N=131, C=40, F=152), dict(N=128, C=64, F=192)], ids=str)
def test_gelus_backward_with_its_input_fetched_early(shape, options):
    with tiles.forced({"linear_gelu_backward": _product(PREFETCH=1, **options)}):
        assert_matches_twin(cases.linear_gelu_backward, "bfloat16", shape)


@pytest.mark.parametrize("builder", [cases.attention_forward, cases.attention_backward])
@pytest.mark.parametrize(
    "shape",
    [dict(B=2, T=37, H=2, D=86), dict(B=1, T=64, H=1, D=80, G=2), dict(B=1, T=9, H=3, D=33)],
    ids=str,
)
def test_heads_in_two_tiles(builder, shape):
    with tiles.forced(_SPLIT_HEADS):
        assert_matches_twin(builder, machine.DTYPES[-1], shape)


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        dict(N=1, V=3),
        dict(N=5, V=100, padding=9000),
        dict(N=5, V=50257, padding=47, mean=-100.0),
        dict(N=7, V=257, weighted=True),
    ],
    ids=str,
)
def test_the_classifier_that_keeps_its_row_in_registers(shape, dtype):
    with tiles.forced(_RESIDENT):
        assert_matches_twin(cases.cross_entropy, dtype, shape)


@machine.needs_gpu
@_needs_bf16
@pytest.mark.parametrize(
    ("builder", "shape"),
    [
        (cases.linear_cross_entropy, dict(N=1024, C=768, V=50257, padding=47, lost=90)),
        (cases.linear_gelu_backward, dict(N=4096, C=768, F=3072)),
        (cases.attention_forward, dict(B=2, T=2048, H=3, D=86)),
        (cases.attention_backward, dict(B=2, T=2048, H=3, D=86)),
        (cases.cross_entropy, dict(N=600, V=50257, padding=47)),
    ],
)
def test_a_full_gpu_is_right_and_repeats_its_bits(builder, shape):
    product = _product(programs_per_processor=2, copy_engine=True)
    products = {"linear_cross_entropy": product, "linear_gelu_backward": product | {"PREFETCH": 1}}
    with tiles.forced(products | _SPLIT_HEADS | _RESIDENT):
        assert_matches_twin(builder, "bfloat16", shape)
        assert_repeats_its_bits(builder, "bfloat16", shape)


def _passes(elements, *calls, tuned=None):
    """The bytes that the Triton kernels of these calls move, in bf16 arrays of this size."""
    if machine.ON_GPU:
        pytest.skip("needs the interpreter")
    from tests.kernels_triton.strict_interpreter import counting_traffic

    with tiles.forced(tuned or {}), counting_traffic() as count:
        for builder, shape in calls:
            parity.launch(builder, "bfloat16", parity.arguments_for(builder, "bfloat16", shape))
    return count.bytes / (2 * elements)


@pytest.mark.parametrize(
    ("builder", "shape"),
    [
        (cases.attention_forward, dict(T=1024)),
        (cases.attention_backward, dict(T=1024)),
        (cases.attention_decode, dict(S=1024, position=1000)),
    ],
)
def test_attention_does_not_read_what_lies_outside_its_window(builder, shape):
    whole, sliding = (
        _passes(1, (builder, shape | dict(B=1, H=1, D=16, window=window))) for window in (None, 32)
    )
    assert sliding < 0.5 * whole


def test_the_classifier_reads_its_row_twice_unless_it_keeps_it():
    call = cases.cross_entropy, dict(N=2, V=16384)
    assert _passes(2 * 16384, call) == pytest.approx(3, abs=0.01)
    assert _passes(2 * 16384, call, tuned=_RESIDENT) == pytest.approx(2, abs=0.01)


def test_the_fused_head_touches_the_logits_only_to_store_them():
    """The rest is the product's operands, which a GPU finds in its cache, and the rows' sums."""
    call = cases.linear_cross_entropy, dict(N=128, C=16, V=4096)
    fused = {"linear_cross_entropy": tile_table.product(128, 256, 16, 4, 2)}
    operands = 16 / 128 + 16 / 256
    assert _passes(128 * 4096, call) == pytest.approx(3, abs=0.01)  # after BLAS has stored them
    assert _passes(128 * 4096, call, tuned=fused) == pytest.approx(1 + operands, abs=0.1)
