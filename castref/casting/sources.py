"""Other forms of a source model, which compute the same function and are better to cast."""

from dataclasses import replace
from typing import Any

import numpy as np

from castref.train.network.sparsity import THRESHOLD_PARTS
from castref_engine.arrays import on_host
from castref_engine.checkpoint.base import Checkpoint, TableSource, Tensor
from castref_engine.checkpoint.formats import BF16
from castref_engine.config import GELU_RISE

_LARGE_GAIN = 8  # times a norm's median
# The matrices that read each norm's output. A scaled router has a norm of its own.
_READERS = {"attention_norm": ("qkv", "delta_gates"), "ffn_norm": ("router", "gate", "up"), "final_norm": ("head",)}


def ungraded(model: Checkpoint) -> Checkpoint:
    """A graded model at full depth in bf16, or any other as it is. It keeps its sites only if they have thresholds."""
    if not model.config.graded:
        return model
    sites = (name for name, spec in model.config.tensors.items() if spec.part in THRESHOLD_PARTS.values())
    kept = any(model.read_float(name).any() for name in sites)
    config = replace(model.config, depth_scale=None, exact_rows=None, thinned=kept, first_unthinned=kept)
    return replace(model, config=config, format=BF16, formats={}, source=model.read_float)


def balanced(model: Checkpoint, xp: Any = np) -> Checkpoint:
    """The model with large gains of its norms moved into the small weights that they meet, or else as it is.

    In a group of ordinary weights, those would be rounded to zero. The factors are powers of two, so they are exact.
    The model must have no activation sparsity. Its matrices are measured with the array module ``xp``.
    """
    tensors, factors = model.config.tensors, dict[str, np.ndarray]()
    for norm, spec in tensors.items():
        if spec.part not in _READERS or (spec.part == "ffn_norm" and model.config.gate_rank):  # LoPA adds x itself
            continue
        parts = (part for part in _READERS[spec.part] if part != "router" or not model.config.scaled_router)
        readers = [name for part in parts if (name := norm.replace(spec.part, part)) in tensors]
        gains = np.abs(model.read_float(norm))
        excess = gains / (np.median(gains) + 1e-30)
        if not readers or not (excess > _LARGE_GAIN).any():
            continue
        sizes = np.sqrt(sum(on_host(np.square(model.matrix(name, xp).values()).sum(axis=0)) for name in readers))
        factor = np.exp2(np.floor(np.log2(np.minimum(excess, np.median(sizes) / (sizes + 1e-30)).clip(1, 2**20))))
        if (factor := np.where(excess > _LARGE_GAIN, factor, 1).astype(np.float32)).max() > 1:
            factors |= dict.fromkeys(readers, factor) | dict.fromkeys((norm, f"{norm}_bias"), 1 / factor)

    def source(name: str) -> Tensor:
        if name not in factors:
            return model.source(name)
        if tensors[name].is_matrix:  # `Checkpoint.matrix` multiplies them in, on the device that asks for it
            return replace(model.matrix(name), column_scales=factors[name])
        return model.read_float(name) * factors[name]

    if not factors:
        return model
    return replace(
        model, source=replace(model.source, tensor=source) if isinstance(model.source, TableSource) else source
    )


def raised(model: Checkpoint) -> Checkpoint:
    """A two-matrix FFN with raised GELU in place of GELU, or the model as it is if it has another kind of FFN.

    Most of such a layer's units rest in GELU's dip, near -1/8, and no `up` scales them down. Zeroing them there makes
    errors that all have one sign. Raised by that much they rest near zero, where zeroing them costs little.
    """
    config = model.config
    if config.gated or config.experts or config.activation != "gelu_tanh":
        return model
    return _shifted(model, "raised_gelu", GELU_RISE)


def lowered(model: Checkpoint) -> Checkpoint:
    """The inverse of `raised`."""
    config = model.config
    if config.gated or config.experts or config.activation != "raised_gelu":
        return model
    return _shifted(model, "gelu_tanh", -GELU_RISE)


def _shifted(model: Checkpoint, activation: str, rise: float) -> Checkpoint:
    """The model with an activation that is higher by ``rise``, which `down`'s bias takes off again."""
    config = replace(model.config, activation=activation, ffn_bias=True)

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        if spec.part not in ("gate_bias", "down_bias"):
            return model.source(name)
        bias = model.read_float(name) if model.config.ffn_bias else np.zeros(spec.shape, np.float32)
        if spec.part == "gate_bias":
            return bias
        down = model.read_float(f"layers.{spec.layer}.down")  # (H, D)
        return (bias - rise * down.sum(axis=0, dtype=np.float64)).astype(np.float32)

    return replace(model, config=config, source=source)
