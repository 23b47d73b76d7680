"""Prints pip's constraints for the lowest versions that pyproject.toml allows, of the base and the extra `serve`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["serve"]:
    if not (found := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
        raise SystemExit(f"error: {requirement!r} in pyproject.toml states no lowest version")
    print(f"{found[1]}=={found[2]}")
