"""Decode's products with a range of a graded matrix's rows: lists the rows by depth, and takes them in groups.

A group's rows come from distant parts of a list, so that each continues a stream of its own. Short gaps cost a stream
less than long ones. So where memory is the limit, rows of depths 1 and 2 are *mixed* in one list, and a constant row
stands in for the second plane of those that do not read it.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import DEPTHS, FIELD_OF_DEPTH_1, LEVELS
from castref_engine.cpu.graded.matrix import Planes, room_for
from castref_engine.cpu.graded.planes import (
    HALVED_LEVELS,
    HIGH_BITS,
    QUAD,
    add_rows,
    dot_rows,
    level_offsets,
    widen_sums,
)
from castref_engine.cpu.graded.vectors import HAS_HIGH, HIGH_OFFSET, LOW_OFFSET
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import helper, inlined_helper
from castref_engine.cpu.simd.target import HOST
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

SHALLOW_OFFSET, _DEEP_OFFSET = level_offsets(HOST)
_SHORT_SUMS, _HALVED_OFFSET = HOST.short_sums, max(HALVED_LEVELS) // 2
# By depth less 1, the most that factors' magnitudes may total for their products to fit 16 bits.
_SHORT_LIMITS = tuple(32767 // int(peak) for peak in (LEVELS[0].max(), LEVELS[1].max(), _HALVED_OFFSET + 1))
_LONG_ROW = 2048  # bytes of a plane, from which rows stream well whatever the gaps
_ADDRESSES = 2 * QUAD * DEPTHS  # room for a group's


class Lists(NamedTuple):
    """A thread's scratch."""

    by_depth: np.ndarray  # (DEPTHS, room) int32 entries' numbers. ``~entry`` is a row that is read to no effect
    room: int
    counts: np.ndarray  # (DEPTHS,)
    addresses: np.ndarray  # of this group's rows and the following one's, in turns
    values: np.ndarray  # int32 room for a group's factors, or for its dot products
    shorts: np.ndarray  # 16-bit sums, as int32 pairs. They are zero between lists
    constant_row: np.ndarray
    constant: int  # its address

    @classmethod
    def allocate(cls, widest: int) -> "Lists":
        """For matrices with at most so many rows and columns."""
        room, constant_row = widest + 4 * QUAD, aligned_zeros((round_up(widest // 4 + 1, CACHE_LINE),), np.uint8)
        constant_row[:] = FIELD_OF_DEPTH_1 * 0x55
        counts, addresses = (aligned_zeros((size,), np.int64) for size in (CACHE_LINE // 8, 2 * _ADDRESSES))
        values = aligned_zeros((CACHE_LINE // 4,), np.int32)
        by_depth, shorts = aligned_zeros((DEPTHS, room), np.int32), aligned_zeros((room_for(widest) // 2,), np.int32)
        return cls(by_depth, room, counts, addresses, values, shorts, constant_row, constant_row.ctypes.data)


@helper
def list_rows(
    planes: Planes, entries: np.ndarray, first: int, stop: int, alone: bool, dense: bool, lists: Lists
) -> None:
    """List the entries, each ``4 * factor + depth``, for a token that is ``alone`` or shares the rows in the cache.

    A dense pass lists every shallower entry at depth 3 too.
    """
    shallow, middle, deep = lists.by_depth, at(lists.by_depth, lists.room), at(lists.by_depth, 2 * lists.room)
    ones = twos = threes = 0
    if alone and planes.size < _LONG_ROW:
        for entry in range(first, stop):  # without a branch, which would be mispredicted at most entries
            depth = entries[entry] & 3
            middle[twos] = deep[threes] = entry
            twos, threes = twos + ((depth ^ depth >> 1) & 1), threes + (depth & depth >> 1)
    else:
        for entry in range(first, stop):
            depth = entries[entry] & 3
            shallow[ones] = middle[twos] = deep[threes] = entry
            ones, twos, threes = ones + (depth == 1), twos + (depth == 2), threes + (depth == DEPTHS)
    for entry in range(first, stop if dense else first):
        deep[threes] = ~entry
        threes += entries[entry] & 3 != DEPTHS
    lists.counts[0], lists.counts[1], lists.counts[2] = ones, twos, threes


@helper
def add_listed(planes: Planes, entries: np.ndarray, lists: Lists, sums: np.ndarray, high: int) -> None:
    """Add the listed rows, each times its factor, to int32 sums, which `vectors.total_sums` describes.

    The high sums start ``high`` later, and are cleared when a factor first needs them.
    """
    for depth in range(1, DEPTHS + 1):
        sums[LOW_OFFSET] += _add_list(planes, entries, lists, depth, False, sums)
    deep, large = at(lists.by_depth, 2 * lists.room), 0
    for place in range(lists.counts[2]):
        deep[large] = member = deep[place]
        large += member >= 0 and abs(entries[member] >> 2) > 127
    lists.counts[2] = large
    if large:
        high_sums = at(sums, high)
        for column in range(0 if sums[HAS_HIGH] else high):
            high_sums[column] = 0
        sums[HAS_HIGH] = 1
        sums[HIGH_OFFSET] += _add_list(planes, entries, lists, DEPTHS, True, high_sums)


@helper
def _add_list(planes: Planes, entries: np.ndarray, lists: Lists, depth: int, high: bool, sums: np.ndarray) -> int:
    """Add one depth's rows, times their factors' low or high bytes. Returns what the table's offset adds to a sum."""
    # Two quads halve the work on the sums. But few rows have depth 3, and a mixed list has streams enough in one.
    height = 2 * QUAD if depth == 1 or (depth == 2 and lists.counts[0] and not _SHORT_SUMS) else QUAD
    (listed, groups), factors = _filled_up(lists, depth, height), pointer_to(lists.values, np.int8)
    size, stride, target = planes.size, planes.stride, lists.shorts if _SHORT_SUMS else sums
    following = _addresses(planes, entries, lists, depth, height, groups, 0)
    total = held = held_sizes = 0  # of the factors: all, and those in the 16-bit sums
    for group in range(groups):
        rows, following = following, _addresses(planes, entries, lists, depth, height, groups, group + 1)
        own = own_sizes = 0
        for index in range(height):
            member = listed[index * groups + group]
            factor = entries[member] >> 2 if member >= 0 else 0
            if depth == DEPTHS:
                upper = (factor + (1 << HIGH_BITS - 1)) >> HIGH_BITS if abs(factor) > 127 else 0
                factor = upper if high else factor - (upper << HIGH_BITS)
            factors[index], own, own_sizes = factor, own + factor, own_sizes + abs(factor)
        if _SHORT_SUMS and held_sizes + own_sizes > _SHORT_LIMITS[depth - 1]:
            _widen(planes, lists, depth, held, sums)
            held = held_sizes = 0
        total, held, held_sizes = total + own, held + own, held_sizes + own_sizes
        if depth == 1:
            add_rows(1, 2, rows, following, size, stride, factors, target)
        elif not _SHORT_SUMS and height > QUAD:
            add_rows(2, 2, rows, following, size, stride, factors, target)
        elif depth == 2:
            add_rows(2, 1, rows, following, size, stride, factors, target)
        else:
            add_rows(3, 1, rows, following, size, stride, factors, target)
    if not _SHORT_SUMS:
        return total * (_DEEP_OFFSET if depth == DEPTHS else SHALLOW_OFFSET)
    if held_sizes:
        _widen(planes, lists, depth, held, sums)
    return total * (depth == DEPTHS)  # twice the half that `_widen` leaves


@helper
def _widen(planes: Planes, lists: Lists, depth: int, factors: int, sums: np.ndarray) -> None:
    """``factors`` is the total of those whose products the 16-bit sums hold."""
    excess = factors * (_HALVED_OFFSET if depth == DEPTHS else SHALLOW_OFFSET)
    widen_sums(lists.shorts, planes.size, excess, np.int64(depth == DEPTHS), sums)


@helper
def dot_listed(planes: Planes, depths: np.ndarray, lists: Lists, x: np.ndarray, out: np.ndarray) -> None:
    """Put the dot product of ``x`` with the whole numbers of each listed row in ``out``.

    ``x`` is from `vectors.round_rotated`, and the float before it is its sum.
    """
    size, stride, dots = planes.size, planes.stride, lists.values
    for depth in range(1, DEPTHS + 1):
        listed, groups = _filled_up(lists, depth, QUAD)
        offset = np.int64(x[-1]) * (_DEEP_OFFSET if depth == DEPTHS else SHALLOW_OFFSET)
        following = _addresses(planes, depths, lists, depth, QUAD, groups, 0)
        for group in range(groups):
            rows, following = following, _addresses(planes, depths, lists, depth, QUAD, groups, group + 1)
            if depth == 1:
                dot_rows(1, rows, following, size, stride, x, dots)
            elif depth == 2:
                dot_rows(2, rows, following, size, stride, x, dots)
            else:
                dot_rows(3, rows, following, size, stride, x, dots)
            for index in range(QUAD):
                member = listed[index * groups + group]
                if member >= 0:
                    out[member] = np.float32(dots[index] - offset)


@helper
def _filled_up(lists: Lists, depth: int, height: int) -> tuple[np.ndarray, int]:
    """A depth's list and its number of groups. The last row fills it up, with one more for the last group to follow."""
    listed, count = at(lists.by_depth, (depth - 1) * lists.room), lists.counts[depth - 1]
    groups, last = (count + height - 1) // height, listed[count - 1] if count else 0
    for place in range(count, groups * height + 1):
        listed[place] = min(last, ~last)
    return listed, groups


@inlined_helper
def _addresses(
    planes: Planes, entries: np.ndarray, lists: Lists, depth: int, height: int, groups: int, group: int
) -> np.ndarray:
    """Those of a group's rows in each plane. They last until the next group but one is asked for."""
    listed, addresses = at(lists.by_depth, (depth - 1) * lists.room), at(lists.addresses, group % 2 * _ADDRESSES)
    for index in range(height):
        member = listed[index * groups + group]
        entry, own = max(member, ~member), at(addresses, index * depth)
        own[0] = first = planes.address + entry * planes.stride
        if depth == 2:  # without a branch
            own[1] = lists.constant + (first + planes.apart - lists.constant) * (entries[entry] >> 1 & 1)
        elif depth == DEPTHS:
            own[1], own[2] = first + planes.apart, first + 2 * planes.apart
    return addresses
