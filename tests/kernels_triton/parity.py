"""Running one case through a Triton kernel and, in float64, through its twin."""

import numpy as np
import torch

import kernels_triton
from kernels_triton._support import device
from tests.kernels_triton.cases import Draw
from tests.kernels_triton.expected import arrays, assert_results_match

_GUARD = 64  # elements on either side of each tensor, to catch a stray access on a real GPU


def arguments_for(builder, dtype, shape, seed=0):
    def rounding(values):
        return torch.from_numpy(values).to(getattr(torch, dtype)).double().numpy()

    return builder(Draw(seed, rounding), **shape)


def torch_dtype(array, dtype):
    return getattr(torch, dtype if array.dtype == np.float64 else array.dtype.name)


def _guarded(array, dtype):
    """A tensor of `array`'s values, and the storage around it."""
    poison = 2**30 if array.dtype == np.int32 else np.nan
    around = torch.from_numpy(np.pad(array.ravel(), _GUARD, constant_values=poison))
    around = around.to(device.current().torch_device, torch_dtype(array, dtype))
    return around[_GUARD:-_GUARD].view(array.shape), around


def launch(builder, dtype, arguments):
    """Run the Triton kernel. Returns each tensor with its surroundings."""
    placed = {name: _guarded(array, dtype) for name, array in arrays(arguments).items()}
    tensors = {name: tensor for name, (tensor, _) in placed.items()}
    getattr(kernels_triton, builder.__name__)(**arguments | tensors)
    return placed


def assert_matches_twin(builder, dtype, shape, seed=0):
    arguments, results = arguments_for(builder, dtype, shape, seed), {}
    for name, (tensor, around) in launch(builder, dtype, arguments).items():
        guards = torch.cat([around[:_GUARD], around[-_GUARD:]])
        assert (guards.isnan() | (guards == 2**30)).all(), f"{name}: written out of bounds"
        results[name] = kernels_triton.download(tensor), tensor.dtype == torch.float32
    assert_results_match(builder, dtype, shape, arguments, results)


def assert_repeats_its_bits(builder, dtype, shape):
    arguments = arguments_for(builder, dtype, shape)
    first = launch(builder, dtype, arguments)
    for _ in range(3):
        for name, (tensor, _) in launch(builder, dtype, arguments).items():
            torch.testing.assert_close(tensor, first[name][0], rtol=0, atol=0, equal_nan=True)
