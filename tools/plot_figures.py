"""Draws the plots of docs/performance.md from the records that tools/measure_speed.py wrote to docs/figures."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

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
    axes.loglog(sizes, 1e3 * sizes / peak, color="black", linewidth=1, label=f"a plain read: {peak / 1e3:.1f} TB/s")
    for run in runs:
        for kind, key in [(run["gate"], "sparse")] + [("dense", "dense")] * (run["gate"] == "standard"):
            time = run[f"{key}_us"]
            axes.scatter(time * run[f"{key}_gb_per_s"] / 1e3, time, color=COLOURS[kind], marker=MARKERS[run["dtype"]])
    for kind, colour in COLOURS.items():
        axes.plot([], [], color=colour, linewidth=5, label=NAMES[kind] + (" at 90%" if kind != "dense" else ""))
    for dtype, marker in MARKERS.items():
        axes.scatter([], [], marker=marker, facecolor="none", edgecolor="black", label=dtype)
    title = f"One FFN with synthetic weights on {runs[0]['hardware']}"
    axes.set(xlabel="MB read", ylabel="microseconds", title=title)


if __name__ == "__main__":
    for draw, name in ((speedup_against_sparsity, "speedup.png"), (roofline, "roofline.png")):
        figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
        draw(axes)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=9)
        figure.savefig(FIGURES / name, dpi=110)
