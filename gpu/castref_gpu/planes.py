"""Graded matrices on the device, and how blocks share them; see kernels/depths.cuh and kernels/planes.cuh."""

import functools
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP, Matrix
from castref_engine.checkpoint.graded import PROBE_EXTRAS, GradedWeights
from castref_engine.checkpoint.plane import PLANE
from castref_engine.memory import ceil_div, round_up
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime

STRIP_COLUMNS, STRIP_BYTES, _PIECE_BYTES = 512, 128, 16
_ABSENT = dict.fromkeys(["by_row", "probe", "outlier_of_row", "outlier_rows", "outliers"]) | {"outlier_count": 0}
_MOST_STRIPS = 8  # of a block of a GEMV
# In the time of one strip of a row: to start a block, to rotate and send one strip, and to read one more partial sum.
_START_COST, _STRIP_COST, _PARTIAL_COST = 400, 20, 2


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
        data = runtime.xp.zeros((depths, ceil_div(width, STRIP_BYTES), rows, STRIP_BYTES // 8), np.uint64)
        for strip, start in enumerate(range(0, width // 8, STRIP_BYTES // 8)):
            part = stored[..., start : start + STRIP_BYTES // 8]
            data[:, strip, :, : part.shape[-1]] = part
        strides = {"row_stride": STRIP_BYTES, "strip_stride": rows * STRIP_BYTES}
    else:
        data, strides = stored, {"row_stride": width, "strip_stride": STRIP_BYTES}
    strides["plane_stride"] = data[0].nbytes
    return _ABSENT | {
        "planes": {"data": data, **{name: stride // _PIECE_BYTES for name, stride in strides.items()}},
        "rotation": {"size": size, "odd": size // (size & -size), "unit": size**-0.5},
        "rows": rows // runs,
        "columns": columns,
        "column_scales": runtime.xp.array(np.pad(np.float32(column_scales), ((0, 0), (0, size - columns)))),
    }


def strips_of(matrix: Fields) -> int:
    return ceil_div(matrix["rotation"]["size"], STRIP_COLUMNS)


class GemvShape(NamedTuple):
    """How a job's blocks share an input-major matrix."""

    block_rows: int
    block_strips: int
    row_blocks: int
    column_blocks: int


@functools.cache
def gemv_shape(rows: int, strips: int, threads: int, wave: int, tokens: int) -> GemvShape:
    """The quickest for a wave of blocks. The bits depend on a block's rows, so a batch may change only its strips."""

    def cost(shape: GemvShape, tokens: int) -> int:
        of_block = _START_COST + shape.block_strips * (shape.block_rows + _STRIP_COST)
        waves = ceil_div(tokens * shape.row_blocks * shape.column_blocks, wave)
        return waves * of_block + shape.row_blocks * _PARTIAL_COST

    def shape(block_rows: int, block_strips: int) -> GemvShape:
        block_rows = min(round_up(max(block_rows, threads // 16), 4), 2 * threads)
        return GemvShape(block_rows, block_strips, ceil_div(rows, block_rows), ceil_div(strips, block_strips))

    widths = range(1, min(strips, _MOST_STRIPS) + 1)
    shapes = (
        shape(ceil_div(rows, max(waves * wave // ceil_div(strips, own), 1)), own)
        for own in widths
        for waves in (1, 2, 3)
    )
    alone = min(shapes, key=lambda each: cost(each, 1))
    return min((shape(alone.block_rows, own) for own in widths), key=lambda each: cost(each, tokens))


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
