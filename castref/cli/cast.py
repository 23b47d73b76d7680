"""`castref cast`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, TEXT_HELP, add_command, add_model, add_training, options, show


def register(commands: Any) -> None:
    example = "castref cast --model HuggingFaceTB/SmolLM2-360M-Instruct --out cast.safetensors"
    parser = add_command(commands, "cast", run, "make a model skip weights, so that it decodes faster", example)
    add_model(parser)
    parser.add_argument("--out", required=True, help="the cast file to write")
    parser.add_argument(
        "--dtype",
        choices=("graded", *DTYPES),
        help="the weight format; int4, int5 or int8 with no goal skips nothing "
        "(default: graded; int4 with --read; the source's if the cast trains)",
    )
    parser.add_argument("--teacher", help="the original model (default: --model, or the one that it was cast from)")

    graded = parser.add_argument_group("a graded cast, the default, which takes minutes on a CPU")
    meaning = "read the fewest bits within this KL from the original, in nats a token (default: 0.06)"
    graded.add_argument("--max-kl", type=float, help=meaning)
    graded.add_argument("--bits", type=float, help="instead, read so many bits of each weight by default, 1.8 to 6")

    light = parser.add_argument_group("a light cast, which has rows of one width and the smallest file")
    light.add_argument("--read", type=float, help="read this share of the weights; 1 only quantises")
    meaning = "time takes more from long rows, which skip better (default: bytes)"
    light.add_argument("--price", choices=("bytes", "time"), help=meaning)

    gate = parser.add_argument_group("the paper's method, which retrains the weights so that most gates are zero")
    gate.add_argument("--sparsity", type=float, help="the share of zeros to reach (default: 0.9)")
    gate.add_argument(
        "--recipe",
        choices=("light", "distill", "paper", "swap", "relu", "dense", "finetune"),
        help="default: distill if a flag of this group is given, and otherwise light; "
        "finetune trains a cast on the replies in --data, and holds its density or sparsity",
    )
    gate.add_argument("--gate", choices=("standard", "lopa"), help="lopa fits a low-rank gate (default: the source's)")
    gate.add_argument("--up-activation", help="add a second activation, such as rs+, which spares rows of down")
    gate.add_argument("--router-sparsity", type=float, help="also cast a mixture's router, to leave this share idle")
    gate.add_argument("--l1", type=float, help="the first weight of the paper recipe's penalty (default: 0.001)")

    deep = parser.add_argument_group("a deep cast, which is --read or --max-kl with --recipe distill")
    deep.add_argument("--eval-every", type=int, help="tokens between the log's held-out metrics (default: a twentieth)")
    deep.add_argument("--snapshots", type=int, help="keep so many unquantised casts from along the run, beside --out")
    meaning = "where to keep the cast before quantising, to train it further (default: STEM.unrounded.safetensors)"
    deep.add_argument("--unrounded", metavar="FILE", help=meaning)

    text = parser.add_argument_group("the text and the budget")
    meaning = f"{TEXT_HELP} (default: built-in text for a graded cast; otherwise the model samples its own)"
    text.add_argument("--data", nargs="+", action="extend", help=meaning)
    meaning = "the share of its own text beside --data (default: 0.25 with light or distill)"
    text.add_argument("--sampled", type=float, help=meaning)
    text.add_argument(
        "--tokens",
        type=int,
        help="how many to train on; 0 trains nothing, for timing (default: 131072 on the CPU, 4194304 on CUDA; "
        "for a light cast, 16384 and 131072; a graded cast is tuned only if it needs it)",
    )
    text.add_argument("--minutes", type=float, help="instead, as many tokens as fit in about this time")
    add_training(parser, shape=gate, text=text)


def run(arguments: argparse.Namespace) -> None:
    from castref.casting.pipeline import cast

    text = (
        "wrote {out}: {dtype}, {bits:.2f} bits a weight, density {read:.3f}, sparsity {sparsity:.3f}, "
        "{bytes_per_token:,} bytes a token; KL {kl:.3f}, top-1 {top1:.3f}, "
        "NLL {nll_before:.3f} before and {nll_after:.3f} after, on {eval_text}"
    )
    show(arguments, cast(**options(arguments), progress=True), text)
