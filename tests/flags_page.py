"""`python -m tests.flags_page` writes the manual's page of every flag, from the commands' help."""

import argparse
import functools
import importlib
import re
from unittest import mock

from gpt2.__main__ import COMMANDS
from gpt2._cli.llmc_flags import CUDA_FLAGS, PYTHON_FLAGS
from gpt2._cli.parser import Parser
from tests import machine

PATH = machine.ROOT / "docs/reference/flags.md"
_OPENING = """# Every flag

This page is written from the commands' help by `python -m tests.flags_page`. `gpt2 train` is
`python -m gpt2.train`, and so on. Each command also takes `--help` and `--version`."""


@functools.cache
def _parser_of(command):
    with mock.patch.object(Parser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        importlib.import_module(f"gpt2.{command}").main([])
    return parse.call_args.args[0]


def flags_of(command):
    if command == "llmc":  # which reads llm.c's flags without a parser
        return {*CUDA_FLAGS, *PYTHON_FLAGS, "--dry-run", "--help"}
    return {flag for action in _parser_of(command)._actions for flag in action.option_strings}


def all_flags():
    return set().union(*map(flags_of, COMMANDS))


def _row(action):
    value = action.metavar or action.dest.upper()
    if action.choices:
        value = r"\|".join(action.choices)
    words = [", ".join(action.option_strings), value if action.nargs != 0 else ""]
    usage = " ".join(filter(None, words)) + ("..." if action.nargs == "+" else "")
    meaning = re.sub(r"[\\*_<|\[]", r"\\\g<0>", action.help % vars(action))
    return f"| `{usage}` | {meaning} |"


def _tables(command):
    if command == "llmc":
        for program, flags in (("train_gpt2.cu", CUDA_FLAGS), ("train_gpt2.py", PYTHON_FLAGS)):
            yield f"From `{program}`: {', '.join(f'`{flag}`' for flag in flags)}."
        return
    for group in _parser_of(command)._action_groups:
        shown = [x for x in group._group_actions if x.help != argparse.SUPPRESS]
        if rows := [_row(action) for action in shown if action.dest not in ("help", "version")]:
            title = group.title[0].upper() + group.title[1:]
            yield "\n".join([f"| {title} | Meaning |", "| --- | --- |", *rows])


def page():
    parts = [_OPENING]
    for command, job in COMMANDS.items():
        parts += [f"## gpt2 {command}", f"{job[0].upper()}{job[1:]}.", *_tables(command)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
