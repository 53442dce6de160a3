"""What `--model` means. A known name wins over a path: `./gpt2` is a folder, `gpt2` OpenAI's."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpt2._data.tokenizer_files import VOCAB, WHOLE
from gpt2._data.tokenizers import ByteTokenizer, FileTokenizer, Tokenizer, open_tokenizer
from gpt2._formats import huggingface, llmc_files
from gpt2._formats.checkpoint import MANIFEST, Checkpoint, read_checkpoint
from gpt2._formats.run_folder import RunFolder
from gpt2._io import hub
from gpt2._io.files import reading
from gpt2._model.architecture import ModelConfig
from gpt2._model.presets import FINE_TUNING, PRESETS, Recipe
from gpt2._model.spec import WeightReader, random_weights
from gpt2.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model whose weights have not been read, or even downloaded, yet."""

    config: ModelConfig
    tokenizer: Tokenizer
    recipe: Recipe = FINE_TUNING
    weights: Callable[[], WeightReader] | None = None  # None for a preset, which starts at random
    trained_length: int = 0  # how many positions have trained embeddings
    documents: bool = True  # whether it has learnt that a text starts after end-of-text

    @staticmethod
    def of(checkpoint: Checkpoint) -> "ModelSource":
        saved = checkpoint.manifest
        return ModelSource(
            saved.model, checkpoint.tokenizer, FINE_TUNING, checkpoint.weights,
            saved.trained_length, saved.documents,
        )  # fmt: skip

    def reader(self, seed: int) -> WeightReader:
        """Its weights, or for a preset random ones."""
        return self.weights() if self.weights else random_weights(seed)


def open_model(name: str) -> ModelSource:
    if preset := PRESETS.get(name):
        return ModelSource(preset.config, open_tokenizer(preset.tokenizer), preset.recipe)
    if name in hub.OPENAI_MODELS:
        return _from_huggingface(hub.OPENAI_MODELS[name])
    path = Path(name).expanduser()
    with reading(path):
        if name and path.is_dir():
            return _from_folder(path)
        if path.is_file():
            inside_a_folder = path.suffix.lower() in (".json", ".safetensors")
            return _from_folder(path.parent) if inside_a_folder else _from_llmc(path)
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix.lower() != ".bin"
    if looks_like_id and not path.parent.exists():
        return _from_huggingface(name)
    raise UserError(
        f"--model {name} is not a folder, a file, a Hugging Face id such as "
        f"openai-community/gpt2, or one of: {', '.join([*PRESETS, *hub.OPENAI_MODELS])}"
    )


def _from_folder(path: Path) -> ModelSource:
    if (path / MANIFEST).exists():
        return ModelSource.of(read_checkpoint(path, with_optimizer=False))
    if (path / "config.json").exists() or not RunFolder(path).holds_run:
        return _from_huggingface(path)
    if checkpoint := RunFolder(path).for_use():
        return ModelSource.of(checkpoint)
    raise UserError(f"the run in {path} has saved no checkpoint yet")


def _likely_tokenizer(config: ModelConfig) -> Tokenizer:
    """The tokenizer of a model that comes with none."""
    return open_tokenizer("byte" if config.vocab_size == ByteTokenizer.vocab_size else "gpt2")


def _from_huggingface(source: Path | str) -> ModelSource:
    config = huggingface.read_config(source)
    tokenizer: Tokenizer = FileTokenizer(source)
    if isinstance(source, Path) and not any((source / n).exists() for n in (WHOLE, VOCAB)):
        tokenizer = _likely_tokenizer(config)
        if (source / "tokenizer.model").exists():
            tokenizer = FileTokenizer(source)  # a guess would be wrong, so its first use fails
        else:
            log.info("%s has no tokenizer, so %s is assumed.", source, tokenizer.name)
    return ModelSource(
        config, tokenizer, weights=lambda: huggingface.read_weights(source, config),
        trained_length=config.context,
    )  # fmt: skip


def _from_llmc(path: Path) -> ModelSource:
    file = llmc_files.open_model(path)
    config = file.config
    return ModelSource(
        config, _likely_tokenizer(config), weights=file.weights, trained_length=config.context
    )
