"""Reads the arguments of a call in Qwen3-Coder's XML."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from castref.text.structured.references import TYPES, Linked, type_of
from castref.text.structured.schemas import Schema, SchemaError

_START, _END = re.compile(r"<parameter=([^>\n]*)>"), "</parameter>"


def xml_arguments(body: str, schema: Schema) -> dict[str, Any]:
    """A parameter's closing tag may be missing. Inside a value, a tag that names no parameter is text."""
    try:
        linked = Linked(schema)
    except SchemaError:
        linked = Linked({})
    described: dict[str, list[Any]] = {}
    for part in linked.flatten([linked.root]):
        for key, own in part.get("properties", {}).items():
            described.setdefault(key, []).append(own)
    tags: list[re.Match[str]] = []
    for tag in _START.finditer(body):
        if not tags or _key(tag) in described or body[tags[-1].end() : tag.start()].rstrip().endswith(_END):
            tags.append(tag)
    arguments = {}
    for tag, end in zip(tags, [*(tag.start() for tag in tags[1:]), len(body)], strict=False):
        text = body[tag.end() : end]
        text = text.rstrip().removesuffix(_END) if text.rstrip().endswith(_END) else text
        types = linked.types(described.get(_key(tag), []))
        arguments[_key(tag)] = _value(text.removeprefix("\n").removesuffix("\n"), types)
    return arguments


def _key(tag: re.Match[str]) -> str:
    return tag[1].strip("\"' ")


def _value(text: str, types: frozenset[str]) -> Any:
    """XML does not say whether 12 is a number or a string, so the parameter's types do.

    Templates print earlier values as Python does, and so models write ``True`` and single quotes.
    """
    if "string" in types and types != TYPES:
        types &= {"null", "object", "array"}
    for parse in (json.loads, ast.literal_eval) if types else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(text.strip())
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            if type_of(value) in types and not isinstance(value, tuple):
                return value
    return text
