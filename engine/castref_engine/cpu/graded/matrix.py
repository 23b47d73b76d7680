"""A graded matrix as the kernels read it, and its rotation."""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import DEPTHS, GradedWeights, rotation_factors
from castref_engine.cpu.graded.vectors import MIXED_PARTS, mix_parts
from castref_engine.cpu.kernels.elementwise import hadamard_across_vectors, hadamard_in_vectors
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Rows, helper, padded
from castref_engine.cpu.simd.target import HOST
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

STRIP = 4 * CACHE_LINE  # columns that a line of a plane holds
_LANES = HOST.lanes


def on_cache_lines(planes: np.ndarray) -> np.ndarray:
    """The planes, or if their rows do not start on cache lines, a copy with rows that are filled up to whole ones."""
    if not any(offset % CACHE_LINE for offset in (planes.ctypes.data, *planes.strides[:-1])):
        return planes
    padded_planes = aligned_zeros((*planes.shape[:-1], round_up(planes.shape[-1], CACHE_LINE)), np.uint8)
    padded_planes[..., : planes.shape[-1]] = planes
    return padded_planes


def room_for(columns: int) -> int:
    """The room that a sum or a rotation of so many columns takes."""
    return round_up(columns, MIXED_PARTS * STRIP)


class Rotation(NamedTuple):
    """A Hadamard transform of each part of a row, and then a matrix that mixes the parts. Threads can share both."""

    matrix: np.ndarray  # (parts, parts), with rows of zeros up to a multiple of `MIXED_PARTS`
    parts: int
    part_size: int  # which divides a strip
    size: int

    @classmethod
    def of(cls, columns: int) -> "Rotation":
        matrix, part_size = rotation_factors(columns, STRIP)
        parts = len(matrix)
        return cls(np.pad(matrix, [(0, -parts % MIXED_PARTS), (0, 0)]), parts, part_size, parts * part_size)


@helper
def transform_parts(rotation: Rotation, values: np.ndarray, count: int) -> None:
    """The first half of a rotation, in place, for whole parts."""
    span = _LANES
    hadamard_in_vectors(values, count)
    while span < rotation.part_size:
        hadamard_across_vectors(values, count, span)
        span *= 2


@helper
def mix_from(rotation: Rotation, transformed: np.ndarray, first: int, out: np.ndarray) -> None:
    """The second half, for the `MIXED_PARTS` parts from ``first``."""
    mix_parts(transformed, at(rotation.matrix, first * rotation.parts), rotation.parts, rotation.part_size, out)


@helper
def rotate_input(rotation: Rotation, x: np.ndarray, scales: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    """The input of an output-major matrix, times its column scales and rotated. Both are padded with zeros."""
    for column in range(rotation.size):
        work[column] = x[column] * scales[column]
    transform_parts(rotation, work, rotation.size)
    for first in range(0, rotation.parts, MIXED_PARTS):
        mix_from(rotation, work, first, at(out, first * rotation.part_size))


class Planes(NamedTuple):
    """One run of a `GradedWeights`: a whole matrix, or an expert's."""

    data: np.ndarray  # which keeps the planes alive
    address: int  # of the run's first row in the first plane
    stride: int  # of rows, which start on cache lines
    apart: int  # the bytes from a row in one plane to the same row in the next
    size: int  # the bytes of a row in a plane, as the file has it
    rows: int
    columns: int
    row_scales: np.ndarray
    thresholds: Rows  # (DEPTHS, rows)
    column_scales: np.ndarray
    rotation: Rotation
    outliers: int
    outlier_rows: np.ndarray
    outlier_weights: np.ndarray  # (outliers, columns) bf16

    @classmethod
    def of(cls, matrix: GradedWeights) -> list["Planes"]:
        """Each run of the matrix."""
        data, (rows, columns), size = on_cache_lines(matrix.data), matrix.shape, matrix.data.shape[2]
        rotation, height, runs = Rotation.of(columns), rows // matrix.runs, []
        for first, column_scales in zip(range(0, rows, height), matrix.scales_by_run, strict=True):
            own, listed = slice(first, first + height), (matrix.outlier_rows - first) // height == 0
            thresholds = Rows.zeros(DEPTHS, height)
            thresholds.data[:, :height] = matrix.thresholds[:, own]
            layout = (data, data[0, first:].ctypes.data, data.strides[1], data.strides[0], size, height, columns)
            scales = (padded(matrix.row_scales[own]), thresholds, padded(column_scales))
            outlier_rows = (matrix.outlier_rows[listed] - first).astype(np.int64)
            runs.append(cls(*layout, *scales, rotation, len(outlier_rows), outlier_rows, matrix.outliers[listed]))
        return runs
