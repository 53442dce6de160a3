"""The end of the model: the final norm, each token's logits, and the cross-entropy loss."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import IGNORED
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import Linear, Norm, Stream, own_token_ids
from gpt2._model.token_rows import HeadRows

# All logits at once would be the largest activation by far, so they exist for one chunk of rows at
# a time. Each further chunk costs a pass over the head's fp32 gradient, so chunks are large: 8,192
# rows of GPT-2's vocabulary in bf16 take 0.8 GB.
_CHUNK_BYTES = 8192 * 50304 * 2
_SKIPPING_STEPS = 16  # a skipping head has only so many sizes, since a GPU records a graph for each


class Head:
    """losses = cross_entropy(linear(norm(stream)), targets)"""

    def __init__(self, setup: LayerSetup) -> None:
        config, buffers = setup.config, setup.buffers
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.parameters, self._backend = setup.parameters, setup.backend
        N, C, self._logits_scaling = setup.N, config.n_embd, config.logits_scaling
        self.norm = Norm("ln_f", setup, buffers.activation("head input", "checkpoint", N, C))
        name = "wte" if config.tied_head else "lm_head"
        self.linear = Linear(name, setup)
        self.own_ids = own_token_ids(config, self.ranks)
        self.rows_computed = N  # how many of the batch's tokens the loss is computed for

        # Scores and samples come from fp32 logits. In training, the logits are overwritten with
        # their gradient, which goes into matrix products, so they have the model's type.
        in_fp32 = not setup.trains
        itemsize = max(setup.backend.itemsize, 4) if in_fp32 else setup.backend.itemsize
        row_bytes = config.padded_vocab_size // self.ranks.size * itemsize
        self.chunk_rows = _even_chunk_rows(N, most_rows=_CHUNK_BYTES // max(row_bytes, 1))
        V, P = len(self.linear.weight.value), self.ranks.size
        self.targets_N = buffers.token_ids(N)
        self._weights_N = buffers.scratch("weights", N, float32=True)
        self.is_weighted = False
        self.logits_NV = buffers.scratch("logits", self.chunk_rows, V, float32=in_fp32)
        self.losses_N = buffers.scratch("losses", N, float32=True)
        self.statistics = buffers.scratch("statistics", P * self.chunk_rows * 3, float32=True)
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)
        if tokens := setup.additions.trained_tokens:
            self.linear.adapters = HeadRows(name, setup, tokens, self.own_ids, self.chunk_rows)

    @property
    def chunks(self) -> list[slice]:
        N, size = self.rows_computed, self.chunk_rows
        return [slice(start, min(start + size, N)) for start in range(0, N, size)]

    def set_targets(self, targets_BT: NDArray[Any]) -> None:
        """Upload the target ids, counted from this rank's first. A negative one is not scored."""
        targets_N = targets_BT.astype(np.int32).ravel()
        self.kernels.upload(self.targets_N, targets_N - self.own_ids.start)

    def set_weights(self, weights_BT: NDArray[Any] | None) -> None:
        """Upload what each target's loss is multiplied by. Call it after `set_targets`."""
        self.is_weighted = weights_BT is not None
        if weights_BT is not None:
            self.kernels.upload(
                self._weights_N, weights_BT.astype(self._backend.full_dtype).ravel()
            )

    def _weights_of(self, rows: slice) -> Array | None:
        return self._weights_N[rows] if self.is_weighted else None

    def forward(self, stream: Stream) -> None:
        """Apply the final norm. `logits` and the losses read its output, `norm.out_NC`."""
        self.parameters.wait_for("wte", "ln_f", "lm_head")
        self._scale(self.norm.forward(stream))

    def _scale(self, x_NC: Array) -> None:
        """Granite divides its logits by a constant. Their far smaller input can take that."""
        if self._logits_scaling != 1:
            x_NC *= 1 / self._logits_scaling

    def logits(self, normed_NC: Array) -> Array:
        """The logits of one chunk, with the vocabulary's padding. The next call overwrites them."""
        logits_NV = self.logits_NV[: len(normed_NC)]
        self.linear.forward(logits_NV, normed_NC)
        return logits_NV

    def losses(self) -> Array:
        """Each token's loss, where no backward pass follows."""
        self.classify(self.losses_N, self.norm.out_NC)
        return self.losses_N

    def losses_and_backward(self, dstream_NC: Array, dloss_1: Array, accumulate: bool) -> Array:
        """Each token's loss. Overwrites `dstream_NC` with the gradient of `dloss` times their sum.

        The two go together because a chunk's logits are gone once the next chunk begins.
        """
        self.classify_and_backward(
            self.losses_N, self.dnormed_NC, self.norm.out_NC, dloss_1, accumulate
        )
        self.norm_backward(dstream_NC, accumulate)
        return self.losses_N

    def norm_backward(self, dstream_NC: Array, accumulate: bool) -> None:
        self.ranks.sum(self.dnormed_NC)
        self._scale(self.dnormed_NC)
        self.norm.backward(
            dstream_NC, self.dnormed_NC, accumulate, need_output=False, add_to_stream=False
        )

    def classify(self, losses_N: Array, normed_NC: Array) -> None:
        """From the norm's output to the losses, one chunk at a time."""
        for rows in self.chunks:
            self._cross_entropy(losses_N[rows], self.logits(normed_NC[rows]), rows, dloss_1=None)

    def classify_and_backward(
        self, losses_N: Array, dnormed_NC: Array, normed_NC: Array, dloss_1: Array, accumulate: bool
    ) -> None:
        """Compute the losses, and the gradients of the norm's output and of the weight."""
        weight, backend = self.linear.weight, self._backend
        is_fused = self.ranks.size == 1 and backend.head_backward == backend.products
        for index, rows in enumerate(self.chunks):
            adds = accumulate or index > 0
            if is_fused and weight.grad is not None:
                # One call does the four steps below, and may fuse some.
                self.kernels.linear_cross_entropy(
                    losses_N[rows], dnormed_NC[rows], weight.grad,
                    self.logits_NV[: rows.stop - rows.start], normed_NC[rows], weight.value,
                    self.targets_N[rows], dloss_1, vocab_size=len(self.own_ids), accumulate=adds,
                    weights_N=self._weights_of(rows),
                )  # fmt: skip
            else:
                logits_NV = self.logits(normed_NC[rows])
                self._cross_entropy(losses_N[rows], logits_NV, rows, dloss_1)
                dlogits_NV = logits_NV  # the kernel has replaced the logits with their gradient
                self.backward(dnormed_NC[rows], dlogits_NV, normed_NC[rows], adds)

    def backward(
        self, dnormed_NC: Array, dlogits_NV: Array, normed_NC: Array, accumulate: bool
    ) -> None:
        """Go back from one chunk's logits. Most of their gradients would round to 0 in 8 bits."""
        with self._backend.rounding(self._backend.head_backward):
            self.linear.backward_input(dnormed_NC, dlogits_NV)
            self.linear.backward_weight(dlogits_NV, normed_NC, accumulate)

    def _cross_entropy(
        self, losses_N: Array, logits_NV: Array, rows: slice, dloss_1: Array | None
    ) -> None:
        targets_N, V, weights_N = self.targets_N[rows], len(self.own_ids), self._weights_of(rows)
        if self.ranks.size == 1:
            self.kernels.cross_entropy(
                losses_N, logits_NV, targets_N,
                vocab_size=V, loss_scale_1=dloss_1, weights_N=weights_N,
            )  # fmt: skip
        else:  # each tensor-parallel rank has the logits of a part of the vocabulary
            statistics_PN3 = self.softmax_statistics(logits_NV, rows)
            self.kernels.split_cross_entropy(
                losses_N, logits_NV, targets_N, statistics_PN3,
                vocab_size=V, loss_scale_1=dloss_1, weights_N=weights_N,
            )  # fmt: skip

    def softmax_statistics(self, logits_NV: Array, rows: slice) -> Array:
        """From each of the P ranks: a row's largest logit, sum of exps, and target's logit."""
        P, N, V = self.ranks.size, len(logits_NV), len(self.own_ids)
        statistics_PN3 = self.statistics[: P * N * 3].reshape(P, N, 3)
        own_N3 = statistics_PN3[self.ranks.rank]
        self.kernels.logit_statistics(own_N3, logits_NV, self.targets_N[rows], vocab_size=V)
        self.ranks.gather(statistics_PN3)
        return statistics_PN3


def _even_chunk_rows(rows: int, most_rows: int) -> int:
    """The size of the fewest equal chunks of at most about `most_rows`: a multiple of 128."""
    count = math.ceil(rows / max(most_rows // 128 * 128, 128))
    return min(math.ceil(rows / (count * 128)) * 128, rows)


class SkippingHead(Head):
    """A head that skips the tokens that are not scored, such as prompts and padding.

    It moves the scored tokens together, runs the plain head on those, and moves the results back.
    Both moves are lookups, as in an embedding, where a negative index gives zeros.
    """

    def __init__(self, setup: LayerSetup) -> None:
        super().__init__(setup)
        buffers, N, C = setup.buffers, setup.N, setup.config.n_embd
        self._sources_1N, self._places_1N = buffers.token_ids(1, N), buffers.token_ids(1, N)
        self._picked_NC = buffers.scratch("dhidden", N, C)
        self._dpicked_NC = buffers.scratch("dstream", N, C)  # free until the norm's backward
        self._picked_losses_N = buffers.scratch("scored losses", N, float32=True)

    def set_targets(self, targets_BT: NDArray[Any]) -> None:
        targets_N = targets_BT.astype(np.int32).ravel()
        N, scored = len(targets_N), np.flatnonzero(targets_N != IGNORED)
        unit = math.ceil(N / _SKIPPING_STEPS)
        self.rows_computed = max(math.ceil(len(scored) / unit), 1) * unit
        if self.rows_computed > N * 7 // 8:  # moving the tokens would cost more than it saves
            self.rows_computed, self._sources_N = N, np.arange(N, dtype=np.int32)
        else:
            sources_N, places_N = np.full((2, N), -1, np.int32)
            sources_N[: len(scored)], places_N[scored] = scored, np.arange(len(scored))
            self.kernels.upload(self._sources_1N, sources_N[None])
            self.kernels.upload(self._places_1N, places_N[None])
            targets_N = np.where(sources_N < 0, IGNORED, targets_N[sources_N])
            self._sources_N = sources_N
        super().set_targets(targets_N)

    def set_weights(self, weights_BT: NDArray[Any] | None) -> None:
        super().set_weights(None if weights_BT is None else weights_BT.ravel()[self._sources_N])

    def classify(self, losses_N: Array, normed_NC: Array) -> None:
        if self.rows_computed == len(normed_NC):
            super().classify(losses_N, normed_NC)
            return
        super().classify(self._picked_losses_N, self._pick(normed_NC))
        self._put_back(losses_N[:, None], self._picked_losses_N[:, None])

    def classify_and_backward(
        self, losses_N: Array, dnormed_NC: Array, normed_NC: Array, dloss_1: Array, accumulate: bool
    ) -> None:
        if self.rows_computed == len(normed_NC):
            super().classify_and_backward(losses_N, dnormed_NC, normed_NC, dloss_1, accumulate)
            return
        super().classify_and_backward(
            self._picked_losses_N, self._dpicked_NC, self._pick(normed_NC), dloss_1, accumulate
        )
        self._put_back(losses_N[:, None], self._picked_losses_N[:, None])
        self._put_back(dnormed_NC, self._dpicked_NC)

    def _pick(self, normed_NC: Array) -> Array:
        picked_NC, sources_1N = self._picked_NC[: self.rows_computed], self._sources_1N
        self.kernels.embedding_forward(picked_NC, sources_1N[:, : len(picked_NC)], normed_NC, None)
        return picked_NC

    def _put_back(self, out_NC: Array, picked_NC: Array) -> None:
        picked_NC = picked_NC[: self.rows_computed]
        self.kernels.embedding_forward(out_NC, self._places_1N, picked_NC, None)
