"""What `Trainer` needs for a loop of your own: checks of your arrays, and sampling."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._formats.conventions import conventions_of
from gpt2._inference.generation import Prompt, first_token, generate, generate_texts
from gpt2._inference.loaded_model import ANSWERS_AT_ONCE
from gpt2._model.decoder import Decoder
from gpt2._model.spec import Spec
from gpt2._run.layout import MAX_STEP_TOKENS
from gpt2._run.plan import RunPlan
from gpt2._run.run import Run
from gpt2._tokenizer.tokenizers import encode_prompt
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


class LiveSampler:
    """All ranks make the same calls, and get the same results."""

    def __init__(self, run: Run) -> None:
        self._run, self._decoder = run, Decoder(run.model, 1, 1)
        self._ends: Sequence[int] = ()
        with contextlib.suppress(UserError):  # a run on token ids needs no tokenizer
            self._ends = conventions_of(run.plan.tokenizer, run.plan.source.generation_config).ends

    def continuations(self, prompts: Sequence[Any], config: SampleConfig) -> list[Any]:
        """`num_samples` for each prompt in turn: texts for texts, and lists of ids for ids."""
        run, tokenizer = self._run, self._run.plan.tokenizer
        if isinstance(prompts, str):
            prompts = [prompts]
        are_texts = all(isinstance(prompt, str) for prompt in prompts)
        if config.stop and not are_texts:
            raise UserError("stop is for prompts that are texts")
        if are_texts:
            first = first_token(tokenizer, run.model.config.vocab_size, run.plan.source.documents)
            prompts = [encode_prompt(tokenizer, prompt) or [first] for prompt in prompts]
        ids = [checked_ids([x], "a prompt", run.plan)[0].tolist() for x in prompts]
        ids = [prompt for prompt in ids for _ in range(config.num_samples)]
        # Each step has random numbers of its own, which a resumed run gets again.
        config = dataclasses.replace(config, seed=config.seed + (run.log.steps_done << 32))
        write = self._texts if are_texts else self._ids
        return write(ids, config, self._ends if config.stop_at_end else ())

    def _in_batches(
        self, prompts: list[list[int]], max_tokens: int
    ) -> Iterator[dict[int, list[int]]]:
        """The numbered prompts, as many at once as the decoder is made to hold."""
        size = min(len(prompts), ANSWERS_AT_ONCE)
        length = max(map(len, prompts), default=0) + max_tokens
        window = min(length, self._run.plan.trained_length)
        if self._decoder.batch < size or self._decoder.window < window:
            self._decoder = Decoder(self._run.model, size, window)
        for start in range(0, len(prompts), ANSWERS_AT_ONCE):
            yield dict(enumerate(prompts[start : start + size], start))

    def _texts(self, ids: list[list[int]], config: SampleConfig, ends: Sequence[int]) -> list[str]:
        texts, tokenizer = [""] * len(ids), self._run.plan.tokenizer
        for some in self._in_batches(ids, config.max_tokens):
            prompts = {number: Prompt(each) for number, each in some.items()}
            for number, piece, _ in generate_texts(self._decoder, tokenizer, prompts, config, ends):
                texts[number] += piece
        return texts

    def _ids(self, ids: list[list[int]], config: SampleConfig, ends: Sequence[int]) -> list[Any]:
        """Each continuation's ids, with any end token, which a model must learn to write too."""
        written, ended = [list[int]() for _ in ids], set[int]()
        for some in self._in_batches(ids, config.max_tokens):
            for number, token in generate(self._decoder, some, config, ended=ended):
                written[number].append(token)
                if token in ends:
                    ended.add(number)
        return written
