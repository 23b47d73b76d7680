"""The inner loops that add up the rows of an int4 or int5 matrix in integers, one block of rows at a time.

Every row has its own scale for a group of columns. So for each group, the block's products of a factor and a scale are
rounded to bytes that share one step; see `GroupedFormat.round_factors`. The sum of those bytes times the codes is
exact. It is therefore the same whichever rows with a zero factor are left out, and whatever the tile's shape.

A *quad* is four rows, interleaved so that a word holds their four codes for one column. A *chunk* is as many groups as
a vector has lanes, which is four of the codec's steps. Strides are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from castref_engine.checkpoint.formats import GROUP, ROW_BLOCK
from castref_engine.cpu.kernels.codecs import NIBBLE_CODECS, QUAD, NibbleCodec, Step
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import BYTE_POINTER, F32, I32, ROUNDER, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

STREAMS = 4  # of prefetches, each through its own part of the coming rows
QUADS = ROW_BLOCK // QUAD
# A token's rounded factors for a chunk, as vectors with a lane for each group: a word of levels for each quad, then
# what the codes' zero takes off every sum, then the step.
_OFFSET, _STEP, ROUNDED_VECTORS = range(QUADS, QUADS + 3)
_LEVELS = 127.0


class Prefetcher:
    """Fetches the coming rows at an even pace, over a known number of turns.

    Prefetch instructions alone keep too few reads in flight, so the processor's own prefetcher must help. That follows
    several streams at once, but only one in a page, and only in the order of addresses: not as the rows are summed.
    """

    def __init__(self, e: Emitter, coming: Value, depth: Value, span: Value, turns: Value) -> None:
        """``coming`` is (depth, STREAMS) addresses, from each of which ``span`` bytes are fetched."""
        self._e, self._coming, self._span = e, coming, span
        self._lines = (depth * span // CACHE_LINE + turns - 1) // turns  # of each stream in a turn
        # The position counts rows, with 32 bits of fraction.
        self._pace, self._position = (depth << 32) // (self._lines * turns).maximum(1), Variable(e.integer(0))

    def take_turn(self) -> None:
        e = self._e
        with e.loop(self._lines, unroll=False):
            position = self._position.value
            rows, offset = self._coming + (position >> 32) * (8 * STREAMS), (position & 0xFFFFFFFF) * self._span >> 32
            for stream in range(STREAMS):
                e.prefetch(e.load_scalar(rows + 8 * stream, BYTE_POINTER) + offset)
            self._position.value = position + self._pace


class Block:
    """Emits the work on one block. ``rows`` holds ``count`` addresses, and then the last again to fill a quad."""

    def __init__(self, e: Emitter, codec: NibbleCodec, rows: Value, count: Value, columns: Value) -> None:
        self._e, self._codec, self._rows, self._count, self._columns = e, codec, rows, count, columns
        self._size = e.target.vector_bytes
        self._products = e.stack_vectors(ROW_BLOCK + QUAD - 1)
        self.quads = (count + QUAD - 1) // QUAD
        self.chunk_columns, self.step_columns = GROUP * e.lanes, codec.planes * e.lanes

    def _row(self, index: Value) -> Value:
        return self._e.load_scalar(self._rows + index * 8, BYTE_POINTER)

    def scales(self, chunk: Value, index: Value) -> Value:
        return self._codec.chunk_scales(self._e, self._row(index), self._columns, chunk)

    def codes(self, step: Step, quad: Value) -> list[Value]:
        rows = [self._row(quad * QUAD + i) for i in range(QUAD)]
        return self._codec.interleave(self._e, rows, self._columns, step)

    def round_factors(self, factors: Value, scales: Callable[[Value], Value], rounded: Value) -> None:
        """Store one token's rounded factors for a chunk, given each row's scales."""
        e, size = self._e, self._size
        largest = Variable(e.constant(0, I32))

        def multiply(careful: bool) -> None:
            largest.value = e.constant(1e-30).view(I32)
            with e.loop(self._count, unroll=not careful) as index:
                factor = e.splat(e.load_scalar(factors + index * 4))
                product = (factor * scales(index)).unless(factor.is_zero(), 0.0) if careful else factor * scales(index)
                e.store(self._products + index * size, product)
                # Magnitudes are compared as integers, where NaN is the largest and so is not lost.
                largest.value = largest.value.maximum(product.view(I32) & 0x7FFFFFFF)

        multiply(careful=False)
        with e.when(largest.value.view(F32).is_nan().any()):  # perhaps only the scale of a row whose factor is zero
            multiply(careful=True)
        for filler in range(QUAD - 1):
            e.store(self._products + (self._count + filler) * size, e.constant(0.0))
        peak = largest.value.view(F32)
        inverse, zeros = e.constant(_LEVELS) / peak, e.constant(self._codec.format.zero * 0x01010101, I32)
        offset = Variable(e.short_total())
        with e.loop(self.quads, unroll=False) as quad:
            products = [e.load(self._products + (quad * QUAD + i) * size) for i in range(QUAD)]
            # With 128 added no level is negative, so none borrows from the byte above it.
            raised = [e.fma(product, inverse, ROUNDER + 128).view(I32) << 8 * i for i, product in enumerate(products)]
            excess = e.constant(ROUNDER).view(I32) * 0x101
            levels = reduce(Value.__add__, raised) - excess ^ -0x7F7F7F80
            e.store(rounded + quad * size, levels)
            offset.value = e.short_dot(offset.value, zeros, levels)
        e.store(rounded + _OFFSET * size, e.short_total() - offset.value)
        e.store(rounded + _STEP * size, e.fma(peak, 1 / _LEVELS, peak - peak))  # an infinite peak gives NaN

    def add_step(
        self, codes: Callable[[Value], list[Value]], within: Value, rounded: list[Value], outs: list[Value]
    ) -> None:
        """Add each quad's codes to some tokens' sums, for the step that starts ``within`` columns into its chunk."""
        e, size = self._e, self._size

        def by_lane(token: Value, vector: Value | int) -> Value:
            return e.load_by_part(token + vector * size, within // GROUP)

        starts = [by_lane(token, _OFFSET).view(e.short_total().element) for token in rounded]
        totals = [[Variable(start) for _ in range(self._codec.planes)] for start in starts]
        with e.loop(self.quads, unroll=False) as quad:
            vectors = codes(quad)
            for token, token_totals in zip(rounded, totals, strict=True):
                levels = by_lane(token, quad)
                for total, vector in zip(token_totals, vectors, strict=True):
                    total.value = e.short_dot(total.value, vector, levels)
        for token, token_totals, out in zip(rounded, totals, outs, strict=True):
            step = by_lane(token, _STEP).view(F32)
            for index, total in enumerate(token_totals):
                place = out + index * size
                e.store(place, e.fma(e.whole_total(total.value).to(F32), step, e.load(place)))


@primitive
def spread_block(
    e: Emitter,
    format: str,
    rows: Address,
    count: Value,
    columns: Value,
    factors: Address,
    out: Address,
    coming: Address,
    depth: Value,
    span: Value,
) -> None:
    """``out += factors[i] * rows[i]`` for one token, in the codec's order, while the coming rows are fetched."""
    codec = NIBBLE_CODECS[format]
    block, rounded = Block(e, codec, rows, count, columns), e.stack_vectors(ROUNDED_VECTORS)
    chunks, steps = ((columns - 1) // size + 1 for size in (block.chunk_columns, block.step_columns))
    # A processor drops prefetches that come in a burst, so every quad takes a turn.
    prefetcher = Prefetcher(e, coming, depth, span, chunks + steps * block.quads)

    def codes(step: Step, quad: Value) -> list[Value]:
        prefetcher.take_turn()
        return block.codes(step, quad)

    with e.loop(columns, block.chunk_columns) as chunk:
        prefetcher.take_turn()
        block.round_factors(factors, partial(block.scales, chunk), rounded)
        for step in codec.steps(e, columns.minimum(chunk + block.chunk_columns), chunk):
            block.add_step(partial(codes, step), step.column - chunk, [rounded], [out + step.column * 4])
