"""The tools that a request offers, and what it asks the model to do with them."""

import re
from typing import Any, NamedTuple

from castref.interop.chat.dialect import NAME
from castref.text.schemas import Schema
from castref_engine.errors import CastrefError, check_choice

MAX_TOOLS = 128  # as OpenAI's


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool
    given: dict[str, Any]  # as a chat template takes it


class Offer(NamedTuple):
    tools: list[Tool]  # that may be called
    required: bool
    parallel: bool


def read_tools(tools: Any) -> list[Tool]:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise CastrefError(f"tools must be a list of at most {MAX_TOOLS}")
    result = [_tool(given) for given in tools]
    names = [tool.name for tool in result]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CastrefError(f"two tools have the name {repeated[0]!r}")
    return result


def read_choice(choice: Any, tools: list[Tool], parallel: bool) -> Offer | None:
    """What ``tool_choice`` leaves of the tools, or None if none can be called."""
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools")
        if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
            raise CastrefError('allowed_tools needs a "mode" and a list of "tools"')
        named = [_named(each, tools) for each in allowed["tools"]]
        choice, tools = allowed.get("mode"), [tool for tool in tools if tool in named]
    elif isinstance(choice, dict):
        return Offer([_named(choice, tools)], required=True, parallel=False)
    check_choice("tool_choice", choice, ("none", "auto", "required"))
    if choice == "required" and not tools:
        raise CastrefError("tool_choice requires a call, but there are no tools")
    return Offer(tools, choice == "required", parallel) if tools and choice != "none" else None


def function_of(given: Any) -> dict[str, Any]:
    """The part that a tool, a choice of one and a call of one all have."""
    if not isinstance(given, dict):
        raise CastrefError(f"a tool or a call must be a JSON object; got {given!r:.80}")
    check_choice("type of tool", given.get("type") or "function", ["function"])
    function = given.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise CastrefError(f'a tool or a call needs a "function" with a "name"; got {given!r:.80}')
    return function


def _tool(given: Any) -> Tool:
    function = function_of(given)
    name, parameters = function["name"], function.get("parameters") or {"type": "object", "properties": {}}
    if not re.fullmatch(NAME, name):
        raise CastrefError(f"a tool's name must be 1 to 128 letters, digits and _.:/-; got {name!r:.80}")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise CastrefError(f"the parameters of {name!r} must be the JSON schema of an object")
    shown = {"name": name, "description": function.get("description") or "", "parameters": parameters}
    enforced = {"type": "object"} | parameters
    if parameters.get("properties") == {} and not parameters.get("required"):  # it takes no arguments
        enforced.setdefault("additionalProperties", False)
    return Tool(name, enforced, bool(function.get("strict")), {"type": "function", "function": shown})


def _named(choice: Any, tools: list[Tool]) -> Tool:
    name = function_of(choice)["name"]
    for tool in tools:
        if tool.name == name:
            return tool
    raise CastrefError(f"tool_choice names {name!r:.80}, which is not among the tools")
