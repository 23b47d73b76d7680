"""Sets the thresholds: one sparsity budget for the whole model, spent where the loss needs it most.

Zeroing a unit whose gate gave ``a`` costs about ``cost * a**2``, where ``cost`` is the mean square of the loss's
gradient for ``a``. So a unit is live where its score, ``a * sqrt(cost)``, is above one level that all layers share.
That level is a quantile of the last step's scores, which makes a step's gradient independent of its micro-batches.
"""

import math
from collections.abc import Sequence

import numpy as np

from castref.train.network.stacks import own_entries
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array, activate
from castref.train.ops.plain import BINS, FIRST_BIN
from castref_engine.config import DEAD_GATE

_COST_DECAY = 0.97
_EDGES = ((np.arange(BINS + 1, dtype=np.int32) + FIRST_BIN) << 16).view(np.float32)
_SETTLING_ROUNDS, _SETTLED = 8, 0.003


class SharedBudget:
    def __init__(self, network: Network) -> None:
        self._network, ops, self._thresholds = network, network.ops, network.parameters.thresholds
        self.histogram = ops.xp.zeros(BINS, np.int64)  # this and the costs are of the step under way
        self.costs = ops.xp.zeros_like(self._thresholds)
        self._mean_costs, self._weights = ops.xp.zeros_like(self.costs), ops.xp.ones_like(self.costs)
        self._own = ops.xp.asarray(own_entries(network.config, "threshold"), ops.dtype)
        self.state = {"mean_costs": self._mean_costs, "score_weights": self._weights, "thresholds": self._thresholds}

    def rule(self, layer: int, g: Array) -> Array:
        """A `ThresholdRule` that also counts the scores."""
        self._network.ops.count_scores(self._network.config, g, self._weights[layer, : g.shape[1]], self.histogram)
        return self._network.threshold(layer)

    def clear(self) -> None:
        self.histogram[:], self.costs[:] = 0, 0

    def update(self, sparsity: float, gates: int) -> None:
        """Take in the costs of a step that computed ``gates`` gates, and set the next thresholds for ``sparsity``."""
        self._mean_costs *= _COST_DECAY
        self._mean_costs += self.costs / (self.costs.mean() + 1e-30)
        logs = 0.5 * np.log(self._mean_costs + 1e-12)
        self._weights[:] = np.exp(logs - (logs * self._own).mean() / self._own.mean())
        self._aim(sparsity, gates)

    def settle(self, batches: Sequence[np.ndarray], sparsity: float) -> None:
        """Once the weights are final, adjust the thresholds until batches of (B, T + 1) tokens have ``sparsity``."""
        for _ in range(_SETTLING_ROUNDS):
            self.clear()
            passes = (self._network.forward(self._network.ops.xp.asarray(b[:, :-1]), self.rule) for b in batches)
            dead, gates = np.sum([(int(sum(run.dead)), int(sum(run.gates))) for run in passes], axis=0).tolist()
            if self._aim(sparsity, gates) == 0 or abs(dead / gates - sparsity) < _SETTLED:
                break

    def _aim(self, sparsity: float, gates: int) -> float:
        counts, live = self._network.ops.to_host(self.histogram), (1 - sparsity) * gates
        above = np.concatenate([[0], np.cumsum(counts[::-1])])
        level = float(np.interp(live, above, _EDGES[::-1], right=0.0))
        self._thresholds[:] = _inverse(self._network.config.activation, level / self._weights) if level else 0
        return level


def _inverse(activation: str, value: Array) -> Array:
    """The gate at which the activation gives ``value``. It is a fixed point: for rs+, of g = v (1 + exp(-g))."""
    g = value
    for _ in range(0 if activation == "relu" else 4):
        g = value + value * np.exp(-g) if activation == "rs+" else value * (g / activate(activation, g))
    return g


def set_quantiles(network: Network, batches: Sequence[np.ndarray], sparsity: float) -> None:
    """Give each layer the one threshold that reaches ``sparsity``, for when no gradients tell its units apart."""
    xp = network.ops.xp

    def quantile(layer: int, g: Array) -> Array:
        unrouted = int((g == DEAD_GATE).sum())
        place = max(unrouted + math.ceil(sparsity * (g.size - unrouted)) - 1, 0)
        return np.maximum(xp.sort(g, axis=None)[place], 0)

    found = [xp.stack(network.forward(xp.asarray(batch[:, :-1]), quantile).thresholds) for batch in batches]
    network.parameters.thresholds[:] = xp.stack(found).mean(axis=0)[:, None]
