"""The dial of a graded file: its table of bits against KL, and the setting of its thresholds for a number of bits."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from castref.quality import valid_metrics
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bits
from castref_engine.config import SPARSE_ACTIVATIONS
from castref_engine.errors import CastrefError, CastrefWarning, check_number
from castref_engine.tensors import Role

FEWEST_BITS, MOST_BITS = 1.8, 6.0
_NEAR_ENOUGH = 0.1  # bits: about as much as they vary from text to text
_NUMBERS = ("bits", "depth_scale", "kl")


def table_of(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """A graded file's settings, by rising ``bits``: each one's ``depth_scale`` and ``kl``, and if it was ``measured``.

    The others are estimates. The last has a ``depth_scale`` of 0, and reads every plane.
    """
    if (table := valid_table(checkpoint)) is None:
        raise CastrefError("the file's table of bits is missing or damaged; leave out --bits, or cast it again")
    return table


def valid_table(checkpoint: Checkpoint) -> list[dict[str, Any]] | None:
    """As `table_of`, or None if the model is not graded, or its table is missing or damaged."""
    stated: Any = (checkpoint.casting or {}).get("dial") if checkpoint.config.graded else None
    try:
        table = [{key: float(row[key]) for key in _NUMBERS} | {"measured": row["measured"]} for row in stated]
        bits, scales, kls = (_column(table, key) for key in _NUMBERS)
        finite = np.isfinite([bits, scales, kls]).all() and min(bits.min(), kls.min()) >= 0
        ordered = finite and (np.diff(bits) > 0).all() and (np.diff(scales) < 0).all() and scales[-1] == 0
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
    return table if ordered and all(isinstance(row["measured"], bool) for row in table) else None


def check_bits(bits: float | None) -> None:
    if bits is not None:
        check_number("bits", bits, FEWEST_BITS, MOST_BITS)


def at_bits(checkpoint: Checkpoint, bits: float | None) -> Checkpoint:
    """The model set to read about so many bits for each weight, on text like that which it was cast on."""
    if bits is None:
        return checkpoint
    check_bits(bits)
    if not checkpoint.config.graded:
        raise CastrefError(f"only a graded file takes --bits, and this one is {checkpoint.format.name}; leave it out")
    table = table_of(checkpoint)
    if bits < (fewest := table[0]["bits"]) - _NEAR_ENOUGH:
        message = f"this file's table starts at {fewest:.2f} bits, so it reads that many and not {bits:g}"
        warnings.warn(message, CastrefWarning, stacklevel=3)
    return with_depth_scale(checkpoint, depth_scale_for(table, bits))


def expected_bits(checkpoint: Checkpoint) -> float | None:
    """The mean bits that a token will read for each weight, or None if only running the model can tell.

    Of a graded model it is the dial's setting. In another format it follows from the recorded density.
    """
    config = checkpoint.config
    if config.depth_scale is not None:
        table = valid_table(checkpoint)
        return None if table is None else bits_for(table, config.depth_scale)
    density = _expected_density(checkpoint)
    return None if density is None else density * stored_bits(checkpoint)


def _expected_density(checkpoint: Checkpoint) -> float | None:
    """The first casts recorded only their sparsity, which gives the density if dead gates are the only zeros."""
    config, casting = checkpoint.config, checkpoint.casting or {}
    if (density := valid_metrics(casting.get("quality")).get("read")) is not None:
        return density
    recorded = None if config.thinned or config.up_activation else valid_metrics(casting).get("sparsity")
    sparsity = recorded if _can_skip(checkpoint) else 0.0
    if sparsity is None:
        return None
    dead_units = sparsity * sum(layer.active_units for layer in config.layers)
    return (config.dense_weights - dead_units * config.unit_matrices * config.d_model) / checkpoint.source_weights


def _can_skip(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    thresholds = (name for name, spec in config.tensors.items() if spec.role is Role.THRESHOLD)
    sparse = config.activation in SPARSE_ACTIVATIONS or config.up_activation in SPARSE_ACTIVATIONS
    return sparse or any(checkpoint.read_float(name).any() for name in thresholds)


def with_depth_scale(checkpoint: Checkpoint, depth_scale: float) -> Checkpoint:
    return replace(checkpoint, config=replace(checkpoint.config, depth_scale=depth_scale))


def depth_scale_for(table: list[dict[str, Any]], bits: float) -> float:
    """Bits go with the logarithm of the scale, except on the last stretch, where the scale falls to 0."""
    known, scales = _column(table, "bits"), _column(table, "depth_scale")
    if bits >= MOST_BITS:  # padding and matrices that are not graded can put the table's end a little higher
        return 0.0
    if len(table) < 2 or bits >= known[-2]:
        return float(np.interp(bits, known, scales))
    return float(np.exp(np.interp(bits, known[:-1], np.log(scales[:-1]))))


def bits_for(table: list[dict[str, Any]], depth_scale: float) -> float:
    """The inverse of `depth_scale_for`."""
    known, scales = _column(table, "bits")[::-1], _column(table, "depth_scale")[::-1]
    if len(table) < 2 or depth_scale <= scales[1]:
        return float(np.interp(depth_scale, scales, known))
    return float(np.interp(np.log(depth_scale), np.log(scales[1:]), known[1:]))


def _column(table: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.array([row[key] for row in table], np.float64)
