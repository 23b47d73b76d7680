"""The trainer's fused kernels for activation sparsity at a layer's sites, and for dequantising frozen weights."""

from __future__ import annotations

from castref_engine.checkpoint.formats import FIFTH_BIT_COLUMNS, FORMATS, GROUP, GroupedFormat
from castref_engine.cpu.simd.functions import activate, magnitude
from castref_engine.cpu.simd.primitive import Address
from castref_engine.cpu.simd.vectors import F32, I8, I16, I32, Emitter, Value
from castref_engine.cpu.training.bulk import Bulk, Number, Span, Worker, row_of, spans, total


@Bulk
def sparsify(
    e: Emitter,
    worker: Worker,
    rows: Value,
    size: Value,
    length: Value,
    first_sparse: Value,
    x: Address,
    threshold: Address,
    out: Address,
    live_by_row: Address,
) -> None:
    """Row r is at position r % length. Positions before ``first_sparse`` pass whole."""
    with worker.items(e, rows) as row:
        x, out = row_of(row, size, x, out)
        whole = row % length < first_sparse

        def live(span: Span) -> Value:
            values = span.get(x)
            dead = magnitude(values) <= span.get(threshold).unless(whole, 0.0)
            span.put(out, values.unless(dead, 0.0))
            return e.constant(1.0).unless(dead, 0.0)

        e.store(live_by_row + row * 4, total(e, size, live).pick([0]))


@Bulk
def where_live(
    e: Emitter, worker: Worker, rows: Value, size: Value, values: Address, live: Address, dead: Number, out: Address
) -> None:
    with worker.items(e, rows) as row:
        values, live, out = row_of(row, size, values, live, out)
        for span in spans(e, size):
            span.put(out, span.get(live).unless(magnitude(span.get(values)) <= 0.0, dead))


@Bulk
def activate_rows(
    e: Emitter, worker: Worker, name: str, rows: Value, size: Value, g: Address, threshold: Address, out: Address
) -> None:
    with worker.items(e, rows) as row:
        g, out = row_of(row, size, g, out)
        for span in spans(e, size):
            span.put(out, activate(e, name, span.get(g), span.get(threshold)))


@Bulk
def dequantise(
    e: Emitter, worker: Worker, format: str, rows: Value, size: Value, data: Address, stride: Value, out: Address
) -> None:
    """A stored matrix as contiguous (rows, size) floats. It is bf16 or grouped, and ``size`` is whole groups."""
    kind, groups = FORMATS[format], size // GROUP
    with worker.items(e, rows) as row, e.loop(groups) as group:
        stored = data + row * stride
        if isinstance(kind, GroupedFormat):
            weights = _dequantised(e, kind, stored, groups, group)
        else:
            weights = _from_bf16(e.load(stored + group * kind.row_bytes(GROUP), I16, GROUP))
        e.store(out + (row * size + group * GROUP) * 4, weights)


def _from_bf16(bits: Value) -> Value:
    return (bits.to(I32) << 16).view(F32)


def _dequantised(e: Emitter, format: GroupedFormat, row: Value, groups: Value, group: Value) -> Value:
    """One group of a stored row, as `GroupedFormat.decode` gives it."""
    sizes = format.section_bytes
    scale, low, *fifths = (row + groups * sum(sizes[:index]) + group * size for index, size in enumerate(sizes))
    codes = e.load(low, I8, sizes[1])
    if format.bits == 8:
        levels = (codes ^ -format.zero).to(I32)
    else:
        order = [column // 2 + column % 2 * sizes[1] for column in range(GROUP)]
        levels = (codes.pick(order, codes >> 4) & 15).to(I32) - format.zero
    for word in fifths:
        masks = e.constant([1 << FIFTH_BIT_COLUMNS.index(column) for column in range(GROUP)], I32)
        bits = e.splat(e.load_scalar(word, I32), GROUP) & masks
        levels = (levels + 16).unless((bits ^ -(1 << 31)) <= -(1 << 31), levels)  # the comparison is "== 0"
    return levels.to(F32) * _from_bf16(e.load(scale, I16, 1)).pick([0] * GROUP)
