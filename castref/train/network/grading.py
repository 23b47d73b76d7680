"""Runs a network as its graded model: each entry reads its row at the depth that its magnitude chooses."""

from typing import NamedTuple

import numpy as np

from castref.train.network.hooks import Hook, Product, Site
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.graded import DEPTHS, PROBE_EPS, PROBE_EXTRAS, GradedWeights


class Thresholds(Hook):
    """Follows a pass, so that it can tell each entry's thresholds from the probes."""

    sites = (Site.ACTIVATION,)

    def __init__(self, ops: Ops, graded: Checkpoint) -> None:
        self.ops, self.config = ops, graded.config
        names = [name for name, spec in graded.config.tensors.items() if spec.gradable]
        self.matrices = {name: matrix for name in names if isinstance(matrix := graded.matrix(name), GradedWeights)}
        self._held = {
            name: (ops.xp.asarray(matrix.thresholds), ops.xp.asarray(matrix.probe))
            for name, matrix in self.matrices.items()
        }

    def block_input(self, layer: int, site: Site, normed: Array, residual: Array) -> None:
        self._normed, self._log_sizes = normed, np.log(np.square(residual).mean(axis=2) + PROBE_EPS)

    def thresholds(self, name: str) -> tuple[Array, Array]:
        """At a depth scale of 1: the (`DEPTHS`, entries) thresholds, and the tokens' (B, T, 1) factors on them."""
        thresholds, probe = self._held[name]
        of_size, constant, lowest, highest = probe[-PROBE_EXTRAS:]
        logs = (self._normed * probe[:-PROBE_EXTRAS]).sum(axis=2) + of_size * self._log_sizes + constant
        return thresholds, np.exp(-np.minimum(np.maximum(logs, lowest), highest) / 2)[..., None]


class Grading(Thresholds):
    """The backward pass takes each row that was read as the network's own, unquantised one."""

    def __init__(self, ops: Ops, graded: Checkpoint) -> None:
        super().__init__(ops, graded)
        self._operands: dict[tuple[str, int], Array] = {}

    def depths(self, name: str, entries: Array) -> Array:
        """(B, T, rows). Position 0 reads every plane."""
        (thresholds, factors), magnitudes = self.thresholds(name), abs(entries)
        factors = factors * self.config.depth_scale
        factors[:, 0] = 0
        if self.matrices[name].orientation.transposed_runs:
            magnitudes = np.tile(magnitudes, self.matrices[name].runs)
        return sum((magnitudes > factors * own).astype(np.int8) for own in thresholds)

    def values(self, layer: int, site: Site, values: Array) -> Array:
        if not self.config.gated:
            return values
        self._unit_depths = self.depths(f"layers.{layer}.up", values)
        return values * (self._unit_depths > 0)

    def product(self, layer: int, part: str, inner: Product) -> Product:
        if (name := f"layers.{layer}.{part}") not in self.matrices:
            return inner
        return _ByUnit(self, name, inner, self._unit_depths) if part == "up" else _ByInput(self, name, inner)

    def operand(self, name: str, depth: int) -> Array:
        """A matrix at a depth, in its plain shape."""
        if (name, depth) in self._operands:
            return self._operands[name, depth]
        ops, matrix = self.ops, self.matrices[name]
        plain = matrix.orientation.to_plain(
            ops.operand(ops.xp.asarray(matrix.on(ops.xp).decode(depth=depth), ops.dtype))
        )
        if ops.holds_frozen_weights:
            plain = self._operands[name, depth] = ops.xp.ascontiguousarray(plain)
        return plain


class _ByUnit(NamedTuple):
    grading: Grading
    name: str
    inner: Product
    depths: Array

    def forward(self, x: Array, matrix: Array) -> Array:
        at = self.grading.operand
        return sum(self.inner.forward(x, at(self.name, d)) * (self.depths == d) for d in range(1, DEPTHS + 1))

    def backward(self, d_y: Array, matrix: Array) -> Array:
        return self.inner.backward(d_y, matrix)


class _ByInput:
    """In a mixture's gate, each expert has its own depths for the inputs, and so its own products."""

    def __init__(self, grading: Grading, name: str, inner: Product) -> None:
        self._grading, self._name, self._inner = grading, name, inner
        self._experts = grading.matrices[name].orientation.transposed_runs

    def forward(self, x: Array, matrix: Array) -> Array:
        self._depths = self._grading.depths(self._name, x)
        return sum(self._at_depth(x, depth) for depth in range(1, DEPTHS + 1))

    def _at_depth(self, x: Array, depth: int) -> Array:
        matrix, chosen = self._grading.operand(self._name, depth), self._depths == depth
        if self._experts < 2:
            return self._inner.forward(x * chosen, matrix)
        runs = zip(np.split(chosen, self._experts, axis=2), np.split(matrix, self._experts), strict=True)
        return np.concatenate([self._multiply(x * own, weights.T) for own, weights in runs], axis=2)

    def backward(self, d_y: Array, matrix: Array) -> Array:
        if self._experts < 2:
            return self._inner.backward(d_y, matrix) * (self._depths > 0)
        by_expert = (np.split(each, self._experts, axis=2) for each in (d_y, self._depths > 0))
        runs = zip(*by_expert, np.split(matrix, self._experts), strict=True)
        return sum(self._multiply(own, weights) * read for own, read, weights in runs)

    def _multiply(self, x: Array, matrix: Array) -> Array:
        ops = self._grading.ops
        rows = ops.operand(ops.xp.ascontiguousarray(x).reshape(-1, x.shape[2]))
        return ops.matmul(rows, matrix).reshape(*x.shape[:2], -1)
