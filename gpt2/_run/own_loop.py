"""What `Trainer` needs for a loop of your own: checks of your arrays, and sampling."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._inference.generation import Prompt
from gpt2._inference.loaded_model import Writer
from gpt2._model.spec import Spec
from gpt2._run.layout import MAX_STEP_TOKENS
from gpt2._run.plan import RunPlan
from gpt2.config import SampleConfig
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


def checked_batch(
    rows: ArrayLike, scored: ArrayLike | None, weights: ArrayLike | None, plan: RunPlan
) -> Batch:
    """The batch that the arguments of `Trainer.step` describe."""
    ids, seq_len = checked_ids(rows, "rows", plan), plan.settings.seq_len
    if ids.shape[1] != seq_len + 1:
        raise UserError(
            f"each row must have seq_len + 1 = {seq_len + 1} tokens, since every input needs the "
            f"token after it as its target; these have {ids.shape[1]}"
        )
    batch, shape = Batch.of_rows(ids), (len(ids), seq_len)
    if scored is not None:
        mask = _as_array(scored, "scored")
        if mask.shape != shape or not np.isin(mask, (0, 1)).all():
            raise UserError(f"scored must hold True or False for each target, in the shape {shape}")
        if not mask.any():
            raise UserError("scored is False for every target, so there is no loss")
        batch = Batch(batch.inputs_BT, np.where(mask, batch.targets_BT, IGNORED))
    if weights is not None:
        numbers = _as_array(weights, "weights")
        fits = numbers.shape in (shape, shape[:1], (len(ids), 1))
        if not (fits and numbers.dtype.kind in "biuf" and np.isfinite(numbers).all()):
            raise UserError(
                f"weights must hold a finite number for each target, in the shape {shape}, or for "
                f"each row, in the shape {shape[:1]}"
            )
        weights_BT = np.broadcast_to(numbers.reshape(len(ids), -1), shape)
        batch = dataclasses.replace(batch, weights_BT=weights_BT)
    return batch


def checked_weights(weights: Mapping[str, ArrayLike], trained: list[Spec]) -> dict[str, Any]:
    """New values for some of the `trained` parameters."""
    shapes, arrays = {spec.name: spec.shape for spec in trained}, {}
    for name, values in weights.items():
        if name not in shapes:
            raise UserError(f"{name} is no weight that is trained, such as {trained[0].name}")
        arrays[name] = array = _as_array(values, name)
        if array.shape != shapes[name] or array.dtype.kind not in "iuf":
            raise UserError(f"{name} must hold numbers in the shape {shapes[name]}")
        if not (np.abs(array) <= np.finfo(np.float32).max).all():
            raise UserError(f"{name} holds NaN or infinity")
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def own_share(batch: Batch, plan: RunPlan) -> Batch:
    """This data-parallel rank's rows."""
    return batch[plan.mesh.data.own(len(batch))]


def continuations(
    writer: Writer, prompts: Sequence[Any], config: SampleConfig, first_number: int, plan: RunPlan
) -> list[Any]:
    """`num_samples` for each prompt in turn: texts for texts, and lists of ids for ids."""
    are_texts = all(isinstance(prompt, str) for prompt in prompts)
    if config.stop and not are_texts:
        raise UserError("stop is for prompts that are texts")
    if are_texts:
        asked = list(map(writer.plain_prompt, prompts))
    else:
        asked = [Prompt(checked_ids([ids], "a prompt", plan)[0].tolist()) for ids in prompts]
    numbered = dict(enumerate((x for x in asked for _ in range(config.num_samples)), first_number))
    if are_texts:
        return [answer.text for answer in writer.answers(numbered, config)]
    return writer.continued_ids(numbered, config)
