"""The inner loops over graded rows. A table turns a weight's bits into a byte, which meets a factor in a byte product.

Each loop takes a *group* of rows of one depth, as their addresses in the first plane. The addresses of the next group
follow them, to prefetch from. No plane beyond the depth is touched.
"""

from __future__ import annotations

from castref_engine.checkpoint.graded import DEPTHS, LEVELS
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import Target
from castref_engine.cpu.simd.vectors import BYTE_POINTER, I8, I16, I32, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

GROUP_ROWS = (8, 8, 4)  # by depth less 1. Few rows have depth 3, so a short group wastes less on its last
HIGH_BITS = 7  # a factor at depth 3 is two bytes: low + (high << HIGH_BITS)
_FIELDS = 4  # of 2 bits, in a byte


def level_offsets(target: Target) -> tuple[int, int]:
    """What the tables add to the levels of depths 1 and 2, and of depth 3, so that they are not negative."""
    return (0, 0) if target.signed_codes else (int(LEVELS[1][-1]), int(LEVELS[2][-1]))


def _levels(e: Emitter, depth: int, planes: list[Value]) -> list[Value]:
    """For each field of the planes' bytes, its level plus the offset, as a byte."""
    table = (LEVELS[depth - 1] + level_offsets(e.target)[depth == DEPTHS]).tolist()
    a = planes[0].view(I16)
    if depth == 1:
        nibbles = (a & 0x0F0F, a >> 4 & 0x0F0F)
        return [e.lookup([table[i >> 2 * odd & 3] for i in range(16)], each) for each in nibbles for odd in (0, 1)]
    b = planes[1].view(I16)
    swap = (a ^ b) & 0x3333
    by_parity = (b ^ swap, a ^ swap)  # each nibble has a column's first two fields; an even column's first is low
    cells = ([(i & 3) << 2 | i >> 2 for i in range(16)], list(range(16)))
    levels = []
    for field in range(_FIELDS):
        index, order = (by_parity[field % 2] >> 4 if field >= 2 else by_parity[field % 2]) & 0x0F0F, cells[field % 2]
        if depth == 2:
            levels.append(e.lookup([table[cell] for cell in order], index))
            continue
        first, second, third, fourth = (
            e.lookup([table[4 * cell + last] for cell in order], index) for last in range(4)
        )
        low, high = ((planes[2].view(I16) << 7 - bit).view(I8) < 0 for bit in (2 * field, 2 * field + 1))
        levels.append(first.unless(low, second).unless(high, third.unless(low, fourth)))
    return levels


def _lines_ahead(
    e: Emitter, depth: int, group: Value, offset: Value, size: Value, apart: Value, ahead: Value
) -> list[Value]:
    """A turn's share of the lines that lie so many bytes ahead in each row, or on into the next group's.

    A loop prefetches them a few at a time, since a burst would fill the core's miss buffers and stall it.
    """
    height, turns = GROUP_ROWS[depth - 1], CACHE_LINE // e.target.vector_bytes
    place = (offset & -CACHE_LINE) + ahead
    beyond = size <= place
    rows = group + (e.integer(0).unless(beyond, 8 * height) + offset // e.target.vector_bytes % turns * 8)
    place = place - e.integer(0).unless(beyond, size)
    starts = (e.load_scalar(rows + 8 * index, BYTE_POINTER) + place for index in range(0, height, turns))
    return [start + apart * plane for start in starts for plane in range(depth)]


def _share(lines: list[Value], part: int, parts: int) -> list[Value]:
    return lines[len(lines) * part // parts : len(lines) * (part + 1) // parts]


def _load_planes(e: Emitter, depth: int, row: Value, offset: Value, apart: Value) -> list[Value]:
    return [e.load(row + (offset + apart * plane), I8, e.target.vector_bytes) for plane in range(depth)]


@primitive
def add_rows(
    e: Emitter,
    depth: int,
    group: Address,
    factors: Address,
    size: Value,
    stride: Value,
    apart: Value,
    ahead: Value,
    sums: Address,
    high_sums: Address,
) -> None:
    """Add the first ``size`` bytes of a group's rows, each times its factor, to int32 sums in `summed_order`.

    ``factors`` has a byte for each row, and at depth 3 then their high bytes, whose products go to ``high_sums``.
    Rows take ``stride`` bytes, and planes lie ``apart``.
    """
    width, height = e.target.vector_bytes, GROUP_ROWS[depth - 1]
    rows = [e.load_scalar(group + 8 * index, BYTE_POINTER) for index in range(height)]
    words = [e.splat(e.load_scalar(factors + 4 * index, I32)) for index in range(2)]
    with e.loop(size, width, unroll=False) as offset:
        lines = _lines_ahead(e, depth, group, offset, stride, apart, ahead)
        for half in (False, True):
            # Four rows are interleaved, so that each 32-bit lane holds the bytes that they have at one place.
            planes = zip(*(_load_planes(e, depth, row, offset, apart) for row in rows), strict=True)
            pairs = [[a.zip(b, half).view(I16) for a, b in zip(p[::2], p[1::2], strict=True)] for p in planes]
            for quarter in (False, True):
                quads = [[p[quad].zip(p[quad + 1], quarter) for p in pairs] for quad in range(0, height // 2, 2)]
                for field, levels in enumerate(zip(*(_levels(e, depth, quad) for quad in quads), strict=True)):
                    vector = 4 * (2 * half + quarter) + field
                    for line in _share(lines, vector, 16):
                        e.prefetch(line)
                    place = offset * 16 + width * vector
                    if depth == DEPTHS:
                        for target, word in zip((sums + place, high_sums + place), words, strict=True):
                            e.store(target, e.byte_dot(e.load(target, I32), levels[0].view(I32), word))
                    else:
                        pair = list(zip(levels, words, strict=True))
                        e.store(sums + place, _add_products(e, e.load(sums + place, I32), pair))


def _add_products(e: Emitter, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
    """Add two byte products of levels below depth 3, which fit 16 bits together."""
    short = e.short_total()
    partial = total if short.element == I32 else short
    for levels, factors in pairs:
        partial = e.short_dot(partial, levels.view(I32), factors)
    return partial if short.element == I32 else total + e.whole_total(partial)


def summed_order(target: Target) -> list[int]:
    """For each run of four sums that `add_rows` makes of one vector of each plane, the first of its columns."""
    parts = range(target.lanes // 4)
    return [64 * part + 16 * field + 4 * quarter for quarter in range(4) for field in range(_FIELDS) for part in parts]


@primitive
def dot_rows(
    e: Emitter,
    depth: int,
    group: Address,
    x: Address,
    size: Value,
    stride: Value,
    apart: Value,
    ahead: Value,
    out: Address,
) -> None:
    """The int32 dot products of a group's rows with bytes in `input_order`, as if no level were negative."""
    width, height = e.target.vector_bytes, GROUP_ROWS[depth - 1]
    rows = [e.load_scalar(group + 8 * index, BYTE_POINTER) for index in range(height)]
    totals = [Variable(e.constant(0, I32)) for _ in rows]
    with e.loop(size, width, unroll=False) as offset:
        lines = _lines_ahead(e, depth, group, offset, stride, apart, ahead)
        for index, (row, total) in enumerate(zip(rows, totals, strict=True)):
            for line in _share(lines, index, height):
                e.prefetch(line)
            levels = _levels(e, depth, _load_planes(e, depth, row, offset, apart))
            pairs = [(each, e.load(x + offset * _FIELDS + width * field, I32)) for field, each in enumerate(levels)]
            if depth == DEPTHS:
                for each, inputs in pairs:
                    total.value = e.byte_dot(total.value, each.view(I32), inputs)
            else:
                total.value = _add_products(e, _add_products(e, total.value, pairs[:2]), pairs[2:])
    for first in range(0, height, 4):
        e.store(out + 4 * first, e.sums([total.value for total in totals[first : first + 4]]))


def input_order(target: Target) -> list[int]:
    """For each run of 16 bytes that `dot_rows` takes with one vector of each plane, the first of its columns."""
    return [64 * part + 16 * field for field in range(_FIELDS) for part in range(target.lanes // 4)]
