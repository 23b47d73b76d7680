"""The bodies of OpenAI's completion and chat requests. The other APIs' are translated to the chat's."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from castref.interop.server.bodies import Items, JsonBody, JsonObject
from castref.text.structured.schemas import Schema, check_limits

MAX_CHOICES = 128  # prompts times n
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"

# Other names for a field: OpenAI's, then llama.cpp's, then vLLM's.
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "reasoning_budget_tokens": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
    "thinking_token_budget": "thinking_budget",
    "guided_json": "json_schema",
}

# No value of these can change an answer. OpenAI's are about billing, records or speed.
OPENAI_IGNORED = {"metadata", "service_tier", "prompt_cache_retention", "prompt_cache_options"}
_IGNORED = OPENAI_IGNORED | {"store", "prediction"}
# llama.cpp's and vLLM's are about speed, scheduling or reports,
_IGNORED |= {"id_slot", "n_cache_reuse", "backend_sampling", "t_max_prompt_ms", "sse_ping_interval", "speculative"}
_IGNORED |= {f"speculative.{name}" for name in ("n_max", "n_min", "p_min", "type")}
_IGNORED |= {"timings_per_token", "return_progress", "verbose", "request_id", "priority", "guided_decoding_backend"}
# or tune a feature that is refused unless it is off.
_IGNORED |= {"mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay", "early_stopping"}
_IGNORED |= {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "n_keep", "n_discard"}
_IGNORED |= {"grammar_lazy", "grammar_triggers", "mm_processor_kwargs"}

# These are accepted at the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "typical_p": [1],
    "mirostat": [0],
    "dry_multiplier": [0],
    "xtc_probability": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "n_probs": [0],
    "top_n_sigma": [-1, 0],
    "tfs_z": [1],
    "adaptive_target": [-1],
    "min_keep": [0, 1],
    "n_indent": [0],
    "t_max_predict_ms": [-1, 0],
    "repeat_last_n": [-1],
    "lora": [[]],
    "preserved_tokens": [[]],
    "post_sampling_probs": [False],
    "return_tokens": [False],
    "parse_tool_calls": [True],
    "reasoning_format": ["auto", "deepseek"],
    "reasoning_control": [False],
    "include_reasoning": [True],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "vllm_xargs": [{}],
    "length_penalty": [1],
    "use_beam_search": [False],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "bad_words": [[]],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
}

_PENALTIES = ("repeat_penalty", "repetition_penalty")
_ROLE_KEYS = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id",)}
# Clients send these back with an earlier reply, or add them for their own use. They are not for the model.
_IGNORED_MESSAGE_KEYS = ("name", "id", "annotations", "parsed", "cache_control", "provider_specific_fields")


_TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Function(JsonObject):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(TOOL_NAME, self.name):
            raise ValueError(f"a tool's name must be 1 to 128 letters, digits and _.:/-; got {self.name!r:.80}")
        if self.parameters.get("type", "object") != "object":
            raise ValueError(f"the parameters of {self.name!r} must be the JSON schema of an object")
        check_limits(self.parameters)
        self.parameters = self.parameters or {"type": "object", "properties": {}}
        return self

    @property
    def arguments_schema(self) -> Schema:
        takes_none = self.parameters.get("properties") == {} and not self.parameters.get("required")
        return {"type": "object"} | ({"additionalProperties": False} if takes_none else {}) | self.parameters

    def for_template(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


class Tool(JsonObject):
    type: Literal["function"] = "function"
    function: Function


class _AllowedTools(JsonObject):
    mode: Literal["none", "auto", "required"]
    tools: Items[Tool]


class AllowedToolsChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


def arguments_in(text: str) -> dict[str, Any]:
    """A call's arguments, from JSON text. Of a call that was cut off, they are as many as it has."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    with suppress(ValueError):
        if isinstance(arguments := from_json(text, allow_partial="trailing-strings"), dict):
            return arguments
    raise ValueError("the call's arguments are not a JSON object")


class _CalledFunction(JsonObject):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, given: Any) -> Any:
        return arguments_in(given) if isinstance(given, str) else given


class _ToolCall(JsonObject):
    id: Any = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _TextPart(JsonObject):
    type: Literal["text"]
    text: str


class Message(JsonObject):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_TextPart] = ""
    reasoning_content: str | Items[_TextPart] = ""
    reasoning: str | Items[_TextPart] = ""
    tool_calls: Items[_ToolCall] = []
    tool_call_id: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        known = ("role", "content", *_ROLE_KEYS.get(self.role, ()), *_IGNORED_MESSAGE_KEYS)
        if others := [key for key, value in self if value and key not in known]:
            raise ValueError(f"castref does not support {others[0]!r:.80} in a message of the {self.role}")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a message of the {self.role} needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        message: dict[str, Any] = {"role": role, "content": _joined(self.content)}
        if reasoning := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = _joined(reasoning)
        if self.tool_calls:
            message["tool_calls"] = [dict(call) | {"function": dict(call.function)} for call in self.tool_calls]
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id
        return message


def _joined(content: str | list[_TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class _StreamOptions(JsonObject):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Literal[False]] = Field(init=False)

    include_usage: bool = False
    include_obfuscation: bool = False  # it only pads the chunks, so it is ignored


class Body(JsonBody):
    """What both routes take. The sampler checks the ranges of its own settings."""

    aliases, ignored, neutral = _ALIASES, _IGNORED, _NEUTRAL

    model: str | None = None
    max_tokens: int | None = Field(None, ge=-1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int = Field(-1, ge=-(1 << 63), lt=1 << 64)  # -1 is random, as in llama.cpp and vLLM
    stop: Annotated[
        Items[_Stop], Field(max_length=16), BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
    ] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float | None = Field(None, le=2)
    top_k: int | None = Field(None, ge=-1, lt=1 << 63)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    json_schema: dict[str, Any] | None = None
    cache_prompt: bool = True
    # Requests share cached prompts only if these four agree.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    @classmethod
    def parse(cls, given: Any) -> Self:
        if isinstance(given, dict) and all(given.get(key) in (None, 1) for key in _PENALTIES):
            given = given | {"repeat_last_n": None}  # it is the reach of a penalty that is off
        return super().parse(given)


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str | Items[int]]
    echo: bool = False
    logprobs: _TopLogprobs | None = None


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = Field(None, ge=-1)  # -1 is no limit
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
