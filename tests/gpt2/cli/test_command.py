"""The `gpt2` command. `.ci/installed` runs the script that pip makes of it."""

import sys

import pytest

import gpt2
from gpt2.__main__ import main
from tests import machine
from tests.gpt2.builders import SMALL_RUN, history, run

COMMANDS = [
    path.stem
    for path in sorted((machine.ROOT / "gpt2").glob("[a-z]*.py"))
    if "@command" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_help_and_the_version(command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/gpt2"])
    assert main([]) == 0
    assert f"\n  {command} " in capsys.readouterr().out
    assert main([command, "--help"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith(f"usage: gpt2 {command}")
    assert f"examples:\n  gpt2 {command}" in shown
    assert main([command, "--version"]) == main(["--version"]) == 0
    assert capsys.readouterr().out == f"gpt2 {gpt2.__version__}\n" * 2


def test_it_trains_as_the_module_does(in_an_empty_folder):
    assert (
        main(f"train {SMALL_RUN} --steps 2 --val-tokens 64 --out a".split())
        == run("--steps 2 --val-tokens 64 --out b")
        == 0
    )
    assert history("a") == history("b")


@pytest.mark.parametrize(
    ("words", "message"),
    [("trian", "trian is not a command: try train ("), ("train --stepz 3", "--stepz")],
)
def test_a_mistake_exits_2(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
