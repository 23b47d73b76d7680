"""The terms of a training loss. Each gives its value, summed over tokens, and its own gradient."""

from dataclasses import dataclass
from typing import ClassVar

from castref.train.activations import Array, activate, slope
from castref.train.ops import Ops
from castref.train.routing import softmax

Term = tuple[Array, Array]  # the value, and its gradient for the array that it is a function of


class Loss:
    """Override any of the hooks. Arrays have one row a token, and are NumPy's or CuPy's (``ops.xp``).

    The teacher's arrays are None unless some loss of the recipe sets `needs_teacher`. Make a subclass a frozen
    dataclass: its repr is how a resumed run knows that the recipe has not changed.
    """

    needs_teacher: ClassVar[bool] = False

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term | None:
        return None

    def on_residual(self, ops: Ops, layer: int, layers: int, residual: Array, teacher_residual: Array) -> Term | None:
        """The residual stream after a layer, (N, D)."""
        return None

    def on_gate(self, ops: Ops, layer: int, layers: int, gated: Array) -> Term | None:
        """A layer's gate after its activation, (N, H)."""
        return None

    def on_router(self, ops: Ops, layer: int, layers: int, logits: Array, weights: Array) -> Term | None:
        """A mixture's logits, (sequences, T, E). The experts' weights, zero if not taken, count as constants."""
        return None


@dataclass(frozen=True)
class CrossEntropy(Loss):
    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term:
        return ops.cross_entropy(logits, targets)


@dataclass(frozen=True)
class Divergence(Loss):
    """KL divergence from the original model's distribution."""

    needs_teacher = True

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term:
        return ops.divergence(logits, teacher_logits)


@dataclass(frozen=True)
class ResidualMatch(Loss):
    """The mean over layers of the residual stream's squared error, relative to the original's size there."""

    weight: float = 20.0
    needs_teacher = True

    def on_residual(self, ops: Ops, layer: int, layers: int, residual: Array, teacher_residual: Array) -> Term:
        return ops.relative_error(residual, teacher_residual, self.weight / layers)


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
