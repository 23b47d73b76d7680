"""Rotary position angles, shared by every decoder and the trainer.

Entries i and i + head_dim / 2 of a head turn together. A pair that does not turn has frequency 0, so partial RoPE and
layers with none need nothing of a kernel.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.config import ModelConfig, Rope, RopeScaling


class Tables(NamedTuple):
    """The distinct RoPEs of a model's layers."""

    kinds: list[int]  # each layer's place among them
    rates: np.ndarray  # (2, kinds, head_dim / 2) float32 radians per position: for a short text, and for a long one
    gains: np.ndarray  # (kinds, head_dim / 2) float64

    @classmethod
    def of(cls, config: ModelConfig) -> "Tables":
        by_layer = [config.rope(layer) for layer in range(config.n_layers)]
        distinct, pairs = list(dict.fromkeys(by_layer)), config.turning_pairs
        rates = np.zeros((2, len(distinct), config.head_dim // 2), np.float32)
        gains = np.ones(rates.shape[1:])
        for kind, rope in enumerate(distinct):
            if rope is not None:
                rates[:, kind, :pairs] = _rates(rope, pairs)
                gains[kind, :pairs] = rope.scaling.attention_factor if rope.scaling else 1
        return cls([distinct.index(rope) for rope in by_layer], rates, gains)

    def rotations(self, kind: int, positions: np.ndarray, long: bool) -> np.ndarray:
        """(T, head_dim) float32: each position's cosines, then its sines, times their gains."""
        # The angle is rounded to float32 because that is how these models were trained.
        angles = (positions.astype(np.float32)[:, None] * self.rates[int(long), kind]).astype(np.float64)
        gains = self.gains[kind]
        return np.concatenate([gains * np.cos(angles), gains * np.sin(angles)], axis=1, dtype=np.float32)


def _rates(rope: Rope, pairs: int) -> np.ndarray:
    """(pairs,), or with LongRoPE (2, pairs)."""
    rates, scaling = rope.theta ** -(np.arange(pairs) / pairs), rope.scaling
    if scaling is None:
        return rates
    if scaling.kind == "longrope":
        return rates / np.array([scaling.short_factors, scaling.long_factors])
    kept = np.zeros_like(rates)  # 1 leaves a frequency as it is, 0 divides it by the whole factor
    if scaling.kind == "llama3":
        turns = scaling.original_context * rates / (2 * np.pi)
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = np.clip((turns - low) / (high - low), 0, 1)
    elif scaling.kind == "yarn":
        kept = 1 - _yarn_ramp(rope.theta, scaling, pairs)
    return rates * (kept + (1 - kept) / scaling.factor)


def _yarn_ramp(theta: float, scaling: RopeScaling, pairs: int) -> np.ndarray:
    """YaRN's blend is linear in the pair's number, where Llama 3's is linear in its turns."""
    turns = np.array([scaling.high_freq_factor, scaling.low_freq_factor])
    first, last = pairs / max(np.log(theta), 1e-9) * np.log(scaling.original_context / (2 * np.pi * turns))
    if scaling.truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
