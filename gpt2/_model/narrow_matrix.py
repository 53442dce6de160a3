"""A frozen matrix that is stored in fewer bits than the model computes in.

That is what `--frozen-dtype` asks for, and how a GGUF file's matrices are held. Below 16 bits, some
neighbours in a row share a scale. `kernels_ref/_widen.py` has the layout.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend, numpy_backend
from gpt2._backend.interface import Array
from gpt2._model.lora import is_adapter, is_frozen
from gpt2._model.spec import Spec, WeightReader
from gpt2._ranks.group import Group
from gpt2._settings import FrozenDType
from gpt2.config import TrainConfig

_BITS = {"bfloat16": 16, "int8": 8, "int4": 4}
_GROUP = 32
_ROUNDING = 1e-3  # of a step: a smaller error is that of fp32
_BLOCK_ELEMENTS = 1 << 18  # so many weights are converted at a time, within the CPU's caches


class Grid(NamedTuple):
    """The values that a matrix can hold: a code of so many bits, times a scale, plus any offset."""

    bits: int
    group: int = _GROUP  # how many weights share a scale: 32 or 16
    has_offsets: bool = False
    is_exact: bool = False  # whether the weights lie on such a grid already, and are to stay on it


def bits_for(spec: Spec, frozen_dtype: FrozenDType | None, backend: Backend) -> int | None:
    """The bits in which a frozen weight is stored, or None if it stays as it is."""
    is_matrix = len(spec.shape) == 2 and spec.name != "wpe.weight" and not is_adapter(spec)
    if frozen_dtype is None or not is_matrix or _BITS[frozen_dtype] >= 8 * backend.itemsize:
        return None
    # An error in the head goes straight into the logits.
    return max(_BITS[frozen_dtype], 8) if spec.by_token else _BITS[frozen_dtype]


def _rounded(x_PG: NDArray[Any], grid: Grid, steps: int) -> list[NDArray[Any]]:
    """The codes, scales, offsets and errors of some groups, whose extremes lie `steps` apart.

    Without offsets, one of the extremes is 0. There is one more code below 0 than above it, so the
    other is made negative.
    """
    lowest = -(2 ** (grid.bits - 1))
    if grid.has_offsets:
        scales_P1 = np.ptp(x_PG, 1, keepdims=True) / steps
        offsets_P1 = x_PG.min(1, keepdims=True) - lowest * scales_P1
    else:
        scales_P1 = np.take_along_axis(x_PG, np.abs(x_PG).argmax(1, keepdims=True), 1) / -steps
        offsets_P1 = np.zeros_like(scales_P1)
    exact_PG = (x_PG - offsets_P1) / np.where(scales_P1 == 0, 1, scales_P1)
    codes_PG = np.rint(exact_PG).clip(lowest, -lowest - 1)
    return [codes_PG.astype(np.int8), scales_P1, offsets_P1, np.abs(codes_PG - exact_PG).max(1)]


def narrowed(values_NC: NDArray[Any], grid: Grid) -> list[NDArray[Any] | None]:
    """Quantise these rows: their codes packed in int32 words, and any scales and offsets."""
    N, C = values_NC.shape
    values_NC = np.ascontiguousarray(values_NC)  # GPT-2's matrices are read transposed
    x_PG = np.pad(values_NC, [(0, 0), (0, -C % _GROUP)]).reshape(-1, grid.group)
    if grid.bits == 16:
        import ml_dtypes

        return [x_PG.astype(ml_dtypes.bfloat16).reshape(N, -1).view(np.int32), None, None]

    most_steps = 2**grid.bits - 1 if grid.has_offsets else 2 ** (grid.bits - 1)
    codes, scales, offsets, errors_P = best = _rounded(x_PG, grid, most_steps)
    # A file's group may not use all of its codes. Its own scale is then found with fewer steps.
    wrong = np.flatnonzero(errors_P > _ROUNDING) if grid.is_exact else np.empty(0, int)
    for steps in range(most_steps - 1, 0, -1):
        if not len(wrong):
            break
        tried = _rounded(x_PG[wrong], grid, steps)
        fits = tried[-1] <= _ROUNDING
        for array, values in zip(best, tried, strict=True):
            array[wrong[fits]] = values[fits]
        wrong = wrong[~fits]

    codes = codes.reshape(-1, _GROUP)
    if grid.bits < 8:
        high, low_bits = codes >> (grid.bits - 4), reversed(range(grid.bits - 4))
        words = [np.packbits(codes >> x & 1, 1, "little").view(np.int8) for x in low_bits]
        codes = np.hstack([high[:, :16] * 16 + (high[:, 16:] + 8), *words])
    offsets_NP = offsets.reshape(N, -1) if grid.has_offsets else None
    return [codes.reshape(N, -1).view(np.int32), scales.reshape(N, -1), offsets_NP]


class NarrowMatrix:
    """This tensor-parallel rank's part of a matrix. The head's is held less its mean row."""

    def __init__(self, whole: Spec, grid: Grid, backend: Backend, ranks: Group) -> None:
        self.whole, self.grid, self._kernels, self._ranks = whole, grid, backend.kernels, ranks
        self.spec = whole.part(ranks.rank, ranks.size)
        self.shape = F, C = self.spec.padded_shape
        groups, zeros = math.ceil(C / _GROUP), backend.kernels.zeros
        self.bits, P = grid.bits, groups * _GROUP // grid.group
        self.words_FW = zeros((F, groups * grid.bits), "int32")
        self.scales_FP = None if grid.bits == 16 else zeros((F, P), "float32")
        self.offsets_FP = zeros((F, P), "float32") if grid.has_offsets else None
        self.mean_C = zeros((C,), "float32") if whole.is_head else None  # see `centring.py`

    def __len__(self) -> int:
        return self.shape[0]

    def stored(self, rows: slice) -> tuple[Array, Array | None, Array | None]:
        scales, offsets = (
            None if x is None else x[rows] for x in (self.scales_FP, self.offsets_FP)
        )
        return self.words_FW[rows], scales, offsets

    @property
    def has_plain_codes(self) -> bool:
        return self.bits >= 8 and self.grid.group == _GROUP and not self.grid.has_offsets

    def codes(self) -> tuple[Array, Array | None]:
        """If `has_plain_codes`, and on the host: a view of them, and the scales."""
        codes_FC = self.words_FW.view(np.int8 if self.bits == 8 else np.uint16)
        return codes_FC[:, : self.shape[1]], self.scales_FP

    def load(self, read: WeightReader) -> None:
        values_FC, mean_C = read(self.whole), np.zeros(1, np.float32)
        if self.mean_C is not None and not self.grid.is_exact:
            mean_C = values_FC.mean(0, dtype=np.float64).astype(np.float32)
            self._kernels.upload(self.mean_C, mean_C)
        values_FC = self.whole.cut(values_FC, self._ranks.rank, self._ranks.size)
        F, size = len(values_FC), math.ceil(_BLOCK_ELEMENTS / self.shape[1])
        blocks = [slice(start, min(start + size, F)) for start in range(0, F, size)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            results = pool.map(lambda rows: narrowed(values_FC[rows] - mean_C, self.grid), blocks)
            for rows, result in zip(blocks, results, strict=True):
                for array, values in zip(self.stored(rows), result, strict=True):
                    if values is not None:
                        self._kernels.upload(array, values)

    def download(self) -> dict[str, NDArray[Any]]:
        """The whole matrix as the model computes with it, on the first tensor-parallel rank."""
        values_FC = np.empty(self.spec.shape, np.float32)
        arrays = *self.stored(slice(len(values_FC))), self.mean_C
        words, scales, offsets, mean = (
            None if x is None else self._kernels.download(x) for x in arrays
        )
        numpy_backend().kernels.widen(
            values_FC, words, scales, offsets, bits=self.bits, mean_row_C=mean
        )
        parts = self._ranks.collect(values_FC)
        return {self.whole.name: self.whole.join(parts)} if parts else {}


def as_rounded(read: WeightReader, config: TrainConfig) -> WeightReader:
    """A reader of the weights as a run with these settings computes with them."""

    def read_rounded(spec: Spec) -> NDArray[Any]:
        bits = bits_for(spec, config.frozen_dtype, numpy_backend())
        if bits is None or not is_frozen(config, spec):
            return read(spec)
        matrix = NarrowMatrix(spec, Grid(bits), numpy_backend(), Group())
        matrix.load(read)
        return np.asarray(matrix.download()[spec.name])

    return read_rounded
