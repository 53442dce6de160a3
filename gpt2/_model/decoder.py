"""The model, run one token at a time against a cache of the earlier tokens' keys and values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import numpy_backend
from gpt2._backend.interface import Array, Kernels
from gpt2._model.model import Model
from gpt2._model.predictions import download_logits, padded_length
from gpt2._model.transformer import Transformer
from gpt2.config import SampleConfig

_FEWEST_IN_ONE_PASS = 4  # a shorter prompt is quicker to feed one token at a time
_FED_OVER_PREFILLED = 2  # a token takes longer if it is fed alone, by at least this factor


@dataclass(frozen=True)
class _NextToken:
    """The cache as one new token in each row uses it."""

    kernels: Kernels
    keys_and_values: dict[str, Array]  # by the name of each attention layer, as (B, H, 2, S, D)
    window: int
    start_1: Array

    def attend(self, name: str, out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array) -> None:
        cache_BH2SD = self.keys_and_values[name]
        self.kernels.attention_decode(out_BTHD[:, 0], cache_BH2SD, qkv_BT3HD[:, 0], self.start_1)


@dataclass(frozen=True)
class _Prefill:
    """The cache as a whole prompt fills some of its rows."""

    kernels: Kernels
    keys_and_values: dict[str, Array]
    rows: slice
    window: int
    start_1: None = None

    def attend(self, name: str, out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array) -> None:
        self.kernels.attention_forward(out_BTHD, lse_BHT, qkv_BT3HD)
        kv_BH2TD = qkv_BT3HD[:, :, -2:].swapaxes(1, 3)
        self.keys_and_values[name][self.rows, :, :, : self.window] = kv_BH2TD


def _draw_from_head(
    kernels: Kernels, network: Transformer, drawn_B: Array, inputs: Array, vocab_size: int
) -> None:
    settings_3, uniforms_B = inputs[:3], inputs[3:]
    for rows in network.head.chunks:
        logits_NV = network.head.logits(network.head.norm.out_NC[rows])
        kernels.draw_tokens(
            drawn_B[rows], logits_NV, uniforms_B[rows], settings_3, vocab_size=vocab_size
        )


class Decoder:
    """Decodes `batch` sequences side by side, each of at most `window` positions."""

    def __init__(self, model: Model, batch: int, window: int) -> None:
        config, kernels = model.config, model.kernels
        if not 0 < window <= config.context:
            raise ValueError(f"a window of {window} does not fit a context of {config.context}")
        self._model, self.batch, self.window = model, batch, window
        shape = batch, config.kv_heads // model.mesh.tensor.size, 2, window, config.head_dim
        keys_and_values = {
            f"h.{layer}.attn": kernels.zeros(shape, model.backend.dtype)
            for layer in model.mesh.layers(config.n_layer)
        }
        self._cache = _NextToken(kernels, keys_and_values, window, kernels.zeros((1,), "int32"))
        self._network = model.for_inference(batch, 1, self._cache)
        self._forward = model.captured(self._network.forward)

        self._seen_BS = np.full((batch, window), -1, np.int32)  # the tokens that the cache holds

        # The settings of a draw lie on the device too, so that one graph serves them all.
        self._drawn_B = kernels.zeros((batch,), "int32")
        self._draw_inputs = kernels.zeros((3 + batch,), model.backend.full_dtype)
        self._draw = model.captured(
            partial(_draw_from_head, kernels, self._network, self._drawn_B, self._draw_inputs)
        )

    def start(self, tokens_BT: NDArray[Any], *, reuse_cache: bool = False) -> None:
        """Begin the sequences with these tokens. `reuse_cache` spares those that it has seen."""
        length = tokens_BT.shape[1]
        if not 0 < length <= self.window:
            raise ValueError(f"{length} tokens do not fit a window of {self.window}")
        cached = self._cached_length(tokens_BT[:, :-1]) if reuse_cache else 0
        if length > _FEWEST_IN_ONE_PASS and length - cached > cached // _FED_OVER_PREFILLED:
            cached = length - 1
            self._seen_BS[...] = -1
            if (tokens_BT == tokens_BT[0]).all():
                self._prefill(slice(None), tokens_BT[0, :cached])
            else:
                for row, tokens_T in enumerate(tokens_BT):
                    self._prefill(slice(row, row + 1), tokens_T[:cached])
            self._seen_BS[:, :cached] = tokens_BT[:, :cached]
        for position in range(cached, length):
            self.feed(tokens_BT[:, position], position)

    def _cached_length(self, tokens_BT: NDArray[Any]) -> int:
        is_same_T = (self._seen_BS[:, : tokens_BT.shape[1]] == tokens_BT).all(0)
        return int(is_same_T.cumprod().sum())

    def _prefill(self, rows: slice, tokens_T: NDArray[Any]) -> None:
        # No token attends to the padding after it, and later tokens overwrite it in the cache.
        length = min(padded_length(len(tokens_T)), self.window)
        cache = _Prefill(self._model.kernels, self._cache.keys_and_values, rows, length)
        network = self._model.for_inference(1, length, cache)
        network.set_tokens(np.resize(tokens_T, (1, length)))
        network.forward()

    def feed(self, tokens_B: NDArray[Any], position: int) -> None:
        """Put one token of each sequence at `position`, after those at earlier positions."""
        if not 0 <= position < self.window:
            raise ValueError(f"position {position} lies outside a window of {self.window}")
        self._seen_BS[:, position:] = -1
        self._network.set_tokens(tokens_B[:, None])
        self._model.kernels.upload(self._cache.start_1, np.array([position], np.int32))
        self._forward()
        self._seen_BS[:, position] = tokens_B

    def logits(self) -> NDArray[Any]:
        """The logits for the token after the last one fed, as (B, vocab_size)."""
        return download_logits(self._model, self._network, self.batch)

    def draw(
        self, uniforms_B: NDArray[Any], config: SampleConfig, vocab_size: int | None = None
    ) -> NDArray[Any]:
        """Each sequence's next id, below `vocab_size`; or -1 where its logits are not finite.

        `kernels_ref/draw.py` says how a number from (0, 1] picks it. Only the ids leave the device.
        """
        model = self._model
        vocab_size = min(vocab_size or model.config.vocab_size, model.config.vocab_size)
        settings_3 = [min(config.temperature, 1e30), min(config.top_k, vocab_size), config.top_p]
        inputs = np.array([*settings_3, *uniforms_B], model.backend.full_dtype)
        if model.mesh.replica.size > 1:  # the ranks' parts of the logits meet on the host
            drawn_B = np.empty(self.batch, np.int32)
            numpy_backend().kernels.draw_tokens(
                drawn_B, self.logits(), inputs[3:], inputs[:3], vocab_size=vocab_size
            )
            return drawn_B
        model.kernels.upload(self._draw_inputs, inputs)
        self._draw(vocab_size)
        return model.kernels.download(self._drawn_B)
