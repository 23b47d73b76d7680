"""Fused twins of the trainer's operations at a layer's sites, and the widening of frozen weights to float32."""

from __future__ import annotations

from castref_engine.checkpoint.formats import FIFTH_BIT_COLUMNS, GROUP
from castref_engine.cpu.simd.functions import activate, magnitude
from castref_engine.cpu.simd.primitive import Address
from castref_engine.cpu.simd.vectors import F32, I8, I16, I32, Emitter, Value
from castref_engine.cpu.training.bulk import Bulk, Number, Span, Worker, row_of, spans, total


@Bulk
def thin(
    e: Emitter,
    worker: Worker,
    rows: Value,
    size: Value,
    length: Value,
    first_thinned: Value,
    x: Address,
    threshold: Address,
    out: Address,
    live_by_row: Address,
) -> None:
    """Row r is at position r % length. Positions before ``first_thinned`` pass whole."""
    with worker.items(e, rows) as row:
        x, out = row_of(row, size, x, out)
        whole = row % length < first_thinned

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
def widen(
    e: Emitter, worker: Worker, format: str, rows: Value, size: Value, data: Address, stride: Value, out: Address
) -> None:
    """A stored matrix as contiguous (rows, size) floats. It is bf16 or grouped, and ``size`` is whole groups."""
    groups = size // GROUP
    with worker.items(e, rows) as row, e.loop(groups) as group:
        stored = data + row * stride
        if format == "bf16":
            weights = _from_bf16(e.load(stored + group * (2 * GROUP), I16, GROUP))
        else:
            scale = _from_bf16(e.load(stored + group * 2, I16, 1)).pick([0] * GROUP)
            weights = _levels(e, int(format.removeprefix("int")), stored + groups * 2, groups, group).to(F32) * scale
        e.store(out + (row * size + group * GROUP) * 4, weights)


def _from_bf16(bits: Value) -> Value:
    return (bits.to(I32) << 16).view(F32)


def _levels(e: Emitter, bits: int, codes: Value, groups: Value, group: Value) -> Value:
    """One group's codes less their zero, as 32-bit integers."""
    if bits == 8:
        return (e.load(codes + group * GROUP, I8, GROUP) ^ -128).to(I32)
    half = GROUP // 2
    packed = e.load(codes + group * half, I8, half)
    order = [column // 2 + column % 2 * half for column in range(GROUP)]
    nibbles = (packed.pick(order, packed >> 4) & 15).to(I32)
    if bits == 4:
        return nibbles - 8
    word = e.splat(e.load_scalar(codes + groups * half + group * 4, I32), GROUP)
    masks = e.constant([1 << FIFTH_BIT_COLUMNS.index(column) for column in range(GROUP)], I32)
    return nibbles.unless((word & masks ^ -(1 << 31)) <= -(1 << 31), nibbles - 16)  # the comparison is "== 0"
