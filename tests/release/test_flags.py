"""The commands and flags of release 0.1.0 still parse. flags.txt is the record; flags and choices may be added."""

import argparse
import re
import runpy
from pathlib import Path

import pytest

from castref.cli import main

LINES = (Path(__file__).parent / "flags.txt").read_text().splitlines()
RECORD = [line for line in LINES if line and not line.startswith("#")]


class Captured(Exception):
    """Carries the command line's parser out of `main`."""


def capture_parser():
    def capture(parser, *arguments):
        raise Captured(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Captured) as caught:
        patch.setattr(argparse.ArgumentParser, "parse_args", capture)
        main([])
    return caught.value.args[0]


def describe(action):
    """A flag's traits, in the words of flags.txt."""
    if action.nargs == 0:
        traits = ["switch"]
    elif action.choices:
        traits = [f"choice={choice}" for choice in action.choices]
    else:
        traits = [(action.type or str).__name__]
    if action.nargs == "+":
        traits.append("several")
    if isinstance(action, argparse._AppendAction):
        traits.append("repeatable")
    if action.required:
        traits.append("required")
    # The parser leaves defaults to the library, so the one that a user sees is in the help.
    stated = re.search(r"default: (\w+(?:\.\w+)*)", action.help or "")
    if stated and (stated[1][0].isdigit() or stated[1] in (action.choices or ())):
        traits.append(f"default={stated[1]}")
    return traits


def flags_of(parser, command="castref"):
    """The traits of every flag under the parser, by names such as "castref bench ffn --d-ff"."""
    flags = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                flags |= flags_of(subparser, f"{command} {name}")
        else:
            flags |= {f"{command} {flag}": describe(action) for flag in action.option_strings or [action.dest]}
    return flags


@pytest.fixture(scope="module")
def flags():
    return flags_of(capture_parser())


def test_every_flag_keeps_its_traits(flags):
    lost = {}
    for line in RECORD:
        flag, _, traits = line.partition(": ")
        if missing := set(traits.split()) - {"required"} - set(flags.get(flag, ())):
            lost[flag] = missing
    assert lost == {}


def test_no_command_requires_more_than_it_did(flags):
    commands = {line.partition(" -")[0] for line in RECORD}
    required = {line.partition(": ")[0] for line in RECORD if "required" in line.split()}
    now = {flag for flag, traits in flags.items() if "required" in traits and flag.rpartition(" ")[0] in commands}
    assert now <= required


@pytest.mark.parametrize(("module", "usage"), [("castref", "castref [-h]"), ("castref.generate", "castref generate")])
def test_the_modules_run_as_commands(module, usage, monkeypatch, capsys):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr("sys.argv", [module, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(module, run_name="__main__")
    assert stop.value.code == 0
    assert f"usage: {usage}" in capsys.readouterr().out
