"""A frozen matrix that is stored in fewer bits than the model computes in, for `--frozen-dtype`.

In 8 or 4 bits, each 32 neighbours in a row share a scale. `kernels_ref/_widen.py` has the layout.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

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
_BLOCK_ELEMENTS = 1 << 18  # so many weights are converted at a time, within the CPU's caches


def bits_for(spec: Spec, frozen_dtype: FrozenDType | None, backend: Backend) -> int | None:
    """The bits in which a frozen weight is stored, or None if it stays as it is."""
    is_matrix = len(spec.shape) == 2 and spec.name != "wpe.weight" and not is_adapter(spec)
    if frozen_dtype is None or not is_matrix or _BITS[frozen_dtype] >= 8 * backend.itemsize:
        return None
    # An error in the head goes straight into the logits.
    return max(_BITS[frozen_dtype], 8) if spec.by_token else _BITS[frozen_dtype]


def narrowed(values_NC: NDArray[Any], bits: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Quantise these rows: their codes packed in int32 words, and below 16 bits their scales."""
    N, C = values_NC.shape
    values_NC = np.ascontiguousarray(values_NC)  # GPT-2's matrices are read transposed
    groups_NPG = np.pad(values_NC, [(0, 0), (0, -C % _GROUP)]).reshape(N, -1, _GROUP)
    if bits == 16:
        import ml_dtypes

        return groups_NPG.astype(ml_dtypes.bfloat16).reshape(N, -1).view(np.int32), None

    # There is one more code below 0 than above it. A group's largest weight gets that one.
    lowest = -(2 ** (bits - 1))
    largest_NP1 = np.take_along_axis(groups_NPG, np.abs(groups_NPG).argmax(2, keepdims=True), 2)
    scales_NP1 = largest_NP1 / lowest
    codes = np.rint(groups_NPG / np.where(scales_NP1 == 0, 1, scales_NP1))
    codes = codes.clip(lowest, -lowest - 1).astype(np.int8)
    if bits == 4:
        codes = codes[..., :16] * 16 + (codes[..., 16:] + 8)
    return codes.reshape(N, -1).view(np.int32), scales_NP1[..., 0]


class NarrowMatrix:
    """This tensor-parallel rank's part of a matrix. The head's is held less its mean row."""

    def __init__(self, whole: Spec, bits: int, backend: Backend, ranks: Group) -> None:
        self.whole, self.bits, self._kernels, self._ranks = whole, bits, backend.kernels, ranks
        self.spec = whole.part(ranks.rank, ranks.size)
        self.shape = F, C = self.spec.padded_shape
        groups, zeros = math.ceil(C / _GROUP), backend.kernels.zeros
        self.words_FW = zeros((F, groups * bits), "int32")
        self.scales_FP = None if bits == 16 else zeros((F, groups), "float32")
        self.mean_C = zeros((C,), "float32") if whole.is_head else None  # see `centring.py`

    def __len__(self) -> int:
        return self.shape[0]

    def stored(self, rows: slice) -> tuple[Array, Array | None]:
        return self.words_FW[rows], None if self.scales_FP is None else self.scales_FP[rows]

    def codes(self) -> tuple[Array, Array | None]:
        """In 8 or 16 bits and on the host: a view with a number for each weight, and the scales."""
        codes_FC = self.words_FW.view(np.int8 if self.bits == 8 else np.uint16)
        return codes_FC[:, : self.shape[1]], self.scales_FP

    def load(self, read: WeightReader) -> None:
        values_FC, mean_C = read(self.whole), np.zeros(1, np.float32)
        if self.mean_C is not None:
            mean_C = values_FC.mean(0, dtype=np.float64).astype(np.float32)
            self._kernels.upload(self.mean_C, mean_C)
        values_FC = self.whole.cut(values_FC, self._ranks.rank, self._ranks.size)
        F, size = len(values_FC), math.ceil(_BLOCK_ELEMENTS / self.shape[1])
        blocks = [slice(start, min(start + size, F)) for start in range(0, F, size)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            results = pool.map(lambda rows: narrowed(values_FC[rows] - mean_C, self.bits), blocks)
            for rows, result in zip(blocks, results, strict=True):
                for array, values in zip(self.stored(rows), result, strict=True):
                    if values is not None:
                        self._kernels.upload(array, values)

    def download(self) -> dict[str, NDArray[Any]]:
        """The whole matrix as the model computes with it, on the first tensor-parallel rank."""
        values_FC = np.empty(self.spec.shape, np.float32)
        arrays = *self.stored(slice(len(values_FC))), self.mean_C
        words, scales, mean = (None if x is None else self._kernels.download(x) for x in arrays)
        numpy_backend().kernels.widen(values_FC, words, scales, bits=self.bits, mean_row_C=mean)
        parts = self._ranks.collect(values_FC)
        return {self.whole.name: self.whole.join(parts)} if parts else {}


def as_rounded(read: WeightReader, config: TrainConfig) -> WeightReader:
    """A reader of the weights as a run with these settings computes with them."""

    def read_rounded(spec: Spec) -> NDArray[Any]:
        bits = bits_for(spec, config.frozen_dtype, numpy_backend())
        if bits is None or not is_frozen(config, spec):
            return read(spec)
        matrix = NarrowMatrix(spec, bits, numpy_backend(), Group())
        matrix.load(read)
        return np.asarray(matrix.download()[spec.name])

    return read_rounded
