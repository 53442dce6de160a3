"""Opening what `--model` names: a preset, a run, or a Hugging Face, PEFT, GGUF or llm.c model.

A known name wins over a path: `./gpt2` is a folder, and `gpt2` is OpenAI's model.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpt2._data.chat.chat_format import with_fixed_template
from gpt2._data.chat.conversations import LABEL
from gpt2._data.source import DataState
from gpt2._formats import gguf_tokenizer, huggingface, llmc_files, peft, run_folder
from gpt2._formats.checkpoint import Base, Checkpoint, read_checkpoint
from gpt2._formats.conventions import LABELS
from gpt2._formats.run_folder import RunFolder
from gpt2._formats.tensor_file import metadata_of
from gpt2._io import hub
from gpt2._io.files import read_json, reading, sha256_of
from gpt2._model.architecture import ModelConfig
from gpt2._model.lora import Lora
from gpt2._model.narrow_matrix import Grid, as_rounded
from gpt2._model.presets import FINE_TUNING, PRESETS, Recipe
from gpt2._model.spec import Spec, WeightReader, random_weights
from gpt2._tokenizer.tokenizer_files import VOCAB, WHOLE
from gpt2._tokenizer.tokenizers import (
    GPT2_VOCAB_SIZE,
    ByteTokenizer,
    FileTokenizer,
    Tokenizer,
    open_tokenizer,
)
from gpt2.config import TrainConfig
from gpt2.errors import UserError, explained, require_library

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
    generation_config: dict[str, Any] = field(default_factory=dict)  # see `conventions.py`
    settings: dict[str, Any] = field(default_factory=dict)  # of the run that trained it, if ours
    data: DataState = field(default_factory=DataState)  # and what that run read
    steps_done: int = 0  # in that run
    given_to_minutes: list[str] | None = None  # see `Manifest`
    model_type: str = ""  # in its config.json
    grids: dict[str, Grid] = field(default_factory=dict)  # on which a GGUF file's matrices lie

    # A model that was fine-tuned in part may have adapters, and has its other weights from a base.
    lora: Lora | None = None
    unmerged: Callable[[], WeightReader] | None = None  # reads the adapters' matrices too
    base: Callable[[], "ModelSource"] | None = None

    @staticmethod
    def of(checkpoint: Checkpoint, base_model: str | None = None) -> "ModelSource":
        """The model in a checkpoint. `base_model` is one more place to look for its base."""
        saved, folder = checkpoint.manifest, checkpoint.folder
        base_model = base_model or saved.settings.get("base_model")
        base = None if saved.base is None else _once(find_base, saved.base, folder, base_model)

        def unmerged() -> WeightReader:
            frozen = base().with_vocabulary(saved.model.vocab_size).reader(0) if base else None
            return checkpoint.weights(frozen)

        tokenizer = checkpoint.tokenizer
        if saved.data.examples_sha256 and saved.data.is_upgraded:  # its template had one date too
            tokenizer = with_fixed_template(tokenizer)
        identity = Base(str(folder.absolute()), None, checkpoint.weights_sha256, is_rounded=True)
        source = ModelSource(
            saved.model,
            tokenizer,
            trained_length=saved.trained_length,
            documents=saved.documents,
            identity=lambda: identity,
            generation_config=saved.generation_config,
            settings=saved.settings,
            data=saved.data,
            steps_done=saved.step,
            given_to_minutes=saved.given_to_minutes,
            lora=saved.lora,
            unmerged=unmerged,
            base=base,
        )
        return source.with_merged_weights()

    def with_merged_weights(self, is_rounded: bool = True) -> "ModelSource":
        """The model with `weights`. Those are as its run trained with them, if `is_rounded`."""
        lora, unmerged = self.lora, self.unmerged
        if unmerged is None:
            return self

        def weights() -> WeightReader:
            read = unmerged()
            if is_rounded and self.settings.get("frozen_dtype") in ("int8", "int4"):
                names = "frozen_dtype", "lora_rank", "freeze"
                read = as_rounded(read, TrainConfig(**{x: self.settings[x] for x in names}))
            return lora.merged(read, self.config) if lora else read

        return dataclasses.replace(self, weights=weights)

    def with_vocabulary(self, size: int) -> "ModelSource":
        """The model with rows for at least so many tokens. A new row is the mean of the others.

        That gives a new token a small probability, so the model is at first much as it was.
        """
        rows = self.config.vocab_size
        if size <= rows:
            return self

        def read_grown(read: WeightReader, spec: Spec) -> NDArray[Any]:
            if not spec.by_token:
                return read(spec)
            values = read(dataclasses.replace(spec, shape=(rows, spec.shape[1])))
            mean = values.mean(0, dtype=np.float64).astype(values.dtype)
            return np.concatenate([values, np.tile(mean, (size - rows, 1))])

        config = dataclasses.replace(self.config, vocab_size=size)
        return dataclasses.replace(
            self,
            config=config,
            weights=lambda: functools.partial(read_grown, self.reader(0)),
            grids={name: grid for name, grid in self.grids.items() if name.startswith("h.")},
        )

    def frozen_grids(self, is_unmerged: bool) -> dict[str, Grid]:
        """The grids of the weights that `unmerged` gives, or else of those that `weights` gives."""
        if self.base is None:
            return self.grids
        if not is_unmerged or self.base().base is not None:
            return {}
        return self.base().with_vocabulary(self.config.vocab_size).grids

    @property
    def columns(self) -> dict[str, Any]:
        """The settings that name the fields of the model's data. An export has lost its run's."""
        if self.settings or not self.generation_config.get(LABELS):
            return self.settings
        return {"prompt_field": "text", "completion_field": LABEL}

    def is_read_from(self, path: Path) -> bool:
        """Whether the model, or a base of it, has its weights at or under `path`."""
        own, path = Path(self.identity().name) if self.identity else None, path.resolve()
        if own and own.resolve().is_relative_to(path):
            return True
        if own and own.resolve() == path.parent and path.suffix in (".safetensors", ".json"):
            return True
        return self.base is not None and self.base().is_read_from(path)

    @property
    def sha256(self) -> str:
        """The checksum of its weights, which is empty for a preset."""
        return self.identity().sha256 if self.identity else ""

    def has_base(self, other: "ModelSource") -> bool:
        if self.base is None:
            return False
        return self.base().sha256 == other.sha256 or self.base().has_base(other)

    def reader(self, seed: int) -> WeightReader:
        """A reader of the model's weights, which for a preset are random."""
        return self.weights() if self.weights else random_weights(seed)


def _once(function: Callable[..., _T], *arguments: object) -> Callable[[], _T]:
    """A call that is put off until it is needed, and whose result is then cached."""
    return functools.cache(functools.partial(function, *arguments))


def open_model(name: str, base_model: str | None = None) -> ModelSource:
    """Open what `--model` names. `base_model` takes the place of the base that adapters name."""
    if name not in (*PRESETS, *hub.OPENAI_MODELS):
        run_folder.refuse_hidden_run(Path(name).expanduser())
    source = _open(name, base_model)
    if base_model and source.base is None:
        log.warning("--base-model has no effect: %s is a whole model.", name)
    elif base_model and source.settings and not source.has_base(_open(base_model)):
        raise UserError(
            f"{name} was not trained on the weights of --base-model {base_model}. To put its "
            "adapters onto another model, export them with --format peft first"
        )
    return source


def _open(name: str, base_model: str | None = None) -> ModelSource:
    if preset := PRESETS.get(name):
        return ModelSource(preset.config, open_tokenizer(preset.tokenizer), preset.recipe)
    if name in hub.OPENAI_MODELS:
        return _whole_model(hub.OPENAI_MODELS[name], generation_config=None)
    path = Path(name).expanduser()
    with reading(path):
        if name and path.is_dir():
            return _from_folder(path, base_model)
        if path.is_file():
            with path.open("rb") as file:  # Ollama's files have no suffix
                if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf":
                    return _from_gguf(path)
            inside_a_folder = path.suffix.lower() in (".json", ".safetensors")
            return _from_folder(path.parent, base_model) if inside_a_folder else _from_llmc(path)
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name)
    if looks_like_id and path.suffix.lower() not in (".bin", ".gguf") and not path.parent.exists():
        return _from_huggingface(name, base_model)
    raise UserError(
        f"--model {name} is not a folder, a file, a Hugging Face id such as "
        f"openai-community/gpt2, or one of: {', '.join([*PRESETS, *hub.OPENAI_MODELS])}"
    )


def _from_folder(path: Path, base_model: str | None) -> ModelSource:
    content = run_folder.content_of(path)
    if content == "checkpoint":
        return ModelSource.of(read_checkpoint(path, with_optimizer=False), base_model)
    if content != "run":
        return _from_huggingface(path, base_model)
    if checkpoint := RunFolder(path).for_use():
        return ModelSource.of(checkpoint, base_model)
    raise UserError(f"the run in {path} has saved no checkpoint yet")


def _likely_tokenizer(config: ModelConfig) -> Tokenizer:
    """The tokenizer of a model that comes with none."""
    return open_tokenizer("byte" if config.vocab_size == ByteTokenizer.vocab_size else "gpt2")


def _identity(source: Path | str, paths: list[Path], *more: str) -> Base:
    """A `Base` that identifies this model, by its weights' files and any `more` that it needs."""
    sha256 = hashlib.sha256(" ".join([*map(sha256_of, paths), *more]).encode()).hexdigest()
    if isinstance(source, Path):
        return Base(str(source.absolute()), None, sha256)
    return Base(source.partition("@")[0], hub.revision_of(paths[0]), sha256)


def _from_huggingface(source: Path | str, base_model: str | None = None) -> ModelSource:
    if isinstance(source, str):
        hub.refresh(source)
    hub.fetch(source, "config.json", peft.CONFIG)
    found = hub.fetch_optional(source, [peft.CONFIG, huggingface.GENERATION_CONFIG])
    generation_config = found.get(huggingface.GENERATION_CONFIG)
    if peft.CONFIG in found:
        return _from_peft(source, base_model, generation_config)
    return _whole_model(source, generation_config)


def _whole_model(source: Path | str, generation_config: Path | None) -> ModelSource:
    config = huggingface.read_config(source)
    tokenizer: Tokenizer = FileTokenizer(source)
    if isinstance(source, Path) and not any((source / n).exists() for n in (WHOLE, VOCAB)):
        # For any other model a guess would be wrong, so the tokenizer's first use fails.
        is_like_gpt2 = (
            0 <= config.vocab_size - GPT2_VOCAB_SIZE < 1024 and not config.rotary_fraction
        )
        if is_like_gpt2 or config.vocab_size == ByteTokenizer.vocab_size:
            tokenizer = _likely_tokenizer(config)
            log.info("%s has no tokenizer, so %s is assumed.", source, tokenizer.name)
    return ModelSource(
        config,
        tokenizer,
        weights=lambda: huggingface.read_weights(source, config),
        trained_length=config.context,
        identity=functools.cache(lambda: _identity(source, huggingface.weight_files(source))),
        generation_config=huggingface.read_generation_config(source, generation_config),
        model_type=huggingface.model_type_of(source),
    )


def _named_base(stored: dict[str, Any]) -> ModelSource:
    """The model that an adapter_config.json names."""
    name, revision = str(stored.get("base_model_name_or_path") or ""), stored.get("revision")
    if not name or name in PRESETS or run_folder.content_of(Path(name)) == "adapters":
        raise UserError("it must name a whole, trained model")
    if Path(name).exists():
        return _open(name)
    if (unquantised := re.sub(r"(-unsloth)?-bnb-[48]bit$", "", name)) != name:
        log.info("The adapters were trained on %s, and go onto %s.", name, unquantised)
        name, revision = unquantised, None
    if revision:
        name = f"{hub.OPENAI_MODELS.get(name, name)}@{revision}"
    is_id_without_owner = re.fullmatch(r"\w[\w.@-]*", name) and name not in hub.OPENAI_MODELS
    return _from_huggingface(name) if is_id_without_owner else _open(name)


def _base_of_adapters(source: Path | str, stored: dict[str, Any], weights: Path) -> ModelSource:
    """Open the adapters' base: any whole weights beside them, or else the model that they name."""
    if huggingface.is_folder_of_weights(source):
        return _whole_model(source, generation_config=None)
    remedy = "--base-model names another"
    where = f"the base_model_name_or_path in the {peft.CONFIG} of {source}"
    with explained(f"cannot open {where}: ", f". {remedy}"):
        base = _named_base(stored)
    sha256 = metadata_of(weights).get(peft.BASE_SHA256)
    if sha256 and base.identity is not None and base.identity().sha256 != sha256:
        raise UserError(
            f"the weights of {base.identity().name} have changed since the adapters of {source} "
            f"were trained on them: their checksum differs. Put that model back; or {remedy}"
        )
    return base


def _from_peft(
    source: Path | str, base_model: str | None, generation_config: Path | None
) -> ModelSource:
    stored, weights = read_json(hub.fetch(source, peft.CONFIG)), hub.fetch(source, peft.WEIGHTS)
    base = _open(base_model) if base_model else _base_of_adapters(source, stored, weights)
    if base.weights is None:
        raise UserError(f"--base-model {base_model} is a preset, and should be a trained model")
    grown = base.with_vocabulary(max(peft.trained_tokens(stored, str(source)), default=0) + 1)
    lora, with_adapters = peft.read(stored, weights, grown.config, str(source))
    if generation_config is not None:
        own = huggingface.read_generation_config(source, generation_config)
        grown = dataclasses.replace(grown, generation_config=own)
    has_tokenizer = hub.fetch_optional(source, [WHOLE, VOCAB])
    return dataclasses.replace(
        grown,
        tokenizer=FileTokenizer(source) if has_tokenizer else base.tokenizer,
        identity=lambda: _identity(source, [weights], str(lora.scale), base.sha256),
        lora=lora,
        unmerged=lambda: with_adapters(grown.reader(0)),
        base=lambda: base,
    ).with_merged_weights(is_rounded=False)


def _from_llmc(path: Path) -> ModelSource:
    file = llmc_files.open_model(path)
    return ModelSource(
        file.config,
        _likely_tokenizer(file.config),
        weights=lambda: file.weights,
        trained_length=file.config.context,
        identity=_once(_identity, path, [path]),
    )


def _from_gguf(path: Path) -> ModelSource:
    require_library("a GGUF file", "gguf")
    from gpt2._formats import gguf_file, gguf_reading

    model = gguf_reading.GGUFModel(file := gguf_file.GGUFFile(path))
    return ModelSource(
        model.config,
        FileTokenizer(path, functools.partial(gguf_tokenizer.files_in, file.keys, path)),
        weights=lambda: model.read,
        trained_length=model.config.context,
        identity=_once(_identity, path, [path]),
        generation_config=gguf_reading.generation_config_in(file.keys),
        grids=model.grids(),
    )


def _places_of(base: Base, folder: Path) -> Iterator[Path]:
    """Where a base may be: in its place, or moved together with the checkpoint in `folder`."""
    paths = [Path(base.name), (folder / (base.from_checkpoint or base.name)).resolve()]
    yield from filter(os.path.exists, paths)
    # The second is wrong in a linked copy of a checkpoint. But any move of a folder that holds both
    # leaves the end of the base's path as it was, and the checksum tells a wrong guess.
    parts = Path(base.name).parts
    for parent in folder.resolve().parents:
        for path in (parent.joinpath(*parts[start:]) for start in range(1, len(parts))):
            with contextlib.suppress(OSError, UserError):  # it may be out of bounds
                if path.is_file() or (path.is_dir() and run_folder.content_of(path)):
                    yield path


def find_base(base: Base, folder: Path, base_model: str | None) -> ModelSource:
    """Open the base model of the checkpoint in `folder`, and check that it is unchanged."""
    if base.revision is not None:
        openers = [_once(_from_huggingface, x) for x in (f"{base.name}@{base.revision}", base.name)]
    else:
        paths = dict.fromkeys(_places_of(base, folder))
        openers = [_once(_open, str(path), base_model) for path in paths]
    if base_model:
        openers.append(_once(_open, base_model))
    problems = []
    for opened in openers:
        try:
            source = opened()
            if source.sha256 == base.sha256:
                return source.with_merged_weights(base.is_rounded)
            if source.lora and source.base and huggingface.is_folder_of_weights(Path(base.name)):
                whole = source.base()  # an earlier release ignored adapters beside whole weights
                if whole.sha256 == base.sha256:
                    return whole
            problems.append("its weights have changed")
        except UserError as error:
            problems.append(str(error))
    problem = problems[0] if problems else "it is not there"
    raise UserError(
        f"{folder} needs the weights of {base.name}, but {problem}. Put that model back as it was, "
        "or name its new place with --base-model"
    )
