"""`castref evaluate`."""

import argparse
from typing import Any

from castref.cli.common import (
    TEXT_HELP,
    add_bits,
    add_column,
    add_command,
    add_context,
    add_device,
    add_kv_dtype,
    add_model,
    options,
    show,
)


def register(commands: Any) -> None:
    example = "castref evaluate --model cast.safetensors --text book.txt --context 512 --max-tokens 8192"
    parser = add_command(commands, "evaluate", run, "measure a model's NLL and weight density on a text", example)
    add_model(parser)
    parser.add_argument("--text", required=True, help=TEXT_HELP)
    add_column(parser)
    parser.add_argument(
        "--against", metavar="ORIGINAL", help="also measure the KL from this model: a file, a folder or a hub id"
    )
    parser.add_argument("--max-tokens", type=int, help="score only the first so many (default: all)")
    parser.add_argument("--dense", action="store_true", help="skip no weights, for comparison")
    group = parser.add_argument_group("baselines that need no training")
    group.add_argument(
        "--top-p", type=float, help="keep a token's largest FFN activations, up to this share of their sum"
    )
    group.add_argument("--top-p-site", choices=("input", "gate", "product"), help="which activations (default: gate)")
    group.add_argument(
        "--teal", type=float, help="zero this share of each FFN projection's inputs, by fixed thresholds"
    )
    group.add_argument("--calibration-text", help="text that sets TEAL's thresholds (default: sampled from the model)")
    add_bits(parser)
    add_device(parser)
    add_kv_dtype(parser)
    add_context(parser, "512, and for a conversation the model's limit")


def run(arguments: argparse.Namespace) -> None:
    from castref.analysis.nll import evaluate

    result = evaluate(**options(arguments), progress=True)
    text = "NLL {nll:.4f}, perplexity {perplexity:.2f}, sparsity {sparsity:.4f}, "
    if "read" in result:
        text += "read {read:.4f}, {bits:.2f} bits a weight, "
    text += "over {tokens:,} tokens on {device}"
    if "flop_speedup" in result:
        text += "; {flop_speedup:.2f}x fewer FLOPs in the FFNs"
    if "kl" in result:
        rise, kl, top1 = (_with_error(result, key) for key in ("nll_rise", "kl", "top1"))
        text += f"\nagainst the original's NLL of {result['nll_against']:.4f}: rise {rise}, KL {kl}, top-1 {top1}"
    show(arguments, result, text)


def _with_error(result: dict[str, Any], key: str) -> str:
    error = result[f"{key}_se"]
    return f"{result[key]:.4f}" if error is None else f"{result[key]:.4f} +/- {error:.4f}"
