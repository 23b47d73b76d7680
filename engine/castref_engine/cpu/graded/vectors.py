"""The vector loops around a graded product: choosing depths, rounding, and rotating. Their buffers are padded."""

from __future__ import annotations

from contextlib import nullcontext

from castref_engine.checkpoint.graded import DEPTHS, INPUT_LEVELS, LEVEL_UNITS
from castref_engine.cpu.graded.planes import HIGH_BITS, input_order, summed_order
from castref_engine.cpu.simd.functions import lanes_maximum, lanes_sum, magnitude
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import F32, I8, I32, ROUNDER, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

MIXED_PARTS = 4
# The words before a thread's sums: whether it has high sums, and what the tables' offsets added to each kind.
HAS_HIGH, LOW_OFFSET, HIGH_OFFSET = range(-3, 0)
_ROUNDER_BITS = 0x4B400000


def rounded(e: Emitter, x: Value, factor: Value) -> Value:
    return e.fma(x, factor, ROUNDER).view(I32) - _ROUNDER_BITS


@primitive
def probe_sums(e: Emitter, normed: Address, weights: Address, residual: Address, count: Value, out: Address) -> None:
    """Store the dot product of ``normed`` with the weights, and the residual's sum of squares. Padding must be zero."""
    product, squares = Variable(e.constant(0.0)), Variable(e.constant(0.0))
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        x = e.load(residual + offset)
        product.value = e.fma(e.load(normed + offset), e.load(weights + offset), product.value)
        squares.value = e.fma(x, x, squares.value)
    e.store(out, e.sums([product.value, squares.value]).pick([0, 1]))


@primitive
def choose_depths(
    e: Emitter, x: Address, thresholds: Address, apart: Value, scale: Value, count: Value, out: Address
) -> None:
    """Store each entry's depth as an int32. The three rows of thresholds lie so many floats ``apart``."""
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        size, depths = magnitude(e.load(x + offset)), e.constant(DEPTHS, I32)
        for depth in range(DEPTHS):  # a true comparison is -1, and one with NaN is false
            depths = depths + (size <= e.load(thresholds + offset + apart * (4 * depth)) * e.splat(scale)).to(I32)
        e.store(out + offset, depths)


@primitive
def scale_entries(e: Emitter, x: Address, row_scales: Address, depths: Address, count: Value, peaks: Address) -> None:
    """Multiply by the row scales and the depths' units in place. Store the peaks below depth 3 and at it, or NaN."""
    small, large = Variable(e.constant(0, I32)), Variable(e.constant(0, I32))
    with e.loop(count, e.lanes) as entry:
        depth = e.constant(0, I32).unless(e.below(count - entry), e.load(depths + entry * 4, I32))
        unit = e.constant(LEVEL_UNITS[2]).unless(depth < 3, LEVEL_UNITS[1]).unless(depth < 2, LEVEL_UNITS[0])
        factors = (e.load(x + entry * 4) * e.load(row_scales + entry * 4) * unit).unless(depth.is_zero(), 0.0)
        e.store(x + entry * 4, factors)
        sizes, shallow = magnitude(factors).view(I32), depth < DEPTHS  # as integers, NaN is the largest
        small.value = small.value.maximum(e.constant(0, I32).unless(shallow, sizes))
        large.value = large.value.maximum(sizes.unless(shallow, 0))
    e.store(peaks, lanes_maximum(e, small.value).pick([0, e.lanes], lanes_maximum(e, large.value)))


@primitive
def round_entries(e: Emitter, factors: Address, scale: Value, count: Value, entries: Address) -> None:
    """Turn each depth into ``4 * factor + depth``, with the factor rounded as `graded.round_factors` does."""
    inverse = e.constant(1.0) / e.splat(scale)
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        e.store(entries + offset, rounded(e, e.load(factors + offset), inverse) << 2 | e.load(entries + offset, I32))


@primitive
def round_rotated(e: Emitter, x: Address, count: Value, out: Address, scale_and_sum: Address) -> None:
    """Round ``count`` rotated inputs to bytes for `planes.dot_rows`. Store their scale and their sum as two floats."""
    peak, total = Variable(e.constant(0, I32)), Variable(e.constant(0, I32))
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        peak.value = peak.value.maximum(magnitude(e.load(x + offset)).view(I32))
    scale = (lanes_maximum(e, peak.value).view(F32) * (1 / INPUT_LEVELS)).maximum(1e-30)
    inverse, order = e.constant(1.0) / scale, input_order(e.target)
    with e.loop(count, 16 * len(order)) as start:
        for place, first in enumerate(order):
            for column in range(0, 16, e.lanes):
                whole = rounded(e, e.load(x + (start + first + column) * 4), inverse)
                whole = whole.unless(e.splat((count - start).to(I32)) <= first, 0)
                total.value = total.value + whole
                e.store(out + start + 16 * place + column, whole.to(I8))
    e.store(scale_and_sum, scale.pick([0, e.lanes], lanes_sum(e, total.value).to(F32)))


@primitive
def total_sums(
    e: Emitter, sums: Address, apart: Value, threads: Value, high: Value, first: Value, out: Address
) -> None:
    """Add up a strip of the threads' sums of `planes.add_rows`, from column ``first``, as floats in the columns' order.

    The threads' sums lie ``apart``, and each one's high sums so many bytes after the others.
    """
    order, width, parts = summed_order(e.target), e.target.vector_bytes, e.lanes // 4
    with e.loop(e.integer(16 * CACHE_LINE), 16 * len(order)) as start:
        totals = e.stack_vectors(32)
        for vector in range(32):
            e.store(totals + vector * width, e.constant(0, I32))
        with e.loop(threads) as thread:
            own = sums + thread * apart
            for kind, offset in enumerate((LOW_OFFSET, HIGH_OFFSET)):
                with e.when(e.load_scalar(own + 4 * HAS_HIGH, I32) > 0) if kind else nullcontext():
                    excess = e.splat(e.load_scalar(own + 4 * offset, I32))
                    for vector in range(16):
                        place = totals + (16 * kind + vector) * width
                        theirs = e.load(own + (first * 4 + start + high * kind + vector * width), I32)
                        e.store(place, e.load(place, I32) + theirs - excess)
        for vector in range(16):
            low, upper = (e.load(totals + (vector + 16 * kind) * width, I32).to(F32) for kind in range(2))
            values = e.fma(upper, float(1 << HIGH_BITS), low)
            for part in range(parts):
                e.store(out + start + 4 * order[vector * parts + part], values.pick(range(4 * part, 4 * part + 4)))


@primitive
def mix_parts(e: Emitter, x: Address, matrix: Address, parts: Value, size: Value, out: Address) -> None:
    """Multiply (parts, size) values by `MIXED_PARTS` rows of a matrix from the left. ``size`` is whole blocks."""
    offsets = range(0, e.target.registers // 8 * e.target.vector_bytes, e.target.vector_bytes)
    with e.loop(size * 4, offsets.stop) as start:
        totals = [[Variable(e.constant(0.0)) for _ in offsets] for _ in range(MIXED_PARTS)]
        with e.loop(parts, unroll=False) as part:
            values = [e.load(x + part * size * 4 + start + offset) for offset in offsets]
            for row, own in enumerate(totals):
                factor = e.splat(e.load_scalar(matrix + (parts * row + part) * 4))
                for total, each in zip(own, values, strict=True):
                    total.value = e.fma(each, factor, total.value)
        for row, own in enumerate(totals):
            for offset, total in zip(offsets, own, strict=True):
                e.store(out + size * (4 * row) + start + offset, total.value)
