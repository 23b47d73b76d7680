"""The inner loops over graded rows. A table turns a weight's bits into a byte, which meets a factor in a byte product.

Each loop takes a *group* of rows, as the address of each one in each plane that it reads, and the following group, to
prefetch from. Nothing else is touched.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from castref_engine.checkpoint.graded import DEPTHS, LEVELS
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import Target
from castref_engine.cpu.simd.vectors import BYTE_POINTER, I8, I16, I32, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

QUAD = 4  # rows, whose bytes share a lane. A group is one or two of them
HIGH_BITS = 7  # a factor beyond a byte, which only depth 3 has, is two: low + (high << HIGH_BITS)
FIELDS = 4  # of 2 bits, in a byte
# Depth 3 in 7 bits, so that two products with any bytes fit 16. Each stands for half a level, plus 58.5.
HALVED_LEVELS = ((LEVELS[-1] + LEVELS[-1].max()) // 2).tolist()
_AHEAD = 512  # bytes of a row that are prefetched


def level_offsets(target: Target) -> tuple[int, int]:
    """What the tables add to the levels of depths 1 and 2, and of depth 3, so that they are not negative."""
    return (0, 0) if target.signed_codes else (int(LEVELS[1][-1]), int(LEVELS[2][-1]))


def look_up(e: Emitter, planes: list[Value], table: list[int] | None = None) -> list[Value]:
    """For each field of the planes' bytes, its code's byte in the table. By default that is its level and offset."""
    depth, a = len(planes), planes[0].view(I16)
    table = table or (LEVELS[depth - 1] + level_offsets(e.target)[depth == DEPTHS]).tolist()
    if depth == 1:
        nibbles = (a, e.upper_nibbles(a))
        return [e.lookup([table[i >> 2 * odd & 3] for i in range(16)], each) for each in nibbles for odd in (0, 1)]
    # Each nibble of these has a column's first two fields. An even column's first is low.
    by_parity = e.exchange(planes[1].view(I16), a, 0x3333)
    cells = ([(i & 3) << 2 | i >> 2 for i in range(16)], list(range(16)))
    levels = []
    for field in range(FIELDS):
        index, order = e.upper_nibbles(by_parity[field % 2]) if field >= 2 else by_parity[field % 2], cells[field % 2]
        if depth == 2:
            levels.append(e.lookup([table[cell] for cell in order], index))
        elif e.target.wide_lookup:  # the third field goes just above the nibble
            third = planes[2].view(I16) >> 2 if field == 3 else planes[2].view(I16) << 4 - 2 * field
            index = e.exchange(third, index.view(I16), 0x0F0F)[0]
            levels.append(e.lookup([table[4 * cell + last] for last in range(4) for cell in order], index))
        else:
            first, second, third, fourth = (
                e.lookup([table[4 * cell + last] for cell in order], index) for last in range(4)
            )
            low, high = ((planes[2].view(I16) << 7 - bit).view(I8) < 0 for bit in (2 * field, 2 * field + 1))
            levels.append(first.unless(low, second).unless(high, third.unless(low, fourth)))
    return levels


class _Group(NamedTuple):
    e: Emitter
    depth: int
    height: int
    addresses: Value  # (height, depth)
    following: Value
    stride: Value  # of rows

    def load(self, row: int, offset: Value) -> list[Value]:
        e, places = self.e, range(row * self.depth, (row + 1) * self.depth)
        starts = (e.load_scalar(self.addresses + 8 * place, BYTE_POINTER) for place in places)
        return [e.load(start + offset, I8, e.target.vector_bytes) for start in starts]

    def pair(self, row: int, offset: Value, half: bool) -> list[Value]:
        planes = zip(self.load(row, offset), self.load(row + 1, offset), strict=True)
        return [a.zip(b, half).view(I16) for a, b in planes]

    def prefetch(self, offset: Value, part: int, parts: int) -> None:
        """Fetch a part of a turn's share of the lines that lie ahead in each row, or on in the following group's.

        A loop spreads the parts over its turn, since a burst would fill the core's miss buffers and stall it.
        """
        e, turns = self.e, CACHE_LINE // self.e.target.vector_bytes
        place, lines = (
            (offset & -CACHE_LINE) + e.integer(_AHEAD).minimum(self.stride),
            self.depth * self.height // turns,
        )
        beyond = self.stride <= place
        starts = self.addresses.unless(beyond, self.following) + offset // e.target.vector_bytes % turns * 8
        place = place - e.integer(0).unless(beyond, self.stride)
        for line in range(lines * part // parts, lines * (part + 1) // parts):
            e.prefetch(e.load_scalar(starts + 8 * turns * line, BYTE_POINTER) + place)


@primitive
def add_rows(
    e: Emitter,
    depth: int,
    quads: int,
    addresses: Address,
    following: Address,
    size: Value,
    stride: Value,
    factors: Address,
    sums: Address,
) -> None:
    """Add the first ``size`` bytes of a group's rows, each times its byte of ``factors``, to the sums.

    Those are int32 in `summed_order`, or else `Target.short_sums`, which `widen_sums` puts in that order.
    """
    height = QUAD * quads
    group, word = _Group(e, depth, height, addresses, following, stride), I16 if e.target.short_sums else I32
    rows = word.width // 8
    words = [
        e.splat(e.load_scalar(factors + row, word), e.target.vector_bytes // rows) for row in range(0, height, rows)
    ]
    with e.loop(size, e.target.vector_bytes, unroll=False) as offset:
        for half in (False, True):
            (_add_pairs if e.target.short_sums else _add_quads)(group, offset, half, words, sums)


def _add_pairs(group: _Group, offset: Value, half: bool, words: list[Value], sums: Value) -> None:
    """Two rows are interleaved, so that each 16-bit lane holds the bytes that they have at one place."""
    e, table = group.e, HALVED_LEVELS if group.depth == DEPTHS else None
    places = [sums + (offset * 8 + e.target.vector_bytes * (FIELDS * half + field)) for field in range(FIELDS)]
    totals = [e.load(place, I32).view(I16) for place in places]
    for row in range(0, group.height, 2):
        group.prefetch(offset, (group.height * half + row) // 2, group.height)
        pair, own = group.pair(row, offset, half), words[row // 2]
        totals = [e.short_dot(total, each, own) for total, each in zip(totals, look_up(e, pair, table), strict=True)]
    for place, total in zip(places, totals, strict=True):
        e.store(place, total)


def _add_quads(group: _Group, offset: Value, half: bool, words: list[Value], sums: Value) -> None:
    """The same with four rows and 32-bit lanes."""
    e, starts = group.e, range(0, group.height, QUAD)
    pairs = [(group.pair(row, offset, half), group.pair(row + 2, offset, half)) for row in starts]
    for quarter in (False, True):
        quads = [[a.zip(b, quarter) for a, b in zip(*both, strict=True)] for both in pairs]
        for field, levels in enumerate(zip(*(look_up(e, quad) for quad in quads), strict=True)):
            vector = FIELDS * (2 * half + quarter) + field
            group.prefetch(offset, vector, 16)
            place = sums + (offset * 16 + e.target.vector_bytes * vector)
            total = e.load(place, I32)
            for each, word in zip(levels, words, strict=True):
                total = e.byte_dot(total, each.view(I32), word)
            e.store(place, total)


@primitive
def widen_sums(e: Emitter, shorts: Address, size: Value, excess: Value, doubled: Value, sums: Address) -> None:
    """Move the 16-bit sums of `add_rows` into int32 ones. They wrap round, and must fit less ``excess``."""
    width, zeros = e.target.vector_bytes, e.constant(0, I32).view(I16)
    excesses, shift = e.splat(excess.to(I16), len(zeros)), e.splat((e.integer(16) - doubled).to(I32))
    with e.loop(size, width, unroll=False) as offset:
        for half, field in product(range(2), range(FIELDS)):
            source = shorts + (offset * 8 + width * (FIELDS * half + field))
            own = e.load(source, I32).view(I16) - excesses
            e.store(source, zeros)
            for quarter in (False, True):
                place = sums + (offset * 16 + width * (FIELDS * (2 * half + quarter) + field))
                e.store(place, e.load(place, I32) + (zeros.zip(own, quarter).view(I32) >> shift))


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
    return [64 * part + 16 * field + 4 * quarter for quarter in range(4) for field in range(FIELDS) for part in parts]


@primitive
def dot_rows(
    e: Emitter, depth: int, addresses: Address, following: Address, size: Value, stride: Value, x: Address, out: Address
) -> None:
    """The int32 dot products of a quad of rows with bytes in `input_order`, as if no level were negative."""
    width, group = e.target.vector_bytes, _Group(e, depth, QUAD, addresses, following, stride)
    totals = [Variable(e.constant(0, I32)) for _ in range(QUAD)]
    with e.loop(size, width, unroll=False) as offset:
        for row, total in enumerate(totals):
            group.prefetch(offset, row, QUAD)
            levels = look_up(e, group.load(row, offset))
            pairs = [(each, e.load(x + offset * FIELDS + width * field, I32)) for field, each in enumerate(levels)]
            if depth == DEPTHS:
                for each, inputs in pairs:
                    total.value = e.byte_dot(total.value, each.view(I32), inputs)
            else:
                total.value = _add_products(e, _add_products(e, total.value, pairs[:2]), pairs[2:])
    e.store(out, e.sums([total.value for total in totals]))


def input_order(target: Target) -> list[int]:
    """For each run of 16 bytes that `dot_rows` takes with one vector of each plane, the first of its columns."""
    return [64 * part + 16 * field for field in range(FIELDS) for part in range(target.lanes // 4)]
