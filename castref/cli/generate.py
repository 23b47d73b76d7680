"""`castref generate`."""

import argparse
import json
import re
import sys
from typing import Any

from castref.cli.common import add_command, add_context, add_device, add_model, options

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def register(commands: Any) -> None:
    example = "castref generate --model cast.safetensors --prompt 'The history of astronomy'"
    parser = add_command(commands, "generate", run, "continue a prompt", example)
    add_model(parser)
    parser.add_argument("--prompt", help="default: none, so the model starts a text of its own")
    parser.add_argument("--chat", action="store_true", help="send the prompt through the model's chat template")
    parser.add_argument("--max-tokens", type=int, help="default: 128")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: 0.7)")
    parser.add_argument("--top-k", type=int, help="sample from this many tokens (default: all)")
    parser.add_argument("--top-p", type=float, help="sample from this share of the probability (default: 1)")
    parser.add_argument("--seed", type=int, help="default: a new one each time")
    parser.add_argument("--stop", action="append", help="end before this string; may be repeated")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the model's end tokens")
    parser.add_argument("--dense", action="store_true", help="read dead units' weights too, for comparison")
    add_device(parser)
    add_context(parser, "the model's limit")


def run(arguments: argparse.Namespace) -> None:
    from castref.model import load

    given = options(arguments)
    model = load(
        given.pop("model"), **{key: given.pop(key) for key in ("device", "threads", "context") if key in given}
    )
    generation = model.stream(**given)
    for piece in generation:
        if not arguments.json:  # a terminal would obey control codes
            print(_CONTROL.sub("\ufffd", piece) if sys.stdout.isatty() else piece, end="", flush=True)
    summary = generation.summary()
    print(json.dumps(summary) if arguments.json else "", flush=True)
    rates = [
        f"{stage} {rate:.1f} tok/s" for stage in ("decode", "prefill") if (rate := summary[f"{stage}_tokens_per_s"])
    ]
    sparsity = f"sparsity {summary['sparsity']:.3f}{' (not skipped)' if given.get('dense') else ''}"
    print(
        ", ".join(
            [f"{len(generation.tokens)} tokens", *rates, sparsity, f"{model.dtype} on {model.decoder.description}"]
        ),
        file=sys.stderr,
    )
