"""The Hugging Face Hub, through its own client: models' files, and listings.

A `source` is a local folder if it is a Path, and a model's id if it is a str. An id may end in @
and a revision.
"""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from gpt2._io import files, http
from gpt2.errors import UserError, without_secrets

log = logging.getLogger(__name__)

OPENAI_MODELS = {
    name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
}

# Only the revisions of pull requests and of converted datasets contain a slash.
_ADDRESS = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)


class MissingFileError(UserError):
    """The folder or the model has no such file."""


class OutOfReachError(MissingFileError):
    """The cache has no such file, and the Hub cannot be asked."""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _statuses(error: Exception) -> set[int | None]:
    """How the server has answered. The library reports some answers as being offline."""
    answers = [getattr(each, "response", None) for each in (error, error.__cause__)]
    return {getattr(answer, "status_code", None) for answer in answers}


def _is_absent(error: Exception) -> bool:
    """Whether the server has answered that a repository has no such file."""
    from huggingface_hub import errors

    return 404 in _statuses(error) and isinstance(error, errors.EntryNotFoundError)


def refresh(model: str) -> None:
    """Ask the Hub for a model's newest commit, which `fetch` then means. Offline, the old stays."""
    if not re.search("@[0-9a-f]{40}$", model):
        with contextlib.suppress(OutOfReachError):
            _download(model, "config.json")


def fetch(source: Path | str, *names: str) -> Path:
    """The path of the first of these files that `source` has. A cached one needs no network."""
    problem = MissingFileError(f"{source} has no {' or '.join(names)}")
    for name in names:
        try:
            path = source / name if isinstance(source, Path) else _cached_or_new(source, name)
            if path is not None and path.is_file():
                return path
        except OutOfReachError as error:
            problem = error
    raise problem


def _cached_or_new(model: str, name: str) -> Path | None:
    """The path of a model's file, or None if the model has no such file."""
    from huggingface_hub import try_to_load_from_cache

    # The cache gives a path, a mark for a file that is known not to exist, or None.
    cached, (repository, _, revision) = None, model.partition("@")
    with contextlib.suppress(ValueError):  # the download reports a name that is no id
        cached = try_to_load_from_cache(repository, name, revision=revision or None)
    if cached is None:
        return _download(model, name)
    return Path(cached) if isinstance(cached, str) else None


def revision_of(fetched: Path) -> str:
    """The commit that a downloaded file is from, which is the name of its folder in the cache."""
    return fetched.parent.name


def _download(model: str, name: str) -> Path | None:
    from huggingface_hub import constants, hf_hub_download

    problem = f"could not download {name} of {model} from Hugging Face"
    if not http.is_in_reach(f"{constants.ENDPOINT.rstrip('/')}/"):
        raise OutOfReachError(
            f"{problem}, which is out of reach: check the network and HF_HUB_OFFLINE, or pass a "
            "folder that holds the file"
        )
    repository, _, revision = model.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # the hub's HTTP library has types of its own, which vary by version
        if _is_absent(error):
            return None
        if {401, 403} & _statuses(error):
            raise UserError(
                f"{problem}: access was refused. Check the name; for a gated or private model, "
                "accept its terms on its page, and run `hf auth login` or set HF_TOKEN"
            ) from None
        raise UserError(f"{problem}: {_first_line(error)}. Check the name, or try later") from None


def fetch_optional(
    source: Path | str, names: Sequence[str], must_know: bool = False
) -> dict[str, Path]:
    """The paths of whichever of these files exist.

    Offline, one that is not cached is taken not to exist, unless the caller `must_know`.
    """
    found = {}
    for name in names:
        try:
            found[name] = fetch(source, name)
        except MissingFileError as error:
            if isinstance(error, OutOfReachError) and must_know:
                raise
    return found


@dataclass(frozen=True)
class Repository:
    """A repository on the Hub, at one revision."""

    kind: str  # "dataset", "space" or "model"
    name: str
    revision: str

    @staticmethod
    def parse(address: str) -> tuple["Repository", str]:
        """The repository of an hf:// address, and the path within it."""
        match = _ADDRESS.fullmatch(address)
        if match is None:
            raise UserError(f"{address} should look like hf://datasets/OWNER/NAME/FILES")
        revision = unquote(match["revision"] or "main")
        return Repository(match["kind"] or "model", match["name"], revision), match["path"] or ""

    def url(self, path: str) -> str:
        from huggingface_hub import hf_hub_url

        try:
            return hf_hub_url(self.name, path, repo_type=self.kind, revision=self.revision)
        except ValueError as error:
            raise UserError(f"{self.name} names no repository: {error}") from error

    def files_under(self, folder: str) -> list[str]:
        """The paths of a folder's files at any depth, or none if there is no such folder.

        If the Hub is unreachable, the last listing is used, so that cached shards still train.
        """
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        key = hashlib.sha256(self.url(f"{folder}/*").encode()).hexdigest()[:24]
        kept = files.cache_folder() / "listings" / f"{key}.json"
        try:
            entries = HfApi().list_repo_tree(
                self.name,
                folder or None,
                recursive=True,
                revision=self.revision,
                repo_type=self.kind,
            )
            paths = [entry.path for entry in entries if isinstance(entry, RepoFile)]
        except Exception as error:
            paths, cause = [], f"cannot list {self.name} on Hugging Face: {_first_line(error)}"
            if not _is_absent(error):
                if not kept.exists():
                    raise UserError(
                        f"{cause}. Check the name and the network; a private one needs HF_TOKEN"
                    ) from error
                log.warning("Using the last known list of files: %s.", without_secrets(cause))
                return list(files.read_json(kept)["files"])
        paths.sort(key=lambda path: path.split("/"))
        files.write_bytes(kept, json.dumps({"files": paths}).encode())
        return paths
