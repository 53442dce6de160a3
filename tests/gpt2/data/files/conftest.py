"""Fixtures for the tests of reading files."""

import pytest

from gpt2._io import text


@pytest.fixture
def tiny_pieces(monkeypatch):
    """So that every character and line end gets split between two reads."""
    monkeypatch.setattr(text, "START_BYTES", 5)
    monkeypatch.setattr(text, "PIECE_BYTES", 1)
