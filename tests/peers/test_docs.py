"""Runs each page's marked examples in order, with the demonstration model as cast.safetensors."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from castref.model import DEMO

ROOT = Path(__file__).parents[2]
DOCS = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"<!-- tested -->\n```(python|bash)\n(.*?)```", re.DOTALL)
PAGES = {page.name: found for page in DOCS if (found := EXAMPLE.findall(page.read_text("utf-8")))}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(DEMO, "cast.safetensors")
    shutil.copy(corpus, "book.txt")
    names = {"__name__": "example"}
    for language, code in PAGES[page]:
        if language == "bash":
            child = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert child.returncode == 0, child.stderr
        else:
            exec(code, names)
    for name in filter(lambda name: name.startswith("test_"), list(names)):
        names[name]()


def test_links_lead_somewhere():
    for page in DOCS:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], anchor
