"""Draws the comparison with llama.cpp from the lines of compare_llama_cpp.py."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

_OURS = "#d55e00"
_PEER_STYLES = (("#0072b2", "s"), ("#009e73", "D"), ("#56b4e9", "v"))

Run = dict[str, Any]


def speed_at_equal_kl(axes: plt.Axes, file: Path, context: int) -> None:
    """For each of the peers' formats, a bar for each build and one for the setting that equals it."""
    task = f"decode_{context}"
    ours, peers = _read_runs(file, task)
    kls = {run["format"]: run["kl"] for runs in peers.values() for run in runs}
    formats, height = sorted(kls, key=kls.__getitem__), 0.8 / (len(peers) + 1)
    equals = [next(run for run in ours if format in run.get("equals", ())) for format in formats]
    rates = [run["tokens_per_s"][task] for run in equals]
    ratios = [run["equals"][format][task]["quartiles"][1] for run, format in zip(equals, formats, strict=True)]
    bars = axes.barh(np.arange(len(formats)), rates, height, color=_OURS, label="castref, at the same KL or less")
    axes.bar_label(bars, [f"{rate:.1f}  ({ratio:.2f}x)" for rate, ratio in zip(rates, ratios, strict=True)], padding=3)
    for place, ((engine, runs), (colour, _)) in enumerate(zip(peers.items(), _PEER_STYLES, strict=False), 1):
        places = [formats.index(run["format"]) + place * height for run in runs]
        bars = axes.barh(places, [run["tokens_per_s"][task] for run in runs], height, color=colour, label=engine)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    axes.set_yticks(np.arange(len(formats)) + 0.4 - height / 2, [f"{each}\nKL {kls[each]:.3f}" for each in formats])
    axes.set(xlabel=f"decode at a context of {context:,}, tokens a second", xlim=(0, 1.25 * max(rates)))
    axes.invert_yaxis()
    axes.set_title(_title(ours[0]), fontsize=11)
    axes.figure.legend(frameon=False, fontsize=9, loc="outside lower center", ncols=3)


def kl_against_speed(axes: plt.Axes, file: Path, context: int) -> None:
    """The whole dial, beside the peers' formats."""
    task = f"decode_{context}"
    ours, peers = _read_runs(file, task)
    dial = sorted((run for run in ours if run["setting"]), key=lambda run: run["setting"])

    def points(runs: list[Run]) -> np.ndarray:
        return np.array([(run["tokens_per_s"][task], run["kl"]) for run in runs])

    def label(run: Run, text: str, colour: str) -> None:
        axes.annotate(text, points([run])[0], (7, -3), textcoords="offset points", color=colour, fontsize=8.5)

    axes.plot(*points(dial).T, color=_OURS, marker="o", linewidth=2, label="castref, one graded file, by --bits")
    for run in dial:
        if "equals" not in run:
            label(run, f"{run['setting']:g}", _OURS)
    for (engine, runs), (colour, marker) in zip(peers.items(), _PEER_STYLES, strict=False):
        axes.plot(*points(runs).T, color=colour, marker=marker, linestyle="none", label=engine)
    by_speed = sorted((run for runs in peers.values() for run in runs), key=lambda run: run["tokens_per_s"][task])
    for format, fastest in {run["format"]: run for run in by_speed}.items():
        label(fastest, format, "black")
    axes.set(xlabel=f"decode at a context of {context:,}, tokens a second", xmargin=0.08)
    axes.set(ylabel="KL from the original (lower is better)", yscale="log")
    axes.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set_title(_title(ours[0]), fontsize=11)
    axes.legend(frameon=False, fontsize=9, loc="lower right")


def _title(run: Run) -> str:
    return f"{run['model']} on {run['processor']} {run['hardware'].removeprefix('cpu ')}"


def _read_runs(file: Path, task: str) -> tuple[list[Run], dict[str, list[Run]]]:
    """castref's runs, and the peers' by their build. Builds that were dropped as slower are left out."""
    if not file.is_file():
        raise SystemExit(f"error: there is no {file}; save the output of compare_llama_cpp.py there")
    runs = [run for run in map(json.loads, file.read_text().splitlines()) if task in run.get("tokens_per_s", ())]
    if len({(run["model"], run["hardware"], run["peak_gb_per_s"]) for run in runs}) != 1:
        raise SystemExit(f"error: {file} must have one run that timed {task}; speeds of several cannot be compared")
    engines: dict[str, list[Run]] = {}
    for run in runs:
        engines.setdefault(run["engine"], []).append(run)
    return engines.pop("castref"), engines
