"""`castref cast`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, add_command, add_model, add_training, options, show


def register(commands: Any) -> None:
    example = "castref cast --model HuggingFaceTB/SmolLM2-135M --sparsity 0.9 --out cast.safetensors"
    parser = add_command(commands, "cast", run, "retrain a model so that most of its gates are zero", example)
    add_model(parser)
    parser.add_argument("--out", required=True, help="the cast file to write")
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        help="text or JSONL files, or folders (default: the model samples its own text)",
    )
    parser.add_argument(
        "--sampled", type=float, help="the share of its own text beside --data (default: 0.25 with distill)"
    )
    parser.add_argument("--sparsity", type=float, help="the share of zeros to reach (default: 0.9)")
    parser.add_argument(
        "--tokens",
        type=int,
        help="how many to train on; 0 only sets the thresholds (default: 131072 on the CPU, 4194304 on CUDA)",
    )
    parser.add_argument("--minutes", type=float, help="instead, as many tokens as fit in about this time")
    parser.add_argument("--recipe", choices=("distill", "paper", "swap", "relu", "dense"), help="default: distill")
    parser.add_argument("--l1", type=float, help="the first weight of the paper recipe's penalty (default: 0.001)")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="the weight format to write; int8 and int4 are trained for (default: the source's)",
    )
    parser.add_argument(
        "--gate", choices=("standard", "lopa"), help="lopa fits a low-rank gate (default: the source's)"
    )
    parser.add_argument("--up-activation", help="add a second activation, such as rs+, which spares rows of down")
    parser.add_argument("--router-sparsity", type=float, help="also cast a mixture's router, to leave this share idle")
    parser.add_argument("--teacher", help="the original model (default: --model, or the one that it was cast from)")
    add_training(parser)


def run(arguments: argparse.Namespace) -> None:
    from castref.train.casting import cast

    text = "wrote {out}: sparsity {sparsity:.3f}, NLL {nll_before:.3f} before and {nll_after:.3f} after, on {eval_text}"
    show(arguments, cast(**options(arguments), progress=True), text)
