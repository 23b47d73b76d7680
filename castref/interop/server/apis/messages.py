"""Anthropic's Messages API."""

import uuid
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from castref.interop.server.apis.base import (
    Api,
    Block,
    BlockWriter,
    Event,
    WriterFactory,
    add_to_turn,
    new_call_id,
    translated,
)
from castref.interop.server.bodies import ApiError, Items, JsonBody, JsonObject
from castref.interop.server.protocol import ChatBody, arguments_in

# Claude Code opens its system prompt with such a block. It is not for the model, and differs in every request.
_BILLING = "x-anthropic-billing-header:"
_ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 503: "overloaded"}


class _Text(JsonObject):
    type: Literal["text"]
    text: str


class _Thinking(JsonObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class _ToolResult(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[_Text] = ""
    is_error: bool = False


class _Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]


class _Tool(JsonObject):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's servers, or have schemas that only Claude knows
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool | None = None


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(JsonObject):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(JsonObject):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "max"
    format: _Format | None = None


class _Prompt(JsonBody):
    """What `count_tokens` takes. Editing the context only saves tokens, so it is ignored."""

    ignored = {"cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "context_management"}
    neutral = {"mcp_servers": [[]]}

    model: str | None = None
    messages: Items[_Message] = Field(min_length=1)
    system: str | Items[_Text] = ""
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig = _ThinkingConfig(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> dict[str, Any]:
        system = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        opening = "\n\n".join(text.partition("\n")[2] if text.startswith(_BILLING) else text for text in system)
        messages = [{"role": "system", "content": opening.lstrip("\n")}] if opening.strip() else []
        for message in self.messages:
            _add(messages, message)
        choice, format = self.tool_choice, self.output_config.format or self.output_format
        named = {"type": "function", "function": {"name": choice.name}}
        functions = (tool.model_dump() | {"parameters": tool.input_schema} for tool in self.tools)
        is_thinking = self.thinking.type != "disabled"
        return {
            "messages": messages,
            "continue_final_message": self.messages[-1].role == "assistant" and "tool_calls" not in messages[-1],
            "tools": [{"function": function} for function in functions],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if is_thinking else "none",
            "thinking_budget": self.thinking.budget_tokens if is_thinking else None,
            "json_schema": format and format.json_schema,
            "user": self.metadata.get("user_id"),
            "chat_template_kwargs": self.chat_template_kwargs,
        }


class _Request(_Prompt):
    max_tokens: int = Field(ge=1)
    stop_sequences: Items[str] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: Any = None


def _add(messages: list[dict[str, Any]], message: _Message) -> None:
    blocks = [_Text(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    if message.role == "assistant":
        add_to_turn(messages, "tool_calls", [])
    for block in blocks or [_Text(type="text", text="")]:
        if isinstance(block, _Text) and message.role == "assistant":
            add_to_turn(messages, "content", block.text)
        elif isinstance(block, _Text) and messages and messages[-1]["role"] == message.role:
            messages[-1]["content"] += f"\n\n{block.text}"
        elif isinstance(block, _Text):
            messages.append({"role": message.role, "content": block.text})
        elif isinstance(block, _ToolResult) and message.role == "user":
            text = block.content if isinstance(block.content, str) else "\n\n".join(each.text for each in block.content)
            messages.append(
                {"role": "tool", "tool_call_id": block.tool_use_id, "content": "Error: " * block.is_error + text}
            )
        elif isinstance(block, _Thinking) and message.role == "assistant":
            add_to_turn(messages, "reasoning_content", block.thinking)
        elif isinstance(block, _ToolUse) and message.role == "assistant":
            call = {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            add_to_turn(messages, "tool_calls", [call])
        else:
            raise ApiError(400, f"a message of the {message.role} cannot have a block of {block.type}", "messages")
    if messages[-1].get("tool_calls") == []:
        del messages[-1]["tool_calls"]


def counted_body(given: Any) -> ChatBody:
    return translated(_Prompt.parse(given).chat(), {})


def _read(given: Any) -> tuple[ChatBody, WriterFactory]:
    request = _Request.parse(given)
    own = request.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k", "seed", "cache_salt"})
    body = translated(request.chat() | own | {"stop": request.stop_sequences}, {"stop": "stop_sequences"})
    return body, partial(_Writer, request)


def _error(error: ApiError) -> dict[str, Any]:
    status, message, _, code = error.args
    kind = _ERRORS.get(status, "api" if status >= 500 else "invalid_request")
    if code == "context_length_exceeded":  # agents shorten their history when they see these words
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": "request_too_large" if status == 413 else f"{kind}_error", "message": message},
    }


class _Writer(BlockWriter):
    def __init__(self, request: _Request, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._max_tokens, self._omits_thinking = request.max_tokens, request.thinking.display == "omitted"
        self._id, self._call_ids = f"msg_{uuid.uuid4().hex}", list[str]()

    def started(self) -> list[Event]:
        message: dict[str, Any] = self._message() | {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message}]

    def opened(self) -> list[Event]:
        self._call_ids.append(new_call_id())
        return [self._event("start", content_block=self._content(self.blocks[-1], self._call_ids[-1]))]

    def extended(self, text: str) -> list[Event]:
        kind = self.blocks[-1].kind
        if kind == "call":
            return [self._event("delta", delta={"type": "input_json_delta", "partial_json": text})]
        if kind == "answer":
            return [self._event("delta", delta={"type": "text_delta", "text": text})]
        return (
            [] if self._omits_thinking else [self._event("delta", delta={"type": "thinking_delta", "thinking": text})]
        )

    def closed(self, last: bool) -> list[Event]:
        return [self._event("stop")]

    def ending(self, error: ApiError | None) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._message()["usage"]}
        return self.encoded([_error(error)] if error else [delta, {"type": "message_stop"}])

    def result(self) -> dict[str, Any]:
        return self._message() | {"content": list(map(self._content, self.blocks, self._call_ids))} | self._stop()

    def _event(self, what: str, **fields: Any) -> Event:
        return {"type": f"content_block_{what}", "index": len(self.blocks) - 1} | fields

    def _content(self, block: Block, call_id: str) -> dict[str, Any]:
        if block.kind == "call":
            return {"type": "tool_use", "id": call_id, "name": block.name, "input": arguments_in(block.text)}
        if block.kind == "answer":
            return {"type": "text", "text": block.text}
        return {"type": "thinking", "thinking": "" if self._omits_thinking else block.text, "signature": ""}

    def _message(self) -> dict[str, Any]:
        prompt, cached, generated, _ = self.reply.usage()
        usage = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"usage": usage | {"output_tokens": generated}}

    def _stop(self) -> dict[str, Any]:
        completion = self.completion
        if completion.finish_reason == "length":
            reason = "max_tokens" if completion.limit == self._max_tokens else "model_context_window_exceeded"
        elif any(block.name for block in self.blocks) and not completion.ends_in_call:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if completion.stopped_by else "end_turn"
        return {"stop_reason": reason, "stop_sequence": completion.stopped_by if reason == "stop_sequence" else None}


MESSAGES = Api(_read, _error)
