"""Lark terminals for JSON strings. Each character may be written as itself or with any escape.

A ``raw`` string is only its characters, with no quotes and no escapes.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends, in order

_LAST = 0x10FFFF
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, _LAST))
_ONE_UNIT, _TWO_UNITS = ((0, 0xD7FF), (0xE000, 0xFFFF)), ((0x10000, _LAST),)  # of UTF-16

# ECMA-262's, whose regular expressions schemas use.
_SPACES = ((9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F))
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*_SPACES, (0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)),
}
_LINE_ENDS = ((10, 10), (13, 13), (0x2028, 0x2029))
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}
_SINGLE = r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|."
_PATTERN_PART = re.compile(
    r"(?P<group>\((?:\?:|\?P?<\w+>|(?!\?)))|(?P<repeat>[*+?]|\{\d+(?:,\d*)?\})\??"
    rf"|\[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])+)\]|{_SINGLE}",
    re.DOTALL,
)
_CLASS_MEMBER = re.compile(rf"({_SINGLE})(?:-({_SINGLE}))?", re.DOTALL)

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d{{4}}-({_MONTH_AND_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET, _HEXTET, _WORD = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9A-Fa-f]{1,4}", r"[\w!#$%&'*+/=?^`{|}~-]+"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?\[\]-]|%[0-9A-Fa-f]{2})*"


def _ipv6(groups: int, end: str) -> str:
    """So many groups and then ``end``, or fewer round a double colon."""
    forms = [f"({_HEXTET}:){{{groups}}}{end}"]
    for before in range(groups):
        forms.append(f"{':'.join([_HEXTET] * before)}::({_HEXTET}:){{0,{groups - before - 1}}}{end}")
    return "|".join(forms)


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": f"{_ipv6(7, _HEXTET)}|{_ipv6(6, _IPV4)}|(({_HEXTET}:){{1,7}}|:):",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}


class Untranslatable(ValueError):
    """A pattern has more than characters, classes, groups, repeats, alternatives and anchors at its ends."""


def exactly(text: str, raw: bool = False) -> str:
    return _terminal("".join(_character(((ord(each), ord(each)),), raw) for each in text), raw)


def of_length(least: int = 0, most: int | None = None, raw: bool = False) -> str:
    repeat = "*" if not least and most is None else f"{{{least},{'' if most is None else most}}}"
    return _terminal(_character(((0, _LAST),), raw) + repeat, raw)


def containing(pattern: str, raw: bool = False) -> str:
    """The strings in which the pattern is found."""
    anything = _character(((0, _LAST),), raw) + "*"
    branches, depth, ended = [[anything]], 0, [False]
    for part in _PATTERN_PART.finditer(pattern):
        text, branch = part[0], branches[-1]
        depth += bool(part["group"]) - (text == ")")
        if text == "|" and not depth:
            branches.append([anything])
            ended.append(False)
        elif text == "^" and branch == [anything]:
            branch[0] = ""
        elif text == "$" and not depth:
            ended[-1] = True
        elif (
            (text in ("^", "$", "(", "[") and not part["group"])
            or ended[-1]
            or depth < 0
            or (part["repeat"] and (len(branch) == 1 or branch[-1] in ("(?:", "|")))
        ):
            raise Untranslatable(pattern)
        else:
            branch.append(_translated(part, raw))
    if depth:
        raise Untranslatable(pattern)
    whole = ("".join(branch) + ("" if end else anything) for branch, end in zip(branches, ended, strict=True))
    return _terminal(f"(?:{'|'.join(whole)})", raw)


def _terminal(regex: str, raw: bool) -> str:
    return f"/(?:{regex})/" if raw else f'/"{regex}"/'  # in Lark, two slashes start a comment


def _translated(part: re.Match[str], raw: bool) -> str:
    if part["group"]:
        return "(?:"
    if part["repeat"] or part[0] in ("|", ")"):
        return part["repeat"] or part[0]
    if not part["members"]:
        return _character(_complement(_LINE_ENDS) if part[0] == "." else _single(part[0]), raw)
    ranges: list[tuple[int, int]] = []
    for first, last in _CLASS_MEMBER.findall(part["members"]):
        low, high = _single(first), _single(last or first)
        if not last:
            ranges += low
        elif all(len(end) == 1 and end[0][0] == end[0][1] for end in (low, high)):
            ranges.append((low[0][0], high[0][0]))
        else:  # beside a class, a hyphen is itself
            ranges += [*low, *_single("-"), *high]
    others = _complement(tuple(sorted(ranges)))
    return _character(others if part["negated"] else _complement(others), raw)


def _single(text: str) -> Ranges:
    """What a character or an escape of a pattern matches."""
    letter = text[1:2]
    if letter.lower() in _CLASSES:
        return _CLASSES[letter] if letter.islower() else _complement(_CLASSES[letter.lower()])
    code = int(text[2:], 16) if len(text) > 2 else _CONTROLS.get(letter, ord(text[-1]))
    if (len(text) == 2 and letter.isalnum() and letter not in _CONTROLS) or 0xD800 <= code < 0xE000:
        raise Untranslatable(text)
    return ((code, code),)


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in (*ranges, (_LAST + 1, _LAST + 1)):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def _within(ranges: Ranges, bounds: Ranges) -> Ranges:
    overlaps = ((max(a, c), min(b, d)) for a, b in ranges for c, d in bounds)
    return tuple((low, high) for low, high in overlaps if low <= high)


@lru_cache(4096)
def _character(ranges: Ranges, raw: bool) -> str:
    """A regular expression for every way to write one of these characters."""
    if raw and (encodable := _within(ranges, _ONE_UNIT + _TWO_UNITS)):
        return _class(encodable)
    ways = []
    if plain := _within(ranges, _UNESCAPED):
        ways.append(_class(plain))
    letters = [ord(letter) for each, letter in _SHORT_ESCAPES.items() if _within(ranges, ((ord(each), ord(each)),))]
    if letters:
        ways.append(r"\\" + _class(tuple((letter, letter) for letter in letters)))
    ways += [rf"\\u{_hex(low, high)}" for low, high in _within(ranges, _ONE_UNIT)]
    for low, high in _within(ranges, _TWO_UNITS):
        for firsts, seconds in _split(low - 0x10000, high - 0x10000, 1024):
            first, second = (
                _hex(base + span[0], base + span[1]) for base, span in ((0xD800, firsts), (0xDC00, seconds))
            )
            ways.append(rf"\\u{first}\\u{second}")
    if not ways:
        raise Untranslatable("no character")
    return f"(?:{'|'.join(ways)})"


def _class(ranges: Ranges) -> str:
    return "[" + "".join(rf"\x{{{low:x}}}" + rf"-\x{{{high:x}}}" * (high > low) for low, high in ranges) + "]"


def _split(low: int, high: int, base: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """A range as up to three pairs of ranges, of quotients and of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        yield (first, last), (start, end)
        return
    if start:
        yield (first, first), (start, base - 1)
    if end < base - 1:
        yield (last, last), (0, end)
    if (inner := (first + (start > 0), last - (end < base - 1)))[0] <= inner[1]:
        yield inner, (0, base - 1)


def _hex(low: int, high: int, digits: int = 4) -> str:
    if not digits:
        return ""
    ways = []
    for (first, last), rest in _split(low, high, 16 ** (digits - 1)):
        spelled = sorted({case for digit in range(first, last + 1) for case in f"{digit:x}{digit:X}"})
        ways.append((spelled[0] if len(spelled) == 1 else f"[{''.join(spelled)}]") + _hex(*rest, digits - 1))
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"
