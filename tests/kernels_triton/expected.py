"""Holding a kernel's results to those of its twin in float64. It needs no torch."""

import numpy as np

import kernels_ref
from tests.compare import assert_close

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
    "linear_forward",
}


def arrays(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def twin_results(builder, arguments):
    results = {
        name: array.astype(np.float64 if array.dtype.kind == "f" else array.dtype)
        for name, array in arrays(arguments).items()
    }
    getattr(kernels_ref, builder.__name__)(**arguments | results)
    return results


def assert_results_match(builder, dtype, shape, arguments, results):
    """`results` has each array after the kernel, and whether the kernel held it in fp32."""
    function, expected = builder.__name__, twin_results(builder, arguments)
    # Where only a part of each head is turned, `rotary` rounds the gradient before the norm's sums.
    is_rounded_first = function == "qk_norm_backward" and 0 < 2 * shape.get("R", 0) < shape["D"]
    for name, (actual, is_fp32) in results.items():
        wanted = expected[name]
        if name == "work_NV":  # whose content is not promised
            continue
        if np.array_equal(wanted, arguments[name], equal_nan=True) or wanted.dtype == np.int32:
            np.testing.assert_array_equal(actual, wanted, name)  # inputs stay as they were
        elif name in ("partials_P", "squares_2P"):  # only their sums are promised
            assert_close(actual.sum(-1, dtype=np.float64), wanted.sum(-1), "float32", name)
        elif name == "plan_3":  # three unrelated numbers
            np.testing.assert_allclose(actual, wanted, rtol=1e-6)
        else:
            exact = function in _EXACT and is_fp32 and not is_rounded_first
            assert_close(actual, wanted, "float32" if exact else dtype, name)
