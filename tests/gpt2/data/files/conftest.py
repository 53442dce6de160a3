"""Fixtures for the tests of reading files."""

import time
import types

import pytest

from gpt2._io import http, text
from tests.gpt2.data.server import Server


@pytest.fixture
def tiny_pieces(monkeypatch):
    """So that every character and line end gets split between two reads."""
    monkeypatch.setattr(text, "START_BYTES", 5)
    monkeypatch.setattr(text, "PIECE_BYTES", 1)


@pytest.fixture
def hub(monkeypatch):
    """A server that also stands in for Hugging Face."""
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 1e-5)
    no_waits = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_waits)
    monkeypatch.setattr(http, "_silent_until", {})
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    with Server() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield server
