"""Checking the token ids that a program hands to `Trainer`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._run.plan import RunPlan
from gpt2._run.sizing import MAX_STEP_TOKENS
from gpt2.errors import UserError


def _as_array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{name} must be an array on the host, with rows of one length") from error


def checked_ids(ids: ArrayLike, name: str, plan: RunPlan) -> NDArray[Any]:
    """A matrix of token ids that the model has embeddings for."""
    array, vocab_size = _as_array(ids, name), plan.architecture.vocab_size
    if array.ndim != 2 or not array.size:
        raise UserError(f"{name} must have the shape (rows, tokens), not {array.shape}")
    if array.dtype.kind not in "iu":
        raise UserError(f"{name} must hold token ids, which are integers, and not {array.dtype}")
    if array.size > MAX_STEP_TOKENS:
        raise UserError(f"{name} must hold at most {MAX_STEP_TOKENS:,} tokens")
    for extreme in (int(array.min()), int(array.max())):
        if not 0 <= extreme < vocab_size:
            raise UserError(
                f"{name} holds token id {extreme}, and the model's ids are 0 to {vocab_size - 1}"
            )
    return array.astype(np.int32)


def checked_batch(rows: ArrayLike, scored: ArrayLike | None, plan: RunPlan) -> Batch:
    """The batch that the arguments of `Trainer.step` describe."""
    ids, seq_len = checked_ids(rows, "rows", plan), plan.settings.seq_len
    if ids.shape[1] != seq_len + 1:
        raise UserError(
            f"each row must have seq_len + 1 = {seq_len + 1} tokens, since every input needs the "
            f"token after it as its target; these have {ids.shape[1]}"
        )
    batch = Batch.of_rows(ids)
    if scored is None:
        return batch
    mask = _as_array(scored, "scored")
    if mask.shape != batch.targets_BT.shape or not np.isin(mask, (0, 1)).all():
        raise UserError(
            f"scored must hold True or False for each target, in the shape {batch.targets_BT.shape}"
        )
    if not mask.any():
        raise UserError("scored is False for every target, so there is no loss")
    return Batch(batch.inputs_BT, np.where(mask, batch.targets_BT, IGNORED))


def own_share(batch: Batch, plan: RunPlan) -> Batch:
    """This data-parallel rank's rows."""
    return batch[plan.mesh.data.own(len(batch))]
