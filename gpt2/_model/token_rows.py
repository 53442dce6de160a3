"""LoRA's changes to the rows of single tokens, in the frozen embedding and the frozen head.

An adapter inside the blocks cannot tell two tokens apart whose rows are the same, as those of
tokens that were never trained are. So each of K such tokens gets a row of its own, which starts at
zero, is trained, and is added to its frozen row.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import Embedding, Stream


class EmbeddingWithRows(Embedding):
    """out = embedding(tokens) + rows[tokens], where most tokens have no row."""

    def __init__(self, setup: LayerSetup, tokens: tuple[int, ...]) -> None:
        super().__init__(setup)
        self.rows = setup.parameters["wte.lora_rows"]
        self.row_of_token_V = np.full(setup.config.vocab_size, -1, np.int32)  # -1 embeds as zeros
        self.row_of_token_V[list(tokens)] = range(len(tokens))
        self.rows_BT = setup.buffers.token_ids(setup.B, setup.T)
        self.frozen_NC = setup.buffers.scratch("normed", setup.N, setup.config.n_embd)
        self.added_NC = setup.buffers.scratch("branch", setup.N, setup.config.n_embd)

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None:
        super().set_tokens(tokens_BT)
        self.kernels.upload(self.rows_BT, self.row_of_token_V[tokens_BT])

    def forward(self, out_NC: Array) -> Stream:
        super().forward(self.frozen_NC)
        self.kernels.embedding_forward(self.added_NC, self.rows_BT, self.rows.value, None)
        self.end.forward(self.frozen_NC, self.added_NC).add_into(out_NC, self.kernels)
        return Stream(out_NC)

    def backward(self, dout_NC: Array, accumulate: bool) -> None:
        dout_NC = self.end.backward(dout_NC, accumulate)
        accumulates = accumulate or self.follows_tied_head
        self._add_to_rows(self.rows.grad, self.rows_BT, dout_NC, accumulates)


class HeadRows:
    """logits[:, tokens] += x @ rows.T. The head's linear layer calls it as it would `Adapters`."""

    def __init__(
        self, name: str, setup: LayerSetup, tokens: tuple[int, ...], own_ids: range, N: int
    ) -> None:
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.rows = setup.parameters[f"{name}.lora_rows"]
        self.logits_NK = setup.buffers.scratch(
            "row logits", N, len(tokens), float32=not setup.trains
        )

        # For each run of consecutive ids on this rank: its rows, and its columns of the logits.
        self.runs = []
        own = [(row, token - own_ids.start) for row, token in enumerate(tokens) if token in own_ids]
        for _, pairs in itertools.groupby(own, lambda pair: pair[1] - pair[0]):
            rows, columns = zip(*pairs, strict=True)
            self.runs.append((slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))

    def project_down(self, x: Array) -> None:
        self.kernels.linear_forward(self.logits_NK[: len(x)], x, self.rows.value)

    def forward(self, out: Array, x: Array) -> None:
        self.project_down(x)
        for rows, columns in self.runs:
            out[:, columns] += self.logits_NK[: len(x), rows]

    def backward_input(self, dx: Array, dout: Array) -> None:
        """dx += dout[:, tokens] @ rows"""
        dlogits_NK = self.logits_NK[: len(dx)]
        self.kernels.clear(dlogits_NK)
        for rows, columns in self.runs:
            dlogits_NK[:, rows] = dout[:, columns]
        self.kernels.linear_add(dx, dlogits_NK, self.rows.value.T)

    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None:
        """drows = dout[:, tokens].T @ x. Call it after `backward_input`."""
        dlogits_NK = self.logits_NK[: len(x)]
        self.ranks.sum(dlogits_NK)  # each tensor-parallel rank has had its own tokens' only
        self.kernels.linear_backward_weight(self.rows.grad, dlogits_NK, x, accumulate=accumulate)
