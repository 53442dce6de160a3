"""`--config`: TOML files of training's flags, packaged recipes, runs, and GPT-NeoX's YAML."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt2 import _neox_yaml as neox_yaml
from gpt2._io.files import read_json, reading
from gpt2._io.text import read_text
from gpt2._settings import LENGTHS, OnResume, Setting, as_texts, checked
from gpt2.errors import UserError, explained

log = logging.getLogger(__name__)

_FOLDER = Path(__file__).with_name("recipes")
RECIPES = {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}
_MAX_CONFIG_BYTES = 1 << 20


def _checked(key: str, value: Any, known: Mapping[str, Setting]) -> tuple[str, Any]:
    declared = known.get(key.replace("-", "_"))
    if declared is None:
        raise UserError(f"{key} is not one of the options in `python -m gpt2.train --help-all`")
    return declared.name, checked(declared, value)


def _checked_all(
    origin: str, settings: Mapping[str, Any], known: Mapping[str, Setting]
) -> dict[str, Any]:
    with explained(f"in {origin}, "):
        return dict(_checked(key, x, known) for key, x in settings.items() if x is not None)


def _read(path: Path) -> str:
    with reading(path):
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise UserError(f"{path} is past the limit of 1 MiB for --config")
    return read_text(path)


def _of_run(folder: Path, known: Mapping[str, Setting]) -> dict[str, Any]:
    """The settings that repeat a run, without those that said where it was to be stored."""
    stored = read_json(folder / "settings.json")
    lasting = [
        name for name in stored if name in known and known[name].on_resume is not OnResume.FORGET
    ]
    given = _checked_all(str(folder), {name: stored[name] for name in lasting}, known)
    return {name: value for name, value in given.items() if value != known[name].default}


def warn_of_short_rows(seq_len: int) -> None:
    log.warning(
        "--context only makes room: the model still trains on rows of %d tokens, and knows no "
        "later positions. --seq-len is the flag for longer rows.", seq_len,
    )  # fmt: skip


def overridden(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """`earlier` updated with `later`, without the earlier settings that would now conflict."""
    dropped: set[str] = set()
    if later.keys() & LENGTHS:
        dropped |= {*LENGTHS, "aims"}  # a run's aims belong to its steps
    if later.keys() & {"tokenizer", "new_tokenizer"}:
        dropped |= {"tokenizer", "new_tokenizer"}
    if "data" in later and len(as_texts(later["data"])) != len(earlier.get("data_weights", ())):
        dropped.add("data_weights")
    context, seq_len = later.get("context"), earlier.get("seq_len")
    if "seq_len" not in later and isinstance(context, int) and seq_len and context > seq_len:
        warn_of_short_rows(seq_len)
    return {name: value for name, value in earlier.items() if name not in dropped} | later


def read_configs(
    names: Sequence[str], known: Mapping[str, Setting], neox_era: str | None = None
) -> dict[str, Any]:
    """The values that these files and packaged recipes give to the `known` settings."""
    paths = [RECIPES.get(name) or Path(name).expanduser() for name in names]
    yaml = [path for path in paths if path.suffix.lower() in (".yml", ".yaml")]
    settings: dict[str, Any] = {}
    if neox_era is not None and not yaml:
        log.warning("--neox-era has no effect: --config names no YAML file.")
    if yaml:  # NeoX merges its files first, since each may hold only part of a run
        merged = {k: x for path in yaml for k, x in neox_yaml.parse(str(path), _read(path)).items()}
        origin = " and ".join(map(str, yaml))
        with explained(f"in {origin}, "):
            translated = neox_yaml.translate(merged, neox_era)
        settings = _checked_all(origin, translated, known)
    for path in (path for path in paths if path not in yaml):
        if (path / "settings.json").is_file():
            settings = overridden(settings, _of_run(path, known))
            continue
        try:
            given = _checked_all(str(path), tomllib.loads(_read(path)), known)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid TOML: {error}") from error
        settings = overridden(settings, given)
    return settings
