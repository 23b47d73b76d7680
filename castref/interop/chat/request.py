"""From the fields of a chat request to its prompt, and the shape of its replies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from castref.interop.api_errors import blaming
from castref.interop.chat import dialect
from castref.interop.chat.messages import read_messages
from castref.interop.chat.prompts import with_tools_as_text
from castref.interop.chat.shape import Shape
from castref.interop.chat.tools import read_choice, read_tools
from castref.interop.openai_fields import TEMPLATE_SWITCHES
from castref.model import Model
from castref.text.messages import checked_variables, starts_a_reply
from castref.text.schemas import Schema
from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError

_PROMPT_END = 16  # tokens, which hold a mark of thinking even if each is a byte


class Chat(NamedTuple):
    prompt: list[int]
    shape: Shape
    new_reply: bool  # and not more of the last message


def read_chat(
    fields: Mapping[str, Any], model: Model, defaults: Mapping[str, Any], schema: Schema | None, context: int
) -> Chat:
    """``defaults`` are the server's variables for the chat template. Those of the request win."""
    assets = model.tokenizer.assets
    with blaming("reasoning_effort"):
        variables = {**defaults, **_effort_variables(assets, fields.get("reasoning_effort"))}
    with blaming("chat_template_kwargs"):
        variables |= {key: fields[key] for key in TEMPLATE_SWITCHES if key in fields}
        variables |= checked_variables(fields.get("chat_template_kwargs"))
    with blaming("tools"):
        tools = read_tools(fields.get("tools", []))
    with blaming("tool_choice"):
        offer = read_choice(fields.get("tool_choice", "auto"), tools, fields.get("parallel_tool_calls", True))
    shown = tools if offer else []

    with blaming("messages"):
        messages, format = read_messages(fields.get("messages")), dialect.DESCRIBED
        if shown or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            format = dialect.call_format(assets, variables)
            if not format.native:
                messages = with_tools_as_text(messages, shown, dialect.has_system_role(assets, variables))
            elif shown:
                variables["tools"] = [tool.given for tool in shown]
        prompt = model.encode(messages, chat_template_kwargs=variables, context=context)
    new_reply = starts_a_reply(variables)
    thinking = dialect.thinking_after(assets, model.tokenizer.decode(prompt[-_PROMPT_END:], special=True), new_reply)
    return Chat(prompt, Shape(thinking, schema, offer, format), new_reply)


def _effort_variables(assets: TextAssets, effort: Any) -> dict[str, Any]:
    sources = "".join(assets.chat_templates.values())
    if effort is not None and "reasoning_effort" in sources:
        return {"reasoning_effort": effort}
    if effort in (None, "medium") or dialect.thinking_marks(assets) is None:  # the default, or nothing to change
        return {}
    if effort == "none" and "enable_thinking" in sources:
        return {"enable_thinking": False}
    raise CastrefError(f"the model's chat template cannot set its thinking to {effort!r:.80}")
