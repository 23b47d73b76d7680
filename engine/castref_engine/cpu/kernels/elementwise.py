"""Vector loops over activations. They work on whole vectors, so their buffers are padded."""

from __future__ import annotations

import math
from functools import reduce

from castref_engine.cpu.simd.functions import activate, exp, lanes_maximum, lanes_sum, logistic, sqrt, tanh
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import F32, Emitter, Value, Variable


@primitive
def activate_row(e: Emitter, name: str, values: Address, thresholds: Address, count: Value) -> None:
    """Apply an activation in place."""
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        e.store(values + offset, activate(e, name, e.load(values + offset), e.load(thresholds + offset)))


@primitive
def gate_row(e: Emitter, values: Address, gates: Address, count: Value) -> None:
    """Multiply by the logistic function of the gates, in place."""
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        e.store(values + offset, e.load(values + offset) * logistic(e, e.load(gates + offset)))


@primitive
def normalise_row(e: Emitter, x: Address, gain: Address, count: Value, eps: Value, out: Address) -> None:
    """RMSNorm. The padding of ``x`` must be zero."""
    squares = Variable(e.constant(0.0))
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        values = e.load(x + offset)
        squares.value = e.fma(values, values, squares.value)
    mean = e.sums([squares.value]) / e.splat(count.to(F32), 1) + e.splat(eps, 1)
    scale = e.constant(1.0) / sqrt(e, mean).pick([0] * e.lanes)
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        e.store(out + offset, e.load(x + offset) * scale * e.load(gain + offset))


@primitive
def centre_row(e: Emitter, x: Address, count: Value, out: Address) -> None:
    """Subtract the mean. The padding of ``x`` must be zero, and that of ``out`` becomes so."""
    total = Variable(e.constant(0.0))
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        total.value = total.value + e.load(x + offset)
    mean = lanes_sum(e, total.value) / e.splat(count.to(F32))
    with e.loop(count, e.lanes) as column:
        e.store(out + column * 4, e.constant(0.0).unless(e.below(count - column), e.load(x + column * 4) - mean))


@primitive
def cap_row(e: Emitter, size: int, values: Address, cap: Value) -> None:
    """A soft cap on ``size`` values, in place."""
    for offset in range(0, 4 * size, e.target.vector_bytes):
        e.store(values + offset, tanh(e, e.load(values + offset) / e.splat(cap)) * e.splat(cap))


@primitive
def multiply_row(e: Emitter, size: int, values: Address, factors: Address) -> None:
    """Multiply ``size`` values by as many factors, in place."""
    for offset in range(0, 4 * size, e.target.vector_bytes):
        e.store(values + offset, e.load(values + offset) * e.load(factors + offset))


@primitive
def hadamard_in_vectors(e: Emitter, values: Address, count: Value) -> None:
    """The stages of a Hadamard transform that pair the lanes of one vector, in place."""
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        x, lanes = e.load(values + offset), range(e.lanes)
        for bit in range(e.lanes.bit_length() - 1):
            signs = e.constant([-1.0 if lane >> bit & 1 else 1.0 for lane in lanes])
            x = e.fma(x, signs, x.pick([lane ^ 1 << bit for lane in lanes]))
        e.store(values + offset, x)


@primitive
def hadamard_across_vectors(e: Emitter, values: Address, count: Value, span: Value) -> None:
    """The stage of a Hadamard transform that pairs values ``span`` apart, which is at least a vector, in place."""
    with e.loop(count // 2, e.lanes) as pair:
        low = values + (pair + (pair & span * -1)) * 4
        a, b = e.load(low), e.load(low + span * 4)
        e.store(low, a + b)
        e.store(low + span * 4, a - b)


@primitive
def absorb_scores(
    e: Emitter, size: int, scores: Address, count: Value, running: Address, weighted: Address, width: Value
) -> None:
    """One page of an online softmax: turn the first ``count`` of ``size`` scores into weights.

    ``running`` holds the largest score so far and the sum of the weights. That sum and the ``weighted`` values so
    far are relative to the largest score, so both shrink when it grows.
    """
    starts = range(0, size, e.lanes)
    page = [e.constant(-math.inf).unless(e.below(count - i), e.load(scores + 4 * i)) for i in starts]
    before = e.splat(e.load_scalar(running))
    largest = lanes_maximum(e, reduce(Value.maximum, page, before))
    weights = [exp(e, part - largest) for part in page]
    for i, part in zip(starts, weights, strict=True):
        e.store(scores + 4 * i, part)
    shrink = exp(e, before - largest)
    total = e.fma(e.load(running + 4, F32, 1), shrink.pick([0]), e.sums([reduce(Value.__add__, weights)]))
    e.store(running, largest.pick([0]))
    e.store(running + 4, total)
    with e.loop(width * 4, e.target.vector_bytes) as offset:
        e.store(weighted + offset, e.load(weighted + offset) * shrink)
