"""Draws the README's picture, NLL against decode speed, from the lines of compare_llama_cpp.py."""

import json
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.text import Text
from matplotlib.ticker import LogLocator
from matplotlib.transforms import Bbox

_CAST_COLOURS = ("#d55e00", "#e69f00", "#cc79a7")
_PEER_STYLES = (("#0072b2", "s"), ("#009e73", "D"), ("#56b4e9", "v"))
_GREY = "#555555"
_DIRECTIONS = ((1, 0), (-1, 0), (1, -1), (-1, 1), (0, 1), (0, -1), (1, 1), (-1, -1))
_DISTANCES = (6, 14, 24, 36, 50)  # of a label from its marker, in points


class Label(NamedTuple):
    text: str
    point: tuple[float, float]
    colour: str


def nll_against_speed(axes: plt.Axes, file: Path, context: int) -> None:
    task = f"decode_{context}"
    runs = _read_runs(file, task)
    series: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in runs:
        series.setdefault((run["kind"], _series_name(run)), []).append(run)
    cast_colours, peer_styles, labels = cycle(_CAST_COLOURS), cycle(_PEER_STYLES), []
    for kind, name in sorted(series, key=lambda key: ("cast", "converted", "peer", "other model").index(key[0])):
        own = sorted(series[kind, name], key=lambda run: -run["read"])
        style: dict[str, Any] = {"linestyle": "none"}
        if kind == "cast":
            style = {"color": next(cast_colours), "marker": "o", "linewidth": 2}
        elif kind == "peer":
            style |= dict(zip(("color", "marker"), next(peer_styles), strict=True))
        elif kind == "converted":
            style |= {"color": _CAST_COLOURS[0], "marker": "o", "markerfacecolor": "white"}
        else:
            style |= {"color": _GREY, "marker": "^"}
        points = [(run["tokens_per_s"][task], run["nll"]) for run in own]
        axes.plot(*zip(*points, strict=True), label=name, markersize=6, **style)
        for run, point in zip(own, points, strict=True):
            text = f"read {round(run['read'], 2):g}" if kind == "cast" else run["format"]
            labels.append(Label(text, point, style["color"]))
    first = runs[0]
    host = f"{first['processor']} {first['hardware'].removeprefix('cpu ')}"
    _finish(axes, f"{first['model']} on {host}", context, labels)


def _finish(axes: plt.Axes, title: str, context: int, labels: list[Label]) -> None:
    axes.set(xlabel=f"decode at a context of {context:,}, tok/s (log scale)", ylabel="NLL (lower is better)")
    # On a log scale a ratio of speeds is the same distance everywhere, and the peers' crowded corner opens up.
    axes.set(xscale="log", xmargin=0.1, ymargin=0.09)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), numticks=40))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.figure.set_figheight(4.8)
    axes.set_title(title, fontsize=11)
    axes.legend(frameon=False, fontsize=9, loc="upper left")
    _place(axes, labels)


def _read_runs(file: Path, task: str) -> list[dict[str, Any]]:
    if not file.is_file():
        raise SystemExit(f"error: there is no {file}; save the output of compare_llama_cpp.py there")
    runs = [json.loads(line) for line in file.read_text().splitlines()]
    if not runs or any(run["nll"] is None or task not in run.get("tokens_per_s", {}) for run in runs):
        raise SystemExit(f"error: each line of {file} needs an NLL and {task}; run the stages score and time")
    if len({(run["model"], run["hardware"], run["peak_gb_per_s"]) for run in runs}) > 1:
        raise SystemExit(f"error: {file} mixes several runs, whose speeds cannot be compared; keep one")
    return runs


def _series_name(run: dict[str, Any]) -> str:
    if run["kind"] == "cast":
        cache = ", int8 KV" if run.get("kv_dtype") == "int8" else ""
        return f"castref, {run['recipe']} cast in {run['format']}{cache}"
    if run["kind"] == "converted":
        return "castref, converted"
    if run["kind"] == "peer":
        return run["engine"]
    return f"castref, {run['name'].removesuffix('-' + run['format'])}"


def _place(axes: plt.Axes, labels: list[Label]) -> None:
    """Put each label at the nearest spot that covers no marker, line or other label."""
    axes.figure.draw_without_rendering()  # which settles the layout, and so every position
    scale, frame = axes.figure.dpi / 72, axes.get_window_extent()
    spots = [axes.transData.transform(label.point) for label in labels]
    taken = [Bbox([spot, spot]).padded(3.5 * scale) for spot in spots] + [axes.get_legend().get_window_extent()]
    for line in axes.get_lines():
        if line.get_linestyle() != "None":
            along = axes.transData.transform_path(line.get_path()).interpolated(100).vertices
            taken += [Bbox([spot, spot]).padded(scale) for spot in along]

    def write(label: Label, distance: int, direction: tuple[int, int]) -> Text:
        across, up = direction
        leader = {"arrowstyle": "-", "color": label.colour, "linewidth": 0.5, "shrinkA": 0}
        return axes.annotate(
            label.text,
            label.point,
            distance * np.array(direction) / np.hypot(across, up),
            textcoords="offset points",
            ha=("right", "center", "left")[across + 1],
            va=("top", "center", "bottom")[up + 1],
            color=label.colour,
            fontsize=8.5,
            arrowprops=leader if distance > _DISTANCES[0] else None,
            in_layout=False,
        )

    def extent(label: Label, place: tuple[int, tuple[int, int]]) -> Bbox:
        text = write(label, *place)
        text.update_positions(axes.figure.canvas.get_renderer())
        box = Text.get_window_extent(text)  # without its leader
        text.remove()
        return box

    def clashes(box: Bbox) -> int:
        inside = frame.contains(*box.min) and frame.contains(*box.max)
        return box.count_overlaps(taken) if inside else len(taken)

    places = [(distance, direction) for distance in _DISTANCES for direction in _DIRECTIONS]
    for label in labels:
        boxes = {place: extent(label, place) for place in places}
        best = min(places, key=lambda place, boxes=boxes: clashes(boxes[place]))
        write(label, *best)
        taken.append(boxes[best].padded(2 * scale))
