"""Elementary functions and the activations, on vectors."""

import math
from collections.abc import Sequence
from functools import reduce

from castref_engine.config import DEAD_GATE, GELU_RISE, SPARSE_ACTIVATIONS
from castref_engine.cpu.simd.vectors import F32, I32, ROUNDER, Emitter, Operand, Value

_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(8 / math.pi)
_LN2_HIGH = 0.693359375  # ln 2 to nine bits, so that its product with an exponent is exact
# Abramowitz and Stegun 7.1.26: erfc(z) = t * polynomial(t) * exp(-z * z) to 1.5e-7, for t = 1 / (1 + P z).
_ERFC_P = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_TANH_TERMS = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)
_TANH_GELUS = ("gelu_tanh", "rg+", "raised_gelu")


def _polynomial(e: Emitter, x: Value, terms: Sequence[float]) -> Value:
    return reduce(lambda total, term: e.fma(total, x, term), terms[-2::-1], e.constant(terms[-1]))


def exp(e: Emitter, x: Value) -> Value:
    """exp(x) for x <= 0. It is zero below -60, because subnormal numbers later on would be very slow."""
    shifted = e.fma(x, 1 / math.log(2), ROUNDER)
    exponent = shifted - ROUNDER
    rest = e.fma(exponent, _LN2_HIGH - math.log(2), e.fma(exponent, -_LN2_HIGH, x))
    power = (shifted.view(I32) + 127 << 23).view(F32)
    return (_polynomial(e, rest, [1 / math.factorial(n) for n in range(8)]) * power).unless(x < -60.0, 0.0)


def magnitude(x: Value) -> Value:
    return (x.view(I32) & 0x7FFFFFFF).view(F32)


def logistic(e: Emitter, x: Value) -> Value:
    decay = exp(e, magnitude(x) * -1.0)
    return e.constant(1.0).unless(x < 0.0, decay) / (decay + 1.0)


def tanh(e: Emitter, x: Value) -> Value:
    """Near zero, the logistic function's form would lose its relative precision, so a series takes over."""
    series = x * _polynomial(e, x * x, _TANH_TERMS)
    return e.fma(logistic(e, x * 2.0), 2.0, -1.0).unless(magnitude(x) < 0.3, series)


def _normal_cdf(e: Emitter, x: Value) -> Value:
    t = e.constant(1.0) / e.fma(magnitude(x), _ERFC_P / math.sqrt(2), 1.0)
    tail = t * _polynomial(e, t, _ERFC_TERMS) * exp(e, x * x * -0.5) * 0.5
    return (e.constant(1.0) - tail).unless(x < 0.0, tail)


def sqrt(e: Emitter, x: Value) -> Value:
    return e.call(f"llvm.sqrt.v{len(x)}f32", x.type, x.raw)


def lanes_sum(e: Emitter, x: Value) -> Value:
    """The sum of a vector's lanes, in every lane."""
    return e.sums([x]).pick([0] * e.lanes)


def lanes_maximum(e: Emitter, x: Value) -> Value:
    """The largest of a vector's lanes, in every lane."""
    for bit in range(e.lanes.bit_length() - 1):
        x = x.maximum(x.pick([lane ^ 1 << bit for lane in range(e.lanes)]))
    return x


def _factor(e: Emitter, name: str, g: Value) -> Value:
    """What a smooth activation multiplies its input by."""
    if name == "gelu":
        return _normal_cdf(e, g)
    return logistic(e, e.fma(g * g, _CUBIC, 1.0) * g * _TANH_SCALE if name in _TANH_GELUS else g)


def activate(e: Emitter, name: str, g: Value, threshold: Operand = 0.0) -> Value:
    """Apply the activation ``name``, or "identity". A comparison with NaN is false, so NaN is never made zero."""
    result = g if name in ("identity", "relu") else g * _factor(e, name, g)
    if name == "raised_gelu":
        return (result + GELU_RISE).unless(g <= DEAD_GATE, 0.0)
    return result.unless(g <= threshold, 0.0) if name in SPARSE_ACTIVATIONS else result


def slope(e: Emitter, name: str, g: Value, threshold: Operand = 0.0) -> Value:
    result = e.constant(1.0)
    if name == "gelu":
        result = _factor(e, name, g) + g * exp(e, g * g * -0.5) * (1 / math.sqrt(2 * math.pi))
    elif name not in ("identity", "relu"):
        inner = e.fma(g * g, 3 * _CUBIC, 1.0) * g * _TANH_SCALE if name in _TANH_GELUS else g
        factor = _factor(e, name, g)
        result = factor * e.fma(inner, result - factor, 1.0)
    return result.unless(g <= threshold, 0.0) if name in SPARSE_ACTIVATIONS else result
