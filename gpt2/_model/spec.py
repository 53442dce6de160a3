"""How a layer declares a parameter: its name, its shape, and how it starts and is divided."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._model.architecture import ModelConfig, vocabulary_padding
from gpt2._settings import Init

ALIGNMENT = 128  # every tensor starts at a multiple of this many elements, which suits wide loads


@dataclass(frozen=True)
class Spec:
    """The declaration of one parameter. A matrix has the shape (outputs, inputs), as in PyTorch."""

    name: str
    shape: tuple[int, ...]

    # The starting values are drawn from a normal distribution.
    mean: float = 0.0
    std: float = 0.0

    # Tensor-parallel ranks divide it along this axis. With None, each of them has all of it.
    axis: int | None = None
    # How many tensors are stacked along that axis, as Q, K and V are. Each of them is divided.
    stacked: int = 1
    # The first of those may together be one matrix, as the sets of queries are that share keys.
    first_matrix_parts: int = 1
    # Whether it has a row for each token. Such a matrix is padded in memory with rows of zeros.
    by_token: bool = False
    # Whether it gives the logits. In 16 bits that matrix is centred: see `centring.py`.
    is_head: bool = False
    # Whether the next tensor follows it with no gap, so that the two can be read as one matrix.
    joins_next: bool = False

    @property
    def decays(self) -> bool:
        """Whether weight decay applies: it does to matrices, and not to biases and norms."""
        return len(self.shape) > 1

    @property
    def padding_rows(self) -> int:
        return vocabulary_padding(self.shape[0]) if self.by_token else 0

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.shape[0] + self.padding_rows, *self.shape[1:])

    @property
    def span(self) -> int:
        """How many elements it takes in its bucket, with padding and alignment."""
        size = math.prod(self.padded_shape)
        return size if self.joins_next else math.ceil(size / ALIGNMENT) * ALIGNMENT

    def share(self, rank: int, ranks: int) -> range:
        """The indices along `axis` that one tensor-parallel rank holds, of each stacked tensor."""
        count = self.shape[self.axis or 0] // self.stacked
        step = math.ceil(count / ranks)
        return range(count)[rank * step : (rank + 1) * step]

    def part(self, rank: int, ranks: int) -> "Spec":
        """The declaration of the part that one tensor-parallel rank holds."""
        if self.axis is None:
            return self
        shape = list(self.shape)
        shape[self.axis] = self.stacked * len(self.share(rank, ranks))
        return dataclasses.replace(self, shape=tuple(shape))

    def _unstacked(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view in which axis 1 is the divided axis of a single stacked tensor."""
        before = math.prod(self.shape[: self.axis])
        return values.reshape(before * self.stacked, -1, *self.shape[(self.axis or 0) + 1 :])

    def cut(self, values: NDArray[Any], rank: int, ranks: int) -> NDArray[Any]:
        """One tensor-parallel rank's part of the whole parameter's values."""
        if self.axis is None or ranks == 1:
            return values
        share = self.share(rank, ranks)
        part = self._unstacked(values)[:, share.start : share.stop]
        return part.copy().reshape(self.part(rank, ranks).shape)

    def join(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """The whole parameter's values, from every tensor-parallel rank's part."""
        if self.axis is None or len(parts) == 1:
            return parts[0]
        return np.concatenate([self._unstacked(part) for part in parts], 1).reshape(self.shape)


# A model's parameters by module ("wte", "h.0", "ln_f", ...), in the order of the forward pass.
Layout = dict[str, list[Spec]]

# A function that gives a whole parameter's values, unpadded. Several threads may call it at once.
WeightReader = Callable[[Spec], NDArray[Any]]


def reader_of(weights: dict[str, NDArray[Any]]) -> WeightReader:
    return lambda spec: weights[spec.name]


def initial_std(config: ModelConfig, method: Init) -> float:
    """The standard deviation of a matrix's starting values."""
    return {
        "normal": config.init_std,
        "scaled_normal": config.init_std / math.sqrt(2 * config.n_layer),  # 2L branches add up
        "small_init": math.sqrt(2 / (5 * config.n_embd)),
        "wang_init": 2 / (config.n_layer * math.sqrt(config.n_embd)),
    }[method]


def random_weights(seed: int) -> WeightReader:
    """Starting values. Each tensor depends only on the seed and on its own declaration."""

    def read(spec: Spec) -> NDArray[Any]:
        if not spec.std:
            return np.full(spec.shape, spec.mean, np.float32)
        generator = np.random.default_rng([seed, zlib.crc32(spec.name.encode())])
        values = generator.standard_normal(spec.shape, np.float32)
        values *= spec.std
        return values

    return read
