"""Stacks: a vector of each layer as the rows of one array, padded with zeros where a layer's FFN is narrower."""

from collections.abc import Callable

import numpy as np

from castref.train.ops.activations import Array
from castref_engine.config import ModelConfig


def widths(config: ModelConfig, part: str) -> list[int]:
    return [config.tensors[f"layers.{layer}.{part}"].size for layer in range(config.n_layers)]


def stacked(config: ModelConfig, part: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
    widest = max(widths(config, part))
    rows = (read(f"layers.{layer}.{part}") for layer in range(config.n_layers))
    return np.stack([np.pad(row, (0, widest - len(row))) for row in rows])


def unstacked(config: ModelConfig, part: str, stack: Array) -> dict[str, Array]:
    """Views of the layers' own entries, by their names in a cast file."""
    return {f"layers.{layer}.{part}": stack[layer, :width] for layer, width in enumerate(widths(config, part))}


def own_entries(config: ModelConfig, part: str) -> np.ndarray:
    """(layers, widest) bool: which entries of a stack are not padding."""
    sizes = np.array(widths(config, part))
    return np.arange(sizes.max()) < sizes[:, None]
