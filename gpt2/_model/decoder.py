"""The model, run one token at a time against a cache of the earlier tokens' keys and values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import numpy_backend
from gpt2._backend.interface import Array, Kernels
from gpt2._model.model import Model
from gpt2._model.predictions import download_logits
from gpt2._model.prefill import prefill
from gpt2._model.transformer import Transformer
from gpt2.config import SampleConfig

_FED_OVER_PREFILLED = 2  # a token takes longer if it is fed alone, by at least this factor


@dataclass(frozen=True)
class _NextToken:
    """The cache as one new token in each of its first rows uses it."""

    kernels: Kernels
    keys_and_values: dict[str, Array]  # by the name of each attention layer, as (B, H, 2, S, D)
    window: int

    def attend(
        self,
        name: str,
        out_BTHD: Array,
        qkv_BT3HD: Array,
        positions_BT: Array,
        sliding_window: int | None,
    ) -> None:
        cache_BH2SD = self.keys_and_values[name][: len(out_BTHD)]
        self.kernels.attention_decode(
            out_BTHD[:, 0], cache_BH2SD, qkv_BT3HD[:, 0], positions_BT.reshape(-1),
            window=sliding_window,
        )  # fmt: skip


def _draw_from_head(
    kernels: Kernels, network: Transformer, drawn_B: Array, inputs: Array, vocab_size: int
) -> None:
    settings_3, uniforms_B = inputs[:3], inputs[3:]
    for rows in network.head.chunks:
        logits_NV = network.head.logits(network.head.norm.out_NC[rows])
        kernels.draw_tokens(
            drawn_B[rows], logits_NV, uniforms_B[rows], settings_3, vocab_size=vocab_size
        )


class _Layers:
    """The layers for one token in each of `size` rows, and their graphs."""

    def __init__(self, model: Model, cache: _NextToken, size: int) -> None:
        self.size, kernels = size, model.kernels
        self.network = model.for_inference(size, 1, cache)
        self.forward = model.captured(self.network.forward)
        # The settings of a draw lie on the device too, so that one graph serves them all.
        self.drawn_B = kernels.zeros((size,), "int32")
        self.draw_inputs = kernels.zeros((3 + size,), model.backend.full_dtype)
        self.draw = model.captured(
            partial(_draw_from_head, kernels, self.network, self.drawn_B, self.draw_inputs)
        )


class Decoder:
    """Decodes up to `batch` sequences side by side, each of at most `window` positions.

    The sequences may differ in length. Those that are being decoded lie in the cache's first rows.
    """

    def __init__(self, model: Model, batch: int, window: int) -> None:
        config, kernels = model.config, model.kernels
        if not 0 < window <= config.context:
            raise ValueError(f"a window of {window} does not fit a context of {config.context}")
        self.model, self.batch, self.window = model, batch, window
        shape = batch, config.kv_heads // model.mesh.tensor.size, 2, window, config.head_dim
        keys_and_values = {
            f"h.{layer}.attn": kernels.zeros(shape, model.backend.dtype)
            for layer in model.mesh.layers(config.n_layer)
        }
        self._cache = _NextToken(kernels, keys_and_values, window)
        self._seen_BS = np.full((batch, window), -1, np.int32)  # the tokens that the cache holds
        self._layers, self._rows = _Layers(model, self._cache, batch), batch
        self._layers_by_size = {batch: self._layers}

    def start(self, prompts: Sequence[Sequence[int]], *, reuse_cache: bool = False) -> None:
        """Begin a sequence with each prompt. `reuse_cache` spares one prompt its known start."""
        if not all(0 < len(prompt) <= self.window for prompt in prompts):
            raise ValueError(f"a prompt does not fit a window of {self.window}")
        if reuse_cache:
            (prompt,) = prompts
            cached = int((self._seen_BS[0, : len(prompt) - 1] == prompt[:-1]).cumprod().sum())
            if len(prompt) - cached <= cached // _FED_OVER_PREFILLED:
                for position in range(cached, len(prompt)):
                    self.feed([prompt[position]], position)
                return
        self.fill({row: prompt[:-1] for row, prompt in enumerate(prompts)})
        self.feed([prompt[-1] for prompt in prompts], [len(prompt) - 1 for prompt in prompts])

    def fill(self, tokens_by_row: Mapping[int, Sequence[int]]) -> None:
        """Overwrite these rows of the cache with the keys and values of these tokens."""
        self._seen_BS[list(tokens_by_row)] = -1
        prefill(self.model, self._cache.keys_and_values, self.window, tokens_by_row)
        for row, tokens in tokens_by_row.items():
            self._seen_BS[row, : len(tokens)] = tokens

    def move(self, source: int, target: int) -> None:
        """Move a sequence to another row, in place of one that has ended."""
        length = np.count_nonzero(self._seen_BS[source] >= 0)
        for cache_BH2SD in self._cache.keys_and_values.values():
            cache_BH2SD[target, :, :, :length] = cache_BH2SD[source, :, :, :length]
        self._seen_BS[target] = self._seen_BS[source]

    def _layers_for(self, rows: int) -> _Layers:
        """A CPU pays for each row. A GPU pays for each size's graph, so it keeps a few sizes."""
        size = rows
        if not self.model.backend.is_on_host:
            size = min(1 << (rows - 1).bit_length(), self.batch)
        elif size not in self._layers_by_size:
            self._layers_by_size.clear()
        if size not in self._layers_by_size:
            self._layers_by_size[size] = _Layers(self.model, self._cache, size)
        return self._layers_by_size[size]

    def feed(self, tokens_B: Sequence[int], positions_B: Sequence[int] | int) -> None:
        """Put one token into each of the first rows, after those at earlier positions."""
        self._rows = rows = len(tokens_B)
        self._layers = self._layers_for(rows)
        size = self._layers.size

        tokens_B1, positions_B1 = np.zeros((2, size, 1), np.int32)  # any other rows are padding
        tokens_B1[:rows, 0], positions_B1[:rows, 0] = tokens_B, positions_B
        if positions_B1.min() < 0 or positions_B1.max() >= self.window:
            raise ValueError(f"position {positions_B} lies outside a window of {self.window}")
        self._seen_BS[:size][np.arange(self.window) >= positions_B1] = -1
        self._layers.network.set_tokens(tokens_B1, positions_B1)
        self._layers.forward()
        self._seen_BS[np.arange(rows), positions_B] = tokens_B

    def logits(self) -> NDArray[Any]:
        """The logits for the token after the last one fed, as (rows, vocab_size)."""
        return download_logits(self.model, self._layers.network, self._layers.size)[: self._rows]

    def draw(
        self, uniforms_B: NDArray[Any], config: SampleConfig, vocab_size: int | None = None
    ) -> NDArray[Any]:
        """Each sequence's next id, below `vocab_size`; or -1 where its logits are not finite.

        `kernels_ref/draw.py` says how a number from (0, 1] picks it.
        """
        model, layers = self.model, self._layers
        vocab_size = min(vocab_size or model.config.vocab_size, model.config.vocab_size)
        inputs = np.ones(3 + layers.size, model.backend.full_dtype)
        inputs[:3] = min(config.temperature, 1e30), min(config.top_k, vocab_size), config.top_p
        inputs[3 : 3 + self._rows] = uniforms_B
        if model.mesh.replica.size == 1 and config.repetition_penalty == 1:
            model.kernels.upload(layers.draw_inputs, inputs)
            layers.draw(vocab_size)
            return model.kernels.download(layers.drawn_B)[: self._rows]

        # The ranks' parts of the logits meet on the host, and the penalty is applied there.
        logits_BV, drawn_B = self.logits(), np.empty(self._rows, np.int32)
        for logits_V, seen_S in zip(logits_BV, self._seen_BS, strict=False):
            _penalise(logits_V, seen_S[seen_S >= 0], config.repetition_penalty)
        numpy_backend().kernels.draw_tokens(
            drawn_B, logits_BV, inputs[3:], inputs[:3], vocab_size=vocab_size
        )
        return drawn_B


def _penalise(logits_V: NDArray[Any], seen: NDArray[Any], penalty: float) -> None:
    """Lower the logit of each token that has been seen, once, as CTRL and transformers do."""
    logits = logits_V[seen]
    logits_V[seen] = np.where(logits < 0, logits * penalty, logits / penalty)
