"""Each activation beside its derivative, on NumPy or CuPy arrays."""

import math
from typing import Any

import numpy as np

from castref_engine.config import DEAD_GATE, GELU_RISE, SPARSE_ACTIVATIONS

Array = Any  # of NumPy or CuPy; NumPy's functions pass CuPy's arrays on to CuPy

_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)
_TANH_GELUS = ("gelu_tanh", "rg+", "raised_gelu")


def activate(name: str, g: Array, threshold: Array = 0.0) -> Array:
    value = g if name == "relu" else g * _factor(name, g)
    if name == "raised_gelu":
        return (value + GELU_RISE) * ~(g <= DEAD_GATE)
    return value * ~(g <= threshold) if name in SPARSE_ACTIVATIONS else value


def slope(name: str, g: Array, threshold: Array = 0.0) -> Array:
    """The derivative of `activate`. The jump at a threshold contributes nothing."""
    if name == "relu":
        return (g > threshold).astype(g.dtype)
    factor = _factor(name, g)
    if name == "gelu":
        return factor + g * np.exp(-0.5 * g * g) / math.sqrt(2 * math.pi)
    inner = 2 * _TANH_SCALE * (1 + 3 * _CUBIC * g * g) * g if name in _TANH_GELUS else g
    result = factor * (1 + inner * (1 - factor))
    return result * (g > threshold) if name in SPARSE_ACTIVATIONS else result


def soft_cap(scores: Array, cap: float | None) -> Array:
    return scores if cap is None else cap * np.tanh(scores / cap)


def soft_cap_slope(capped: Array, cap: float) -> Array:
    """The derivative of `soft_cap`, from its result."""
    return 1 - np.square(capped / cap)


def logistic(x: Array) -> Array:
    """It is not zero for any usual input, since a shared expert with a weight of zero is not taken."""
    return np.exp(-np.logaddexp(0, -x))


def softmax(logits: Array) -> Array:
    """The probabilities that logits give, over their last axis."""
    scores = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return scores / scores.sum(axis=-1, keepdims=True)


def _factor(name: str, g: Array) -> Array:
    """What a smooth activation multiplies its input by."""
    if name == "gelu":
        if isinstance(g, np.ndarray):
            return 0.5 * np.vectorize(math.erfc, otypes=[g.dtype])(g / -math.sqrt(2))
        from cupyx.scipy.special import ndtr

        return ndtr(g)
    # The logistic function by way of tanh, which cannot overflow.
    return 0.5 + 0.5 * np.tanh(_TANH_SCALE * (g + _CUBIC * g * g * g) if name in _TANH_GELUS else 0.5 * g)
