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
from plot_peers import casts_against_a_smaller_model, nll_against_speed

from castref import flops

FIGURES = Path(__file__).parent.parent / "docs/figures"
COLOURS = {"standard": "#0072b2", "lopa": "#d55e00", "dense": "#555555"}
NAMES = {"standard": "standard gate", "lopa": "LoPA gate", "dense": "dense"}
MARKERS = {"f32": "D", "bf16": "o", "int8": "^", "int4": "s"}


def records(file: str, suite: str) -> list[dict]:
    return [record for record in map(json.loads, (FIGURES / file).read_text().splitlines()) if record["suite"] == suite]


def speedup_against_sparsity(axes: plt.Axes) -> None:
    sweep, grid = records("cpu.jsonl", "sweep"), np.linspace(0, 0.96, 100)
    for gate, rank in (("standard", None), ("lopa", 512)):
        limit = [flops.speedup(4096, 11008, sparsity, rank=rank) for sparsity in grid]
        axes.plot(grid, limit, color=COLOURS[gate], linewidth=1, label=f"{NAMES[gate]}: byte limit")
        for dtype, face in (("bf16", COLOURS[gate]), ("int4", "none")):
            points = [(r["sparsity"], r["speedup"]) for r in sweep if (r["gate"], r["dtype"]) == (gate, dtype)]
            style = {"marker": MARKERS[dtype], "facecolor": face, "edgecolor": COLOURS[gate]}
            axes.scatter(*zip(*points, strict=True), **style, label=f"{NAMES[gate]}: {dtype}")
    title = f"One FFN with synthetic weights on {sweep[0]['hardware']}"
    axes.set(xlabel="sparsity", ylabel="speed-up over the standard dense layer", title=title, ylim=0)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the pictures to draw (default: all)")
    parser.add_argument("--peers", type=Path, help="your own records, to draw alone in peers.png")
    parser.add_argument("--context", type=int, default=64, help="of the decode in peers.png")
    parser.add_argument("--out", type=Path, default=FIGURES, help="the folder for the pictures")
    arguments = parser.parse_args()
    peers = partial(nll_against_speed, file=arguments.peers or FIGURES / "peers.jsonl", context=arguments.context)
    deep = partial(
        casts_against_a_smaller_model,
        timings=FIGURES / "deep.jsonl",
        losses=FIGURES / "deep-nll.json",
        context=arguments.context,
    )
    plots: dict[str, list[Callable[[plt.Axes], None]]] = {
        "speedup.png": [speedup_against_sparsity],
        "roofline.png": [roofline],
        "peers.png": [peers] if arguments.peers else [peers, deep],
    }
    if unknown := set(arguments.names) - set(plots):
        parser.error(f"there is no picture {unknown.pop()}; choose from {', '.join(plots)}")
    for name in arguments.names or plots:
        widths = (7, 4.5)[: len(plots[name])]
        figure = plt.figure(figsize=(sum(widths), 4.2), layout="constrained")
        panels = figure.subplots(ncols=len(widths), width_ratios=widths, squeeze=False)[0]
        for plot, axes in zip(plots[name], panels, strict=True):
            plot(axes)
            axes.grid(alpha=0.25)
            if axes.get_legend() is None:
                axes.legend(frameon=False, fontsize=9)
        figure.savefig(arguments.out / name, dpi=200 if name == "peers.png" else 110)


if __name__ == "__main__":
    main()
