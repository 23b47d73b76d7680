"""`castref cast`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, TEXT_HELP, add_command, add_model, add_training, options, report, show


def register(commands: Any) -> None:
    example = "castref cast --model HuggingFaceTB/SmolLM2-360M-Instruct --read 0.6 --dtype int4 --out cast.safetensors"
    parser = add_command(commands, "cast", run, "make a model skip weights, so that it decodes faster", example)
    add_model(parser)
    parser.add_argument("--out", required=True, help="the cast file to write")
    goal = parser.add_argument_group("the goal, of which at most one is given")
    goal.add_argument("--read", type=float, help="a cast that reads this share of the weights; 1 only quantises")
    goal.add_argument("--max-kl", type=float, help="the fastest cast within this KL, in nats a token")
    goal.add_argument("--sparsity", type=float, help="a gate-only cast with this share of zeros (default: 0.9)")
    parser.add_argument(
        "--price", choices=("bytes", "time"), help="time takes more from long rows, which skip better (default: bytes)"
    )
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        help=f"{TEXT_HELP} (default: the model samples its own text)",
    )
    parser.add_argument(
        "--sampled", type=float, help="the share of its own text beside --data (default: 0.25 with light or distill)"
    )
    parser.add_argument(
        "--tokens",
        type=int,
        help="how many to train on; 0 trains nothing (default: 131072 on the CPU, 4194304 on CUDA; "
        "for a light cast, 16384 and 131072)",
    )
    parser.add_argument("--minutes", type=float, help="instead, as many tokens as fit in about this time")
    parser.add_argument(
        "--recipe",
        choices=("light", "distill", "paper", "swap", "relu", "dense", "finetune"),
        help="default: distill, or light with --read or --max-kl, where distill makes a deep cast; "
        "finetune trains a cast on the replies in --data, and holds its read or sparsity",
    )
    parser.add_argument("--l1", type=float, help="the first weight of the paper recipe's penalty (default: 0.001)")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="the weight format to write; quantised ones are calibrated or trained for "
        "(default: the source's, or with --max-kl the fastest)",
    )
    parser.add_argument(
        "--gate", choices=("standard", "lopa"), help="lopa fits a low-rank gate (default: the source's)"
    )
    parser.add_argument("--up-activation", help="add a second activation, such as rs+, which spares rows of down")
    parser.add_argument("--router-sparsity", type=float, help="also cast a mixture's router, to leave this share idle")
    parser.add_argument("--teacher", help="the original model (default: --model, or the one that it was cast from)")
    add_training(parser)
    deep = parser.add_argument_group("for a deep cast")
    deep.add_argument("--eval-every", type=int, help="tokens between the log's held-out figures (default: a twentieth)")
    deep.add_argument("--snapshots", type=int, help="keep so many unrounded casts from along the run, beside --out")
    deep.add_argument("--unrounded", metavar="FILE", help="also write the cast before rounding, to train it further")


def run(arguments: argparse.Namespace) -> None:
    from castref.casting.pipeline import cast

    given = options(arguments)
    if not given.keys() & {"read", "max_kl", "recipe"}:
        report("note", "this casts only the gate; `--read 0.6 --dtype int4` loses far less, and takes less time")
    text = (
        "wrote {out}: {dtype}, read {read:.3f}, sparsity {sparsity:.3f}, {bytes_per_token:,} bytes a token; "
        "KL {kl:.3f}, top-1 {top1:.3f}, NLL {nll_before:.3f} before and {nll_after:.3f} after, on {eval_text}"
    )
    show(arguments, cast(**given, progress=True), text)
