"""Generating text from a trained model."""

from collections.abc import Iterator

from gpt2._backend.choice import select_backend
from gpt2._inference.loaded_model import LoadedModel
from gpt2._settings import DType, KernelChoice, Name
from gpt2.config import SampleConfig

__all__ = ["Sampler"]

_DEFAULTS = SampleConfig()


class Sampler:
    """Loads a model once, for any number of prompts. The arguments are the command's flags."""

    def __init__(
        self,
        model: Name,
        *,
        tokenizer: Name | None = None,
        kernels: KernelChoice = "auto",
        dtype: DType | None = None,
        require_gpu: bool = False,
    ) -> None:
        backend = select_backend(kernels, dtype=dtype, require_gpu=require_gpu)
        self._model = LoadedModel(model, tokenizer, backend)

    def stream(
        self, prompt: str = "", config: SampleConfig = _DEFAULTS
    ) -> Iterator[tuple[int, str]]:
        """Yield (sample number, piece of text) as the continuations are generated."""
        return self._model.stream(prompt, config)

    def complete(self, prompt: str = "", config: SampleConfig = _DEFAULTS) -> list[str]:
        """Each sample's continuation, without the prompt."""
        texts = [""] * config.num_samples
        for row, piece in self.stream(prompt, config):
            texts[row] += piece
        return texts
