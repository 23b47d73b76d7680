"""Decode speed, peak memory and NLL of cast files side by side, on the CPU. Speeds are ratios to the first file's.

python tools/compare_models.py original.safetensors cast.safetensors --text wikitext2_valid.txt
"""

import argparse
import json
from pathlib import Path
from statistics import median

from measure_speed import generate_once

import castref
from castref.analysis.bench_decode import DecodeTimer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", required=True)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    peaks = [generate_once(file, 60)[1] for file in arguments.files]  # first, since a child inherits its parent's peak
    models = [castref.load(file, "cpu") for file in arguments.files]
    timers = [DecodeTimer(model, 64, 32) for model in models]
    rounds = [[timer.decode(dense=False) for timer in timers] for _ in range(arguments.rounds)]
    for index, (file, model) in enumerate(zip(arguments.files, models, strict=True)):
        scored = castref.evaluate(model, arguments.text, max_tokens=8192)
        record = {"model": file.name.split(".")[0], "dtype": model.dtype, "hardware": model.decoder.description}
        record |= {"tokens_per_s": round(median(rates[index] for rates in rounds), 1)}
        record |= {"speed": round(median(rates[index] / rates[0] for rates in rounds), 3)}
        record |= {"file_mb": round(file.stat().st_size / 1e6), "peak_mb": round(peaks[index] / 1e6)}
        print(json.dumps(record | {key: round(scored[key], 4) for key in ("nll", "sparsity")}), flush=True)


if __name__ == "__main__":
    main()
