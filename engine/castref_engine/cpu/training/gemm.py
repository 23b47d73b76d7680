"""The trainer's GEMM of float32 matrices. Unless it is exact, inputs are rounded to bf16 where that is faster.

A *word* is one float, or two bf16 values that follow each other along the summed axis. The left matrix is packed
into words once. Each thread then packs a strip of the right one, a tile wide, which stays in its second-level cache
while the left one streams past. An output's sum has the same order on any number of threads.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from castref_engine.cpu.kernels.tiles import gemm_width
from castref_engine.cpu.runtime.team import Team
from castref_engine.cpu.simd.primitive import Address
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.simd.vectors import F32, Emitter, Value, Variable
from castref_engine.cpu.training.bulk import Bulk, Worker
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

_HEIGHT = 6  # of a tile
_DEPTH = 1024  # words of a strip: 256 KB with AVX-512
_RUN = 4  # words that are packed together: more rows at a stride of some KB would evict each other
_LINE_WORDS = CACHE_LINE // 4
_WORD_VALUES = {"f32": 1, "bf16": 2}


def _load(e: Emitter, address: Value, count: int, valid: Value | None) -> Value:
    return e.load(address, F32, count, None if valid is None else e.below(valid, count))


def _words_along(e: Emitter, kind: str, row: Value, word: Value, depth: Value) -> Value:
    """A vector of words, from a line of floats that runs along the summed axis."""
    size = _WORD_VALUES[kind]
    values = _load(e, row + word * (4 * size), size * e.lanes, depth - word * size)
    parts = [values.pick(range(part, len(values), size)) for part in range(size)]
    return e.pairs(*parts).view(F32) if size == 2 else values


def _words_across(
    e: Emitter, kind: str, first: Value, stride: Value, word: Value, depth: Value, valid: Value, count: int
) -> Value:
    """One word from each of ``count`` neighbouring lines, of which ``valid`` exist."""
    size = _WORD_VALUES[kind]
    places = [word * size + part for part in range(size)]
    parts = [_load(e, first + k * stride, count, valid.unless(depth <= k, 0)) for k in places]
    return e.pairs(*parts).view(F32) if size == 2 else parts[0]


def _transposed(vectors: list[Value]) -> list[Value]:
    count = len(vectors)
    halves = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, count // 2)]
    for _ in range(count.bit_length() - 1):
        vectors = [vectors[i].pick(half, vectors[i + count // 2]) for i in range(count // 2) for half in halves]
    return vectors


def _ceiling(count: Value, size: int) -> Value:
    return (count + (size - 1)) // size


@Bulk
def pack_left(
    e: Emitter,
    worker: Worker,
    kind: str,
    order: str,
    a: Address,
    stack_stride: Value,
    stride: Value,
    stacks: Value,
    height: Value,
    depth: Value,
    out: Address,
    tile_bytes: Value,
) -> None:
    """Each tile's rows as (6, words) if they are contiguous in ``a``, and otherwise as (words, 6)."""
    tiles, words = _ceiling(height, _HEIGHT), _ceiling(depth, _WORD_VALUES[kind])
    if order == "rows":
        with worker.items(e, stacks * height) as item:
            stack, row = item // height, item % height
            target = out + stack * tiles * tile_bytes + row * (tile_bytes // _HEIGHT)
            with e.loop(words, e.lanes) as word:
                e.store(target + word * 4, _words_along(e, kind, a + stack * stack_stride + row * stride, word, depth))
        return
    runs = _ceiling(words, _RUN)
    with worker.items(e, stacks * runs) as item, e.loop(tiles) as tile:
        stack, start = item // runs, item % runs * _RUN
        source, target = a + stack * stack_stride + tile * (4 * _HEIGHT), out + (stack * tiles + tile) * tile_bytes
        with e.loop(words.minimum(start + _RUN), 1, start) as word:
            packed = _words_across(e, kind, source, stride, word, depth, height - tile * _HEIGHT, 8)
            e.store(target + word * (4 * _HEIGHT), packed.pick(range(_HEIGHT)))


def _pack_strip(
    e: Emitter, kind: str, order: str, b: Value, stride: Value, width: Value, depth: Value, out: Value
) -> None:
    """The first columns of ``b`` as (words, a tile's width)."""
    words, size = _ceiling(depth, _WORD_VALUES[kind]), gemm_width(e.target)
    if order == "rows":
        with e.loop(words) as word:
            for column in range(0, size, e.lanes):
                for ahead in range(_WORD_VALUES[kind]):  # the processor does not foresee such long strides
                    e.prefetch(b + ((word + 8) * _WORD_VALUES[kind] + ahead) * stride + 4 * column, soon=False)
                packed = _words_across(e, kind, b + 4 * column, stride, word, depth, width - column, e.lanes)
                e.store(out + word * (4 * size) + 4 * column, packed)
        return
    with e.loop(e.integer(size), e.lanes) as first, e.loop(words, e.lanes) as word:
        lines = [b + (first + i).minimum(width - 1) * stride for i in range(e.lanes)]
        for i, packed in enumerate(_transposed([_words_along(e, kind, line, word, depth) for line in lines])):
            e.store(out + (word + i) * (4 * size) + first * 4, packed)


def _tile(
    e: Emitter, kind: str, left: Callable[[int, Value], Value], strip: Value, words: Value
) -> list[list[Variable]]:
    size = gemm_width(e.target)
    totals = [[Variable(e.constant(0.0)) for _ in range(0, size, e.lanes)] for _ in range(_HEIGHT)]
    with e.loop(words) as word:
        values = [e.load(strip + word * (4 * size) + 4 * column) for column in range(0, size, e.lanes)]
        for m, row in enumerate(totals):
            factor = e.splat(e.load_scalar(left(m, word)))
            for total, value in zip(row, values, strict=True):
                paired = kind == "bf16"
                total.value = e.pair_dot(total.value, factor, value) if paired else e.fma(factor, value, total.value)
    return totals


@Bulk
def multiply(
    e: Emitter,
    worker: Worker,
    kind: str,
    left_order: str,
    order: str,
    packed: Address,
    tile_bytes: Value,
    b: Address,
    b_stack_stride: Value,
    b_stride: Value,
    out: Address,
    out_stack_stride: Value,
    out_stride: Value,
    stacks: Value,
    height: Value,
    width: Value,
    depth: Value,
    add: Value,
    strips: Address,
) -> None:
    size = gemm_width(e.target)
    tiles = _ceiling(height, _HEIGHT)
    columns = _ceiling(width, size)
    strip = strips + worker.thread * (4 * size * _DEPTH)
    stop, start = worker.share(stacks * columns * tiles)
    with e.loop((stop + tiles - 1) // tiles, 1, start // tiles) as item:
        stack, column = item // columns, item % columns * size
        source = b + stack * b_stack_stride + (column * 4 if order == "rows" else column * b_stride)
        _pack_strip(e, kind, order, source, b_stride, width - column, depth, strip)
        masks = [e.below(width - column - lane) for lane in range(0, size, e.lanes)]
        with e.loop(tiles.minimum(stop - item * tiles), 1, (start - item * tiles).maximum(0)) as tile:
            rows = [
                out + stack * out_stack_stride + (tile * _HEIGHT + m) * out_stride + column * 4 for m in range(_HEIGHT)
            ]
            for row in rows:
                for line in range(0, 4 * size, CACHE_LINE):
                    e.prefetch(row + line, soon=False)
            own = packed + (stack * tiles + tile) * tile_bytes

            def left(m: int, word: Value, own: Value = own) -> Value:
                if left_order == "rows":
                    return own + tile_bytes // _HEIGHT * m + word * 4
                return own + word * (4 * _HEIGHT) + 4 * m

            totals = _tile(e, kind, left, strip, _ceiling(depth, _WORD_VALUES[kind]))
            for m, (row, row_totals) in enumerate(zip(rows, totals, strict=True)):
                places = [(row + 4 * e.lanes * i, total) for i, total in enumerate(row_totals)]
                with e.when(tile * _HEIGHT + m < height):
                    with e.when(e.integer(0) < add):
                        for (place, total), mask in zip(places, masks, strict=True):
                            total.value += e.load(place, mask=mask)
                    for (place, total), mask in zip(places, masks, strict=True):
                        e.store(place, total.value, mask)


class Gemm:
    def __init__(self, team: Team) -> None:
        self._team, self._packed = team, aligned_zeros((0,))
        self._strips = aligned_zeros((team.threads, _DEPTH, gemm_width(HOST)))

    def __call__(self, a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool, exact: bool = False) -> None:
        """``out = a @ b``, or ``+=``, for matrices or stacks of them. Either input may be a transposed view."""
        a, b, out = (x if x.ndim == 3 else x[None] for x in (a, b, out))
        stacks, height, width = out.shape
        fitting = a.shape[:2] == (stacks, height) and b.shape == (stacks, a.shape[2], width) and a.size and b.size
        if not fitting or any(x.dtype != np.float32 for x in (a, b, out)) or _order(out)[0] != "rows":
            raise ValueError(f"cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape} into {out.dtype} {out.shape}")
        kind = "bf16" if HOST.pair_dot and not exact else "f32"
        size = _WORD_VALUES[kind]
        block = round_up(-(-a.shape[2] // -(-a.shape[2] // (size * _DEPTH))), size * _LINE_WORDS)
        tile_words = _HEIGHT * (block // size + _LINE_WORDS)  # the extra line keeps rows out of each other's cache sets
        if len(self._packed) < (needed := stacks * -(-height // _HEIGHT) * tile_words):
            self._packed = aligned_zeros((needed,))
        (a_order, *a_strides), (b_order, *b_strides) = _order(a), _order(b)
        for start in range(0, a.shape[2], block):
            left, right, packed = a[:, :, start : start + block], b[:, start:], (self._packed, 4 * tile_words)
            pack_left(self._team, kind, a_order, left, *a_strides, *left.shape, *packed)
            rest = (*out.strides[:2], *out.shape, left.shape[2], int(add or start > 0), self._strips)
            multiply(self._team, kind, a_order, b_order, *packed, right, *b_strides, out, *rest)


def _order(x: np.ndarray) -> tuple[str, int, int]:
    """Whether a stack's rows or columns are contiguous, and the strides between its matrices and between those."""
    if x.strides[2] == 4 or x.shape[2] == 1:
        return "rows", x.strides[0], x.strides[1]
    if x.strides[1] == 4 or x.shape[1] == 1:
        return "columns", x.strides[0], x.strides[2]
    raise ValueError(f"neither rows nor columns are contiguous with the strides {x.strides}")
