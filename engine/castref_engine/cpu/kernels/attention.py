"""Rotary embeddings, the write to the KV cache, and grouped-query attention over its pages.

For each layer and KV head, a page holds keys as (head_dim, PAGE) and then values as (PAGE, width). Both products
of attention are then sums of scaled rows, which need no horizontal adds. An output is summed in the same order
whatever the tile, so a head's bits do not depend on the heads beside it.

In int8, a float32 scale for each key and then for each value follows. A key's few outlier channels would set its
scale, so keys are stored after a Hadamard transform, which spreads those over all channels. Queries take the same
transform, which keeps the scores.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import float32, int64
from numba.types import CPointer

from castref_engine.cpu.kernels.codecs import FLOAT_CODECS
from castref_engine.cpu.kernels.elementwise import (
    absorb_scores,
    cap_row,
    gate_row,
    hadamard_across_vectors,
    hadamard_in_vectors,
    multiply_row,
)
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace, clear, copy
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import at, call, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.simd.vectors import F32, I8, I32, ROUNDER, Emitter, Value, Variable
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


class Heads(NamedTuple):
    """A thread's scratch for the query heads of one group."""

    scores: Rows  # (group, PAGE)
    weighted: Rows  # (group, width)
    running: np.ndarray  # (group, 2), as in `absorb_scores`


class Attention(NamedTuple):
    space: Workspace
    heads: Packed  # `Heads` for each thread
    qkv: Rows
    out: Rows
    rotations: Rows  # (T, head_dim): cosines, then sines
    positions: np.ndarray  # (T,)
    page_tables: np.ndarray  # (T,) the address of each token's page addresses, which are (pages, parts)
    parts: int  # of the cache, one for each distinct window
    part: int  # this layer's
    layer_offset: int  # bytes from a page's start to this layer's heads
    window: int  # the positions that a token sees, its own among them
    normalise: bool  # whether query and key heads pass through an RMSNorm
    query_gain: np.ndarray
    key_gain: np.ndarray
    stores: bool  # whether the layer has keys and values of its own
    value_start: int  # from a key in `qkv` to its value; 0 if keys serve as values
    normalise_values: bool
    value_gain: np.ndarray  # ones
    eps: float
    query_scale: float
    growth_rate: float  # these two as in `QueryGrowth`
    growth_span: int
    cap: float  # a soft cap on the scores, or 0
    n_heads: int
    n_kv_heads: int
    head_dim: int
    width: int  # head_dim, rounded up to whole tiles
    element_bytes: int  # of the cache: 4, 2 or 1
    head_bytes: int  # of one KV head in one page
    product: int  # the address of a `cache_product`


def head_bytes(head_dim: int, width: int, element_bytes: int) -> int:
    """The bytes of one KV head in one page."""
    scale_bytes = 2 * 4 if element_bytes == 1 else 0
    return PAGE * ((head_dim + width) * element_bytes + scale_bytes)


@helper
def _keys_at(args: Attention, token: int, page: int, kv_head: int) -> int:
    start = pointer_to(args.page_tables[token], np.int64)[page * args.parts + args.part]
    return start + args.layer_offset + kv_head * args.head_bytes


@helper
def _scales_at(args: Attention, keys: int) -> np.ndarray:
    """(2, PAGE): the scales of an int8 page's keys and values."""
    return pointer_to(keys + PAGE * (args.head_dim + args.width), np.float32)


@helper
def _store_bytes(address: int, stride: int, head: np.ndarray, size: int) -> np.float32:
    """Write a head in 255 levels, and return their kernel. It is NaN if any entry is, so NaN reaches the logits."""
    bits, largest = pointer_to(head, np.int32), 0
    for i in range(size):
        largest = max(largest, bits[i] & 0x7FFFFFFF)  # magnitudes are ordered as their bits are, with NaN on top
    scale = np.float32(np.int32(largest).view(np.float32) / 127)
    inverse, codes = np.float32(1 / scale if scale > 1e-30 else 0), pointer_to(address, np.int8)
    for i in range(size):
        codes[i * stride] = np.float32(head[i] * inverse + np.float32(ROUNDER)).view(np.int32)
    return scale


@helper
def _hadamard(head: np.ndarray, size: int) -> None:
    """Transform each run of the largest power of two that divides ``size``. Dot products grow by that factor."""
    span = 1
    if size % _LANES == 0:
        hadamard_in_vectors(head, size)
        span = _LANES
    while size & (2 * span - 1) == 0:
        if span >= _LANES:
            hadamard_across_vectors(head, size, span)
        else:
            for pair in range(size // 2):
                i = pair + (pair & -span)
                head[i], head[i + span] = head[i] + head[i + span], head[i] - head[i + span]
        span *= 2


@helper
def _store(address: int, element_bytes: int, line: int, column: int, value: np.float32) -> None:
    """Write the cache so that reading it by planes gives the columns in order."""
    if element_bytes == 4:
        pointer_to(address, np.float32)[line + column] = value
    else:
        bits = np.int64(np.float32(value).view(np.uint32))
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0
        place = (column & -2 * _LANES) + 2 * (column & _LANES - 1) + (column & _LANES != 0)
        pointer_to(address, np.uint16)[line + place] = rounded


@helper
def _normalise(head: np.ndarray, gain: np.ndarray, size: int, eps: float) -> None:
    squares = 0.0
    for i in range(size):
        squares += head[i] * head[i]
    scale = np.float32(1 / np.sqrt(squares / size + eps))
    for i in range(size):
        head[i] *= scale * gain[i]


def rotate_and_store(arguments: Packed, thread: int, threads: int) -> None:
    """Rotate queries and keys, scale the queries, and add each token's keys and values to its cache."""
    args = arguments[0]
    tokens, size, half = args.space.counts[TOKENS], args.head_dim, args.head_dim // 2
    group = args.n_heads // args.n_kv_heads
    in_bytes = args.element_bytes == 1
    query_scale = args.query_scale / (size & -size if in_bytes else 1)
    start, stop = share(args.n_kv_heads * tokens, thread, threads, 1)
    for item in range(start, stop):
        kv_head, token = item // tokens, item % tokens
        cos, sin = row(args.rotations, token), at(row(args.rotations, token), half)
        key = at(row(args.qkv, token), (args.n_heads + kv_head) * size)
        growth = 1 + args.growth_rate * math.log(1 + args.positions[token] // args.growth_span)
        value = args.heads[thread].weighted.data
        if args.stores:  # first, since it may be the key
            copy(at(key, args.value_start), value, size)
            if args.normalise_values:
                _normalise(value, args.value_gain, size, args.eps)
        for member in range(group + args.stores):
            head = key if member == group else at(row(args.qkv, token), (kv_head * group + member) * size)
            scale = np.float32(1 if member == group else query_scale * growth)
            if args.normalise:
                _normalise(head, args.key_gain if member == group else args.query_gain, size, args.eps)
            for i in range(half):
                a, b = head[i], head[half + i]
                head[i], head[half + i] = (a * cos[i] - b * sin[i]) * scale, (b * cos[i] + a * sin[i]) * scale
            if in_bytes:
                _hadamard(head, size)
        if not args.stores:
            continue
        page, slot = args.positions[token] // PAGE, args.positions[token] % PAGE
        keys = _keys_at(args, token, page, kv_head)
        if in_bytes:
            scales = _scales_at(args, keys)
            scales[slot] = _store_bytes(keys + slot, PAGE, key, size)
            scales[PAGE + slot] = _store_bytes(keys + size * PAGE + slot * args.width, 1, value, size)
        else:
            for i in range(size):
                _store(keys, args.element_bytes, i * PAGE, slot, key[i])
                _store(keys, args.element_bytes, size * PAGE + slot * args.width, i, value[i])


def attend(arguments: Packed, thread: int, threads: int) -> None:
    """Threads split the query heads, and take those of a group together so that its cache is read once."""
    args = arguments[0]
    tokens, group = args.space.counts[TOKENS], args.n_heads // args.n_kv_heads
    item, stop = share(args.n_heads * tokens, thread, threads, 1)
    while item < stop:
        kv_head, token, member = item // (group * tokens), item // group % tokens, item % group
        count = min(group - member, stop - item)
        _attend_group(args, args.heads[thread], token, kv_head, kv_head * group + member, count)
        item += count


@helper
def _attend_group(args: Attention, own: Heads, token: int, kv_head: int, first_head: int, count: int) -> None:
    size, width, length = args.head_dim, args.width, args.positions[token] + 1
    key_bytes, apart = size * PAGE * args.element_bytes, args.head_bytes // STREAMS
    queries, scores, weighted = at(row(args.qkv, token), first_head * size), own.scores, own.weighted
    for head in range(count):
        own.running[2 * head], own.running[2 * head + 1] = -np.inf, 0
        clear(row(weighted, head), width)
    oldest, pages = max(length - args.window, 0), (length + PAGE - 1) // PAGE
    for page in range(oldest // PAGE, pages):
        keys, filled = _keys_at(args, token, page, kv_head), min(PAGE, length - page * PAGE)
        values, scales = keys + key_bytes, _scales_at(args, keys)
        # The two products prefetch the next page, or after the last one the next KV head's first.
        if page + 1 < pages:
            coming = _keys_at(args, token, page + 1, kv_head)
        else:
            coming = _keys_at(args, token, oldest // PAGE, kv_head + 1)
        for head in range(count):
            clear(row(scores, head), PAGE)
        call(args.product, (queries, size, count, keys, size, PAGE, scores.data, scores.stride, coming, apart))
        for head in range(count):
            own_scores = row(scores, head)
            if args.element_bytes == 1:
                multiply_row(PAGE, own_scores, scales)
            if args.cap:
                cap_row(PAGE, own_scores, np.float32(args.cap))
            for slot in range(oldest - page * PAGE):
                own_scores[slot] = -np.inf
            absorb_scores(PAGE, own_scores, filled, at(own.running, 2 * head), row(weighted, head), width)
            if args.element_bytes == 1:
                multiply_row(PAGE, own_scores, at(scales, PAGE))
        coming += key_bytes // STREAMS
        weights, stride = scores.data, scores.stride
        call(
            args.product, (weights, stride, count, values, filled, width, weighted.data, weighted.stride, coming, apart)
        )
    for head in range(count):
        source, out = row(weighted, head), at(row(args.out, token), (first_head + head) * size)
        scale = np.float32(1) / own.running[2 * head + 1]
        for i in range(size):
            out[i] = source[i] * scale


class HeadGates(NamedTuple):
    space: Workspace
    out: Rows
    gates: Rows
    size: int


def gate_heads(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    start, stop = share(args.space.counts[TOKENS], thread, threads, 1)
    for token in range(start, stop):
        gate_row(row(args.out, token), row(args.gates, token), args.size)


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
    totals = [[Variable(e.load(place)) for place in head] for head in places]
    with e.loop(depth) as k:
        coming = ahead + k % STREAMS * apart + k // STREAMS * read
        for line in range(0, read, CACHE_LINE):
            e.prefetch(coming + line)
        factors = [e.splat(e.load_scalar(a + a_stride * m + k * 4)) for m in range(height)]
        for i, value in enumerate(_load_columns(e, format, b + k * b_stride, vectors)):
            for factor, row_totals in zip(factors, totals, strict=True):
                row_totals[i].value = e.fma(factor, value, row_totals[i].value)
    for head, row_totals in zip(places, totals, strict=True):
        for place, total in zip(head, row_totals, strict=True):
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
