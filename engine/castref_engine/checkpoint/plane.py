"""The format of a graded model's low-bit head: rows at depth 1, with nothing deeper."""

import numpy as np

from castref_engine.checkpoint import graded
from castref_engine.checkpoint.formats import GRADED, WeightFormat


class PlaneFormat(WeightFormat):
    """A row is the first plane of a graded row, and then its float32 scale."""

    name, dtype, bits, quantised = "plane", np.dtype(np.uint8), 2, True

    def width(self, columns: int) -> int:
        return GRADED.width(columns) + 4

    def encode(self, values: np.ndarray) -> np.ndarray:
        planes, scales = graded.quantise_rows(values)
        return np.hstack([planes[0], scales.astype("<f4").reshape(-1, 1).view(np.uint8)])

    def split(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The plane, and what each row's whole numbers are multiplied by."""
        return stored[:, :-4], stored[:, -4:].copy().view("<f4")[:, 0] * np.float32(graded.LEVEL_UNITS[0])

    def decode(self, stored: np.ndarray, columns: int) -> np.ndarray:
        plane, scales = self.split(stored)
        return graded.rotate(graded.levels_of(plane[None]) * scales[:, None])[:, :columns]


PLANE = PlaneFormat()


def plane_rows(int4_rows: int, vocab_size: int) -> int:
    """How many rows to rescore, for about the KL of a head of int4 with so many. A sixteenth of all is enough."""
    return max(min(16 * int4_rows, vocab_size // 16), 1)
