"""Moves a two-matrix FFN between GELU and raised GELU, without changing what it computes.

Most of such a layer's units rest in GELU's dip, near -1/8, and no `up` scales them down. Zeroing them there makes
errors that all have one sign. Raised by that much they rest near zero, where zeroing them costs little.
"""

from dataclasses import replace

import numpy as np

from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.config import GELU_RISE


def raised(model: Checkpoint) -> Checkpoint:
    """The same function with raised GELU, or the model as it is if it has another kind of FFN."""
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
