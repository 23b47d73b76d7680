"""Makes one deep cast, and scores it before and after quantising. Prints a JSON line.

    python tools/measure_deep.py --model HuggingFaceTB/SmolLM2-135M --read 0.4 --dtype int4 --tokens 8000000 \\
        --data prose --out deep.safetensors --light --score wiki=wikitext2_valid.txt code=argparse.py

Texts and --dial are as in measure_quality.py. --light adds the light casts of the same read, unrounded and in the same
format. --set changes fields of the recipe, as in --set ramp=0.3 prices=[1,1,0,1,1], and --match those of its residual
loss. The pace is that of the whole training loop, with its sampling and its measuring. The memory is all that was in
use on the card, so run nothing else there.
"""

import argparse
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import measure_quality

import castref
from castref.devices import choose_device
from castref.train.losses import ResidualMatch

OPTIONS = measure_quality.OPTIONS | {"gate": str, "rank": int, "context": int, "log": str, "teacher": str}
SHARED_WITH_LIGHT = ("read", "max_kl", "data", "sampled", "eval_text", "seed", "threads")
HELD_OUT = ("dtype", "tokens", "read", "bits", "kl", "nll_before", "nll_after", "bytes_per_token")


@contextmanager
def peak_gpu_memory(record: dict[str, Any]) -> Iterator[None]:
    """Adds ``peak_gpu_gb`` to the record, from twenty readings a second."""
    from cupy.cuda import runtime

    finished, readings = threading.Event(), [0]

    def watch() -> None:
        while not finished.wait(0.05):
            free, total = runtime.memGetInfo()
            readings.append(total - free)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
    record["peak_gpu_gb"] = round(max(readings) / 1e9, 1)


def recipe_with(changes: Mapping[str, Any], match: Mapping[str, Any], new_gate: bool) -> castref.Recipe:
    recipe = castref.Recipe.named("distill", new_gate=new_gate, deep=True)
    losses = tuple(replace(loss, **match) if isinstance(loss, ResidualMatch) else loss for loss in recipe.losses)
    return replace(recipe, losses=losses, **changes)


def measure_deep(
    model: str, out: Path, device: str, texts: Sequence[str], dial: Sequence[float], **options: Any
) -> dict[str, Any]:
    """``options`` are those of `castref.cast`. A quantised cast leaves its unrounded one beside it."""
    record: dict[str, Any] = {}
    files = {"cast": out}
    if options.get("dtype", "").startswith(("int", "graded")):
        files["unrounded"] = options["unrounded"] = out.with_stem(f"{out.stem}.unrounded")
    earlier, started = castref.inspect(model), time.monotonic()
    with peak_gpu_memory(record) if device == "cuda" else nullcontext():
        made = castref.cast(model, out, device=device, **options)
    record["seconds"], record["training_seconds"] = (
        round(time.monotonic() - started),
        round(made["training_seconds"], 1),
    )
    tokens = made["tokens"] - (earlier["casting"]["tokens"] if earlier["config"]["thinned"] else 0)
    record["tokens_per_s"] = round(tokens / made["training_seconds"]) if tokens else None
    record["held_out"], casting = {key: made[key] for key in HELD_OUT}, castref.inspect(out)["casting"]
    record["lr"] = casting["lr"]
    if texts:
        original = castref.load(options.get("teacher") or casting["teacher"].get("hub_id", model), device)
        record["device"] = original.decoder.description
        record |= {name: measure_quality.scores(file, original, texts, dialogues=False) for name, file in files.items()}
        record["dial"] = [measure_quality.dial_scores(out, original, texts, bits) for bits in dial]
    return record


def measure_rival(model: str, out: Path, device: str, texts: Sequence[str], **options: Any) -> dict[str, Any]:
    """A light cast with those options of `castref.cast`."""
    made = castref.cast(model, out, device=device, **options)
    found = measure_quality.scores(out, castref.load(model, device), texts, dialogues=False) if texts else {}
    return {"held_out": {key: made[key] for key in HELD_OUT}, "cast": found}


def field(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, json.loads(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--score", nargs="+", default=[], metavar="NAME=TEXT[:WINDOW]")
    parser.add_argument("--dial", nargs="+", type=float, default=[], metavar="BITS")
    parser.add_argument("--light", action="store_true")
    for name in ("--set", "--match"):
        parser.add_argument(name, nargs="+", type=field, default=[], metavar="FIELD=JSON")
    parser.add_argument("--device", default="auto")
    for name, kind in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="as for castref cast")
    arguments = parser.parse_args()
    model, out, device = arguments.model, arguments.out, choose_device(arguments.device, None)
    options = {name: getattr(arguments, name) for name in OPTIONS if getattr(arguments, name) is not None}
    changes, match = dict(arguments.set), dict(arguments.match)
    recipe = recipe_with(changes, match, arguments.gate == "lopa" and device == "cuda")
    record = {"model": Path(model).name, "options": options, "set": changes, "match": match}
    record |= measure_deep(model, out, device, arguments.score, arguments.dial, recipe=recipe, progress=True, **options)
    shared = {name: options[name] for name in SHARED_WITH_LIGHT if name in options}
    for dtype in dict.fromkeys(["bf16", record["held_out"]["dtype"]]) if arguments.light else ():
        file = out.with_stem(f"{out.stem}.light-{dtype}")
        record[f"light_{dtype}"] = measure_rival(model, file, device, arguments.score, dtype=dtype, **shared)
    print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
