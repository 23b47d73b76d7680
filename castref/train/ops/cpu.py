"""The trainer's operations on the CPU: the engine's threads and products, and a fused kernel for each hot one."""

import math
import weakref
from typing import Any

import numpy as np

from castref.train.ops.activations import Array
from castref.train.ops.fused import FusedOps
from castref.train.ops.plain import BINS, FIRST_BIN, AdamStep
from castref_engine.checkpoint.formats import BF16, F32, GROUP, GroupedFormat, Matrix
from castref_engine.config import ModelConfig
from castref_engine.cpu.runtime.team import Team
from castref_engine.cpu.training import layers as train_layers
from castref_engine.cpu.training import sites
from castref_engine.cpu.training import updates as train_updates
from castref_engine.cpu.training.gemm import Gemm
from castref_engine.memory import aligned_zeros, round_up


class CpuOps(FusedOps):
    head_tokens = 512

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._team = Team(threads)
        self._gemm = Gemm(self._team)
        self._spare: dict[int, list[np.ndarray]] = {}  # unused memory, by its bytes
        self._shape = 0, 0
        weakref.finalize(self, self._spare.clear)  # or any array that outlives this would hold all of it

    def _empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        """An uninitialised array, in reused memory: passes repeat their sizes, and fresh pages are slow to touch."""
        rows, count = shape[0], math.prod(shape)
        if len(shape) == 2 and rows < self.head_tokens:  # a last piece of logits may have any number of rows
            rows = 1 << (rows - 1).bit_length()
        spare = self._spare.setdefault(size := rows * math.prod(shape[1:]) * np.dtype(dtype).itemsize, [])
        memory = spare.pop() if spare else aligned_zeros((size,), np.uint8)
        array = np.frombuffer(memory.data, dtype, count)  # the base of all its views, so it lives as long as they do
        weakref.finalize(array, _recycle, self._spare, memory).atexit = False
        return array.reshape(shape)

    def release(self) -> None:
        self._spare.clear()

    def expect_shape(self, tokens: int, length: int) -> None:
        if self._shape != (tokens, length):  # or each shape would keep a whole pass's memory
            self._shape = tokens, length
            self.release()

    def copy(self, x: Array) -> Array:
        out = self._empty(x.shape)
        out[...] = x
        return out

    def _by_thread(self, size: int, dtype: Any = np.float32) -> Array:
        return np.zeros((self._team.threads, size), dtype)

    def _multiply(self, a: Array, b: Array, out: Array, add: bool) -> None:
        self._gemm(a, b, out, add)

    def exact_matmul(self, a: Array, b: Array) -> Array:
        out = self._empty((*a.shape[:-1], b.shape[-1]))
        self._gemm(a, b, out, False, exact=True)
        return out

    def dequantise(self, matrix: Matrix) -> Array:
        if matrix.format is F32:
            return matrix.data[:, : matrix.columns]
        if not (isinstance(matrix.format, GroupedFormat) or (matrix.format is BF16 and matrix.columns % GROUP == 0)):
            return super().dequantise(matrix)  # the kernel reads whole groups
        data, out = np.ascontiguousarray(matrix.data), self._empty((len(matrix.data), round_up(matrix.columns, GROUP)))
        sites.dequantise(self._team, matrix.format.name, *out.shape, data, data.strides[0], out)
        weights = out[:, : matrix.columns]
        if matrix.column_scales is not None:
            weights *= matrix.column_scales
        return weights

    def sparsify(self, x: Array, threshold: Array, first_sparse: int) -> tuple[Array, Array]:
        (sequences, length, size), out = x.shape, self._empty(x.shape)
        live = np.empty(sequences * length, np.float32)
        sites.sparsify(self._team, len(live), size, length, first_sparse, _floats(x), _floats(threshold), out, live)
        return out, live.astype(np.int64).sum()

    def where_live(self, values: Array, live: Array, dead: float) -> Array:
        out = self._empty(live.shape)
        sites.where_live(self._team, *out.shape, _floats(values, live), _floats(live), dead, out)
        return out

    def activate(self, name: str, g: Array, threshold: Array) -> Array:
        out = self._empty(g.shape)
        sites.activate_rows(self._team, name, *g.shape, _floats(g), self._per_unit(threshold, g.shape[1]), out)
        return out

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        out = self._empty(x.shape)
        train_layers.rms_norm(self._team, *x.shape, _floats(x), gain, eps, out)
        return out

    def rms_norm_backward(self, d_y: Array, x: Array, gain: Array, eps: float, d_gain: Array, d_x: Array) -> None:
        parts = self._by_thread(len(gain))
        train_layers.rms_norm_backward(self._team, *x.shape, _floats(d_y, x), _floats(x), gain, eps, d_x, parts)
        d_gain += parts.sum(axis=0)

    def _move_heads(
        self, by_token: Array, by_head: Array, rotations: Array, rotate: bool, scale: float, split: bool
    ) -> None:
        (length, size), kind = rotations.shape, ("split" if split else "join", "rotary" if rotate else "plain")
        shape = (len(by_token), length, by_token.shape[1] // size, size)
        train_layers.move_heads(self._team, *kind, *shape, by_token, by_token.strides[0], by_head, rotations, scale)

    def _softmax(self, scores: Array, window: int) -> Array:
        train_layers.causal_softmax(self._team, *scores.reshape(-1, scores.shape[2]).shape, window, scores)
        return scores

    def _softmax_backward(self, d_weights: Array, weights: Array) -> Array:
        train_layers.softmax_backward(self._team, *weights.reshape(-1, weights.shape[2]).shape, weights, d_weights)
        return d_weights

    def gate(self, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array]:
        hidden, dead = self._empty(g.shape), np.empty(len(g), np.float32)
        threshold = self._per_unit(threshold, g.shape[1])
        train_layers.gate(self._team, *_activations(config), *g.shape, g, u, threshold, hidden, dead)
        return hidden, dead.astype(np.int64).sum()

    def gate_backward(
        self, config: ModelConfig, d_hidden: Array, g: Array, u: Array, threshold: Array, d_gated: Array | None
    ) -> tuple[Array, Array]:
        d_g, d_u, size = self._empty(g.shape), self._empty(g.shape), g.shape[1]
        penalty = (np.zeros(size, np.float32), 0) if d_gated is None else (_floats(d_gated, g), size)
        inputs = (d_hidden, g, u, self._per_unit(threshold, size), *penalty)
        train_layers.gate_backward(self._team, *_activations(config), *g.shape, *inputs, d_g, d_u)
        return d_g, d_u

    def add_unit_costs(self, config: ModelConfig, d_hidden: Array, u: Array, costs: Array) -> None:
        parts = self._by_thread(len(costs))
        train_layers.unit_costs(self._team, _activations(config)[1], *u.shape, d_hidden, u, parts)
        costs += parts.sum(axis=0)

    def count_scores(self, config: ModelConfig, g: Array, weights: Array, histogram: Array) -> None:
        places, counts = self._by_thread(g.shape[1], np.int32), self._by_thread(BINS + g.shape[1], np.int64)
        train_layers.count_scores(self._team, config.activation, *g.shape, g, weights, FIRST_BIN, BINS, places, counts)
        histogram += counts[:, :BINS].sum(axis=0)

    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        rows, gradient, sums = np.arange(len(logits)), self._empty(logits.shape), np.empty((len(logits), 2), np.float32)
        train_updates.softmax(self._team, *logits.shape, _floats(logits), gradient, sums)
        gradient[rows, targets] -= 1
        return (sums[:, 0] - logits[rows, targets] + np.log(sums[:, 1])).sum(), gradient

    def divergence(self, logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
        gradient, results = self._empty(logits.shape), np.empty((len(logits), 2), np.float32)
        inputs = _floats(logits), _floats(teacher_logits, logits)
        train_updates.divergence(
            self._team, *logits.shape, *inputs, gradient, self._by_thread(logits.shape[1]), results
        )
        return (results[:, 0] + np.log(results[:, 1])).sum(), gradient

    def relative_error(self, error: Array, weighted: Array, target: Array, weight: float) -> tuple[Array, Array]:
        gradient, values = self._empty(error.shape), np.empty(len(error), np.float32)
        inputs = (_floats(x, error) for x in (error, weighted, target))
        train_updates.relative_error(self._team, *error.shape, *inputs, weight, gradient, values)
        return values.sum(), gradient

    def square_sums(self, rows: Array) -> Array:
        sums = self._by_thread(len(rows), np.float64)
        train_updates.square_sums(self._team, *rows.shape, rows, rows.strides[0], sums)
        return sums.sum(axis=0)

    def adamw(self, values: Array, gradient: Array, mean: Array, square: Array, step: AdamStep) -> None:
        train_updates.adamw(self._team, len(values), values, gradient, mean, square, *self._adam_numbers(step).values())


def _recycle(spare: dict[int, list[np.ndarray]], memory: np.ndarray) -> None:
    """Keep the memory of an array that has died, unless that size has not been asked for since a `release`."""
    spare.get(len(memory), []).append(memory)


def _activations(config: ModelConfig) -> tuple[str, str]:
    return config.activation, config.up_activation or "identity"


def _floats(x: Array, like: Array | None = None) -> Array:
    """The array as contiguous float32, because kernels check nothing and a user's loss may give any array."""
    return np.ascontiguousarray(x if like is None else np.broadcast_to(x, like.shape), np.float32)
