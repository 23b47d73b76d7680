"""`castref export`."""

import argparse
from typing import Any

from castref.cli.common import add_command, add_model, options, show


def register(commands: Any) -> None:
    example = "castref export --model cast.safetensors --out cast-hf"
    parser = add_command(commands, "export", run, "write a folder that transformers can load", example)
    add_model(parser)
    parser.add_argument("--out", required=True, help="the new folder")


def run(arguments: argparse.Namespace) -> None:
    from castref.interop.export import export

    show(arguments, export(**options(arguments)), "wrote {out} in {dtype}; load it with trust_remote_code=True")
