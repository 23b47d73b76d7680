"""Checks a kernel's output in float64, by a bound on rounding that follows from the inputs' own sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from castref import ffn

_EPS = float(np.finfo(np.float32).eps)  # sums are taken to be in float32
_STEEPEST = 1.2  # of any activation
_JUMPING = ("relu", "rs+", "rg+")
_DEPTHS = np.arange(1, 4)[:, None, None]  # of a graded matrix, before the axes of tokens and entries

_Matrix = np.ndarray | ffn.GradedMatrix


@dataclass(frozen=True)
class Tolerance:
    """What a kernel may round, besides its sums in float32."""

    results: float = 0.0  # the relative error of each product's and each activation's result
    operands: float = 0.0  # that of the vectors which it computes and then multiplies by a matrix
    latent_peak: float = 0.0  # a further error in LoPA's latent vector, as a share of its largest entry
    round_input: Callable[[np.ndarray], np.ndarray] | None = None  # what it makes of x before a product


TOLERANCES = {"f32": Tolerance(), "f16": Tolerance(2.0**-11, 2.0**-11), "bf16": Tolerance(2.0**-8, 2.0**-8)}


class _Units(NamedTuple):
    """What a correct kernel may make of each token's units. All are (T, H), with a first axis of depths where noted."""

    g: np.ndarray  # the gate's pre-activations
    product: np.ndarray  # 0 only for units that are surely dead
    error: np.ndarray  # of the product
    unsure: np.ndarray  # within rounding of a threshold, so live or dead
    reads_up: np.ndarray  # (depths, T, H): whether it may read the unit's weights at that depth; a plain matrix has one
    reads_down: np.ndarray  # likewise


@dataclass(frozen=True, repr=False)
class Case:
    """The arguments of `castref.ffn.sparse_forward`, as NumPy arrays or `castref.ffn.GradedMatrix`."""

    x: np.ndarray  # (T, D)
    gate: _Matrix | ffn.LoPAGate
    up: _Matrix | None  # (H, D); None in a two-matrix layer
    down: _Matrix  # (D, H)
    threshold: np.ndarray  # (H,)
    activation: str = "rs+"
    up_activation: str | None = None
    input_threshold: np.ndarray | float = 0.0  # site X: (D,) or (T, D)
    activation_threshold: np.ndarray | float = 0.0  # site G: (H,) or (T, H)
    product_threshold: np.ndarray | float = 0.0  # site P: likewise

    def __repr__(self) -> str:
        gate = f"LoPA of rank {len(self.gate.gain)}" if isinstance(self.gate, ffn.LoPAGate) else "standard"
        return f"Case(x {self.x.shape}, H {self.down.shape[1]}, {gate}, {self.activation}, {self.up_activation})"

    def gate_values(self, tolerance: Tolerance = TOLERANCES["f32"]) -> tuple[np.ndarray, np.ndarray]:
        """The gate's pre-activations, (T, H), and how far from them a correct kernel's may be."""
        sparsified, gate = ffn.thin(self.x, self.input_threshold).astype(self.x.dtype), self._gate_with(0.0)
        x = self._input(sparsified, tolerance)
        if not isinstance(gate, ffn.LoPAGate):
            return _product(*_by_depth(x, gate, sparsified), tolerance)
        u, gain, eps = (_float64(getattr(gate, name)) for name in ("u", "gain", "eps"))
        tiled, (raw, raw_error) = np.arange(len(u)) % x.shape[1], _product(*_by_depth(x, gate.v, sparsified), tolerance)
        size = np.sqrt(np.mean(raw**2, axis=1, keepdims=True) + eps)
        latent, size_error = raw * gain / size, np.sqrt(np.mean(raw_error**2, axis=1, keepdims=True)) / size
        error = raw_error * np.abs(gain) / size + tolerance.latent_peak * np.abs(latent).max(axis=1, keepdims=True)
        error += (size_error + tolerance.results + tolerance.operands + 8 * _EPS) * np.abs(latent)
        low_rank, own_error = _product(latent, u, tolerance)
        g = low_rank + sparsified[:, tiled]  # G x takes no product, so no rounding
        return g, error @ np.abs(u).T + own_error + (tolerance.results + _EPS) * (np.abs(g) + np.abs(g - low_rank))

    def bounds(self, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that a correct kernel may give. They are NaN where the oracle is."""
        units, x, downs = self._units(tolerance), self._input(self.x, tolerance), _depths_of(self.down)
        low, high = np.empty(x.shape), np.empty(x.shape)
        for token, (product, error) in enumerate(zip(units.product, np.nan_to_num(units.error), strict=True)):
            reads = units.reads_down[:, token, None]
            down = np.nan_to_num(_deepest(downs, reads) if len(downs) > 1 else downs[0])
            other_depths = np.where(reads, np.abs(np.nan_to_num(downs) - down), 0).max(axis=0)
            slack = np.abs(down) @ error + other_depths @ (np.abs(np.nan_to_num(product)) + error) + 1e-30
            doubtful = product * units.unsure[token]
            middle = self._oracle(x[token], units, token) + down @ doubtful / 2
            reach = np.abs(down) @ np.abs(doubtful) / 2 + slack
            low[token], high[token] = middle - reach, middle + reach
        return low - tolerance.results * np.abs(low), high + tolerance.results * np.abs(high)

    def _units(self, tolerance: Tolerance) -> _Units:
        (g, g_error), rounding = self.gate_values(tolerance), tolerance.results + 8 * _EPS
        gated, gated_error = ffn.activate(g, self.activation), _STEEPEST * g_error + rounding * np.abs(g)
        dead, unsure = _zeroed(gated, gated_error, self.activation_threshold, tolerance)
        if self.activation in _JUMPING:
            near = np.abs(g - self.threshold) <= g_error + tolerance.results * self.threshold
            dead, unsure = dead | (g <= self.threshold) & ~near, unsure | near
        reads_up, optional = _possible_depths(self.up, gated, gated_error, tolerance)
        dead, unsure = dead | ~reads_up.any(axis=0), unsure | optional
        u, u_error = np.ones_like(g), np.zeros_like(g)
        if self.up is not None:
            x = self._input(self.x, tolerance)
            each, errors = np.stack([_product(x, up, tolerance) for up in _depths_of(self.up)], axis=1)
            u = _deepest(each, reads_up)
            u_error = np.where(reads_up, np.abs(each - u) + errors, 0).max(axis=0)
        up = u if self.up_activation is None else ffn.activate(u, self.up_activation)
        up_error = _STEEPEST * u_error + rounding * np.abs(u)
        product = np.where(gated != 0, gated * up, 0)
        error = gated_error * (np.abs(up) + up_error) + np.abs(gated) * up_error
        error += (tolerance.operands + 32 * _EPS) * np.abs(product)
        small, near = _zeroed(product, error, self.product_threshold, tolerance)
        reads_down, optional = _possible_depths(self.down, product, error, tolerance)
        reads_up, dead = reads_up & ~dead, dead | small | ~reads_down.any(axis=0)
        zero = dead | (u + u_error < 0) & (self.up_activation in _JUMPING)
        product, error = np.where(dead, 0, product), np.where(dead, 0, error)
        return _Units(g, product, error, (unsure | near | optional) & ~dead, reads_up, reads_down & ~zero)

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
        """For each unit, whether some token may need its weights in ``up``, and in ``down``.

        Each is (H,), or for a graded matrix (3, H), by depth.
        """
        units = self._units(tolerance)
        up, down = (
            np.any(reads if len(reads) > 1 else reads[0], axis=-2) for reads in (units.reads_up, units.reads_down)
        )
        return up, down

    def poisoned(self, tolerance: Tolerance = TOLERANCES["f32"]) -> "Case":
        """With NaN in every weight that no token needs. A kernel that skips them gives what it gave before."""
        needs_up, needs_down = self.needed_rows(tolerance)
        up = None if self.up is None else _filled(self.up, needs_up[..., None], np.nan)
        down = _filled(self.down, needs_down[..., None, :], np.nan)
        return replace(self, gate=self._gate_with(np.nan), up=up, down=down)

    def _gate_with(self, filler: float) -> _Matrix | ffn.LoPAGate:
        """The gate with that value in the columns which site X or their depths skip for every token."""
        first = self.gate.v if isinstance(self.gate, ffn.LoPAGate) else self.gate
        read = ~((np.abs(self.x) <= self.input_threshold) & (np.asarray(self.input_threshold) > 0))
        if isinstance(first, ffn.GradedMatrix):
            read = read & (first.depths(self.x) == _DEPTHS)
        first = _filled(first, read.any(axis=-2, keepdims=True), filler)
        return replace(self.gate, v=first) if isinstance(self.gate, ffn.LoPAGate) else first

    @staticmethod
    def _input(x: np.ndarray, tolerance: Tolerance) -> np.ndarray:
        return _float64(tolerance.round_input(x) if tolerance.round_input else x)

    def _oracle(self, x: np.ndarray, units: _Units, token: int) -> np.ndarray:
        """`sparse_forward` for a token, at its greatest possible depths and without its unsure units.

        Its pre-activations are given, as a gate's weights for an extra input of 1.
        """
        gate, reads_up = np.pad(units.g[token, :, None], ((0, 0), (len(x), 0))), units.reads_up[:, token]
        up = None if self.up is None else np.pad(_deepest(_depths_of(self.up), reads_up[..., None]), ((0, 0), (0, 1)))
        down = np.pad(_deepest(_depths_of(self.down), units.reads_down[:, token, None]), ((0, 1), (0, 0)))
        at_g, at_p = (
            np.broadcast_to(each, units.g.shape)[token] for each in (self.activation_threshold, self.product_threshold)
        )
        options: dict[str, Any] = {name: getattr(self, name) for name in ("activation", "up_activation", "threshold")}
        at_g = np.where(units.unsure[token] | ~reads_up.any(axis=0), np.inf, at_g)
        options |= {"activation_threshold": at_g, "product_threshold": at_p}
        return ffn.sparse_forward(np.append(x, 1), gate, up, down, **options)[:-1]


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
    input_threshold: Any = 0.0,
    activation_threshold: Any = 0.0,
    product_threshold: Any = 0.0,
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
        gate = ffn.LoPAGate(_float64(gate[0]), _matrix(gate[1]), _float64(gate[2]), *gate[3:])
    else:
        gate = _matrix(gate)
    y, x, threshold = map(_float64, (y, x, threshold))
    up, down = None if up is None else _matrix(up), _matrix(down)
    if down_layout not in ("DH", "HD") and (down_layout or down.shape[0] == down.shape[-1] > 1):
        raise ValueError(f'give down_layout, "DH" or "HD", for a down of {down.shape}; got {down_layout!r}')
    if down_layout == "HD" or (down_layout is None and down.shape == gate.shape):
        down = replace(down, weights=down.weights.mT) if isinstance(down, ffn.GradedMatrix) else down.T
    at_x, at_g, at_p = map(_float64, (input_threshold, activation_threshold, product_threshold))
    options: dict[str, Any] = {"activation": activation, "up_activation": up_activation, "threshold": threshold}
    options |= {"input_threshold": at_x, "activation_threshold": at_g, "product_threshold": at_p}
    ffn.sparse_forward(x, gate, up, down, **options)  # checks the arguments
    if y.shape != x.shape:
        raise AssertionError(f"the output is {y.shape}, but should be {x.shape}")
    rows, threshold = x.reshape(-1, x.shape[-1]), np.broadcast_to(threshold, gate.shape[0])
    sites = (each.reshape(len(rows), -1) if each.ndim > 1 else each for each in (at_x, at_g, at_p))
    gate, up, down = map(_with_one_token_axis, (gate, up, down))
    Case(rows, gate, up, down, threshold, activation, up_activation, *sites).check(y.reshape(rows.shape), tolerance)


def _zeroed(
    values: np.ndarray, error: np.ndarray, threshold: np.ndarray | float, tolerance: Tolerance
) -> tuple[np.ndarray, np.ndarray]:
    """Which values a site surely zeroes, and which it may. With a threshold of 0 a kernel need skip nothing."""
    limit = _float64(threshold)
    low, high = limit * (1 - tolerance.results), limit * (1 + tolerance.results)
    surely = (limit > 0) & (np.abs(values) + error < low)
    return surely, (limit > 0) & (np.abs(values) - error <= high) & ~surely


def _possible_depths(
    matrix: _Matrix | None, entries: np.ndarray, error: np.ndarray, tolerance: Tolerance
) -> tuple[np.ndarray, np.ndarray]:
    """Whether a correct kernel may give each of (T, n) entries each depth from 1 on, (depths, T, n); and depth 0."""
    if not isinstance(matrix, ffn.GradedMatrix):
        return np.ones((1, *entries.shape), bool), np.zeros(entries.shape, bool)
    least = matrix.depths(np.maximum(np.abs(entries) - error, 0) / (1 + tolerance.results))
    most = matrix.depths((np.abs(entries) + error) / (1 - tolerance.results))
    return (least <= _DEPTHS) & (most >= _DEPTHS), least == 0


def _depths_of(matrix: _Matrix) -> np.ndarray:
    """(depths, rows, columns) float64. A plain matrix has one depth."""
    return _float64(matrix.weights if isinstance(matrix, ffn.GradedMatrix) else matrix[None])


def _deepest(by_depth: np.ndarray, possible: np.ndarray) -> np.ndarray:
    """The values at the greatest possible depth, or 0 where there is none."""
    return np.select(list(possible[::-1]), list(by_depth[::-1]))


def _by_depth(x: np.ndarray, matrix: _Matrix, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Plain factors with the same product: a graded matrix's depths side by side, and each input at its entry's."""
    if not isinstance(matrix, ffn.GradedMatrix):
        return x, matrix
    return np.hstack(list(np.where(matrix.depths(entries) == _DEPTHS, x, 0))), np.hstack(list(matrix.weights))


def _filled(matrix: _Matrix, kept: np.ndarray, filler: float) -> _Matrix:
    if isinstance(matrix, ffn.GradedMatrix):
        return replace(matrix, weights=np.where(kept, matrix.weights, filler))
    return np.where(kept, matrix, filler)


def _with_one_token_axis(matrix: Any) -> Any:
    if isinstance(matrix, ffn.LoPAGate):
        return replace(matrix, v=_with_one_token_axis(matrix.v))
    if isinstance(matrix, ffn.GradedMatrix) and matrix.thresholds.ndim > 2:
        return replace(matrix, thresholds=matrix.thresholds.reshape(-1, *matrix.thresholds.shape[-2:]))
    return matrix


def _matrix(tensor: Any) -> _Matrix:
    return tensor if isinstance(tensor, ffn.GradedMatrix) else _float64(tensor)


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
