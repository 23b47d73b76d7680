"""The NumPy oracle for a mixture of experts: a router chooses experts, and each is a layer of `castref.ffn`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from castref import ffn

__all__ = ["Router", "dense_forward", "sparse_forward"]


@dataclass(frozen=True, eq=False)
class Router:
    """Scores each expert, and keeps the ``active`` highest. Of equal scores the earlier expert wins."""

    weights: np.ndarray  # (E, D)
    active: int
    normalise: bool = True  # whether the kept scores are scaled to add up to one
    scores: str = "softmax"  # or "rs+", under which a token may keep fewer experts, or none
    shared: int = 0  # the last so many are always among the active, each with the logistic function of its own logit
    scales: ArrayLike = 1.0  # or (E,): factors on the weights

    def __post_init__(self) -> None:
        if np.ndim(self.weights) != 2 or not 1 <= self.active <= len(self.weights):
            raise ValueError(
                f"a router needs weights (E, D) and 1 to E active; got {np.shape(self.weights)}, {self.active}"
            )
        if (self.scores, self.normalise) not in (("softmax", True), ("softmax", False), ("rs+", False)):
            raise ValueError(f"scores must be 'softmax', or 'rs+' with normalise=False; got {self.scores!r}")
        if not 0 <= self.shared < self.active:
            raise ValueError(f"a router with {self.active} active experts cannot share {self.shared}")
        if np.shape(self.scales) not in ((), (len(self.weights),)):
            raise ValueError(f"{len(self.weights)} experts need as many scales, or one; got {np.shape(self.scales)}")

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """Each expert's float64 weight, (..., E): 0 if it is not chosen, and NaN for all if a logit is."""
        if np.shape(x)[-1:] != np.shape(self.weights)[1:]:
            raise ValueError(f"x has shape {np.shape(x)}, but the router has weights {np.shape(self.weights)}")
        every = np.asarray(x, np.float64) @ np.asarray(self.weights, np.float64).T
        logits, of_shared = np.split(every, [len(self.weights) - self.shared], axis=-1)
        scores = ffn.activate(logits, "rs+") if self.scores == "rs+" else np.exp(logits - logits.max(-1, keepdims=True))
        kept = np.argsort(np.argsort(-logits, axis=-1, kind="stable"), axis=-1) < self.active - self.shared
        if self.scores == "softmax":
            scores /= (scores * kept if self.normalise else scores).sum(axis=-1, keepdims=True)
        weights = np.concatenate([scores * kept, np.exp(-np.logaddexp(0, -of_shared))], axis=-1)
        return np.where(np.isnan(every).any(axis=-1, keepdims=True), np.nan, weights * np.asarray(self.scales))


def sparse_forward(
    x: ArrayLike,
    router: Router,
    gate: ArrayLike | ffn.GradedMatrix,
    up: ArrayLike | ffn.GradedMatrix,
    down: ArrayLike | ffn.GradedMatrix,
    *,
    threshold: ArrayLike = 0.0,
    **options: Any,
) -> np.ndarray:
    """The layer, without touching an expert that a token did not choose, or the dead units of one that it did.

    ``gate`` and ``up`` are (E, H, D), ``down`` is (E, D, H), and ``threshold`` a number or (E, H). The rest is as for
    `castref.ffn.sparse_forward`, with (E, H) for (H,). The router reads x whole, or ``router_input`` if that is
    given. ``product_threshold`` acts on the product times its expert's weight, and ``down_bias`` is added once.

    A `castref.ffn.GradedMatrix` has those shapes at each depth, and its entries are each expert's in turn: E * D of the
    gate, and E * H of the others. Those of ``down`` are the products times their expert's weight.
    """
    return _forward(x, router, (gate, up, down), threshold, options, sparse=True)


def dense_forward(
    x: ArrayLike,
    router: Router,
    gate: ArrayLike | ffn.GradedMatrix,
    up: ArrayLike | ffn.GradedMatrix,
    down: ArrayLike | ffn.GradedMatrix,
    *,
    threshold: ArrayLike = 0.0,
    **options: Any,
) -> np.ndarray:
    """The layer computed with every weight of every expert."""
    return _forward(x, router, (gate, up, down), threshold, options, sparse=False)


def _forward(
    x: ArrayLike,
    router: Router,
    parts: tuple[ArrayLike | ffn.GradedMatrix, ...],
    threshold: ArrayLike,
    options: dict[str, Any],
    sparse: bool,
) -> np.ndarray:
    given = np.asarray(x)
    gate, up, down = (part if isinstance(part, ffn.GradedMatrix) else np.asarray(part) for part in parts)
    if (read := np.asarray(options.pop("router_input", given))).shape != given.shape:
        raise ValueError(f"router_input has shape {read.shape}, but x has {given.shape}")
    weights, count = router(read), len(router.weights)
    stacked = all(len(part.shape) == 3 and part.shape[0] == count for part in (gate, up, down))
    if not stacked or np.shape(threshold) not in ((), gate.shape[:2]):
        raise ValueError(
            f"{count} experts need gate and up (E, H, D), down (E, D, H) and threshold () or (E, H); "
            f"got {gate.shape}, {up.shape}, {down.shape} and {np.shape(threshold)}"
        )
    y = np.zeros(given.shape) + options.pop("down_bias", 0.0)
    of_units = {name: options.pop(name, 0.0) for name in ("gate_bias", "up_bias")} | {"threshold": threshold}
    at_x = np.broadcast_to(options.pop("input_threshold", 0.0), given.shape)
    at_g, at_p = (
        np.broadcast_to(options.pop(name, 0.0), (*weights.shape, gate.shape[1]))
        for name in ("activation_threshold", "product_threshold")
    )
    forward = ffn.sparse_forward if sparse else ffn.dense_forward
    for expert in range(count):
        tokens = (weights[..., expert] != 0) | (not sparse)
        weight = weights[tokens][:, expert, None]
        own: dict[str, Any] = {name: np.broadcast_to(value, gate.shape[:2])[expert] for name, value in of_units.items()}
        own |= {"input_threshold": at_x[tokens], "activation_threshold": at_g[tokens][:, expert]}
        divisor = np.where(abs(weight) > 0, abs(weight), 1)
        own["product_threshold"] = at_p[tokens][:, expert] / divisor
        matrices = [
            _of_expert(part, expert, tokens, by) for part, by in ((gate, 1), (up, 1), (down, divisor[..., None]))
        ]
        y[tokens] += weight * forward(given[tokens].astype(np.float64), *matrices, **own | options)
    return y if given.dtype.kind in "biu" else y.astype(given.dtype)


def _of_expert(
    matrix: np.ndarray | ffn.GradedMatrix, expert: int, tokens: np.ndarray, divisor: np.ndarray | int
) -> np.ndarray | ffn.GradedMatrix:
    """An expert's matrix for the tokens that a mask selects. A graded one's thresholds are divided."""
    if not isinstance(matrix, ffn.GradedMatrix):
        return matrix[expert]
    thresholds, count = matrix.thresholds, matrix.shape[0]
    if thresholds.shape[-1] % count or thresholds.shape[:-2] not in ((), tokens.shape):
        raise ValueError(f"{count} experts need thresholds (..., 3, {count} * entries); got {thresholds.shape}")
    own = np.split(thresholds, count, axis=-1)[expert]
    return ffn.GradedMatrix(
        matrix.weights[:, expert], np.broadcast_to(own, tokens.shape + own.shape[-2:])[tokens] / divisor
    )
