"""One checkpoint in our own format: safetensors files and a manifest. See docs/formats.md."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._data.source import DataState
from gpt2._formats import upgrades
from gpt2._formats.tensor_file import TensorFiles
from gpt2._io import hub
from gpt2._io.files import json_bytes, parse_json, read_small, sha256_of, sync
from gpt2._model.architecture import ModelConfig
from gpt2._model.lora import Lora
from gpt2._model.spec import Spec, WeightReader
from gpt2._model.transformer import specs
from gpt2._tokenizer import tokenizers
from gpt2._tokenizer.tokenizer_files import FILE_NAMES
from gpt2.errors import DivergedError, UserError

FORMAT_VERSION = 4
MANIFEST = "checkpoint.json"
WEIGHTS, REFERENCES = "weights", "references"
_WRITERS = 3  # how many files are written at once; each is in host memory twice

Tensors = Mapping[str, NDArray[Any]]


class DamagedError(UserError):
    """A checkpoint's file is missing, or is not what was written."""


@dataclass(frozen=True)
class Base:
    """The base model, which holds the frozen weights that a checkpoint leaves out."""

    name: str  # a Hugging Face id, or an absolute path
    revision: str | None  # the commit, for an id
    sha256: str  # of the checksums of its weights' files
    from_checkpoint: str | None = None  # the relative path to it, or to the run's own copy of it
    is_rounded: bool = False  # by its run's --frozen-dtype; format 3 took the original weights


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that a checkpoint holds besides its tensors and its tokenizer."""

    step: int
    model: ModelConfig
    trained_length: int  # positions from here on still have their random embeddings
    documents: bool  # whether the data had end-of-text tokens, after which a sample can start
    settings: dict[str, Any]
    optimizer: dict[str, Any]  # from `Optimizer.counters`
    data: DataState
    bad_steps: int  # how many of the latest steps in a row were not finite
    lora: Lora | None = None
    base: Base | None = None  # None if the checkpoint holds every weight
    # Under local steps: `optimizer` for each replica after the first.
    replicas: list[dict[str, Any]] = field(default_factory=list)
    generation_config: dict[str, Any] = field(default_factory=dict)  # of the model that it began as
    validation_checksum: int | None = None  # of the rows that its validations score
    began_as: Base | None = None  # under DPO, the starting model, unless that is a preset
    given_to_minutes: list[str] | None = None  # the user's settings, if `--minutes` sized the model


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been verified. Its tensors are read on demand."""

    folder: Path
    manifest: Manifest
    tokenizer: tokenizers.Tokenizer
    files: list[str]
    weights_sha256: str
    sha256: str  # of everything in it

    def weights(self, read_base: WeightReader | None = None) -> WeightReader:
        """A reader of the weights and any adapters. `read_base` supplies those not stored here."""
        config, lora = self.manifest.model, self.manifest.lora
        wanted = specs(config) + (lora.specs(specs(config), config) if lora else [])
        if read_base is None:
            return self.tensors(WEIGHTS, wanted)
        held = self._files_of(WEIGHTS).names
        read = self.tensors(WEIGHTS, [spec for spec in wanted if spec.name in held])
        return lambda spec: read(spec) if spec.name in held else read_base(spec)

    def holds(self, kind: str) -> bool:
        """Whether the checkpoint has tensors of this kind, such as "weights"."""
        return any(name.startswith(f"{kind}-") for name in self.files)

    def _files_of(self, kind: str) -> TensorFiles:
        return TensorFiles(self.folder / name for name in self.files if name.startswith(f"{kind}-"))

    def arrays(self, kind: str) -> dict[str, NDArray[Any]]:
        """The arrays of a kind that is no tensor of the model's, as they are stored."""
        from safetensors.numpy import load_file

        return load_file(self.folder / f"{kind}-00000.safetensors")

    def tensors(self, kind: str, wanted: Iterable[Spec]) -> WeightReader:
        """A reader of one kind of tensor, weights or optimizer state, for these parameters."""
        stored = self._files_of(kind)
        for spec in wanted:
            stored.require(spec.name, spec.shape)
        return lambda spec: stored.read(spec.name)


def _digest(content: dict[str, Any]) -> str:
    """A manifest's checksum.

    All format versions compute it alike, so that corruption is not mistaken for a newer format.
    """
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def require_known_version(path: Path, content: dict[str, Any]) -> None:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise UserError(f"{path} was not written by a run of this trainer: choose another --out")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade the package"
        )


def write_file(path: Path, content: bytes) -> str:
    """Write and sync a file, and return its checksum. Rank 0 cannot sync for another machine."""
    path.write_bytes(content)
    sync(path)
    return hashlib.sha256(content).hexdigest()


def write_parts(folder: Path, parts: Iterable[tuple[str, int, Tensors]]) -> dict[str, str]:
    """Write a safetensors file for each (kind, number, tensors), and return their checksums.

    `parts` is consumed to its end even after a failure, since producing it may involve other ranks.
    """
    from safetensors.numpy import save

    def write_part(name: str, tensors: Tensors) -> str:
        if not all(np.isfinite(values).all() for values in tensors.values()):
            raise DivergedError(
                "training diverged: the model is no longer finite, and was not saved. "
                "Lower --lr, or raise --warmup-steps"
            )
        folder.mkdir(exist_ok=True)  # a network file system may not show it yet
        return write_file(folder / name, save(dict(tensors)))

    jobs: dict[str, Future[str]] = {}
    with ThreadPoolExecutor(_WRITERS) as pool:
        for kind, number, tensors in parts:
            name = f"{kind}-{number:05d}.safetensors"
            jobs[name] = pool.submit(write_part, name, tensors)
            wait(list(jobs.values())[: 1 - _WRITERS])
    return {name: job.result() for name, job in jobs.items()}


def write_manifest(
    folder: Path, manifest: Manifest, tokenizer_name: str | None, checksums: Mapping[str, str]
) -> None:
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    if manifest.lora is not None:
        fields["lora"]["targets"] = sorted(manifest.lora.targets)
    fields |= {"tokenizer": tokenizer_name, "files": dict(sorted(checksums.items()))}
    (folder / MANIFEST).write_bytes(json_bytes(fields | {"sha256": _digest(fields)}))


def _check_file(path: Path, digest: str) -> None:
    if not path.exists():
        raise DamagedError(f"{path} is missing")
    if sha256_of(path) != digest:
        raise DamagedError(f"{path} is damaged: its checksum does not match")


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise DamagedError(f"{path} is missing")
    raw = read_small(path)
    try:
        fields = parse_json(path, raw)
    except UserError as error:
        raise DamagedError(str(error)) from error
    if fields.pop("sha256", None) != _digest(fields):
        raise DamagedError(f"{path} is damaged: its checksum does not match")
    require_known_version(path, fields)
    return fields


def read_checkpoint(folder: Path, *, with_optimizer: bool) -> Checkpoint:
    """Open a checkpoint and verify its checksums. Raises DamagedError if one fails."""
    fields = _read_manifest(folder / MANIFEST)
    try:
        files, name = fields["files"], fields["tokenizer"]
        fields = upgrades.upgrade(fields)
        stored = {each.name: fields[each.name] for each in dataclasses.fields(Manifest)}
        stored["data"] = DataState.of(fields["data"])
        stored["model"] = ModelConfig(**fields["model"])
        if lora := fields["lora"]:
            targets, tokens = frozenset(lora["targets"]), tuple(lora.get("tokens", ()))
            stored["lora"] = Lora(lora["rank"], lora["alpha"], targets, tokens)
        for key in ("base", "began_as"):
            stored[key] = Base(**fields[key]) if fields[key] else None
    except (KeyError, TypeError) as error:
        raise DamagedError(f"{folder / MANIFEST} is incomplete: {error!r}") from error
    tokenizer_files = [file for file in files if file in FILE_NAMES]
    weights = {file: digest for file, digest in files.items() if file.startswith(f"{WEIGHTS}-")}
    wanted = [f for f in files if with_optimizer or f in tokenizer_files or f in weights]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: _check_file(folder / file, files[file]), wanted))

    # They are read now, since a resumed run goes on to remove this folder.
    contents = {file: read_small(folder / file) for file in tokenizer_files}
    if name == "byte":
        tokenizer: tokenizers.Tokenizer = tokenizers.ByteTokenizer(contents)
    elif contents:
        tokenizer = tokenizers.FileTokenizer(hub.OPENAI_MODELS.get(name, folder), contents)
    else:
        tokenizer = tokenizers.open_tokenizer(name or str(folder))
    base_sha256 = stored["base"] and stored["base"].sha256
    weights_sha256 = _digest(weights | {"base": base_sha256, "lora": fields["lora"]})
    return Checkpoint(
        folder, Manifest(**stored), tokenizer, wanted, weights_sha256, _digest(fields)
    )
