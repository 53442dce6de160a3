"""Opening what `--data` names as corpora: datasets, files, folders, globs and URLs."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from gpt2._data.files import datasets, locations, token_files
from gpt2._data.files.documents import Reading
from gpt2._data.files.downloads import Downloads
from gpt2._data.files.locations import Found, Location, base_name, describe, name_of
from gpt2._data.files.records import PLAIN_TEXT, TABLE, format_by_name
from gpt2._data.files.shards import Shard
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus, RemoteCorpus, SourceFile, TextCorpus
from gpt2._data.tokens.token_store import TokenStore
from gpt2._io import files, text
from gpt2._io.background import Background, Progress, Watcher
from gpt2._settings import flag, shares
from gpt2._tokenizer.tokenizers import GPT2_VOCAB_SIZE, Tokenizer
from gpt2.config import DataConfig, TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_SCANNED_TOKENS = 1 << 26  # ids checked on opening; the loader checks the rest as it reads them


def anchored(pattern: str) -> str:
    """The pattern as an absolute path, so that it means the same from any working folder."""
    if pattern in datasets.NAMES or locations.is_remote(pattern):
        return pattern
    return str(Path(pattern).expanduser().absolute())


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """Silence the data's warnings during a first look, since opening it again will give them."""
    logger = logging.getLogger("gpt2._data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@dataclass
class Files:
    """The files of one corpus. Text comes last, since its length in tokens is not known yet."""

    how: Reading
    shards: list[tuple[SourceFile, Shard]] = field(default_factory=list)
    urls: list[SourceFile] = field(default_factory=list)  # of token files
    texts: list[SourceFile] = field(default_factory=list)

    def sources(self) -> list[SourceFile]:
        return [*(source for source, _ in self.shards), *self.urls, *self.texts]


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
        self.how = Reading.of(config)
        self.background, self._shard_tokens = Background(watcher), shard_tokens
        limit = None if config.cache_limit is None else int(config.cache_limit * 1e9)
        self._downloads = Downloads(self.background, limit)
        self._stores: list[TokenStore] = []
        self._notices: set[str] = set()
        self._settings_in_use: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.background.close([store.close for store in self._stores])

    def open(self, patterns: Sequence[str]) -> tuple[JoinedCorpus, JoinedCorpus | None]:
        """The training corpus and any validation corpus. No patterns mean the built-in text."""
        training, validation = self.find(patterns)
        return self._corpus(training), self._corpus(validation) if validation.sources() else None

    def find(self, patterns: Sequence[str]) -> tuple[Files, Files]:
        """The files for training and for validation. No text is tokenised yet."""
        training, validation = Files(self.how), Files(self.how)
        if not patterns:
            name = "Python's help text"
            shard = Shard.of(name, self.tokenizer.encode(datasets.builtin_text()))
            training.shards.append((SourceFile(name, None, name, PLAIN_TEXT), shard))
        for pattern in patterns:
            if pattern == datasets.SHAKESPEARE:
                self._add_shakespeare(training, validation)
            elif pattern in datasets.DATASETS:
                self._add_dataset(pattern, training, validation, is_alone=len(patterns) == 1)
            else:
                self.background.run(partial(self._add_files, pattern, training, validation))
        return training, validation

    def download(self, url: str) -> Path:
        """The local path of the file at a URL, which is downloaded unless it is cached."""
        return self._downloads.get(self, url)

    def warn_of_idle_flags(self) -> None:
        """Warn of each reading flag that applies to none of the data opened so far."""
        needs = {
            "text_field": "JSON, a table or Parquet",
            "prompt_field": "read as questions and answers",
            "completion_field": "read as questions and answers",
            "loss_on": "read as questions and answers",
            "encoding": "a file of text",
            "document_separator": "a file of text",
            "token_dtype": "a token file with no header",
            "split": "a Megatron dataset",
            "cache_limit": "a token file at a URL",
        }
        for name, kind in needs.items():
            is_given = getattr(self.config, name) is not None
            if name == "text_field":
                is_given = self.how.is_field_named
            if is_given and name not in self._settings_in_use:
                log.warning("%s has no effect: none of the data is %s.", flag(name), kind)

    def _notify(self, key: str, notice: str) -> None:
        """Log a warning, once for each `key`."""
        if key not in self._notices:
            self._notices.add(key)
            log.warning("%s", notice)

    def _add_shakespeare(self, *both: Files) -> None:
        name, path = datasets.SHAKESPEARE, self.download(datasets.SHAKESPEARE_URL)
        raw = files.read_small(path)
        if hashlib.sha256(raw).hexdigest() != datasets.SHAKESPEARE_SHA256:
            files.remove(path)
            raise UserError(f"{datasets.SHAKESPEARE_URL} did not give the known text: try again")
        source = SourceFile(name, None, name, "plain text with a document for each speech")
        has_new_tokenizer = isinstance(self.config, TrainConfig) and bool(self.config.new_tokenizer)
        parts = datasets.shakespeare_ids(raw.decode(), self.tokenizer, has_new_tokenizer)
        for found, ids in zip(both, parts, strict=True):
            found.shards.append((source, Shard.of(name, ids)))

    def _add_dataset(self, name: str, *both: Files, is_alone: bool) -> None:
        dataset = datasets.DATASETS[name]
        if dataset.tokenizer and self.tokenizer.vocab_size != GPT2_VOCAB_SIZE:
            raise UserError(f"{name} holds GPT-2's token ids: pass --tokenizer {dataset.tokenizer}")
        separator = self.how.separator or dataset.document_separator
        if separator != self.how.separator and not is_alone:
            raise UserError(
                f"to join {name} with other data, pass --document-separator '{separator}'"
            )
        for found, pattern in zip(both, (dataset.training, dataset.validation), strict=True):
            found.how = dataclasses.replace(self.how, separator=separator)
            self.background.run(partial(self._add_files, pattern, found, found, name))

    def _expand(self, pattern: str) -> Found:
        if locations.is_remote(pattern):
            return locations.expand_remote(pattern)
        if index := token_files.index_of(Path(pattern).expanduser()):
            return Found([index], in_folder=False)
        return locations.expand_local(pattern)

    def _add_files(self, pattern: str, training: Files, validation: Files, typed: str = "") -> None:
        """Classify the files of a pattern, and add each to `training` or to `validation`."""
        self.background.report(Progress(f"listing {locations.name_of_pattern(pattern)}", 0, None))
        found, typed = self._expand(pattern), locations.name_of_pattern(typed or pattern)
        indices = token_files.indices_among(found.locations)
        tokens: dict[Location, tuple[str, Shard | None]] = {}
        texts: list[Location] = []
        for done, location in enumerate(found.locations):
            self.background.report(Progress("opening", done, len(found.locations), False))
            if location in indices:
                continue
            start = token_files.first_bytes(location) if isinstance(location, Path) else None
            if opened := self._as_token_file(location, start):
                tokens[location] = opened
            elif not found.in_folder or locations.is_text_to_train_on(
                location, start and start[: text.START_BYTES], self.how.encoding
            ):
                texts.append(location)
        if found.in_folder:
            if tokens or indices:
                texts = []
            elif not texts:
                raise UserError(f"{pattern} holds no text and no token files")
            taken = {*indices, *tokens, *texts}
            if others := [name_of(each) for each in found.locations if each not in taken]:
                kind = "text to train on" if texts else "token files"
                log.warning("Leaving out what is not %s: %s.", kind, describe(others))

        for index in dict.fromkeys(indices.values()):
            self._add_megatron(index, typed, training, validation)
        targets = {"train": training, "validation": validation}
        for location, split in self._without_tests(list(tokens), are_tokens=True):
            kind, shard = tokens[location]
            source = SourceFile(name_of(location), location, typed, kind, is_text=False)
            if shard is None:
                targets[split].urls.append(source)
            else:
                targets[split].shards.append((source, shard))
        for location, split in self._without_tests(texts, are_tokens=False):
            kind = self._kind_of_text(location)
            targets[split].texts.append(SourceFile(name_of(location), location, typed, kind))

    def _without_tests(self, found: list[Location], are_tokens: bool) -> list[tuple[Location, str]]:
        """Each file with its split, "train" or "validation". The test split is left out."""
        pairs = list(zip(found, locations.splits_of(found, are_tokens), strict=True))
        if tests := [name_of(location) for location, split in pairs if split == "test"]:
            log.warning("Leaving out the test split: %s.", describe(tests))
        if not are_tokens and (unmarked := locations.unmarked_beside_splits(pairs)):
            log.warning(
                "Beside the training split, this is also trained on: %s. If it holds the "
                "validation data too, the validation will look too good.", describe(unmarked),
            )  # fmt: skip
        return [(location, split) for location, split in pairs if split != "test"]

    def _add_megatron(self, index: Path, typed: str, *both: Files) -> None:
        self._settings_in_use.add("split")
        parts = token_files.open_megatron(index, shares(self.config.split))
        for found, shard in zip(both, parts, strict=True):
            if shard is not None:
                source = SourceFile(
                    shard.name,
                    index.with_suffix(".bin"),
                    typed,
                    "a Megatron dataset",
                    is_text=False,
                )
                found.shards.append((source, shard))

    def _as_token_file(
        self, location: Location, start: bytes | None
    ) -> tuple[str, Shard | None] | None:
        """A token file's kind and its shard (None if remote). None for any other file."""
        if not isinstance(location, Path) or start is None:
            if not base_name(location).lower().endswith(token_files.SUFFIXES):
                return None
            self._settings_in_use |= {"cache_limit", "token_dtype"}
            return "token ids, downloaded as they are needed", None
        opened = token_files.open_token_file(
            location, str(location), start, self.config, self.vocab_size
        )
        if opened is not None and opened.has_no_header:
            self._settings_in_use.add("token_dtype")
            if self.tokenizer.name is not None and location.with_name("meta.pkl").exists():
                self._notify(
                    "meta.pkl",
                    f"The meta.pkl beside {location} is a pickle, which is never opened. These ids "
                    "need their own tokenizer, or samples will be nonsense: make it from the text "
                    "with `gpt2 tokenizer input.txt --characters --out chars`, and pass "
                    "--tokenizer chars.",
                )
        return None if opened is None else (opened.kind, opened.shard)

    def _kind_of_text(self, location: Location) -> str:
        """What a text file is read as. One in doubt is opened now, so that errors show early."""
        name = name_of(location)
        by_name = format_by_name(name)
        kind, may_be_json = (
            self.how.kind(by_name),
            self.how.is_field_named and by_name == PLAIN_TEXT,
        )
        if isinstance(location, Path) and (by_name == TABLE or may_be_json):
            with files.reading(location), location.open("rb") as file:
                opened = self.how.open(file, name)
            kind = opened.kind
            if opened.notice:
                self._notify(kind, opened.notice)
        self._settings_in_use |= {"encoding", "document_separator"}
        if kind != PLAIN_TEXT or not isinstance(location, Path):
            self._settings_in_use.add("text_field")
        return kind

    def _open_download(self, path: Path, url: str) -> Shard:
        name, start = name_of(url), token_files.first_bytes(path)
        files.refuse_lfs_pointer(name, start)
        opened = token_files.open_token_file(path, name, start, self.config, self.vocab_size)
        if opened is None:
            raise UserError(f"{name} is not a token file: the server may have sent a web page")
        return opened.shard

    def _corpus(self, found: Files) -> JoinedCorpus:
        budget = _SCANNED_TOKENS
        for _, shard in found.shards:
            if budget > 0:
                shard.check(shard.open()[:budget], self.vocab_size)
            budget -= shard.count

        name = describe([source.name for source in found.sources()])
        parts: list[Corpus] = []
        if found.shards:
            sources, shards = zip(*found.shards, strict=True)
            parts.append(Corpus(name, shards, sources))
        if found.urls:
            parts.append(RemoteCorpus(name, found.urls, self._downloads, self._open_download))
        if found.texts:
            self._stores.append(self.background.run(lambda: self._store_for(found)))
            text_name = describe([source.name for source in found.texts])
            parts.append(TextCorpus(text_name, found.texts, self._stores[-1], self.background))
        return JoinedCorpus(name, parts)

    def _store_for(self, found: Files) -> TokenStore:
        texts = [source.location for source in found.texts if source.location is not None]
        return TokenStore(
            texts,
            self.tokenizer,
            found.how,
            self.background,
            notify=self._notify,
            workers=self.config.workers,
            shard_tokens=self._shard_tokens,
        )
