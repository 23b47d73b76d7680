"""Rotary position angles, shared by every decoder and the trainer."""

import numpy as np

from castref_engine.config import ModelConfig


def frequencies(config: ModelConfig) -> np.ndarray:
    """Radians per position for each pair (i, i + head_dim / 2) of a head's entries; float32."""
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    scaling = config.rope_scaling
    if scaling is not None:
        kept = np.zeros_like(rates)  # 1 leaves a frequency as it is, 0 divides it by the whole factor
        if scaling.kind == "llama3":
            turns = scaling.original_context * rates / (2 * np.pi)
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            kept = np.clip((turns - low) / (high - low), 0, 1)
        rates = rates * (kept + (1 - kept) / scaling.factor)
    return rates.astype(np.float32)


def rotations(rates: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(T, head_dim) float32: each position's cosines, then its sines."""
    # The angle is rounded to float32 because that is how these models were trained.
    angles = (positions.astype(np.float32)[:, None] * rates).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
