"""Choosing a kernel's tile: from the user's own measurements, or else from `tile_table`.

A key is a kernel's name and then ever finer facts about the shape, as in
"attention_forward/16bit/d64/large". The longest listed prefix wins. Nothing is timed here: a
training run always makes the same launches, and so gives the same bits.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import triton

from kernels_triton._support import device
from kernels_triton._support.tile_table import LIBRARY, UNUSED, Tile, tables_for

__all__ = [
    "LIBRARY",
    "UNUSED",
    "Tile",
    "choose",
    "fingerprint",
    "forced",
    "load",
    "use_measured",
]

_measured: dict[str, Tile] = {}
_forced: dict[str, Tile] = {}
_watchers: list[dict[str, Tile]] = []


def load(rows: int) -> str:
    """How well this many rows fill a GPU, as a part of a key."""
    return "large" if rows >= 16384 else "small" if rows >= 2048 else "tiny"


def choose(kernel: str, *facts: str) -> Tile:
    """A copy of the tile for this kernel on the current device."""
    keys = ["/".join((kernel, *facts[:count])) for count in range(len(facts), -1, -1)]
    tables = (_forced, _measured, *tables_for(device.current()))
    tile = next(table[key] for table in tables for key in keys if key in table)
    for chosen in _watchers:
        chosen[keys[0]] = dict(tile)
    return dict(tile)


def use_measured(tiles: Mapping[str, Tile]) -> None:
    """From now on, prefer these tiles to the table's."""
    _measured.clear()
    _measured.update(tiles)


@contextlib.contextmanager
def forced(tiles: Mapping[str, Tile]) -> Iterator[dict[str, Tile]]:
    """Use these tiles inside the block. Yields a record of each full key and the tile it got."""
    before = dict(_forced)
    _forced.update(tiles)
    _watchers.append({})
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()
        _forced.clear()
        _forced.update(before)


def fingerprint() -> str:
    """Changes whenever stored measurements may no longer hold: with Triton, or with any kernel."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"triton {triton.__version__}, kernels {digest.hexdigest()[:12]}"
