"""Follows a schema's references, and finds the types that its parts allow."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from castref import extras
from castref.text.structured.schemas import Schema, SchemaError, unenforceable

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
CHOICES = ("anyOf", "oneOf")

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SINGLE = ("additionalProperties", "propertyNames", "items", "additionalItems")
_LISTED = ("allOf", *CHOICES, "prefixItems", "items")
_NAMED = ("properties", "patternProperties")
# The Python types of each keyword's value.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*_LISTED, "enum", "required"), list | tuple),
    **dict.fromkeys(_SINGLE, Mapping | bool),
    **dict.fromkeys(_NAMED, Mapping),
    "items": Mapping | bool | list | tuple,
    "type": str | list | tuple,
}
_NOTHING: Schema = {"enum": []}
_MOST_CHOICES = 1000  # that `types` looks at


class Linked:
    """A schema whose parts are checked, and whose references are resolved."""

    def __init__(self, root: Schema) -> None:
        extras.require("serve", "referencing")
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012

        self.root = root
        self._targets: dict[int, Any] = {}
        in_place: dict[int, list[int]] = {}  # the parts that apply to the same value as each part
        pending = [(root, Registry().resolver_with_root(DRAFT202012.create_resource(root)))]
        while pending:
            part, resolver = pending.pop()
            if isinstance(part, bool) or id(part) in in_place:
                continue
            _check(part)
            beside = [each for keyword in ("allOf", *CHOICES) for each in part.get(keyword, ())]
            try:
                for each in _children(part):
                    own = isinstance(each, Mapping) and "$id" in each
                    pending.append(
                        (each, resolver.in_subresource(DRAFT202012.create_resource(each)) if own else resolver)
                    )
                if "$ref" in part:
                    found = resolver.lookup(part["$ref"])
                    self._targets[id(part)] = found.contents
                    pending.append((found.contents, found.resolver))
                    beside.append(found.contents)
            except Exception:  # the library takes a schema to be well formed
                raise unenforceable(f"the reference {part.get('$ref', '$id')!r:.80} leads nowhere") from None
            in_place[id(part)] = list(map(id, beside))
        try:
            TopologicalSorter(in_place).prepare()
        except CycleError:
            raise unenforceable("it is defined by itself, so no text can complete it") from None

    def flatten(self, schemas: Iterable[Any]) -> list[Schema]:
        """All that a value must fit to fit the schemas, through ``$ref`` and ``allOf``."""
        parts: dict[int, Schema] = {}
        pending = list(schemas)[::-1]
        while pending:
            part = pending.pop()
            part = _NOTHING if part is False else part
            if part is not True and part and id(part) not in parts:
                parts[id(part)] = part
                pending += [*reversed(part.get("allOf", ())), self._targets.get(id(part), True)]
        return list(parts.values())

    def types(self, schemas: Iterable[Any]) -> frozenset[str]:
        """The types that a value of the schemas can have. With very many choices, there may be more than that."""
        budget = _MOST_CHOICES

        def allowed(schemas: Iterable[Any], depth: int) -> frozenset[str]:
            nonlocal budget
            parts = self.flatten(schemas)
            types = stated_types(parts)
            for options in (part[keyword] for part in parts for keyword in CHOICES if keyword in part):
                if depth and (budget := budget - len(options)) > 0:
                    types &= frozenset().union(*(allowed([option], depth - 1) for option in options))
            return types

        return allowed(schemas, 16)


def stated_types(parts: Sequence[Schema]) -> frozenset[str]:
    """Those that ``type``, ``const`` and ``enum`` allow. Every integer is a number too."""
    types = TYPES
    for part in parts:
        if "type" in part:
            named = {part["type"]} if isinstance(part["type"], str) else set(part["type"])
            types &= named | ({"integer"} if "number" in named else set())
        for values in listed_values(part):
            types &= set(map(type_of, values))
    return types


def listed_values(part: Schema) -> list[Sequence[Any]]:
    """The lists that a value must be in."""
    return ([[part["const"]]] if "const" in part else []) + ([part["enum"]] if "enum" in part else [])


def type_of(value: Any) -> str:
    if isinstance(value, bool | None):
        return "null" if value is None else "boolean"
    if isinstance(value, int | float):
        return "number" if value % 1 else "integer"
    return "string" if isinstance(value, str) else "object" if isinstance(value, Mapping) else "array"


def _children(part: Schema) -> Iterator[Any]:
    for keyword, value in part.items():
        if keyword in _NAMED:
            yield from value.values()
        elif keyword in _LISTED and isinstance(value, list | tuple):
            yield from value
        elif keyword in _SINGLE:
            yield value


def _check(part: Any) -> None:
    if not isinstance(part, Mapping):
        raise SchemaError(f"a schema must be a JSON object; got {part!r:.80}")
    for keyword, value in part.items():
        if not _is_well_formed(keyword, value):
            raise SchemaError(f"the schema's {keyword} cannot be {value!r:.80}")


def _is_well_formed(keyword: str, value: Any) -> bool:
    if keyword not in _KINDS:
        return True
    if not isinstance(value, _KINDS[keyword]) or (isinstance(value, float) and not math.isfinite(value)):
        return False
    if keyword in ("type", "required") and not isinstance(value, str):
        return all(isinstance(each, str) and (keyword == "required" or each in TYPES) for each in value)
    if keyword in _COUNTS:
        return value >= 0
    return value > 0 if keyword == "multipleOf" else keyword != "type" or value in TYPES
