"""What an architecture adds up to: its list of parameters, their number, and a step's FLOPs."""

import math

from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import Spec
from gpt2._model.transformer import Transformer


def specs(config: ModelConfig) -> list[Spec]:
    """The declaration of every parameter."""
    return [spec for module in Transformer.declare(config).values() for spec in module]


def parameter_count(config: ModelConfig) -> int:
    """How many numbers the model learns. Padding does not count."""
    return sum(math.prod(spec.shape) for spec in specs(config))


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    """A training step's FLOPs as llm.c counts them: 6 a parameter, and attention's products.

    A token embedding that is only looked up, and is not also the head, does not count.
    """
    counted = [spec for spec in specs(config) if config.tied_head or spec.name != "wte.weight"]
    padded = sum(math.prod(spec.padded_shape) for spec in counted)
    seen = sum(min(config.window_of(layer) or seq_len, seq_len) for layer in range(config.n_layer))
    return 6 * padded + 6 * config.n_head * config.head_dim * seen
