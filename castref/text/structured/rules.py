"""Writes a JSON schema as Lark rules that take its valid values, however they are spelled.

llguidance can compile a schema itself, but then fixes the order of keys and refuses some escapes, and so turns a valid
answer into another. Here a *node* is the values that fit all of a list of schemas, and it has a rule.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from castref.text.structured import strings
from castref.text.structured.guidance import Grammar, Lark
from castref.text.structured.notation import JSON, Notation
from castref.text.structured.objects import BLANKS, Member, object_rule, punctuation
from castref.text.structured.references import CHOICES, Linked, listed_values, stated_types, type_of
from castref.text.structured.scalars import Parts, Scalars, counts, finder
from castref.text.structured.schemas import Asked, Schema, SchemaError, check_limit, unenforceable
from castref.text.tokenizer import Tokenizer

_MAX_WORK = 300_000  # parts over all nodes, since choices under allOf multiply
_MAX_COMPARED = 64  # options of a oneOf, which are compared in pairs
# Keywords that are not enforced, each with the value at which it asks for nothing.
_LACKING: dict[str, Any] = {"uniqueItems": False, "unevaluatedItems": True, "unevaluatedProperties": True, "not": False}
_LACKING |= {"dependentRequired": {}, "dependentSchemas": {}, "dependencies": {}, "then": True, "else": True}
_LACKING |= {"contains": None, "$dynamicRef": None, "$recursiveRef": None}


def json_grammar(tokenizer: Tokenizer, asked: Asked) -> Grammar:
    """The texts that are one JSON value which fits the schema."""
    lark = Lark()
    return Grammar(tokenizer, lark.text(f"/{BLANKS}/ {json_rule(lark, asked)}"))


def json_rule(lark: Lark, asked: Asked, notation: Notation = JSON) -> str:
    """Write the rules for a schema's values, and return the name of the first."""
    return _Compiler(lark, asked, notation).write()


@dataclass(eq=False)
class _Node:
    name: str
    parts: Parts
    settled: frozenset[tuple[int, str]]  # the parts' choices that are already made
    options: list["_Option"] = field(default_factory=list)
    possible: bool = False  # whether any value fits


class _Option(NamedTuple):
    needs: Sequence[_Node]  # that must be possible for it to be
    write: Callable[[], str]


class _Compiler:
    def __init__(self, lark: Lark, asked: Asked, notation: Notation) -> None:
        self._lark, self._strict, self._linked = lark, asked.strict, Linked(asked.schema)
        self._notation, self._scalars = notation, Scalars(lark, notation, bool(asked.strict), self._give_up)
        self._nodes: dict[Any, _Node] = {}
        self._pending: list[_Node] = []
        self._work = 0

    def write(self) -> str:
        """Options that no value fits are left out, since a model could enter them and never finish."""
        root = self._node([self._linked.root])
        while self._pending:
            node = self._pending.pop()
            node.options = list(self._options(node))
        _mark_possible(self._nodes.values())
        if not root.possible:
            leaves = [node for node in self._nodes.values() if not node.options]
            keywords = dict.fromkeys(keyword for node in leaves[:1] for part in node.parts for keyword in part)
            raise unenforceable(f"no text can complete it; check {', '.join(keywords) or 'its required keys'}")
        for node in self._nodes.values():
            if node.possible:
                options = (option for option in node.options if all(need.possible for need in option.needs))
                self._lark.define(node.name, " | ".join(option.write() for option in options))
        return root.name

    def _give_up(self, error: SchemaError) -> None:
        if self._strict is not False:
            raise error

    def _node(self, schemas: Iterable[Any], settled: frozenset[tuple[int, str]] = frozenset()) -> _Node:
        parts = self._linked.flatten(schemas)
        self._spend(1 + len(parts))
        key = (tuple(map(id, parts)), settled)
        if key not in self._nodes:
            self._nodes[key] = _Node(self._lark.name(), parts, settled)
            self._pending.append(self._nodes[key])
        return self._nodes[key]

    def _spend(self, work: int) -> None:
        self._work += work
        check_limit(self._work, _MAX_WORK, "parts once its choices are multiplied out")

    def _options(self, node: _Node) -> Iterator[_Option]:
        parts, types = node.parts, stated_types(node.parts)
        self._spend(sum(len(values) for part in parts for values in listed_values(part)))
        if not types:
            return
        for part in parts:
            for keyword in CHOICES:
                if keyword in part and (id(part), keyword) not in node.settled:
                    if keyword == "oneOf":
                        self._check_disjoint(parts, part[keyword])
                    settled = node.settled | {(id(part), keyword)}
                    yield from (_alias(self._node([*parts, option], settled)) for option in part[keyword])
                    return
        for keyword in {
            keyword for part in parts for keyword in part if part[keyword] != _LACKING.get(keyword, part[keyword])
        }:
            self._give_up(unenforceable(f"castref does not enforce {keyword}"))
        if (0, "enum") not in node.settled and (values := _common_values(parts)) is not None:
            yield from self._constants(node, [value for value in values if type_of(value) in types])
            return
        scalars = [self._scalars.string(parts) if "string" in types else None]
        scalars.append(self._scalars.number(parts, "number" not in types) if "integer" in types else None)
        scalars += ['"null"' * ("null" in types), '"true" | "false"' * ("boolean" in types)]
        yield from map(_written, filter(None, scalars))
        if "array" in types:
            yield from self._array(parts)
        if "object" in types:
            yield from self._object(parts)

    def _constants(self, node: _Node, values: Sequence[Any]) -> Iterator[_Option]:
        """An object or an array is a schema of its own, so that its keys can come in any order too."""
        containers = [value for value in values if type_of(value) in ("object", "array")]
        if terminal := self._scalars.constants(node.parts, [value for value in values if isinstance(value, str)]):
            yield _written(self._notation.string(self._lark, terminal))
        others = [value for value in values if type_of(value) not in ("object", "array", "string")]
        if terminal := self._scalars.constants(node.parts, others):
            yield _written(terminal)
        for value in containers:
            own: dict[str, Any]
            if isinstance(value, Mapping):
                own = {"properties": {key: {"const": item} for key, item in value.items()}, "required": list(value)}
                own |= {"type": "object", "additionalProperties": False}
            else:
                own = {"prefixItems": [{"const": item} for item in value], "minItems": len(value)}
                own |= {"type": "array", "items": False}
            yield _alias(self._node([own, *node.parts], node.settled | {(0, "enum")}))

    def _check_disjoint(self, parts: Parts, options: Sequence[Any]) -> None:
        """oneOf is anyOf if its options differ in type, in their constants, or in those of a required key."""

        def differ(a: Parts, b: Parts) -> bool:
            return not self._linked.types(a) & self._linked.types(b) or _common_values([*a, *b]) == []

        def are_disjoint(a: Parts, b: Parts) -> bool:
            self._spend(len(a) + len(b))
            if differ(a, b) or self._linked.types([*a, *b]) - {"object"}:
                return differ(a, b)
            self._spend(len(required := _required([*a, *b])))
            return any(differ(*(self._linked.flatten(self._values(p, key)) for p in (a, b))) for key in required)

        beside = [{key: value for key, value in part.items() if key in ("type", "required")} for part in parts]
        each = [self._linked.flatten([*beside, option]) for option in options]
        if self._are_constants_apart(each):
            return
        if len(each) > _MAX_COMPARED or not all(are_disjoint(a, b) for a, b in combinations(each, 2)):
            self._give_up(unenforceable("a value could fit several options of a oneOf; use anyOf"))

    def _are_constants_apart(self, options: Sequence[Parts]) -> bool:
        listed = [_common_values(option) for option in options]
        names = [_canonical(value) for values in listed for value in values or ()]
        return None not in listed and len(set(names)) == len(names)

    def _array(self, parts: Parts) -> Iterator[_Option]:
        least, most = counts(parts, "Items")
        layouts = [_layout(part) for part in parts]
        places = range(max((len(first) for first, _ in layouts), default=0))
        firsts = [self._node(first[i] if i < len(first) else rest for first, rest in layouts) for i in places]
        others = self._node(rest for _, rest in layouts)

        def write() -> str:
            opening, comma, closing = (punctuation(self._lark, mark) for mark in "[,]")
            ends = [place for place, node in enumerate([*firsts, others]) if not node.possible]
            limit = min([*ends, *([] if most is None else [most])], default=None)
            items = [node.name for node in firsts[:limit] or [others] * (limit != 0)]
            rest, left = "", None if limit is None else limit - len(items)
            if left != 0:
                rest = f"({comma} {others.name}){{{max(least - len(items), 0)},{'' if left is None else left}}}"
            for place in reversed(range(len(items))):
                rest = self._lark.rule(f"{comma * (place > 0)} {items[place]} {rest}") + "?" * (place >= least)
            return f"{opening} {rest} {closing}"

        if most is None or least <= most:
            yield _Option([*firsts, others][:least], write)

    def _object(self, parts: Parts) -> Iterator[_Option]:
        """It gets only its listed keys, unless it asks for others: small models invent keys without end."""
        required, (least, most) = _required(parts), counts(parts, "Properties")
        described = dict.fromkeys(key for part in parts for key in part.get("properties", ()))
        names = self._linked.flatten(part["propertyNames"] for part in parts if "propertyNames" in part)
        self._spend(len(parts) * len(described | required))
        listed = {
            key: self._node([*self._values(parts, key), self._is_name(names, key)]) for key in described | required
        }
        is_open = not described or least > len(listed) or any("additionalProperties" in part for part in parts)
        unlisted = list(self._unlisted(parts, names, list(listed), is_open))
        least, most = max(least - len(required), 0), None if most is None else most - len(required)

        def write() -> str:
            members = [
                Member(self._key(strings.exactly(key, self._notation.raw)), node.name, required=key in required)
                for key, node in listed.items()
                if node.possible
            ]
            members += [Member(self._key(key), node.name, listed=False) for key, node in unlisted if node.possible]
            if not members and least:
                raise unenforceable("no text can complete it; check minProperties")
            return object_rule(self._lark, members, least, most, in_order=bool(self._strict))

        if most is None or least <= most:
            yield _Option([listed[key] for key in required], write)

    def _key(self, terminal: str) -> str:
        return self._notation.key(self._lark, self._lark.terminal(terminal))

    def _values(self, parts: Parts, key: str) -> list[Any]:
        """The schemas of a key's value."""
        schemas = []
        for part in parts:
            own = [part["properties"][key]] if key in part.get("properties", ()) else []
            self._spend(len(patterns := part.get("patternProperties", {})))
            own += [schema for pattern, schema in patterns.items() if finder(pattern)(key)]
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def _is_name(self, names: Parts, key: str) -> bool:
        values = _common_values(names)
        return not names or ((values is None or key in values) and bool(self._scalars.constants(names, [key])))

    def _unlisted(self, parts: Parts, names: Parts, listed: list[str], is_open: bool) -> Iterator[tuple[str, _Node]]:
        """A terminal of keys and their value, for each of ``patternProperties`` and then for any other key."""
        patterns = dict.fromkeys(pattern for part in parts for pattern in part.get("patternProperties", ()))
        if not is_open and not patterns:
            return
        if any(keyword in part for part in names for keyword in (*CHOICES, *_LACKING)):
            self._give_up(unenforceable("its propertyNames is too involved"))
        if (values := _common_values(names)) is None:
            allowed = self._scalars.string(names, as_key=True)
        else:
            allowed = self._scalars.constants(names, [v for v in values if isinstance(v, str) and v not in listed])
        self._spend(len(patterns) * (len(patterns) + len(listed)))
        terminals = {pattern: str(self._scalars.string([{"pattern": pattern}], as_key=True)) for pattern in patterns}
        for pattern in [*patterns, *[None] * is_open] if allowed else ():
            taken = [strings.exactly(key, self._notation.raw) for key in listed]
            taken += [each for other, each in terminals.items() if other != pattern]
            others = f"~({' | '.join(taken)})" if taken else None
            key = " & ".join(filter(None, [allowed, terminals.get(pattern), others]))
            schemas = (p.get("patternProperties", {}).get(pattern, p.get("additionalProperties", True)) for p in parts)
            yield key, self._node(schemas)


def _written(text: str) -> _Option:
    return _Option((), lambda: text)


def _alias(node: _Node) -> _Option:
    return _Option([node], lambda: node.name)


def _mark_possible(nodes: Iterable[_Node]) -> None:
    """A node is possible once all that one of its options needs is."""
    waiting: dict[_Node, list[tuple[_Node, set[_Node]]]] = {}
    ready = []
    for node in nodes:
        for lacking in (set(option.needs) for option in node.options):
            ready += [] if lacking else [node]
            for need in lacking:
                waiting.setdefault(need, []).append((node, lacking))
    while ready:
        (node := ready.pop()).possible = True
        for other, lacking in waiting.pop(node, ()):
            lacking.discard(node)
            ready += [] if lacking else [other]


def _required(parts: Parts) -> dict[str, None]:
    return dict.fromkeys(key for part in parts for key in part.get("required", ()))


def _layout(part: Schema) -> tuple[Sequence[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(part.get("items"), list | tuple):  # as drafts before 2020 wrote it
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", ()), part.get("items", True)


def _common_values(parts: Parts) -> list[Any] | None:
    """Those that every ``const`` and ``enum`` lists, or None if there is no such keyword."""
    lists = [{_canonical(value): value for value in values} for part in parts for values in listed_values(part)]
    return [value for name, value in lists[0].items() if all(name in each for each in lists)] if lists else None


def _canonical(value: Any) -> str:
    return json.dumps(int(value) if type_of(value) == "integer" else value, sort_keys=True, default=dict)
