"""A mixture's router, forward and backward.

Every expert is multiplied for every token, which keeps shapes fixed. An expert's weight scales its part of ``u``, and
its gates are put far below zero where it is not taken, so the rest of the layer needs no change.
"""

from typing import NamedTuple

import numpy as np

from castref.train.ops.activations import DEAD_GATE, Array, activate, slope, softmax
from castref.train.ops.plain import Ops
from castref_engine.config import Experts


class Routed(NamedTuple):
    logits: Array  # (N, E)
    weights: Array  # (N, E); zero for an expert that is not taken
    u: Array  # (N, E, units) before its weight


def route(ops: Ops, experts: Experts, logits: Array, g: Array, u: Array) -> tuple[Array, Array, Routed]:
    """``g`` and ``u`` for the rest of the layer, and what backward needs."""
    own, other, earlier = logits[:, :, None], logits[:, None, :], ops.xp.tri(experts.count, k=-1, dtype=bool)
    kept = ((other > own) | ((other == own) & earlier)).sum(axis=2) < experts.active
    weights = (softmax(logits) if experts.scores == "softmax" else activate("rs+", logits)) * kept
    if experts.normalise:
        weights /= weights.sum(axis=1, keepdims=True)
    g, u, scale = g.reshape(*logits.shape, -1), u.reshape(*logits.shape, -1), weights[:, :, None]
    masked = np.where(scale == 0, g.dtype.type(DEAD_GATE), g)
    return masked.reshape(len(g), -1), (u * scale).reshape(len(g), -1), Routed(logits, weights, u)


def route_backward(experts: Experts, saved: Routed, d_weighted: Array) -> tuple[Array, Array]:
    """The gradients for the logits and for ``u``, from that for the weighted ``u``."""
    logits, weights, u = saved
    d_weighted = d_weighted.reshape(u.shape)
    d_weights = (d_weighted * u).sum(axis=2)  # zero where an expert is not taken, since its gates are
    if experts.scores == "rs+":
        d_logits = d_weights * slope("rs+", logits)
    else:
        shares = weights if experts.normalise else softmax(logits)
        d_logits = d_weights * weights - shares * (d_weights * weights).sum(axis=1, keepdims=True)
    return d_logits, (d_weighted * weights[:, :, None]).reshape(len(u), -1)
