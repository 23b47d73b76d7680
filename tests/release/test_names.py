"""The Python names that the user docs show are where they were, and take the calls that they took.

names.txt and signatures.txt are the record. A name or an optional parameter may be added, but none may be removed,
renamed, reordered or given another default.
"""

import ast
import dataclasses
import importlib.util
import inspect
import pkgutil
from inspect import Parameter
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import find

import castref
from castref import testing
from castref.text.conversation import Conversation
from castref.train.losses import Divergence, ResidualMatch

HERE = Path(__file__).parent
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def recorded(file):
    lines = (HERE / file).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def parse_parameters(arguments):
    """The `Parameter`s of an `ast.arguments`, each with its default as source text."""

    def parameter(node, kind, default=None):
        return Parameter(node.arg, kind, default=Parameter.empty if default is None else ast.unparse(default))

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    found = [
        parameter(node, Parameter.POSITIONAL_OR_KEYWORD, default)
        for node, default in zip(arguments.args, defaults, strict=True)
    ]
    for node, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(parameter(node, Parameter.KEYWORD_ONLY, default))
    if arguments.kwarg:
        found.append(parameter(arguments.kwarg, Parameter.VAR_KEYWORD))
    return found


def parse(signature):
    """The `Parameter`s of text such as ``f(a, *, b=1)``."""
    return parse_parameters(ast.parse(f"def f({signature.partition('(')[2]}: pass").body[0].args)


@pytest.fixture(scope="module")
def owners():
    """The objects that the record describes, beside those that it names by their import path."""
    model = castref.load(HERE.parent / "fixtures/version1/chat.safetensors", "cpu")
    return {
        "model": model,
        "sequence": model.decoder.new_sequence(),
        "generation": model.stream("a", max_tokens=2, seed=0),
        "conversation": Conversation(model, max_tokens=2),
        "case": find(testing.cases(), lambda case: True),
        "recipe": castref.Recipe.named("distill"),
        "light_recipe": castref.Recipe.named("light"),
        "deep_recipe": castref.Recipe.named("distill", deep=True),
    }


def resolve(name, owners):
    first, _, rest = name.partition(".")
    if first not in owners:
        return pkgutil.resolve_name(name)
    return attrgetter(rest)(owners[first]) if rest else owners[first]


def current_parameters(name, owners):
    """The `Parameter`s that the named function or class has now, each with its default as source text."""
    if name == "castref.interop.harness.CastrefLM":  # importing it needs lm_eval, so its source is read instead
        body = ast.parse(Path(importlib.util.find_spec("castref.interop.harness").origin).read_text("utf-8")).body
        for member in ("CastrefLM", "__init__"):
            (node,) = (node for node in body if getattr(node, "name", None) == member)
            body = node.body
        return parse_parameters(node.args)[1:]
    return [
        parameter if parameter.default is Parameter.empty else parameter.replace(default=repr(parameter.default))
        for parameter in inspect.signature(resolve(name, owners)).parameters.values()
    ]


def breaks(before, now):
    """The ways in which a call that suited the parameters ``before`` could fail or change its meaning ``now``."""
    found, by_name = [], {parameter.name: parameter for parameter in now}
    for place, old in enumerate(before):
        new = by_name.get(old.name)
        if old.kind is Parameter.VAR_KEYWORD:
            continue  # its keywords may be spelled out; test_keywords.py holds them
        if new is None or new.kind in (*VARIADIC, Parameter.POSITIONAL_ONLY):
            found.append(f"{old.name} has gone")
        elif old.kind in POSITIONAL and (new.kind not in POSITIONAL or now.index(new) != place):
            found.append(f"{old.name} has moved")
        elif old.default is not Parameter.empty and new.default != old.default:
            found.append(f"{old.name} has another default")
    known = {parameter.name for parameter in before}
    for new in now:
        if new.name not in known and new.kind not in VARIADIC and new.default is Parameter.empty:
            found.append(f"{new.name} is new and required")
    return found


@pytest.mark.parametrize("signature", recorded("signatures.txt"), ids=lambda line: line.partition("(")[0])
def test_a_signature_takes_the_calls_that_it_took(signature, owners):
    assert breaks(parse(signature), current_parameters(signature.partition("(")[0], owners)) == []


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("f(a, b=1, d=0, *, e=0, c=2, **more)", []),
        ("f(a, b=1)", ["c has gone"]),
        ("f(z, b=1, *, c=2)", ["a has gone", "z is new and required"]),
        ("f(a, d=0, b=1, *, c=2)", ["b has moved"]),
        ("f(a, *, b=1, c=2)", ["b has moved"]),
        ("f(a, b=1, *, c=3)", ["c has another default"]),
        ("f(a, b, *, c=2)", ["b has another default"]),
    ],
)
def test_additions_pass_and_other_changes_do_not(now, expected):
    assert breaks(parse("f(a, b=1, *, c=2)"), parse(now)) == expected


@pytest.mark.parametrize("line", recorded("names.txt"), ids=lambda line: line.partition(":")[0])
def test_an_object_has_the_attributes_that_it_had(line, owners):
    name, _, attributes = line.partition(":")
    owner = resolve(name, owners)
    assert [attribute for attribute in attributes.split() if not hasattr(owner, attribute)] == []


def test_the_classes_are_of_the_kinds_that_they_were():
    assert issubclass(castref.CastrefError, ValueError)
    assert issubclass(castref.CastrefWarning, Warning)
    assert all(isinstance(testing.TOLERANCES[name], testing.Tolerance) for name in ("f32", "f16", "bf16"))
    recipe = dataclasses.replace(castref.Recipe.named("distill"), name="mine")
    assert recipe.losses == (Divergence(), ResidualMatch(50.0))
