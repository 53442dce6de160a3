"""What we need to know of a model class of transformers: its config.json and its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import Spec
from gpt2._settings import Gelu
from gpt2.errors import UserError, explained

Stored = dict[str, Any]  # the content of a config.json

_GELUS: dict[str, Gelu] = {
    "gelu_new": "tanh",  # exports use the first two names
    "gelu": "erf",
    "gelu_fast": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "gelu_python": "erf",
    "gelu_python_tanh": "tanh",
    "gelu_accurate": "tanh",
}
_WRAPPERS = ("module", "_orig_mod", "language_model")


@dataclass(frozen=True)
class Family(ABC):
    """One `model_type` of transformers."""

    config: ModelConfig

    model_type: ClassVar[str]
    model_class: ClassVar[str]
    prefix: ClassVar[str]  # of all names but the head's; older files leave it out
    # For each of our fields that is a plain key of config.json: that key, and its default.
    keys: ClassVar[dict[str, tuple[str, Any]]]
    # Keys that would change the mathematics, with the one value at which they do not.
    fixed: ClassVar[Stored]
    # Other spellings of keys, each with the spelling that we read.
    aliases: ClassVar[dict[str, str]] = {}
    # Our fields that it can also express, though no one key holds them as they are.
    options: ClassVar[tuple[str, ...]]

    @classmethod
    def read(cls, stored: Stored, origin: str) -> ModelConfig:
        """The architecture that a config.json describes. Raises UserError if we lack it."""
        stored = cls._flattened(stored, origin)
        stored = stored | {key: stored[x] for x, key in cls.aliases.items() if x in stored}
        require(origin, stored, cls.fixed | {"is_causal": True, "quantization_config": None})
        fields = {field: stored.get(*key) for field, key in cls.keys.items()}
        fields |= cls._other_fields(stored, origin)
        with explained(f"the config.json of {origin} describes no model: "):
            return ModelConfig(**fields)

    @classmethod
    def _flattened(cls, stored: Stored, origin: str) -> Stored:
        """The config with the RoPE settings at its top level, whichever section had them."""
        rope = section(stored, "rope_scaling", origin) or section(stored, "rope_parameters", origin)
        kind = {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
        key = "original_max_position_embeddings"  # for this one, the top level has the last word
        return stored | rope | kind | ({key: stored[key]} if key in stored else {})

    @classmethod
    @abstractmethod
    def _other_fields(cls, stored: Stored, origin: str) -> dict[str, Any]:
        """The fields of a ModelConfig that are not a plain copy of one key."""

    def describe(self) -> Stored:
        """The config.json of our architecture."""
        plain = {key: getattr(self.config, field) for field, (key, _) in self.keys.items()}
        named = {"model_type": self.model_type, "architectures": [self.model_class]}
        return named | plain | self._other_keys()

    @abstractmethod
    def _other_keys(self) -> Stored:
        """The reverse of `_other_fields`."""

    def expressible(self) -> list[str]:
        """The fields of our config whose values this class of transformers can represent."""
        return [*self.keys, *self.options]

    def plain_name(self, stored: str) -> str:
        """A stored tensor's name, without the model's prefix and those that wrappers add.

        DistributedDataParallel adds "module", and torch.compile "_orig_mod". A model that also sees
        images has its text model under "language_model".
        """
        parts = [part for part in stored.split(".") if part not in _WRAPPERS]
        name = ".".join(parts).removeprefix(self.prefix)
        return "lm_head.weight" if name == "embed_out.weight" else name

    @abstractmethod
    def tensors(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the stored tensors that make up one of our parameters."""

    @abstractmethod
    def to_ours(self, spec: Spec, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """One of our parameters, from the stored tensors in the order of `tensors`."""

    @abstractmethod
    def to_theirs(self, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
        """The reverse of `to_ours`."""


def unsupported(origin: str, stored: Stored, key: str, supported: Any) -> UserError:
    return UserError(f"{origin} has {key} = {stored[key]}; only {supported} is supported")


def require(origin: str, stored: Stored, supported: Stored) -> None:
    """Refuse a config that gives any of these keys another value."""
    for key, value in supported.items():
        if stored.get(key, value) != value:
            raise unsupported(origin, stored, key, value)


def read_gelu(stored: Stored, origin: str, key: str, default: str) -> Gelu:
    name = stored.get(key, default)
    if not isinstance(name, str) or name not in _GELUS:
        raise unsupported(origin, stored, key, "GELU")
    return _GELUS[name]


def gelu_name(config: ModelConfig) -> str:
    return next(name for name, form in _GELUS.items() if form == config.gelu)


def section(stored: Stored, key: str, origin: str) -> Stored:
    """An object within a config, which is empty if there is none."""
    if not isinstance(found := stored.get(key) or {}, dict):
        raise UserError(f"the {key} of {origin} should be an object, not {found!r}")
    return found


def renamed(spec: Spec, names: dict[str, str]) -> tuple[str, str]:
    """A parameter's module name, translated by `names`, and "weight" or "bias"."""
    module, _, kind = spec.name.rpartition(".")
    return ".".join(names.get(part, part) for part in module.split(".", 2)), kind


def swap_row_groups(values: NDArray[Any], outer: int, inner: int) -> NDArray[Any]:
    """Reorder rows that run as (outer, inner, ...), so that they run as (inner, outer, ...)."""
    return values.reshape(outer, inner, -1).swapaxes(0, 1).reshape(values.shape)
