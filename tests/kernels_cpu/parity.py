"""Running cases through the compiled kernels. As a program, it runs them all in the types named."""

import dataclasses
import sys

import ml_dtypes  # noqa: F401  (it registers bfloat16 with NumPy)
import numpy as np

import kernels_cpu
import kernels_ref
from kernels_cpu import _tiles
from tests.kernels_triton import cases
from tests.kernels_triton.expected import arrays, assert_results_match
from tests.kernels_triton.shapes import SHAPES

_GUARD = 64  # elements on either side of each array, which show a stray store or load
# Shapes that reach several blocks of rows, of columns and of depth, and so several threads.
_LARGER = {
    cases.linear_gelu_forward: [dict(N=1100, C=1070, F=600, erf=True)],
    cases.linear_gelu_backward: [dict(N=1100, C=1070, F=600)],
    cases.layernorm_backward: [dict(N=700, C=200, accumulate=True)],
    cases.attention_backward: [dict(B=2, T=150, H=2, D=48, G=3, longest=90, dropout=0.1)],
    cases.embedding_backward: [dict(B=3, T=100, C=700, V=40)],
    cases.adamw_update: [dict(N=70_001, decayed=33_333)],
    cases.newton_schulz_step: [dict(K=2, R=130, C=1100), dict(K=2, R=1100, C=130)],
}


def _is_compiled(name):
    return getattr(kernels_cpu, name, None) not in (None, getattr(kernels_ref, name))


CASES = {b: SHAPES[b] + _LARGER.get(b, []) for b in SHAPES if _is_compiled(b.__name__)}


def launch(builder, dtype, shape, seed=0):
    """The arguments, and each array as the kernel leaves it."""
    draw = cases.Draw(seed, lambda values: values.astype(dtype).astype(np.float64))
    arguments, placed, surroundings = builder(draw, **shape), {}, {}
    for name, array in arrays(arguments).items():
        poison = 2**30 if array.dtype == np.int32 else np.nan
        around = np.pad(array.ravel(), _GUARD, constant_values=poison)
        surroundings[name] = around.astype(dtype if array.dtype == np.float64 else array.dtype)
        placed[name] = surroundings[name][_GUARD:-_GUARD].reshape(array.shape)
    getattr(kernels_cpu, builder.__name__)(**arguments | placed)
    for name, around in surroundings.items():
        guards = np.concatenate([around[:_GUARD], around[-_GUARD:]]).astype(np.float64)
        assert (np.isnan(guards) | (guards == 2**30)).all(), f"{name}: written out of bounds"
    return arguments, placed


def assert_matches_twin(builder, dtype, shape, seed=0):
    arguments, placed = launch(builder, dtype, shape, seed)
    results = {name: (kernels_cpu.download(x), x.dtype == np.float32) for name, x in placed.items()}
    assert_results_match(builder, dtype, shape, arguments, results)


if __name__ == "__main__":
    if "--padded-as-for-amx" in sys.argv:
        sys.argv.remove("--padded-as-for-amx")
        tile = dataclasses.replace(_tiles._for_bfloat16(), depth_multiple=32)
        _tiles._for_bfloat16 = lambda: tile
        _tiles.for_type.cache_clear()
    for dtype in sys.argv[1:]:
        for builder, shapes in CASES.items():
            for shape in shapes:
                print(dtype, builder.__name__, shape)
                assert_matches_twin(builder, dtype, shape)
        print(f"{_tiles.processor.name()}, with the {_tiles.for_type(dtype).name} tile")
