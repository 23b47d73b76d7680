"""Turns the messages of an OpenAI-style request into those that a chat template takes."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

from castref.interop.chat.tools import function_of
from castref_engine.errors import CastrefError, check_choice

ID_LENGTH = 9  # of a call's id, in letters and digits: Mistral's templates refuse any other

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_OWN_KEYS = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id",)}
# Clients send these back with an earlier reply, or add them for their own use. They are not for the model.
_IGNORED_KEYS = ("name", "id", "annotations", "parsed", "cache_control", "provider_specific_fields")


def read_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise CastrefError("messages must be a list of one or more objects")
    result = [_message(message) for message in messages]
    names = {call["id"]: call["function"]["name"] for message in result for call in message.get("tool_calls", ())}
    for message in result:
        if message.get("tool_call_id") in names:  # some templates show a result under its function's name
            message["name"] = names[message["tool_call_id"]]
    return result


def _message(given: dict[str, Any]) -> dict[str, Any]:
    check_choice("role", given.get("role"), _ROLES)
    role = _ROLES[given["role"]]
    known = ("role", "content", *_OWN_KEYS.get(role, ()), *_IGNORED_KEYS)
    if others := [key for key, value in given.items() if value and key not in known]:
        raise CastrefError(f"castref does not support {others[0]!r:.80} in a message of the {role}")
    content = given.get("content")
    message: dict[str, Any] = {
        "role": role,
        "content": "" if content is None and role == "assistant" else _text(content),
    }
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = _text(reasoning)
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list):
            raise CastrefError("tool_calls must be a list")
        message["tool_calls"] = [_call(call) for call in calls]
    if role == "tool":
        message["tool_call_id"] = _short_id(given.get("tool_call_id"))
    return message


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise CastrefError(f"a message's content must be text, or a list of parts; got {content!r:.80}")
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise CastrefError(f"a message's parts must all be text; got {part!r:.80}")
    return "".join(part["text"] for part in content)


def _call(given: Any) -> dict[str, Any]:
    function = function_of(given)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's are JSON text, and templates take the object
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise CastrefError(f"the arguments of the call of {function['name']!r:.80} are not a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": _short_id(given.get("id")), "type": "function", "function": function}


def _short_id(given: Any) -> str:
    if isinstance(given, str) and re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]
