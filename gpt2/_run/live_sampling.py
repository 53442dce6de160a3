"""Continuing prompts with the weights of a model that is in training, for `Trainer.generate`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from gpt2._formats.conventions import conventions_of
from gpt2._inference.generation import StopFilter, first_token, generate
from gpt2._inference.loaded_model import ANSWERS_AT_ONCE
from gpt2._model.decoder import Decoder
from gpt2._run import own_rows
from gpt2._run.run import Run
from gpt2._tokenizer.tokenizers import TextStream, encode_prompt
from gpt2.config import SampleConfig
from gpt2.errors import UserError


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
        ids = [own_rows.checked_ids([x], "a prompt", run.plan)[0].tolist() for x in prompts]
        ids = [prompt for prompt in ids for _ in range(config.num_samples)]
        written = self._written(ids, config, tokenizer.vocab_size if are_texts else None)
        if not are_texts:
            return written
        return [self._text(*pair, config) for pair in zip(ids, written, strict=True)]

    def _written(
        self, prompts: list[list[int]], config: SampleConfig, vocab_size: int | None
    ) -> list[list[int]]:
        """Each continuation's ids, with any end token, which a model must learn to write too."""
        run, ends = self._run, self._ends if config.stop_at_end else ()
        # Each step has random numbers of its own, which a resumed run gets again.
        config = dataclasses.replace(config, seed=config.seed + (run.log.steps_done << 32))
        size = min(len(prompts), ANSWERS_AT_ONCE)
        length = max(map(len, prompts), default=0) + config.max_tokens
        window = min(length, run.plan.trained_length)
        if self._decoder.batch < size or self._decoder.window < window:
            self._decoder = Decoder(run.model, size, window)
        written: list[list[int]] = [[] for _ in prompts]
        for start in range(0, len(prompts), ANSWERS_AT_ONCE):
            some, ended = dict(enumerate(prompts[start : start + size], start)), set[int]()
            for number, token in generate(
                self._decoder, some, config, vocab_size=vocab_size, ended=ended
            ):
                written[number].append(token)
                if token in ends:
                    ended.add(number)
        return written

    def _text(self, prompt: list[int], written: list[int], config: SampleConfig) -> str:
        if config.stop_at_end and written and written[-1] in self._ends:
            written = written[:-1]
        stream = TextStream(self._run.plan.tokenizer, prompt)
        return StopFilter(config.stop).finish("".join(map(stream.add, written)) + stream.rest())
