"""Reading a URL as a file, over connections that may fail at any moment."""

import contextlib
import hashlib
import io
import itertools
import logging
import os
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from gpt2.errors import UserError, without_secrets

log = logging.getLogger(__name__)

_T = TypeVar("_T")
Pause = Callable[[float], None]

TIMEOUT_SECONDS = 30.0  # without a byte from the server
FIRST_WAIT_SECONDS = 0.5  # doubles with each failure in a row
_LONGEST_WAIT_SECONDS = 60.0
_ATTEMPTS = 16  # in a row with no new byte: about nine minutes of waiting
_ATTEMPTS_AT_AN_UNKNOWN_HOST = 3  # a host that never answered is probably mistyped or unreachable
_HINTS = {
    401: "It may be private or mistyped; for Hugging Face, set HF_TOKEN",
    403: "Access is refused; for Hugging Face, accept the terms and set HF_TOKEN",
    404: "Check the name",
}

_answered: set[str] = set()  # the hosts that have answered at least once
_silent_until: dict[str, float] = {}  # for hosts that are out of reach: when to try them again


class _TransientError(Exception):
    """A failure that is worth retrying, after at least `wait` seconds."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


def shown(url: str) -> str:
    """The URL without any password or signature, for messages."""
    parts = urlsplit(without_secrets(url))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _certificates() -> str | bool:
    """The CA certificates to trust: those that requests is told of, or else Hugging Face's."""
    if os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        return True
    named = [os.environ.get(name, "") for name in ("SSL_CERT_FILE", "SSL_CERT_DIR")]
    return next((path for path in named if path and Path(path).exists()), True)


def _is_on_the_hub(url: str) -> bool:
    from huggingface_hub import constants

    return url.startswith(f"{constants.ENDPOINT.rstrip('/')}/")


def _is_switched_off(url: str) -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE and _is_on_the_hub(url)


def _headers_for(url: str) -> dict[str, str]:
    """The headers of a request to this address. Only Hugging Face itself gets the user's token."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if _is_switched_off(url):
        raise UserError(f"{shown(url)} is not in the cache, and HF_HUB_OFFLINE is set")
    return build_hf_headers() if _is_on_the_hub(url) else {}


def is_in_reach(url: str) -> bool:
    """Whether a server answers now. Asking a silent one takes long, so that counts for a minute."""
    import requests

    host = urlsplit(url).netloc
    if _is_switched_off(url) or time.monotonic() < _silent_until.get(host, 0):
        return False
    with (
        contextlib.suppress(requests.RequestException),
        requests.get(url, stream=True, timeout=10, verify=_certificates()) as response,
    ):
        if response.status_code not in (502, 503, 504):
            return True
    _silent_until[host] = time.monotonic() + 60
    return False


def version_of(url: str, pause: Pause) -> str:
    """What changes when the file at a URL does: its ETag, its date, or else its checksum."""
    with RemoteFile(url, pause) as remote:
        remote.connect()
        return remote.version or hashlib.file_digest(remote, "sha256").hexdigest()


def _get(url: str, **headers: str) -> Any:
    """Start a streaming GET. On a redirect to another host, requests drops the user's token."""
    import requests

    headers |= _headers_for(url) | {"Accept-Encoding": "identity"}
    response = requests.get(
        url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS, verify=_certificates()
    )
    _answered.add(urlsplit(url).netloc)
    if (status := response.status_code) in (200, 206, 416):
        return response
    response.close()
    if status in (408, 425, 429) or status >= 500:
        asked = response.headers.get("Retry-After", "")
        raise _TransientError(f"HTTP {status}", min(int(asked), 300) if asked.isdecimal() else 0)
    raise UserError(
        f"cannot download {shown(url)}: HTTP {status}. {_HINTS.get(status, '')}".strip()
    )


def _with_retries(url: str, pause: Pause, attempt: Callable[[], _T]) -> _T:
    """Call `attempt` until it succeeds, with exponential backoff after network failures."""
    import requests
    import urllib3

    for failures in itertools.count(1):
        try:
            return attempt()
        except (_TransientError, requests.RequestException, urllib3.exceptions.HTTPError) as error:
            cause = str(error) if isinstance(error, _TransientError) else type(error).__name__
            known = urlsplit(url).netloc in _answered
            if failures >= (_ATTEMPTS if known else _ATTEMPTS_AT_AN_UNKNOWN_HOST):
                raise UserError(
                    f"cannot download {shown(url)}: {cause}, {failures} times in a row. "
                    "Check the address and the network"
                ) from None  # the library's own message has the URL's query
            wait = min(FIRST_WAIT_SECONDS * 2 ** (failures - 1), _LONGEST_WAIT_SECONDS)
            wait = max(wait * random.uniform(0.75, 1), getattr(error, "wait", 0))
            if wait > 3:
                log.warning("%s: %s. Trying again in %.0f s.", shown(url), cause, wait)
            pause(wait)
    raise AssertionError


class RemoteFile(io.RawIOBase):
    """A URL as a seekable file. After a failure or a seek, it requests the rest by HTTP range.

    `version` is the ETag or Last-Modified header. If it changes, reading raises UserError.
    """

    def __init__(self, url: str, pause: Pause, version: str | None = None) -> None:
        self.url, self.version, self._pause = url, version, pause
        self.size: int | None = None  # unknown until the server or the caller sets it
        self._position = 0
        self._response: Any = None
        self._is_encoded = False
        self._unwanted = 0  # bytes to skip, where the server ignores ranges

    def connect(self) -> None:
        """Learn `size` and `version` without reading."""
        _with_retries(self.url, self._pause, self._connect)

    def _connect(self) -> None:
        if self._response is not None:
            return
        ranged = {"Range": f"bytes={self._position}-"} if self._position else {}
        self._response = response = _get(self.url, **ranged)
        # Some servers compress a file whatever we ask. Their ranges and lengths then count the
        # compressed bytes, so the file can only be read from its start.
        is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
        if ranged and response.status_code != 200 and (is_encoded or self._is_encoded):
            self._disconnect()
            self._response = response = _get(self.url)
        self._is_encoded = is_encoded or self._is_encoded
        headers = response.headers
        span = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", headers.get("Content-Range", ""))
        start, size = (span[1], span[2]) if span else (0, headers.get("Content-Length", ""))
        if response.status_code == 416:  # nothing lies past our position
            start, size = self._position, size if span else str(self._position)
        elif (version := headers.get("ETag") or headers.get("Last-Modified")) is not None:
            if version != (self.version or version):
                self._disconnect()
                raise UserError(
                    f"{shown(self.url)} has changed on the server since it was first read: start "
                    "anew, or resume with --accept-changed-data"
                )
            self.version = version
        if size.isdecimal() and not self._is_encoded:
            self.size = int(size)
        self._unwanted = self._position - int(start or 0)
        if self._unwanted < 0:
            self._disconnect()
            raise _TransientError("the server sent the wrong range")

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def _read(self, most: int) -> bytes:
        try:
            self._connect()
            while self.size is None or self._position < self.size:
                count = min(self._unwanted, 1 << 20) or most
                piece: bytes = self._response.raw.read1(count, decode_content=True)
                if not piece and self.size is not None:
                    raise _TransientError("the connection ended early")
                if not piece or not self._unwanted:
                    return piece
                self._unwanted -= len(piece)
        except BaseException:
            self._disconnect()
            raise
        return b""

    def readinto(self, buffer: Any) -> int:
        self._pause(0)
        if not len(buffer) or (self.size is not None and self._position >= self.size):
            return 0
        piece = _with_retries(self.url, self._pause, lambda: self._read(len(buffer)))
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self.size is None:
            self.connect()
            if self.size is None:
                raise UserError(f"the server does not say how long {shown(self.url)} is")
        position = offset + (0, self._position, self.size or 0)[whence]
        if position != self._position:
            self._disconnect()
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._disconnect()
        super().close()
