"""From training's command line to a TrainConfig."""

import argparse
from collections.abc import Sequence
from typing import Any

from gpt2._cli.parser import Parser, add_flag
from gpt2._config_files import RECIPES, overridden, read_configs
from gpt2._settings import settings_of
from gpt2.config import DataConfig, TrainConfig


def add_all(parser: Parser, shown: Sequence[str] | None = None) -> None:
    """Add every flag of training. If `shown` names some settings, the help lists only those."""
    # DataConfig's fields come first in a TrainConfig, but matter least.
    reading = settings_of(DataConfig)
    settings = sorted(settings_of(TrainConfig).values(), key=lambda each: each.name in reading)
    common = parser.add_argument_group("the flags that most runs need")
    sections: dict[str, argparse._ArgumentGroup] = {}
    for declared in settings:
        if not declared.is_common and declared.section not in sections:
            sections[declared.section] = parser.add_argument_group(declared.section)
        group = common if declared.is_common else sections[declared.section]
        hidden = {} if shown is None or declared.name in shown else {"help": argparse.SUPPRESS}
        # A flag that is left out must not override a file's setting, or a resumed run's.
        add_flag(group, declared, default=argparse.SUPPRESS, **hidden)
    common.add_argument(
        "--config",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help=f"take settings from a packaged recipe ({', '.join(RECIPES)}), from TOML files of "
        "these flags, or from GPT-NeoX's YAML files. Later files override earlier ones, TOML "
        "overrides YAML, and flags override all",
    )
    era = (
        "which GPT-NeoX's defaults and cosine a --config in YAML means: that before or since "
        "August 2023 (default: 2023 if the files have keys that only it knows)"
    )
    sections[settings_of(TrainConfig)["optimizer"].section].add_argument(
        "--neox-era", choices=("2022", "2023"), help=argparse.SUPPRESS if shown else era
    )


def config_from(flags: dict[str, Any]) -> TrainConfig:
    """The TrainConfig of the parsed flags of `add_all`, over any --config files that they name."""
    in_files = read_configs(flags.pop("config"), settings_of(TrainConfig), flags.pop("neox_era"))
    given = overridden(in_files, flags)
    return TrainConfig(**given, stated=frozenset(given))


def parse(argv: Sequence[str], docstring: str | None = None) -> tuple[TrainConfig, bool]:
    """Parse training's command line. Returns the settings, and whether this is a dry run."""
    parser = Parser("train", docstring)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan, with its FLOPs, duration and memory, and do not train",
    )
    parser.add_argument("--help-all", action="help", help="show every flag, and exit")
    common = [name for name, declared in settings_of(TrainConfig).items() if declared.is_common]
    add_all(parser, shown=common if {"--help", "-h"} & {*argv} else None)
    flags = vars(parser.parse_args(argv))
    dry_run = flags.pop("dry_run")
    return config_from(flags), dry_run
