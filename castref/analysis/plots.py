"""The pictures of `inspect`."""

import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from castref_engine.checkpoint.sources import Source, output_path
from castref_engine.errors import CastrefError

_BLUE, _ORANGE = "#0072b2", "#d55e00"
_CURVES = {"loss": "Training loss", "sparsity": "Training sparsity", "rate": "Learning rate"}
_COLUMNS = 3


def picture_path(plot: Source) -> Path:
    if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CastrefError(f"the picture {plot} must end in .png, .svg or .pdf")
    return output_path(plot, None, 0)


def read_log(log: Source) -> dict[str, list[float]]:
    """The columns that are drawn. A last line that is still being written is left out."""
    try:
        steps = [json.loads(line) for line in Path(log).expanduser().read_bytes().split(b"\n")[:-1]]
        columns = {key: [float(step[key]) for step in steps] for key in ("tokens", *_CURVES)}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CastrefError(f"{log} is not a log that --log wrote ({error!r:.100})") from None
    if not steps:
        raise CastrefError(f"{log} has no steps yet")
    return columns


def draw_inspection(path: Path, report: dict[str, Any], steps: dict[str, list[float]] | None) -> None:
    count = 1 + 2 * ("layers" in report) + len(_CURVES) * (steps is not None)
    rows, columns = (2, 2) if count == 4 else (-(-count // _COLUMNS), min(count, _COLUMNS))
    figure = Figure(figsize=(0.8 + 3.9 * columns, 0.3 + 3.1 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
    axes = next(panels)
    axes.barh(list(report["parts"]), [part["bytes"] / 1e6 for part in report["parts"].values()], color=_BLUE)
    axes.invert_yaxis()
    dtypes = sorted({dtype for counts in report["formats"].values() for dtype in counts})
    axes.set(title=f"Weights in {', '.join(dtypes)}", xlabel="MB")
    if "layers" in report:
        title = f"Sparsity on {report['tokens']:,} tokens; read {report['read']:.2f}"
        _by_layer(next(panels), report, "sparsity", title).set_ylim(0, 1)
        axes = _by_layer(next(panels), report, "never_fire", f"Units that never fire, of {report['config']['d_ff']:,}")
        axes.set_ylim(0, max(1, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    for (key, title), axes in zip(_CURVES.items(), panels, strict=False):
        assert steps is not None
        axes.plot(steps["tokens"], steps[key], color=_ORANGE, linewidth=1.2)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=title, xlabel="tokens")
        axes.grid(alpha=0.25)
    figure.suptitle(Path(report["model"]).name, parse_math=False)
    figure.savefig(path, dpi=110)


def _by_layer(axes: Axes, report: dict[str, Any], key: str, title: str) -> Axes:
    axes.bar(range(len(report["layers"])), [layer[key] for layer in report["layers"]], color=_BLUE)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.set(title=title, xlabel="layer")
    return axes
