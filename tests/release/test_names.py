"""The Python names of release 0.1.0 are where they were, and take the calls that they took.

names.txt and signatures.txt are the record. A name or an optional parameter may be added, but none may be removed,
renamed, reordered or given another default.
"""

import ast
import dataclasses
import importlib.util
import inspect
import pkgutil
from inspect import Parameter
from pathlib import Path

import pytest

import castref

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
    if arguments.vararg:
        found.append(parameter(arguments.vararg, Parameter.VAR_POSITIONAL))
    for node, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(parameter(node, Parameter.KEYWORD_ONLY, default))
    if arguments.kwarg:
        found.append(parameter(arguments.kwarg, Parameter.VAR_KEYWORD))
    return found


def parse(signature):
    """The `Parameter`s of text such as ``f(a, *, b=1)``."""
    return parse_parameters(ast.parse(f"def f({signature.partition('(')[2]}: pass").body[0].args)


def default_text(value):
    if inspect.isfunction(value):
        return value.__name__
    for name, tolerance in pkgutil.resolve_name("castref.testing.TOLERANCES").items():
        if value is tolerance:
            return f"TOLERANCES[{name!r}]"
    return repr(value)


def current_parameters(name):
    """The `Parameter`s that the named function or class has now, each with its default as source text."""
    if name == "castref.interop.harness.CastrefLM":  # importing it needs lm_eval, so its source is read instead
        body = ast.parse(Path(importlib.util.find_spec("castref.interop.harness").origin).read_text("utf-8")).body
        for member in ("CastrefLM", "__init__"):
            (node,) = (node for node in body if getattr(node, "name", None) == member)
            body = node.body
        return parse_parameters(node.args)[1:]
    return [
        parameter
        if parameter.default is Parameter.empty
        else parameter.replace(default=default_text(parameter.default))
        for parameter in inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    ]


def breaks(before, now):
    """The ways in which a call that suited the parameters ``before`` could fail or change its meaning ``now``."""
    found, by_name = [], {parameter.name: parameter for parameter in now}
    for place, old in enumerate(before):
        new = by_name.get(old.name)
        if old.kind is Parameter.VAR_KEYWORD:
            continue  # its keywords may be spelled out; test_keywords.py holds them
        if old.kind is Parameter.VAR_POSITIONAL:
            if [parameter.kind for parameter in now[place : place + 1]] != [old.kind]:
                found.append(f"*{old.name} has moved or gone")
        elif new is None or new.kind in (*VARIADIC, Parameter.POSITIONAL_ONLY):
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
def test_a_signature_takes_the_calls_that_it_took(signature):
    assert breaks(parse(signature), current_parameters(signature.partition("(")[0])) == []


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


@pytest.fixture(scope="module")
def owners():
    """The objects that names.txt describes, beside those that it names by their import path."""
    model = castref.load(HERE.parent / "fixtures/version1/chat.safetensors", "cpu")
    conversation = pkgutil.resolve_name("castref.text.conversation.Conversation")(model, max_tokens=2)
    return {
        "model": model,
        "model.config": model.config,
        "model.decoder": model.decoder,
        "generation": model.stream("a", max_tokens=2, seed=0),
        "conversation": conversation,
    }


@pytest.mark.parametrize("line", recorded("names.txt"), ids=lambda line: line.partition(":")[0])
def test_an_object_has_the_attributes_that_it_had(line, owners):
    name, _, attributes = line.partition(":")
    owner = owners[name] if name in owners else pkgutil.resolve_name(name)
    assert [attribute for attribute in attributes.split() if not hasattr(owner, attribute)] == []


def test_the_decoder_and_a_generation_take_the_calls_that_they_took(owners):
    decoder = owners["model.decoder"]
    sequences = [decoder.new_sequence(), decoder.new_sequence(dense=False)]
    logits = decoder.decode(sequences=sequences, tokens=[5, 6])
    assert logits.shape == (2, owners["model.config"].vocab_size)
    generation = owners["model"].stream("a", max_tokens=2, seed=0, ignore_eos=True)
    assert "".join(generation) == generation.text == generation.summary()["text"]
    assert generation.finish_reason == "length"


def test_the_classes_are_of_the_kinds_that_they_were():
    from castref.testing import TOLERANCES, Tolerance
    from castref.train.losses import Divergence, Loss, ResidualMatch

    assert issubclass(castref.CastrefError, ValueError)
    assert issubclass(castref.CastrefWarning, Warning)
    assert all(isinstance(TOLERANCES[name], Tolerance) for name in ("f32", "f16", "bf16"))
    assert (Loss.needs_teacher, Divergence.needs_teacher, ResidualMatch.needs_teacher) == (False, True, True)
    recipe = dataclasses.replace(castref.Recipe.named("distill"), name="mine")
    assert recipe.losses == (Divergence(), ResidualMatch(50.0))
    assert all(isinstance(loss, Loss) for loss in recipe.losses)
