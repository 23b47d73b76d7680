"""Judges a kernel's output in float64, by a bound on rounding that follows from the inputs' own sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from castref import ffn

_EPS = float(np.finfo(np.float32).eps)  # sums are taken to be in float32
_STEEPEST = 1.2  # of any activation
_JUMPING = ("relu", "rs+")


@dataclass(frozen=True)
class Tolerance:
    """What a kernel may round, besides its sums in float32."""

    results: float = 0.0  # the relative error of each product's and each activation's result
    operands: float = 0.0  # that of the vectors which it computes and then multiplies by a matrix
    latent_peak: float = 0.0  # a further error in LoPA's latent vector, as a share of its largest entry
    round_input: Callable[[np.ndarray], np.ndarray] | None = None  # what it makes of x before a product


TOLERANCES = {"f32": Tolerance(), "f16": Tolerance(2.0**-11, 2.0**-11), "bf16": Tolerance(2.0**-8, 2.0**-8)}


@dataclass(frozen=True, repr=False)
class Case:
    """The arguments of `castref.ffn.sparse_forward`, as NumPy arrays."""

    x: np.ndarray  # (T, D)
    gate: np.ndarray | ffn.LoPAGate
    up: np.ndarray  # (H, D)
    down: np.ndarray  # (D, H)
    threshold: np.ndarray  # (H,)
    activation: str = "rs+"
    up_activation: str | None = None

    def __repr__(self) -> str:
        gate = f"LoPA of rank {len(self.gate.v)}" if isinstance(self.gate, ffn.LoPAGate) else "standard"
        return f"Case(x {self.x.shape}, H {len(self.up)}, {gate}, {self.activation}, {self.up_activation})"

    def gate_values(self, tolerance: Tolerance = TOLERANCES["f32"]) -> tuple[np.ndarray, np.ndarray]:
        """The gate's pre-activations, (T, H), and how far from them a correct kernel's may be."""
        x = self._input(tolerance)
        if not isinstance(self.gate, ffn.LoPAGate):
            return _product(x, self.gate, tolerance)
        u, v, gain, eps = (_float64(getattr(self.gate, name)) for name in ("u", "v", "gain", "eps"))
        tiled, (raw, raw_error) = np.arange(len(u)) % x.shape[1], _product(x, v, tolerance)
        size = np.sqrt(np.mean(raw**2, axis=1, keepdims=True) + eps)
        latent, size_error = raw * gain / size, np.sqrt(np.mean(raw_error**2, axis=1, keepdims=True)) / size
        error = raw_error * np.abs(gain) / size + tolerance.latent_peak * np.abs(latent).max(axis=1, keepdims=True)
        error += (size_error + tolerance.results + tolerance.operands + 8 * _EPS) * np.abs(latent)
        low_rank, own_error = _product(latent, u, tolerance)
        g = ffn.LoPAGate(u, v, gain, float(eps))(x) + (self.x - x)[:, tiled]  # G x takes no product, so no rounding
        return g, error @ np.abs(u).T + own_error + (tolerance.results + _EPS) * (np.abs(g) + np.abs(g - low_rank))

    def bounds(self, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that a correct kernel may give. They are NaN where the oracle is."""
        x, (g, g_error), rounding = self._input(tolerance), self.gate_values(tolerance), tolerance.results + 8 * _EPS
        u, u_error = _product(x, self.up, tolerance)
        down, threshold, unsure = _float64(self.down), self.threshold, np.zeros(g.shape, bool)
        if self.activation in _JUMPING:
            unsure = np.abs(g - threshold) <= g_error + tolerance.results * threshold
            threshold = np.where(unsure, 0, threshold)  # they count as live here, and are made optional below
        gated = ffn.activate(g, self.activation) * ~((g <= threshold) & (self.activation in _JUMPING))
        lifted = u if self.up_activation is None else ffn.activate(u, self.up_activation)
        read = (gated != 0) | unsure
        gated_error = _STEEPEST * g_error + rounding * np.abs(g)
        lifted_error = _STEEPEST * u_error + rounding * np.abs(u)
        error = gated_error * (np.abs(lifted) + lifted_error) + np.abs(gated) * lifted_error
        hidden = np.where(gated != 0, gated * lifted, 0)
        error = np.where(read, error + (tolerance.operands + 32 * _EPS) * np.abs(hidden), 0)
        known = np.abs(np.nan_to_num(down))

        y = self._oracle(x, np.where(unsure, -1, g))
        slack = np.nan_to_num(error) @ known.T + 1e-30
        optional, reach = (hidden * unsure) @ np.nan_to_num(down).T, np.abs(hidden * unsure) @ known.T
        low, high = y + (optional - reach) / 2 - slack, y + (optional + reach) / 2 + slack
        return low - tolerance.results * np.abs(low), high + tolerance.results * np.abs(high)

    def check(self, y: Any, tolerance: Tolerance | str | None = None) -> None:
        """Raise AssertionError unless a correct kernel may give ``y``. The tolerance defaults to that of its type."""
        if not isinstance(tolerance, Tolerance):
            if (name := tolerance or _precision(y)) not in TOLERANCES:
                raise ValueError(f"the tolerance must be a Tolerance or one of {', '.join(TOLERANCES)}; got {name!r}")
            tolerance = TOLERANCES[name]
        found, (low, high) = _float64(y), self.bounds(tolerance)
        if found.shape != low.shape:
            raise AssertionError(f"the output is {found.shape}, but should be {low.shape}")
        if (wrong := np.argwhere(~((low <= found) & (found <= high) | np.isnan(low) & np.isnan(found)))).size:
            at = tuple(wrong[0])
            raise AssertionError(
                f"{len(wrong)} of {found.size} outputs are wrong; token {at[0]}, column {at[1]} is {found[at]:.7g}, "
                f"but should be from {low[at]:.7g} to {high[at]:.7g}"
            )

    def needed_rows(self, tolerance: Tolerance = TOLERANCES["f32"]) -> tuple[np.ndarray, np.ndarray]:
        """For each unit, whether some token may need its weights in ``up``, and in ``down``."""
        (g, g_error), (u, u_error) = self.gate_values(tolerance), _product(self._input(tolerance), self.up, tolerance)
        live = ~(g + g_error < self.threshold * (1 - tolerance.results)) | (self.activation not in _JUMPING)
        return live.any(axis=0), (live & ~((u + u_error < 0) & (self.up_activation in _JUMPING))).any(axis=0)

    def poisoned(self, tolerance: Tolerance = TOLERANCES["f32"]) -> "Case":
        """With NaN in every weight that no token needs. A kernel that skips them gives what it gave before."""
        up, down = self.needed_rows(tolerance)
        return replace(self, up=np.where(up[:, None], self.up, np.nan), down=np.where(down, self.down, np.nan))

    def _input(self, tolerance: Tolerance) -> np.ndarray:
        return _float64(tolerance.round_input(self.x) if tolerance.round_input else self.x)

    def _oracle(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """`sparse_forward` with given pre-activations: each token's are a gate's weights for an extra input of 1."""
        gate, up = np.zeros((len(self.up), x.shape[1] + 1)), np.pad(_float64(self.up), ((0, 0), (0, 1)))
        down, rows = np.pad(_float64(self.down), ((0, 1), (0, 0))), []
        options: dict[str, Any] = {name: getattr(self, name) for name in ("activation", "up_activation", "threshold")}
        for token, values in zip(x, g, strict=True):
            gate[:, -1] = values
            rows.append(ffn.sparse_forward(np.append(token, 1), gate, up, down, **options)[:-1])
        return np.reshape(rows, x.shape)


def assert_matches(
    y: Any,
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: str = "rs+",
    up_activation: str | None = None,
    threshold: Any = 0.0,
    down_layout: str | None = None,
    tolerance: Tolerance | str | None = None,
) -> None:
    """`Case.check` for your own NumPy, PyTorch or CuPy tensors, given as to `castref.ffn.sparse_forward`.

    A LoPA ``gate`` may be a tuple (u, v, gain). ``down_layout`` is "DH" or "HD", and follows from the shapes
    unless they are square. The tolerance defaults to that of the least precise of ``y`` and ``x``.
    """
    tolerance = tolerance or max(map(_precision, (y, x)), key=list(TOLERANCES).index)
    if isinstance(gate, ffn.LoPAGate):
        gate = (gate.u, gate.v, gate.gain, gate.eps)
    if isinstance(gate, tuple):
        u, v, gain = map(_float64, gate[:3])
        gate = ffn.LoPAGate(u, v, gain, *gate[3:])
    else:
        gate = _float64(gate)
    y, x, up, down, threshold = map(_float64, (y, x, up, down, threshold))
    if down_layout not in ("DH", "HD") and (down_layout or down.shape[0] == down.shape[-1] > 1):
        raise ValueError(f'give down_layout, "DH" or "HD", for a down of {down.shape}; got {down_layout!r}')
    down = down.T if down_layout == "HD" or (down_layout is None and down.shape == up.shape) else down
    ffn.sparse_forward(
        x, gate, up, down, activation=activation, up_activation=up_activation, threshold=threshold
    )  # checks
    if y.shape != x.shape:
        raise AssertionError(f"the output is {y.shape}, but should be {x.shape}")
    rows, threshold = x.reshape(-1, x.shape[-1]), np.broadcast_to(threshold, len(up))
    Case(rows, gate, up, down, threshold, activation, up_activation).check(y.reshape(rows.shape), tolerance)


def _product(x: np.ndarray, matrix: np.ndarray, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
    y = x @ _float64(matrix).T
    return y, 16 * _EPS * np.abs(x) @ np.abs(matrix).T + tolerance.results * np.abs(y)


def _float64(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # PyTorch
        return tensor.detach().cpu().double().numpy()
    return np.asarray(tensor.get() if hasattr(tensor, "__cuda_array_interface__") else tensor).astype(np.float64)


def _precision(tensor: Any) -> str:
    name = str(getattr(tensor, "dtype", ""))
    return "bf16" if name.endswith("bfloat16") else "f16" if name.endswith("float16") else "f32"
