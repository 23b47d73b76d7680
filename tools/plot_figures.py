"""Draws the plots of the README and docs/performance.md from the records in docs/figures.

python tools/plot_figures.py            # all of them
python tools/plot_figures.py peers.png  # the README's, from the lines of compare_llama_cpp.py in peers.jsonl
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from plot_peers import kl_against_speed, speed_at_equal_kl

FIGURES = Path(__file__).parent.parent / "docs/figures"
COLOURS = {"standard": "#0072b2", "lopa": "#d55e00", "dense": "#555555"}
NAMES = {"standard": "standard gate", "lopa": "LoPA gate", "dense": "dense"}
MARKERS = {"f32": "D", "bf16": "o", "int8": "^", "int4": "s"}


def records(file: str, suite: str) -> list[dict]:
    return [record for record in map(json.loads, (FIGURES / file).read_text().splitlines()) if record["suite"] == suite]


def roofline(axes: plt.Axes) -> None:
    runs = records("cuda.jsonl", "ffn")
    peak, sizes = np.median([run["peak_gb_per_s"] for run in runs]), np.geomspace(10, 650, 50)
    axes.loglog(sizes, 1e3 * sizes / peak, color="black", linewidth=1, label=f"memory bandwidth: {peak / 1e3:.1f} TB/s")
    for run in runs:
        for kind, key in [(run["gate"], "sparse")] + [("dense", "dense")] * (run["gate"] == "standard"):
            time = run[f"{key}_us"]
            size = time * run[f"{key}_gb_per_s"] / 1e3
            axes.scatter(size, time, color=COLOURS[kind], marker=MARKERS[run["dtype"]])
    for kind, colour in COLOURS.items():
        axes.plot([], [], color=colour, linewidth=5, label=NAMES[kind] + (" at 90%" if kind != "dense" else ""))
    for dtype, marker in MARKERS.items():
        axes.scatter([], [], marker=marker, facecolor="none", edgecolor="black", label=dtype)
    title = f"One FFN with synthetic weights on {runs[0]['hardware']}"
    for axis, ticks in ((axes.xaxis, (10, 20, 50, 100, 200, 500)), (axes.yaxis, (2, 5, 10, 20, 50, 100))):
        axis.set_ticks(ticks, map(str, ticks))
    axes.set(xlabel="MB read", ylabel="microseconds", title=title)
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    axes.grid(alpha=0.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the pictures to draw (default: all)")
    parser.add_argument("--peers", type=Path, help="your own records, to draw in peers.png and dial.png")
    parser.add_argument("--context", type=int, default=64, help="of the decode in those")
    parser.add_argument("--out", type=Path, default=FIGURES, help="the folder for the pictures")
    arguments = parser.parse_args()
    run = {"file": arguments.peers or FIGURES / "peers.jsonl", "context": arguments.context}
    plots: dict[str, Callable[[plt.Axes], None]] = {
        "roofline.png": roofline,
        "peers.png": partial(speed_at_equal_kl, **run),
        "dial.png": partial(kl_against_speed, **run),
    }
    if unknown := set(arguments.names) - set(plots):
        parser.error(f"there is no picture {unknown.pop()}; choose from {', '.join(plots)}")
    for name in arguments.names or plots:
        figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
        plots[name](axes)
        figure.savefig(arguments.out / name, dpi=130)


if __name__ == "__main__":
    main()
