"""Opening what `--data` names as corpora: datasets, files, folders, globs and URLs."""

import contextlib
import filecmp
import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Self

from gpt2._data.files import datasets, locations, token_files
from gpt2._data.files.documents import Reading
from gpt2._data.files.downloads import Downloads, Versions, cached_path
from gpt2._data.files.locations import Found, Location, describe, name_of
from gpt2._data.files.records import PLAIN_TEXT, TABLE, format_by_name
from gpt2._data.files.shards import Shard
from gpt2._data.source import DataState
from gpt2._data.tokens.corpus import Corpus, JoinedCorpus, RemoteCorpus, SourceFile, TextCorpus
from gpt2._data.tokens.token_store import TokenStore
from gpt2._data.tokens.token_stream import TokenStream, open_location
from gpt2._io import files, text
from gpt2._io.background import Background, Progress, Watcher
from gpt2._settings import flag, shares
from gpt2._tokenizer.tokenizers import GPT2_VOCAB_SIZE, Tokenizer
from gpt2.config import DataConfig, TrainConfig
from gpt2.errors import HIDDEN, UserError, without_secrets

log = logging.getLogger(__name__)

_SCANNED_TOKENS = 1 << 26  # ids checked on opening; the loader checks the rest as it reads them
_HELP_TEXT, _MEGATRON = "Python's help text", "a Megatron dataset"
_TOKENS_TO_COME = "token ids, downloaded as they are needed"  # a local file tells more, once open


def anchored(pattern: str) -> str:
    """A pattern to store: an absolute path, which holds in any folder, or a URL with no secret."""
    if pattern in datasets.NAMES or locations.is_remote(pattern):
        return without_secrets(pattern)
    return str(Path(pattern).expanduser().absolute())


class Opener:
    """Finds the files of each pattern once, and opens them on one background thread.

    A command has one, which it closes when the data is no longer read.
    """

    def __init__(
        self,
        config: DataConfig = DataConfig(),  # noqa: B008  (it is frozen)
        watcher: Watcher | None = None,
        saved: DataState | None = None,  # of a run that is resumed
    ) -> None:
        self.config, self.watcher, self.saved = config, watcher, saved
        self.background, self.hasher = Background(watcher), Background()
        limit = None if config.cache_limit is None else int(config.cache_limit * 1e9)
        is_bound = saved is not None and not getattr(config, "accept_changed_data", False)
        known = dict(saved.versions) if saved and is_bound else {}
        self.versions = Versions(known, self.background.pause, bool(saved and saved.is_upgraded))
        self._downloads = Downloads(self.background, limit, self.versions)
        self._found: dict[str, list[SourceFile]] = {}  # by pattern
        self.labels: dict[tuple[str, ...], list[str]] = {}  # by patterns, from `labels_in`
        self._stores: list[TokenStore] = []
        self.at_exit = contextlib.ExitStack()
        self._notices: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.at_exit.close()
        self.hasher.close()
        self.background.close([store.close for store in self._stores])

    @property
    def how(self) -> Reading:
        config = self.config
        is_named = "text_field" in config.stated or config.text_field != DataConfig.text_field
        return Reading(
            encoding=config.encoding,
            field=config.text_field,
            is_field_named=is_named,
            separator=config.document_separator,
            is_resumed=self.saved is not None,
        )

    def path_of(self, source: SourceFile) -> Path:
        """Where a file is on this machine's disk, if need be after a download."""
        location = source.location
        return location if isinstance(location, Path) else self.download(str(location))

    def read(self, source: SourceFile) -> IO[bytes]:
        """Open a file. One at a URL is read from its server, unless the cache has it."""
        location = source.location
        assert location is not None
        if isinstance(location, str) and self._downloads.refresh(location):
            location = cached_path(location)
        return open_location(location, self.versions)

    def download(self, url: str) -> Path:
        """The local path of the file at a URL, which is downloaded unless it is cached."""
        return self._downloads.get(self, url)

    def notify(self, notice: str, key: str = "") -> None:
        """Log a warning, but only the first of those that have the same `key` or the same text."""
        if (key or notice) not in self._notices:
            self._notices.add(key or notice)
            log.warning("%s", notice)

    def files(self, patterns: Sequence[str]) -> list[SourceFile]:
        """The files for training and for validation. No patterns mean the built-in text."""
        if not patterns:
            return [SourceFile(_HELP_TEXT, None, _HELP_TEXT, PLAIN_TEXT)]
        for pattern in patterns:
            if pattern not in self._found:
                self._found[pattern] = self.background.run(partial(self._find, pattern))
        return [source for pattern in patterns for source in self._found[pattern]]

    def _find(self, pattern: str) -> list[SourceFile]:
        if pattern == datasets.SHAKESPEARE:
            kind = "plain text with a document for each speech"
            return [SourceFile(pattern, None, pattern, kind)]
        if pattern not in datasets.DATASETS:
            return self._matches(pattern)
        dataset = datasets.DATASETS[pattern]
        return [
            replace(source, input=pattern, is_validation=is_validation)
            for own, is_validation in ((dataset.training, False), (dataset.validation, True))
            for source in self._matches(own)
        ]

    def _matches(self, pattern: str) -> list[SourceFile]:
        """The files that a path, a folder, a glob or a URL stands for, without a test split."""
        typed = locations.name_of_pattern(pattern)
        self.background.report(Progress(f"listing {typed}", 0, None))
        found = _expand(pattern)
        indices = token_files.indices_among(found.locations)
        tokens, texts = list[Location](), list[Location]()
        for done, location in enumerate(found.locations):
            self.background.report(Progress("opening", done, len(found.locations), False))
            if location in indices:
                continue
            start = token_files.first_bytes(location) if isinstance(location, Path) else None
            if token_files.holds_tokens(location, start, self.config):
                tokens.append(location)
            elif not found.in_folder or locations.is_text_to_train_on(
                location, start and start[: text.START_BYTES], self.how.encoding
            ):
                texts.append(location)
        if found.in_folder:
            if texts:  # a stray binary file among those is not taken for token ids
                tokens = [each for each in tokens if token_files.is_surely_tokens(each)]
            if tokens or indices:
                texts = []
            elif not texts:
                raise UserError(f"{pattern} holds no text and no token files")
            taken = {*indices, *tokens, *texts}
            if others := [name_of(each) for each in found.locations if each not in taken]:
                kind = "text to train on" if texts else "token files"
                log.warning("Leaving out what is not %s: %s.", kind, describe(others))

        data_files = [index.with_suffix(".bin") for index in dict.fromkeys(indices.values())]
        sources = [SourceFile(str(x), x, typed, _MEGATRON, is_text=False) for x in data_files]
        for some, is_text in ((tokens, False), (texts, True)):
            for location, is_validation in locations.without_test_split(some, not is_text):
                name = name_of(location)
                kind = format_by_name(name) if is_text else _TOKENS_TO_COME
                sources.append(SourceFile(name, location, typed, kind, is_text, is_validation))
        return sources

    def warn_of_idle_flags(self) -> None:
        """Warn of each reading flag that applies to none of the files found so far."""
        found = self.files(list(self._found))
        texts = [self._with_true_kind(x) for x in found if x.is_text_file]
        tokens = [source for source in found if source.kind == _TOKENS_TO_COME]
        needs = {
            "text_field": ("JSON, a table or Parquet", [x for x in texts if x.kind != PLAIN_TEXT]),
            "prompt_field": ("read as questions and answers", []),
            "completion_field": ("read as questions and answers", []),
            "loss_on": ("read as questions and answers", []),
            "encoding": ("a file of text", texts),
            "document_separator": ("a file of text", texts),
            "token_dtype": ("a token file with no header", tokens),
            "split": ("a Megatron dataset", [x for x in found if x.kind == _MEGATRON]),
            "cache_limit": ("a token file at a URL", [x for x in tokens if "://" in x.name]),
        }
        for name, (kind, such_files) in needs.items():
            is_given = (
                self.how.is_field_named if name == "text_field" else getattr(self.config, name)
            )
            if is_given and not such_files:
                log.warning("%s has no effect: none of the data is %s.", flag(name), kind)

    def open(
        self,
        patterns: Sequence[str],
        tokenizer: Tokenizer,
        vocab_size: int = 2**18,  # the model's, below which every id must be
        without: Sequence[SourceFile] = (),  # files that are scored, and so are not trained on
        *,
        shard_tokens: int | None = None,  # of tokenised text
        splits_by_speeches: bool = False,  # see `datasets.shakespeare_ids`
    ) -> tuple[JoinedCorpus, JoinedCorpus | None]:
        """The training corpus, and the validation corpus if the data comes with one."""
        for pattern in patterns if self.saved is None else ():
            texts = [source for source in self.files([pattern]) if source.is_text_file]
            training_names = [x.name for x in texts if not x.is_validation]
            locations.require_marked(training_names, len(training_names) < len(texts))
        local: list[tuple[SourceFile, Shard]] = []
        later: list[SourceFile] = []  # these are downloaded or tokenised as they are needed
        for source in self._unscored(self.files(patterns), without):
            dataset = datasets.DATASETS.get(source.input)
            if dataset and dataset.tokenizer and tokenizer.vocab_size != GPT2_VOCAB_SIZE:
                raise UserError(f"{source.input} holds GPT-2's token ids: pass --tokenizer gpt2")
            if source.location is None:
                local += self._built_in(source, tokenizer, splits_by_speeches)
            elif source.is_text:
                later.append(self._with_true_kind(source))
            elif isinstance(source.location, Path):
                local += self._token_file(source, source.location, tokenizer, vocab_size)
            else:
                later.append(source)
        budget = _SCANNED_TOKENS
        for _, shard in local:
            if budget > 0:
                shard.check(shard.open()[:budget], vocab_size)
            budget -= shard.count

        def corpus_of(is_validation: bool) -> JoinedCorpus:
            """Text comes last, since its length in tokens is not known yet."""
            ready = [each for each in local if each[0].is_validation == is_validation]
            urls = [x for x in later if x.is_validation == is_validation and not x.is_text]
            texts = [x for x in later if x.is_validation == is_validation and x.is_text]
            names = [source.name for source in (*(x for x, _ in ready), *urls, *texts)]
            name, parts = describe(names or [""]), list[Corpus]()
            if ready:
                parts.append(Corpus(name, [x for _, x in ready], [x for x, _ in ready]))
            if urls:
                open_file = partial(self._open_download, vocab_size=vocab_size)
                parts.append(RemoteCorpus(name, urls, self._downloads, open_file))
            if texts:
                parts.append(self._text_corpus(texts, tokenizer, shard_tokens))
            return JoinedCorpus(name, parts)

        training, validation = corpus_of(False), corpus_of(True)
        return training, validation if validation.sources else None

    def _unscored(
        self, sources: list[SourceFile], scored: Sequence[SourceFile]
    ) -> list[SourceFile]:
        """The files without the scored ones and any copies of those."""
        copies = [
            x for x in sources if not x.is_validation and any(_are_alike(x, y) for y in scored)
        ]
        rest = [source for source in sources if source not in copies]
        if copies and all(source.is_validation for source in rest):
            raise UserError(f"all of {sources[0].input} is validation data: pass other --data")
        if copies:
            self.notify(f"This is only validated on: {describe([each.name for each in copies])}.")
        return rest

    def _built_in(
        self, source: SourceFile, tokenizer: Tokenizer, splits_by_speeches: bool
    ) -> list[tuple[SourceFile, Shard]]:
        if source.name == _HELP_TEXT:
            return [(source, Shard.of(source.name, tokenizer.encode(datasets.builtin_text())))]
        raw = files.read_small(path := self.download(datasets.SHAKESPEARE_URL))
        if hashlib.sha256(raw).hexdigest() != datasets.SHAKESPEARE_SHA256:
            files.remove(path)
            raise UserError(f"{datasets.SHAKESPEARE_URL} did not give the known text: try again")
        parts = datasets.shakespeare_ids(raw.decode(), tokenizer, splits_by_speeches)
        return _as_splits(source, *(Shard.of(source.name, ids) for ids in parts))

    def _token_file(
        self, source: SourceFile, path: Path, tokenizer: Tokenizer, vocab_size: int
    ) -> list[tuple[SourceFile, Shard]]:
        if source.kind == _MEGATRON:
            index = path.with_suffix(".idx")
            return _as_splits(source, *token_files.open_megatron(index, shares(self.config.split)))
        shard, kind = token_files.open_token_file(path, source.name, self.config, vocab_size)
        is_guessed = isinstance(self.config, TrainConfig) and not self.config.tokenizer
        if is_guessed and tokenizer.name and not self.saved and path.with_name("meta.pkl").exists():
            raise UserError(
                f"the meta.pkl beside {path} shows that its ids have a tokenizer of their own, but "
                "pickles are never opened: make it from the text with `gpt2 tokenizer input.txt "
                "--characters --out chars`, and pass --tokenizer chars"
            )
        return [(replace(source, kind=kind), shard)]

    def _open_download(self, path: Path, url: str, vocab_size: int) -> Shard:
        name, start = name_of(url), token_files.first_bytes(path)
        files.refuse_lfs_pointer(name, start)
        if not token_files.holds_tokens(path, start, self.config):
            raise UserError(f"{name} is not a token file: the server may have sent a web page")
        return token_files.open_token_file(path, name, self.config, vocab_size)[0]

    def _with_true_kind(self, source: SourceFile) -> SourceFile:
        """A file whose name leaves its format in doubt is opened now, so that errors show early."""
        may_be_json = self.how.is_field_named and source.kind == PLAIN_TEXT
        if not (isinstance(source.location, Path) and (source.kind == TABLE or may_be_json)):
            return replace(source, kind=self.how.kind(source.kind))
        with self.read(source) as file:
            opened = self.how.open(file, source.name)
        if opened.notice:
            self.notify(opened.notice, key=opened.kind)
        return replace(source, kind=opened.kind)

    def _text_corpus(
        self, texts: list[SourceFile], tokenizer: Tokenizer, shard_tokens: int | None
    ) -> TextCorpus:
        places = [source.location for source in texts if source.location is not None]
        stream = TokenStream(
            places,
            tokenizer,
            self.how,
            self.background,
            self.versions,
            self.notify,
            self.config.workers,
        )
        self._stores.append(self.background.run(lambda: TokenStore(stream, shard_tokens)))
        name = describe([source.name for source in texts])
        return TextCorpus(name, texts, self._stores[-1], self.background)


def _expand(pattern: str) -> Found:
    if locations.is_remote(pattern) and HIDDEN in pattern:
        raise UserError(
            f"a run stores no password and no query of a URL: give {pattern} again in full, with "
            "--data or --val-data"
        )
    if locations.is_remote(pattern):
        return locations.expand_remote(pattern)
    if index := token_files.index_of(Path(pattern).expanduser()):
        return Found([index], in_folder=False)
    return locations.expand_local(pattern)


def _are_alike(first: SourceFile, second: SourceFile) -> bool:
    paths = first.location, second.location
    if not (isinstance(paths[0], Path) and isinstance(paths[1], Path)):
        return first.name == second.name and paths[0] == paths[1]
    with files.reading(paths[0]):
        return paths[0].samefile(paths[1]) or filecmp.cmp(paths[0], paths[1], shallow=False)


def _as_splits(
    source: SourceFile, training: Shard, validation: Shard | None
) -> list[tuple[SourceFile, Shard]]:
    held_out = [] if validation is None else [(replace(source, is_validation=True), validation)]
    return [(source, training), *held_out]


def validates_on_its_data(config: TrainConfig) -> bool:
    """Whether a run names the same files for both, which is meant so, as in llm.c's tests."""
    data, val_data = (set(map(os.path.realpath, x)) for x in (config.data, config.val_data))
    return data == val_data and bool(data)
