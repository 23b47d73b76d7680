"""Makes one graded or light cast, and scores it against the original on several texts. Prints a JSON line.

    python tools/measure_quality.py --model HuggingFaceTB/SmolLM2-135M-Instruct --out cast.safetensors \\
        --score wiki=wikitext2_valid.txt long=wikitext2_valid.txt:4096 code=argparse.py

A text is scored on its first 8,192 tokens, in windows of 512 or of the length after a colon. A chat model is also
scored on conversations that the original writes. --dial scores a graded cast at the settings that read so many bits on
the first text, instead of at its default. With --synthetic, random weights of that shape are first written to --model,
which shows the time and the memory of a cast and nothing of its quality.
"""

import argparse
import json
import resource
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import castref
from castref.analysis import synthetic
from castref.data.scoring import logits_of, score_sequences
from castref.data.sequences import SampledText
from castref.dial import FEWEST_BITS, MOST_BITS
from castref.model import DEMO
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.formats import BF16
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.config import ModelConfig

SHAPES = synthetic.SHAPES | {"8B": ModelConfig(128_256, 4096, 14_336, 32, 32, 8, 128, 8192, tied_embeddings=False)}
TOKENS, WINDOW = 8192, 512
METRICS = ("nll", "nll_rise", "nll_rise_se", "kl", "kl_se", "top1", "read", "bits")
OPTIONS = {"bits": float, "read": float, "max_kl": float, "dtype": str, "tokens": int, "data": str, "sampled": float}
OPTIONS |= {"eval_text": str, "lr": float, "seed": int, "threads": int, "price": str}


def write_synthetic(path: Path, shape: str) -> None:
    weights = synthetic.checkpoint(SHAPES[shape], BF16, sparsity=0.5)
    write_cast_file(path, replace(weights, text=open_checkpoint(DEMO).text))


def dial_scores(file: str | Path, original: castref.Model, entries: Sequence[str], bits: float) -> dict:
    """The `scores` at the setting that reads so many bits on the first text."""
    text, setting = entries[0].partition("=")[2].partition(":")[0], bits
    for _ in range(2):
        found = castref.evaluate(file, text, max_tokens=TOKENS, device=original.device, bits=setting)["bits"]
        setting = round(min(max(setting + bits - found, FEWEST_BITS), MOST_BITS), 3)
    return {"setting": setting} | scores(file, original, entries, bits=setting)


def scores(
    file: str | Path, original: castref.Model, entries: Sequence[str], dialogues: bool = True, bits: float | None = None
) -> dict:
    """A cast's metrics on each of the texts, which are given as NAME=TEXT[:WINDOW]."""
    cast, found = castref.load(file, original.device, bits=bits), {}
    for entry in entries:
        name, _, place = entry.partition("=")
        path, _, window = place.partition(":")
        found[name] = castref.evaluate(cast, path, context=int(window or WINDOW), max_tokens=TOKENS, against=original)
    if dialogues and (opening := len(original.tokenizer.chat_opening())):
        # Every other window opens a conversation. No cast is made with this seed.
        windows = SampledText(original, WINDOW - 1, 0, 2 * TOKENS // WINDOW, seed=1 << 30).held_out()[1::2]
        windows[:, :opening] = ~windows[:, :opening]  # the template's own words are read, but never predicted
        found["dialogues"] = score_sequences(cast.decoder, windows, against=logits_of(original.decoder))
    return {name: {key: round(metrics[key], 4) for key in METRICS} for name, metrics in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--score", nargs="+", default=[], metavar="NAME=TEXT[:WINDOW]")
    parser.add_argument("--dial", nargs="+", type=float, default=[], metavar="BITS")
    parser.add_argument("--synthetic", choices=SHAPES)
    parser.add_argument("--device", default="auto")
    for name, kind in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="as for castref cast")
    arguments = parser.parse_args()
    if arguments.synthetic:
        if Path(arguments.model).exists():
            parser.error(f"{arguments.model} exists; give a new name for the synthetic weights")
        write_synthetic(Path(arguments.model), arguments.synthetic)
    options = {name: getattr(arguments, name) for name in OPTIONS if getattr(arguments, name) is not None}
    started = time.monotonic()
    made = castref.cast(arguments.model, arguments.out, device=arguments.device, progress=True, **options)
    record = {"model": arguments.synthetic or Path(arguments.model).name, "options": options}
    record["seconds"] = round(time.monotonic() - started)
    record["peak_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)  # Linux counts KiB
    record["held_out"] = {
        key: made[key] for key in ("device", "dtype", "tokens", "read", "bits", "kl", "bytes_per_token")
    }
    if arguments.score:
        scoring = arguments.out, castref.load(arguments.model, arguments.device), arguments.score
        record |= (
            {"dial": [dial_scores(*scoring, bits) for bits in arguments.dial]} if arguments.dial else scores(*scoring)
        )
    print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
