"""`inspect`: what a model holds, where its bytes are, and how its units fire."""

from dataclasses import replace
from typing import Any

from castref import extras
from castref.devices import choose_device
from castref.text.corpus import Sources
from castref.text.scoring import DEFAULT_CONTEXT, text_windows
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.errors import CastrefError, check_integer, check_number

_DEFAULT_SPARSITY = 0.9


def inspect(
    model: Source,
    *,
    text: Sources | None = None,
    max_tokens: int = 8192,
    context: int | None = None,
    sparsity: float | None = None,
    plot: Source | None = None,
    log: Source | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Describe a model. With ``text``, add each layer's sparsity and the units that never fire on it.

    ``speedup_limit`` is the ratio of the weights that decoding reads, dense to sparse, at ``sparsity``: by default
    the measured one, or that of the cast, or 0.9. ``plot`` names a picture to draw, with a training ``log`` if given.
    """
    check_integer("max_tokens", max_tokens, 2)
    check_number("sparsity", sparsity or 0, 0, 1)
    if plot is None and log is not None:
        raise CastrefError("a log is only drawn; add --plot")
    if plot is not None:
        extras.require("plot")
        from castref.analysis import plots

        picture, steps = plots.picture_path(plot), None if log is None else plots.read_log(log)
    checkpoint = open_checkpoint(model)
    config, assets = checkpoint.config, checkpoint.text
    result: dict[str, Any] = {"model": str(model), "dtype": checkpoint.format.name, "config": config.to_dict()}
    result |= {"tokenizer": assets.tokenizer is not None, "chat_template": assets.chat_template is not None}
    parts = _parts(checkpoint)
    totals = {key: sum(part[key] for part in parts.values()) for key in ("parameters", "bytes")}
    report: dict[str, Any] = result | totals | {"parts": parts, "casting": checkpoint.casting}
    if text is not None:
        check_integer("context", context := context or min(DEFAULT_CONTEXT, config.max_context), 2, config.max_context)
        windows = text_windows(Tokenizer(assets, config.vocab_size), text, context, max_tokens)
        from castref.analysis.firing import measure_firing  # which needs the trainer

        report |= measure_firing(checkpoint, windows, choose_device(device, threads), threads)
    if sparsity is None:
        sparsity = _expected_sparsity(checkpoint, report.get("sparsity", 0))
    report |= _limits(checkpoint, sparsity)
    if plot is not None:
        plots.draw_inspection(picture, report, steps)
    return report


def _expected_sparsity(checkpoint: Checkpoint, measured: float) -> float:
    recorded = (checkpoint.casting or {}).get("sparsity")
    if measured > 0.01:
        return measured
    return recorded if isinstance(recorded, float) and 0 <= recorded <= 1 else _DEFAULT_SPARSITY


def _parts(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    parts: dict[str, dict[str, int]] = {}
    layouts = layouts_of(checkpoint)
    for spec in sorted(checkpoint.config.tensors.values(), key=lambda spec: not spec.is_matrix):
        part = parts.setdefault(spec.role.value if spec.is_matrix else "vectors", {"parameters": 0, "bytes": 0})
        part["parameters"] += spec.size if spec.trained else 0
        part["bytes"] += layouts[spec.name].nbytes
    return parts


def _limits(checkpoint: Checkpoint, sparsity: float) -> dict[str, float]:
    config = checkpoint.config

    def read(checkpoint: Checkpoint, sparsity: float) -> float:
        size = {name: part["bytes"] for name, part in _parts(checkpoint).items()}
        fixed = size[config.head_name] + size["attention"] + size.get("router", 0)
        taken = config.experts.active / config.experts.count if config.experts else 1
        return fixed + taken * (size["gate"] + (1 - sparsity) * (size["up"] + size["down"]))

    dense = read(checkpoint, 0)
    limits = {"assumed_sparsity": sparsity, "speedup_limit": dense / read(checkpoint, sparsity)}
    if not (config.gate_rank or config.experts):
        lopa = replace(checkpoint, config=replace(config, gate_rank=max(1, config.d_model // 8)))
        limits["lopa_speedup_limit"] = dense / read(lopa, sparsity)
    return limits
