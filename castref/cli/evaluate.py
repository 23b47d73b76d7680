"""`castref evaluate`."""

import argparse
from typing import Any

from castref.cli.common import add_command, add_context, add_device, add_model, options, show


def register(commands: Any) -> None:
    example = "castref evaluate --model cast.safetensors --text book.txt --context 512 --max-tokens 8192"
    parser = add_command(commands, "evaluate", run, "measure a model's NLL and sparsity on a text", example)
    add_model(parser)
    parser.add_argument("--text", required=True, help="a text or JSONL file, or a folder")
    parser.add_argument("--max-tokens", type=int, help="score only the first so many (default: all)")
    parser.add_argument("--dense", action="store_true", help="read dead units' weights too, for comparison")
    group = parser.add_argument_group("baselines that need no training")
    group.add_argument(
        "--top-p", type=float, help="keep a token's largest FFN activations, up to this share of their sum"
    )
    group.add_argument("--top-p-site", choices=("input", "gate", "product"), help="which activations (default: gate)")
    group.add_argument(
        "--teal", type=float, help="zero this share of each FFN projection's inputs, by fixed thresholds"
    )
    group.add_argument("--calibration-text", help="text that sets TEAL's thresholds (default: the start of --text)")
    add_device(parser)
    add_context(parser, "512")


def run(arguments: argparse.Namespace) -> None:
    from castref.analysis.nll import evaluate

    text = "NLL {nll:.4f}, perplexity {perplexity:.2f}, sparsity {sparsity:.4f}, over {tokens:,} tokens on {device}"
    result = evaluate(**options(arguments), progress=True)
    show(arguments, result, text + "; {flop_speedup:.2f}x fewer FLOPs in the FFNs" * ("flop_speedup" in result))
