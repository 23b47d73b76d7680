"""How blocks share the adding up of rotated partial sums; see kernels/rotation.cuh."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from castref_engine.checkpoint.graded import BLOCK, rotation_factors
from castref_engine.memory import ceil_div, round_up
from castref_gpu.products import Pass
from castref_gpu.records import Array

_GATHERED_TOGETHER = 6  # partial sums that a thread has in flight


@dataclass(frozen=True)
class PartSums:
    """The struct of that name."""

    partials: Array
    count: int
    columns: int
    parts: int
    weights: Array
    block_results: int
    quads: int
    shares: int

    @classmethod
    def shared_out(cls, run: Pass, partials: Array, rotated_part: int, wave: int, most: int, multiple: int) -> Self:
        """For (..., count, columns) sums whose rotation is done within runs of ``rotated_part`` columns.

        Waves of blocks share the results. Each has a ``multiple`` of so many, up to ``most``.
        """
        (count, columns), whole_quads = partials.shape[-2:], 1 << wave.bit_length() - 1
        parts = columns // rotated_part
        blocks = whole_quads if whole_quads >= 0.9 * wave else wave  # a power of two cuts no quad of places in three
        blocks *= ceil_div(columns, blocks * most)
        results, span = round_up(ceil_div(columns, blocks), multiple), 4 * parts
        spans = max(ceil_div(start + results, span) - start // span for start in range(0, columns, results))
        quads = _power_of_two(spans * parts)
        shares = min(_power_of_two(ceil_div(count, _GATHERED_TOGETHER)), run.tiling.threads // quads)
        shares = max(shares, ceil_div(32, quads))
        weights = run.constant(_term_weights, parts, quads * shares // max(quads, 32))
        return cls(partials, count, columns, parts, weights, results, quads, shares)

    @property
    def shared(self) -> int:
        """The bytes that a block needs."""
        return 16 * self.quads * self.quads * self.shares // max(self.quads, 32) + 4 * round_up(self.block_results, 4)


def _term_weights(parts: int, repeats: int) -> np.ndarray:
    """The rotation across so many parts, with no scale, for terms that have each part so many times."""
    across = rotation_factors(parts * BLOCK, BLOCK)[0] * np.float32(np.sqrt(parts * BLOCK))
    terms = np.pad(np.tile(across, repeats), ((0, 0), (0, -parts * repeats % 16)))
    return np.ascontiguousarray(terms.reshape(parts, -1, 4).swapaxes(1, 2))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
