"""Vector loops over activations. They work on whole vectors, so their buffers are padded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from castref_engine.kernels.primitive import Address, primitive
from castref_engine.kernels.simd import F32, I32, ROUNDER, Emitter, Value, Variable

_LN2_HIGH = 0.693359375  # ln 2 to nine bits, so that its product with an exponent is exact
# Abramowitz and Stegun 7.1.26: erfc(z) = t * polynomial(t) * exp(-z * z) to 1.5e-7, for t = 1 / (1 + P z).
_ERFC_P = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(e: Emitter, x: Value, terms: Sequence[float]) -> Value:
    return reduce(lambda total, term: e.fma(total, x, term), terms[-2::-1], e.constant(terms[-1]))


def _exp(e: Emitter, x: Value) -> Value:
    """exp(x) for x <= 0. It is zero below -60, because subnormal numbers later on would be very slow."""
    shifted = e.fma(x, 1 / math.log(2), ROUNDER)
    exponent = shifted - ROUNDER
    rest = e.fma(exponent, _LN2_HIGH - math.log(2), e.fma(exponent, -_LN2_HIGH, x))
    power = (shifted.view(I32) + 127 << 23).view(F32)
    return (_polynomial(e, rest, [1 / math.factorial(n) for n in range(8)]) * power).unless(x < -60.0, 0.0)


def _magnitude(x: Value) -> Value:
    return (x.view(I32) & 0x7FFFFFFF).view(F32)


def _logistic(e: Emitter, x: Value) -> Value:
    decay = _exp(e, _magnitude(x) * -1.0)
    return e.constant(1.0).unless(x < 0.0, decay) / (decay + 1.0)


def _normal_cdf(e: Emitter, x: Value) -> Value:
    t = e.constant(1.0) / e.fma(_magnitude(x), _ERFC_P / math.sqrt(2), 1.0)
    tail = t * _polynomial(e, t, _ERFC_TERMS) * _exp(e, x * x * -0.5) * 0.5
    return (e.constant(1.0) - tail).unless(x < 0.0, tail)


@primitive
def activate_row(e: Emitter, name: str, values: Address, thresholds: Address, count: Value) -> None:
    """Apply an activation in place. A comparison with NaN is false, so NaN is never made zero."""
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        g = result = e.load(values + offset)
        if name in ("silu", "rs+"):
            result = g * _logistic(e, g)
        elif name == "gelu":
            result = g * _normal_cdf(e, g)
        elif name == "gelu_tanh":
            result = g * _logistic(e, e.fma(g * g, 0.044715, 1.0) * g * math.sqrt(8 / math.pi))
        if name in ("relu", "rs+"):
            result = result.unless(g <= e.load(thresholds + offset), 0.0)
        e.store(values + offset, result)


@primitive
def normalise_row(e: Emitter, x: Address, gain: Address, count: Value, eps: Value, out: Address) -> None:
    """RMSNorm. The padding of ``x`` must be zero."""
    squares = Variable(e.constant(0.0))
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        values = e.load(x + offset)
        squares.value = e.fma(values, values, squares.value)
    mean = e.sums([squares.value]) / e.splat(count.to(F32), 1) + e.splat(eps, 1)
    scale = e.constant(1.0) / e.call("llvm.sqrt.v1f32", mean.type, mean.raw).pick([0] * e.lanes)
    with e.loop(count * 4, e.target.vector_bytes) as offset:
        e.store(out + offset, e.load(x + offset) * scale * e.load(gain + offset))


@primitive
def absorb_scores(
    e: Emitter, size: int, scores: Address, count: Value, running: Address, mixed: Address, width: Value
) -> None:
    """One page of an online softmax: turn the first ``count`` of ``size`` scores into weights.

    ``running`` holds the largest score so far and the sum of the weights. That sum and the ``mixed`` values so
    far are relative to the largest score, so both shrink when it grows.
    """
    starts = range(0, size, e.lanes)
    page = [e.constant(-math.inf).unless(e.below(count - i), e.load(scores + 4 * i)) for i in starts]
    before = e.splat(e.load_scalar(running))
    largest = reduce(Value.maximum, page, before)
    for bit in range(e.lanes.bit_length() - 1):
        largest = largest.maximum(largest.pick([lane ^ 1 << bit for lane in range(e.lanes)]))
    weights = [_exp(e, part - largest) for part in page]
    for i, part in zip(starts, weights, strict=True):
        e.store(scores + 4 * i, part)
    shrink = _exp(e, before - largest)
    total = e.fma(e.load(running + 4, F32, 1), shrink.pick([0]), e.sums([reduce(Value.__add__, weights)]))
    e.store(running, largest.pick([0]))
    e.store(running + 4, total)
    with e.loop(width * 4, e.target.vector_bytes) as offset:
        e.store(mixed + offset, e.load(mixed + offset) * shrink)
