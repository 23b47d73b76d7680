"""Imports point one way, between the packages and between the folders and modules inside each."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "engine/castref_engine", ROOT / "gpu/castref_gpu", ROOT / "castref"]  # the lowest first
FILES = {
    file.relative_to(package.parent).with_suffix("").parts: file
    for package in PACKAGES
    for file in package.rglob("*.py")
}


def imported_by(file):
    """The modules of ours that a file imports anywhere, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            parts = tuple(name.split("."))
            candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
            if module := next((candidate for candidate in candidates if candidate in FILES), None):
                yield module


def find_cycle(imports):
    """An import counts between the two entries of the folder at which the modules' paths part."""
    graph = {}
    for importer, imported in imports:
        depth = next(i for i, (a, b) in enumerate(zip(importer, imported, strict=False)) if a != b) + 1
        graph.setdefault(".".join(importer[:depth]), set()).add(".".join(imported[:depth]))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


IMPORTS = [(module, imported) for module, file in FILES.items() for imported in imported_by(file)]


def test_no_folders_or_modules_import_each_other():
    assert find_cycle(IMPORTS) is None


def test_two_folders_that_import_each_other_through_different_modules_are_found():
    back = (("castref", "train", "losses"), ("castref", "analysis", "plots"))
    assert {"castref.train", "castref.analysis"} <= set(find_cycle([*IMPORTS, back]))


def test_no_package_imports_a_higher_one():
    order = [package.name for package in PACKAGES]
    assert [pair for pair in IMPORTS if order.index(pair[0][0]) < order.index(pair[1][0])] == []


@pytest.mark.parametrize("oracle", ["ffn", "moe", "reference"])
def test_the_oracles_share_no_arithmetic_with_what_they_judge(oracle):
    allowed = ("castref.ffn", "castref.moe", "castref_engine.checkpoint.", "castref_engine.config")
    allowed += ("castref_engine.errors", "castref_engine.features", "castref_engine.interface")
    names = [".".join(imported) for module, imported in IMPORTS if module == ("castref", oracle)]
    assert [name for name in names if not name.startswith(allowed)] == []
