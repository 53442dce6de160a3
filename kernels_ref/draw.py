"""Drawing the next token from its logits.

As in transformers, the temperature applies first, then top-k, and then top-p. Each of the last two
keeps the tokens from some logit up, so tokens that tie stay or go together. The kept tokens then
divide the span from 0 to 1 by their probabilities, in the order of their ids, and a uniform random
number picks one. The caller brings that number, so that all backends draw alike.
"""

import numpy as np

from kernels_ref._support.blocks import Array, quietly


def likeliest_tokens(tokens_N: Array, logits_NV: Array, *, vocab_size: int) -> None:
    """Overwrite `tokens_N` with each row's first largest column, or -1 if any is not finite."""
    logits_NV = logits_NV[:, :vocab_size]
    tokens_N[:] = np.where(np.isfinite(logits_NV).all(1), logits_NV.argmax(1), -1)


@quietly()
def draw_tokens(
    tokens_N: Array, logits_NV: Array, uniforms_N: Array, settings_3: Array, *, vocab_size: int
) -> None:
    """Overwrite `tokens_N`, given a number from (0, 1] for each row. -1 means as above.

    `settings_3` has the temperature, where 0 is greedy; top-k, where 0 keeps all; and top-p.
    """
    temperature, top_k, top_p = settings_3.tolist()
    likeliest_tokens(tokens_N, logits_NV, vocab_size=vocab_size)
    if temperature == 0:
        return
    for row in np.flatnonzero(tokens_N >= 0):
        ids, logits = np.arange(vocab_size), logits_NV[row, :vocab_size]
        if 0 < top_k < vocab_size:
            ids = np.flatnonzero(logits >= np.partition(logits, -int(top_k))[-int(top_k)])
            logits = logits[ids]
        weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
        if top_p < 1:
            weights[logits < _least_in_nucleus(logits, weights, top_p)] = 0
        bounds = weights.cumsum()
        tokens_N[row] = ids[np.searchsorted(bounds, uniforms_N[row] * bounds[-1])]


def _least_in_nucleus(logits: Array, weights: Array, share: float) -> float:
    """The least logit among the fewest tokens that make up `share` of the weights."""
    total = weights.sum()
    # All the weights under this floor add up to less than what is left out: they need no sorting.
    places = np.flatnonzero(weights >= (1 - share) * total / len(weights) / 2)
    places = places[np.argsort(-logits[places])]
    return float(logits[places[np.searchsorted(weights[places].cumsum(), share * total)]])
