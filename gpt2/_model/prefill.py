"""Filling the cache of keys and values from whole prompts, several of them in one forward pass.

Prompts often start alike, as with a system message. The linear layers, which take nearly all of
the time, see that shared start once, followed by the rest of each prompt. Attention needs the
prompts whole, so a lookup copies the start in front of each, and packs them as in fine-tuning.

N counts the tokens that the linear layers see, and M those that attention sees.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._model.model import Model
from gpt2._model.predictions import padded_length

_PASS_TOKENS = 2048  # the most that attention sees in a pass, unless one prompt is longer

_Prompt = tuple[slice, list[int]]  # some rows of the cache, and the tokens that all of them get


def prefill(
    model: Model,
    keys_and_values: dict[str, Array],
    window: int,
    tokens_by_row: Mapping[int, Sequence[int]],
) -> None:
    """Write the keys and values of each row's tokens at the start of that row of the cache."""
    prompts: list[_Prompt] = []
    for row, tokens in tokens_by_row.items():
        if prompts and prompts[-1][0].stop == row and prompts[-1][1] == list(tokens):
            prompts[-1] = slice(prompts[-1][0].start, row + 1), list(tokens)
        elif len(tokens):
            prompts.append((slice(row, row + 1), list(tokens)))
    while prompts:
        totals = itertools.accumulate(len(tokens) for _, tokens in prompts)
        count = max(sum(total <= _PASS_TOKENS for total in totals), 1)
        _Pass(model, keys_and_values, window, prompts[:count]).run()
        del prompts[:count]


class _Pass:
    """One forward pass over some prompts. To the layers, it is the `Cache`."""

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

        self._sources_1M = self._on_device(self._padded(sources, -1))
        self._positions_1M = self._on_device(self._padded(positions, 0))
        self._places_1N = self._on_device(self._padded(places, -1))
        config, zeros, dtype = model.config, model.kernels.zeros, model.backend.dtype
        M, G, D = self._sources_1M.shape[1], config.queries_per_key, config.head_dim
        H = config.kv_heads // model.mesh.tensor.size
        self._qkv_1M3HD = zeros((1, M, G + 2, H, D), dtype)
        self._out_1MHD = zeros((1, M, H * G, D), dtype)
        self._lse_1HM = zeros((1, H * G, M), model.backend.full_dtype)

    def _padded(self, values: Sequence[int], filler: int) -> NDArray[Any]:
        """A GPU compiles kernels for each length, so it gets only a few lengths."""
        missing = 0 if self._model.backend.is_on_host else padded_length(len(values)) - len(values)
        return np.array([*values, *[filler] * missing], np.int32)

    def _on_device(self, values: NDArray[Any]) -> Array:
        array = self._model.kernels.zeros((1, len(values)), "int32")
        self._model.kernels.upload(array, values[None])
        return array

    def run(self) -> None:
        """Each token is a row of the batch, since together they may be longer than the context."""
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
