"""`castref convert`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, add_command, add_model, options, report, show


def register(commands: Any) -> None:
    example = "castref convert --model cast.safetensors --dtype int4 --out cast-int4.safetensors"
    parser = add_command(commands, "convert", run, "write a model as a cast file in another weight format", example)
    add_model(parser)
    parser.add_argument("--out", required=True, help="the cast file to write")
    parser.add_argument("--force", action="store_true", help="replace --out even if castref did not write it")
    parser.add_argument("--dtype", choices=DTYPES, help="default: the source's")


def run(arguments: argparse.Namespace) -> None:
    from castref.conversion import convert

    result = convert(**options(arguments), progress=True)
    show(arguments, result, "wrote {out}: {dtype}, {bytes:,} bytes")
    if (dtype := result["dtype"]) in ("int4", "int5") and dtype != result["source_dtype"]:
        report("note", f"this quantisation is not calibrated; `castref cast --dtype {dtype}` does better")
    if result["source_dtype"] == "graded" != dtype:
        report("note", "the graded weights were taken at full depth, and this file takes no --bits")
