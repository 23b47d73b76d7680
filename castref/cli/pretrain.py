"""`castref pretrain`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, TEXT_HELP, add_command, add_training, options, show


def register(commands: Any) -> None:
    example = "castref pretrain --data books --gate lopa --size 4M --out small.safetensors"
    parser = add_command(commands, "pretrain", run, "train a small model from scratch on your text", example)
    parser.add_argument("--out", required=True, help="the cast file to write")
    parser.add_argument("--data", nargs="+", action="extend", required=True, help=TEXT_HELP)
    parser.add_argument("--size", help="about how many parameters, such as 500k or 10M (default: 4M)")
    parser.add_argument("--tokens", type=int, help="how many to train on (default: 8388608)")
    parser.add_argument("--vocab-size", type=int, help="of the new tokenizer (default: follows the size)")
    parser.add_argument(
        "--undecayed", metavar="FILE", help="also write the model from before the learning rate decays, to cast"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="the weight format to write (default: bf16)")
    parser.add_argument("--gate", choices=("standard", "lopa"), help="lopa widens the layers to equal parameters")
    parser.add_argument("--experts", type=int, help="make each FFN a mixture of so many")
    add_training(parser, shape=parser, text=parser)


def run(arguments: argparse.Namespace) -> None:
    from castref.train.pretraining import pretrain

    text = "wrote {out}: {parameters:,} parameters, NLL {nll:.3f} on {eval_text}"
    show(arguments, pretrain(**options(arguments), progress=True), text)
