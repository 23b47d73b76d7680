"""`matrix.input_major_gemv` for f32, bf16 and int8, whose weights are widened to floats.

A few tokens each take a GEMV over the stored rows. More share a panel of widened rows, and a GEMM with it. Either way
an output is summed in the same order, so a token's result does not depend on the tokens beside it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numba import float32, int64
from numba.types import CPointer

from castref_engine.cpu.kernels.codecs import CODECS, FLOAT_CODECS, WIDENED_CODECS
from castref_engine.cpu.kernels.tiles import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    TILE_ROWS,
    gemm_width,
    row_addresses,
    tile_places,
)
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import at, call
from castref_engine.cpu.runtime.records import helper
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.simd.vectors import F32, I32, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

_GEMM_WIDTH = gemm_width(HOST)
_PREFETCH_BYTES = 4096  # how far reads run ahead of the arithmetic
_GEMV_TOKENS = 3  # up to this many tokens, widening for each costs less than a panel


def widened_gemv(format: str) -> Callable[..., None]:
    """The kernel for a format, to be compiled."""
    paired, strip = CODECS[format].paired(HOST), CODECS[format].planes * HOST.lanes
    panel_rows = PANEL_ROWS << paired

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
        panel: np.ndarray,
        gemm: int,
    ) -> None:
        if tokens <= _GEMV_TOKENS:
            distance = _rows_ahead(stride)
            for first in range(0, count, TILE_ROWS):
                for token in range(tokens):
                    own, sums = at(factors, token * factor_stride), at(out, token * out_stride)
                    gemv_tile(format, data, stride, columns, rows, first, first + distance, count, own, sums)
            return
        for token in range(tokens if paired else 0):
            pair_factors(at(factors, token * factor_stride), count)
        for first in range(0, count, panel_rows):
            depth = min(panel_rows, count - first)
            words = (depth + paired) >> paired
            # The next panel's rows are fetched meanwhile, a piece at a time, if none between them is dead.
            low, high = min(first + depth, count - 1), min(first + 2 * depth, count) - 1
            coming = (high - low + 1) * stride if rows[high] - rows[low] == high - low else 0
            ahead, piece = data + rows[low] * stride, coming // ((columns - 1) // PANEL_COLUMNS + 1)
            for start in range(0, columns, PANEL_COLUMNS):
                stop = min(start + PANEL_COLUMNS, columns)
                for k in range(words):
                    place, line = first + (k << paired), at(panel, k * PANEL_COLUMNS)
                    if paired:
                        second = data + rows[min(place + 1, count - 1)] * stride
                        pair_rows(data + rows[place] * stride, second, start, stop, line)
                    else:
                        widen_row(format, data + rows[place] * stride, columns, start, stop, line)
                width = (stop - start + strip - 1) // strip * strip
                operands = (at(factors, first >> paired), factor_stride, tokens, panel, 4 * PANEL_COLUMNS, words, width)
                call(gemm, operands + (at(out, start), out_stride, ahead, piece))  # noqa: RUF005
                ahead += piece

    return gemv


@functools.cache
def gemm_kernel(format: str) -> int:
    """``out[:height, :width] += a[:height, :depth] @ b``, for ``b`` in a float format; see `gemm_tile`."""
    element_bytes = 2 if format == "bf16" else 4

    def gemm(
        a: np.ndarray,
        a_stride: int,
        height: int,
        b: int,
        b_bytes: int,
        depth: int,
        width: int,
        out: np.ndarray,
        out_stride: int,
        ahead: int,
        ahead_bytes: int,
    ) -> None:
        tiles = ((width - 1) // _GEMM_WIDTH + 1) * ((height + 5) // 6)
        pace = (ahead_bytes + tiles * depth - 1) // (tiles * depth)
        a_bytes, out_bytes, end = 4 * a_stride, 4 * out_stride, ahead + ahead_bytes
        for column in range(0, width, _GEMM_WIDTH):
            m, part = 0, b + column * element_bytes
            while m < height:
                left, sums = at(a, m * a_stride), at(out, m * out_stride + column)
                if height - m >= 6:
                    gemm_tile(format, 6, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, pace)
                    m += 6
                elif height - m >= 4:
                    gemm_tile(format, 4, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, pace)
                    m += 4
                elif height - m == 3:
                    gemm_tile(format, 3, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, pace)
                    m += 3
                else:
                    gemm_tile(format, 1, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, pace)
                    m += 1
                ahead += pace * depth
                pace = pace if ahead < end else 0

    types = (CPointer(float32), int64, int64, int64, int64, int64, int64, CPointer(float32), int64, int64, int64)
    return compile_kernel(gemm, *types, variant=format).address


@helper
def _rows_ahead(stride: int) -> int:
    return (_PREFETCH_BYTES // (TILE_ROWS * stride) + 1) * TILE_ROWS


@primitive
def gemv_tile(
    e: Emitter,
    format: str,
    data: Address,
    stride: Value,
    columns: Value,
    rows: Address,
    first: Value,
    ahead: Value,
    count: Value,
    factors: Address,
    out: Address,
) -> None:
    """``out += factors[first + i] * row rows[first + i]`` for one token, in plane order. Strides are in bytes."""
    codec = WIDENED_CODECS[format]
    current, coming = (row_addresses(e, data, stride, rows, tile_places(start, count)) for start in (first, ahead))
    loaded = e.load(factors + first * 4, F32, TILE_ROWS, e.below(count - first, TILE_ROWS))
    if codec.paired(e.target):  # as `pair_factors` rounds them
        loaded = (e.pairs(loaded, loaded) << 16).view(F32)
    scales = [loaded.pick([i] * e.lanes) for i in range(TILE_ROWS)]
    for strip in codec.strips(e, columns):
        places = [out + (strip.column + plane * e.lanes) * 4 for plane in range(codec.planes)]
        totals = [e.load(place) for place in places]
        for row, later, scale in zip(current, coming, scales, strict=True):
            codec.prefetch(e, [later], strip)
            weights = codec.widen(e, row, columns, strip)
            totals = [e.fma(scale, weight, total) for weight, total in zip(weights, totals, strict=True)]
        for place, total in zip(places, totals, strict=True):
            e.store(place, total)
    codec.prefetch_rest(e, coming, columns, stride)


@primitive
def widen_row(e: Emitter, format: str, row: Address, columns: Value, start: Value, stop: Value, out: Address) -> None:
    """Columns ``start`` to ``stop`` of a row as floats, in plane order."""
    codec = WIDENED_CODECS[format]
    for strip in codec.strips(e, stop, start):
        for plane, weights in enumerate(codec.widen(e, row, columns, strip)):
            e.store(out + (strip.column - start + plane * e.lanes) * 4, weights)


@primitive
def pair_rows(e: Emitter, first: Address, second: Address, start: Value, stop: Value, out: Address) -> None:
    """Like `widen_row`, with a word for each column of two bf16 rows.

    `Emitter.pair_dot` adds the upper halves' product first and rounds after each, so it equals two plain strips.
    """
    for strip in FLOAT_CODECS["bf16"].strips(e, stop, start):
        upper, lower = (e.load(row + strip.column * 2, I32) for row in (first, second))
        for plane, words in enumerate([upper << 16 | lower & 0xFFFF, upper & -0x10000 | lower >> 16 & 0xFFFF]):
            e.store(out + (strip.column - start + plane * e.lanes) * 4, words)


@primitive
def pair_factors(e: Emitter, factors: Address, count: Value) -> None:
    """Turn floats into the words that go with `pair_rows`, in place. An odd count is filled up with a zero."""
    with e.loop(count, 2 * e.lanes) as first:
        values = e.load(factors + first * 4, F32, 2 * e.lanes, e.below(count - first, 2 * e.lanes))
        e.store(factors + first * 2, e.pairs(*reversed(FLOAT_CODECS["bf16"].split(values))))


@primitive
def gemm_tile(
    e: Emitter,
    format: str,
    height: int,
    a: Address,
    a_stride: Value,
    b: Address,
    b_stride: Value,
    depth: Value,
    out: Address,
    out_stride: Value,
    ahead: Address,
    pace: Value,
) -> None:
    """``out[m] += a[m, k] * b[k]`` over k, for `gemm_width` columns of a float format, in plane order.

    In the format "pairs", ``a`` and ``b`` hold the words of `pair_factors` and `pair_rows`.
    Each k also prefetches the next ``pace`` bytes, up to two lines, from ``ahead``.
    """
    codec, size = FLOAT_CODECS["f32" if format == "pairs" else format], e.target.vector_bytes
    vectors = gemm_width(e.target) // e.lanes
    places = [[out + out_stride * m + i * size for i in range(vectors)] for m in range(height)]
    totals = [[Variable(e.load(place)) for place in row] for row in places]
    with e.loop(depth) as k:
        for line in range(2 if height < 4 or format == "pairs" else 1):
            e.prefetch(ahead + k * pace + line * CACHE_LINE, soon=False)
        words = [e.load(b + k * b_stride + i * size, I32) for i in range(vectors // codec.planes)]
        values = [plane for word in words for plane in codec.widen_words(word)]
        for m, row_totals in enumerate(totals):
            factor = e.splat(e.load_scalar(a + a_stride * m + k * 4))
            for total, value in zip(row_totals, values, strict=True):
                paired = format == "pairs"
                total.value = e.pair_dot(total.value, factor, value) if paired else e.fma(factor, value, total.value)
    for row, row_totals in zip(places, totals, strict=True):
        for place, total in zip(row, row_totals, strict=True):
            e.store(place, total.value)
