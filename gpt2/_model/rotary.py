"""The angles of rotary positions, and the ways of scaling them for a longer context.

Each of R pairs in a head turns at its own frequency. Scaling slows the pairs down, so that a longer
text turns them no further than training did. The ways differ in which pairs they leave alone.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._model.architecture import ModelConfig
from gpt2._model.layer_setup import LayerSetup


def plain_frequencies(config: ModelConfig, base: float) -> NDArray[Any]:
    """The angle by which each pair turns from one position to the next."""
    return base ** -(np.arange(config.rotary_pairs) / config.rotary_pairs)


def scaled_frequencies(config: ModelConfig) -> NDArray[Any]:
    frequencies_R = plain_frequencies(config, config.rotary_base)
    if config.rotary_scaling == 1:
        return frequencies_R
    kept_R = _share_kept(config, frequencies_R)
    return np.asarray(frequencies_R * (kept_R + (1 - kept_R) / config.rotary_scaling))


def _share_kept(config: ModelConfig, frequencies_R: NDArray[Any]) -> NDArray[Any]:
    """1 for pairs that turned often over the original context, and 0 for those that did not."""
    R, low, high = config.rotary_pairs, config.rotary_low_turns, config.rotary_high_turns
    turns_R = frequencies_R * config.rotary_original_context / (2 * math.pi)
    if config.rotary_scaling_kind == "linear":  # it slows all pairs alike
        return np.zeros(R)
    if config.rotary_scaling_kind == "llama3":  # it blends by a pair's turns
        return np.asarray(np.interp(turns_R, [low, high], [0, 1]))
    # YaRN blends by a pair's number, between those of the pairs that would make just so many turns.
    first, last = (R * math.log(turns_R[0] / turns, config.rotary_base) for turns in (high, low))
    first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * R - 1)
    return np.asarray(1 - ((np.arange(R) - first) / (last - first or 1e-3)).clip(0, 1))


def rotary_table(setup: LayerSetup, layer: int) -> Array | None:
    """The cosine and sine of the angle by which each of S positions rotates each of R pairs.

    It is None for a layer that does not rotate. Both may be multiplied by a number, which
    multiplies the queries and the keys, and so attention's scores by its square.
    """
    config, dtype = setup.config, np.dtype(setup.backend.full_dtype)
    if not config.rotates(layer):
        return None
    name, frequencies_R, length = "cos_sin", scaled_frequencies(config), config.yarn_magnitude
    if config.window_of(layer) and config.sliding_rotary_base:
        frequencies_R = plain_frequencies(config, config.sliding_rotary_base)
        name, length = "sliding cos_sin", 1
    length *= math.sqrt(config.score_factor)
    S = setup.T if setup.cache is None else setup.cache.window

    def compute() -> NDArray[Any]:
        angles_SR = np.outer(np.arange(S, dtype=dtype), frequencies_R.astype(dtype))
        return np.stack([length * np.cos(angles_SR), length * np.sin(angles_SR)])

    return setup.buffers.constant(name, compute)
