"""Controllers move a network's thresholds between optimiser steps. The one here steers the sparsity of the gates."""

import math
from collections.abc import Sequence

import numpy as np

from castref.train.network.stacks import own_entries
from castref.train.network.transformer import Network, ThresholdRule
from castref.train.ops.activations import Array, activate
from castref.train.ops.plain import BINS, FIRST_BIN
from castref.train.recipes import Recipe
from castref_engine.config import DEAD_GATE

_COST_DECAY = 0.97
_EDGES = ((np.arange(BINS + 1, dtype=np.int32) + FIRST_BIN) << 16).view(np.float32)
_SETTLING_ROUNDS, _SETTLED = 8, 0.003


class Controller:
    """This base leaves the thresholds as they are."""

    def __init__(self) -> None:
        self.state: dict[str, Array] = {}  # for the resume file; the same on every rank
        self.rule: ThresholdRule | None = None  # this and `costs` go to `Network.add_gradient`
        self.costs: Array | None = None
        self.statistics: tuple[Array, ...] = ()  # of the step under way, which ranks add up

    def start(self) -> None:
        """Called before the first step of a run, once `state` is that of the step to go on from."""

    def before_step(self) -> None:
        """Called before a step's passes."""

    def after_step(self, done: int, steps: int, gates: int) -> None:
        """Called once ``done`` of ``steps`` are taken, the last of which computed so many gates."""


class SparsityBudget(Controller):
    """One sparsity budget for all the gates of a model, spent where the loss needs it most.

    Zeroing a unit whose gate gave ``a`` costs about ``cost * a**2``, where ``cost`` is the mean square of the loss's
    gradient for ``a``. So a unit is live where its score, ``a * sqrt(cost)``, is above one level that all layers
    share. That level is a quantile of the last step's scores, so micro-batches do not change a gradient.
    """

    def __init__(self, network: Network, recipe: Recipe, sparsity: float) -> None:
        super().__init__()
        self._network, self._target, self._sparsity, ops = network, recipe.target, sparsity, network.ops
        self._thresholds = network.parameters.thresholds
        self._histogram = histogram = ops.xp.zeros(BINS, np.int64)
        self._costs = self.costs = ops.xp.zeros_like(self._thresholds)
        self._mean_costs = ops.xp.zeros_like(self._thresholds)
        self._weights = weights = ops.xp.ones_like(self._thresholds)
        self._own = ops.xp.asarray(own_entries(network.config, "threshold"), ops.dtype)
        self.state = {"mean_costs": self._mean_costs, "score_weights": weights, "thresholds": self._thresholds}
        self.statistics = (histogram, self._costs)

        def count_scores(layer: int, g: Array) -> Array:
            ops.count_scores(network.config, g, weights[layer, : g.shape[1]], histogram)
            return network.threshold(layer)

        self.rule = count_scores

    def before_step(self) -> None:
        self._histogram[:], self._costs[:] = 0, 0

    def after_step(self, done: int, steps: int, gates: int) -> None:
        self._mean_costs *= _COST_DECAY
        self._mean_costs += self._costs / (self._costs.mean() + 1e-30)
        logs = 0.5 * np.log(self._mean_costs + 1e-12)
        self._weights[:] = np.exp(logs - (logs * self._own).mean() / self._own.mean())
        self._aim(self._target(done / steps, self._sparsity), gates)

    def settle(self, batches: Sequence[np.ndarray]) -> None:
        """Once the weights are final, adjust the thresholds until batches of (B, T + 1) tokens have the sparsity."""
        for _ in range(_SETTLING_ROUNDS):
            self.before_step()
            passes = (self._network.forward(self._network.ops.xp.asarray(b[:, :-1]), self.rule) for b in batches)
            dead, gates = np.sum([(int(sum(run.dead)), int(sum(run.gates))) for run in passes], axis=0).tolist()
            if self._aim(self._sparsity, gates) == 0 or abs(dead / gates - self._sparsity) < _SETTLED:
                break

    def _aim(self, sparsity: float, gates: int) -> float:
        counts, live = self._network.ops.to_host(self._histogram), (1 - sparsity) * gates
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
