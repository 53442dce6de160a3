"""The errors that commands report as one message, with no traceback."""

import contextlib
import re
from collections.abc import Iterator
from importlib.util import find_spec

__all__ = ["DeviceError", "DivergedError", "LostRankError", "UserError"]

HIDDEN = "***"  # in the place of a secret
_USER_AND_PASSWORD = re.compile(r"(\w\w:/+)(?:[^/\s:]*:(?!\d+/)\S*|(?<=//)[^/\s]*)@")
_QUERY = re.compile(r"(\w\w:/+[^\s?#]*[?#])(?!(?:raw|download|dl)=\w{1,4}(?:\s|$))\S+")


def without_secrets(text: str) -> str:
    """The text with each URL's password hidden, and its query too, which may be a signature."""
    text = _USER_AND_PASSWORD.sub(rf"\1{HIDDEN}@", text)
    return _QUERY.sub(rf"\1{HIDDEN}", text)


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class DeviceError(RuntimeError):
    """A kernel did not compile or run on the GPU, or gave a wrong result in the self-check."""


class DivergedError(Exception):
    """Training met several non-finite losses or gradients in a row."""


class LostRankError(Exception):
    """Another process of the job has died, or has not answered in time."""


@contextlib.contextmanager
def explained(before: str = "", after: str = "") -> Iterator[None]:
    """Add words to the message of a UserError in the block, such as its place or a remedy."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{before}{error}{after}") from error


def require_library(feature: str, *names: str) -> None:
    """Refuse a feature whose libraries are missing, with a pip command that works anywhere."""
    if missing := [name for name in names if not find_spec(name)]:
        raise UserError(
            f"{feature} needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`"
        )
