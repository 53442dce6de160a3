"""What `Trainer` needs for a loop of your own: checks of your arrays, chats, and sampling."""

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._data.chat.answers import AnswerFinder, prompt_ids
from gpt2._data.chat.chat_format import with_fixed_template
from gpt2._data.chat.conversations import conversation_of
from gpt2._data.chat.example_files import Example
from gpt2._data.chat.packing import PackedRows, batch_of, row_length_for
from gpt2._inference.generation import Prompt
from gpt2._inference.loaded_model import Writer
from gpt2._model.spec import Spec
from gpt2._parallel.drivers import step_for
from gpt2._run.layout import MAX_STEP_TOKENS
from gpt2._run.plan import RunPlan
from gpt2._run.run import Run, StartingPoint
from gpt2.config import SampleConfig
from gpt2.errors import UserError, explained


class OwnRun(Run):
    """A run whose caller brings the batches, as token ids or as chats, and asks it to write."""

    def __init__(self, start: StartingPoint) -> None:
        super().__init__(start)
        plan = start.plan
        self.writer = Writer(self.model, plan.tokenizer, plan.source, plan.trained_length)
        self.writer.has_documents = plan.source.weights is not None and plan.source.documents
        self.cut = set[str]()  # the answers since the last step that ended at `max_tokens`
        self._kind_of_rows = plan.row_length, False

    @functools.cached_property
    def chat_writer(self) -> Writer:
        """The writer, with a chat template that the run's checkpoints keep from now on."""
        self.plan.kind.tokenizer = self.writer.tokenizer = with_fixed_template(self.plan.tokenizer)
        return self.writer

    def batch_from(self, rows: Any, scored: ArrayLike | None, weights: ArrayLike | None) -> Batch:
        """The batch that the arguments of `Trainer.step` describe."""
        if not are_chats(rows):
            return _checked_batch(rows, scored, weights, self.plan)
        if scored is not None:
            raise UserError('scored is for token ids: give a message a "weight" of 0 instead')
        return _packed_chats(rows, weights, self.chat_writer, self.step.shape.seq_len, self.cut)

    def fit_step_to(self, batch: Batch) -> None:
        """Build the step anew if these rows are of another length or kind than its last ones."""
        length, shape = batch.inputs_BT.shape[1], self.plan.shape
        if (kind := (length, batch.positions_BT is not None)) != self._kind_of_rows:
            del self.step  # which frees its memory first
            size = max(shape.batch_size * shape.seq_len // length, 1)
            shape = dataclasses.replace(shape, seq_len=length, batch_size=size)
            self.step, self._kind_of_rows = step_for(self.model, self.optimizer, shape), kind

    def notice_documents(self, batch: Batch) -> None:
        """Once the model has met end-of-text tokens, a sample can start after one."""
        if self.writer.has_documents:
            return
        try:
            self.writer.has_documents = self.plan.tokenizer.end_of_text in batch.inputs_BT
        except UserError:  # a run on token ids needs no tokenizer
            self.writer.has_documents = True


def _as_array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{name} must be an array on the host, with rows of one length") from error


def checked_ids(ids: Any, name: str, plan: RunPlan) -> NDArray[Any]:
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


def _checked_batch(
    rows: ArrayLike, scored: ArrayLike | None, weights: ArrayLike | None, plan: RunPlan
) -> Batch:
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
        if not (fits and _are_finite(numbers)):
            raise UserError(
                f"weights must hold a finite number for each target, in the shape {shape}, or for "
                f"each row, in the shape {shape[:1]}"
            )
        weights_BT = np.broadcast_to(numbers.reshape(len(ids), -1), shape)
        batch = dataclasses.replace(batch, weights_BT=weights_BT)
    return batch


def are_chats(rows: Any) -> bool:
    """Whether this is a list of chats, each of which is a list of messages."""
    first = rows[0] if isinstance(rows, list | tuple) and rows else None
    return isinstance(first, list | tuple) and any(isinstance(x, Mapping) for x in first[:1])


def _packed_chats(
    chats: Any, weights: ArrayLike | None, writer: Writer, least_length: int, cut: Container[str]
) -> Batch:
    """Rows that hold each chat's answers after their prompts. `pairs_BT` numbers the chats from 1.

    An answer that was `cut` at `max_tokens` has no end token, since the model wrote none.
    """
    examples, chat_format = [], writer.chat_format
    for number, chat in enumerate(chats, 1):
        with explained(f"in chat {number}, "):
            if not (conversation := conversation_of(chat)).answers:
                raise UserError("the assistant has no answer to learn")
            exchanges = list(AnswerFinder(chat_format, conversation).exchanges())
            for exchange in exchanges:
                asked, answer = chat_format.encode_exchange(*exchange)
                is_cut = exchange is exchanges[-1] and conversation.messages[-1]["content"] in cut
                ids, start = np.array(asked + answer[: -1 if is_cut else None]), len(asked)
                if writer.chat_prompt(ids[:-1].tolist()) is None:
                    raise UserError(
                        f"there are {len(ids):,} tokens, and the model sees {writer.window:,}: "
                        "raise seq_len, or shorten the chat"
                    )
                is_scored, last = np.arange(len(ids)) >= start, slice(start, len(ids))
                examples.append(Example(ids, is_scored, start, last, "", number=number))
    longest = max(example.length for example in examples)
    length = least_length if longest <= least_length else row_length_for(examples, writer.window)
    packed = PackedRows(examples, length, seed=0)
    batch = batch_of(packed.rows(0, len(packed)))
    if weights is None:
        return batch
    numbers = _as_array(weights, "weights")
    if not (numbers.shape == (len(chats),) and _are_finite(numbers)):
        raise UserError(f"weights must hold a finite number for each of the {len(chats)} chats")
    return dataclasses.replace(batch, weights_BT=np.append(0, numbers)[batch.pairs_BT])


def _are_finite(numbers: NDArray[Any]) -> bool:
    return numbers.dtype.kind in "biuf" and bool(np.isfinite(numbers).all())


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


def continuations(
    writer: Writer, prompts: Sequence[Any], config: SampleConfig, first_number: int, plan: RunPlan
) -> list[Any]:
    """`num_samples` for each prompt in turn: an `Answer` for a text or a chat, and ids for ids."""
    are_ids = not (are_chats(prompts) or all(isinstance(prompt, str) for prompt in prompts))
    if config.stop and are_ids:
        raise UserError("stop is for prompts that are texts")
    if are_ids:
        asked = [Prompt(checked_ids([ids], "a prompt", plan)[0].tolist()) for ids in prompts]
    elif are_chats(prompts):
        asked = [_prompt_of(chat, writer) for chat in prompts]
    else:
        asked = list(map(writer.plain_prompt, prompts))
    numbered = dict(enumerate((x for x in asked for _ in range(config.num_samples)), first_number))
    return list((writer.continued_ids if are_ids else writer.answers)(numbered, config))


def _prompt_of(chat: Any, writer: Writer) -> Prompt:
    messages = conversation_of(chat).messages
    if not messages:
        raise UserError("a chat has no messages")
    ids = prompt_ids(writer.chat_format, messages)
    if (prompt := writer.chat_prompt(ids)) is None:
        raise UserError(f"a chat has {len(ids):,} tokens, and the model sees {writer.window:,}")
    return prompt
