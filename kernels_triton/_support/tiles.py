"""Choosing a kernel's tile: from the user's own measurements, or else from `tile_table`.

A key is a kernel's name and then ever finer facts about the shape, as in
"attention_forward/16bit/d64/large". The longest listed prefix wins. Nothing is timed here: a
training run always makes the same launches, and so gives the same bits.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import triton

from kernels_triton._support import device
from kernels_triton._support.tile_table import LIBRARY, PORTABLE, UNUSED, Tile, tables_for

__all__ = [
    "LIBRARY",
    "UNUSED",
    "Tile",
    "as_if_rows",
    "choose",
    "fingerprint",
    "forced",
    "load",
    "measured",
    "use_measured",
    "use_portable",
]

_SMALL_ROWS, _LARGE_ROWS = 2048, 16384
_TAKE_PORTABLE: Tile = {"portable": 1}  # a measured entry for a kernel whose other tiles failed

_measured: dict[str, Tile] = {}
_forced: list[dict[str, Tile]] = [{}]  # a stack, with an entry for each open block of `forced`
_watchers: list[dict[str, Tile]] = []
_real_rows: dict[int, int] = {}


def load(rows: int) -> str:
    """The part of a key that says how well this many rows fill a GPU: tiny, small or large."""
    rows = _real_rows.get(rows, rows)
    return "large" if rows >= _LARGE_ROWS else "small" if rows >= _SMALL_ROWS else "tiny"


@contextlib.contextmanager
def as_if_rows(few: int, real: int) -> Iterator[None]:
    """In the block, a call on `few` rows gets the tiles of a call on `real` rows."""
    _real_rows[few] = real
    try:
        yield
    finally:
        del _real_rows[few]


def _look_up(tables: Sequence[Mapping[str, Tile]], full_key: str) -> Tile:
    parts = full_key.split("/")
    keys = ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]
    return next(table[key] for table in tables for key in keys if key in table)


def choose(kernel: str, *facts: str) -> Tile:
    """A copy of the tile for this kernel on the current device."""
    key = "/".join((kernel, *facts))
    tile = _look_up((_forced[-1], _measured, *tables_for(device.current())), key)
    if tile == _TAKE_PORTABLE:
        tile = _look_up([PORTABLE], key)
    for chosen in _watchers:
        chosen[key] = dict(tile)
    return dict(tile)


def use_measured(tiles: Mapping[str, Tile]) -> None:
    """From now on, prefer these tiles to the table's."""
    _measured.clear()
    _measured.update(tiles)


def measured() -> dict[str, Tile]:
    """The tiles that are preferred to the table's."""
    return dict(_measured)


def use_portable(failed: Mapping[str, Tile]) -> bool:
    """From now on, give the portable tiles to the kernels that got these, as `forced` records them.

    Returns whether that changes any of them.
    """
    before = measured()
    for key, tile in failed.items():
        if tile != _look_up([PORTABLE], key):
            kernel = key.partition("/")[0]
            others = {name: x for name, x in _measured.items() if name.partition("/")[0] != kernel}
            use_measured(others | {kernel: _TAKE_PORTABLE})
    return _measured != before


@contextlib.contextmanager
def forced(tiles: Mapping[str, Tile]) -> Iterator[dict[str, Tile]]:
    """Use these tiles inside the block. Yields a record of each full key and the tile it got."""
    _forced.append({**_forced[-1], **tiles})
    _watchers.append({})
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()
        _forced.pop()


def fingerprint() -> str:
    """Triton's version and a hash of our source. Stored tiles are valid only while it stays."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"triton {triton.__version__}, kernels {digest.hexdigest()[:12]}"
