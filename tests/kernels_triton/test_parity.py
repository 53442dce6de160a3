"""Each Triton kernel gives its twin's results. `--kernel NAME` picks one kernel."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernels_ref
import kernels_triton
from kernels_triton._support import device, tile_table, tiles
from tests import machine
from tests.internals import Kernels
from tests.kernels_triton import cases, tile_trials
from tests.kernels_triton.parity import (
    arguments_for,
    assert_matches_twin,
    assert_repeats_its_bits,
    launch,
)
from tests.kernels_triton.shapes import SHAPES, case_name, quick_shapes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about masked lanes


def _params(shapes):
    return [pytest.param(b, shape, id=case_name(b, shape)) for b in shapes for shape in shapes[b]]


def test_every_kernel_has_cases():
    memory = {"clear", "download", "free_bytes", "snapshot", "upload", "zeros"}
    memory |= {"capture", "between_graphs"}
    names = {*kernels_ref.__all__, *(name for name in vars(Kernels) if not name.startswith("_"))}
    assert {builder.__name__ for builder in SHAPES} == names - memory


def _awkward_cases():
    """With no GPU, the sweep in 16 bits is left to tests/emulated_gpu."""
    for (builder, shapes), dtype in itertools.product(SHAPES.items(), machine.DTYPES):
        for shape in shapes:
            is_quick = shape in quick_shapes(builder) and dtype == machine.DTYPES[-1]
            marks = [] if is_quick else [pytest.mark.slow]
            if not is_quick and dtype != "float32":
                marks.append(machine.needs_gpu)
            name = f"{case_name(builder, shape)}-{dtype}"
            yield pytest.param(builder, shape, dtype, marks=marks, id=name)


@pytest.mark.parametrize(("builder", "shape", "dtype"), list(_awkward_cases()))
def test_awkward_shapes(builder, shape, dtype):
    assert_matches_twin(builder, dtype, shape)


_HEADS = dict(B=(1, 2), T=(1, 80), H=(1, 3), D=(2, 128), G=(1, 3))
_TOKENS = dict(B=(1, 3), T=(1, 20), C=(1, 300), V=(1, 40))
_RANGES = {
    cases.attention_forward: _HEADS,
    cases.attention_backward: _HEADS,
    cases.attention_decode: dict(B=(1, 2), S=(200, 210), H=(1, 3), D=(1, 128), position=(0, 199)),
    cases.layernorm_forward: dict(N=(4, 40), C=(8, 1100)),
    cases.layernorm_backward: dict(N=(1, 40), C=(8, 1100)),
    cases.draw_tokens: dict(N=(6, 8), V=(2, 3000), padding=(0, 130), top_k=(0, 60)),
    cases.gelu_forward: dict(N=(1, 40), F=(8, 1100)),
    cases.gelu_backward: dict(N=(1, 40), F=(8, 1100)),
    cases.swiglu_backward: dict(N=(1, 40), F=(8, 1100)),
    cases.qk_norm_forward: _HEADS,
    cases.qk_norm_backward: _HEADS,
    cases.cross_entropy: dict(N=(5, 8), V=(8, 20000), padding=(0, 130)),
    cases.embedding_forward: _TOKENS,
    cases.embedding_backward: _TOKENS,
    cases.adamw_update: dict(N=(1, 9000), decayed=(0, 9000)),
    cases.rotary: dict(B=(1, 2), T=(1, 9), H=(1, 30), D=(2, 128)),
    cases.split_cross_entropy: dict(N=(5, 8), V=(8, 20000), P=(1, 8), padding=(0, 130)),
    cases.lamb_moments: dict(N=(1, 9000), P=(1, 9)),
    cases.normalize_matrices: dict(K=(1, 2), R=(1, 90), C=(1, 90)),
}


@pytest.mark.slow
@pytest.mark.parametrize("builder", _RANGES, ids=lambda builder: builder.__name__)
@given(data=st.data())
def test_random_shapes(builder, data):
    shape = {
        name: data.draw(st.integers(*span), label=name) for name, span in _RANGES[builder].items()
    }
    dtype = data.draw(st.sampled_from(machine.DTYPES))
    assert_matches_twin(builder, dtype, shape, seed=data.draw(st.integers(0, 99)))


def _tiles_of_this_card():
    for trial in tile_trials.of_the_table(device.current()) if machine.ON_GPU else []:
        yield pytest.param(trial.builder, trial, id=trial.name)


@machine.needs_gpu  # with none, tests/emulated_gpu runs these
@pytest.mark.slow
@pytest.mark.parametrize(("builder", "trial"), list(_tiles_of_this_card()))
def test_every_listed_tile(builder, trial):
    for shape in trial.shapes:
        with tiles.forced(trial.tiles):
            assert_matches_twin(builder, trial.dtype, shape)


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize("builder", [cases.linear_gelu_forward, cases.linear_gelu_backward])
@pytest.mark.parametrize("erf", [False, True])
def test_fused_products_in_every_type(builder, dtype, erf):
    with tiles.forced({builder.__name__: tile_table.product(64, 64, 32, 4, 2)}):
        assert_matches_twin(builder, dtype, dict(N=131, C=41, F=150, erf=erf))


@pytest.mark.parametrize("builder", [cases.attention_forward, cases.attention_backward])
def test_heads_in_several_groups(builder):
    small = tile_table.attention(16, 16, 4, 1, GROUP=4)
    kernels = ("attention_forward", "attention_backward_queries", "attention_backward_keys")
    with tiles.forced(dict.fromkeys(kernels, small)):
        assert_matches_twin(builder, "float16", dict(B=2, T=35, H=5, D=8))
        assert_matches_twin(builder, "float16", dict(B=1, T=35, H=3, D=8, G=2))


@pytest.mark.parametrize("builder", [cases.attention_forward, cases.attention_backward])
@pytest.mark.parametrize("D", [64, 86])
def test_cards_without_matrix_instructions(builder, D, monkeypatch):
    old_card = dataclasses.replace(device.current(), capability=75)
    monkeypatch.setattr(device, "current", lambda: old_card)
    with tiles.forced({}) as chosen:
        assert_matches_twin(builder, "float16", dict(B=2, T=37, H=3, D=D))
        assert_matches_twin(builder, "float16", dict(B=2, T=37, H=3, D=D, G=2))
    assert not chosen  # no Triton kernel ran


_FULL_HEADS = [dict(B=16, T=1024, H=3, D=64), dict(B=1, T=2048, H=3, D=86)]
_FULL_HEADS += [dict(B=4, T=1024, H=2, D=128, G=4)]
# As in fine-tuning a Llama: packed examples, and four heads of queries for each head of keys.
_FULL_MASKED_HEADS = [dict(B=4, T=1024, H=2, D=D, G=4, longest=400) for D in (64, 128)]
_FULL_MASKED_HEADS += [dict(B=4, T=1024, H=2, D=64, G=4, longest=400, dropout=0.1)]
_FULL_TURNED_HEADS = dict(B=4, T=1024, H=2, D=128, G=4, R=64, longest=400)
_PRODUCTION = {
    cases.attention_forward: _FULL_HEADS + _FULL_MASKED_HEADS,
    cases.attention_backward: _FULL_HEADS + _FULL_MASKED_HEADS,
    cases.layernorm_forward: [dict(N=16384, C=768), dict(N=20000, C=24)],
    cases.layernorm_backward: [dict(N=16384, C=768), dict(N=20000, C=24)],
    cases.subtract_row: [dict(N=50304, C=768)],
    cases.likeliest_tokens: [dict(N=600, V=50257, padding=47)],
    cases.gelu_backward: [dict(N=8192, F=1024)],
    cases.swiglu_forward: [dict(N=4096, F=2048)],
    cases.swiglu_backward: [dict(N=4096, F=2048)],
    cases.qk_norm_forward: [*_FULL_HEADS, _FULL_TURNED_HEADS],
    cases.qk_norm_backward: [*_FULL_HEADS, _FULL_TURNED_HEADS, dict(B=8, T=2048, H=1, D=4)],
    cases.linear_gelu_forward: [dict(N=4096, C=768, F=3072)],
    cases.linear_gelu_backward: [dict(N=4096, C=768, F=3072)],
    cases.cross_entropy: [dict(N=600, V=50257, padding=47), dict(N=20000, V=257, padding=127)],
    cases.cross_entropy_backward: [dict(N=600, V=50257), dict(N=20000, V=257, padding=127)],
    cases.embedding_backward: [dict(B=16, T=1024, C=768, V=300)],
    cases.adamw_update: [dict(N=7_087_872, decayed=7_077_888)],
    cases.rotary: [dict(B=2, T=2048, H=24, D=86), dict(B=8, T=2048, H=1, D=8, R=1)],
    cases.split_cross_entropy: [dict(N=600, V=25129, padding=87)],
    cases.lamb_moments: [dict(N=4_260_096, P=512)],
    cases.lamb_update: [dict(N=4_260_096, P=512)],
    cases.muon_direction: [dict(N=768 * 3072)],
    cases.normalize_matrices: [dict(K=6, R=768, C=3072)],
    cases.newton_schulz_step: [dict(K=2, R=768, C=3072), dict(K=2, R=3072, C=768)],
    cases.muon_update: [dict(N=768 * 3072)],
}


@machine.needs_gpu
@pytest.mark.parametrize(("builder", "shape"), _params(_PRODUCTION))
def test_a_full_gpu_is_right_and_repeats_its_bits(builder, shape):
    """Races show only when many programs run at once."""
    assert_matches_twin(builder, machine.DTYPES[-1], shape)
    assert_repeats_its_bits(builder, machine.DTYPES[-1], shape)


def test_layernorm_forward_may_add_to_the_stream_in_place():
    arguments = arguments_for(cases.layernorm_forward, "float16", dict(N=300, C=24))
    apart = {
        name: x for name, (x, _) in launch(cases.layernorm_forward, "float16", arguments).items()
    }
    out, residual = torch.empty_like(apart["out_NC"]), apart["residual_NC"]
    kernels_triton.layernorm_forward(**arguments | apart | dict(out_NC=out, stream_NC=residual))
    assert torch.equal(residual, apart["stream_NC"]) and torch.equal(out, apart["out_NC"])
