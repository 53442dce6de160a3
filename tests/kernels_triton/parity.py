"""Running one case through a Triton kernel and, in float64, through its twin."""

import numpy as np
import torch

import kernels_ref
import kernels_triton
from kernels_triton._support import device
from tests.compare import assert_close
from tests.kernels_triton.cases import Draw

_GUARD = 64  # elements on either side of each tensor, to catch a stray access on a real GPU
# Their fp32 outputs see no 16-bit rounding, and so are held to fp32's tolerance in every type.
_EXACT = {"layernorm_backward", "cross_entropy", "embedding_backward", "adamw_update"}
_EXACT |= {"sum_squares", "total", "plan_update", "adjust_loss_scale", "skip_outliers"}
_EXACT |= {
    "bias_backward",
    "dropout_backward",
    "logit_statistics",
    "split_cross_entropy",
    "lamb_moments",
    "lamb_update",
    "muon_direction",
    "muon_update",
    "qk_norm_backward",
    "normalize_backward",
    "fold_backward",
    "linear_forward",
}


def arguments_for(builder, dtype, shape, seed=0):
    def rounding(values):
        return torch.from_numpy(values).to(getattr(torch, dtype)).double().numpy()

    return builder(Draw(seed, rounding), **shape)


def arrays(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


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


def twin_results(builder, arguments):
    results = {
        name: array.astype(np.float64 if array.dtype.kind == "f" else array.dtype)
        for name, array in arrays(arguments).items()
    }
    getattr(kernels_ref, builder.__name__)(**arguments | results)
    return results


def assert_matches_twin(builder, dtype, shape, seed=0):
    function = builder.__name__
    arguments = arguments_for(builder, dtype, shape, seed)
    placed = launch(builder, dtype, arguments)
    expected = twin_results(builder, arguments)
    # Where only a part of each head is turned, `rotary` rounds the gradient before the norm's sums.
    is_rounded_first = function == "qk_norm_backward" and 0 < 2 * shape.get("R", 0) < shape["D"]
    for name, (tensor, around) in placed.items():
        guards = torch.cat([around[:_GUARD], around[-_GUARD:]])
        assert (guards.isnan() | (guards == 2**30)).all(), f"{name}: written out of bounds"
        if name == "work_NV":  # whose content is not promised
            continue
        actual, wanted = kernels_triton.download(tensor), expected[name]
        if np.array_equal(wanted, arguments[name], equal_nan=True) or wanted.dtype == np.int32:
            np.testing.assert_array_equal(actual, wanted, name)  # inputs stay as they were
        elif name in ("partials_P", "squares_2P"):  # only their sums are promised
            assert_close(actual.sum(-1, dtype=np.float64), wanted.sum(-1), "float32", name)
        elif name == "plan_3":  # three unrelated numbers
            np.testing.assert_allclose(actual, wanted, rtol=1e-6)
        else:
            exact = function in _EXACT and tensor.dtype == torch.float32 and not is_rounded_first
            assert_close(actual, wanted, "float32" if exact else dtype, name)


def assert_repeats_its_bits(builder, dtype, shape):
    arguments = arguments_for(builder, dtype, shape)
    first = launch(builder, dtype, arguments)
    for _ in range(3):
        for name, (tensor, _) in launch(builder, dtype, arguments).items():
            torch.testing.assert_close(tensor, first[name][0], rtol=0, atol=0, equal_nan=True)
