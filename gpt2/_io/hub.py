"""Finding a model's files in a folder, or downloading them from Hugging Face."""

import contextlib
from pathlib import Path

from gpt2.errors import UserError

OPENAI_MODELS = {
    name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
}


class MissingFileError(UserError):
    """The folder or the model is there, and has no such file."""


def fetch(source: Path | str, *names: str) -> Path:
    """The first of these files in a folder (a Path) or a Hugging Face model (a str).

    Downloads are cached, and a cached file needs no network.
    """
    missing = MissingFileError(f"{source} has no {' or '.join(names)}")
    if isinstance(source, Path):
        if found := next((source / name for name in names if (source / name).is_file()), None):
            return found
        raise missing

    from huggingface_hub import errors, hf_hub_download

    for name in names:
        with contextlib.suppress(OSError, ValueError, errors.EntryNotFoundError):
            return Path(hf_hub_download(source, name, local_files_only=True))
    for name in names:
        try:
            return Path(hf_hub_download(source, name))
        except Exception as error:  # the hub's HTTP library has its own types, by version
            # A mirror may answer with a bare 404, which the library reports as being offline.
            answers = [getattr(each, "response", None) for each in (error, error.__cause__)]
            absent = any(getattr(answer, "status_code", None) == 404 for answer in answers)
            if absent and isinstance(error, errors.EntryNotFoundError):
                continue
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise UserError(
                f"could not download {name} of {source} from Hugging Face: {cause}. "
                "Check the name and the network, or pass a folder that holds the file"
            ) from error
    raise missing
