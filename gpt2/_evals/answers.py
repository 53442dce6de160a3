"""Loss and perplexity on the scored tokens of questions and chats, as training counts them."""

from gpt2._data.batch import IGNORED
from gpt2._data.chat import packing
from gpt2._data.chat.example_files import Input
from gpt2._evals.perplexity import metrics_of
from gpt2._evals.scorer import Report, Scorer
from gpt2._model.predictions import target_scores


def evaluate(scorer: Scorer, found: Input, limit: int | None, report: Report) -> dict[str, float]:
    """On the first `limit` examples, or on all. The standard error treats rows as independent."""
    examples = (found.validation or found.training)[:limit]
    T = packing.row_length_for(examples, scorer.window)
    examples = packing.those_that_fit(examples, T, found.name)
    packed = packing.PackedRows(examples, T, seed=0)
    size = min(max(scorer.batch_tokens // T, 1), len(packed))
    network = scorer.network_for(size, T)
    losses, counts = list[float](), list[int]()
    for start in range(0, len(packed), size):
        count = min(size, len(packed) - start)
        batch = packing.batch_of(packed.rows(start, count)).padded(size)
        log_probabilities_BT, _ = target_scores(scorer.model, network, batch)
        is_scored_BT = batch.targets_BT != IGNORED
        losses += (-log_probabilities_BT).sum(1, where=is_scored_BT)[:count].tolist()
        counts += is_scored_BT.sum(1)[:count].tolist()
        report(start + count, len(packed))
    return metrics_of(losses, counts) | {"examples": len(examples)}
