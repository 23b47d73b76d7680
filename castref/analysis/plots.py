"""The pictures of `inspect`."""

import io
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from castref_engine.checkpoint.sources import Source, writable_path
from castref_engine.errors import CastrefError

_BLUE, _ORANGE = "#0072b2", "#d55e00"
_LINE_COLOURS = (_ORANGE, _BLUE, "#009e73", "#cc79a7", "#e69f00", "#000000")
_OF_EVERY_STEP = ("loss", "sparsity", "rate")
# For each panel, its lines' keys in the log and their labels. Only some steps of a deep cast have the later ones.
_PANELS = {
    "Training loss": {"loss": ""},
    "Training sparsity": {"sparsity": ""},
    "Learning rate": {"rate": ""},
    "Held-out NLL": {"held_out_nll": ""},
    "Held-out KL": {"held_out_kl": ""},
    "Density at each site": {f"live_{site}": site for site in "AOXGP"} | {"read": "all"},
}
_COLUMNS = 3

_CREATOR = "castref inspect"  # in the metadata of every picture
# A document that embeds our picture may hold its metadata too. So the mark counts only at the start of a PNG or an
# SVG, and in a PDF that begins as Matplotlib's do.
_OWN_PICTURE = re.compile(rb"(?s)(%PDF-1\.\d\n%\xac\xdc \xab\xba\n.*|(?!%PDF).{0,1000})" + _CREATOR.encode())
_MAX_PICTURE_BYTES = 64 << 20

Curves = dict[str, list[tuple[float, float]]]  # for each key of a log, the tokens and the value at the steps with it


def picture_path(plot: Source, model: Path, force: bool) -> Path:
    """Check that the picture can be written. Without ``force`` it may replace only another that castref drew."""
    if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CastrefError(f"the picture {plot} must end in .png, .svg or .pdf")
    path = writable_path(plot, 0, model)
    if not force and path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not _OWN_PICTURE.match(file.read(_MAX_PICTURE_BYTES)):
                raise CastrefError(
                    f"{path} exists, and castref did not draw it; give another name, or --force to replace it"
                )
    return path


def read_log(log: Source) -> Curves:
    """The metrics of a training log that are drawn. A last line that is still being written is left out."""
    try:
        steps = [json.loads(line) for line in Path(log).expanduser().read_bytes().split(b"\n")[:-1]]
        curves = {
            key: [(float(step["tokens"]), float(step[key])) for step in steps if key in _OF_EVERY_STEP or key in step]
            for lines in _PANELS.values()
            for key in lines
        }
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CastrefError(f"{log} is not a log that --log wrote ({error!r:.100})") from None
    if not steps:
        raise CastrefError(f"{log} has no steps yet")
    return {key: points for key, points in curves.items() if points}


def draw_inspection(path: Path, report: dict[str, Any], curves: Curves) -> None:
    logged = {title: lines for title, lines in _PANELS.items() if lines.keys() <= curves.keys()}
    count = 1 + bool(report["dial"]) + 2 * ("layers" in report) + len(logged)
    rows, columns = (2, 2) if count == 4 else (-(-count // _COLUMNS), min(count, _COLUMNS))
    figure = Figure(figsize=(0.8 + 3.9 * columns, 0.3 + 3.1 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
    axes = next(panels)
    axes.barh(list(report["parts"]), [part["bytes"] / 1e6 for part in report["parts"].values()], color=_BLUE)
    axes.invert_yaxis()
    dtypes = sorted({dtype for counts in report["formats"].values() for dtype in counts})
    axes.set(title=f"Weights in {', '.join(dtypes)}", xlabel="MB")
    if report["dial"]:
        _draw_dial(next(panels), report["dial"], report["default_bits"])
    if "layers" in report:
        title = f"Sparsity on {report['tokens']:,} tokens; density {report['read']:.2f}"
        _by_layer(next(panels), report, "sparsity", title).set_ylim(0, 1)
        axes = _by_layer(next(panels), report, "never_fire", f"Units that never fire, of {report['config']['d_ff']:,}")
        axes.set_ylim(0, max(1, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    for (title, lines), axes in zip(logged.items(), panels, strict=True):
        for (key, label), colour in zip(lines.items(), _LINE_COLOURS, strict=False):
            marker = None if key in _OF_EVERY_STEP else "."
            axes.plot(*zip(*curves[key], strict=True), color=colour, linewidth=1.2, marker=marker, label=label)
        if len(lines) > 1:
            axes.legend(ncols=3, fontsize="small", frameon=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=title, xlabel="tokens")
        axes.grid(alpha=0.25)
    figure.suptitle(Path(report["model"]).name, parse_math=False)
    picture = io.BytesIO()  # so that a failure to draw leaves an earlier file whole
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110, metadata={"Creator": _CREATOR})
    path.write_bytes(picture.getvalue())


def _draw_dial(axes: Axes, table: list[dict[str, Any]], default_bits: float) -> None:
    axes.plot([row["bits"] for row in table], [row["kl"] for row in table], color=_BLUE, linewidth=1.2)
    for label, measured, face in (("measured", True, _BLUE), ("estimated", False, "white")):
        if points := [(row["bits"], row["kl"]) for row in table if row["measured"] == measured]:
            axes.plot(*zip(*points, strict=True), "o", color=_BLUE, markerfacecolor=face, label=label)
    axes.axvline(default_bits, color=_ORANGE, linewidth=1.2, label=f"default, {default_bits:.2f}")
    axes.set(title="KL from the original", xlabel="bits read for each weight")
    if all(row["kl"] > 0 for row in table):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(fontsize="small", frameon=False)
    axes.grid(alpha=0.25)


def _by_layer(axes: Axes, report: dict[str, Any], key: str, title: str) -> Axes:
    axes.bar(range(len(report["layers"])), [layer[key] for layer in report["layers"]], color=_BLUE)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.set(title=title, xlabel="layer")
    return axes
