"""A model that is loaded for sampling or scoring, with its tokenizer."""

import logging
import math
from collections.abc import Collection, Iterator

from gpt2._backend.choice import Backend
from gpt2._backend.ledger import Ledger, gigabytes
from gpt2._formats.sources import open_model
from gpt2._inference.generation import StopFilter, first_token, generate
from gpt2._model.architecture import ModelConfig
from gpt2._model.decoder import Decoder
from gpt2._model.model import Model
from gpt2._settings import Name, as_text
from gpt2._tokenizer.tokenizers import TextStream, encode_prompt, open_tokenizer
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


def _sampling_bytes(config: ModelConfig, dtype: str, batch: int, window: int) -> tuple[int, int]:
    """The bytes that sampling needs: for the weights, and for the KV cache."""
    ledger = Ledger()
    model = Model(config, ledger.backend(dtype))
    for_weights = ledger.take()
    Decoder(model, batch, window)
    return for_weights, ledger.take()


class LoadedModel:
    """A model on a backend. `model` and `tokenizer` take what `--model` and `--tokenizer` do."""

    def __init__(self, model: Name, tokenizer: Name | None, backend: Backend) -> None:
        source = open_model(as_text(model))
        self.tokenizer = open_tokenizer(as_text(tokenizer)) if tokenizer else source.tokenizer
        self._first = first_token(self.tokenizer, source.config.vocab_size, source.documents)
        self.backend = backend
        self.backend.check_sizes(source.config.head_dim, source.config.n_embd)
        self.window = source.trained_length or source.config.context
        weights, _ = _sampling_bytes(source.config, self.backend.dtype, 1, 1)
        self._require_room(weights, f"{model} needs", "choose a smaller --model")
        if source.weights is None:
            log.warning("%s is a preset, so its weights are random.", model)
        read = source.reader(TrainConfig.seed)
        self.model = Model(source.config, self.backend)
        self.model.parameters.load(read)
        self._decoder: Decoder | None = None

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

    def _prompt_ids(self, prompt: str) -> list[int]:
        ids: list[int] = encode_prompt(self.tokenizer, prompt) or [self._first]
        self._require_known(ids)
        if len(ids) > self.window:
            log.info("The model sees the last %d of the prompt's %d tokens.", self.window, len(ids))
        return ids

    def _take_decoder(self, batch: int, length: int) -> Decoder:
        """A decoder of this size. The last is reused if it fits, to keep its captured graph."""
        kept, self._decoder = self._decoder, None
        window = min(length, self.window)
        if kept is not None and kept.batch == batch and kept.window >= window:
            return kept
        del kept
        window = min(math.ceil(window / 128) * 128, self.window)
        _, cache = _sampling_bytes(self.model.config, self.backend.dtype, batch, window)
        self._require_room(cache, f"{batch} samples need", "lower --num-samples or --max-tokens")
        return Decoder(self.model, batch, window)

    def stream(self, prompt: str, config: SampleConfig) -> Iterator[tuple[int, str]]:
        """Yield (sample number, piece of text) as the continuations are generated."""
        ids = self._prompt_ids(prompt)
        decoder = self._take_decoder(config.num_samples, len(ids) + config.max_tokens)
        ends = [self.tokenizer.end_of_text] if config.stop_at_end else []
        return self._pieces(decoder, ids, config, ends, reuse_cache=False)

    def stream_from_ids(
        self, ids: list[int], config: SampleConfig, ends: Collection[int]
    ) -> Iterator[str]:
        """Stream one continuation, up to a token in `ends`. It reuses the last call's KV cache."""
        self._require_known(ids)
        # A larger cache starts empty, so it grows by doubling.
        decoder = self._take_decoder(1, 1 << (len(ids) + config.max_tokens).bit_length())
        return (piece for _, piece in self._pieces(decoder, ids, config, ends, reuse_cache=True))

    def _pieces(
        self,
        decoder: Decoder,
        ids: list[int],
        config: SampleConfig,
        ends: Collection[int],
        reuse_cache: bool,
    ) -> Iterator[tuple[int, str]]:
        tokenizer, live = self.tokenizer, set(range(config.num_samples))
        texts = [TextStream(tokenizer, ids) for _ in live]
        filters = [StopFilter(config.stop) for _ in live]
        try:
            for row, token in generate(
                decoder, ids, config, vocab_size=tokenizer.vocab_size, reuse_cache=reuse_cache
            ):
                if token in ends:
                    live.discard(row)
                if row in live and (piece := filters[row].add(texts[row].add(token))):
                    yield row, piece
                if filters[row].has_stopped:
                    live.discard(row)
                if not live:
                    break
            for row, text in enumerate(texts):
                if rest := filters[row].finish(text.rest()):
                    yield row, rest
        finally:
            self._decoder = decoder
