"""What the devices' fast operations share: attention as stacks of matrix products between fused kernels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from castref.train.ops.activations import Array, soft_cap, soft_cap_slope
from castref.train.ops.plain import AdamStep, Ops
from castref_engine.config import ModelConfig


class FusedOps(Ops, ABC):
    def _empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        return self.xp.empty(shape, dtype)

    @abstractmethod
    def _multiply(self, a: Array, b: Array, out: Array, add: bool) -> None:
        """``out = a @ b``, or ``+=``."""

    @abstractmethod
    def _move_heads(
        self, by_token: Array, by_head: Array, rotations: Array, rotate: bool, scale: float, split: bool
    ) -> None:
        """Split (B * T, heads * head_dim) into (B, heads, T, head_dim), or join them with the inverse rotation."""

    @abstractmethod
    def _softmax(self, scores: Array, window: int) -> Array:
        """The causal softmax of the scores, which may be overwritten. Row r is the query at position r % T."""

    @abstractmethod
    def _softmax_backward(self, d_weights: Array, weights: Array) -> Array:
        """The gradient for the attention scores. ``d_weights`` may be overwritten."""

    def matmul(self, a: Array, b: Array, add_to: Array | None = None) -> Array:
        out = self._empty((*a.shape[:-1], b.shape[-1])) if add_to is None else add_to
        self._multiply(a, b, out, add_to is not None)
        return out

    def matmul_operand(self, a: Array, b: Array) -> Array:
        out = self._empty((*a.shape[:-1], b.shape[-1]), self.operand_dtype)
        self._multiply(a, b, out, False)
        return out

    def attention(self, config: ModelConfig, qkv: Array, rotations: Array, window: int) -> tuple[Array, Any]:
        q, k, v = (self._split(config, part, rotations, turns, scale) for part, turns, scale in _parts(config, qkv))
        mixed, saved = self._attend(config, q, k, v, window)
        out = self._empty((len(qkv), config.n_heads * config.head_dim), self.operand_dtype)
        self._move_heads(out, mixed, rotations, False, 1.0, False)
        return out, saved

    def attention_backward(self, config: ModelConfig, d_out: Array, saved: Any, rotations: Array) -> Array:
        d_heads = self._attend_backward(config, self._split(config, d_out, rotations, False, 1.0), saved)
        d_qkv = self._empty((len(d_out), config.qkv_size), self.operand_dtype)
        for (part, rotate, scale), heads in zip(_parts(config, d_qkv), d_heads, strict=True):
            self._move_heads(part, heads, rotations, rotate, scale, False)
        return d_qkv

    def _attend(self, config: ModelConfig, q: Array, k: Array, v: Array, window: int) -> tuple[Array, Any]:
        """For heads as `_split` gives them: their weighted sums of values, and what `_attend_backward` needs."""
        scores = soft_cap(self.matmul(q, k.swapaxes(1, 2)), config.attention_cap)
        slopes = soft_cap_slope(scores, config.attention_cap) if config.attention_cap else None
        weights = self._softmax(scores, window)
        return self.matmul(weights, v), (q, k, v, weights, slopes)

    def _attend_backward(self, config: ModelConfig, d_mixed: Array, saved: Any) -> Iterable[Array]:
        """The gradients for the queries, the keys and the values."""
        q, k, v, weights, slopes = saved
        d_scores = self._softmax_backward(self.matmul(d_mixed, v.swapaxes(1, 2)), weights)
        if slopes is not None:
            d_scores = self.operand(self.wide(d_scores) * slopes)
        factors = ((d_scores, k), (d_scores.swapaxes(1, 2), q), (weights.swapaxes(1, 2), d_mixed))
        return (self.matmul(a, b) for a, b in factors)

    def _split(self, config: ModelConfig, x: Array, rotations: Array, rotate: bool, scale: float) -> Array:
        """(N, heads * head_dim) as (B * KV heads, heads to each * T, head_dim)."""
        stacks = len(x) // len(rotations) * config.n_kv_heads
        out = self._empty((stacks, x.size // (stacks * config.head_dim), config.head_dim), self.operand_dtype)
        self._move_heads(x, out, rotations, rotate, scale, True)
        return out

    def _per_unit(self, threshold: Array, d_ff: int) -> Array:
        return threshold if threshold.shape == (d_ff,) else self.xp.zeros(d_ff, np.float32) + threshold

    @staticmethod
    def _adam_numbers(step: AdamStep) -> dict[str, float]:
        """The numbers of an Adam step, with the names and in the order that the kernels take."""
        numbers = {"gradient_scale": step.gradient_scale, "beta1": step.beta1, "beta2": step.beta2, "eps": step.eps}
        numbers |= {
            "kept": 1 - step.learning_rate * step.decay,
            "step_size": step.learning_rate / (1 - step.beta1**step.step),
        }
        numbers["square_scale"] = 1 / (1 - step.beta2**step.step)
        return {name: float(number) for name, number in numbers.items()}


def _parts(config: ModelConfig, qkv: Array) -> list[tuple[Array, bool, float]]:
    """For queries, keys and values in turn: their columns of QKV, whether they are rotated, and their scale."""
    q, k, v = (qkv[:, columns] for columns in config.qkv_rows[:3])
    return [(q, True, config.query_scale), (k, True, 1.0), (v, False, 1.0)]
