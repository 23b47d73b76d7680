"""`inspect`: what a model holds, where its bytes are, and how its units fire."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from castref import extras
from castref.analysis.nll import DEFAULT_CONTEXT, text_windows
from castref.devices import choose_device, open_ops
from castref.text.corpus import Sources
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.checkpoint.formats import F32
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.errors import CastrefError, check_integer, check_number
from castref_engine.host import require_memory

_PARTS = {"qkv": "attention", "attention_out": "attention", "gate_u": "gate", "gate_v": "gate"}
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
        report |= _firing(checkpoint, windows, choose_device(device, threads), threads)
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
    for name, shape in sorted(checkpoint.config.tensor_shapes().items(), key=lambda item: len(item[1]) == 1):
        own = name.rpartition(".")[2]
        part = parts.setdefault("vectors" if len(shape) == 1 else _PARTS.get(own, own), {"parameters": 0, "bytes": 0})
        part["parameters"] += math.prod(shape) * (own != "threshold")
        part["bytes"] += layouts[name].nbytes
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


def _firing(checkpoint: Checkpoint, windows: Iterable[np.ndarray], device: str, threads: int | None) -> dict[str, Any]:
    from castref.train.activations import activate
    from castref.train.network import Network
    from castref.train.parameters import Parameters

    require_memory("finding each layer's sparsity", stored_bytes(replace(checkpoint, format=F32)))
    config, ops, tokens = checkpoint.config, open_ops(device, threads), 0
    network = Network(Parameters(ops, config, checkpoint.read_float))
    fired = ops.xp.zeros((config.n_layers, config.d_ff), np.int64)

    def count(layer: int, g: Any) -> Any:
        threshold = network.parameters.thresholds[layer]
        fired[layer] += (activate(config.activation, g, threshold) != 0).sum(axis=0)
        return threshold

    gates = np.zeros(config.n_layers)
    for window in windows:
        gates += list(map(int, network.forward(ops.xp.asarray(window[None]), count).gates))
        tokens += len(window)
    live, silent = ops.to_host(fired).sum(axis=1), (ops.to_host(fired) == 0).sum(axis=1).tolist()
    sparsities = (1 - live / np.maximum(gates, 1)).tolist()
    layers = [{"sparsity": sparsity, "never_fire": count} for sparsity, count in zip(sparsities, silent, strict=True)]
    return {"tokens": tokens, "sparsity": float(1 - live.sum() / max(gates.sum(), 1)), "layers": layers}
