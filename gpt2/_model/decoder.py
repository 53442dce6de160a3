"""The model as it writes text.

The prompts fill a cache of keys and values, several of them in one pass. Then each new token goes
through the layers alone, and attends to that cache.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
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

_FED_OVER_PREFILLED = 2  # a token takes longer if it is fed alone, by at least this factor
_PASS_TOKENS = 2048  # the most that attention sees in a pass, unless one prompt is longer

_Prompt = tuple[slice, list[int]]  # some rows of the cache, and the tokens that all of them get


@dataclass(frozen=True)
class _NextToken:
    """The KV cache while decoding, when each of its first rows gets one new token."""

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
        """Begin a sequence with each prompt. `reuse_cache` skips a lone prompt's cached prefix."""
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
        prompts: list[_Prompt] = []  # neighbouring rows with the same tokens share one
        for row, tokens in tokens_by_row.items():
            if prompts and prompts[-1][0].stop == row and prompts[-1][1] == list(tokens):
                prompts[-1] = slice(prompts[-1][0].start, row + 1), list(tokens)
            elif len(tokens):
                prompts.append((slice(row, row + 1), list(tokens)))
        while prompts:
            totals = itertools.accumulate(len(tokens) for _, tokens in prompts)
            count = max(sum(total <= _PASS_TOKENS for total in totals), 1)
            _Pass(self.model, self._cache.keys_and_values, self.window, prompts[:count]).run()
            del prompts[:count]
        for row, tokens in tokens_by_row.items():
            self._seen_BS[row, : len(tokens)] = tokens

    def move(self, source: int, target: int) -> None:
        """Move a sequence to another row, in place of one that has ended."""
        length = np.count_nonzero(self._seen_BS[source] >= 0)
        for cache_BH2SD in self._cache.keys_and_values.values():
            cache_BH2SD[target, :, :, :length] = cache_BH2SD[source, :, :, :length]
        self._seen_BS[target] = self._seen_BS[source]

    def _layers_for(self, rows: int) -> _Layers:
        """The layers that decode this many rows at once.

        A CPU pays for each row. A GPU pays for each size's graph, so it keeps a few sizes.
        """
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
        return download_logits(self.model, self._layers.network)[: self._rows]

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
        if model.mesh.replica.size == 1 and config.repetition_penalty == 1 and not config.min_p:
            model.kernels.upload(layers.draw_inputs, inputs)
            layers.draw(vocab_size)
            return model.kernels.download(layers.drawn_B)[: self._rows]

        # The ranks' parts of the logits meet on the host, and the rarer settings apply there.
        logits_BV, drawn_B = self.logits(), np.empty(self._rows, np.int32)
        for row in range(self._rows):
            logits_V, seen_S, settings_3 = logits_BV[row], self._seen_BS[row], inputs[:3].copy()
            _penalise(logits_V, seen_S[seen_S >= 0], config.repetition_penalty)
            if config.min_p and config.temperature:
                settings_3[1:] = _count_kept(logits_V[:vocab_size], config), 1
            own = slice(row, row + 1)
            numpy_backend().kernels.draw_tokens(
                drawn_B[own], logits_BV[own], inputs[3:][own], settings_3, vocab_size=vocab_size
            )
        return drawn_B


def _count_kept(logits_V: NDArray[Any], config: SampleConfig) -> int:
    """How many tokens top-k, top-p and min-p leave, in that order, as in transformers."""
    logits_K = np.sort(logits_V.astype(np.float64))[::-1][: config.top_k or None]
    with np.errstate(all="ignore"):  # the draw itself reports logits that are not finite
        weights_K = np.exp((logits_K - logits_K[0]) / config.temperature)
    in_nucleus_K = weights_K.cumsum() - weights_K < config.top_p * weights_K.sum()
    return int(np.count_nonzero(in_nucleus_K & (weights_K >= config.min_p)))


def _penalise(logits_V: NDArray[Any], seen: NDArray[Any], penalty: float) -> None:
    """Lower the logit of each token that has been seen, once, as CTRL and transformers do."""
    logits = logits_V[seen]
    logits_V[seen] = np.where(logits < 0, logits * penalty, logits / penalty)


class _Pass:
    """One forward pass over some prompts. To the layers, it is the `Cache`.

    Prompts often start alike, as with a system message. The linear layers, which take nearly all of
    the time, see that shared start once, followed by the rest of each prompt. Attention needs the
    prompts whole, so a lookup copies the start in front of each, and packs them as in fine-tuning.

    N counts the tokens that the linear layers see, and M those that attention sees.
    """

    def __init__(
        self, model: Model, keys_and_values: dict[str, Array], window: int, prompts: list[_Prompt]
    ) -> None:
        self._model, self._keys_and_values, self.window = model, keys_and_values, window
        shared = list(os.path.commonprefix([tokens for _, tokens in prompts]))  # noqa: RUF071
        self._tokens = list(shared)
        sources: list[int] = []  # for each of the M tokens, which of the N it is
        positions: list[int] = []
        self._spans = []
        for rows, tokens in prompts:
            rest = tokens[len(shared) :]
            self._spans.append((rows, slice(len(sources), len(sources) + len(tokens))))
            sources += [*range(len(shared)), *range(len(self._tokens), len(self._tokens + rest))]
            positions += range(len(tokens))
            self._tokens += rest
        places = np.unique(sources, return_index=True)[1].tolist()  # the reverse of `sources`
        self._positions = [positions[place] for place in places]

        self._sources_1M = model.backend.copy_of(self._padded(sources, -1)[None], "int32")
        self._positions_1M = model.backend.copy_of(self._padded(positions, 0)[None], "int32")
        self._places_1N = model.backend.copy_of(self._padded(places, -1)[None], "int32")
        config, zeros, dtype = model.config, model.kernels.zeros, model.backend.dtype
        M, G, D = self._sources_1M.shape[1], config.queries_per_key, config.head_dim
        H = config.kv_heads // model.mesh.tensor.size
        self._qkv_1M3HD = zeros((1, M, G + 2, H, D), dtype)
        self._out_1MHD = zeros((1, M, H * G, D), dtype)
        self._lse_1HM = zeros((1, H * G, M), model.backend.full_dtype)

    def _padded(self, values: Sequence[int], filler: int) -> NDArray[Any]:
        """Pad the values to one of a few lengths on a GPU, which compiles kernels for each."""
        missing = 0 if self._model.backend.is_on_host else padded_length(len(values)) - len(values)
        return np.array([*values, *[filler] * missing], np.int32)

    def run(self) -> None:
        """Run the forward pass that fills the cache.

        Each token is a row of the batch, since together they may be longer than the context.
        """
        tokens_N, positions_N = self._padded(self._tokens, 0), self._padded(self._positions, 0)
        network = self._model.for_inference(len(tokens_N), 1, self)
        network.set_tokens(tokens_N[:, None], positions_N[:, None])
        network.forward()

    def attend(
        self,
        name: str,
        out_BTHD: Array,
        qkv_BT3HD: Array,
        positions_BT: Array,
        sliding_window: int | None,
    ) -> None:
        kernels, N, M = self._model.kernels, len(out_BTHD), self._sources_1M.shape[1]
        qkv_MX, out_MX = self._qkv_1M3HD.reshape(M, -1), self._out_1MHD.reshape(M, -1)
        kernels.embedding_forward(qkv_MX, self._sources_1M, qkv_BT3HD.reshape(N, -1), None)
        kernels.attention_forward(
            self._out_1MHD, self._lse_1HM, self._qkv_1M3HD,
            positions_BT=self._positions_1M, window=sliding_window,
        )  # fmt: skip
        kernels.embedding_forward(out_BTHD.reshape(N, -1), self._places_1N, out_MX, None)
        for rows, span in self._spans:
            kv_1H2TD = self._qkv_1M3HD[:, span, -2:].swapaxes(1, 3)
            self._keys_and_values[name][rows, :, :, : span.stop - span.start] = kv_1H2TD
