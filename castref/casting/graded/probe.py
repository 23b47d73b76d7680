"""Fits the probes, which tell from a block's input how much a token's errors there matter."""

from typing import NamedTuple

import numpy as np

from castref.train.ops.activations import Array
from castref_engine.arrays import module_of, on_host, sum_products

_RIDGE = 0.6  # on features of unit variance
_LEAST_IMPORTANCE = 0.03  # of the mean. A token that matters less is not worth telling from one that matters that much
# Of a probe's logarithm. A token that the model is sure of has no gradient, and yet large errors there do change it.
_BOUNDS = (-0.5, 3.0)


class Probe(NamedTuple):
    stored: np.ndarray  # as `GradedWeights.probe`
    gain: float  # a token's importance is about this times the exponential of the probe's value, times the mean one


def fit_probes(normed: Array, log_sizes: np.ndarray, importance: np.ndarray) -> list[Probe]:
    """A probe for each of a block's matrices, by ridge regression on the logarithm of a token's importance.

    ``normed`` is (tokens, d_model), ``log_sizes`` the residual's log mean squares, and ``importance``
    (matrices, tokens) the mean square gradients of each matrix's entries. The work is done where ``normed`` is.
    """
    xp = module_of(normed)
    features = np.column_stack([normed, xp.asarray(log_sizes)]).astype(np.float32, copy=False)
    means = features.mean(axis=0)
    features -= means
    spreads = np.sqrt(sum_products(features, features, axis=0) / len(features)) + 1e-3 * abs(means) + 1e-12
    features /= spreads
    relative = xp.asarray(importance / (importance.mean(axis=1, keepdims=True) + 1e-30))
    targets = np.log(relative + _LEAST_IMPORTANCE)
    targets -= targets.mean(axis=1, keepdims=True)
    gram = features.T @ features
    xp.fill_diagonal(gram, gram.diagonal() + _RIDGE * len(features))
    weights = np.linalg.solve(gram, features.T @ targets.T).T
    gains = (relative / np.exp(np.clip(weights @ features.T, *_BOUNDS))).mean(axis=1)
    weights, means, gains = map(on_host, (weights / spreads, means, gains))
    return [
        Probe(np.append(own, [-own @ means, *_BOUNDS]).astype(np.float32), float(gain))
        for own, gain in zip(weights, gains, strict=True)
    ]
