"""The inner loops over weights, each written once for every format and processor.

Whatever a tile's shape, an output is summed in the same order. That is what makes a token's result independent
of the tokens computed beside it. Strides are in bytes.
"""

from __future__ import annotations

from castref_engine.cpu.kernels.codecs import CODECS, FLOAT_CODECS, WIDENED_CODECS
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import Target
from castref_engine.cpu.simd.vectors import F32, I32, I64, Emitter, Operand, Value, Variable
from castref_engine.memory import CACHE_LINE

# Four rows share each load of activations, and their four streams keep more reads in flight than one.
TILE_ROWS = 4
PANEL_COLUMNS = 128  # a whole number of steps in every format


def mix_width(target: Target) -> int:
    """The columns of a mix tile. Six rows of them take three quarters of the registers."""
    return target.registers // 8 * target.lanes


def tile_places(first: Value, count: Value, apart: Operand = 1, height: int = TILE_ROWS) -> list[Value]:
    """A tile's places in a list of rows. Past the list's end its last row stands in, never an unlisted one."""
    return [(first + apart * i).minimum(count - 1) for i in range(height)]


def row_addresses(e: Emitter, data: Value, stride: Value, rows: Value, places: list[Value]) -> list[Value]:
    return [data + e.load_scalar(rows + place * 4, I32).to(I64) * stride for place in places]


@primitive
def prepare_row(e: Emitter, format: str, x: Address, columns: Value, prepared: Address) -> None:
    """Put one token's activations in the form that `dots.dot_run` reads. They are filled up with zeros."""
    codec = CODECS[format]
    size = codec.planes * e.lanes
    with e.loop(columns + PANEL_COLUMNS // 4, size, columns // size * size) as column:
        for i in range(codec.prepared_vectors(e)):
            e.store(prepared + (column // size * codec.prepared_vectors(e) + i) * (4 * e.lanes), e.constant(0.0))
    for step in codec.steps(e, columns, multiple=1):
        mask = None if step.remaining is None else e.below(step.remaining, size)
        for i, vector in enumerate(codec.prepare(e, e.load(x + step.column * 4, F32, size, mask))):
            e.store(prepared + (step.column // size * codec.prepared_vectors(e) + i) * (4 * e.lanes), vector)


@primitive
def spread_tile(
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
    """``out += factors[first + i] * row rows[first + i]`` for one token, in plane order."""
    codec = WIDENED_CODECS[format]
    current, coming = (row_addresses(e, data, stride, rows, tile_places(start, count)) for start in (first, ahead))
    loaded = e.load(factors + first * 4, F32, TILE_ROWS, e.below(count - first, TILE_ROWS))
    if codec.paired(e.target):  # as `pair_factors` rounds them
        loaded = (e.pairs(loaded, loaded) << 16).view(F32)
    scales = [loaded.pick([i] * e.lanes) for i in range(TILE_ROWS)]
    for step in codec.steps(e, columns):
        places = [out + (step.column + plane * e.lanes) * 4 for plane in range(codec.planes)]
        totals = [e.load(place) for place in places]
        for row, later, scale in zip(current, coming, scales, strict=True):
            codec.prefetch(e, [later], step)
            weights = codec.widen(e, row, columns, step)
            totals = [e.fma(scale, weight, total) for weight, total in zip(weights, totals, strict=True)]
        for place, total in zip(places, totals, strict=True):
            e.store(place, total)
    codec.prefetch_rest(e, coming, columns, stride)


@primitive
def widen_row(e: Emitter, format: str, row: Address, columns: Value, start: Value, stop: Value, out: Address) -> None:
    """Columns ``start`` to ``stop`` of a row as floats, in plane order."""
    codec = WIDENED_CODECS[format]
    for step in codec.steps(e, stop, start):
        for plane, weights in enumerate(codec.widen(e, row, columns, step)):
            e.store(out + (step.column - start + plane * e.lanes) * 4, weights)


@primitive
def pair_rows(e: Emitter, first: Address, second: Address, start: Value, stop: Value, out: Address) -> None:
    """Like `widen_row`, with a word for each column of two bf16 rows.

    `Emitter.pair_dot` adds the upper halves' product first and rounds after each, so it equals two plain steps.
    """
    for step in FLOAT_CODECS["bf16"].steps(e, stop, start):
        upper, lower = (e.load(row + step.column * 2, I32) for row in (first, second))
        for plane, words in enumerate([upper << 16 | lower & 0xFFFF, upper & -0x10000 | lower >> 16 & 0xFFFF]):
            e.store(out + (step.column - start + plane * e.lanes) * 4, words)


@primitive
def pair_factors(e: Emitter, factors: Address, count: Value) -> None:
    """Turn floats into the words that go with `pair_rows`, in place. An odd count is filled up with a zero."""
    with e.loop(count, 2 * e.lanes) as first:
        values = e.load(factors + first * 4, F32, 2 * e.lanes, e.below(count - first, 2 * e.lanes))
        e.store(factors + first * 2, e.pairs(*reversed(FLOAT_CODECS["bf16"].split(values))))


@primitive
def mix_tile(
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
    ahead_step: Value,
) -> None:
    """``out[m] += a[m, k] * b[k]`` over k, for `mix_width` columns of a float format, in plane order.

    In the format "pairs", ``a`` and ``b`` hold the words of `pair_factors` and `pair_rows`.
    Each k also prefetches the next ``ahead_step`` bytes, up to two lines, from ``ahead``.
    """
    codec, size = FLOAT_CODECS["f32" if format == "pairs" else format], e.target.vector_bytes
    vectors = mix_width(e.target) // e.lanes
    places = [[out + out_stride * m + i * size for i in range(vectors)] for m in range(height)]
    totals = [[Variable(e.load(place)) for place in row] for row in places]
    with e.loop(depth) as k:
        for line in range(2 if height < 4 or format == "pairs" else 1):
            e.prefetch(ahead + k * ahead_step + line * CACHE_LINE)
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
