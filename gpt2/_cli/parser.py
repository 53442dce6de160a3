"""The parser that all commands use, from the declared settings to flags and back."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from gpt2 import __version__
from gpt2._config_files import RECIPES, overridden, read_configs
from gpt2._settings import Setting, flag, settings_of
from gpt2.config import DataConfig, SampleConfig, TrainConfig
from gpt2.errors import UserError

VERSION = f"gpt2 {__version__}"

# Help that several commands share.
TRAINED_MODELS = (
    "OpenAI's gpt2 to gpt2-xl, a Hugging Face id or folder, a GGUF or llm.c file, a run folder "
    "or one of its checkpoints"
)
TOKENIZERS = (
    "gpt2, byte, a tokenizer.json, or a folder that has one or has vocab.json and merges.txt"
)
DATA = "files, folders, globs or URLs of the kinds that `train --data` takes"
TEXT_FLAGS = ("encoding", "text_field", "document_separator")  # those that say how text is read


def as_typed(text: str) -> str:
    """The text with commands spelt as `gpt2 train`, if the user has typed them that way."""
    is_script = bool(sys.argv) and Path(sys.argv[0]).stem == "gpt2"
    return text.replace("python -m gpt2.", "gpt2 ") if is_script else text


class Parser(argparse.ArgumentParser):
    """A command's parser. A docstring's first paragraph opens its help, and the rest ends it."""

    def __init__(self, command: str, docstring: str | None, usage: str = "[options]") -> None:
        description, _, examples = as_typed(docstring or "").partition("\n\n")
        super().__init__(
            as_typed(f"python -m gpt2.{command}"),
            usage=f"%(prog)s {usage}",
            description=description,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or each new flag could break a script that abbreviates an old one
        )
        self.add_argument("--version", action="version", version=VERSION)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")

    def add_training_flags(self, *names: str) -> None:
        """Add some of training's flags, with the same meaning, defaults and help."""
        for name in names:
            add_flag(self, settings_of(TrainConfig)[name])

    def add_model_flags(self) -> None:
        """Add the flags that say how the trained model of `--model` is loaded."""
        self.add_training_flags(
            "tokenizer", "base_model", "kernels", "require_gpu", "dtype", "frozen_dtype"
        )

    def add_sampling_flags(self, defaults: dict[str, Any], without: Sequence[str] = ()) -> None:
        """Add the flags of SampleConfig. One that is not given takes the model's own default."""
        for name, declared in settings_of(SampleConfig).items():
            if name not in without:
                shown = dataclasses.replace(declared, default=defaults.get(name, declared.default))
                add_flag(self, shown, default=argparse.SUPPRESS)

    def add_reading_flags(self, *names: str) -> None:
        """Add these flags of DataConfig, or else all. `take_reading` collects them."""
        group = self.add_argument_group("how files are read")
        for name in names or settings_of(DataConfig):
            add_flag(group, settings_of(DataConfig)[name], default=argparse.SUPPRESS)


def take_sampling(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the flags of SampleConfig from the parsed ones, check them, and return them."""
    sampling = {name: given.pop(name) for name in settings_of(SampleConfig) if name in given}
    SampleConfig(**sampling)
    return sampling


def take_reading(given: dict[str, Any]) -> DataConfig:
    """Remove the flags of DataConfig from the parsed ones, and return them as a DataConfig."""
    stated = {name: given.pop(name) for name in settings_of(DataConfig) if name in given}
    return DataConfig(**stated, stated=frozenset(stated))


def unescaped(text: str) -> str:
    r"""The text with \n and \t as a line end and a tab, which are hard to type in a shell."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), text)


def _number_or_word(text: str) -> int | str:
    """For a flag such as `--batch-size auto`. The setting's own check refuses a wrong word."""
    return int(text) if text.removeprefix("-").isdecimal() else text


def add_flag(group: argparse._ActionsContainer, declared: Setting, **overrides: Any) -> None:
    """Add a setting as a flag. `overrides` replace arguments of argparse's `add_argument`."""
    kind = declared.kinds[0] if declared.kinds else None
    metavars = {int: "N", float: "X", str: "NAME"}
    options: dict[str, Any]
    if kind is None:
        options = {"choices": declared.choices}
    elif kind is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif kind is tuple:
        options = {"nargs": "+", "action": "extend", "type": declared.item_kind}
        options["metavar"] = declared.metavar or "PATH"
    else:
        options = {"type": kind, "metavar": declared.metavar or metavars[kind]}
        if declared.choices:
            options["type"] = _number_or_word
    if declared.name in ("document_separator", "stop"):
        options["type"] = unescaped

    options["default"] = list(declared.default) if kind is tuple else declared.default
    options["help"] = declared.help
    if declared.default is True:
        options["help"] += " (default: on)"
    elif declared.default is not None and kind not in (bool, tuple):
        options["help"] += f" (default: {declared.default})"
    group.add_argument(flag(declared.name), **options | overrides)


def add_all_of_training(parser: Parser, shown: Sequence[str] | None = None) -> None:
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
        "these flags, from the folder of a run to repeat, or from GPT-NeoX's YAML. Later files "
        "override earlier ones, TOML overrides YAML, and flags override all",
    )
    era = (
        "which GPT-NeoX's defaults and cosine a --config in YAML means: that before or since "
        "August 2023 (default: 2023 if the files have keys that only it knows)"
    )
    sections[settings_of(TrainConfig)["optimizer"].section].add_argument(
        "--neox-era", choices=("2022", "2023"), help=argparse.SUPPRESS if shown else era
    )


def config_from(flags: dict[str, Any]) -> TrainConfig:
    """The TrainConfig of training's parsed flags, over any --config files that they name."""
    in_files = read_configs(flags.pop("config"), settings_of(TrainConfig), flags.pop("neox_era"))
    given = overridden(in_files, flags)
    return TrainConfig(**given, stated=frozenset(given))


def parse_training(argv: Sequence[str], docstring: str | None = None) -> tuple[TrainConfig, bool]:
    """Parse training's command line. Returns the settings, and whether this is a dry run."""
    parser = Parser("train", docstring)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan, with its FLOPs, duration and memory, and do not train",
    )
    parser.add_argument("--help-all", action="help", help="show every flag, and exit")
    common = [name for name, declared in settings_of(TrainConfig).items() if declared.is_common]
    add_all_of_training(parser, shown=common if {"--help", "-h"} & {*argv} else None)
    flags = vars(parser.parse_args(argv))
    dry_run = flags.pop("dry_run")
    return config_from(flags), dry_run
