"""What `--data` means: names, files, folders, globs and URLs, opened as corpora."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Self

from gpt2._data import datasets, documents, locations, megatron, text, token_files
from gpt2._data.background import Background, Watcher
from gpt2._data.corpus import Corpus, JoinedCorpus, RemoteCorpus, TextCorpus
from gpt2._data.downloads import Downloads, file_name
from gpt2._data.locations import Location, describe, name_of
from gpt2._data.shards import Shard
from gpt2._data.token_store import TokenStore
from gpt2._data.tokenizers import GPT2_VOCAB_SIZE, Tokenizer
from gpt2._io import files
from gpt2._settings import shares
from gpt2.config import DataConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_SCANNED_TOKENS = 1 << 26  # checked at the start; the loader checks the rest as it reads them
_VALIDATION_NAME = re.compile(r"(?<![a-z])val(id(ation)?)?(?![a-z])", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)


def anchored(pattern: str) -> str:
    """The same data, from any working folder."""
    if pattern in datasets.NAMES or locations.is_remote(pattern):
        return pattern
    return str(Path(pattern).expanduser().absolute())


@dataclass
class _Inputs:
    """Token files come first in a corpus, since only text is of unknown length."""

    config: DataConfig
    shards: list[Shard] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)  # of token files
    texts: list[Location] = field(default_factory=list)

    def names(self) -> list[str]:
        return [*(shard.name for shard in self.shards), *map(name_of, [*self.urls, *self.texts])]


class Opener:
    """Opens corpora that share one background thread. Close it when they are no longer read."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        config: DataConfig = DataConfig(),  # noqa: B008  (it is frozen)
        watcher: Watcher | None = None,
        shard_tokens: int | None = None,  # of tokenised text
    ) -> None:
        self.tokenizer, self.vocab_size, self.config = tokenizer, vocab_size, config
        self.background, self._shard_tokens = Background(watcher), shard_tokens
        limit = None if config.cache_limit is None else int(config.cache_limit * 1e9)
        self._downloads = Downloads(self.background, limit)
        self._stores: list[TokenStore] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.background.close(finally_=[store.close for store in self._stores])

    def open(self, patterns: Sequence[str]) -> tuple[Corpus, Corpus | None]:
        """The data, and the validation data that comes with it, if any. None at all is built in."""
        if not patterns:
            name = "Python's help text"
            return Corpus(name, [Shard.of(name, self.tokenizer.encode(text.builtin_text()))]), None
        training, validation = _Inputs(self.config), _Inputs(self.config)
        for pattern in patterns:
            if pattern == datasets.SHAKESPEARE:
                self._add_shakespeare(training, validation)
            elif dataset := datasets.DATASETS.get(pattern):
                self._add_dataset(pattern, dataset, training, validation, alone=len(patterns) == 1)
            else:
                self._add_files(pattern, training, validation)
        return self._corpus(training), self._corpus(validation) if validation.names() else None

    def download(self, url: str) -> Path:
        """A whole file, from the cache if it is there."""
        return self._downloads.get(self, url)

    def _add_megatron(self, index: Path, *both: _Inputs) -> None:
        parts = megatron.open_dataset(index, shares(self.config.split))
        for inputs, shard in zip(both, parts, strict=True):
            inputs.shards += filter(None, [shard])

    def _add_shakespeare(self, *both: _Inputs) -> None:
        path = self.download(datasets.SHAKESPEARE_URL)
        raw = files.read_small(path)
        if hashlib.sha256(raw).hexdigest() != datasets.SHAKESPEARE_SHA256:
            files.remove(path)
            raise UserError(f"{datasets.SHAKESPEARE_URL} did not give the known text: try again")
        parts = datasets.shakespeare_ids(raw.decode(), self.tokenizer)
        for inputs, ids in zip(both, parts, strict=True):
            inputs.shards.append(Shard.of(datasets.SHAKESPEARE, ids))

    def _add_dataset(
        self, name: str, dataset: datasets.Dataset, *both: _Inputs, alone: bool
    ) -> None:
        if dataset.tokenizer and self.tokenizer.vocab_size != GPT2_VOCAB_SIZE:
            raise UserError(f"{name} holds GPT-2's token ids: pass --tokenizer {dataset.tokenizer}")
        separator = self.config.document_separator or dataset.document_separator
        if separator != self.config.document_separator and not alone:
            raise UserError(
                f"to join {name} with other data, pass --document-separator '{separator}'"
            )
        for inputs, pattern in zip(both, (dataset.training, dataset.validation), strict=True):
            inputs.config = dataclasses.replace(self.config, document_separator=separator)
            self._add_files(pattern, inputs, inputs)

    def _find(self, pattern: str) -> tuple[Sequence[Location], bool]:
        """The files, and whether they were found in a folder and so may be of any kind."""
        if locations.is_remote(pattern):
            background = self.background
            job = background.submit(lambda: locations.expand_remote(pattern, background.pause))
            return background.result(job)
        index = megatron.index_of(Path(pattern).expanduser())
        return ([index], False) if index else locations.expand_local(pattern)

    def _add_files(self, pattern: str, training: _Inputs, validation: _Inputs) -> None:
        found, in_folder = self._find(pattern)
        indices: dict[Location, Path] = {}  # each file of a Megatron dataset, with its index
        tokens: dict[Location, Shard | str] = {}
        texts: list[Location] = []
        for each in found:
            if isinstance(each, Path) and (index := megatron.index_of(each)):
                indices[each] = index
            elif held := self._token_file(each):
                tokens[each] = held
            else:
                texts.append(each)
        if in_folder:
            texts = [] if tokens or indices else list(filter(self._is_data, texts))
            if not (taken := {*indices, *tokens, *texts}):
                raise UserError(f"{pattern} holds no text and no token files")
            if others := [name_of(each) for each in found if each not in taken]:
                kind = "text to train on" if texts else "token files"
                log.warning("Leaving out what is not %s: %s.", kind, describe(others))
        for index in dict.fromkeys(indices.values()):
            self._add_megatron(index, training, validation)
        training.texts += texts

        held_out = {each for each in tokens if _VALIDATION_NAME.search(_base_name(each))}
        for each, held in tokens.items():
            inputs = validation if each in held_out and len(held_out) < len(tokens) else training
            if isinstance(held, Shard):
                inputs.shards.append(held)
            else:
                inputs.urls.append(held)

    def _token_file(self, location: Location) -> Shard | str | None:
        if isinstance(location, Path):
            return token_files.open_token_file(
                location, str(location), self.config, self.vocab_size
            )
        return location if file_name(location).lower().endswith(token_files.SUFFIXES) else None

    def _is_data(self, location: Location) -> bool:
        if _ABOUT_THE_DATA.fullmatch(_base_name(location)):
            return False
        if not isinstance(location, Path):
            return True
        with files.reading(location), location.open("rb") as file:
            start = file.read(text.START_BYTES)
        if location.suffix.lower() == ".txt" or documents.holds_records(location.name):
            return True  # and if it is not text after all, the user should hear of it
        return documents.has_magic(start) or not text.why_not_text(start, self.config.encoding)

    def _open_download(self, path: Path, url: str) -> Shard:
        with files.reading(path), path.open("rb") as file:
            files.refuse_lfs_pointer(name_of(url), file.read(64))
        if shard := token_files.open_token_file(path, name_of(url), self.config, self.vocab_size):
            return shard
        raise UserError(f"{name_of(url)} is not a token file: the server may have sent a web page")

    def _corpus(self, inputs: _Inputs) -> Corpus:
        budget, parts = _SCANNED_TOKENS, list[Corpus]()
        for shard in inputs.shards:
            if budget > 0:
                shard.check(shard.open()[:budget], self.vocab_size)
            budget -= shard.count
        name = describe(inputs.names())
        if inputs.shards:
            parts.append(Corpus(name, inputs.shards))
        if inputs.urls:
            parts.append(RemoteCorpus(name, inputs.urls, self._downloads, self._open_download))
        if inputs.texts:
            store = TokenStore(
                inputs.texts, self.tokenizer, inputs.config, self.background, self._shard_tokens
            )
            self._stores.append(store)
            parts.append(
                TextCorpus(describe([*map(name_of, inputs.texts)]), store, self.background)
            )
        return JoinedCorpus(name, parts)


def _base_name(location: Location) -> str:
    return location.name if isinstance(location, PurePath) else file_name(location)
