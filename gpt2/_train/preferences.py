"""Direct preference optimisation (Rafailov and others, 2023), as cross-entropy with weights.

A pair's margin says how much more the model prefers the chosen answer than the starting model did:

    margin = (log p(chosen) - log p(rejected)) - the same under the starting model
    loss = -log sigmoid(beta * margin)

An answer's log p is minus the sum of its tokens' cross-entropies. So the gradient is that of
cross-entropy, with a weight of beta * sigmoid(-beta * margin) for each token of the chosen answer,
and minus that for each of the rejected one.

Both answers lie in one row. So one forward pass serves twice: the head first only scores, which
gives the weights, and then goes on to its gradient.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._model.model import Model
from gpt2._model.predictions import token_losses
from gpt2._model.transformer import Transformer
from gpt2._train.step import Loss, Step


class Pairs(NamedTuple):
    """The P pairs of a batch, whose rows have N scored targets in all."""

    numbers_P: NDArray[Any]  # each pair's number in the run
    preferences_P: NDArray[Any]  # log p(chosen) - log p(rejected)
    pair_N: NDArray[Any]  # which of the P each target belongs to
    signs_N: NDArray[Any]  # 1 in a chosen answer, and -1 in a rejected one


def pairs_in(batch: Batch, losses_N: NDArray[Any]) -> Pairs:
    """Find a batch's pairs, and their preferences from the cross-entropy of each position.

    Two rows may hold the same pair.
    """
    assert batch.pairs_BT is not None
    is_scored_BT = batch.targets_BT != IGNORED
    marks_N, rows_N = batch.pairs_BT[is_scored_BT], np.nonzero(is_scored_BT)[0]
    found_2P, pair_N = np.unique([rows_N, np.abs(marks_N) - 1], axis=1, return_inverse=True)
    pair_N, signs_N = pair_N.ravel(), np.sign(marks_N)
    preferences_P = np.bincount(pair_N, -signs_N * losses_N[is_scored_BT.ravel()])
    return Pairs(found_2P[1], preferences_P, pair_N, signs_N)


def score_pairs(
    model: Model, network: Transformer, batches: Iterable[Batch]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The number and the preference of each pair in all data-parallel ranks' batches."""
    own = [np.empty((2, 0))]
    for batch, losses_N in token_losses(model, network, batches):
        own.append(np.array(pairs_in(batch, losses_N)[:2]))
    numbers_P, preferences_P = np.hstack(model.mesh.world.gather(np.hstack(own)))
    return numbers_P.astype(int), preferences_P


class PreferenceLoss(Loss):
    """DPO's loss, as a mean over pairs. `references` has the starting model's preferences."""

    def __init__(self, beta: float, pairs: int) -> None:
        self.beta, self.references = beta, np.zeros(pairs)

    def losses(self, margins_P: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.logaddexp(0, -self.beta * margins_P))

    def terms(self, batch: Batch) -> int:
        return len(pairs_in(batch, np.zeros(batch.targets_BT.size)).numbers_P)

    def backward(self, step: Step, batch: Batch, first_row: int, accumulate: bool) -> float:
        pairs = pairs_in(batch, step.model.kernels.download(step.network.losses()))
        margins_P = pairs.preferences_P - self.references[pairs.numbers_P]
        slopes_P = self.beta * np.exp(-self.losses(-margins_P))  # beta * sigmoid(-beta * margin)
        weights_BT = np.zeros(batch.targets_BT.shape)
        weights_BT[batch.targets_BT != IGNORED] = pairs.signs_N * slopes_P[pairs.pair_N]
        step.network.set_weights(weights_BT)
        step.cross_entropy_backward(accumulate)
        return float(self.losses(margins_P).sum())
