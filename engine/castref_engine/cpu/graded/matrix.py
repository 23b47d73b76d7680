"""A graded matrix as the kernels read it, and its products with the rows of a range of entries, each at its depth."""

import functools
from typing import NamedTuple

import numpy as np
from numba import int64

from castref_engine.checkpoint.formats import as_float32
from castref_engine.checkpoint.graded import BLOCK, DEPTHS, GradedWeights, rotation_factors
from castref_engine.cpu.graded.planes import GROUP_ROWS, HIGH_BITS, add_rows, dot_rows, level_offsets
from castref_engine.cpu.graded.vectors import mix_parts
from castref_engine.cpu.kernels.elementwise import hadamard_across_vectors, hadamard_in_vectors
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import at, call, pointer_to
from castref_engine.cpu.runtime.records import Rows, helper, padded
from castref_engine.cpu.simd.target import HOST
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

STRIP = 4 * CACHE_LINE  # columns that a line of a plane holds; buffers of columns are padded to whole strips
SHALLOW_OFFSET, DEEP_OFFSET = level_offsets(HOST)
_LANES = HOST.lanes
_TALLEST_GROUP = max(GROUP_ROWS)
_AHEAD = 512  # bytes of a row that are prefetched


def on_cache_lines(planes: np.ndarray) -> np.ndarray:
    """The planes, or if their rows do not start on cache lines, a copy with rows that are filled up to whole ones."""
    if not any(offset % CACHE_LINE for offset in (planes.ctypes.data, *planes.strides[:2])):
        return planes
    padded_planes = aligned_zeros((*planes.shape[:2], round_up(planes.shape[2], CACHE_LINE)), np.uint8)
    padded_planes[..., : planes.shape[2]] = planes
    return padded_planes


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
    hartley: np.ndarray  # (parts, parts)
    parts: int
    part_size: int  # of the Hadamard transform
    outliers: int
    outlier_rows: np.ndarray
    outlier_weights: Rows

    @classmethod
    def of(cls, matrix: GradedWeights) -> list["Planes"]:
        """Each run of the matrix."""
        data, (rows, columns), size = on_cache_lines(matrix.data), matrix.shape, matrix.data.shape[2]
        (hartley, part_size), height, runs = rotation_factors(columns), rows // matrix.runs, []
        for first, column_scales in zip(range(0, rows, height), matrix.scales_by_run, strict=True):
            own, listed = slice(first, first + height), (matrix.outlier_rows - first) // height == 0
            thresholds, outliers = Rows.zeros(DEPTHS, height), Rows.zeros(int(listed.sum()), columns)
            thresholds.data[:, :height] = matrix.thresholds[:, own]
            outliers.data[:, :columns] = as_float32(matrix.outliers[listed])
            layout = (data, data[0, first:].ctypes.data, data.strides[1], data.strides[0], size, height, columns)
            scales = (padded(matrix.row_scales[own]), thresholds, padded(column_scales))
            outlier_rows = (matrix.outlier_rows[listed] - first).astype(np.int64)
            runs.append(
                cls(*layout, *scales, hartley, len(hartley), part_size, len(outlier_rows), outlier_rows, outliers)
            )
        return runs


class Lists(NamedTuple):
    """A thread's scratch for sorting entries by their depth into groups of rows."""

    by_depth: np.ndarray  # (DEPTHS + 1, room) int32 entries' numbers
    room: int
    counts: np.ndarray  # (DEPTHS + 1,)
    addresses: np.ndarray  # of the rows of one depth, group by group
    members: np.ndarray  # the entry that each of those belongs to
    values: np.ndarray  # int32 room for each one's factor, or for its dot product
    add_groups: np.ndarray  # the address of a function for each depth
    dot_groups: np.ndarray

    @classmethod
    def allocate(cls, rows: int) -> "Lists":
        room = 2 * rows + 4 * _TALLEST_GROUP  # a dense pass lists rows twice
        by_depth, counts = aligned_zeros((DEPTHS + 1, room), np.int32), aligned_zeros((CACHE_LINE // 8,), np.int64)
        groups = (aligned_zeros((room,), dtype) for dtype in (np.int64, np.int32, np.int32))
        return cls(by_depth, room, counts, *groups, *_group_kernels())  # type: ignore[call-arg]


@helper
def rotate(planes: Planes, values: np.ndarray, out: np.ndarray) -> None:
    """Rotate a row of whole blocks into ``out``. ``values`` is overwritten."""
    count, span = planes.parts * planes.part_size, _LANES
    hadamard_in_vectors(values, count)
    while span < planes.part_size:
        hadamard_across_vectors(values, count, span)
        span *= 2
    mix_parts(values, planes.hartley, planes.parts, planes.part_size, out)


@helper
def sum_rows(
    planes: Planes, entries: np.ndarray, first: int, stop: int, dense: bool, lists: Lists, sums: np.ndarray, high: int
) -> None:
    """Add the rows of entries, each ``4 * factor + depth``, to int32 sums. The high sums start ``high`` later.

    The two words before the sums get what the tables' offsets add to each kind.
    """
    _list_by_depth(entries, first, stop, dense, lists)
    factors = pointer_to(lists.values, np.int8)
    for depth in range(1, DEPTHS + 1):
        groups, height, low_total, high_total = _form_groups(planes, depth, lists), GROUP_ROWS[depth - 1], 0, 0
        for group in range(groups):
            for index in range(height):
                member = lists.members[group * height + index]
                factor = entries[member] >> 2 if member >= 0 else 0
                if depth == DEPTHS:
                    upper = (factor + (1 << HIGH_BITS - 1)) >> HIGH_BITS
                    factors[8 * group + height + index], factor = upper, factor - (upper << HIGH_BITS)
                    high_total += upper
                factors[8 * group + index] = factor
                low_total += factor
        sums[-2] += low_total * (DEEP_OFFSET if depth == DEPTHS else SHALLOW_OFFSET)
        sums[-1] += high_total * DEEP_OFFSET
        shape = (planes.size, planes.stride, planes.apart)
        call(lists.add_groups[depth - 1], (lists.addresses, groups, factors, *shape, sums, at(sums, high)))


@helper
def dot_listed(
    planes: Planes, depths: np.ndarray, first: int, stop: int, dense: bool, lists: Lists, x: np.ndarray, out: np.ndarray
) -> None:
    """Put the dot product of ``x`` with each entry's row in ``out``, unless its depth is 0.

    ``x`` is from `vectors.round_rotated`, and the two floats before it are its scale and its sum.
    """
    _list_by_depth(depths, first, stop, dense, lists)
    scale, total = x[-2], np.int64(x[-1])
    for depth in range(1, DEPTHS + 1):
        groups = _form_groups(planes, depth, lists)
        shape = (planes.size, planes.stride, planes.apart)
        call(lists.dot_groups[depth - 1], (lists.addresses, groups, x, *shape, lists.values))
        offset = total * (DEEP_OFFSET if depth == DEPTHS else SHALLOW_OFFSET)
        unit = scale * np.float32(0.5 if depth == DEPTHS else 1)
        for place in range(groups * GROUP_ROWS[depth - 1]):
            member = lists.members[place]
            if member >= 0:
                out[member] = np.float32(lists.values[place] - offset) * (planes.row_scales[member] * unit)


@helper
def _list_by_depth(entries: np.ndarray, first: int, stop: int, dense: bool, lists: Lists) -> None:
    """A dense pass lists every shallower entry at depth 3 too, as ``~entry``, whose row is read to no effect."""
    shallow, middle, deep = (
        at(lists.by_depth, lists.room),
        at(lists.by_depth, 2 * lists.room),
        at(lists.by_depth, 3 * lists.room),
    )
    ones = twos = threes = 0
    for entry in range(first, stop):  # without a branch, which would be mispredicted at most entries
        depth = entries[entry] & 3
        shallow[ones] = middle[twos] = deep[threes] = entry
        ones, twos, threes = ones + (depth == 1), twos + (depth == 2), threes + (depth == DEPTHS)
    for entry in range(first, stop if dense else first):
        deep[threes] = ~entry
        threes += entries[entry] & 3 != DEPTHS
    lists.counts[1], lists.counts[2], lists.counts[3] = ones, twos, threes


@helper
def _form_groups(planes: Planes, depth: int, lists: Lists) -> int:
    """Lay out the listed rows of a depth in groups, and return how many those are.

    A group's rows come from distant parts of the list, so that each continues a stream of its own. The last listed row
    fills the gaps, with a negative member.
    """
    listed, count, height = at(lists.by_depth, depth * lists.room), lists.counts[depth], GROUP_ROWS[depth - 1]
    groups = (count + height - 1) // height
    for index in range(height if count else 0):
        for group in range(groups + 1):
            place = index * groups + min(group, groups - 1)
            entry = listed[min(place, count - 1)]
            lists.addresses[group * height + index] = planes.address + max(entry, ~entry) * planes.stride
            lists.members[group * height + index] = entry if place < count else -1
    return groups


@functools.cache
def _group_kernels() -> tuple[np.ndarray, np.ndarray]:
    """The addresses of the functions that run `add_rows` and `dot_rows` on a list of groups, for each depth."""

    def compiled(depth: int) -> tuple[int, int]:
        height = GROUP_ROWS[depth - 1]

        def add_groups(
            rows: int, groups: int, factors: int, size: int, stride: int, apart: int, sums: int, high: int
        ) -> None:
            ahead = min(_AHEAD, stride)
            for group in range(groups):
                add_rows(depth, rows + 8 * height * group, factors + 8 * group, size, stride, apart, ahead, sums, high)

        def dot_groups(rows: int, groups: int, x: int, size: int, stride: int, apart: int, out: int) -> None:
            ahead = min(_AHEAD, stride)
            for group in range(groups):
                dot_rows(depth, rows + 8 * height * group, x, size, stride, apart, ahead, out + 4 * height * group)

        add = compile_kernel(add_groups, *[int64] * 8, variant=str(depth))
        return add.address, compile_kernel(dot_groups, *[int64] * 7, variant=str(depth)).address

    adding, dotting = np.array([compiled(depth) for depth in range(1, DEPTHS + 1)], np.int64).T
    return adding.copy(), dotting.copy()


def summed_columns(columns: int) -> int:
    """The room that a sum or a rotation of so many columns takes."""
    return round_up(round_up(columns, BLOCK), STRIP)
