"""The commands and flags that the user docs show still parse. flags.txt is the record; more may be added."""

import argparse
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
        traits = [action.type.__name__ if action.type in (int, float) else "str"]
    if action.nargs == "+":
        traits.append("several")
    if isinstance(action, argparse._AppendAction):
        traits.append("repeatable")
    if action.required:
        traits.append("required")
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


@pytest.mark.parametrize(("module", "offered"), [("castref", "pretrain"), ("castref.generate", "--prompt-file")])
def test_the_modules_run_as_commands(module, offered, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [module, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(module, run_name="__main__")
    assert stop.value.code == 0
    assert offered in capsys.readouterr().out
