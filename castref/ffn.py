"""The NumPy oracle for the gated feed-forward layer, ``y = down @ (A(gate @ x) * B(up @ x))``.

With ``up`` as None it is the two-matrix layer, ``y = down @ A(gate @ x)``.
Every sparse kernel is tested against this module, so it uses NumPy alone and shares no code with them.
It computes in float64 and rounds once, to the float type of ``x``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["ACTIVATIONS", "LoPAGate", "activate", "dense_forward", "gate_activations", "sparse_forward", "thin"]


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
class LoPAGate:
    """A low-parameter gate: ``G x + u @ RMSNorm(v @ x)``, where ``(G x)[i] = x[i mod D]``."""

    u: np.ndarray  # (H, r)
    v: np.ndarray  # (r, D)
    gain: np.ndarray  # (r,)
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("u", "v", "gain"):
            object.__setattr__(self, name, _real(name, getattr(self, name)))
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
        latent = x @ _wide(self.v).T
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
    gate: ArrayLike | LoPAGate,
    *,
    activation: str = "rs+",
    threshold: ArrayLike = 0.0,
    gate_bias: ArrayLike = 0.0,
) -> np.ndarray:
    """``A(gate @ x)`` in float64, (..., H). Its share of exact zeros is the layer's sparsity."""
    x = _wide(_real("x", x))
    gate = gate if isinstance(gate, LoPAGate) else _real("gate", gate)
    if len(gate.shape) != 2 or x.shape[-1:] != gate.shape[1:]:
        raise ValueError(f"expected x (..., D) and gate (H, D); got x {x.shape} and gate {gate.shape}")
    threshold = _per_entry("threshold", threshold, gate.shape[0])
    g = gate(x) if isinstance(gate, LoPAGate) else x @ _wide(gate).T
    return activate(g + _per_entry("gate_bias", gate_bias, gate.shape[0]), activation, threshold)


def dense_forward(
    x: ArrayLike,
    gate: ArrayLike | LoPAGate,
    up: ArrayLike | None,
    down: ArrayLike,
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
    product = thin(thin(gated, at_g) * _up_projection(x, up, up_bias, slice(None), up_activation), at_p)
    return _like(product @ _wide(down).T + _per_entry("down_bias", down_bias, len(down)), x)


def sparse_forward(
    x: ArrayLike,
    gate: ArrayLike | LoPAGate,
    up: ArrayLike | None,
    down: ArrayLike,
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
    gate = gate if isinstance(gate, LoPAGate) else _real("gate", gate)
    options: dict[str, Any] = {"activation": activation, "threshold": threshold, "gate_bias": gate_bias}
    gate_activations(np.zeros((0, x.shape[-1])), gate, **options)  # checks these, even if there is no token
    y = np.empty(x.shape)
    for token in np.ndindex(x.shape[:-1]):
        gate_input = thin(x[token], at_x[token])
        gated = thin(gate_activations(gate_input, _with_columns(gate, gate_input != 0), **options), at_g[token])
        live_rows = np.flatnonzero(gated)
        projected = _up_projection(x[token], up, up_bias, live_rows, up_activation)
        product = thin(gated[live_rows] * projected, at_p[token][live_rows])
        y[token] = _wide(down[:, live_rows[product != 0]]) @ product[product != 0] + down_bias
    return _like(y, x)


def _with_columns(gate: np.ndarray | LoPAGate, live: np.ndarray) -> np.ndarray | LoPAGate:
    """The gate with zeros in place of the weights of the inputs that are not live."""
    if isinstance(gate, LoPAGate):
        return replace(gate, v=np.where(live, gate.v, 0))
    return gate if live.all() else np.where(live, gate, 0)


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


def _up_projection(
    x: np.ndarray, up: np.ndarray | None, bias: np.ndarray, rows: np.ndarray | slice, activation: str | None
) -> np.ndarray:
    """``B(up @ x)`` for those units. A two-matrix layer has 1 in its place."""
    if up is None:
        if bias.any():
            raise ValueError("a two-matrix layer has no up, so it takes no up_bias")
        return np.ones(())
    projected = _wide(x) @ _wide(up[rows]).T + bias[rows]
    return projected if activation is None else activate(projected, activation)


def _checked(
    x: ArrayLike, gate: ArrayLike | LoPAGate, up: ArrayLike | None, down: ArrayLike, up_activation: str | None
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    x, up, down = _real("x", x), None if up is None else _real("up", up), _real("down", down)
    shape = gate.shape if isinstance(gate, LoPAGate) else np.shape(gate)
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


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64, copy=False)


def _like(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return y if x.dtype.kind in "biu" else y.astype(x.dtype, copy=False)
