"""Finds out from a chat template how its model calls tools and marks its thinking, and makes up for what it lacks."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from castref.interop.server.protocol import Function
from castref.text.template import TemplateFailed, chosen_template, render
from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError

# What may stand between the parts of a call, and how a call in JSON starts. Lark and Python read these alike.
GAP = r"[ \t\n]{0,12}"
JSON_CALL_START = rf'\{{{GAP}("type": ?"function",{GAP})?"name"'
ARGUMENTS_MARK, ID_MARK = "[ARGS]", "[CALL_ID]"

_PROBE = "castref_probe"
_INSTRUCTION = """You can call these functions:
{tools}

To call one, reply with only this:
{opening}
{{"name": "the function's name", "arguments": {{its arguments}}}}
{closing}
You will then get its result. If no function is needed, answer in plain text."""


class CallFormat(NamedTuple):
    opening: str
    closing: str = ""
    # "json" is {"name": ..., "arguments": ...}, and "list" is a list of those. "named" is name[ARGS]{...}, and "xml" is
    # <function=name><parameter=key>value</parameter></function>.
    body: Literal["json", "list", "named", "xml"] = "json"
    bare: bool = False  # whether a reply that starts with a call may leave out the opening
    parallel: bool = True  # whether the template can take several calls in a turn
    native: bool = True  # whether the template describes the tools itself


HERMES = CallFormat("<tool_call>", "</tool_call>")  # Qwen2.5 and Qwen3 too
QWEN_CODER = HERMES._replace(body="xml")
MISTRAL = CallFormat("[TOOL_CALLS]", body="list")
MISTRAL_NAMED = MISTRAL._replace(body="named")
LLAMA = CallFormat("<|python_tag|>", bare=True, parallel=False)
DESCRIBED = HERMES._replace(bare=True, native=False)  # for any other template; see `with_tools_as_text`

# What a template's source has if it writes a format. The first that is found counts.
_SIGNS = {
    "<function=": QWEN_CODER,
    HERMES.opening: HERMES,
    ARGUMENTS_MARK: MISTRAL_NAMED,
    MISTRAL.opening: MISTRAL,
    "ipython": LLAMA,
}


class Thinking(NamedTuple):
    opening: str
    closing: str
    started: bool = False  # whether the prompt ends with the opening


_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


def call_format(assets: TextAssets, variables: Mapping[str, Any]) -> CallFormat:
    """The template's own format, if it has one that castref reads and it does show tools to the model."""
    parameters = {"type": "object", "properties": {}}
    tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": parameters}}
    variables = {**variables, "tools": [tool], "continue_final_message": False}
    source = chosen_template(assets, variables)
    for sign, format in _SIGNS.items():
        if sign in source:
            return format if _shows_probe(assets, [{"role": "user", "content": "a"}], variables) else DESCRIBED
    return DESCRIBED


def effort_variables(assets: TextAssets, effort: str | None) -> dict[str, Any]:
    """The template's variables for a request's ``reasoning_effort``."""
    sources = "".join(assets.chat_templates.values())
    if effort is not None and "reasoning_effort" in sources:
        return {"reasoning_effort": effort}
    if effort in (None, "medium") or thinking_marks(assets) is None:  # the default, or nothing to change
        return {}
    if effort == "none" and "enable_thinking" in sources:
        return {"enable_thinking": False}
    raise CastrefError(f"the model's chat template cannot set its thinking to {effort!r:.80}")


def has_system_role(assets: TextAssets, variables: Mapping[str, Any]) -> bool:
    return _shows_probe(assets, [{"role": "system", "content": _PROBE}, {"role": "user", "content": "a"}], variables)


def thinking_marks(assets: TextAssets) -> Thinking | None:
    sources = assets.chat_templates.values()
    return next((marks for marks in _THINKING if any(marks.opening in s or marks.closing in s for s in sources)), None)


def thinking_after(assets: TextAssets, prompt_end: str, new_reply: bool) -> Thinking | None:
    """How the model may think after a prompt that ends so, or None if it will not."""
    marks, prompt_end = thinking_marks(assets), prompt_end.rstrip()
    if marks and prompt_end.endswith(marks.opening):
        return marks._replace(started=True)
    return marks if marks and new_reply and not prompt_end.endswith(marks.closing) else None


def _shows_probe(assets: TextAssets, messages: list[Any], variables: Mapping[str, Any]) -> bool:
    with suppress(TemplateFailed):
        return _PROBE in render(assets, messages, variables)
    return False


def with_tools_as_text(
    messages: Sequence[dict[str, Any]], tools: Sequence[Function], system_role: bool
) -> list[dict[str, Any]]:
    """Tools, calls and their results as plain messages, for a template that has no place for them.

    Without a ``system_role``, the tools are described at the start of the first message.
    """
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
    listed = "\n".join(_json(tool.for_template()) for tool in tools)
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
