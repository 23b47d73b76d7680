"""`castref convert`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, add_command, add_model, options, show


def register(commands: Any) -> None:
    example = "castref convert --model cast.safetensors --dtype int4 --out cast-int4.safetensors"
    parser = add_command(commands, "convert", run, "write a model as a cast file in another weight format", example)
    add_model(parser)
    parser.add_argument("--out", required=True, help="the cast file to write")
    parser.add_argument("--dtype", choices=DTYPES, help="default: the source's")


def run(arguments: argparse.Namespace) -> None:
    from castref.conversion import convert

    show(arguments, convert(**options(arguments), progress=True), "wrote {out}: {dtype}, {bytes:,} bytes")
