"""The Hugging Face Hub, through its own client: models' files, listings and the access token.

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

from gpt2._io import files
from gpt2.errors import UserError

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
    """The folder or the model exists, but has no such file."""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _is_absent(error: Exception) -> bool:
    """Whether the server has answered that a repository has no such file."""
    from huggingface_hub import errors

    # A mirror may answer with a bare 404, which the library reports as being offline.
    answers = [getattr(each, "response", None) for each in (error, error.__cause__)]
    is_404 = any(getattr(answer, "status_code", None) == 404 for answer in answers)
    return is_404 and isinstance(error, errors.EntryNotFoundError)


def fetch(source: Path | str, *names: str) -> Path:
    """The path of the first of these files that `source` has. A cached one needs no network."""
    missing = MissingFileError(f"{source} has no {' or '.join(names)}")
    if isinstance(source, Path):
        for name in names:
            if (source / name).is_file():
                return source / name
        raise missing

    from huggingface_hub import try_to_load_from_cache

    # The cache gives a path, a mark for a file that is known not to exist, or None.
    cached, (model, _, revision) = {}, source.partition("@")
    with contextlib.suppress(ValueError):  # the download below reports a name that is no id
        cached = {
            name: try_to_load_from_cache(model, name, revision=revision or None) for name in names
        }
    for found in cached.values():
        if isinstance(found, str):
            return Path(found)
    for name in names:
        if cached.get(name) is None and (path := _download(source, name)) is not None:
            return path
    raise missing


def revision_of(fetched: Path) -> str:
    """The commit that a downloaded file is from, which is the name of its folder in the cache."""
    return fetched.parent.name


def _download(model: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        repository, _, revision = model.partition("@")
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # the hub's HTTP library has types of its own, which vary by version
        if _is_absent(error):
            return None
        raise UserError(
            f"could not download {name} of {model} from Hugging Face: {_first_line(error)}. "
            "Check the name and the network, or pass a folder that holds the file"
        ) from error


def fetch_optional(source: Path | str, names: Sequence[str]) -> dict[str, Path]:
    """The paths of whichever of these files exist. Offline, only cached ones are found."""
    found, unknown = {}, []
    for name in names:
        try:
            found[name] = fetch(source, name)
        except MissingFileError:
            continue
        except UserError:
            unknown.append(name)
    if unknown:
        log.info("Hugging Face is out of reach, so %s is taken to have no %s.", source, unknown[0])
    return found


def headers_for(url: str) -> dict[str, str]:
    """The headers of a request to this address. Only Hugging Face itself gets the user's token."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if not url.startswith(f"{constants.ENDPOINT.rstrip('/')}/"):
        return {}
    if constants.HF_HUB_OFFLINE:
        raise UserError(f"{url.partition('?')[0]} is not in the cache, and HF_HUB_OFFLINE is set")
    return build_hf_headers()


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
                log.warning("Using the last known list of files: %s.", cause)
                return list(files.read_json(kept)["files"])
        paths.sort(key=lambda path: path.split("/"))
        files.write_bytes(kept, json.dumps({"files": paths}).encode())
        return paths
