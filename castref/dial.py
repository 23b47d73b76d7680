"""The dial of a graded file: its table of bits against KL, and the setting of its thresholds for a number of bits."""

from dataclasses import replace
from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError, check_number

FEWEST_BITS, MOST_BITS = 1.8, 6.0


def table_of(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """A graded file's settings, by rising ``bits``: each one's ``depth_scale`` and ``kl``, and if it was ``measured``.

    The others are estimates. The last has a ``depth_scale`` of 0, and reads every plane.
    """
    table = (checkpoint.casting or {}).get("dial")
    try:
        bits, scales, kls = (np.array([row[key] for row in table], np.float64) for key in ("bits", "depth_scale", "kl"))  # type: ignore[union-attr]
        ordered = (np.diff(bits) > 0).all() and (np.diff(scales) < 0).all() and scales[-1] == 0
        if (
            ordered
            and np.isfinite([bits, scales, kls]).all()
            and all(row["measured"] in (True, False) for row in table)
        ):  # type: ignore[union-attr]
            return table  # type: ignore[return-value]
    except (TypeError, ValueError, LookupError, OverflowError):
        pass
    raise CastrefError("the file's table of bits is missing or damaged; leave out --bits, or cast it again")


def at_bits(checkpoint: Checkpoint, bits: float | None) -> Checkpoint:
    """The model set to read about so many bits for each weight, on text like that which it was cast on."""
    if bits is None:
        return checkpoint
    check_number("bits", bits, FEWEST_BITS, MOST_BITS)
    if not checkpoint.config.graded:
        raise CastrefError(f"only a graded file takes --bits, and this one is {checkpoint.format.name}; leave it out")
    return with_depth_scale(checkpoint, depth_scale_for(table_of(checkpoint), bits))


def with_depth_scale(checkpoint: Checkpoint, depth_scale: float) -> Checkpoint:
    return replace(checkpoint, config=replace(checkpoint.config, depth_scale=depth_scale))


def depth_scale_for(table: list[dict[str, Any]], bits: float) -> float:
    """Bits go with the logarithm of the scale, except on the last stretch, where the scale falls to 0."""
    known, scales = (np.array([row[key] for row in table], np.float64) for key in ("bits", "depth_scale"))
    if len(table) < 2 or bits >= known[-2]:
        return float(np.interp(bits, known, scales))
    return float(np.exp(np.interp(bits, known[:-1], np.log(scales[:-1]))))
