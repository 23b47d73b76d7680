"""A mixture's router, forward and backward, and products with only the experts that each token takes.

Arrays still have a column for every unit of every expert. An expert's weight scales its part of the up projection
``u``, and its gates are put far below zero where it is not taken, so the rest of the layer needs no change.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from castref.train.ops.activations import Array, activate, logistic, slope, softmax
from castref.train.ops.plain import Ops
from castref_engine.config import DEAD_GATE
from castref_engine.features import Experts


class Units:
    """The three kinds of product with an (H, D) matrix. ``x`` is (N, D), and ``h`` is (N, H)."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def spread(self, x: Array, matrix: Array, add_to: Array | None = None) -> Array:
        """``x @ matrix.T``, added in place to ``add_to`` if that is given."""
        return self._ops.matmul(x, matrix.T, add_to)

    def collect(self, h: Array, matrix: Array, add_to: Array | None = None) -> Array:
        """``h @ matrix``, added in place to ``add_to`` if that is given."""
        return self._ops.matmul(h, matrix, add_to)

    def add_outer(self, h: Array, x: Array, add_to: Array) -> None:
        """Add ``h.T @ x`` in place."""
        self._ops.matmul(h.T, x, add_to)


class TakenUnits(Units):
    """The same products, with ``h`` as zero in the experts that a token does not take.

    A *pair* is a token and an expert that it takes. Pairs are in the order of their experts, so each expert's are one
    product. Their shapes depend on the routing, so the host has to wait for it.
    """

    def __init__(self, ops: Ops, weights: Array) -> None:
        super().__init__(ops)
        taken = ops.to_host(weights != 0)  # (N, E)
        experts, tokens = np.nonzero(taken.T)
        ends = np.cumsum([0, *taken.sum(axis=0)]).tolist()
        self._runs = [(expert, slice(*run)) for expert, run in enumerate(pairwise(ends)) if run[0] < run[1]]
        self._experts = taken.shape[1]
        self._tokens, self._cells = ops.xp.asarray(tokens), ops.xp.asarray(tokens * self._experts + experts)
        # Each token's first pair, second pair and so on. One that it lacks points to a row of zeros after the last.
        by_turn = np.full((max(1, taken.sum(axis=1).max()), len(taken)), len(tokens))
        by_turn[taken.cumsum(axis=1)[tokens, experts] - 1, tokens] = np.arange(len(tokens))
        self._by_turn = ops.xp.asarray(by_turn)

    def _by_expert(self, matrix: Array) -> Array:
        return matrix.reshape(self._experts, -1, matrix.shape[1])

    def _of_pairs(self, h: Array) -> Array:
        return h.reshape(len(h) * self._experts, -1)[self._cells]

    def spread(self, x: Array, matrix: Array, add_to: Array | None = None) -> Array:
        ops, stack, inputs = self._ops, self._by_expert(matrix), x[self._tokens]
        found = ops.xp.zeros((len(inputs), stack.shape[1]), ops.dtype)
        for expert, run in self._runs:
            ops.matmul(inputs[run], stack[expert].T, found[run])
        h = ops.xp.zeros((len(x) * self._experts, stack.shape[1]), ops.dtype)
        h[self._cells] = found
        h = h.reshape(len(x), -1)
        return h if add_to is None else ops.xp.add(add_to, h, out=add_to)

    def collect(self, h: Array, matrix: Array, add_to: Array | None = None) -> Array:
        ops, stack, inputs = self._ops, self._by_expert(matrix), self._of_pairs(h)
        found = ops.xp.zeros((len(inputs) + 1, stack.shape[2]), ops.dtype)
        for expert, run in self._runs:
            ops.matmul(inputs[run], stack[expert], found[run])
        total = ops.xp.zeros((len(h), stack.shape[2]), ops.dtype) if add_to is None else add_to
        for pairs in self._by_turn:  # and not a scatter, whose atomic additions would not repeat exactly
            total += found[pairs]
        return total

    def add_outer(self, h: Array, x: Array, add_to: Array) -> None:
        stack, by_row, by_column = self._by_expert(add_to), self._of_pairs(h), x[self._tokens]
        for expert, run in self._runs:
            self._ops.matmul(by_row[run].T, by_column[run], stack[expert])


class Routed(NamedTuple):
    logits: Array  # (N, E)
    weights: Array  # (N, E); zero for an expert that is not taken, and before any scales
    u: Array  # (N, E, units) before its weight


def expert_weights(ops: Ops, experts: Experts, logits: Array) -> Array:
    """Each expert's weight for each token, or zero where it is not taken. Of equal logits the first wins."""
    logits, of_shared = logits[:, : experts.routed], logits[:, experts.routed :]
    own, other, earlier = logits[:, :, None], logits[:, None, :], ops.xp.tri(experts.routed, k=-1, dtype=bool)
    kept = ((other > own) | ((other == own) & earlier)).sum(axis=2) < experts.active - experts.shared
    weights = (softmax(logits) if experts.scores == "softmax" else activate("rs+", logits)) * kept
    if experts.normalise:
        weights /= weights.sum(axis=1, keepdims=True)
    return np.concatenate([weights, logistic(of_shared)], axis=1)


def close_gates(weights: Array, g: Array) -> Array:
    """The gate's pre-activations, with `DEAD_GATE` in the experts that are not taken."""
    return np.where(weights[:, :, None] == 0, g.dtype.type(DEAD_GATE), g.reshape(*weights.shape, -1)).reshape(g.shape)


def weigh(w: Mapping[str, Array], logits: Array, weights: Array, u: Array) -> tuple[Array, Routed]:
    """``u`` times its experts' weights and any scales, and what `weigh_backward` needs."""
    u, scaled = u.reshape(*weights.shape, -1), weights * w.get("expert_scales", 1)
    return (u * scaled[:, :, None]).reshape(len(u), -1), Routed(logits, weights, u)


def weigh_backward(
    experts: Experts,
    w: Mapping[str, Array],
    d_w: Mapping[str, Array],
    saved: Routed,
    d_weighted: Array,
    further: Array | None,
) -> tuple[Array, Array]:
    """The gradients for the logits and for ``u``, from that for the weighted ``u`` and any for the routed logits."""
    (logits, weights, u), scales = saved, w.get("expert_scales", 1)
    d_weighted = d_weighted.reshape(u.shape)
    d_scaled = (d_weighted * u).sum(axis=2)  # zero where an expert is not taken, since its gates are
    if "expert_scales" in w:
        d_w["expert_scales"][...] += (d_scaled * weights).sum(axis=0)
    d_weights, routed = d_scaled * scales, np.s_[:, : experts.routed]
    d_logits = d_weights * weights * (1 - weights)  # as it stays for the shared experts
    if experts.scores == "rs+":
        d_logits[routed] = d_weights[routed] * slope("rs+", logits[routed])
    else:
        shares, d_logs = (
            weights[routed] if experts.normalise else softmax(logits[routed]),
            (d_weights * weights)[routed],
        )
        d_logits[routed] = d_logs - shares * d_logs.sum(axis=1, keepdims=True)
    if further is not None:
        d_logits[routed] += further
    return d_logits, (d_weighted * (weights * scales)[:, :, None]).reshape(len(u), -1)
