"""The terms of a training loss. Each gives its value, summed over tokens, and its own gradient."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from castref.data.loss_mask import is_scored, token_ids
from castref.train.ops.activations import Array, activate, slope, softmax
from castref.train.ops.by_layer import map_layers
from castref.train.ops.plain import Ops

Term = tuple[Array, Array]  # the value, and its gradient for the array that it is a function of
_LEAST_VARIANCE = 0.02  # of the mean one; added to that of each direction before whitening


class Loss:
    """Override any of the hooks. Arrays have one row a token, and are NumPy's or CuPy's (``ops.xp``).

    The teacher's arrays are None unless some loss of the recipe sets `needs_teacher`. Make a subclass a frozen
    dataclass: its repr is how a resumed run knows that the recipe has not changed.
    """

    needs_teacher: ClassVar[bool] = False

    def calibrated(self, ops: Ops, teacher_residuals: Iterable[list[Array]]) -> "Loss":
        """The loss to train with, given batches of the teacher's residual stream after each layer."""
        return self

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term | None:
        return None

    def on_residual(self, ops: Ops, layer: int, layers: int, residual: Array, teacher_residual: Array) -> Term | None:
        """The residual stream after a layer, (N, D)."""
        return None

    def on_gate(self, ops: Ops, layer: int, layers: int, gated: Array) -> Term | None:
        """A layer's gate after its activation, (N, H)."""
        return None

    def on_router(self, ops: Ops, layer: int, layers: int, logits: Array, weights: Array) -> Term | None:
        """The routed experts' logits, (sequences, T, E). Their weights, zero if not taken, count as constants."""
        return None


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """The next token's negative log-likelihood."""

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term:
        return ops.cross_entropy(logits, targets)


@dataclass(frozen=True)
class ReplyCrossEntropy(Loss):
    """`CrossEntropy` on the assistant's turns. A recipe with it fine-tunes, and targets then carry a loss mask."""

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term:
        # Picking rows out would make a device wait. Flat logits have a loss that is known, and is taken off again.
        counted = is_scored(targets).astype(logits.dtype)[:, None]
        value, gradient = ops.cross_entropy(logits * counted, token_ids(targets))
        gradient *= counted
        return value - (1 - counted).sum() * math.log(logits.shape[1]), gradient


@dataclass(frozen=True)
class Divergence(Loss):
    """KL divergence from the original model's distribution."""

    needs_teacher = True

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term:
        return ops.divergence(logits, teacher_logits)


@dataclass(frozen=True)
class ResidualMatch(Loss):
    """The mean over layers of the residual stream's squared error, relative to the original's size there.

    An error larger than the stream itself counts by its length, so that a few tokens cannot take over a step.
    """

    weight: float = 50.0
    tilt: float = 0.7  # the layers' weights fall in a line, from about 1 + tilt to 1 - tilt
    whitening: float = 0.5  # a direction counts by its variance to minus this power
    metrics: Array = field(default=None, repr=False, compare=False)  # (layers, D, D), from `calibrated`
    needs_teacher = True

    def calibrated(self, ops: Ops, teacher_residuals: Iterable[list[Array]]) -> Loss:
        covariances = None
        for residuals in teacher_residuals if self.whitening else ():
            if covariances is None:
                covariances = ops.xp.zeros((len(residuals), size := residuals[0].shape[1], size), ops.dtype)
            for x, total in zip(residuals, covariances, strict=True):
                unit = ops.operand(x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-12))
                ops.matmul(unit.T, unit, total)
        if covariances is None:
            return self
        for total, metric in zip(covariances, map_layers(self._metric, map(ops.to_host, covariances)), strict=True):
            total[...] = ops.xp.asarray(metric)
        return replace(self, metrics=ops.operand(covariances))

    def _metric(self, covariance: np.ndarray) -> np.ndarray:
        variances, directions = np.linalg.eigh(covariance)
        weights = (variances / (variances.mean() + 1e-30) + _LEAST_VARIANCE) ** -self.whitening
        return (directions * (weights / weights.mean())) @ directions.T

    def on_residual(self, ops: Ops, layer: int, layers: int, residual: Array, teacher_residual: Array) -> Term:
        error, share = ops.add(residual, teacher_residual, -1.0), 1 + self.tilt * (layers - 1 - 2 * layer) / layers
        weighted = error if self.metrics is None else ops.matmul(ops.operand(error), self.metrics[layer])
        return ops.relative_error(error, weighted, teacher_residual, self.weight * share / layers)


@dataclass(frozen=True)
class GateL1(Loss):
    """The paper's penalty: ``weight / H`` times the gate activations' L1 norm, summed over layers."""

    weight: Array  # a number, or a scalar array that the trainer changes between steps

    def on_gate(self, ops: Ops, layer: int, layers: int, gated: Array) -> Term:
        scale = self.weight / gated.shape[1]
        return abs(gated).sum() * scale, ops.xp.sign(gated) * scale


@dataclass(frozen=True)
class LoadBalance(Loss):
    """The Switch Transformer's: each expert's share of the choices times its probability; 1 when loads are even.

    Shares are taken within each sequence, so the gradient does not depend on micro-batches or ranks.
    """

    weight: float = 0.02

    def on_router(self, ops: Ops, layer: int, layers: int, logits: Array, weights: Array) -> Term:
        taken, probabilities = (weights != 0).astype(logits.dtype).sum(axis=1, keepdims=True), softmax(logits)
        loads = taken / (taken.sum(axis=2, keepdims=True) + 1e-9) * (self.weight * logits.shape[2] / layers)
        values = (probabilities * loads).sum(axis=2, keepdims=True)
        return values.sum(), probabilities * (loads - values)


@dataclass(frozen=True)
class RouterL1(Loss):
    """`GateL1` for a router whose scores are rs+."""

    weight: Array

    def on_router(self, ops: Ops, layer: int, layers: int, logits: Array, weights: Array) -> Term:
        scale = self.weight / logits.shape[2]
        return activate("rs+", logits).sum() * scale, slope("rs+", logits) * scale
