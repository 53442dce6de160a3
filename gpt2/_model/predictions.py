"""Bringing a forward pass's results to the host: logits, log-probabilities and losses.

Where several ranks hold parts of the model, all of them call these functions alike.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import Batch
from gpt2._model.centring import restore_logits
from gpt2._model.model import Model
from gpt2._model.transformer import Transformer


def padded_length(tokens: int) -> int:
    """A length rounded up to one of four in each doubling, since a GPU compiles for each length."""
    unit = max(2 ** tokens.bit_length() // 8, 16)
    return math.ceil(tokens / unit) * unit


def download_logits(model: Model, network: Transformer) -> NDArray[Any]:
    """After a forward pass over N tokens: their logits, as (N, vocab_size)."""
    logits_NV = np.zeros((network.setup.N, model.config.vocab_size), model.backend.full_dtype)
    if model.mesh.is_last:
        head, normed_NC = network.head, network.head.norm.out_NC
        own_NV = logits_NV[:, head.own_ids.start : head.own_ids.stop]
        for rows in head.chunks:
            padded_NV = model.kernels.download(head.logits(normed_NC[rows]))
            own_NV[rows] = padded_NV[:, : len(head.own_ids)]
        restore_logits(own_NV, normed_NC, model.parameters)
    return model.mesh.replica.summed(logits_NV)


def logits_of(model: Model, inputs_BT: NDArray[Any]) -> NDArray[Any]:
    """The logits at every position, as (B, T, vocab_size)."""
    B, T = inputs_BT.shape
    network = model.for_inference(B, T)
    network.set_tokens(inputs_BT)
    network.forward()
    return download_logits(model, network).reshape(B, T, -1)


def target_scores(
    model: Model, network: Transformer, batch: Batch
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each target's log-probability, and whether greedy sampling would write it, as (B, T)."""
    network.set_batch(batch)
    network.forward()
    kernels, targets_N = model.kernels, batch.targets_BT.ravel()
    scores_2N = np.zeros((2, len(targets_N)))
    if model.mesh.is_last:
        head = network.head
        likeliest_N, chunks = kernels.zeros((len(targets_N),), "int32"), []
        for rows in head.chunks:
            logits_NV = head.logits(head.norm.out_NC[rows])
            kernels.likeliest_tokens(likeliest_N[rows], logits_NV, vocab_size=len(head.own_ids))
            chunks.append(kernels.download(head.softmax_statistics(logits_NV, rows)))
        # Each of the P tensor-parallel ranks has seen only its part of the vocabulary.
        statistics_PN3 = np.concatenate(chunks, 1).astype(np.float64)
        peaks_PN, sums_PN, target_logits_PN = np.moveaxis(statistics_PN3, 2, 0)
        peak_N, target_logit_N = peaks_PN.max(0), target_logits_PN.max(0)
        normaliser_N = (sums_PN * np.exp(peaks_PN - peak_N)).sum(0)
        if head.ranks.rank == 0:  # the others have the same
            scores_2N[0] = target_logit_N - peak_N - np.log(normaliser_N)
        # Of tokens that tie, the first is the likeliest, so the first rank with the peak decides.
        decides_N = peaks_PN.argmax(0) == head.ranks.rank
        scores_2N[1] = decides_N & (kernels.download(likeliest_N) + head.own_ids.start == targets_N)
    scores_2BT = model.mesh.replica.summed(scores_2N).reshape(2, *batch.targets_BT.shape)
    return scores_2BT[0], scores_2BT[1] > 0


def token_losses(
    model: Model, network: Transformer, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, NDArray[Any]]]:
    """Yields each batch with its tokens' losses, on one of the ranks that share its rows."""
    model.mesh.world.meet()  # a rank whose data has failed must not leave the others in a pass
    for batch in batches:
        network.set_batch(batch)
        network.forward()
        if model.mesh.is_last:
            losses_N = network.losses()
            if model.mesh.tensor.rank == 0:  # the others have the same
                yield batch, model.kernels.download(losses_N)


def evaluate_loss(
    model: Model,
    network: Transformer,
    batches: Iterable[Batch],
    should_stop: Callable[[], bool] = lambda: False,
) -> tuple[float, int]:
    """The mean loss on all data-parallel ranks' batches, and how many tokens it is the mean of."""
    total, count = 0.0, 0
    until_stopped = itertools.takewhile(lambda _: not should_stop(), batches)
    for batch, losses_N in token_losses(model, network, until_stopped):
        total += float(losses_N.sum(dtype="float64"))
        count += batch.scored_tokens
    totals, counts = zip(*model.mesh.world.gather((total, count)), strict=True)
    return sum(totals) / max(sum(counts), 1), sum(counts)
