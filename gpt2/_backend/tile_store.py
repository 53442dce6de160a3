"""Where `python -m gpt2.tune` keeps the fastest tiles: one JSON file for each kind of card."""

import logging
import re
from pathlib import Path

from gpt2._io.files import cache_folder, json_bytes, read_json, write_bytes
from gpt2.errors import UserError

log = logging.getLogger(__name__)

Tiles = dict[str, dict[str, int]]


def path_for(gpu_name: str) -> Path:
    name = re.sub(r"\W+", "-", gpu_name).strip("-").lower()
    return cache_folder() / "tiles" / f"{name}.json"


def load(gpu_name: str, fingerprint: str) -> Tiles:
    """The stored tiles, if they were measured with these very kernels and this Triton."""
    path = path_for(gpu_name)
    if not path.exists():
        return {}
    try:
        stored = read_json(path)
        if stored.get("fingerprint") != fingerprint:
            raise UserError(f"{path} was measured with other kernels or another Triton")
        tiles = stored.get("tiles")
        if not isinstance(tiles, dict) or not all(map(_is_tile, tiles.values())):
            raise UserError(f"{path} does not hold a table of tiles")
    except UserError as error:
        log.warning("Using the default tiles: %s. `python -m gpt2.tune` renews it.", error)
        return {}
    if tiles:
        log.info("Using %d tuned tiles from %s.", len(tiles), path)
    return tiles


def _is_tile(tile: object) -> bool:
    return isinstance(tile, dict) and all(isinstance(value, int) for value in tile.values())


def save(gpu_name: str, fingerprint: str, tiles: Tiles) -> None:
    path = path_for(gpu_name)
    write_bytes(path, json_bytes({"gpu": gpu_name, "fingerprint": fingerprint, "tiles": tiles}))
