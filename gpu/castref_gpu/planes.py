"""Graded matrices on the device, and how blocks share them; see kernels/depths.cuh and kernels/planes.cuh."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP, Matrix
from castref_engine.checkpoint.graded import BLOCK, PROBE_EXTRAS, GradedWeights, rotation_factors
from castref_engine.checkpoint.plane import PLANE
from castref_engine.memory import round_up
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime

STRIP_COLUMNS, STRIP_BYTES, _PIECE_BYTES = 512, 128, 16
_ABSENT = dict.fromkeys(["by_row", "probe", "outlier_of_row", "outlier_rows", "outliers"]) | {"outlier_count": 0}
_GATHERED_TOGETHER = 6  # partial sums that a thread of `PartSums` has in flight
# In the time of one strip of a row: to start a block, to rotate and send one strip, and to read one more partial sum.
_START_COST, _STRIP_COST, _PARTIAL_COST = 400, 20, 2


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def upload_graded(runtime: Runtime, matrix: GradedWeights, gain: np.ndarray | None) -> Fields:
    """The struct ``Graded``. ``gain`` is that of the RMSNorm before the matrix's block, if it has one."""
    (all_rows, _), scales = matrix.shape, matrix.scales_by_run
    weights, extras = np.split(matrix.probe, [-PROBE_EXTRAS])
    if gain is not None:
        weights, scales = weights * gain, scales if matrix.input_major else scales * gain
    probe = np.concatenate([extras, weights, np.zeros(-len(weights) % GROUP)])
    arrays = {"by_row": np.vstack([matrix.thresholds, matrix.row_scales]).T, "probe": probe}
    arrays = {name: each.astype(np.float32) for name, each in arrays.items()}
    if count := len(outlier_rows := matrix.outlier_rows.astype(np.int32)):
        arrays |= {"outlier_rows": outlier_rows, "outliers": matrix.outliers}
        arrays["outlier_of_row"] = np.zeros(all_rows, np.uint8)
        arrays["outlier_of_row"][outlier_rows] = np.arange(1, count + 1)
    fields = _planes(runtime, matrix.data, scales, by_strip=matrix.orientation.transposed_runs > 0)
    fields |= {name: runtime.xp.array(np.ascontiguousarray(each)) for name, each in arrays.items()}
    return fields | {"outlier_count": count}


def upload_plane(runtime: Runtime, matrix: Matrix, gain: np.ndarray | None) -> tuple[Fields, Array]:
    """A low-bit head as a ``Graded`` of one plane, and its rows' scales."""
    assert matrix.column_scales is not None
    plane, row_scales = PLANE.split(matrix.data)
    scales = matrix.column_scales * (1 if gain is None else gain)
    return _planes(runtime, plane[None], scales[None], by_strip=False), runtime.xp.array(row_scales)


def _planes(runtime: Runtime, planes: np.ndarray, column_scales: np.ndarray, by_strip: bool) -> dict:
    """Blocks that take one strip of many rows find those together. Others take whole rows."""
    (depths, rows, width), (runs, columns), size = planes.shape, column_scales.shape, 4 * planes.shape[2]
    stored = runtime.xp.array(np.ascontiguousarray(planes).view(np.uint64))
    if by_strip:
        data = runtime.xp.zeros((depths, _ceil(width, STRIP_BYTES), rows, STRIP_BYTES // 8), np.uint64)
        for strip, start in enumerate(range(0, width // 8, STRIP_BYTES // 8)):
            part = stored[..., start : start + STRIP_BYTES // 8]
            data[:, strip, :, : part.shape[-1]] = part
        strides = {"row_stride": STRIP_BYTES, "strip_stride": rows * STRIP_BYTES}
    else:
        data, strides = stored, {"row_stride": width, "strip_stride": STRIP_BYTES}
    strides["plane_stride"] = data[0].nbytes
    return _ABSENT | {
        "planes": {"data": data, **{name: stride // _PIECE_BYTES for name, stride in strides.items()}},
        "rotation": {"size": size, "odd": size // (size & -size)},
        "rows": rows // runs,
        "columns": columns,
        "column_scales": runtime.xp.array(np.pad(np.float32(column_scales), ((0, 0), (0, size - columns)))),
    }


def strips_of(matrix: Fields) -> int:
    return _ceil(matrix["rotation"]["size"], STRIP_COLUMNS)


class GemvShape(NamedTuple):
    """How a job's blocks share an input-major matrix."""

    block_rows: int
    block_strips: int
    row_blocks: int
    column_blocks: int


@functools.cache
def gemv_shape(rows: int, strips: int, threads: int, wave: int) -> GemvShape:
    """The quickest for a wave of blocks. A block has at most as many columns as its threads rotate at once."""
    costs = {}
    for block_strips in range(1, min(strips, threads // 32) + 1):
        column_blocks = _ceil(strips, block_strips)
        for waves in (1, 2, 3):
            block_rows = _ceil(rows, max(waves * wave // column_blocks, 1))
            block_rows = min(round_up(max(block_rows, threads // 16), 4), 2 * threads)
            shape = GemvShape(block_rows, block_strips, _ceil(rows, block_rows), column_blocks)
            of_block = _START_COST + block_strips * (block_rows + _STRIP_COST)
            costs[shape] = _ceil(shape.row_blocks * column_blocks, wave) * of_block + shape.row_blocks * _PARTIAL_COST
    return min(costs, key=costs.__getitem__)


@dataclass(frozen=True)
class PartSums:
    """As `PartSums` of rotation.cuh."""

    partials: Array
    count: int
    columns: int
    parts: int
    weights: Array
    block_results: int
    quads: int
    shares: int

    @classmethod
    def shared_out(
        cls, constant: Callable, partials: Array, rotated_part: int, threads: int, wave: int, multiple: int
    ) -> "PartSums":
        """For (..., count, columns) sums whose rotation is done within runs of ``rotated_part`` columns.

        ``constant`` is `Pass.constant`. A block has a ``multiple`` of so many results.
        """
        (count, columns), whole_quads = partials.shape[-2:], 1 << wave.bit_length() - 1
        parts = columns // rotated_part
        blocks = whole_quads if whole_quads >= 0.9 * wave else wave  # a power of two cuts no quad of places in three
        blocks *= _ceil(columns, blocks * threads)
        results, span = round_up(_ceil(columns, blocks), multiple), 4 * parts
        spans = max(_ceil(start + results, span) - start // span for start in range(0, columns, results))
        quads = _power_of_two(spans * parts)
        shares = max(min(_power_of_two(_ceil(count, _GATHERED_TOGETHER)), threads // quads), _ceil(32, quads))
        weights = constant(_term_weights, parts, quads * shares // max(quads, 32))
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


def strip_part(matrix: Fields) -> int:
    """The columns that a block of a GEMV rotates together."""
    rotation = matrix["rotation"]
    return min(rotation["size"] // rotation["odd"], STRIP_COLUMNS)


def row_bytes(columns: int) -> int:
    """Of a spread row in shared memory."""
    return 4 * (columns + columns // 8)


def lists_bytes(rows: int) -> int:
    return 16 + 40 * round_up(rows, 16)


def dots_bytes(matrix: Fields, rows: int) -> int:
    """For products with whole rows: a spread row, each strip's dots, and the Hartley table."""
    by_strip = row_bytes(STRIP_COLUMNS) + 4 * round_up(rows, 16)
    return strips_of(matrix) * by_strip + 4 * round_up(matrix["rotation"]["odd"], 4)
