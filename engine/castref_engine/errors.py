"""The error and the warning that castref raises about its input, and checks that raise the error."""

import math
import sys
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class CastrefError(ValueError):
    """Input that castref cannot use. The message names the cause and, where there is one, the cure."""


class CastrefWarning(UserWarning):
    """The work went on, but its result may not be what was asked for."""


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise CastrefError(f"{name} must be a whole number {_span(low, high)}; got {value!r:.80}")


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high:
        raise CastrefError(f"{name} must be a number {_span(low, high)}; got {value!r:.80}")
    if number == math.inf or (isinstance(number, int) and number > sys.float_info.max):
        raise CastrefError(f"{name} must be finite; got {value!r:.80}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise CastrefError(f"unsupported {name} {value!r:.80}; castref has {', '.join(map(str, choices))}")


def _span(low: float, high: float) -> str:
    return f"of {low:,} or more" if math.isinf(high) else f"from {low:,} to {high:,}"
