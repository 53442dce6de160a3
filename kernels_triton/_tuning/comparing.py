"""Comparing a launcher's results with its twin's, for the tuner and the trainer's self-check."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernels_triton import memory
from kernels_triton._support import device

# The largest RMS error, as a share of the RMS of the twin's result. A single element may be off by
# twice this share of the twin's largest.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

# An update is small beside the weights, so the optimizer's arrays are held to fp32's tolerance.
_OPTIMIZER_STATE = ("master_N", "m_N", "v_N")
_PARTIAL_SUMS = ("partials_P", "squares_2P")  # a launcher promises only their totals


class Comparison:
    """Keeps a copy of a call's arguments, and the results that any `twin` computes from them."""

    def __init__(self, arguments: dict[str, Any], twin: Callable[..., None] | None) -> None:
        self._arguments = arguments
        self._tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
        self._before = {name: x.clone() for name, x in self._tensors.items()}
        self._tolerance = max(map(_tolerance_of, self._tensors.values()))
        self._expected: dict[str, Tensor] = {}
        if twin is not None:
            on_host = {name: memory.download(x) for name, x in self._tensors.items()}
            twin(**arguments | on_host)
            for name, tensor in self._tensors.items():
                self._expected[name] = torch.empty_like(tensor, dtype=torch.float32)
                memory.upload(self._expected[name], on_host[name])

    def problem(self, launcher: Callable[..., None], *, twice: bool = True) -> str | None:
        """Make the call, and say what is wrong with its results. They stay in its arguments."""
        for name, result in self._results(launcher).items():
            if name in self._expected and not self._is_close(name, result):
                return f"wrong {name}"
        if twice:
            first = {name: x.clone() for name, x in self._tensors.items()}
            for name, result in self._results(launcher).items():
                if not _are_equal(result, first[name]).all():
                    return f"wrong {name} in one of two calls with the same arguments"
        return None

    def _results(self, launcher: Callable[..., None]) -> dict[str, Tensor]:
        for name, tensor in self._tensors.items():
            tensor.copy_(self._before[name])
        launcher(**self._arguments)
        # A launcher may leave anything in its workspace.
        return {name: x for name, x in self._tensors.items() if not name.startswith("work_")}

    def _is_close(self, name: str, result: Tensor) -> bool:
        actual, expected = result.float(), self._expected[name]
        if name in _PARTIAL_SUMS:
            actual, expected = actual.sum(-1), expected.sum(-1)
        tolerance = self._tolerance
        if name in _OPTIMIZER_STATE:
            tolerance = _TOLERANCE[torch.float32]
        elif not result.is_floating_point():
            tolerance = 0.0
        error = torch.where(_are_equal(actual, expected), 0.0, actual - expected).abs()
        size = expected.nan_to_num(0.0, 0.0, 0.0).abs()
        if name == "plan_3":  # three unrelated numbers
            return bool((error <= tolerance * size).all())
        if name == "mean_N":  # a mean may be near 0, so it is judged beside its row's deviation
            size = size + 1 / self._expected["rstd_N"]
        is_close_overall = error.norm() <= tolerance * size.norm()
        return bool(is_close_overall and error.max() <= 2 * tolerance * size.max())


def _tolerance_of(tensor: Tensor) -> float:
    if device.dot_precision(tensor.dtype) == "tf32":  # it has fp16's digits, and may be truncated
        return _TOLERANCE[torch.bfloat16]
    return _TOLERANCE.get(tensor.dtype, 0.0)


def _are_equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())
