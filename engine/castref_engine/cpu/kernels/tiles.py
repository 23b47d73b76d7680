"""What the products of every format share: the shapes of tiles, and the way into and out of a codec's order."""

from __future__ import annotations

from castref_engine.cpu.kernels.codecs import CODECS
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import Target
from castref_engine.cpu.simd.vectors import BYTE_POINTER, F32, I32, I64, Emitter, Operand, Value, Variable

# Four rows share each load of activations, and their four streams keep more reads in flight than one.
TILE_ROWS = 4
PANEL_ROWS = 64  # a panel of widened weights is 32 KB, and stays in the first-level cache
PANEL_COLUMNS = 128  # a whole number of strips in every format


def gemm_width(target: Target) -> int:
    """The columns of a gemm tile. Six rows of them take three quarters of the registers."""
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
    for strip in codec.strips(e, columns, multiple=1):
        mask = None if strip.remaining is None else e.below(strip.remaining, size)
        for i, vector in enumerate(codec.prepare(e, e.load(x + strip.column * 4, F32, size, mask))):
            e.store(prepared + (strip.column // size * codec.prepared_vectors(e) + i) * (4 * e.lanes), vector)


@primitive
def total_row(
    e: Emitter,
    format: str,
    partials: Address,
    threads: Value,
    offset: Value,
    columns: Value,
    before: Address,
    scales: Address,
    bias: Address,
    out: Address,
) -> None:
    """``out = before + the threads' sums * scales + bias``, going from the format's order back to the columns' own.

    ``partials`` lists where each thread's sums lie, less ``offset`` bytes. Those are only read, since a write would
    take their cache lines from their owner. The padding of ``out`` becomes zero, as a norm needs it.
    """
    codec, size = CODECS[format], e.target.vector_bytes
    with e.loop(columns, codec.planes * e.lanes) as column:
        totals = [Variable(e.constant(0.0)) for _ in range(codec.planes)]
        with e.loop(threads) as thread:
            sums = e.load_scalar(partials + thread * 8, BYTE_POINTER) + offset + column * 4
            for plane, total in enumerate(totals):
                total.value = total.value + e.load(sums + plane * size)
        for index, values in enumerate(codec.in_column_order([total.value for total in totals])):
            first = column + index * e.lanes
            result = e.load(before + first * 4) + values * e.load(scales + first * 4) + e.load(bias + first * 4)
            e.store(out + first * 4, e.constant(0.0).unless(e.below(columns - first), result))
