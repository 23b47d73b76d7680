"""JSON schemas, as callers give them."""

from collections.abc import Mapping
from typing import Any

from castref_engine.errors import CastrefError, check_choice

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}

# Beside any other keyword, an object may need keys that its "properties" do not list.
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema", "default"}


def asked_schema(response_format: Any, json_schema: Any = None) -> Schema | None:
    """The schema that one of the two asks for, or None for free text."""
    if response_format is not None:
        if json_schema is not None:
            raise CastrefError("give response_format or a JSON schema, and not both")
        json_schema = _schema_of(response_format)
    if not isinstance(json_schema, Mapping | None):
        raise CastrefError(f"a schema must be a JSON object; got {json_schema!r:.80}")
    return json_schema


def _schema_of(response_format: Any) -> Any:
    if not isinstance(response_format, Mapping):
        raise CastrefError(f"""response_format must be like {{"type": "json_object"}}; got {response_format!r:.80}""")
    kind = response_format.get("type")
    check_choice("type of response_format", kind, ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    if kind == "json_object":
        return response_format.get("schema") or ANY_OBJECT  # llama.cpp takes a schema here
    described = response_format.get("json_schema")
    if not isinstance(described, Mapping) or described.get("schema") is None:
        raise CastrefError("""a response_format of json_schema needs "json_schema": {"name": ..., "schema": ...}""")
    return described["schema"]


def closed(schema: Any) -> Any:
    """The schema, but that an object which lists its keys may have no others. Small models invent keys without end."""
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), Mapping):
            result[key] = {name: closed(part) for name, part in schema[key].items()}
    if "items" in schema:
        result["items"] = closed(schema["items"])
    properties = schema.get("properties")
    if not properties and isinstance(schema.get("anyOf"), list):
        result["anyOf"] = [closed(part) for part in schema["anyOf"]]
    if properties and schema.keys() <= _PLAIN_OBJECT and set(schema.get("required", ())) <= set(properties):
        result["additionalProperties"] = False
    return result
