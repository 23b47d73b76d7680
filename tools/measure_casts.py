"""The casts behind docs/paper.md, as JSON lines. Each is scored on the first 8,192 tokens of --text.

python tools/measure_casts.py 1M 20M --model HuggingFaceTB/SmolLM2-135M --data prose --text wikitext2_valid.txt
"""

import argparse
import json
from pathlib import Path

import castref

MILLION = 1 << 20
RUNS = {
    "131k": {"tokens": MILLION // 8},
    "1M": {"tokens": MILLION},
    "4M-75": {"tokens": 4 * MILLION, "sparsity": 0.75},
    "20M": {"tokens": 20_000_000},
    "1M-int4": {"tokens": MILLION, "dtype": "int4"},
    "131k-lopa": {"tokens": MILLION // 8, "gate": "lopa"},
    "1M-lopa": {"tokens": MILLION, "gate": "lopa"},
    "1M-paper": {"tokens": MILLION, "recipe": "paper", "l1": 0.01},
    "4M-paper": {"tokens": 4 * MILLION, "recipe": "paper", "l1": 0.01},
}


def measure(name: str, arguments: argparse.Namespace) -> dict:
    options = {"sparsity": 0.9, "dtype": "bf16", "lr": arguments.lr, "device": arguments.device} | RUNS[name]
    out = arguments.folder / f"{name}{f'-{arguments.lr}' if arguments.lr else ''}.safetensors"
    result = castref.cast(arguments.model, out, data=arguments.data, eval_text=arguments.text, **options)
    record = {"run": name, "lr": castref.inspect(out)["casting"]["lr"]}
    record |= {
        key: result[key] for key in ("tokens", "training_seconds", "nll_before", "nll_after", "sparsity", "device")
    }
    if arguments.round and options["dtype"] == "bf16":
        rounded = castref.convert(out, out.with_suffix(".int4.safetensors"), "int4")["out"]
        record["nll_rounded"] = castref.evaluate(rounded, arguments.text, max_tokens=8192, device=arguments.device)[
            "nll"
        ]
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--text", required=True)
    parser.add_argument("--folder", type=Path, default=Path(), help="for the cast files")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--round", action="store_true", help="also score each cast rounded to int4")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for name in arguments.runs:
        print(json.dumps(measure(name, arguments)), flush=True)


if __name__ == "__main__":
    main()
