"""Lark terminals for JSON numbers within bounds. A bounded number's exponent must follow one leading digit."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_MANTISSA = f"/[1-9]{_FRACTION}/"
_EXPONENTS = range(-324, 308)  # with a larger one, a number may overflow a float


class Bound(NamedTuple):
    value: float
    sign: int  # 1 for a least value, and -1 for a greatest
    inclusive: bool

    def admits(self, number: float) -> bool:
        return self.sign * number > self.sign * self.value or (self.inclusive and number == self.value)


def within(bounds: Sequence[Bound], integer: bool, plain: bool) -> str:
    """An integer may be written as 3.0 or 3e2, unless it must be ``plain``."""
    if not integer:
        form = f"/-?{_WHOLE}{_FRACTION}/ {_exponent(_EXPONENTS)}?"
    else:
        form = f"/-?{_WHOLE}/" if plain else rf"/-?({_WHOLE}(\.0+)?|[1-9][eE]\+?[0-9]{{1,2}})/"
    return " & ".join(f"({part})" for part in (form, *map(_beyond, bounds)))


def exactly(number: float, plain: bool) -> str:
    return f'"{int(number)}"' if plain else '"-" ' * (number < 0) + f"({_equal(Decimal(repr(abs(number))))})"


def _beyond(bound: Bound) -> str:
    toward, away = ("", '"-" ')[:: bound.sign]
    value = Decimal(repr(bound.sign * bound.value))
    above, equal = _above(value.copy_abs()), _equal(value.copy_abs())
    anything = f"(/{_WHOLE}{_FRACTION}/ | {_MANTISSA} {_exponent(_EXPONENTS)})"
    if value < 0:
        return f"{toward}{anything} | {away}({anything} & ~({above if bound.inclusive else f'{above} | {equal}'}))"
    if not bound.inclusive:
        return f"{toward}({above})"
    return f"{toward}({above} | {equal})" + ("" if value else f" | {away}({equal})")


def _digits(size: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{size:f}".partition(".")
    return whole, fraction.rstrip("0")


def _mantissa(size: Decimal) -> Decimal:
    _, digits, _ = size.as_tuple()
    return Decimal((0, digits, 1 - len(digits)))


def _equal(size: Decimal) -> str:
    def plainly(size: Decimal) -> str:
        whole, fraction = _digits(size)
        return rf"/{whole}\.{fraction}0*/" if fraction else rf"/{whole}(\.0+)?/"

    return plainly(size) + (f" | {plainly(_mantissa(size))} {_exponent([size.adjusted()])}" if size else "")


def _above(size: Decimal) -> str:
    if not size:
        return f"{_plainly_above(size)} | {_MANTISSA} {_exponent(_EXPONENTS)}"
    ways = [_plainly_above(size), f"({_MANTISSA} & {_plainly_above(_mantissa(size))}) {_exponent([size.adjusted()])}"]
    if larger := range(size.adjusted() + 1, _EXPONENTS.stop):
        ways.append(f"{_MANTISSA} {_exponent(larger)}")
    return " | ".join(ways)


def _plainly_above(size: Decimal) -> str:
    """A larger number has more digits before the point, or else a larger digit at the first place that differs."""
    whole, fraction = _digits(size)
    ways = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for place, digit in enumerate(whole):
        if digit != "9":
            ways.append(f"{whole[:place]}[{int(digit) + 1}-9][0-9]{{{len(whole) - place - 1}}}{_FRACTION}")
    for place, digit in enumerate(fraction):
        if digit != "9":
            ways.append(rf"{whole}\.{fraction[:place]}[{int(digit) + 1}-9][0-9]*")
    return f"/{'|'.join(ways)}/"


def _exponent(values: Iterable[int]) -> str:
    """Exponents that differ only in their last digit share an alternative."""
    last_digits: dict[str, str] = {}
    for value in values:
        for sign in ("-",) * (value <= 0) + (r"\+?",) * (value >= 0):
            start = f"{sign}0{{0,2}}{abs(value) // 10 or ''}"
            last_digits[start] = last_digits.get(start, "") + str(abs(value) % 10)
    return f"/[eE]({'|'.join(f'{start}[{digits}]' for start, digits in last_digits.items())})/"
