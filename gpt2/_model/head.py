"""The end of the model: the final norm, each token's logit, and the loss."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import IGNORED
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import Linear, Norm, Stream, own_token_ids
from gpt2._model.parameters import Parameter

# All logits at once would be the largest activation by far, so they exist for one chunk of rows at
# a time. Each further chunk costs a pass over the head's fp32 gradient, so chunks are large: 8,192
# rows of GPT-2's vocabulary in bf16 take 0.8 GB.
_CHUNK_BYTES = 8192 * 50304 * 2


class Head:
    def __init__(self, setup: LayerSetup) -> None:
        config, buffers = setup.config, setup.buffers
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.parameters = setup.parameters
        N, C = setup.N, config.n_embd
        self.norm = Norm("ln_f", setup, buffers.activation("head input", "checkpoint", N, C))
        self.linear = Linear("wte" if config.tied_head else "lm_head", setup)
        self.own_ids = own_token_ids(config, self.ranks)

        # Scores and samples come from fp32 logits. In training, logits become their own gradient,
        # which products read, so they have the model's type.
        is_exact = buffers.recompute is None
        itemsize = max(setup.backend.itemsize, 4) if is_exact else setup.backend.itemsize
        row_bytes = config.padded_vocab_size // self.ranks.size * itemsize
        self.chunks = _even_chunks(N, most_rows=_CHUNK_BYTES // max(row_bytes, 1))
        chunk_rows, V = self.chunks[0].stop, len(self.linear.weight.value)
        self.targets_N = buffers.token_ids(N)
        self.logits_NV = buffers.scratch("logits", chunk_rows, V, float32=is_exact)
        self.losses_N = buffers.scratch("losses", N, float32=True)
        self.statistics = buffers.scratch(
            "statistics", self.ranks.size * chunk_rows * 3, float32=True
        )
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)
        self._scored = None if is_exact else _ScoredTokens(setup)

    @property
    def rows_computed(self) -> int:
        """Of the batch's N tokens, how many the loss is computed for."""
        return len(self.targets_N) if self._scored is None else self._scored.count

    def set_targets(self, targets_BT: NDArray[Any]) -> None:
        """Upload the ids, counted from this rank's first. A negative one is not scored."""
        targets_N = targets_BT.astype(np.int32).ravel()
        if self._scored is not None:
            targets_N = self._scored.choose(targets_N)
        self.kernels.upload(self.targets_N, targets_N - self.own_ids.start)

    def forward(self, stream: Stream) -> None:
        """Apply the final norm. The methods below go on from its output."""
        self.parameters.wait_for("wte", "ln_f", "lm_head")
        self.norm.forward(stream)

    def logits(self, rows: slice) -> Array:
        """One chunk's logits, with the vocabulary's padding. The next call overwrites them.

        In 16 bits each row is less its mean, which softmax ignores: see `centring.py`.
        """
        logits_NV = self.logits_NV[: rows.stop - rows.start]
        self.linear.forward(logits_NV, self.norm.out_NC[rows])
        return logits_NV

    def losses(self) -> Array:
        """Each token's cross-entropy loss."""
        normed_NC, losses_N, chunks = self._inputs()
        for rows in chunks:
            logits_NV = self.logits_NV[: rows.stop - rows.start]
            self.linear.forward(logits_NV, normed_NC[rows])
            self._cross_entropy(losses_N[rows], logits_NV, rows, dloss_1=None)
        if (scored := self._skipping()) is not None:
            scored.put_back(self.losses_N[:, None], losses_N[:, None])
        return self.losses_N

    def losses_and_backward(
        self, dstream_NC: Array, dloss_1: Array, added_bias: Parameter | None, accumulate: bool
    ) -> Array:
        """Each token's loss. Overwrites `dstream_NC` with the gradient of `dloss` times their sum.

        The two go together because a chunk's logits are gone once the next chunk begins.
        """
        weight, scored = self.linear.weight, self._skipping()
        normed_NC, losses_N, chunks = self._inputs()
        dnormed_NC = (
            self.dnormed_NC if scored is None else dstream_NC
        )  # which is free until the end
        for index, rows in enumerate(chunks):
            logits_NV, adds = self.logits_NV[: rows.stop - rows.start], accumulate or index > 0
            if self.ranks.size == 1 and weight.grad is not None:
                # One call does the four steps below, and may fuse some.
                self.kernels.linear_cross_entropy(
                    losses_N[rows], dnormed_NC[rows], weight.grad, logits_NV, normed_NC[rows],
                    weight.value, self.targets_N[rows], dloss_1,
                    vocab_size=len(self.own_ids), accumulate=adds,
                )  # fmt: skip
            else:
                self.linear.forward(logits_NV, normed_NC[rows])
                self._cross_entropy(losses_N[rows], logits_NV, rows, dloss_1)
                dlogits_NV = logits_NV  # the kernel has replaced the logits with their gradient
                self.linear.backward_input(dnormed_NC[rows], dlogits_NV)
                self.linear.backward_weight(dlogits_NV, normed_NC[rows], adds)
        if scored is not None:
            scored.put_back(self.losses_N[:, None], losses_N[:, None])
            scored.put_back(self.dnormed_NC, dnormed_NC)
        self.ranks.sum(self.dnormed_NC)
        self.norm.backward(
            dstream_NC,
            self.dnormed_NC,
            added_bias,
            accumulate,
            need_output=False,
            add_to_stream=False,
        )
        return self.losses_N

    def _skipping(self) -> "_ScoredTokens | None":
        return self._scored if self.rows_computed < len(self.targets_N) else None

    def _inputs(self) -> tuple[Array, Array, list[slice]]:
        """The rows that the loss is computed for, where their losses go, and their chunks."""
        if (scored := self._skipping()) is None:
            return self.norm.out_NC, self.losses_N, self.chunks
        chunks = [slice(rows.start, min(rows.stop, scored.count)) for rows in self.chunks]
        chunks = [rows for rows in chunks if rows.start < rows.stop]
        return scored.gather(self.norm.out_NC), scored.losses_N, chunks

    def _cross_entropy(
        self, losses_N: Array, logits_NV: Array, rows: slice, dloss_1: Array | None
    ) -> None:
        targets_N, V = self.targets_N[rows], len(self.own_ids)
        if self.ranks.size == 1:
            self.kernels.cross_entropy(
                losses_N, logits_NV, targets_N, vocab_size=V, loss_scale_1=dloss_1
            )
        else:
            statistics_PN3 = self.softmax_statistics(logits_NV, rows)
            self.kernels.split_cross_entropy(
                losses_N, logits_NV, targets_N, statistics_PN3, vocab_size=V, loss_scale_1=dloss_1
            )

    def softmax_statistics(self, logits_NV: Array, rows: slice) -> Array:
        """From each of the P ranks: a row's largest logit, sum of exps, and target's logit."""
        P, N = self.ranks.size, len(logits_NV)
        statistics_PN3 = self.statistics[: P * N * 3].reshape(P, N, 3)
        self.kernels.logit_statistics(
            statistics_PN3[self.ranks.rank], logits_NV, self.targets_N[rows],
            vocab_size=len(self.own_ids),
        )  # fmt: skip
        self.ranks.gather(statistics_PN3)
        return statistics_PN3


class _ScoredTokens:
    """Moves the scored tokens together, so that the head can leave out the prompts and the padding.

    Both ways are lookups, as in an embedding, where a negative index gives zeros. `count` takes one
    of a few values, because a GPU records a graph for each.
    """

    def __init__(self, setup: LayerSetup) -> None:
        self.kernels, buffers, N = setup.backend.kernels, setup.buffers, setup.N
        self.count, self._unit = N, math.ceil(N / 16)
        self._sources_1N, self._places_1N = buffers.token_ids(1, N), buffers.token_ids(1, N)
        self.normed_NC = buffers.scratch("dhidden", N, setup.config.n_embd)
        self.losses_N = buffers.scratch("scored losses", N, float32=True)

    def choose(self, targets_N: NDArray[Any]) -> NDArray[Any]:
        """Returns the targets in the order in which the head will meet them."""
        N, scored = len(targets_N), np.flatnonzero(targets_N != IGNORED)
        self.count = max(math.ceil(len(scored) / self._unit), 1) * self._unit
        if self.count > N * 7 // 8:  # moving them would cost more than it saves
            self.count = N
            return targets_N
        sources_N, places_N = np.full((2, N), -1, np.int32)
        sources_N[: len(scored)], places_N[scored] = scored, np.arange(len(scored))
        self.kernels.upload(self._sources_1N, sources_N[None])
        self.kernels.upload(self._places_1N, places_N[None])
        return np.where(sources_N < 0, IGNORED, targets_N[sources_N]).astype(np.int32)

    def gather(self, normed_NC: Array) -> Array:
        sources, picked = self._sources_1N[:, : self.count], self.normed_NC[: self.count]
        self.kernels.embedding_forward(picked, sources, normed_NC, None)
        return picked

    def put_back(self, out_NC: Array, picked_NC: Array) -> None:
        self.kernels.embedding_forward(out_NC, self._places_1N, picked_NC[: self.count], None)


def _even_chunks(rows: int, most_rows: int) -> list[slice]:
    """The fewest chunks of at most about `most_rows`. All but the last are a multiple of 128."""
    count = math.ceil(rows / max(most_rows // 128 * 128, 128))
    size = math.ceil(rows / (count * 128)) * 128
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
