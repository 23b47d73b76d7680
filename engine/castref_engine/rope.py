"""Rotary position angles, shared by every decoder and the trainer."""

import numpy as np

from castref_engine.config import ModelConfig, RopeScaling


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
        elif scaling.kind == "yarn":
            kept = 1 - _yarn_ramp(config, scaling)
        rates = rates * (kept + (1 - kept) / scaling.factor)
    return rates.astype(np.float32)


def _yarn_ramp(config: ModelConfig, scaling: RopeScaling) -> np.ndarray:
    """YaRN's blend is linear in the pair's number, where Llama 3's is linear in its turns."""
    turns = np.array([scaling.high_freq_factor, scaling.low_freq_factor])
    pairs_per_e_fold = config.head_dim / (2 * max(np.log(config.rope_theta), 1e-9))
    first, last = pairs_per_e_fold * np.log(scaling.original_context / (2 * np.pi * turns))
    if scaling.truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, config.head_dim - 1)
    return np.clip((np.arange(config.head_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def rotations(rates: np.ndarray, positions: np.ndarray, gain: float) -> np.ndarray:
    """(T, head_dim) float32: each position's cosines, then its sines, all times ``gain``."""
    # The angle is rounded to float32 because that is how these models were trained.
    angles = (positions.astype(np.float32)[:, None] * rates).astype(np.float64)
    return np.concatenate([gain * np.cos(angles), gain * np.sin(angles)], axis=1, dtype=np.float32)
