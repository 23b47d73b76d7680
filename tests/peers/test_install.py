"""The package runs from outside the checkout, installed from a wheel or from a git URL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
PROBE = """
import castref, castref_engine, castref_gpu.launch as gpu
gpu.source("ffn", 16)
print(castref.__file__, castref_engine.__file__, gpu.__file__)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_generates(tmp_path, origin):
    def run(*words, **options):
        return subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True, **options)

    requirement, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if origin == "wheel":
        run("-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, requirement)
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert run("-c", PROBE, env=environment).count(str(site)) == 3
    flags = [
        "--max-tokens",
        "5",
        "--ignore-eos",
        "--seed",
        "0",
        "--json",
    ]
    results = [
        json.loads(run(*entry, *flags, env=environment))
        for entry in (["-m", "castref.generate"], [site / "bin/castref", "generate"])
    ]
    assert len(results[0]["tokens"]) == 5
    assert results[0]["tokens"] == results[1]["tokens"]
