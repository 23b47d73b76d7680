"""Rotary position angles, shared by every decoder and the trainer.

Entries i and i + head_dim / 2 of a head turn together. A pair that does not turn has frequency 0, so partial RoPE and
layers with none need nothing of a kernel.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.config import ModelConfig
from castref_engine.features import Rope, RopeScaling


class Tables(NamedTuple):
    """The pairs of all the distinct RoPEs of a model's layers.

    A position's *rotations* are one row, with a run for each RoPE: its pairs' cosines, and then their sines.
    """

    runs: list[slice]  # each layer's, which is empty if it does not attend
    rates: np.ndarray  # (2, pairs) float32 radians per position: for a short text, and for a long one
    gains: np.ndarray  # (pairs,) float64
    columns: np.ndarray  # (2, pairs) int64: where in the row each pair's cosine lies, and where its sine

    @classmethod
    def of(cls, config: ModelConfig) -> "Tables":
        by_layer = [(config.rope(layer), own.head_dim // 2 * own.attends) for layer, own in enumerate(config.layers)]
        total, first, runs = sum(half for _, half in set(by_layer)), 0, {}
        rates, gains, columns = np.zeros((2, total), np.float32), np.ones(total), np.zeros((2, total), np.int64)
        for rope, half in dict.fromkeys(by_layer):
            runs[rope, half] = slice(2 * first, 2 * (first + half))
            columns[:, first : first + half] = 2 * first + np.arange(2 * half).reshape(2, half)
            if rope is not None and half:
                rates[:, first : first + rope.pairs] = _rates(rope)
                gains[first : first + rope.pairs] = rope.scaling.attention_factor if rope.scaling else 1
            first += half
        return cls([runs[kind] for kind in by_layer], rates, gains, columns)

    def rotations(self, layer: int, positions: np.ndarray, long: bool) -> np.ndarray:
        """(T, head_dim) float32: a layer's run of each position's rotations, times their gains."""
        pairs = slice(self.runs[layer].start // 2, self.runs[layer].stop // 2)
        # The angle is rounded to float32 because that is how these models were trained.
        angles = (positions.astype(np.float32)[:, None] * self.rates[int(long), pairs]).astype(np.float64)
        gains = self.gains[pairs]
        return np.concatenate([gains * np.cos(angles), gains * np.sin(angles)], axis=1, dtype=np.float32)


def _rates(rope: Rope) -> np.ndarray:
    """(pairs,), or with LongRoPE (2, pairs)."""
    theta, scaling, pairs = rope
    rates = theta ** -(np.arange(pairs) / pairs)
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
        kept = 1 - _yarn_ramp(theta, scaling, pairs)
    return rates * (kept + (1 - kept) / scaling.factor)


def _yarn_ramp(theta: float, scaling: RopeScaling, pairs: int) -> np.ndarray:
    """YaRN's blend is linear in the pair's number, where Llama 3's is linear in its turns."""
    turns = np.array([scaling.high_freq_factor, scaling.low_freq_factor])
    first, last = pairs / max(np.log(theta), 1e-9) * np.log(scaling.original_context / (2 * np.pi * turns))
    if scaling.truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
