"""`matrix.dot`: the products of listed rows with prepared tokens, a tile of each at a time.

The processor's own prefetcher follows one stream in a page, so rows from distant parts of the list read over one and a
half times as fast as neighbours. The list is therefore cut into quarters, which are read side by side. Whatever a
tile's shape, an output is summed in the same order. Strides are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable

from castref_engine.cpu.kernels.codecs import CODECS, Codec
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS, TILE_ROWS, row_addresses, tile_places
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.simd.vectors import Emitter, Value, Variable

_STREAM_AHEAD = 2048  # bytes by which reads run ahead of the arithmetic, in each quarter
# Prepared activations take more bytes than weights, so it is they that stay in the first-level cache: a tile of tokens
# meets a run of so many rows from each quarter, over as many columns as take so many bytes.
_RUN, _HELD_BYTES = 8, 18 << 10


def dot_rows(format: str, *, one_token: bool) -> Callable[..., None]:
    """The kernel for a format, to be compiled. Beside the other tiles, that of one token is short of registers."""
    widths = [1] if one_token else CODECS[format].tiles(HOST)
    wide, middle, narrow = (max(width for width in widths if width <= most) for most in (8, 4, 2))

    def dot(
        data: int,
        stride: int,
        columns: int,
        rows: int,
        count: int,
        x: int,
        x_stride: int,
        tokens: int,
        out: int,
        out_stride: int,
    ) -> None:
        for first in range(0, (count + TILE_ROWS - 1) // TILE_ROWS, _RUN):
            token = 0
            while token < tokens:
                left, xs, outs = tokens - token, x + token * x_stride, out + token * out_stride
                if wide > middle and left >= wide:
                    dot_run(format, wide, data, stride, columns, rows, first, count, xs, x_stride, outs, out_stride)
                    token += wide
                elif middle > narrow and left >= middle:
                    dot_run(format, middle, data, stride, columns, rows, first, count, xs, x_stride, outs, out_stride)
                    token += middle
                elif narrow > 1 and left >= narrow:
                    dot_run(format, narrow, data, stride, columns, rows, first, count, xs, x_stride, outs, out_stride)
                    token += narrow
                else:
                    dot_run(format, 1, data, stride, columns, rows, first, count, xs, x_stride, outs, out_stride)
                    token += 1

    return dot


@primitive
def dot_run(
    e: Emitter,
    format: str,
    tokens: int,
    data: Address,
    stride: Value,
    columns: Value,
    rows: Address,
    first: Value,
    count: Value,
    x: Address,
    x_stride: Value,
    out: Address,
    out_stride: Value,
) -> None:
    """``out[t, i] = row rows[i] . x[t]``, for the run of places i from ``first`` in each quarter of the list."""
    codec, size = CODECS[format], e.target.vector_bytes
    height, quarter = codec.tiles(e.target)[tokens], (count + (TILE_ROWS - 1)) // TILE_ROWS
    distance, stop = e.integer(_STREAM_AHEAD) // stride + 1, quarter.minimum(first + _RUN)
    xs, outs = (
        [start + apart * token for token in range(tokens)] for start, apart in ((x, x_stride), (out, out_stride))
    )

    def add_tile(place: Value, totals: list[list[Variable]], start: Value, end: Value) -> None:
        current, coming = (
            row_addresses(e, data, stride, rows, tile_places(own, count, quarter, height))
            for own in (place, place + distance)
        )
        _add_columns(e, codec, current, coming, columns, start, end, xs, totals)
        codec.prefetch_rest(e, coming, columns, stride)

    if height == TILE_ROWS:
        with e.loop(stop, 1, first, unroll=False) as place:
            totals = [[Variable(e.constant(0.0)) for _ in range(height)] for _ in xs]
            add_tile(place, totals, e.integer(0), columns)
            _store_sums(e, totals, outs, tile_places(place, count, quarter))
        return

    panel_bytes = tokens * 4 * codec.prepared_vectors(e) * PANEL_COLUMNS // codec.planes
    held_columns = _HELD_BYTES // panel_bytes * PANEL_COLUMNS
    parked = e.stack_vectors(_RUN * TILE_ROWS * tokens)  # each tile's totals, from one piece of its rows to the next
    with (
        e.loop(columns, held_columns, unroll=False) as start,
        e.loop(stop, 1, first, unroll=False) as index,
        e.loop(e.integer(TILE_ROWS), height, unroll=False) as part,
    ):
        place, end = index + quarter * part, columns.minimum(start + held_columns)
        own = parked + ((index - first) * TILE_ROWS + part) * (tokens * size)
        totals = [[Variable(e.constant(0.0)) for _ in range(height)] for _ in xs]
        slots = [(total, own + i * size) for i, total in enumerate(total for each in totals for total in each)]
        with e.when(e.integer(0) < start):
            for total, slot in slots:
                total.value = e.load(slot)
        add_tile(place, totals, start, end)
        with e.when(end < columns):
            for total, slot in slots:
                e.store(slot, total.value)
        with e.when(columns <= end):
            _store_sums(e, totals, outs, tile_places(place, count, quarter, height))


def _add_columns(
    e: Emitter,
    codec: Codec,
    current: list[Value],
    coming: list[Value],
    columns: Value,
    start: Value,
    stop: Value,
    xs: list[Value],
    totals: list[list[Variable]],
) -> None:
    """Add some columns of the current rows to the (tokens, rows) totals, and fetch as much of the coming rows."""
    vectors, size = codec.prepared_vectors(e), e.target.vector_bytes
    for strip in codec.strips(e, stop, start):
        codec.prefetch(e, coming, strip)
        weights = [codec.operands(e, row, columns, strip) for row in current]
        offset = strip.column // (codec.planes * e.lanes) * (vectors * size)
        for x, token_totals in zip(xs, totals, strict=True):
            values = [e.load(x + offset + i * size) for i in range(vectors)]
            for total, row_weights in zip(token_totals, weights, strict=True):
                total.value = codec.multiply_add(e, total.value, row_weights, values)


def _store_sums(e: Emitter, totals: list[list[Variable]], outs: list[Value], places: list[Value]) -> None:
    """Store the sum of each total's lanes, at its row's place in its token's output."""
    vectors = [total.value for token_totals in totals for total in token_totals]
    addresses = [out + place * 4 for out in outs for place in places]
    for base in range(0, len(vectors), e.lanes):
        sums = e.sums(vectors[base : base + e.lanes])
        for lane, address in enumerate(addresses[base : base + e.lanes]):
            e.store(address, sums.pick([lane]))
