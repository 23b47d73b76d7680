"""Graded matrices, of whose rows each activation reads 0, 2, 4 or 6 bits. docs/format.md specifies them.

A row is what one *entry* reads: an input's weights, or in `up` a hidden unit's. It is stored rotated, which makes its
weights Gaussian, as three planes of 2 bits that each refine those before. The entry's magnitude chooses its *depth*,
the number of planes to read. These NumPy versions define the format; the kernels are tested against them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from castref_engine.arrays import beside, module_of, on_host, row_pieces, sum_products
from castref_engine.checkpoint.formats import GRADED, Matrix, WeightFormat, as_float32, to_bf16
from castref_engine.errors import CastrefError
from castref_engine.memory import aligned_zeros, round_up
from castref_engine.tensors import Orientation

DEPTHS = 3
BLOCK = 64  # columns, which take 16 bytes of each plane
OUTLIER_ROWS = 8  # of each `qkv` and `down`, that are kept in bf16 too
PROBE_EXTRAS = 4  # after a probe's weights: that of the residual's log mean square, a constant, and two bounds
PROBE_EPS = 1e-12

# Nested Lloyd-Max levels of a Gaussian with a standard deviation of `_DEVIATION`: four cells, each split in four, and
# again. A level is a whole number times its depth's unit. Those of depth 1 are 7% beyond the cells' means, which would
# shrink every product by 12%, and errors of one sign add up. Their whole numbers are those that depth 2 has for a
# second field of `FIELD_OF_DEPTH_1`, so one loop can take rows of both depths.
_DEVIATION = 16.5
_FINEST = (*range(1, 37, 2), 39, 41, 45, 49, 53, 57, 61, 65, 69, 75, 81, 89, 101, 117)  # odd, so 7 bits hold them
_POSITIVE = ((10, 33), (2, 6, 10, 14, 19, 25, 33, 44), _FINEST)
LEVELS = tuple(np.array([*(-level for level in half), *half]) for half in _POSITIVE)  # by depth less 1, then by code
LEVEL_UNITS = (13 / 16, 1.0, 0.5)
FIELD_OF_DEPTH_1 = 2
ERRORS = (0.1226, 0.00975, 0.00071)  # the mean square error at each depth, as a share of the weights' own

# What the CPU kernels round to. Most factors at depth 3 then fit one byte, and 16-bit sums hold many products.
SMALL_FACTOR, LARGE_FACTOR, INPUT_LEVELS = 63, 126 * 128, 69
HALF_BLOCK_TOTAL = 538  # of the magnitudes of 32 of a prompt's inputs, before each is rounded

_ROWS_AT_ONCE = 1 << 18  # values of them, so that the many passes over each piece stay in the cache


@dataclass(frozen=True, eq=False)
class GradedWeights(Matrix):
    """A graded matrix as it is stored. In a mixture its rows are equal *runs*, one for each expert.

    ``data`` is (`DEPTHS`, rows, bytes), and ``column_scales`` (runs, columns). A `Matrix`'s methods see depth 3.
    """

    row_scales: np.ndarray = field(kw_only=True)  # (rows,)
    thresholds: np.ndarray = field(kw_only=True)  # (DEPTHS, rows), which do not fall with the depth
    probe: np.ndarray = field(kw_only=True)  # (d_model + PROBE_EXTRAS,); see `threshold_scales`
    outlier_rows: np.ndarray = field(kw_only=True)  # (outliers,) float32, ascending: rows that depth 3 reads...
    outliers: np.ndarray = field(kw_only=True)  # ...from these (outliers, columns) bf16 weights instead

    def __post_init__(self) -> None:
        rows, floats = self.outlier_rows, (self.column_scales, self.row_scales, self.thresholds, self.probe)
        if not all(np.isfinite(array).all() for array in (*floats, rows, as_float32(self.outliers))):  # type: ignore[arg-type]
            raise CastrefError("a graded matrix holds NaN or infinity, so it is damaged")
        if (np.diff(self.thresholds, axis=0, prepend=0) < 0).any():
            raise CastrefError("a graded matrix's thresholds must be 0 or more, and must not fall with the depth")
        if (np.diff(rows, prepend=-1, append=self.shape[0]) < 1).any() or (rows % 1).any():
            raise CastrefError("a graded matrix's outliers must be rows of it, in ascending order")

    @classmethod
    def quantise(
        cls,
        stored: np.ndarray,
        column_scales: np.ndarray,
        outlier_rows: np.ndarray,
        orientation: Orientation,
        d_model: int,
    ) -> "GradedWeights":
        """From float32 weights of the stored shape. Until it gets thresholds, every entry but a zero has depth 3.

        ``stored`` may be on a device, which then does the work. The result is on the host.
        """
        (rows, columns), run, xp = stored.shape, len(stored) // len(column_scales), module_of(stored)
        planes = aligned_zeros((DEPTHS, rows, GRADED.width(columns)), np.uint8)
        row_scales, divisors = np.empty(rows, np.float32), xp.asarray(column_scales)
        for part in row_pieces(xp, rows, columns, _ROWS_AT_ONCE):
            scaled = stored[part] / divisors[xp.arange(part.start, part.stop) // run]
            planes[:, part], row_scales[part] = map(on_host, quantise_rows(scaled))
        return cls(
            GRADED,
            planes,
            columns,
            column_scales.astype(np.float32),
            orientation,
            row_scales=row_scales,
            thresholds=np.zeros((DEPTHS, rows), np.float32),
            probe=np.zeros(d_model + PROBE_EXTRAS, np.float32),
            outlier_rows=outlier_rows.astype(np.float32),
            outliers=to_bf16(on_host(stored[xp.asarray(outlier_rows)])),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[1], self.columns

    @property
    def row_bytes(self) -> int:
        """Of all three planes."""
        return DEPTHS * self.data.shape[2]

    @property
    def runs(self) -> int:
        return len(self.scales_by_run)

    @property
    def scales_by_run(self) -> np.ndarray:
        assert self.column_scales is not None
        return self.column_scales

    @property
    def row_mean_squares(self) -> np.ndarray:
        """Of the rotated rows, before they were quantised."""
        return np.square(self.row_scales * np.float64(_DEVIATION))

    @property
    def fixed_bytes(self) -> int:
        """What a product reads beside the planes, whatever the depths."""
        return sum(array.nbytes for array in (self.row_scales, self.thresholds, self.scales_by_run, self.probe))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"": self.data} | {f".{name}": getattr(self, name) for name in _ARRAYS}

    def levels(self, depth: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The whole numbers of `LEVELS` that stored rows hold at a depth, in the rotated columns."""
        return levels_of(self.data[:depth, rows])

    def decode(self, rows: np.ndarray | slice = slice(None), depth: int = DEPTHS) -> np.ndarray:
        """Some or all of the stored rows at a depth from 1 to 3, as float32."""
        numbers, xp = np.arange(self.shape[0])[rows], module_of(self.data)
        values, run = xp.empty((len(numbers), self.columns), np.float32), self.shape[0] // self.runs
        row_scales, column_scales = xp.asarray(self.row_scales), xp.asarray(self.scales_by_run)
        for part in row_pieces(xp, len(numbers), self.columns, _ROWS_AT_ONCE):
            own = xp.asarray(numbers[part])
            rotated = self.levels(depth, own) * (row_scales[own][:, None] * np.float32(LEVEL_UNITS[depth - 1]))
            values[part] = rotate(rotated)[:, : self.columns] * column_scales[own // run]
        if depth == DEPTHS:
            places, outliers = np.nonzero(numbers[:, None] == self.outlier_rows)
            values[xp.asarray(places)] = xp.asarray(as_float32(self.outliers[outliers]))
        return values

    def values(self, depth: int = DEPTHS) -> np.ndarray:
        """The weights at a depth as float32, in the plain shape."""
        return self.orientation.to_stored(self.decode(depth=depth))

    def take(self, start: int, stop: int) -> "GradedWeights":
        """Some rows of the plain shape: whole runs, or a part of the only one. A transposed run is never cut."""
        rows, run = self.shape[0], self.shape[0] // self.runs
        if self.orientation.transposed_runs:
            start, stop = start // self.columns * run, -(-stop // self.columns) * run
        first, last = start // run, -(-stop // run)
        kept = (start <= self.outlier_rows) & (self.outlier_rows < stop)
        return replace(
            self,
            data=self.data[:, start : min(stop, rows)],
            column_scales=self.scales_by_run[first:last],
            orientation=self.orientation._replace(transposed_runs=self.orientation.transposed_runs and last - first),
            row_scales=self.row_scales[start:stop],
            thresholds=self.thresholds[:, start:stop],
            outlier_rows=self.outlier_rows[kept] - np.float32(start),
            outliers=self.outliers[kept],
        )

    def to(self, format: WeightFormat, column_scaled: bool = False) -> Matrix:
        return self if format is GRADED else super().to(format, column_scaled)

    def threshold_scales(self, normed: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """The probe: for each token, the factor on its thresholds, from its block's input after and before the norm.

        It predicts the logarithm of how much the token's errors matter, and thresholds go with one over the root.
        """
        weights, (of_size, constant, lowest, highest) = self.probe[:-PROBE_EXTRAS], self.probe[-PROBE_EXTRAS:]
        logs = normed @ weights + of_size * np.log(np.square(residual).mean(axis=-1) + PROBE_EPS) + constant
        return np.exp(-np.minimum(np.maximum(logs, lowest), highest) / 2)


_ARRAYS = ("row_scales", "column_scales", "thresholds", "probe", "outlier_rows", "outliers")


class GradedStorage(NamedTuple):
    """A `Storage` for a graded matrix."""

    format: WeightFormat
    orientation: Orientation
    shape: tuple[int, ...]
    column_scaled: bool
    runs: int
    outliers: int
    d_model: int

    def array_types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        (rows, columns), floats = self.shape, np.dtype(np.float32)
        return {
            "": (GRADED.dtype, (DEPTHS, rows, GRADED.width(columns))),
            ".row_scales": (floats, (rows,)),
            ".column_scales": (floats, (self.runs, columns)),
            ".thresholds": (floats, (DEPTHS, rows)),
            ".probe": (floats, (self.d_model + PROBE_EXTRAS,)),
            ".outlier_rows": (floats, (self.outliers,)),
            ".outliers": (np.dtype(np.uint16), (self.outliers, columns)),
        }

    def assemble(self, read: Callable[[str], np.ndarray]) -> GradedWeights:
        arrays = {name: read(f".{name}") for name in _ARRAYS}
        return GradedWeights(GRADED, read(""), self.shape[1], orientation=self.orientation, **arrays)


def quantise_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (`DEPTHS`, rows, bytes) planes of some float32 rows, and their scales."""
    rotated = rotate(values)
    scales = (np.sqrt(sum_products(rotated, rotated, axis=1) / rotated.shape[1]) / _DEVIATION).astype(np.float32)
    if not np.isfinite(scales).all():
        raise CastrefError("weights that hold NaN or infinity cannot be stored as graded")
    rotated *= 4 / np.where(scales > 0, scales, np.float32(1))[:, None]
    rotated += 256
    halves = rotated.clip(0, 511, out=rotated).astype(np.intp)
    return _pack(beside(values, _nearest_codes()).take(halves)), scales


def levels_of(planes: np.ndarray) -> np.ndarray:
    """The whole numbers of `LEVELS` that the first so many planes give."""
    return beside(planes, LEVELS[len(planes) - 1].astype(np.int8)).take(_unpack(planes).astype(np.intp))


@functools.cache
def rotation_factors(columns: int, largest: int = 1 << 30) -> tuple[np.ndarray, int]:
    """The rotation of a row, filled up to whole blocks, is the Kronecker product of two symmetric matrices.

    The second is the Hadamard matrix of the largest power of two that divides the row, whose size is returned. The
    first is the Hartley matrix of the odd factor that is left, scaled so that the product is its own inverse. It also
    takes what the second has beyond a size of ``largest``.
    """
    size = round_up(columns, BLOCK)
    odd, power = size // (size & -size), min(size & -size, largest)
    angles = 2 * np.pi * np.outer(np.arange(odd), np.arange(odd)) / odd
    hartley = ((np.cos(angles) + np.sin(angles)) / np.sqrt(size)).astype(np.float32)
    return np.kron(hartley, _hadamard(size // odd // power)), power


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    return 1 - 2 * (np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) & 1).astype(np.float32)


def rotate(rows: np.ndarray) -> np.ndarray:
    """(..., columns) floats, filled up with zeros to whole blocks and rotated."""
    if missing := -rows.shape[-1] % BLOCK:
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)])
    across, within = beside(rows, rotation_factors(rows.shape[-1], BLOCK)[0]), beside(rows, _hadamard(BLOCK))
    return (across @ (rows.reshape(-1, BLOCK) @ within).reshape(-1, len(across), BLOCK)).reshape(rows.shape)


def depths_of(entries: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many of its (..., `DEPTHS`, n) thresholds each of (..., n) magnitudes is above. NaN is above all."""
    return DEPTHS - (np.abs(entries)[..., None, :] <= thresholds).sum(axis=-2)


def round_factors(factors: np.ndarray, depths: np.ndarray, fused: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """What the CPU multiplies `levels` by: (..., n) whole numbers, and a (..., 1) scale for each token.

    ``factors`` are the float32 entries times their row scales, with 0 for the outliers that are read in bf16.
    """
    factors = np.where(depths > 0, factors * np.array([0, *LEVEL_UNITS], np.float32)[depths], np.float32(0))
    sizes, deep = np.abs(factors), depths == DEPTHS
    small, large = (np.where(chosen, sizes, np.float32(0)).max(axis=-1, keepdims=True) for chosen in (~deep, deep))
    scale = np.maximum(small * np.float32(1 / SMALL_FACTOR), large * np.float32(1 / LARGE_FACTOR))
    return _whole(factors, scale, fused)


def round_input(rotated: np.ndarray, fused: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The same for the float32 input of `up`, once it is multiplied by the column scales and rotated."""
    return _whole(rotated, np.abs(rotated).max(axis=-1, keepdims=True) * np.float32(1 / INPUT_LEVELS), fused)


def round_blocks(values: np.ndarray, fused: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The same for a prompt's (T, n) factors or inputs of `up`: (T, blocks, `BLOCK`) bytes, and a scale for each block.

    Half of a block's products add up in 16 bits: the first two of every four, or the others. So a scale is raised until
    neither half's magnitudes total more than `HALF_BLOCK_TOTAL`.
    """
    blocks = np.pad(values, [(0, 0), (0, -values.shape[1] % BLOCK)]).reshape(len(values), -1, BLOCK)
    sizes, scale = _whole(np.abs(blocks), np.abs(blocks).max(axis=-1, keepdims=True) * np.float32(1 / 127), fused)
    totals = sizes.reshape(*sizes.shape[:2], -1, 2, 2).sum(axis=(2, 4)).max(axis=-1, keepdims=True) + BLOCK / 4
    return _whole(blocks, scale * np.maximum(np.float32(totals) * np.float32(1 / HALF_BLOCK_TOTAL), 1), fused)


def _whole(values: np.ndarray, scale: np.ndarray, fused: bool) -> tuple[np.ndarray, np.ndarray]:
    """``fused`` is whether the processor has a multiply-add that rounds once."""
    scale = np.maximum(scale, np.float32(1e-30))
    products = values.astype(np.float64 if fused else np.float32) * (np.float32(1) / scale)
    return np.rint(products).astype(np.float64), scale


@functools.cache
def _nearest_codes() -> np.ndarray:
    """The 6-bit code for each half of a unit of the finest levels, from -128 up. No cell's edge lies inside one."""
    halves = np.arange(-256, 256) + 0.5
    return np.abs(halves[:, None] - 2 * LEVELS[-1]).argmin(axis=1).astype(np.uint8)


# Column 16 k + b of a block is field k, the bits 2 k and 2 k + 1, of its byte b. The second plane has fields 0 and 1
# swapped, and 2 and 3, so that masks alone put a column's first two fields side by side in a nibble.
_SHIFTS = ((0, 2, 4, 6), (2, 0, 6, 4), (0, 2, 4, 6))


def _pack(codes: np.ndarray) -> np.ndarray:
    """(`DEPTHS`, rows, bytes) planes from (rows, columns) codes. The first plane has their highest bits."""
    xp = module_of(codes)
    fields = xp.ascontiguousarray(codes.reshape(len(codes), -1, 4, 16).transpose(2, 0, 1, 3)).reshape(4, len(codes), -1)
    planes = xp.zeros((DEPTHS, *fields.shape[1:]), np.uint8)
    for depth, (plane, shifts) in enumerate(zip(planes, _SHIFTS, strict=True)):
        for own, shift in zip(fields, shifts, strict=True):
            plane |= (own >> 4 - 2 * depth & 3) * np.uint8(1 << shift)
    return planes


def _unpack(planes: np.ndarray) -> np.ndarray:
    """The codes that the first so many planes give, which have 2 bits for each."""
    rows, fields = planes.shape[1], module_of(planes).zeros((4, *planes.shape[1:]), np.uint8)
    for plane, shifts in zip(planes, _SHIFTS, strict=False):
        for own, shift in zip(fields, shifts, strict=True):
            own *= 4
            own |= plane >> shift & 3
    return fields.reshape(4, rows, planes.shape[2] // 16, 16).transpose(1, 2, 0, 3).reshape(rows, 4 * planes.shape[2])
