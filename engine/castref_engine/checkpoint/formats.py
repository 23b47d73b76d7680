"""How a matrix is stored. These NumPy versions define each format; the kernels are tested against them.

They take CuPy's arrays too, and then work on the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from castref_engine.arrays import beside, module_of, on_host, row_pieces, sum_products, zeros_beside
from castref_engine.errors import CastrefError, check_choice
from castref_engine.memory import aligned_zeros, round_up
from castref_engine.tensors import OUTPUT_MAJOR, Orientation

GROUP = 32  # consecutive weights of a row that share a scale
ROW_BLOCK = 32  # consecutive rows whose factors the CPU rounds together, in an input-major integer GEMV
# The column of its group that each bit of a word of fifth bits belongs to. Byte b of that word goes with byte b of
# each of the group's four words of low bits, so that one shift and one mask put four bits in their places.
FIFTH_BIT_COLUMNS = [8 * word + 2 * byte + half for byte in range(4) for word in range(4) for half in range(2)]
IMPORTANCE_FLOOR = 0.4  # of a group's mean square: how much the error of even a zero weight counts
CACHED_VALUES = 1 << 15  # the scale search makes many passes, so it works on pieces that stay in the cache
_BLOCK_VALUES = 1 << 22  # the most that a conversion holds as float32
COLUMN_SCALES = ".column_scales"  # in a file, it follows a matrix's name to give that of its column scales


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Floats as the bits of the nearest bf16, ties to even. ml_dtypes does this too, but is slow to import."""
    values = module_of(values).ascontiguousarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FC0
    return rounded


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, np.uint32(16), dtype=np.uint32).view(np.float32)


def as_float32(stored: np.ndarray) -> np.ndarray:
    """Floats of any width. Throughout castref, a uint16 array holds bf16."""
    return from_bf16(stored) if stored.dtype == np.uint16 else stored.astype(np.float32)


class WeightFormat(ABC):
    """Stores each row of a matrix on its own, so that a kernel can read or skip it whole."""

    name: str
    dtype: np.dtype  # of the stored array
    bits: int  # of one weight, without scales
    quantised = False

    def row_bytes(self, columns: int) -> int:
        return self.width(columns) * self.dtype.itemsize

    def takes_column_scales(self, orientation: Orientation) -> bool:
        """Whether such a matrix of a model with activation sparsity has `Matrix.column_scales`."""
        return False

    def take_columns(self, stored: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The stored rows of some columns, with the same weights. ``start`` is a multiple of `GROUP`."""
        return stored[:, start:stop]

    @abstractmethod
    def width(self, columns: int) -> int:
        """The stored elements of one row."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        """(rows, columns) floats to (rows, width) stored elements."""
        raise CastrefError(f"{self.name} weights need calibration; make them with `castref cast`")

    def decode(self, stored: np.ndarray, columns: int) -> np.ndarray:
        """The float32 weights that the stored rows stand for."""
        raise TypeError(f"{self.name} rows stand for no weights without the rest of their matrix")

    def round_activations(self, x: np.ndarray) -> np.ndarray:
        """The float32 values that the CPU kernels use for ``x`` in a dot product with a stored row."""
        raise TypeError(f"{self.name} activations are rounded as their matrix says")


class FloatFormat(WeightFormat):
    def __init__(self, name: str, dtype: type) -> None:
        self.name, self.dtype, self.bits = name, np.dtype(dtype), 8 * np.dtype(dtype).itemsize

    def width(self, columns: int) -> int:
        return columns

    def encode(self, values: np.ndarray) -> np.ndarray:
        return to_bf16(values) if self.dtype == np.uint16 else module_of(values).ascontiguousarray(values, self.dtype)

    def decode(self, stored: np.ndarray, columns: int) -> np.ndarray:
        return as_float32(stored[:, :columns])

    def round_activations(self, x: np.ndarray) -> np.ndarray:
        """For bf16 this holds only on a processor with bf16 products, where it goes for ``down`` as well."""
        return as_float32(self.encode(x))


class GroupedFormat(WeightFormat):
    """A row is one bf16 scale per group, then unsigned codes: ``weight = (code - zero) * scale``.

    Codes of 8 bits take a byte. Otherwise their low four bits go two to a byte, the even column first. Fifth bits
    follow those of the whole row, as a 32-bit word for each group; see `FIFTH_BIT_COLUMNS`. The last group is filled
    with zero weights.
    """

    dtype = np.dtype(np.uint8)
    quantised = True

    def __init__(self, bits: int, activation_levels: int, extremes: tuple[float, ...]) -> None:
        self.name, self.bits, self.zero = f"int{bits}", bits, 1 << (bits - 1)
        # Activations share a scale as far as one 32-bit word of codes reaches.
        self.activation_group, self.activation_levels = 4 if bits == 8 else 8, activation_levels
        self.extremes = extremes  # the levels that the quantiser tries for a group's largest weight
        # A group's bytes in each section of a row: scales, codes and any fifth bits.
        self.section_bytes = (2, GROUP // 2, GROUP // 8) if bits == 5 else (2, GROUP * bits // 8)

    def width(self, columns: int) -> int:
        return round_up(columns, GROUP) // GROUP * sum(self.section_bytes)

    def takes_column_scales(self, orientation: Orientation) -> bool:
        return self.bits < 8 and orientation.input_major

    def encode(self, values: np.ndarray) -> np.ndarray:
        (rows, columns), xp = values.shape, module_of(values)
        stored = xp.empty((rows, self.width(columns)), np.uint8)
        for part in row_pieces(xp, rows, columns, CACHED_VALUES):
            block = values[part]
            # One group to a column, so that every reduction is a sum of whole rows.
            groups = xp.ascontiguousarray(grouped(block, GROUP).reshape(-1, GROUP).T)
            scales = self._uncalibrated_scales(groups)
            codes = (self.levels(groups, from_bf16(scales)) + self.zero).astype(np.uint8)
            stored[part] = self.pack(scales.reshape(len(block), -1), codes.T.reshape(len(block), -1))
        return stored

    def decode(self, stored: np.ndarray, columns: int) -> np.ndarray:
        scales = self.scales(stored)
        levels = self.codes(stored).reshape(*scales.shape, GROUP).astype(np.float32) - self.zero
        return (levels * from_bf16(scales)[..., None]).reshape(len(stored), -1)[:, :columns]

    def pack(self, scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Stored rows from (rows, groups) bf16 scales and (rows, groups * GROUP) codes, one to a byte."""
        parts = [codes if self.bits == 8 else codes[:, 0::2] & 15 | codes[:, 1::2] << 4]
        if self.bits == 5:
            bits = codes.reshape(len(codes), -1, GROUP)[..., FIFTH_BIT_COLUMNS] >> 4
            parts.append(np.packbits(bits.ravel(), bitorder="little").reshape(len(codes), codes.shape[1] // 8))
        return np.concatenate([scales.view(np.uint8), *parts], axis=1)

    def sections(self, stored: np.ndarray) -> list[np.ndarray]:
        """The stored rows' sections, each as a view of (rows, groups * `section_bytes`) bytes."""
        groups = stored.shape[1] // sum(self.section_bytes)
        return np.split(stored, (groups * np.cumsum(self.section_bytes[:-1])).tolist(), axis=1)

    def scales(self, stored: np.ndarray) -> np.ndarray:
        """The scales that `pack` was given."""
        return self.sections(stored)[0].view(np.uint16)

    def codes(self, stored: np.ndarray) -> np.ndarray:
        """The codes that `pack` was given."""
        _, codes, *fifths = self.sections(stored)
        if self.bits < 8:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(stored), -1)
        if fifths:
            bits = np.unpackbits(fifths[0].ravel(), bitorder="little").reshape(len(stored), -1, GROUP)
            codes |= bits[..., np.argsort(FIFTH_BIT_COLUMNS).tolist()].reshape(codes.shape) << 4
        return codes

    def take_columns(self, stored: np.ndarray, start: int, stop: int) -> np.ndarray:
        first, last = start // GROUP, round_up(stop, GROUP) // GROUP
        sections = zip(self.sections(stored), self.section_bytes, strict=True)
        return np.concatenate([section[:, first * size : last * size] for section, size in sections], axis=1)

    def levels(self, values: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The nearest codes less their zero, as floats."""
        levels = values / np.where(scales == 0, np.float32(np.inf), scales)
        return np.rint(levels, out=levels).clip(-self.zero, self.zero - 1, out=levels)

    def check_finite(self, weights: np.ndarray) -> None:
        if not np.isfinite(weights).all():
            raise CastrefError(f"weights that hold NaN or infinity cannot be stored as {self.name}")

    def search_scales(
        self, groups: np.ndarray, peaks: np.ndarray, cost: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Each group's bf16 scale: of those that put its peak at one of `extremes`, the one that costs least.

        ``peaks`` are the weights of the largest magnitude, with a group's axis kept, and the result has their shape.
        ``cost`` reduces that axis of (candidates, *groups.shape) quantisation errors.
        """
        self.check_finite(peaks)
        # The levels reach further below zero than above, so the peak goes to that side.
        candidates = to_bf16(peaks / -module_of(peaks).array(self.extremes, np.float32).reshape(-1, *[1] * peaks.ndim))
        if len(candidates) == 1:
            return candidates[0]
        scales = from_bf16(candidates)
        errors = self.levels(groups, scales)
        errors *= scales
        errors -= groups
        return np.take_along_axis(candidates, cost(errors).argmin(axis=0).reshape(1, *peaks.shape), axis=0)[0]

    def _uncalibrated_scales(self, groups: np.ndarray) -> np.ndarray:
        """The scales of (GROUP, groups) weights, with no knowledge of the inputs.

        A weight's squared error counts for more the larger the weight is. Plain squared error would clip the large
        weights, which matter most.
        """
        high, low = groups.max(axis=0, keepdims=True), groups.min(axis=0, keepdims=True)
        peaks = np.where(high > -low, high, low)

        def cost(errors: np.ndarray) -> np.ndarray:
            squares = np.square(groups / np.where(peaks == 0, np.float32(1), peaks))
            importance = squares + np.float32(IMPORTANCE_FLOOR) * squares.mean(axis=0)
            return np.stack([sum_products(each, each, importance, axis=0) for each in errors])

        return self.search_scales(groups, peaks, cost)

    def round_activations(self, x: np.ndarray) -> np.ndarray:
        groups = grouped(x, self.activation_group)
        largest = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), np.float32(1e-30))
        scale = largest / np.float32(self.activation_levels)
        return (np.rint(groups / scale) * scale).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]

    def round_factors(self, x: np.ndarray, scales: np.ndarray, fused: bool = True) -> np.ndarray:
        """What the CPU kernels multiply int4 or int5 levels by, in a sum of rows with the factors ``x``.

        For (..., rows) factors and (rows, groups) float scales, it gives (..., rows, groups) products. Those of a group
        and a block of `ROW_BLOCK` rows are rounded to bytes that share a scale. A zero factor ignores its scales.
        """
        x = np.asarray(x, np.float32)[..., None]
        blocks = grouped(np.where(x == 0, x, x * scales).swapaxes(-1, -2), ROW_BLOCK)  # (..., groups, blocks, rows)
        peak = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), np.float32(1e-30))
        # A processor with a fused multiply-add rounds the exact product.
        levels = np.rint(blocks.astype(np.float64 if fused else np.float32) * (np.float32(127) / peak))
        rounded = levels.astype(np.float32) * (peak * np.float32(1 / 127))
        return rounded.reshape(*blocks.shape[:-2], -1)[..., : len(scales)].swapaxes(-1, -2)


class GradedFormat(WeightFormat):
    """Three planes of 2 bits, which `graded.GradedWeights` holds. A row's `width` is that of one plane."""

    name, dtype, bits, quantised = "graded", np.dtype(np.uint8), 6, True

    def width(self, columns: int) -> int:
        return round_up(columns, 64) // 4


def grouped(values: np.ndarray, size: int) -> np.ndarray:
    """(..., columns) as float32 (..., groups, size), filled up with zeros."""
    if missing := -values.shape[-1] % size:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)])
    return values.astype(np.float32, copy=False).reshape(*values.shape[:-1], -1, size)


F32 = FloatFormat("f32", np.float32)
BF16 = FloatFormat("bf16", np.uint16)
# x86 without VNNI adds pairs of byte products in 16 bits, which 255 * 63 * 2 just fits.
INT8 = GroupedFormat(8, activation_levels=63, extremes=(127.0,))
INT5 = GroupedFormat(5, activation_levels=127, extremes=(16.0, 15.0, 15.5, 14.5, 16.5, 17.0))
INT4 = GroupedFormat(4, activation_levels=127, extremes=(8.0, 7.0, 7.5, 7.75, 8.25, 8.5))
GRADED = GradedFormat()

# Those that any matrix can be converted to. A graded one needs thresholds, which only a cast can give it.
FORMATS: dict[str, WeightFormat] = {format.name: format for format in (F32, BF16, INT8, INT5, INT4)}


def weight_format(name: str) -> WeightFormat:
    check_choice("dtype", name, [*FORMATS, GRADED.name])
    return FORMATS.get(name, GRADED)


def choose_column_scales(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Each column's root mean square, once every row is divided by its own. ``blocks`` are runs of a matrix's rows.

    In an input-major matrix, a group spans outputs of very different sizes, and the small ones would get few levels.
    """
    sums, rows = [], 0
    with np.errstate(invalid="ignore"):  # the encoder refuses weights that are not finite
        for block in blocks:
            squares = np.square(block, dtype=np.float64)
            by_row = squares.mean(axis=1)
            sums.append(on_host(1 / np.where(by_row > 0, by_row, 1) @ squares))
            rows += len(block)
    scales = np.sqrt(np.sum(sums, axis=0) / rows).astype(np.float32)
    return np.where(np.isfinite(scales) & (scales > 0), scales, np.float32(1))


class Storage(NamedTuple):
    """How one of a model's matrices is stored. `Checkpoint.storage` decides it."""

    format: WeightFormat
    orientation: Orientation
    shape: tuple[int, ...]  # as it is stored: (rows, columns)
    column_scaled: bool

    def array_types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """The dtype and the shape of each of `Matrix.arrays`."""
        rows, columns = self.shape
        scales = {COLUMN_SCALES: (np.dtype(np.float32), (columns,))} if self.column_scaled else {}
        return {"": (self.format.dtype, (rows, self.format.width(columns))), **scales}

    def assemble(self, read: Callable[[str], np.ndarray]) -> "Matrix":
        """The matrix whose `Matrix.arrays` are given by ``read``."""
        scales = read(COLUMN_SCALES) if self.column_scaled else None
        return Matrix(self.format, read(""), self.shape[1], scales, self.orientation)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix as it is stored. `shape`, rows and columns are the stored ones; `values` has the plain shape.

    `data` may be on a device, and what is made from it is then there too. Any other arrays stay on the host.
    """

    format: WeightFormat
    data: np.ndarray  # (rows, format.width(columns))
    columns: int
    column_scales: np.ndarray | None = None  # (columns,) float32 factors of the weights that the rows stand for
    orientation: Orientation = OUTPUT_MAJOR

    def __post_init__(self) -> None:
        if self.data.dtype != self.format.dtype or self.data.shape[1:] != (self.format.width(self.columns),):
            raise CastrefError(
                f"{self.data.dtype} {self.data.shape} is not {self.format.name} with {self.columns} columns"
            )

    @classmethod
    def encode(cls, values: np.ndarray, format: WeightFormat, orientation: Orientation = OUTPUT_MAJOR) -> "Matrix":
        """Store floats of the plain shape, without calibration or column scales."""
        stored = orientation.to_stored(values)
        return cls(format, format.encode(stored), stored.shape[1], None, orientation)

    @property
    def input_major(self) -> bool:
        return self.orientation.input_major

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.columns

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def row_bytes(self) -> int:
        """The size of a row in the file, which is what counts as read, however a device pads it."""
        return self.format.row_bytes(self.columns)

    def arrays(self) -> dict[str, np.ndarray]:
        """What a file holds of the matrix, by the endings of their names."""
        return {"": self.data} | ({} if self.column_scales is None else {COLUMN_SCALES: self.column_scales})

    def on(self, xp: Any) -> Self:
        """The matrix with its data in an array of that module, ``numpy`` or ``cupy``."""
        if xp is module_of(self.data):
            return self
        return replace(self, data=on_host(self.data) if xp is np else xp.asarray(self.data))

    def values(self) -> np.ndarray:
        """The weights as float32, in the plain shape."""
        return self.orientation.to_stored(self.decode())  # transposing runs is its own inverse, and this copy is quick

    def decode(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Some or all of the stored rows, as float32."""
        values = self.format.decode(self.data[rows], self.columns)
        return values if self.column_scales is None else values * beside(values, self.column_scales)

    def take(self, start: int, stop: int) -> "Matrix":
        """Some rows of the plain shape, with the same weights. They must be whole runs if several are transposed.

        A single transposed run is cut only between groups, so the result starts ``start % GROUP`` rows early.
        """
        if not (runs := self.orientation.transposed_runs):
            return replace(self, data=self.data[start:stop])
        if start % self.columns == stop % self.columns == 0:
            first, last, height = start // self.columns, stop // self.columns, len(self.data) // runs
            orientation = self.orientation._replace(transposed_runs=last - first)
            return replace(self, data=self.data[first * height : last * height], orientation=orientation)
        start, stop = start - start % GROUP, min(round_up(stop, GROUP), self.columns)
        scales = None if self.column_scales is None else self.column_scales[start:stop]
        data = self.format.take_columns(self.data, start, stop)
        return replace(self, data=data, columns=stop - start, column_scales=scales)

    def copy(self) -> "Matrix":
        """The matrix in memory of its own, which starts on a cache line."""
        data = aligned_zeros(self.data.shape, self.data.dtype)
        data[:] = self.data
        return replace(self, data=data)

    def to(self, format: WeightFormat, column_scaled: bool = False) -> "Matrix":
        """The matrix in a format, with or without column scales. Codes that can stay are not quantised again."""
        if format is self.format and column_scaled == (self.column_scales is not None):
            return self
        if format is self.format and column_scaled:
            return replace(self, column_scales=np.ones(self.columns, np.float32))
        scales = choose_column_scales(map(self.decode, self._blocks())) if column_scaled else None
        data = zeros_beside(self.data, (self.shape[0], format.width(self.columns)), format.dtype)
        for rows in self._blocks():
            data[rows] = format.encode(
                self.decode(rows) if scales is None else self.decode(rows) / beside(data, scales)
            )
        return Matrix(format, data, self.columns, scales, self.orientation)

    def widened(self, format: WeightFormat) -> "Matrix":
        """The matrix in a format of as many bits or more. Codes keep their levels and scales, so only bf16 rounds."""
        narrow = self.format
        if format is narrow:
            return self
        if not (isinstance(format, GroupedFormat) and isinstance(narrow, GroupedFormat)):
            return self.to(format)
        codes = narrow.codes(self.data) + np.uint8(format.zero - narrow.zero)
        return replace(self, format=format, data=format.pack(narrow.scales(self.data), codes))

    def _blocks(self) -> list[slice]:
        return row_pieces(module_of(self.data), *self.shape, _BLOCK_VALUES)
