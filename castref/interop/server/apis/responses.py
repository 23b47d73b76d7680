"""OpenAI's Responses API, with no stored state."""

import itertools
import time
import uuid
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from castref.interop.server.apis.base import (
    Api,
    BlockWriter,
    Event,
    WriterFactory,
    add_to_turn,
    new_call_id,
    translated,
)
from castref.interop.server.bodies import ApiError, Items, JsonBody, JsonObject
from castref.interop.server.protocol import OPENAI_IGNORED, ChatBody
from castref_engine.errors import CastrefWarning

NO_STATE = "castref stores no responses or conversations; send the whole history in input, with store set to false"

_STATEFUL = ("store", "previous_response_id", "conversation", "background", "prompt")
# These run on OpenAI's servers. Agents offer them unasked, so they are left out, and not refused.
_Hosted = Literal["web_search", "web_search_preview", "file_search", "image_generation", "code_interpreter"]
_CLIENT_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
_PART_TYPES = {"answer": "output_text", "thinking": "reasoning_text"}


class _Text(JsonObject):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Message(JsonObject):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[_Text]


class _Reasoning(JsonObject):
    type: Literal["reasoning"]
    content: Items[_Text] = []
    summary: Items[_Text] = []


class _Call(JsonObject):
    type: Literal["function_call"]
    call_id: str
    namespace: str = ""
    name: str
    arguments: str


class _Result(JsonObject):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[_Text]


def _typed(item: Any) -> Any:
    """A message may leave out its type, as may a reference to a stored item."""
    if not isinstance(item, dict):
        return item
    if (kind := item.get("type") or ("message" if "role" in item else "item_reference")) == "item_reference":
        raise ValueError(NO_STATE)
    return item | {"type": kind}


_Item = Annotated[_Message | _Reasoning | _Call | _Result, Field(discriminator="type"), BeforeValidator(_typed)]


class _Function(JsonObject):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None


class _Namespace(JsonObject):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[_Function]


class _HostedTool(JsonObject):
    type: _Hosted


class _Named(JsonObject):
    type: Literal["function"]
    name: str

    def chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


class _Allowed(JsonObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_Named]

    def chat(self) -> dict[str, Any]:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [tool.chat() for tool in self.tools]}}


class _TextConfig(JsonObject):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Literal["medium"] = "medium"


class _ReasoningConfig(JsonObject):
    effort: str | None = None


class _Request(JsonBody):
    ignored = OPENAI_IGNORED | {*_STATEFUL, "client_metadata", "stream_options", "max_tool_calls"}
    neutral = {"truncation": ["disabled"], "top_logprobs": [0], "context_management": [[]]}

    model: str | None = None
    input: str | Items[_Item] = Field(min_length=1)
    instructions: str | None = None
    tools: Items[Annotated[_Function | _Namespace | _HostedTool, Field(discriminator="type")]] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[_Named | _Allowed, Field(discriminator="type")] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    include: Items[Annotated[str, Field(pattern=r"^(reasoning|\w+_call)\.")]] = []  # of items that castref never has
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    # These go to the chat's body as they are.
    top_k: Any = None
    seed: Any = None
    thinking_budget: Any = None
    chat_template_kwargs: Any = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    def functions(self) -> list[tuple[str, _Function]]:
        """Each with its namespace."""
        listed = [("", tool) for tool in self.tools if isinstance(tool, _Function)]
        return listed + [(tool.name, own) for tool in self.tools if isinstance(tool, _Namespace) for own in tool.tools]

    def chat(self) -> dict[str, Any]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in (
            [_Message(type="message", role="user", content=self.input)] if isinstance(self.input, str) else self.input
        ):
            _add(messages, item)
        format, choice = self.text.format, self.tool_choice
        functions = (own.model_dump() | {"name": _full_name(space, own.name)} for space, own in self.functions())
        shared = self.model_dump(include=ChatBody.model_fields.keys() - {"tools", "tool_choice"})
        return shared | {
            "messages": messages,
            "tools": [{"function": function} for function in functions],
            "tool_choice": choice if isinstance(choice, str) else choice.chat(),
            "response_format": {"type": format.get("type"), "json_schema": format},
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
        }


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _joined(content: str | Sequence[_Text]) -> str:
    return content if isinstance(content, str) else "\n\n".join(part.text for part in content)


def _add(messages: list[dict[str, Any]], item: _Message | _Reasoning | _Call | _Result) -> None:
    if isinstance(item, _Result):
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
    elif isinstance(item, _Call):
        function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
        add_to_turn(messages, "tool_calls", [{"id": item.call_id, "function": function}])
    elif isinstance(item, _Reasoning):
        add_to_turn(messages, "reasoning_content", _joined(item.content or item.summary))
    elif item.role == "assistant":
        add_to_turn(messages, "content", _joined(item.content))
    elif item.role == "user" and messages and messages[-1]["role"] == "user":  # some templates insist on turns
        messages[-1]["content"] += f"\n\n{_joined(item.content)}"
    else:
        messages.append({"role": item.role, "content": _joined(item.content)})


def _read(given: Any) -> tuple[ChatBody, WriterFactory]:
    if asked := next((key for key in _STATEFUL if isinstance(given, dict) and given.get(key)), None):
        raise ApiError(400, NO_STATE, asked, "unsupported_parameter")
    request = _Request.parse(given)
    for tool in request.tools:
        if isinstance(tool, _HostedTool):
            _warn_once(tool.type)
    return translated(request.chat(), _CLIENT_NAMES), partial(_Writer, request)


@cache
def _warn_once(tool: str) -> None:
    message = f"a request offered {tool}, which runs on OpenAI's servers; such tools are left out"
    warnings.warn(message, CastrefWarning, stacklevel=1)


class _Writer(BlockWriter):
    def __init__(self, request: _Request, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._functions = {_full_name(space, own.name): (space, own.name) for space, own in request.functions()}
        echoed = request.model_dump(include={"instructions", "max_output_tokens", "temperature", "top_p", "text"})
        echoed |= request.model_dump(include={"tool_choice", "parallel_tool_calls", "reasoning"})
        echoed["tools"] = [tool.model_dump() for tool in request.tools if not isinstance(tool, _HostedTool)]
        self._head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())} | echoed
        self._head |= {"model": self.model, "store": False, "error": None, "incomplete_details": None, "metadata": {}}
        self._items: list[dict[str, Any]] = []  # each is replaced when it changes, since events hold it
        self._numbers = itertools.count()

    def started(self) -> list[Event]:
        response = self._head | {"status": "in_progress", "output": [], "usage": None}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def opened(self) -> list[Event]:
        block, unique = self.blocks[-1], uuid.uuid4().hex
        item: dict[str, Any]
        if block.kind == "call":
            namespace, name = self._functions[block.name]
            item = {"type": "function_call", "id": f"fc_{unique}", "call_id": new_call_id(), "name": name}
            item |= {"arguments": ""} | ({"namespace": namespace} if namespace else {})
        elif block.kind == "answer":
            item = {"type": "message", "id": f"msg_{unique}", "role": "assistant", "content": []}
        else:
            item = {"type": "reasoning", "id": f"rs_{unique}", "summary": [], "content": []}
        self._items.append(item | {"status": "in_progress"})
        events = [self._item_event("added")]
        return events + ([] if block.kind == "call" else [self._inner("content_part.added", part=self._part())])

    def extended(self, text: str) -> list[Event]:
        return [self._inner(f"{self._stream_name()}.delta", delta=text)]

    def closed(self, last: bool) -> list[Event]:
        block, is_cut = self.blocks[-1], last and self.completion.finish_reason == "length"
        if block.kind == "call":
            whole: dict[str, Any] = {"arguments": block.text}
            events = [self._inner("function_call_arguments.done", name=self._items[-1]["name"], **whole)]
        else:
            whole = {"content": [self._part()]}
            events = [self._inner(f"{self._stream_name()}.done", text=block.text)]
            events.append(self._inner("content_part.done", part=self._part()))
        self._items[-1] = self._items[-1] | whole | {"status": "incomplete" if is_cut else "completed"}
        return [*events, self._item_event("done")]

    def ending(self, error: ApiError | None) -> bytes:
        response = self.result()
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response |= {"status": "failed", "error": {"code": code, "message": error.body["error"]["message"]}}
        return self.encoded([self._event(response["status"], response=response)])

    def result(self) -> dict[str, Any]:
        prompt, cached, generated, thinking = self.reply.usage()
        usage: dict[str, Any] = {"input_tokens": prompt, "output_tokens": generated, "total_tokens": prompt + generated}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": thinking}
        response = self._head | {"status": "completed", "output": self._items, "usage": usage}
        if self.completion.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _stream_name(self) -> str:
        return _PART_TYPES.get(self.blocks[-1].kind, "function_call_arguments")

    def _part(self) -> dict[str, Any]:
        block = self.blocks[-1]
        return {"type": self._stream_name(), "text": block.text} | (
            {"annotations": []} if block.kind == "answer" else {}
        )

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def _item_event(self, what: str) -> Event:
        return self._event(f"output_item.{what}", output_index=len(self._items) - 1, item=self._items[-1])

    def _inner(self, kind: str, **fields: Any) -> Event:
        """An event within the latest item."""
        fields |= {} if self.blocks[-1].kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)


RESPONSES = Api(_read)
