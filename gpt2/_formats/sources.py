"""Opening what `--model` names: a preset, a run, or a Hugging Face, PEFT or llm.c model.

A known name wins over a path: `./gpt2` is a folder, and `gpt2` is OpenAI's model.
"""

import dataclasses
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gpt2._formats import huggingface, llmc_files, peft
from gpt2._formats.checkpoint import MANIFEST, Base, Checkpoint, read_checkpoint
from gpt2._formats.run_folder import RunFolder
from gpt2._io import hub
from gpt2._io.files import read_json, reading, sha256_of
from gpt2._model.architecture import ModelConfig
from gpt2._model.lora import Lora, is_adapter
from gpt2._model.presets import FINE_TUNING, PRESETS, Recipe
from gpt2._model.spec import WeightReader, random_weights
from gpt2._tokenizer.tokenizer_files import VOCAB, WHOLE
from gpt2._tokenizer.tokenizers import ByteTokenizer, FileTokenizer, Tokenizer, open_tokenizer
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_T = TypeVar("_T")


@dataclass(frozen=True)
class ModelSource:
    """A model whose weights have not been read, or even downloaded, yet."""

    config: ModelConfig
    tokenizer: Tokenizer
    recipe: Recipe = FINE_TUNING
    # Opens the weights, with any adapters merged in. None for a preset, which starts at random.
    weights: Callable[[], WeightReader] | None = None
    trained_length: int = 0  # how many positions have trained embeddings
    documents: bool = True  # whether it has learnt that a text starts after end-of-text
    identity: Callable[[], Base] | None = None  # how a checkpoint refers to it as its base

    # A model that was fine-tuned in part may have adapters, and has its other weights from a base.
    lora: Lora | None = None
    unmerged: Callable[[], WeightReader] | None = None  # reads the adapters' matrices too
    base: Callable[[], "ModelSource"] | None = None

    @staticmethod
    def of(checkpoint: Checkpoint) -> "ModelSource":
        saved, folder = checkpoint.manifest, checkpoint.folder
        base = None if saved.base is None else _once(_find_base, saved.base, folder)

        def unmerged() -> WeightReader:
            return checkpoint.weights(base().reader(0) if base else None)

        identity = Base(str(folder.absolute()), None, checkpoint.weights_sha256)
        source = ModelSource(
            saved.model,
            checkpoint.tokenizer,
            weights=unmerged,
            trained_length=saved.trained_length,
            documents=saved.documents,
            identity=lambda: identity,
            lora=saved.lora,
            unmerged=unmerged,
            base=base,
        )
        return source._with_merged_weights()

    def _with_merged_weights(self) -> "ModelSource":
        lora, unmerged = self.lora, self.unmerged
        if lora is None or unmerged is None:
            return self
        return dataclasses.replace(self, weights=lambda: lora.merged(unmerged(), self.config))

    def reader(self, seed: int) -> WeightReader:
        """A reader of the model's weights, which for a preset are random."""
        return self.weights() if self.weights else random_weights(seed)


def _once(function: Callable[..., _T], *arguments: object) -> Callable[[], _T]:
    """A call that is put off until it is needed, and whose result is then cached."""
    return functools.cache(functools.partial(function, *arguments))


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
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name)
    if looks_like_id and path.suffix.lower() != ".bin" and not path.parent.exists():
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


def _identity(source: Path | str, checksums: Iterable[str], a_file: Path) -> Base:
    """A `Base` that identifies this model, from the checksums of its files."""
    sha256 = hashlib.sha256(" ".join(checksums).encode()).hexdigest()
    if isinstance(source, Path):
        return Base(str(source.absolute()), None, sha256)
    return Base(source.partition("@")[0], hub.revision_of(a_file), sha256)


def _identity_of_huggingface(source: Path | str) -> Base:
    paths = huggingface.weight_files(source)
    return _identity(source, map(sha256_of, paths), paths[0])


def _from_huggingface(source: Path | str) -> ModelSource:
    if hub.fetch(source, "config.json", peft.CONFIG).name == peft.CONFIG:
        return _from_peft(source)
    config = huggingface.read_config(source)
    tokenizer: Tokenizer = FileTokenizer(source)
    if isinstance(source, Path) and not any((source / n).exists() for n in (WHOLE, VOCAB)):
        tokenizer = _likely_tokenizer(config)
        if (source / "tokenizer.model").exists():
            tokenizer = FileTokenizer(source)  # a guess would be wrong, so its first use fails
        else:
            log.info("%s has no tokenizer, so %s is assumed.", source, tokenizer.name)
    return ModelSource(
        config,
        tokenizer,
        weights=lambda: huggingface.read_weights(source, config),
        trained_length=config.context,
        identity=_once(_identity_of_huggingface, source),
    )


def _from_peft(source: Path | str) -> ModelSource:
    stored = read_json(hub.fetch(source, peft.CONFIG))
    name, revision = str(stored.get("base_model_name_or_path") or ""), stored.get("revision")
    try:
        if not name or name in PRESETS or Path(name, peft.CONFIG).exists():
            raise UserError("it must name a whole, trained model")
        is_on_hub = revision and not Path(name).exists()
        base = open_model(f"{hub.OPENAI_MODELS.get(name, name)}@{revision}" if is_on_hub else name)
    except UserError as error:
        raise UserError(
            f"cannot open the base_model_name_or_path in the {peft.CONFIG} of {source}: {error}"
        ) from error
    weights = hub.fetch(source, peft.WEIGHTS)
    lora, read_adapter = peft.read(stored, weights, base.config, str(source))

    def unmerged() -> WeightReader:
        read_base = base.reader(0)
        return lambda spec: read_adapter(spec) if is_adapter(spec) else read_base(spec)

    def identity() -> Base:
        assert base.identity is not None
        parts = [sha256_of(weights), str(lora.scale), base.identity().sha256]
        return _identity(source, parts, weights)

    has_tokenizer = hub.fetch_optional(source, [WHOLE, VOCAB])
    return dataclasses.replace(
        base,
        tokenizer=FileTokenizer(source) if has_tokenizer else base.tokenizer,
        identity=identity,
        lora=lora,
        unmerged=unmerged,
        base=lambda: base,
    )._with_merged_weights()


def _from_llmc(path: Path) -> ModelSource:
    file = llmc_files.open_model(path)
    config = file.config
    return ModelSource(
        config,
        _likely_tokenizer(config),
        weights=file.weights,
        trained_length=config.context,
        identity=functools.cache(lambda: _identity(path, [sha256_of(path)], path)),
    )


def _find_base(base: Base, folder: Path) -> ModelSource:
    """Open the base model of the checkpoint in `folder`, and check that it is unchanged."""
    if base.revision is not None:
        openers = [_once(_from_huggingface, x) for x in (f"{base.name}@{base.revision}", base.name)]
    else:  # it may have moved, together with the run
        paths = [Path(base.name), (folder / (base.from_checkpoint or base.name)).resolve()]
        openers = [_once(open_model, str(path)) for path in paths if path.exists()]
    problem = "it is not there"
    for opened in openers:
        try:
            source = opened()
            if source.identity is not None and source.identity().sha256 == base.sha256:
                return source
            problem = "its weights have changed"
        except UserError as error:
            problem = str(error)
    raise UserError(
        f"{folder} holds only the weights that were trained, and needs the others from "
        f"{base.name}, but {problem}. Put that model back as it was; a link to it will do"
    )
