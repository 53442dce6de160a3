"""A model that is loaded for sampling or scoring, with its tokenizer."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from gpt2._backend.choice import Backend
from gpt2._backend.ledger import Ledger, gigabytes
from gpt2._data.chat.chat_format import ChatFormat
from gpt2._formats.conventions import NOT_FOLLOWED, Conventions, conventions_of
from gpt2._formats.sources import open_model
from gpt2._inference.generation import Prompt, first_token, generate_texts
from gpt2._model.decoder import Decoder
from gpt2._model.layer_setup import Additions
from gpt2._model.model import Model
from gpt2._settings import FrozenDType, Name, as_flags, as_text, checked, settings_of
from gpt2._tokenizer.tokenizers import encode_prompt, open_tokenizer
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

ANSWERS_AT_ONCE = 64


class LoadedModel:
    """A model on a backend. `model` and `tokenizer` take what `--model` and `--tokenizer` do."""

    def __init__(
        self,
        model: Name,
        tokenizer: Name | None,
        backend: Backend,
        base_model: Name | None = None,
        frozen_dtype: FrozenDType | None = None,
    ) -> None:
        self.source = source = open_model(
            as_text(model), as_text(base_model) if base_model else None
        )
        self.tokenizer = open_tokenizer(as_text(tokenizer)) if tokenizer else source.tokenizer
        self._first = first_token(self.tokenizer, source.config.vocab_size, source.documents)
        self.backend = backend.with_range_for(source.config.outgrows_fp16)
        self.backend.check_sizes(source.config.head_dim, source.config.n_embd)
        self.window = source.trained_length or source.config.context
        # Adapters stay apart from narrow matrices, whose rounding would swallow their changes.
        frozen_dtype = checked(settings_of(TrainConfig)["frozen_dtype"], frozen_dtype)
        lora = source.lora if frozen_dtype else None
        self._additions = Additions(lora=lora, frozen_dtype=frozen_dtype)
        remedy = "choose a smaller --model"
        if frozen_dtype is None:
            remedy += ", or --frozen-dtype int8 or int4"
        self._require_room(self._sampling_bytes(1, 1)[0], f"{model} needs", remedy)
        if source.weights is None:
            log.warning("%s is a preset, so its weights are random.", model)
        read = source.unmerged() if lora and source.unmerged else source.reader(TrainConfig.seed)
        self.model = Model(source.config, self.backend, additions=self._additions)
        self.model.parameters.load(read)
        self._decoder: Decoder | None = None

    @functools.cached_property
    def conventions(self) -> Conventions:
        return conventions_of(self.tokenizer, self.source.generation_config)

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def sample_config(self, defaults: SampleConfig, given: Mapping[str, Any]) -> SampleConfig:
        """The `given` settings, over the model's own, over `defaults`."""
        if own := {name: x for name, x in self.conventions.sampling.items() if name not in given}:
            log.info("The model's generation config sets %s.", " ".join(as_flags(own)))
        if others := list(filter(self.source.generation_config.get, NOT_FOLLOWED)):
            log.info("Ignoring the %s of the model's generation config.", " and ".join(others))
        return dataclasses.replace(defaults, **own, **given)

    def _sampling_bytes(self, batch: int, window: int) -> tuple[int, int]:
        """The bytes that sampling needs: for the weights, and for the KV cache."""
        ledger = Ledger()
        model = Model(
            self.source.config, ledger.in_place_of(self.backend), additions=self._additions
        )
        for_weights = ledger.take()
        Decoder(model, batch, window)
        return for_weights, ledger.take()

    def _require_room(self, size: int, subject: str, remedy: str) -> None:
        if size > (free := self.backend.free_bytes()):
            raise UserError(
                f"{subject} {gigabytes(size)} of memory, and {gigabytes(free)} is free: {remedy}"
            )

    def _require_known(self, ids: list[int]) -> None:
        if max(ids) >= (size := self.model.config.vocab_size):
            raise UserError(
                f"the prompt has token id {max(ids)}, beyond the model's vocabulary of {size}: "
                "pass the --tokenizer that the model was trained with"
            )

    def chat_prompt(self, ids: list[int]) -> Prompt | None:
        """A prompt whose answer ends where the window does, or None if it does not fit in that."""
        self._require_known(ids)
        return Prompt(ids, self.window - len(ids) + 1) if len(ids) <= self.window else None

    def plain_prompt(self, prompt: str) -> Prompt:
        if not isinstance(prompt, str):
            raise UserError(f"a prompt must be text, and not a {type(prompt).__name__}")
        ids: list[int] = encode_prompt(self.tokenizer, prompt) or [self._first]
        self._require_known(ids)
        if len(ids) > self.window:
            log.info("The model sees the last %d of the prompt's %d tokens.", self.window, len(ids))
        return Prompt(ids)

    def _take_decoder(self, batch: int, length: int) -> Decoder:
        """A decoder of this size. The last is reused if it fits, to keep its captured graph."""
        kept, self._decoder = self._decoder, None
        window = min(length, self.window)
        if kept is not None and kept.batch >= batch and kept.window >= window:
            return kept
        del kept
        window = min(math.ceil(window / 128) * 128, self.window)
        _, cache = self._sampling_bytes(batch, window)
        self._require_room(cache, f"{batch} samples need", "lower --num-samples or --max-tokens")
        return Decoder(self.model, batch, window)

    def stream(self, prompt: str, config: SampleConfig) -> Iterator[tuple[int, str]]:
        """Yield (sample number, piece of text) as the continuations are generated."""
        prompts = dict.fromkeys(range(config.num_samples), self.plain_prompt(prompt))
        decoder = self._take_decoder(len(prompts), len(prompts[0].ids) + config.max_tokens)
        return ((row, piece) for row, piece, _ in self._pieces(decoder, prompts, config) if piece)

    def stream_reply(self, prompt: Prompt, config: SampleConfig) -> Iterator[str]:
        """Stream one continuation, reusing the last call's KV cache."""
        # A larger cache starts empty, so it grows by doubling.
        decoder = self._take_decoder(1, 1 << (len(prompt.ids) + config.max_tokens).bit_length())
        pieces = self._pieces(decoder, {0: prompt}, config, reuse_cache=True)
        return (piece for _, piece, _ in pieces if piece)

    def answers(
        self,
        prompts: Mapping[int, Prompt | None],
        config: SampleConfig,
        batch_size: int = ANSWERS_AT_ONCE,
    ) -> Iterator[str | None]:
        """Continue numbered prompts in batches. Yield the texts in order, or None for None."""
        numbers = list(prompts)
        lengths = [
            len(x.ids) + min(config.max_tokens, x.most_tokens) for x in prompts.values() if x
        ]
        length = min(max(lengths, default=1), self.window)
        row_bytes = self._sampling_bytes(2, length)[1] - self._sampling_bytes(1, length)[1]
        size = max(min(batch_size, len(numbers), self.backend.free_bytes() // 2 // row_bytes), 1)
        for start in range(0, len(numbers), size):
            waiting = numbers[start : start + size]
            asked = {number: prompt for number in waiting if (prompt := prompts[number])}
            texts, unfinished = dict.fromkeys(asked, ""), set(asked)
            if asked:
                pieces = self._pieces(self._take_decoder(size, length), asked, config)
                for number, piece, has_ended in pieces:
                    texts[number] += piece
                    unfinished -= {number} if has_ended else set()
                    while waiting and waiting[0] not in unfinished:
                        yield texts.get(waiting.pop(0))
            yield from map(texts.get, waiting)

    def _pieces(
        self,
        decoder: Decoder,
        prompts: Mapping[int, Prompt],
        config: SampleConfig,
        reuse_cache: bool = False,
    ) -> Iterator[tuple[int, str, bool]]:
        """`generate_texts`, after which the decoder is kept for the next call."""
        ends = self.conventions.ends if config.stop_at_end else ()
        try:
            yield from generate_texts(decoder, self.tokenizer, prompts, config, ends, reuse_cache)
        finally:
            self._decoder = decoder
