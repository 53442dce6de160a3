"""Summing gradients over the data-parallel ranks, each of which has learnt from other rows."""

import functools
from collections import deque

from gpt2._backend.interface import Array, Snapshot
from gpt2._model.layers import Embedding
from gpt2._model.model import Model
from gpt2._model.parameters import Bucket
from gpt2._model.transformer import Reducer
from gpt2._ranks.group import Wait

WATCHED_STEPS = 8  # for how many of the latest steps the waiting time is kept


def shares_token_gradients(model: Model, tokens: int) -> bool:
    """Whether `_TokenGradients` pays, which it does if it is smaller than wte's gradient."""
    mesh, embedding = model.mesh, model.parameters.get("wte.weight")
    if mesh.data.size == 1 or mesh.pipeline.size > 1 or not model.config.tied_head:
        return False
    rows = model.config.vocab_size // mesh.tensor.size
    is_small = mesh.data.size * tokens * model.backend.itemsize <= 4 * rows
    return is_small and embedding is not None and embedding.grad is not None


class _TokenGradients:
    """The last micro-batch's gradient of each embedded token, from every rank.

    A tied embedding's gradient is the largest, and is complete only when backward ends, when there
    is no work left to hide its sum behind. So it is summed early, with only the head's part of the
    last micro-batch in it. The ranks then swap these few rows, and each adds all of them.
    """

    def __init__(self, model: Model, B: int, T: int) -> None:
        self._kernels, self._ranks, C = model.kernels, model.mesh.data, model.config.n_embd
        self._dwte_VC = model.parameters["wte.weight"].grad
        self.tokens_BT = model.kernels.zeros((self._ranks.size * B, T), "int32")
        self.dout_NC = model.kernels.zeros((self._ranks.size * B * T, C), model.backend.dtype)

    def put(self, dout_NC: Array, tokens_BT: Array) -> None:
        for everyones, own in ((self.dout_NC, dout_NC), (self.tokens_BT, tokens_BT)):
            everyones[self._ranks.own(len(everyones))] = own

    def add_up(self) -> None:
        self._kernels.embedding_backward(self._dwte_VC, self.dout_NC, self.tokens_BT)


class GradientReducer(Reducer):
    """Sums in the background, so that a module's gradients travel while backward goes on."""

    def __init__(self, model: Model, B: int, T: int, *, in_16_bits: bool) -> None:
        self._kernels, self._ranks, self._in_16_bits = model.kernels, model.mesh.data, in_16_bits
        self._buckets = model.parameters.trained
        self._started: dict[Bucket, Wait] = {}

        self.tokens = _TokenGradients(model, B, T) if shares_token_gradients(model, B * T) else None
        if self.tokens is not None:
            self._add_tokens = model.captured(self.tokens.add_up)
        self._marker_1 = model.kernels.zeros((1,), "int32")  # its snapshots tell the device's time
        self._waits: deque[tuple[Snapshot, Snapshot]] = deque(maxlen=WATCHED_STEPS)

    def after_head(self) -> None:
        self._start("ln_f", "lm_head" if self.tokens is None else "wte")

    def after_block(self, name: str) -> None:
        self._start(name)

    def embedding_backward(self, embedding: Embedding, dout_NC: Array, accumulate: bool) -> None:
        if self.tokens is None:
            embedding.backward(dout_NC, accumulate)
        else:
            dout_NC = embedding.end.backward(dout_NC, accumulate)
            self.tokens.put(dout_NC, embedding.tokens_BT)
            embedding.backward_positions(dout_NC, accumulate)

    def _start(self, *modules: str) -> None:
        """Begin to sum the gradients of those of these modules that this rank trains."""
        if buckets := [x for module in modules for x in self._buckets if x.module == module]:
            self._ranks.between_graphs(functools.partial(self._start_now, buckets))

    def _start_now(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            self._started[bucket] = self._ranks.start_sum(
                bucket.grads, scatter=bucket.group.is_sharded, in_16_bits=self._in_16_bits
            )

    def finish(self) -> None:
        """Sum the gradients that were not started, and wait for all the sums."""
        before = self._kernels.snapshot(self._marker_1)
        self._start_now([bucket for bucket in self._buckets if bucket not in self._started])
        waits = list(self._started.values())
        self._started.clear()
        if self.tokens is not None:
            waits += map(self._ranks.start_gather, (self.tokens.dout_NC, self.tokens.tokens_BT))
        for wait in waits:
            wait()
        self._waits.append((before, self._kernels.snapshot(self._marker_1)))
        if self.tokens is not None:
            self._add_tokens()

    def seconds_waited(self) -> list[float]:
        return [after.seconds_since(before) for before, after in self._waits]
