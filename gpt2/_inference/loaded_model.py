"""Writing with a model: `Writer` does it for one in training, and `LoadedModel` for a saved one."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpt2._backend.choice import select_backend
from gpt2._data.chat.answers import AnswerFinder
from gpt2._data.chat.chat_format import ChatFormat
from gpt2._data.chat.conversations import conversation_of
from gpt2._formats.conventions import NOT_FOLLOWED, Conventions, conventions_of
from gpt2._formats.sources import ModelSource, open_model
from gpt2._inference.generation import (
    FinishReason,
    Prompt,
    classify,
    first_token,
    generate,
    generate_texts,
)
from gpt2._inference.room import bytes_beside_weights, bytes_of_weights, require_room
from gpt2._model.decoder import Decoder
from gpt2._model.layer_setup import Additions
from gpt2._model.model import Model
from gpt2._settings import (
    DType,
    FrozenDType,
    KernelChoice,
    Name,
    as_flags,
    as_text,
    checked,
    settings_of,
)
from gpt2._tokenizer.tokenizers import Tokenizer, encode_prompt, open_tokenizer
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

ANSWERS_AT_ONCE = 64


class Answer(NamedTuple):
    text: str
    finish_reason: FinishReason
    confidence: float | None = None  # a classifier's


class Writer:
    """Builds prompts and continues them. With several ranks, all make the same calls."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        source: ModelSource,
        window: int,  # the most positions that the model may see
        decoder: Decoder | None = None,
    ) -> None:
        self.model, self.tokenizer, self.source, self.window = model, tokenizer, source, window
        self.has_documents, self._decoder = source.documents, decoder

    @functools.cached_property
    def conventions(self) -> Conventions:
        return conventions_of(self.tokenizer, self.source.generation_config)

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    @functools.cached_property
    def _labels_by_ids(self) -> dict[tuple[int, ...], str]:
        """A classifier's labels, by the ids with which it has learnt to write them."""
        labels, chat = {}, self.chat_format
        for label in self.conventions.labels:
            messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": label}]
            for exchange in AnswerFinder(chat, conversation_of(messages)).exchanges():
                labels[tuple(chat.encode_exchange(*exchange)[1])] = label
        return labels

    def _require_known(self, ids: list[int]) -> None:
        if max(ids) >= (size := self.model.config.vocab_size):
            raise UserError(
                f"the prompt has token id {max(ids)}, beyond the model's vocabulary of {size}: "
                "pass the --tokenizer that the model was trained with"
            )

    def chat_prompt(self, ids: list[int]) -> Prompt | None:
        """A prompt whose answer ends where the window does, or None if it does not fit in that."""
        self._require_known(ids)
        room = self.window - len(ids) + 1
        return Prompt(ids, room, is_chat=True) if room > 0 else None

    def plain_prompt(self, prompt: str) -> Prompt:
        if not isinstance(prompt, str):
            raise UserError(f"a prompt must be text, and not a {type(prompt).__name__}")
        first = first_token(self.tokenizer, self.model.config.vocab_size, self.has_documents)
        ids: list[int] = encode_prompt(self.tokenizer, prompt) or [first]
        self._require_known(ids)
        if len(ids) > self.window:
            log.info("The model sees the last %d of the prompt's %d tokens.", self.window, len(ids))
        return Prompt(ids)

    def _cache_bytes(self, batch: int, window: int) -> int:
        return bytes_beside_weights(self.model, lambda model: Decoder(model, batch, window))

    def _free_bytes(self) -> int:
        """Ranks would differ in this, and so in their calls. Their memory has been planned."""
        return self.model.backend.free_bytes() if self.model.mesh.everyone.size == 1 else 2**62

    def _take_decoder(self, batch: int, length: int) -> Decoder:
        """A decoder of this size. The last is reused if it fits, to keep its captured graph."""
        kept, self._decoder = self._decoder, None
        window = min(length, self.window)
        if kept is not None and kept.batch >= batch and kept.window >= window:
            return kept
        del kept
        window = min(math.ceil(window / 128) * 128, self.window)
        remedy = "lower --num-samples or --max-tokens"
        size = self._cache_bytes(batch, window)
        require_room(size, self._free_bytes(), f"{batch} samples need", remedy)
        return Decoder(self.model, batch, window)

    def _pieces(
        self,
        decoder: Decoder,
        prompts: Mapping[int, Prompt],
        config: SampleConfig,
        reuse_cache: bool = False,
    ) -> Iterator[tuple[int, str, FinishReason | None]]:
        """`generate_texts`, after which the decoder is kept for the next call."""
        ends = self.conventions.ends if config.stop_at_end else ()
        try:
            yield from generate_texts(decoder, self.tokenizer, prompts, config, ends, reuse_cache)
        finally:
            self._decoder = decoder

    def stream(self, prompt: Prompt, config: SampleConfig) -> Iterator[tuple[int, str]]:
        """Yield (sample number, piece of text) for each token, as it is generated."""
        prompts = dict.fromkeys(range(config.num_samples), prompt)
        decoder = self._take_decoder(len(prompts), len(prompt.ids) + config.max_tokens)
        return ((row, piece) for row, piece, _ in self._pieces(decoder, prompts, config))

    def stream_reply(self, prompt: Prompt, config: SampleConfig) -> Iterator[str]:
        """Stream one continuation, reusing the last call's KV cache."""
        if self.conventions.labels:
            return (answer.text for answer in self.answers({0: prompt}, config))
        # A larger cache starts empty, so it grows by doubling.
        decoder = self._take_decoder(1, 1 << (len(prompt.ids) + config.max_tokens).bit_length())
        pieces = self._pieces(decoder, {0: prompt}, config, reuse_cache=True)
        return (piece for _, piece, _ in pieces if piece)

    def _in_batches(
        self, prompts: Mapping[int, Prompt], config: SampleConfig, batch_size: int
    ) -> Iterator[tuple[Decoder, dict[int, Prompt]]]:
        """The numbered prompts, as many at once as fit in memory, with a decoder for them."""
        lengths = [len(x.ids) + min(config.max_tokens, x.most_tokens) for x in prompts.values()]
        length, numbers = min(max(lengths, default=1), self.window), list(prompts)
        row_bytes = self._cache_bytes(2, length) - self._cache_bytes(1, length)
        size = max(min(batch_size, len(numbers), self._free_bytes() // 2 // row_bytes), 1)
        for start in range(0, len(numbers), size):
            some = {number: prompts[number] for number in numbers[start : start + size]}
            yield self._take_decoder(size, length), some

    def answers(
        self, prompts: Mapping[int, Prompt], config: SampleConfig, batch_size: int = ANSWERS_AT_ONCE
    ) -> Iterator[Answer]:
        """Continue numbered prompts in batches. Yield each answer as soon as it is its turn."""
        if all(prompt.is_chat for prompt in prompts.values()) and self.conventions.labels:
            yield from self._classified(prompts, batch_size)
            return
        for decoder, some in self._in_batches(prompts, config, batch_size):
            texts, reasons = dict.fromkeys(some, ""), dict[int, FinishReason | None]()
            waiting = list(some)
            for number, piece, reason in self._pieces(decoder, some, config):
                texts[number], reasons[number] = texts[number] + piece, reason
                while waiting and (reason := reasons.get(waiting[0])):
                    yield Answer(texts[waiting.pop(0)], reason)
            yield from (Answer("", "length") for _ in waiting)  # `max_tokens` is 0

    def _classified(self, prompts: Mapping[int, Prompt], batch_size: int) -> Iterator[Answer]:
        labels = self._labels_by_ids
        config = SampleConfig(max_tokens=max(map(len, labels)))
        for decoder, some in self._in_batches(prompts, config, batch_size):
            for ids, confidence in classify(decoder, [x.ids for x in some.values()], labels):
                yield Answer(labels[ids], "stop", round(confidence, 4))
            self._decoder = decoder

    def continued_ids(self, prompts: Mapping[int, Prompt], config: SampleConfig) -> list[list[int]]:
        """Each continuation's ids, with any end token, which a model must learn to write too."""
        ends: Sequence[int] = ()
        with contextlib.suppress(UserError):  # a run on token ids needs no tokenizer
            ends = self.conventions.ends if config.stop_at_end else ()
        written, ended = {number: list[int]() for number in prompts}, set[int]()
        for decoder, some in self._in_batches(prompts, config, ANSWERS_AT_ONCE):
            ids = {number: prompt.ids for number, prompt in some.items()}
            for number, token in generate(decoder, ids, config, ended=ended):
                written[number].append(token)
                if token in ends:
                    ended.add(number)
            self._decoder = decoder
        return list(written.values())


class LoadedModel(Writer):
    """A saved model on a backend. The arguments are the flags that load one."""

    def __init__(
        self,
        model: Name,
        tokenizer: Name | None = None,
        base_model: Name | None = None,
        kernels: KernelChoice = "auto",
        dtype: DType | None = None,
        frozen_dtype: FrozenDType | None = None,
        require_gpu: bool = False,
    ) -> None:
        backend = select_backend(kernels, dtype=dtype, require_gpu=require_gpu)
        source = open_model(as_text(model), as_text(base_model) if base_model else None)
        words = open_tokenizer(as_text(tokenizer)) if tokenizer else source.tokenizer
        backend = backend.with_range_for(source.config.outgrows_fp16)
        backend.check_sizes(source.config.head_dim, source.config.n_embd)
        # Adapters stay apart from narrow matrices, whose rounding would swallow their changes.
        frozen_dtype = checked(settings_of(TrainConfig)["frozen_dtype"], frozen_dtype)
        lora = source.lora if frozen_dtype else None
        additions = Additions(lora=lora, frozen_dtype=frozen_dtype)
        size = bytes_of_weights(source.config, backend, additions)
        if size > backend.free_bytes() * 3 // 4 and not frozen_dtype:
            # A GGUF file's matrices stay narrow only now, as each token must then widen them.
            grids = source.frozen_grids(is_unmerged=True)
            lora = source.lora if grids else None
            additions = Additions(lora=lora, grids=grids)
            size = bytes_of_weights(source.config, backend, additions)
        remedy = "choose a smaller --model"
        if frozen_dtype is None:
            remedy += ", or --frozen-dtype int8 or int4"
        require_room(size, backend.free_bytes(), f"{model} needs", remedy)
        if source.weights is None:
            log.warning("%s is a preset, so its weights are random.", model)
        read = source.unmerged() if lora and source.unmerged else source.reader(TrainConfig.seed)
        loaded = Model(source.config, backend, additions=additions)
        loaded.parameters.load(read)
        super().__init__(loaded, words, source, source.trained_length or source.config.context)

    def sample_config(self, defaults: SampleConfig, given: Mapping[str, Any]) -> SampleConfig:
        """The `given` settings, over the model's own, over `defaults`."""
        if own := {name: x for name, x in self.conventions.sampling.items() if name not in given}:
            log.info("The model's generation config sets %s.", " ".join(as_flags(own)))
        if others := list(filter(self.source.generation_config.get, NOT_FOLLOWED)):
            log.info("Ignoring the %s of the model's generation config.", " and ".join(others))
        return dataclasses.replace(defaults, **own, **given)
