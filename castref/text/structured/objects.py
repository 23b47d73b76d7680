"""The rules of a JSON object whose keys may come in any order.

llguidance gives a rule 64 bits of state. Here each key has a bit that says whether it has come. Two counters may take
ten bits each: of the required keys that must come in order, and of the other keys, if their number is limited.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from castref.text.structured.guidance import Lark
from castref.text.structured.schemas import check_limit

# Enough to indent, but with an end: a model that is refused its next word would otherwise write blanks for ever.
BLANKS = r"[ \t]{0,8}(\r?\n[ \t]{0,80}){0,2}"
_STATE_BITS, _COUNTER_BITS = 64, 10


class Member(NamedTuple):
    key: str  # a terminal or a rule
    value: str  # a rule
    listed: bool = True  # if not, it stands for many keys
    required: bool = False


def punctuation(lark: Lark, mark: str) -> str:
    before, after = BLANKS * (mark not in "{["), BLANKS * (mark not in "}]")
    return lark.terminal(f"/{before}[\\{mark}]{after}/" if mark in "[]" else f"/{before}[{mark}]{after}/")


def object_rule(lark: Lark, members: Sequence[Member], least: int, most: int | None, in_order: bool) -> str:
    """The right-hand side. ``least`` and ``most`` count the keys that are not required.

    Required keys that find no bit come in their order, as all do with ``in_order``. Others that find none can repeat.
    """
    opening, colon, comma, closing = (punctuation(lark, mark) for mark in "{:,}")
    members = [member for member in members if member.required or most != 0]
    required = [member for member in members if member.required]
    empty = [f"{opening} {closing}"] if not required and not least else []
    if not members:
        return empty[0]
    is_counted = bool(least or most)
    if not is_counted and not any(member.listed for member in members):
        one = lark.rule(" | ".join(f"{member.key} {colon} {member.value}" for member in members))
        return f"{empty[0]} | {opening} {one} ({comma} {one})* {closing}"

    count = f"[{_STATE_BITS - _COUNTER_BITS}:{_STATE_BITS}]"
    bits = _STATE_BITS - _COUNTER_BITS * is_counted
    turn, ordered = f"[{bits - _COUNTER_BITS}:{bits}]", []
    if required and (in_order or len(required) > bits):
        bits -= _COUNTER_BITS
        ordered = required[0 if in_order else bits :]
    check_limit(max(len(ordered), least, most or 0), (1 << _COUNTER_BITS) - 1, "keys to count in one object")
    free = required[: len(required) - len(ordered)]
    optional = [member for member in members if not member.required]
    flagged = [*free, *(member for member in optional if member.listed)][:bits]
    repeatable = [member for member in optional if member not in flagged]

    following, after, counted = (lark.name() for _ in range(3))
    room = [f"lt({count}, {most})"] if most else []
    ways = [(member, f"{after}::incr({turn})", [f"eq({turn}, {place})"]) for place, member in enumerate(ordered)]
    for bit, member in enumerate(flagged):
        rest, needs = (counted, room) if is_counted and not member.required else (after, [])
        ways.append((member, f"{rest}::set_bit({bit})", [f"bit_clear({bit})", *needs]))
    ways += [(member, f"{counted if is_counted else after}::_", room) for member in repeatable]
    lark.define(
        f"{following}::_", " | ".join(f"{m.key} {colon} {m.value} {rest}{_if(needs)}" for m, rest, needs in ways)
    )

    complete = [f"is_ones([0:{len(free)}])"] * bool(free) + [f"eq({turn}, {len(ordered)})"] * bool(ordered)
    unused = [] if repeatable else [f"not(is_ones([{len(free)}:{len(flagged)}]))"]
    # A key is counted at the comma after it: llguidance would optimise away a rule that did nothing else.
    for name, new in [(after, 0), (counted, 1)][: 1 + is_counted]:
        enough = [f"ge({count}, {least - new})"] if least > new else []
        room = [f"lt({count}, {most - new})"] if most else []
        # A comma needs a key that can follow: a required one, or another for which there is room.
        reasons = [f"not({each})" for each in complete] + ([_all([*unused, *room])] if optional else [])
        goes_on = [] if "" in reasons else [reduce(lambda a, b: f"or({a}, {b})", reasons)]
        more = f"{comma} {following}::{f'incr({count})' if new else '_'}{_if(goes_on)}"
        lark.define(f"{name}::_", f"{closing}{_if([*complete, *enough])} | {more}")
    return " | ".join([*empty, f"{opening} {following}::0"])


def _all(conditions: Sequence[str]) -> str:
    return reduce(lambda a, b: f"and({a}, {b})", conditions) if conditions else ""


def _if(conditions: Sequence[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""
