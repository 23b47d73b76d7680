"""The NumPy oracle for the gated feed-forward layer, ``y = down @ (A(gate @ x) * B(up @ x))``.

With ``up`` as None it is the two-matrix layer, ``y = down @ A(gate @ x)``. Any of the three may be a `GradedMatrix`.
Every sparse kernel is tested against this module, so it uses NumPy alone and shares no code with them.
It computes in float64 and rounds once, to the float type of ``x``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

__all__ = [
    "ACTIVATIONS",
    "GradedMatrix",
    "LoPAGate",
    "activate",
    "dense_forward",
    "gate_activations",
    "sparse_forward",
    "thin",
]


def _silu(g: np.ndarray) -> np.ndarray:
    decay = np.exp(-np.abs(g))  # never overflows, unlike exp(-g)
    return g * np.where(g >= 0, 1.0, decay) / (1 + decay)


def _gelu(g: np.ndarray) -> np.ndarray:
    return 0.5 * g * np.vectorize(math.erfc, otypes=[np.float64])(-g / math.sqrt(2))


def _gelu_tanh(g: np.ndarray) -> np.ndarray:
    return 0.5 * g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)))


def _raised_gelu(g: np.ndarray) -> np.ndarray:
    return np.where(g <= -1e4, 0.0, _gelu_tanh(g) + 0.125)


_Curve = Callable[[np.ndarray], np.ndarray]
_SMOOTH: dict[str, _Curve] = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "raised_gelu": _raised_gelu}
# These are exactly zero up to the threshold, and follow the named curve above it.
_THRESHOLDED: dict[str, _Curve] = {"relu": np.positive, "rs+": _silu, "rg+": _gelu_tanh}

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "rs+", "rg+", "raised_gelu")


@dataclass(frozen=True, eq=False)
class GradedMatrix:
    """A matrix at three precisions. Each *entry* reads its weights at a *depth* from 1 to 3, or at depth 0 not at all.

    An entry is an input, which reads a column. In ``up`` it is a unit's gate activation, which reads a row, and a unit
    at depth 0 is dead. The depth is the number of the entry's thresholds that its magnitude exceeds; NaN exceeds all.
    """

    weights: np.ndarray  # (3, *shape): the matrix as each depth gives it
    thresholds: np.ndarray  # (3, entries), or (..., 3, entries) for each token

    def __post_init__(self) -> None:
        for name in ("weights", "thresholds"):
            object.__setattr__(self, name, _real(name, getattr(self, name)))
        weights, thresholds = self.weights, self.thresholds
        if weights.ndim < 3 or len(weights) != 3 or thresholds.shape[-2:-1] != (3,):
            raise ValueError(
                f"a graded matrix needs weights (3, *shape) and thresholds (..., 3, entries); "
                f"got {weights.shape} and {thresholds.shape}"
            )
        if not (np.all(thresholds >= 0) and np.all(thresholds[..., 1:, :] >= thresholds[..., :-1, :])):
            raise ValueError("a graded matrix's thresholds must be 0 or more, and must not fall with the depth")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape[1:]

    def depths(self, entries: ArrayLike) -> np.ndarray:
        """The depth of each of (..., entries) values."""
        entries = _wide(_real("entries", entries))
        return np.sum(~(np.abs(entries)[..., None, :] <= self._limits(entries.shape)), axis=-2)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """The float64 product, (..., rows), with inputs (..., columns) that are the entries. It uses every weight."""
        depths, x = self.depths(x), _wide(np.asarray(x))
        return np.sum([np.where(depths == d, x, 0) @ _wide(self.weights[d - 1]).T for d in (1, 2, 3)], axis=0)

    def _limits(self, shape: tuple[int, ...]) -> np.ndarray:
        """The thresholds for entries of that shape."""
        shared, whole = (3, *shape[-1:]), (*shape[:-1], 3, *shape[-1:])
        if self.thresholds.shape not in (shared, whole):
            raise ValueError(f"a graded matrix's thresholds must be {shared} or {whole}; got {self.thresholds.shape}")
        return np.broadcast_to(self.thresholds, whole)


_Matrix = np.ndarray | GradedMatrix


@dataclass(frozen=True, eq=False)
class LoPAGate:
    """A low-parameter gate: ``G x + u @ RMSNorm(v @ x)``, where ``(G x)[i] = x[i mod D]``."""

    u: np.ndarray  # (H, r)
    v: np.ndarray | GradedMatrix  # (r, D)
    gain: np.ndarray  # (r,)
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name, checked in (("u", _real), ("v", _matrix), ("gain", _real)):
            object.__setattr__(self, name, checked(name, getattr(self, name)))
        u, v, gain = self.u.shape, self.v.shape, self.gain.shape
        if len(u) != 2 or len(v) != 2 or u[1] != v[0] or gain != v[:1] or 0 in v:
            raise ValueError(
                f"a LoPA gate needs u (H, r), v (r, D) and gain (r,) with r, D >= 1; got u {u}, v {v} and gain {gain}"
            )
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and 0 or more; got {self.eps}")

    @property
    def shape(self) -> tuple[int, int]:
        """(H, D), as for the standard gate that this one stands in for."""
        return self.u.shape[0], self.v.shape[1]

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """The float64 pre-activations, (..., H), for ``x`` of shape (..., D)."""
        d_ff, d_model = self.shape
        x = _wide(_real("x", x))
        if x.shape[-1:] != (d_model,):
            raise ValueError(f"x has shape {x.shape}, but a LoPA gate {self.shape} needs (..., {d_model})")
        latent = _times(x, self.v)
        latent = latent / np.sqrt(np.mean(latent**2, axis=-1, keepdims=True) + self.eps) * _wide(self.gain)
        return x[..., np.arange(d_ff) % d_model] + latent @ _wide(self.u).T


def activate(g: ArrayLike, activation: str = "rs+", threshold: ArrayLike = 0.0) -> np.ndarray:
    """Apply an activation in float64. Only ``rs+``, ``rg+`` and ``relu`` take a threshold. NaN stays NaN."""
    g, threshold = _wide(_real("g", g)), _wide(_real("threshold", threshold))
    _check_activation("activation", activation)
    if not np.all(threshold >= 0):
        raise ValueError(f"threshold must be 0 or more; got {np.min(threshold)}")
    if activation in _THRESHOLDED:
        dead = g <= threshold
        return np.where(dead, 0.0, _THRESHOLDED[activation](np.where(dead, 0.0, g)))
    if np.any(threshold):
        raise ValueError(f"{activation!r} takes no threshold; use 'rs+', 'rg+' or 'relu'")
    return _SMOOTH[activation](g)


def thin(values: ArrayLike, threshold: ArrayLike) -> np.ndarray:
    """Sparsify: float64 values with 0 wherever the magnitude is at or below the threshold. NaN stays NaN.

    The threshold is a number, one for each entry of the last axis, or one for each value.
    """
    values = _wide(_real("values", values))
    return np.where(np.abs(values) <= _thresholds("the threshold", threshold, values.shape), 0.0, values)


def gate_activations(
    x: ArrayLike,
    gate: ArrayLike | GradedMatrix | LoPAGate,
    *,
    activation: str = "rs+",
    threshold: ArrayLike = 0.0,
    gate_bias: ArrayLike = 0.0,
) -> np.ndarray:
    """``A(gate @ x)`` in float64, (..., H). Its share of exact zeros is the layer's sparsity."""
    x = _wide(_real("x", x))
    gate = gate if isinstance(gate, LoPAGate) else _matrix("gate", gate)
    if len(gate.shape) != 2 or x.shape[-1:] != gate.shape[1:]:
        raise ValueError(f"expected x (..., D) and gate (H, D); got x {x.shape} and gate {gate.shape}")
    threshold = _per_entry("threshold", threshold, gate.shape[0])
    g = gate(x) if isinstance(gate, LoPAGate) else _times(x, gate)
    return activate(g + _per_entry("gate_bias", gate_bias, gate.shape[0]), activation, threshold)


def dense_forward(
    x: ArrayLike,
    gate: ArrayLike | GradedMatrix | LoPAGate,
    up: ArrayLike | GradedMatrix | None,
    down: ArrayLike | GradedMatrix,
    *,
    activation: str = "rs+",
    up_activation: str | None = None,
    threshold: ArrayLike = 0.0,
    input_threshold: ArrayLike = 0.0,
    activation_threshold: ArrayLike = 0.0,
    product_threshold: ArrayLike = 0.0,
    gate_bias: ArrayLike = 0.0,
    up_bias: ArrayLike = 0.0,
    down_bias: ArrayLike = 0.0,
) -> np.ndarray:
    """The layer computed with every weight. The arguments are those of `sparse_forward`."""
    x, up, down = _checked(x, gate, up, down, up_activation)
    at_x, at_g, at_p = _site_thresholds(x, down.shape[1], input_threshold, activation_threshold, product_threshold)
    gated = gate_activations(thin(x, at_x), gate, activation=activation, threshold=threshold, gate_bias=gate_bias)
    up_bias = _per_entry("up_bias", up_bias, down.shape[1])
    gated = thin(gated, at_g)
    if isinstance(up, GradedMatrix):
        depths, by_depth = up.depths(gated), [_up_projection(x, each, up_bias, up_activation) for each in up.weights]
        product = np.where(depths > 0, gated, 0) * np.choose(np.maximum(depths - 1, 0), by_depth)
    else:
        product = gated * _up_projection(x, up, up_bias, up_activation)
    return _like(_times(thin(product, at_p), down) + _per_entry("down_bias", down_bias, down.shape[0]), x)


def sparse_forward(
    x: ArrayLike,
    gate: ArrayLike | GradedMatrix | LoPAGate,
    up: ArrayLike | GradedMatrix | None,
    down: ArrayLike | GradedMatrix,
    *,
    activation: str = "rs+",
    up_activation: str | None = None,
    threshold: ArrayLike = 0.0,
    input_threshold: ArrayLike = 0.0,
    activation_threshold: ArrayLike = 0.0,
    product_threshold: ArrayLike = 0.0,
    gate_bias: ArrayLike = 0.0,
    up_bias: ArrayLike = 0.0,
    down_bias: ArrayLike = 0.0,
) -> np.ndarray:
    """The layer computed gate first, without touching a weight that a token's zeros let it skip.

    Of a `GradedMatrix` it touches only each entry's weights at that entry's depth, which the sites' thresholds precede.

    Args:
        x: (..., D). The result has its shape and float type (float64 for integers).
        gate: (H, D), or a `LoPAGate`. Column i, or that of LoPA's v, is not read where the gate's input i is zero.
        up: (H, D). Row j is not read where the gate gives unit j an exact zero. None is a two-matrix layer.
        down: (D, H). Column j is not read where unit j's product is an exact zero.
        activation: one of `ACTIVATIONS`.
        up_activation: the second activation, applied to ``up @ x`` at threshold 0; None is the identity.
        threshold: a number or (H,). A unit is dead where its gate is at or below it; NaN is never dead.
        input_threshold: site X. It acts on x for the gate alone, as in `thin`: a number, (D,) or (..., D).
        activation_threshold: site G, likewise on the gate's activation: a number, (H,) or (..., H).
        product_threshold: site P, likewise on the gated product.
        gate_bias, up_bias, down_bias: a number, or one for each output of that matrix.
    """
    x, up, down = _checked(x, gate, up, down, up_activation)
    d_model, d_ff = down.shape
    at_x, at_g, at_p = _site_thresholds(x, d_ff, input_threshold, activation_threshold, product_threshold)
    up_bias, down_bias = _per_entry("up_bias", up_bias, d_ff), _per_entry("down_bias", down_bias, d_model)
    gate = gate if isinstance(gate, LoPAGate) else _matrix("gate", gate)
    options: dict[str, Any] = {"activation": activation, "threshold": threshold, "gate_bias": gate_bias}
    gate_activations(np.zeros((0, d_model)), np.zeros((d_ff, d_model)), **options)  # checks these, even with no token
    tokens = x.shape[:-1]
    y = np.empty(x.shape)
    for token in np.ndindex(tokens):
        gate_input = thin(x[token], at_x[token])
        first, _ = _read(gate.v if isinstance(gate, LoPAGate) else gate, gate_input, tokens, token)
        own_gate = replace(gate, v=first) if isinstance(gate, LoPAGate) else first
        gated = thin(gate_activations(gate_input, own_gate, **options), at_g[token])
        own_up, live = (None, gated != 0) if up is None else _read(up, gated, tokens, token, by_row=True)
        product = thin(np.where(live, gated * _up_projection(x[token], own_up, up_bias, up_activation), 0), at_p[token])
        y[token] = _read(down, product, tokens, token)[0] @ product + down_bias
    return _like(y, x)


def _read(
    matrix: _Matrix, entries: np.ndarray, tokens: tuple[int, ...], token: tuple[int, ...], by_row: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The weights that one token's entries read, with zeros for the rest; and which entries read any."""
    if isinstance(matrix, GradedMatrix):
        own = replace(matrix, thresholds=matrix._limits((*tokens, len(entries)))[token])
        depths, by_depth = own.depths(entries), matrix.weights
    else:
        depths, by_depth = entries != 0, matrix[None]
    read = np.zeros(matrix.shape)
    for depth, weights in enumerate(by_depth, 1):
        chosen = np.s_[depths == depth] if by_row else np.s_[:, depths == depth]
        read[chosen] = weights[chosen]
    return read, depths > 0


def _times(x: np.ndarray, matrix: _Matrix) -> np.ndarray:
    return matrix(x) if isinstance(matrix, GradedMatrix) else x @ _wide(matrix).T


def _site_thresholds(x: np.ndarray, d_ff: int, at_x: ArrayLike, at_g: ArrayLike, at_p: ArrayLike) -> list[np.ndarray]:
    """The thresholds of the sites X, G and P, each with the shape of the values there."""
    units = (*x.shape[:-1], d_ff)
    return [
        _thresholds("input_threshold", at_x, x.shape),
        _thresholds("activation_threshold", at_g, units),
        _thresholds("product_threshold", at_p, units),
    ]


def _thresholds(name: str, threshold: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    threshold = _wide(_real(name, threshold))
    if threshold.shape not in ((), shape[-1:], shape):
        raise ValueError(f"{name} must be a number or have shape {shape[-1:]} or {shape}; got {threshold.shape}")
    if not np.all(threshold >= 0):
        raise ValueError(f"{name} must be 0 or more; got {np.min(threshold)}")
    return np.broadcast_to(threshold, shape)


def _per_entry(name: str, values: ArrayLike, count: int) -> np.ndarray:
    if np.shape(values) not in ((), (count,)):
        raise ValueError(f"{name} must be a number or have shape ({count},); got {np.shape(values)}")
    return np.broadcast_to(_wide(_real(name, values)), count)


def _up_projection(x: np.ndarray, up: np.ndarray | None, bias: np.ndarray, activation: str | None) -> np.ndarray:
    """``B(up @ x)``. A two-matrix layer has 1 in its place."""
    if up is None:
        if bias.any():
            raise ValueError("a two-matrix layer has no up, so it takes no up_bias")
        return np.ones(())
    projected = _wide(x) @ _wide(up).T + bias
    return projected if activation is None else activate(projected, activation)


def _checked(
    x: ArrayLike,
    gate: ArrayLike | GradedMatrix | LoPAGate,
    up: ArrayLike | GradedMatrix | None,
    down: ArrayLike | GradedMatrix,
    up_activation: str | None,
) -> tuple[np.ndarray, _Matrix | None, _Matrix]:
    x, up, down = _real("x", x), None if up is None else _matrix("up", up), _matrix("down", down)
    shape = gate.shape if isinstance(gate, LoPAGate | GradedMatrix) else np.shape(gate)
    up_shape = None if up is None else up.shape
    if len(shape) != 2 or x.shape[-1:] != shape[1:] or up_shape not in (shape, None) or down.shape != shape[::-1]:
        raise ValueError(
            f"expected x (..., D), gate (H, D), up (H, D) and down (D, H); "
            f"got x {x.shape}, gate {shape}, up {up_shape} and down {down.shape}"
        )
    if up_activation is not None:
        _check_activation("up_activation", up_activation)
        if up is None:
            raise ValueError("a two-matrix layer has no up, so it takes no up_activation")
    return x, up, down


def _check_activation(argument: str, name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown {argument} {name!r}; choose from {', '.join(ACTIVATIONS)}")


def _real(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}")
    return array


def _matrix(name: str, values: ArrayLike | GradedMatrix) -> _Matrix:
    return values if isinstance(values, GradedMatrix) else _real(name, values)


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64, copy=False)


def _like(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return y if x.dtype.kind in "biu" else y.astype(x.dtype, copy=False)
