"""Kernels that also take a `NarrowMatrix` for a weight, so that the layers need not know of those.

Some of the matrix's rows at a time are widened into scratch, and the plain kernel reads that.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.buffers import Buffers
from gpt2._model.narrow_matrix import NarrowMatrix

# The most weights that are wide at once. A GPU pays more for each launch.
_WIDE_ON_A_CPU, _WIDE_ON_A_GPU = 1 << 22, 1 << 24


class WideningKernels:
    """Has the functions of a backend's kernels, for the layers of one batch of B by T tokens."""

    def __init__(
        self, backend: Backend, matrices: Collection[NarrowMatrix], buffers: Buffers, B: int, T: int
    ) -> None:
        self._kernels = backend.kernels
        most = _WIDE_ON_A_CPU if backend.is_on_host else _WIDE_ON_A_GPU
        self._rows = {x: min(math.ceil(most / x.shape[1] / 128) * 128, len(x)) for x in matrices}
        sizes = [rows * x.shape[1] for x, rows in self._rows.items()]
        sizes += [B * T * x.shape[1] for x in matrices if x.spec.by_token]
        self._wide = buffers.scratch("wide", max(sizes))
        self._places_BT = buffers.constant("places", lambda: np.arange(B * T).reshape(B, T))
        self._sums = None
        if buffers.recompute is not None and backend.dtype != backend.full_dtype:
            widest = max((x.shape[1] for x in matrices if self._rows[x] < len(x)), default=1)
            self._sums = buffers.scratch("sums of parts", B * T * widest, float32=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def _parts(self, matrix: NarrowMatrix) -> Iterator[tuple[slice, Array]]:
        (F, C), size = matrix.shape, self._rows[matrix]
        for start in range(0, F, size):
            rows = slice(start, min(start + size, F))
            wide_FC = self._wide[: (rows.stop - start) * C].reshape(-1, C)
            self._kernels.widen(wide_FC, *matrix.stored(rows), bits=matrix.bits)
            yield rows, wide_FC

    def linear_forward(
        self,
        out_NF: Array,
        x_NC: Array,
        weight_FC: Array,
        bias_F: Array | None = None,
        **scale: float,
    ) -> None:
        is_narrow = isinstance(weight_FC, NarrowMatrix)
        for rows, wide_FC in self._parts(weight_FC) if is_narrow else [(slice(None), weight_FC)]:
            own_bias_F = None if bias_F is None else bias_F[rows]
            self._kernels.linear_forward(out_NF[:, rows], x_NC, wide_FC, own_bias_F, **scale)

    def linear_backward_input(self, dx_NC: Array, dout_NF: Array, weight_FC: Array) -> None:
        if not isinstance(weight_FC, NarrowMatrix):
            self._kernels.linear_backward_input(dx_NC, dout_NF, weight_FC)
            return
        if self._rows[weight_FC] == len(weight_FC):
            self._kernels.linear_backward_input(dx_NC, dout_NF, next(self._parts(weight_FC))[1])
            return
        # The parts' products must add up in fp32, which the kernel for a weight's gradient does.
        N, C = dx_NC.shape
        sums_NC = dx_NC if self._sums is None else self._sums[: N * C].reshape(N, C)
        for rows, wide_FC in self._parts(weight_FC):
            self._kernels.linear_backward_weight(
                sums_NC, dout_NF[:, rows].T, wide_FC, accumulate=rows.start > 0
            )
        if sums_NC is not dx_NC:
            dx_NC[...] = sums_NC

    def linear_gelu_forward(
        self, out_NF: Array, pre_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None,
        *, erf: bool,
    ) -> None:  # fmt: skip
        if isinstance(weight_FC, NarrowMatrix):
            self.linear_forward(pre_NF, x_NC, weight_FC)
            self._kernels.gelu_forward(out_NF, pre_NF, bias_F, erf=erf)
        else:
            self._kernels.linear_gelu_forward(out_NF, pre_NF, x_NC, weight_FC, bias_F, erf=erf)

    def linear_gelu_backward(
        self, dpre_NF: Array, dbias_F: Array | None, dnext_NC: Array, next_weight_CF: Array,
        pre_NF: Array, bias_F: Array | None, **options: bool,
    ) -> None:  # fmt: skip
        if isinstance(next_weight_CF, NarrowMatrix):
            self.linear_backward_input(dpre_NF, dnext_NC, next_weight_CF)
            self._kernels.gelu_backward(dpre_NF, dbias_F, pre_NF, bias_F, **options)
        else:
            self._kernels.linear_gelu_backward(
                dpre_NF, dbias_F, dnext_NC, next_weight_CF, pre_NF, bias_F, **options
            )

    def embedding_forward(
        self, out_NC: Array, tokens_BT: Array, wte_VC: Array, wpe_SC: Array | None, **options: Any
    ) -> None:
        if isinstance(wte_VC, NarrowMatrix):  # only the batch's rows are widened, and in its order
            N, C = out_NC.shape
            rows_NC = self._wide[: N * C].reshape(N, C)
            self._kernels.widen(
                rows_NC, *wte_VC.stored(slice(None)), bits=wte_VC.bits,
                rows_N=tokens_BT.reshape(N), mean_row_C=options.pop("mean_row_C"),
            )  # fmt: skip
            tokens_BT, wte_VC = self._places_BT, rows_NC
        self._kernels.embedding_forward(out_NC, tokens_BT, wte_VC, wpe_SC, **options)
