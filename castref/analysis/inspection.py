"""`inspect`: what a model holds, where its bytes are, and how its units fire."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from castref import extras
from castref.data.corpus import Sources
from castref.data.scoring import DEFAULT_CONTEXT, score_sequences, text_sequences
from castref.devices import choose_device
from castref.dial import expected_bits, valid_table
from castref.model import Model
from castref.quality import valid_metrics
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import bytes_per_token, end_bytes, layouts_of, stored_bits, tensor_layouts
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint
from castref_engine.config import SPARSE_ACTIVATIONS
from castref_engine.errors import CastrefError, check_integer, check_number
from castref_engine.tensors import Role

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
    force: bool = False,
    device: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Describe a model. With ``text``, add its density (``read``), each layer's sparsity and the units that never fire.

    ``bits`` is the mean that a token reads for each weight: measured on ``text``, or else as recorded, or None. A
    graded file has its table of bits against KL in ``dial``, and its setting in ``default_bits``. It has no
    ``layers``, since its units are read at several depths and do not simply fire.

    ``speedup_limit`` is the ratio of the weights that decoding reads, dense to sparse, at ``sparsity``: by default
    the measured one, or that of the cast, or 0.9. With activation sparsity it follows from ``bits``, and is
    None without them. ``plot`` names a picture to draw, with a training ``log`` if given. A picture
    that castref did not draw is replaced only by ``force``.
    """
    check_integer("max_tokens", max_tokens, 2)
    check_number("sparsity", sparsity or 0, 0, 1)
    if plot is None and log is not None:
        raise CastrefError("a log is only drawn; add --plot")
    source = locate(model)
    if plot is not None:
        extras.require("plot")
        from castref.analysis import plots

        picture, curves = plots.picture_path(plot, source, force), {} if log is None else plots.read_log(log)
    checkpoint = open_checkpoint(source)
    config, assets = checkpoint.config, checkpoint.text
    if config.thinned and sparsity is not None:
        raise CastrefError(
            f"{model} has activation sparsity, so its density sets its speed-up; give --text instead of --sparsity"
        )
    result: dict[str, Any] = {"model": str(model), "dtype": checkpoint.format.name, "config": config.to_dict()}
    result |= {"tokenizer": assets.tokenizer is not None, "chat_template": assets.chat_template is not None}
    parts = _parts(checkpoint)
    totals = {key: sum(part[key] for part in parts.values()) for key in ("parameters", "bytes")}
    report: dict[str, Any] = result | totals | {"parts": parts, "casting": checkpoint.casting}
    quality = valid_metrics((checkpoint.casting or {}).get("quality"))
    report |= {"quality": quality or None, "formats": _formats(checkpoint), "thresholds": _thresholds(checkpoint)}
    report |= {"bits": expected_bits(checkpoint), "dial": None}
    if config.graded:
        report |= {"dial": valid_table(checkpoint), "default_bits": report["bits"]}
        report["bits"] = quality.get("bits", report["bits"])
    if text is not None:
        check_integer("context", longest := context or config.max_context, 2, config.max_context)
        tokenizer, context = Tokenizer(assets, config.vocab_size), context or min(DEFAULT_CONTEXT, longest)
        sequences = list(text_sequences(tokenizer, text, context, max_tokens, conversation_context=longest))
        device = choose_device(device, threads)
        if not config.graded:  # the trainer's network, which counts the firing, has only the weights at full depth
            from castref.analysis.firing import measure_firing

            report |= measure_firing(checkpoint, sequences, device, threads)
        scored = score_sequences(Model(checkpoint, device, threads, longest).decoder, sequences)
        report = {"tokens": sum(map(len, sequences)), "sparsity": scored["sparsity"]} | report
        report |= {"read": scored["read"], "bits": scored["bits"]}
    report["assumed_read"] = report.get("read", quality.get("read"))
    bits = report["bits"]
    report["bytes_per_token"] = None if bits is None else bytes_per_token(checkpoint, bits)
    if config.thinned:
        dense = bytes_per_token(checkpoint, stored_bits(checkpoint) * config.dense_weights / checkpoint.source_weights)
        report["speedup_limit"] = None if bits is None else dense / report["bytes_per_token"]
    else:
        expected = _expected_sparsity(checkpoint, report.get("sparsity", 0))
        report |= _gate_limits(checkpoint, expected if sparsity is None else sparsity)
    if plot is not None:
        plots.draw_inspection(picture, report, curves)
    return report


def _expected_sparsity(checkpoint: Checkpoint, measured: float) -> float:
    recorded = (checkpoint.casting or {}).get("sparsity")
    if measured > 0.01:
        return measured
    return recorded if isinstance(recorded, float) and 0 <= recorded <= 1 else _DEFAULT_SPARSITY


def _parts(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    parts: dict[str, dict[str, int]] = {}
    for spec in sorted(checkpoint.config.tensors.values(), key=lambda spec: not spec.is_matrix):
        part = parts.setdefault(spec.role.value if spec.is_matrix else "vectors", {"parameters": 0, "bytes": 0})
        part["parameters"] += spec.size if spec.trained else 0
        part["bytes"] += sum(layout.nbytes for layout in tensor_layouts(checkpoint, spec.name).values())
    return parts


def _formats(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    """For each part, how many of its matrices are in each format."""
    counts: dict[str, Counter[str]] = {}
    for spec in checkpoint.config.tensors.values():
        if spec.is_matrix:
            counts.setdefault(spec.role.value, Counter())[checkpoint.format_of(spec.name).name] += 1
    return {part: dict(count.most_common()) for part, count in counts.items()}


def _thresholds(checkpoint: Checkpoint) -> dict[str, dict[str, float]]:
    """The least, the median and the largest of each kind of threshold that acts in the model, over all layers."""
    config, found = checkpoint.config, {}
    for spec in config.layer_tensors(0):
        if spec.role is Role.THRESHOLD and (spec.part != "threshold" or config.activation in SPARSE_ACTIVATIONS):
            layers = [checkpoint.read_float(name) for name, own in config.tensors.items() if own.part == spec.part]
            values = np.nan_to_num(np.concatenate(layers)).astype(np.float64)  # JSON has no infinity
            if config.graded and not values.any():
                continue
            summary = {"min": values.min(), "median": np.median(values), "max": values.max()}
            found[spec.part] = {name: float(value) for name, value in summary.items()}
    return found


def _gate_limits(checkpoint: Checkpoint, sparsity: float) -> dict[str, float]:
    """The speed-ups that dead gates alone allow."""
    config = checkpoint.config

    def bytes_read(checkpoint: Checkpoint, sparsity: float) -> float:
        total, layouts = end_bytes(checkpoint), layouts_of(checkpoint)
        for spec in checkpoint.config.tensors.values():
            if spec.is_matrix and spec.layer is not None:
                layer = config.layers[spec.layer]
                taken = layer.active_units / layer.d_ff if spec.split else 1
                total += layouts[spec.name].nbytes * taken * (1 - sparsity if spec.role in (Role.UP, Role.DOWN) else 1)
        return total

    dense = bytes_read(checkpoint, 0)
    limits = {"assumed_sparsity": sparsity, "speedup_limit": dense / bytes_read(checkpoint, sparsity)}
    if config.gated and not (config.gate_rank or config.experts):
        with_lopa = replace(config, gate_rank=max(1, config.d_model // 8))
        formats = {name: format for name, format in checkpoint.formats.items() if name in with_lopa.tensors}
        lopa = replace(checkpoint, config=with_lopa, formats=formats)
        limits["lopa_speedup_limit"] = dense / bytes_read(lopa, sparsity)
    return limits
