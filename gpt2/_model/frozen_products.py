"""Multiplying by a frozen weight that is stored in fewer bits, or is rounded to integers."""

import math
from collections.abc import Iterator
from functools import partial

from gpt2._backend.choice import Backend
from gpt2._backend.integers import frozen_weight
from gpt2._backend.interface import Array, Kernels
from gpt2._model.buffers import Buffers
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.narrow_matrix import NarrowMatrix
from gpt2._model.parameters import Parameter

# The most weights that are wide at once. A GPU pays more for each launch.
_WIDE_ON_A_CPU, _WIDE_ON_A_GPU = 1 << 22, 1 << 24


class Widening:
    """Computes with a narrow matrix: some of its rows at a time are widened into scratch.

    A linear layer calls it in the place of the kernels. It serves batches of N tokens.
    """

    def __init__(self, matrix: NarrowMatrix, backend: Backend, buffers: Buffers, N: int) -> None:
        self._kernels, (F, C) = backend.kernels, matrix.shape
        most = _WIDE_ON_A_CPU if backend.is_on_host else _WIDE_ON_A_GPU
        self._wide_FC = buffers.scratch("wide", min(math.ceil(most / C / 128) * 128, F), C)
        self._sums_NC = None
        is_in_parts = len(self._wide_FC) < F
        if is_in_parts and buffers.recompute is not None and backend.dtype != backend.full_dtype:
            self._sums_NC = buffers.scratch("sums of parts", N, C, float32=True)

    def _parts(self, matrix: NarrowMatrix) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(matrix), len(self._wide_FC)):
            wide_FC = self._wide_FC[: len(matrix) - start]
            rows = slice(start, start + len(wide_FC))
            self._kernels.widen(wide_FC, *matrix.stored(rows), bits=matrix.bits)
            yield rows, wide_FC

    def linear_forward(
        self, out_NF: Array, x_NC: Array, matrix: NarrowMatrix, bias_F: Array | None
    ) -> None:
        for rows, wide_FC in self._parts(matrix):
            own_bias_F = None if bias_F is None else bias_F[rows]
            self._kernels.linear_forward(out_NF[:, rows], x_NC, wide_FC, own_bias_F)

    def linear_backward_input(self, dx_NC: Array, dout_NF: Array, matrix: NarrowMatrix) -> None:
        if len(self._wide_FC) == len(matrix):
            self._kernels.linear_backward_input(dx_NC, dout_NF, next(self._parts(matrix))[1])
            return
        # The parts' products must add up in fp32, which the kernel for a weight's gradient does.
        sums_NC = dx_NC if self._sums_NC is None else self._sums_NC[: len(dx_NC)]
        for rows, wide_FC in self._parts(matrix):
            self._kernels.linear_backward_weight(
                sums_NC, dout_NF[:, rows].T, wide_FC, accumulate=rows.start > 0
            )
        if sums_NC is not dx_NC:
            dx_NC[...] = sums_NC


def products_of(weight: Parameter, setup: LayerSetup) -> Kernels | Widening:
    """What a linear layer with this weight calls for its output and its input's gradient."""
    backend, value = setup.backend, weight.value
    is_narrow = isinstance(value, NarrowMatrix)
    products = Widening(value, backend, setup.buffers, setup.N) if is_narrow else backend.kernels
    is_rounded = setup.trains and backend.products != "float" and weight.grad is None
    if not is_rounded or (is_narrow and not value.has_plain_codes):
        return products
    keep = None
    if setup.additions.keeps_rounded and not is_narrow:
        keep = partial(setup.buffers.activation, "rounded", "checkpoint", float32=True)
    backward = backend.head_backward if weight.spec.is_head else backend.products
    return frozen_weight(products, value.shape, (backend.products, backward), keep)
