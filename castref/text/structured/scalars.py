"""The strings, numbers and constants that fit all of several schemas, in Lark."""

import json
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from castref import extras
from castref.text.structured import numbers, strings
from castref.text.structured.guidance import Lark, native_rule
from castref.text.structured.notation import Notation
from castref.text.structured.numbers import Bound
from castref.text.structured.references import type_of
from castref.text.structured.schemas import Schema, SchemaError, unenforceable

Parts = Sequence[Schema]

_MAX_COUNT = 1 << 30  # a larger limit is as good as none
# These say how to store a string, and not what it holds.
_ANNOTATING_FORMATS = ("", "binary", "byte", "password")


def counts(parts: Parts, what: str) -> tuple[int, int | None]:
    """The least and the most of ``Length``, ``Items`` or ``Properties``."""
    least = max((part.get(f"min{what}", 0) for part in parts), default=0)
    most = min((part.get(f"max{what}", _MAX_COUNT) for part in parts), default=_MAX_COUNT)
    return int(min(least, _MAX_COUNT)), int(most) if most < _MAX_COUNT else None


@lru_cache(256)
def finder(pattern: str) -> Callable[[str], bool]:
    """Whether a text has the pattern. Python's own engine could be kept busy for ever."""
    extras.require("serve", "pydantic")
    import pydantic_core

    try:
        return pydantic_core.SchemaValidator({"type": "str", "pattern": pattern}).isinstance_python
    except pydantic_core.SchemaError:
        raise unenforceable(f"its pattern {pattern!r:.80} is invalid, or looks ahead or back") from None


class Scalars:
    """Each method gives None if nothing fits. ``give_up`` is told of what cannot be enforced, and may raise it."""

    def __init__(
        self, lark: Lark, notation: Notation, plain_integers: bool, give_up: Callable[[SchemaError], None]
    ) -> None:
        self._lark, self._notation, self._plain, self._give_up = lark, notation, plain_integers, give_up

    def string(self, parts: Parts, as_key: bool = False) -> str | None:
        """A key is always a terminal, to which the notation is yet to be applied."""
        least, most = counts(parts, "Length")
        if most is not None and least > most:
            return None
        patterns, translated, raw = self._patterns(parts), [], self._notation.raw
        for pattern in patterns:
            try:
                translated.append(strings.containing(pattern, raw))
            except strings.Untranslatable:
                lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
                if as_key or raw:
                    place = "a key" if as_key else "this model's format of calls"
                    self._give_up(unenforceable(f"the pattern {pattern!r:.80} is too involved for {place}"))
                elif rule := self._native({"type": "string", "allOf": [{"pattern": p} for p in patterns]} | lengths):
                    return rule
        if least or most is not None or not translated:
            translated.append(strings.of_length(least, most, raw))
        terminal = self._lark.terminal(" & ".join(translated))
        return terminal if as_key else self._notation.string(self._lark, terminal)

    def number(self, parts: Parts, integer: bool) -> str | None:
        bounds = _bounds(parts)
        if not _has_room(bounds, integer):
            return None
        if steps := [{"multipleOf": part["multipleOf"]} for part in parts if "multipleOf" in part]:
            limits = [{_KEYWORDS[bound.sign, bound.inclusive]: bound.value} for bound in bounds]
            if rule := self._native({"type": "integer" if integer else "number", "allOf": steps + limits}):
                return rule
        return self._lark.terminal(numbers.within(bounds, integer, self._plain))

    def constants(self, parts: Parts, values: Sequence[Any]) -> str | None:
        """A terminal for those of the values that fit the other keywords too. Strings are as for a key."""
        (least, most), bounds, ways = counts(parts, "Length"), _bounds(parts), []
        steps = [Fraction(repr(part["multipleOf"])) for part in parts if "multipleOf" in part]
        for value in values:
            if isinstance(value, str):
                if least <= len(value) <= (len(value) if most is None else most) and self.has_patterns(parts, value):
                    ways.append(strings.exactly(value, self._notation.raw))
            elif isinstance(value, bool | None):
                ways.append(json.dumps(json.dumps(value)))
            elif Decimal(value).is_finite() and all(bound.admits(value) for bound in bounds):
                is_multiple = not any(Fraction(repr(value)) % step for step in steps)
                if is_multiple:
                    ways.append(numbers.exactly(value, self._plain and type_of(value) == "integer"))
        return self._lark.terminal(" | ".join(ways)) if ways else None

    def has_patterns(self, parts: Parts, text: str) -> bool:
        for pattern in self._patterns(parts):
            try:
                if not finder(pattern)(text):
                    return False
            except SchemaError as error:
                self._give_up(error)
        return True

    def _patterns(self, parts: Parts) -> list[str]:
        patterns = [part["pattern"] for part in parts if "pattern" in part]
        for name in (part.get("format", "") for part in parts):
            if name in strings.FORMATS:
                patterns.append(f"^({strings.FORMATS[name]})$")
            elif name not in _ANNOTATING_FORMATS:
                self._give_up(unenforceable(f"the format {name!r:.80} is unknown"))
        return patterns

    def _native(self, schema: Schema) -> str | None:
        try:
            return self._lark.rule(native_rule(schema))
        except SchemaError as error:
            self._give_up(error)
        return None


_KEYWORDS = {
    (1, True): "minimum",
    (1, False): "exclusiveMinimum",
    (-1, True): "maximum",
    (-1, False): "exclusiveMaximum",
}


def _bounds(parts: Parts) -> list[Bound]:
    """The tightest on each side."""
    stated: list[Bound] = []
    for part in parts:
        for (sign, inclusive), keyword in _KEYWORDS.items():
            if not isinstance(part.get(keyword, False), bool):  # in draft 4, a flag makes the other keyword exclusive
                stated.append(Bound(part[keyword], sign, inclusive and part.get(_KEYWORDS[sign, False]) is not True))
    sides = ([bound for bound in stated if bound.sign == sign] for sign in (1, -1))
    return [max(side, key=lambda bound: (bound.sign * bound.value, not bound.inclusive)) for side in sides if side]


def _has_room(bounds: Sequence[Bound], integer: bool) -> bool:
    if len(bounds) < 2:
        return True
    low, high = (bound.value for bound in bounds)
    candidates = (math.floor(low), math.floor(low) + 1) if integer else (low,)
    return (not integer and low < high) or any(all(bound.admits(each) for bound in bounds) for each in candidates)
