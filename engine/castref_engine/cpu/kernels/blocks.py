"""`matrix.input_major_gemv` for int4 and int5, whose rows are added up in integers, a block at a time.

Every row has its own scale for a group of columns. So for each group, the block's products of a factor and a scale are
rounded to bytes that share one scale; see `GroupedFormat.round_factors`. The sum of those bytes times the codes is
exact. It is therefore the same whichever rows with a zero factor are left out, and whatever the tile's shape.

A *quad* is four rows, interleaved so that a word holds their four codes for one column. A *chunk* is as many groups as
a vector has lanes, which is four of the codec's strips. Strides are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from castref_engine.checkpoint.formats import GROUP, ROW_BLOCK
from castref_engine.cpu.kernels.codecs import NIBBLE_CODECS, QUAD, NibbleCodec, Strip
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import helper
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import BYTE_POINTER, F32, I32, ROUNDER, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

STREAMS = 4  # of prefetches, each through its own part of the coming rows
QUADS = ROW_BLOCK // QUAD
# A token's rounded factors for a chunk, as vectors with a lane for each group: a word of levels for each quad, then
# what the codes' zero takes off every sum, then the scale.
_OFFSET, _SCALE, ROUNDED_VECTORS = range(QUADS, QUADS + 3)
_LEVELS = 127.0
_ROUNDED_TOKENS = 6  # that are rounded before any is used, so that their divisions overlap
_LEAST_AHEAD = 12  # rows by which fetching leads, where few of a block are live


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
        self.chunk_columns, self.strip_columns = GROUP * e.lanes, codec.planes * e.lanes

    def _row(self, index: Value) -> Value:
        return self._e.load_scalar(self._rows + index * 8, BYTE_POINTER)

    def scales(self, chunk: Value, index: Value) -> Value:
        return self._codec.chunk_scales(self._e, self._row(index), self._columns, chunk)

    def codes(self, strip: Strip, quad: Value) -> list[Value]:
        rows = [self._row(quad * QUAD + i) for i in range(QUAD)]
        return self._codec.interleave(self._e, rows, self._columns, strip)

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
        e.store(rounded + _SCALE * size, e.fma(peak, 1 / _LEVELS, peak - peak))  # an infinite peak gives NaN

    def add_strip(
        self, codes: Callable[[Value], list[Value]], within: Value, rounded: list[Value], outs: list[Value]
    ) -> None:
        """Add each quad's codes to some tokens' sums, for the strip that starts ``within`` columns into its chunk."""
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
            scale = by_lane(token, _SCALE).view(F32)
            for index, total in enumerate(token_totals):
                place = out + index * size
                e.store(place, e.fma(e.whole_total(total.value).to(F32), scale, e.load(place)))


@primitive
def gemv_block(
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
    chunks, strips = ((columns - 1) // size + 1 for size in (block.chunk_columns, block.strip_columns))
    # A processor drops prefetches that come in a burst, so every quad takes a turn.
    prefetcher = Prefetcher(e, coming, depth, span, chunks + strips * block.quads)

    def codes(strip: Strip, quad: Value) -> list[Value]:
        prefetcher.take_turn()
        return block.codes(strip, quad)

    with e.loop(columns, block.chunk_columns) as chunk:
        prefetcher.take_turn()
        block.round_factors(factors, partial(block.scales, chunk), rounded)
        for strip in codec.strips(e, columns.minimum(chunk + block.chunk_columns), chunk):
            block.add_strip(partial(codes, strip), strip.column - chunk, [rounded], [out + strip.column * 4])


@primitive
def gemm_block(
    e: Emitter,
    format: str,
    rows: Address,
    count: Value,
    columns: Value,
    factors: Address,
    factor_stride: Value,
    tokens: Value,
    out: Address,
    out_stride: Value,
    panel: Address,
    coming: Address,
    depth: Value,
    span: Value,
) -> None:
    """`gemv_block` for many tokens, with the same bits. Each chunk's codes are interleaved once, into the panel."""
    codec, size = NIBBLE_CODECS[format], e.target.vector_bytes
    block, scales = Block(e, codec, rows, count, columns), e.stack_vectors(ROW_BLOCK)
    rounded, rounded_bytes = e.stack_vectors(_ROUNDED_TOKENS * ROUNDED_VECTORS), ROUNDED_VECTORS * size
    tall = e.target.registers // codec.planes - 1  # the tokens whose sums the registers have room for
    turns = ((columns - 1) // block.chunk_columns + 1) * tokens + (columns - 1) // block.strip_columns + 1
    prefetcher = Prefetcher(e, coming, depth, span, turns)

    def places(within: Value, quad: Value) -> list[Value]:
        first = panel + (within // block.strip_columns * QUADS + quad) * (codec.planes * size)
        return [first + index * size for index in range(codec.planes)]

    def add_tile(chunk: Value, width: Value, first: Value, token: Value, height: int) -> None:
        own = [rounded + (token + i) * rounded_bytes for i in range(height)]
        with e.loop(width, block.strip_columns, unroll=False) as within:
            outs = [out + (first + token + i) * out_stride + (chunk + within) * 4 for i in range(height)]
            block.add_strip(lambda quad: [e.load(place, I32) for place in places(within, quad)], within, own, outs)

    with e.loop(columns, block.chunk_columns) as chunk:
        stop = columns.minimum(chunk + block.chunk_columns)
        with e.loop(count) as index:
            e.store(scales + index * size, block.scales(chunk, index))
        for strip in codec.strips(e, stop, chunk):
            prefetcher.take_turn()
            with e.loop(block.quads, unroll=False) as quad:
                for place, vector in zip(places(strip.column - chunk, quad), block.codes(strip, quad), strict=True):
                    e.store(place, vector)
        with e.loop(tokens, _ROUNDED_TOKENS) as first:
            held = (tokens - first).minimum(e.integer(_ROUNDED_TOKENS))
            with e.loop(held, unroll=False) as token:
                prefetcher.take_turn()
                own_factors = factors + (first + token) * factor_stride
                block.round_factors(own_factors, lambda i: e.load(scales + i * size), rounded + token * rounded_bytes)
            with e.loop(held // tall * tall, tall, unroll=False) as token:
                add_tile(chunk, stop - chunk, first, token, tall)
            if tall > 1:
                with e.loop(held, 1, held // tall * tall, unroll=False) as token:
                    add_tile(chunk, stop - chunk, first, token, 1)


def block_gemv(format: str) -> Callable[..., None]:
    """The kernel for a format, to be compiled. It cuts the list into blocks, and says which to fetch meanwhile."""

    def gemv(
        data: int,
        stride: int,
        columns: int,
        rows: np.ndarray,
        count: int,
        factors: np.ndarray,
        factor_stride: int,
        tokens: int,
        out: np.ndarray,
        out_stride: int,
        scratch: np.ndarray,
        gemm: int,
    ) -> None:
        current = pointer_to(scratch, np.int64)  # (ROW_BLOCK,) the addresses of the block's rows
        coming = at(current, ROW_BLOCK)  # (2 * ROW_BLOCK,) those of the rows to fetch
        panel = at(coming, 2 * ROW_BLOCK)
        span = _span(stride)
        first, stop = 0, _block_end(rows, 0, count)
        fetched = min(max(stop, _LEAST_AHEAD), count)
        coming[2 * ROW_BLOCK - 1] = _touch(data, stride, rows, fetched)
        while first < count:
            size, next_stop = stop - first, _block_end(rows, stop, count)
            for i in range((size + QUAD - 1) // QUAD * QUAD):
                current[i] = data + rows[min(first + i, stop - 1)] * stride
            wanted = min(max(next_stop, stop + _LEAST_AHEAD), count)
            depth = max(wanted - fetched + STREAMS - 1, 0) // STREAMS
            for i in range(depth):
                for stream in range(STREAMS):
                    place = min(fetched + stream * depth + i, count - 1)
                    coming[i * STREAMS + stream] = data + rows[place] * stride & -CACHE_LINE
            own = at(factors, first)
            if tokens == 1:
                gemv_block(format, current, size, columns, own, out, coming, depth, span)
            else:
                own_bytes, out_bytes = 4 * factor_stride, 4 * out_stride
                gemm_block(
                    format, current, size, columns, own, own_bytes, tokens, out, out_bytes, panel, coming, depth, span
                )
            first, stop, fetched = stop, next_stop, fetched + depth * STREAMS

    return gemv


@helper
def _block_end(rows: np.ndarray, first: int, count: int) -> int:
    """The place in the list at which the block of ``rows[first]`` ends."""
    if first == count:
        return count
    last_row, stop, leap = rows[first] | ROW_BLOCK - 1, first + 1, ROW_BLOCK // 2
    while leap:  # a bisection, which has no branch to mispredict
        place = stop + leap - 1
        stop += leap * ((place < count) & (rows[min(place, count - 1)] <= last_row))
        leap //= 2
    return stop


@helper
def _touch(data: int, stride: int, rows: np.ndarray, count: int) -> int:
    """Load the first rows all at once, since nothing prefetched them. Store the result, or the loads are dropped."""
    seen = 0
    for offset in range(0, stride, CACHE_LINE):
        for i in range(count):
            seen += pointer_to(data + rows[i] * stride, np.uint8)[offset]
    return seen


@helper
def _span(stride: int) -> int:
    """The bytes of the most cache lines that a row lies on."""
    latest_start = CACHE_LINE - min(stride & -stride, CACHE_LINE)
    return (latest_start + stride + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
