"""Flags that mean the same in every command, and the printing of results."""

import argparse
import json
from collections.abc import Callable, Mapping
from typing import Any

DTYPES = ("f32", "bf16", "int8", "int4")


def add_command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], None], summary: str, example: str
) -> argparse.ArgumentParser:
    """Flags that are not given stay out of the namespace, so that the library's defaults are the only ones."""
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=f"example: {example}", argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--json", action="store_true", default=False, help="print the result as one JSON object")
    parser.set_defaults(run=run)
    return parser


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a cast file, a Hugging Face folder or a hub id")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), help="default: auto, which is CUDA where it works")
    parser.add_argument("--threads", type=int, help="CPU threads (default: the usable physical cores)")


def add_context(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--context", type=int, help=f"the most tokens that the model sees at once (default: {default})")


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords for the library."""
    return {key: value for key, value in vars(arguments).items() if key not in ("run", "json")}


def show(arguments: argparse.Namespace, result: Mapping[str, Any], text: str) -> None:
    """Print the result as JSON, or ``text`` with the result's values filled in."""
    print(json.dumps(result) if arguments.json else text.format_map(result))
