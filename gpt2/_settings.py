"""How a setting is declared and checked. The settings themselves are in `gpt2/config.py`.

A setting is a field of a dataclass. Its annotation gives its type and its choices, and `setting()`
gives all the rest. The command line, `--config` files, `--help` and `--resume` all read that one
declaration.
"""

import contextvars
import dataclasses
import enum
import functools
import math
import numbers
import os
import re
import shlex
import subprocess
import sys
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Optional

import numpy as np

from gpt2.errors import UserError, without_secrets

# The choices that several parts of the code share.
KernelChoice = Literal["auto", "triton", "cpu", "numpy"]
DType = Literal["float32", "bfloat16", "float16"]
FrozenDType = Literal["bfloat16", "int8", "int4"]
Recompute = Literal["none", "cheap", "block"]
Gelu = Literal["tanh", "erf"]
NormKind = Literal["layernorm", "rmsnorm"]
MLPKind = Literal["gelu", "swiglu", "geglu"]
RotaryScaling = Literal["llama3", "linear", "yarn"]
Biases = Literal["all", "none", "attention", "qkv", "mlp"]
Init = Literal["normal", "scaled_normal", "small_init", "wang_init"]

LENGTHS = ("steps", "epochs", "minutes")  # three ways to say how long a run is

Name = str | os.PathLike[str]  # of a model, a tokenizer or data

IN_A_COMMAND = contextvars.ContextVar("in a command", default=False)


class OnResume(enum.Enum):
    """What happens when a resumed run is given another value for a setting."""

    REFUSE = enum.auto()  # it made the saved weights what they are, or decides the coming rows
    ANNOUNCE = enum.auto()  # the run takes the new value, and says so
    ACCEPT = enum.auto()  # the same, but other code checks or reports the change
    FORGET = enum.auto()  # the saved value belonged to an earlier start, and is never used


@dataclass(frozen=True)
class Check:
    """A condition on a setting's value. `wanted` completes the sentence "--flag must be ..."."""

    holds: Callable[[Any], bool]
    wanted: str


def at_least(least: int) -> Check:
    return Check(lambda value: value >= least, f"at least {least}")


def between(least: float, most: float) -> Check:
    return Check(lambda value: least <= value <= most, f"from {least:,} to {most:,}")


def above_and_below(low: float, high: float) -> Check:
    return Check(lambda value: low < value < high, f"above {low} and below {high}")


NOT_NEGATIVE = Check(lambda value: 0 <= value < math.inf, "finite, from 0 up")
POSITIVE = Check(lambda value: 0 < value < math.inf, "finite and above 0")
NOT_EMPTY = Check(lambda value: value != "", "some text")


@dataclass(frozen=True)
class Setting:
    """All that is known of one setting."""

    help: str
    check: Check | None
    on_resume: OnResume
    section: str  # the heading under which `--help` lists it
    is_common: bool  # whether `train --help` shows it, and not only `--help-all`
    is_path: bool  # whether a program may give a Path for it
    metavar: str | None  # what `--help` calls its value

    # `settings_of` fills these in from the dataclass's field.
    name: str = ""
    default: Any = None
    kinds: tuple[type, ...] = ()  # the types that it takes; `tuple` means a list of values
    choices: tuple[str, ...] = ()  # the words that it takes
    is_optional: bool = False
    item_kind: type = str  # the type of each value in a list


def setting(
    default: Any,
    help: str,
    check: Check | None = None,
    *,
    on_resume: OnResume = OnResume.REFUSE,
    section: str = "options",
    is_common: bool = False,
    is_path: bool = False,
    metavar: str | None = None,
) -> Any:
    """Declare a field of a dataclass as a setting."""
    declared = Setting(help, check, on_resume, section, is_common, is_path, metavar)
    return dataclasses.field(default=default, metadata={"setting": declared})


@functools.cache
def settings_of(config_class: type) -> dict[str, Setting]:
    """The settings that a dataclass declares, by name."""
    found = {}
    for field in dataclasses.fields(config_class):
        if "setting" not in field.metadata:
            continue
        is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
        alternatives = typing.get_args(field.type) if is_union else (field.type,)
        kinds: list[Any] = []
        choices: list[str] = []
        item_kind = str
        for alternative in alternatives:
            if typing.get_origin(alternative) is Literal:
                choices += typing.get_args(alternative)
            elif typing.get_origin(alternative) is tuple:
                kinds.append(tuple)
                item_kind = typing.get_args(alternative)[0]
            elif alternative is not types.NoneType:
                kinds.append(alternative)
        found[field.name] = dataclasses.replace(
            field.metadata["setting"], name=field.name, default=field.default, kinds=tuple(kinds),
            choices=tuple(choices), is_optional=types.NoneType in alternatives, item_kind=item_kind,
        )  # fmt: skip
    return found


def with_defaults_of_none(config_class: type) -> type:
    """A dataclass with the same settings, each of which may be left out."""
    fields = [
        (x.name, Optional[x.type], dataclasses.field(default=None, metadata=x.metadata))  # noqa: UP045
        for x in dataclasses.fields(config_class)
    ]
    return dataclasses.make_dataclass(config_class.__name__, fields, frozen=True, kw_only=True)


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def as_given(name: str, is_switch: bool = False) -> str:
    """A setting as this user would give it: a flag to a command, and an argument in Python."""
    if IN_A_COMMAND.get():
        return flag(name)
    return f"{name}=True" if is_switch else f"`{name}`"


def as_flags(settings: dict[str, Any]) -> list[str]:
    """The command line that gives these settings. Those that have no value are left out."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *map(str, value)] if value else []
        elif value is not None:
            words += [flag(name), str(value)]
    return words


def as_typed_flags(settings: dict[str, Any]) -> str:
    """The same as one line to show, which has no secrets."""
    return for_a_shell(map(without_secrets, as_flags(settings)))


def for_a_shell(words: Iterable[str]) -> str:
    """The words as one line, with the quotes that this system's shells take."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _converted(value: Any, kind: type, declared: Setting) -> Any:
    """The value as a plain one of this type, or None if it is not of that type."""
    is_switch = isinstance(value, bool | np.bool_)
    is_number = isinstance(value, numbers.Real) and not is_switch
    if kind is bool and (is_switch or value is None or (is_number and value in (0, 1))):
        return bool(value)
    if kind in (int, float) and is_switch and not value and bool not in declared.kinds:
        return 0  # programs write sample_every=False to turn a thing off
    if kind in (int, float) and is_number and isinstance(value, numbers.Integral):
        return int(value)
    if kind is int and is_number and float(value).is_integer():  # files write 1e4 for 10,000
        return int(value)
    if kind is float and is_number:
        return float(value)
    if kind is str and isinstance(value, str | os.PathLike):
        return as_text(value) if declared.is_path or isinstance(value, str) else None
    if kind is tuple:
        given = value if isinstance(value, list | tuple) else [value]
        items = tuple(_converted(item, declared.item_kind, declared) for item in given)
        return None if None in items else items
    return None


def _describe_type(declared: Setting) -> str:
    if not declared.kinds:
        return "one of " + ", ".join(declared.choices)
    if declared.kinds[0] is tuple:
        item = "path" if declared.is_path else {str: "text", float: "number"}[declared.item_kind]
        return f"a {item} or a list of {item}s"
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return " or ".join([words[declared.kinds[0]], *declared.choices])


def checked(declared: Setting, value: Any) -> Any:
    """The value as the plain type that the setting holds. Raises UserError if it cannot work."""
    if value is None and declared.is_optional:
        return None
    if isinstance(value, str) and value in declared.choices:
        return value
    conversions = [_converted(value, kind, declared) for kind in declared.kinds]
    plain = next((converted for converted in conversions if converted is not None), None)
    if plain is None:
        wanted = _describe_type(declared)
    elif isinstance(plain, int) and abs(plain) > 2**128:
        raise UserError(f"{flag(declared.name)} must have at most 38 digits")
    elif declared.check is not None and not declared.check.holds(plain):
        wanted = declared.check.wanted
    else:
        return plain
    raise UserError(f"{flag(declared.name)} must be {wanted}, not {value!r}")


def check_settings(config: Any) -> None:
    """Check each setting of a frozen dataclass, and store it as its plain type."""
    for name, declared in settings_of(config.__class__).items():
        object.__setattr__(config, name, checked(declared, getattr(config, name)))


def values_of(config: Any) -> dict[str, Any]:
    """Each setting's value, by name."""
    return {name: getattr(config, name) for name in settings_of(config.__class__)}


def given_in(config: Any) -> dict[str, Any]:
    """The settings of a TrainConfig that the user chose, by name."""
    declared = settings_of(config.__class__)
    return {
        name: value
        for name, value in values_of(config).items()
        if name in config.stated or value != declared[name].default
    }


def as_text(name: Name) -> str:
    """A name as text. A Path stays a path, even where its text is a known name such as gpt2."""
    if isinstance(name, str):
        return name
    text = os.fspath(name)
    return f"./{text}" if re.fullmatch(r"\w[\w-]*", text) else text


def as_texts(names: Name | Sequence[Name]) -> list[str]:
    """Several names as text. One name stands for a list of one."""
    if isinstance(names, str | os.PathLike):
        return [as_text(names)]
    return [as_text(name) for name in names]


def shares(split: str | float | None) -> list[float] | None:
    """The numbers of a `--split` such as "949,50,1", or None if it is not one."""
    parts = re.split("[,/]", str(split).replace(" ", ""))
    if len(parts) > 3 or not all(re.fullmatch(r"[0-9]{1,9}\.?[0-9]*", part) for part in parts):
        return None
    return [float(part) for part in parts] if float(parts[0]) else None
