"""The products of attention: a few heads' factors times the rows of one page of keys or values.

An output is summed in the same order whatever the tile, so a head's bits do not depend on the heads beside it.
"""

from __future__ import annotations

import functools

import numpy as np
from numba import float32, int64
from numba.types import CPointer

from castref_engine.cpu.kernels.codecs import FLOAT_CODECS
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.simd.vectors import F32, I8, I32, Emitter, Value, Variable
from castref_engine.kvcache import PAGE
from castref_engine.memory import CACHE_LINE

ELEMENT_BYTES = {"f32": 4, "bf16": 2, "int8": 1}
# The processor's own prefetcher follows one stream in each 4 KB, so several distant streams read faster than one.
STREAMS = 4
_LANES = HOST.lanes
_VECTORS = 4  # of columns in a tile
TILE_WIDTH = _VECTORS * _LANES
# A lone head needs twice the columns to keep enough multiply-adds in flight.
_LONE_VECTORS = min(2 * _VECTORS, PAGE // _LANES)
_TALLEST = 4 if HOST.registers == 32 else 3  # heads whose sums fit the registers


def _load_columns(e: Emitter, format: str, row: Value, vectors: int) -> list[Value]:
    if format == "int8":
        return [e.load(row + i * e.lanes, I8).to(I32).to(F32) for i in range(vectors)]
    codec = FLOAT_CODECS[format]
    words = [e.load(row + i * e.target.vector_bytes, I32) for i in range(vectors // codec.planes)]
    return [plane for word in words for plane in codec.widen_words(word)]


@primitive
def cache_tile(
    e: Emitter,
    format: str,
    height: int,
    vectors: int,
    a: Address,
    a_stride: Value,
    b: Address,
    b_stride: Value,
    depth: Value,
    out: Address,
    out_stride: Value,
    ahead: Address,
    apart: Value,
) -> None:
    """``out[m] += a[m, k] * b[k]`` over k, for some vectors of columns. Strides are in bytes.

    It prefetches as many bytes as it reads, taking turns among streams that start at ``ahead``, ``apart`` bytes apart.
    """
    read = vectors * e.lanes * ELEMENT_BYTES[format]  # for each k
    places = [[out + out_stride * m + i * e.target.vector_bytes for i in range(vectors)] for m in range(height)]
    totals = [[Variable(e.load(place)) for place in row] for row in places]
    with e.loop(depth) as k:
        coming = ahead + k % STREAMS * apart + k // STREAMS * read
        for line in range(0, read, CACHE_LINE):
            e.prefetch(coming + line)
        factors = [e.splat(e.load_scalar(a + a_stride * m + k * 4)) for m in range(height)]
        for i, value in enumerate(_load_columns(e, format, b + k * b_stride, vectors)):
            for factor, row_totals in zip(factors, totals, strict=True):
                row_totals[i].value = e.fma(factor, value, row_totals[i].value)
    for row, row_totals in zip(places, totals, strict=True):
        for place, total in zip(row, row_totals, strict=True):
            e.store(place, total.value)


@functools.cache
def cache_product(format: str) -> int:
    """The address of ``out[:heads] += a[:heads, :depth] @ b``, for rows of ``width`` elements in ``b``.

    The width is a multiple of `TILE_WIDTH`. The last two arguments are those of `cache_tile`.
    """
    element_bytes = ELEMENT_BYTES[format]
    # Unpacking bf16 takes two more registers, which three heads' whole tile does not leave among sixteen.
    vectors_of_3 = _VECTORS // 2 if format == "bf16" and HOST.registers == 16 else _VECTORS

    def product(
        a: np.ndarray,
        a_stride: int,
        heads: int,
        b: int,
        depth: int,
        width: int,
        out: np.ndarray,
        out_stride: int,
        ahead: int,
        apart: int,
    ) -> None:
        a_row, b_row, out_row, head = 4 * a_stride, width * element_bytes, 4 * out_stride, 0
        for tiles in range((heads + _TALLEST - 1) // _TALLEST, 0, -1):
            height, left, column = (heads - head + tiles - 1) // tiles, at(a, head * a_stride), 0
            while column < width:
                part, sums = b + column * element_bytes, at(out, head * out_stride + column)
                coming = ahead + column * element_bytes * depth // STREAMS
                vectors = _VECTORS
                if height == 1 and column + _LONE_VECTORS * _LANES <= width:
                    cache_tile(format, 1, _LONE_VECTORS, left, a_row, part, b_row, depth, sums, out_row, coming, apart)
                    vectors = _LONE_VECTORS
                elif height == 1:
                    cache_tile(format, 1, _VECTORS, left, a_row, part, b_row, depth, sums, out_row, coming, apart)
                elif height == 2:
                    cache_tile(format, 2, _VECTORS, left, a_row, part, b_row, depth, sums, out_row, coming, apart)
                elif height == 3:
                    cache_tile(format, 3, vectors_of_3, left, a_row, part, b_row, depth, sums, out_row, coming, apart)
                    vectors = vectors_of_3
                else:
                    cache_tile(format, 4, _VECTORS, left, a_row, part, b_row, depth, sums, out_row, coming, apart)
                column += vectors * _LANES
            head += height

    floats = CPointer(float32)
    types = (floats, int64, int64, int64, int64, int64, floats, int64, int64, int64)
    return compile_kernel(product, *types, variant=format).address
