"""Writes tools, calls and their results as plain messages, for a template that has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

from castref.interop.chat.dialect import DESCRIBED
from castref.interop.chat.tools import Tool

_INSTRUCTION = """You can call these functions:
{tools}

To call one, reply with only this:
{opening}
{{"name": "the function's name", "arguments": {{its arguments}}}}
{closing}
You will then get its result. If no function is needed, answer in plain text."""


def with_tools_as_text(
    messages: Sequence[dict[str, Any]], tools: Sequence[Tool], system_role: bool
) -> list[dict[str, Any]]:
    """Without a ``system_role``, the tools are described at the start of the first message."""
    result: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        plain = _plain(message)
        is_result = message["role"] == "tool"
        if result and plain["role"] == result[-1]["role"] and (is_result or after_result):
            result[-1]["content"] += "\n" + plain["content"]  # some templates insist that the roles alternate
        else:
            result.append(plain)
        after_result = is_result
    if not tools:
        return result
    listed = "\n".join(_json(tool.given["function"]) for tool in tools)
    instruction = _INSTRUCTION.format(tools=listed, opening=DESCRIBED.opening, closing=DESCRIBED.closing)
    first = result[0]
    if first["role"] == "system":
        first["content"] += "\n\n" + instruction
    elif system_role:
        result.insert(0, {"role": "system", "content": instruction})
    else:
        first["content"] = instruction + "\n\n" + first["content"]
    return result


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        source = message.get("name", "the function")
        return {"role": "user", "content": f"The result of {source}:\n{message['content']}"}
    plain = dict(message)
    if calls := plain.pop("tool_calls", None):
        written = [f"{DESCRIBED.opening}\n{_json(call['function'])}\n{DESCRIBED.closing}" for call in calls]
        plain["content"] = "\n".join(filter(None, [plain["content"], *written]))
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
