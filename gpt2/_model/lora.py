"""LoRA: which linear layers get an adapter, and the adapter's two small matrices.

A frozen layer with an adapter computes x @ weight.T + (alpha / rank) * x @ A.T @ B.T. Only A and B
are trained. B starts at zero, so at first the model is as it was. `adapter.py` does the arithmetic.
"""

import fnmatch
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import Spec, WeightReader
from gpt2.config import TrainConfig

USUAL_RANK = 8


@dataclass(frozen=True)
class Part:
    """The rows of a weight that one adapter changes."""

    name: str  # such as h.0.attn.c_attn, or h.0.attn.c_attn.q
    rows: slice
    stacked: int  # how many of the weight's stacked tensors that is


def parts_of(weight: Spec, config: ModelConfig) -> list[Part]:
    """A weight's parts, which get an adapter each. They are transformers' layers that it joins."""
    if not weight.name.startswith("h.") or len(weight.shape) != 2 or is_adapter(weight):
        return []
    layer, counts = weight.name.removesuffix(".weight"), {"": weight.stacked}
    if config.is_gated and layer.endswith("c_attn"):
        counts = {".q": config.queries_per_key, ".k": 1, ".v": 1}
    elif config.is_gated and layer.endswith("c_fc"):
        counts = {".gate": 1, ".up": 1}
    parts, start = [], 0
    for suffix, count in counts.items():
        stop = start + count * weight.shape[0] // weight.stacked
        parts.append(Part(layer + suffix, slice(start, stop), count))
        start = stop
    return parts


def is_adapter(spec: Spec) -> bool:
    return spec.name.endswith((".lora_A", ".lora_B", ".lora_rows"))


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: frozenset[str]  # the names of the parts that have an adapter
    tokens: tuple[int, ...] = ()  # the rising ids whose rows are trained too: see `token_rows.py`

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapted_parts(self, weight: Spec, config: ModelConfig) -> list[Part]:
        return [part for part in parts_of(weight, config) if part.name in self.targets]

    def declare(self, weight: Spec, part: Part) -> tuple[Spec, Spec]:
        """Declare A and B. Tensor-parallel ranks divide the one with the weight's divided axis."""
        inputs, outputs = weight.shape[1], part.rows.stop - part.rows.start
        std = (3 * inputs) ** -0.5  # that of PEFT's uniform values
        divides_inputs = weight.axis == 1
        a = Spec(
            f"{part.name}.lora_A", (self.rank, inputs), std=std, axis=1 if divides_inputs else None
        )
        b = Spec(
            f"{part.name}.lora_B", (outputs, self.rank), axis=None if divides_inputs else 0,
            stacked=part.stacked,
        )  # fmt: skip
        return a, b

    def declare_rows(self, weight: Spec) -> list[Spec]:
        """What is added to the tokens' rows, if this is the embedding or the head."""
        if not (weight.by_token and self.tokens):
            return []
        name = weight.name.replace(".weight", ".lora_rows")
        return [Spec(name, (len(self.tokens), weight.shape[1]))]

    def specs(self, weights: list[Spec], config: ModelConfig) -> list[Spec]:
        """The matrices of the adapters on these weights. Each weight's A matrices are joined."""
        specs = []
        for weight in weights:
            pairs = [self.declare(weight, part) for part in self.adapted_parts(weight, config)]
            for index, (a, _) in enumerate(pairs):
                specs.append(replace(a, joins_next=index < len(pairs) - 1))
            specs += [b for _, b in pairs] + self.declare_rows(weight)
        return specs

    def merged(self, read: WeightReader, config: ModelConfig) -> WeightReader:
        """The weights of a plain model that computes what the one with adapters does."""

        def read_merged(weight: Spec) -> NDArray[Any]:
            parts, rows = self.adapted_parts(weight, config), self.declare_rows(weight)
            values = np.array(read(weight)) if parts or rows else read(weight)
            for added in rows:
                values[list(self.tokens)] += read(added)
            for part in parts:
                a, b = self.declare(weight, part)
                values[part.rows] += self.scale * read(b) @ read(a)
            return values

        return read_merged


def is_named(name: str, pattern: str) -> bool:
    """Whether a pattern names this weight, or a module that holds it."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def is_named_by_freeze(config: TrainConfig, spec: Spec) -> bool:
    return any(is_named(spec.name, pattern) for pattern in config.freeze)


def is_frozen(config: TrainConfig, spec: Spec) -> bool:
    return not is_adapter(spec) if config.lora_rank else is_named_by_freeze(config, spec)
