"""JSON schemas for structured output: how callers give them, and their limits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from castref_engine.errors import CastrefError, check_choice

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}

# llguidance recurses through nesting and references, and its time is quadratic in keys and in the length of a string.
MAX_DEPTH = 128  # levels of JSON
MAX_REFERENCES = 500  # distinct values of $ref
MAX_OWN_KEYS, MAX_KEYS = 1000, 10_000  # that one object lists or requires, and that all do
MAX_OBJECTS, MAX_VALUES = 10_000, 50_000  # of JSON, in the whole schema
MAX_CHARACTERS = 4096  # of a key, a constant or a pattern

_ANNOTATIONS = ("description", "title", "$comment", "default")  # their text is not compiled


class SchemaError(CastrefError):
    """A schema that is beyond a limit, or cannot be enforced."""


class Asked(NamedTuple):
    """A schema, with OpenAI's ``strict``.

    If that is True, required keys come in the schema's order and integers are plain. If it is False, keywords that
    cannot be enforced are left out, and otherwise they are refused.
    """

    schema: Schema
    strict: bool | None = None


def unenforceable(reason: str) -> SchemaError:
    return SchemaError(f"the schema cannot be enforced: {reason:.400}")


def asked_schema(response_format: Any, json_schema: Any = None) -> Asked | None:
    """The schema that one of the two asks for, or None for free text."""
    strict = None
    if response_format is not None:
        if json_schema is not None:
            raise CastrefError("give response_format or a JSON schema, and not both")
        json_schema, strict = _schema_of(response_format)
    if json_schema is None:
        return None
    if not isinstance(json_schema, Mapping):
        raise CastrefError(f"a schema must be a JSON object; got {json_schema!r:.80}")
    if not isinstance(strict, bool | None):
        raise CastrefError(f"strict must be true or false; got {strict!r:.80}")
    check_limits(json_schema)
    return Asked(json_schema, strict)


def check_limits(schema: Schema) -> None:
    """Refuse a schema that would overflow the compiler's stack, or keep it busy for long."""
    references: set[tuple[int, str]] = set()
    # A value, its depth, the number of the object whose $id it lies under, and whether it is part of a constant.
    pending: list[tuple[Any, int, int, bool]] = [(schema, 1, 0, False)]
    objects = keys = values = 0
    while pending:
        value, depth, base, constant = pending.pop()
        check_limit(depth, MAX_DEPTH, "levels of nesting")
        check_limit(values := values + 1, MAX_VALUES, "JSON keys and values")
        if isinstance(value, str):
            check_limit(len(value), MAX_CHARACTERS, "characters in a key, a constant or a pattern")
        elif isinstance(value, list | tuple):
            pending += [(item, depth + 1, base, constant) for item in value[:MAX_VALUES]]
        elif isinstance(value, Mapping):
            check_limit(objects := objects + 1, MAX_OBJECTS, "JSON objects")
            if isinstance(value.get("$id", value.get("id")), str):  # the same $ref means something else below it
                base = objects
            if isinstance(value.get("$ref"), str):
                references.add((base, value["$ref"]))
                check_limit(len(references), MAX_REFERENCES, "distinct values of $ref")
            listed = [value.get("properties"), value.get("required")]
            own = max(len(names) if isinstance(names, Mapping | list) else 0 for names in listed)
            check_limit(own, MAX_OWN_KEYS, "keys in one object")
            check_limit(keys := keys + own, MAX_KEYS, "keys in all its objects")
            for key, item in value.items():
                if constant or key not in _ANNOTATIONS or not isinstance(item, str):
                    pending += [(part, depth + 1, base, constant or key in ("const", "enum")) for part in (key, item)]
        elif not isinstance(value, int | float | None):
            raise SchemaError(f"the schema holds a {type(value).__name__}, which JSON cannot")


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise SchemaError(f"the schema has more than {limit:,} {what}, which is the limit")


def _schema_of(response_format: Any) -> tuple[Any, Any]:
    if not isinstance(response_format, Mapping):
        raise CastrefError(f"""response_format must be like {{"type": "json_object"}}; got {response_format!r:.80}""")
    kind = response_format.get("type")
    check_choice("type of response_format", kind, ("text", "json_object", "json_schema"))
    if kind == "text":
        return None, None
    if kind == "json_object":
        return response_format.get("schema") or ANY_OBJECT, None  # llama.cpp takes a schema here
    described = response_format.get("json_schema")
    if not isinstance(described, Mapping) or described.get("schema") is None:
        raise CastrefError("""a response_format of json_schema needs "json_schema": {"name": ..., "schema": ...}""")
    return described["schema"], described.get("strict")
