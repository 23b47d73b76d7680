"""Stacks: a vector of each layer as the rows of one array, padded with zeros where a layer's is shorter or absent."""

from collections.abc import Callable

import numpy as np

from castref.train.ops.activations import Array
from castref_engine.config import ModelConfig


def widths(config: ModelConfig, part: str) -> list[int]:
    specs = (config.tensors.get(f"layers.{layer}.{part}") for layer in range(config.n_layers))
    return [spec.size if spec else 0 for spec in specs]


def stacked(config: ModelConfig, part: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
    sizes = widths(config, part)
    rows = (read(f"layers.{layer}.{part}") if size else np.zeros(0, np.float32) for layer, size in enumerate(sizes))
    return np.stack([np.pad(row, (0, max(sizes) - len(row))) for row in rows])


def unstacked(config: ModelConfig, part: str, stack: Array) -> dict[str, Array]:
    """Views of the layers' own entries, by their names in a cast file."""
    return {f"layers.{layer}.{part}": stack[layer, :size] for layer, size in enumerate(widths(config, part)) if size}


def own_entries(config: ModelConfig, part: str) -> np.ndarray:
    """(layers, widest) bool: which entries of a stack are not padding."""
    sizes = np.array(widths(config, part))
    return np.arange(sizes.max()) < sizes[:, None]
