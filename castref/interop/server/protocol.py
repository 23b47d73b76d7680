"""The bodies of OpenAI's requests, as pydantic models, and its errors.

A field is applied, or ignored because it cannot change an answer, or refused by name.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from castref.text.schemas import Schema, check_limits
from castref.text.tokenizer import TooLong
from castref_engine.errors import CastrefError

MAX_CHOICES = 128  # prompts times n
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"
CALL_ID_LENGTH = 9  # in letters and digits: Mistral's templates refuse any other

# Other names for a field. The first is OpenAI's, the next two llama.cpp's, and the last vLLM's.
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
}

# These are about billing, records or speed, so no value of theirs can change an answer.
_IGNORED = {"metadata", "service_tier", "store", "prediction", "prompt_cache_retention", "prompt_cache_options"}
_IGNORED |= {"id_slot", "request_id", "priority"}  # llama.cpp's and vLLM's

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
    "timings_per_token": [False],
    "length_penalty": [1],
    "use_beam_search": [False],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "bad_words": [[]],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
}

_ROLE_KEYS = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id",)}
# Clients send these back with an earlier reply, or add them for their own use. They are not for the model.
_IGNORED_MESSAGE_KEYS = ("name", "id", "annotations", "parsed", "cache_control", "provider_specific_fields")
_UNION_MEMBER = re.compile(r"(str|int|Tool|AllowedToolsChoice)$|.*\[")  # as pydantic names them in an error's path


class ApiError(Exception):
    """An HTTP status, with an error in OpenAI's shape. ``param`` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        error = {"message": message, "type": "server_error" if status >= 500 else kind, "param": param, "code": code}
        self.status, self.body = status, {"error": error}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a `CastrefError` into a 400 that names the request's field."""
    try:
        yield
    except CastrefError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise ApiError(400, str(error), param, code) from None


def _call_id(given: Any) -> str:
    if isinstance(given, str) and re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]


_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]  # or a long list of bad items would get an error for each
_CallId = Annotated[Any, AfterValidator(_call_id), Field(validate_default=True)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Object(BaseModel):
    """No value is converted to another type, and a null is as if its field were not there."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"give a JSON object; got {given!r:.80}")
        return {key: value for key, value in given.items() if value is not None}


class Function(_Object):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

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


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class _AllowedTools(_Object):
    mode: Literal["none", "auto", "required"]
    tools: _List[Tool]


class AllowedToolsChoice(_Object):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _CalledFunction(_Object):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, given: Any) -> Any:
        """OpenAI's arguments are JSON text, and templates take the object."""
        if isinstance(given, str):
            with suppress(ValueError, RecursionError):
                given = json.loads(given or "{}")
        if not isinstance(given, dict):
            raise ValueError("the call's arguments are not a JSON object")
        return given


class _ToolCall(_Object):
    id: _CallId = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[_TextPart] = ""
    reasoning_content: str | _List[_TextPart] = ""
    reasoning: str | _List[_TextPart] = ""
    tool_calls: _List[_ToolCall] = []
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
            message["tool_call_id"] = _call_id(self.tool_call_id)
        return message


def _joined(content: str | list[_TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class _StreamOptions(_Object):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Literal[False]] = Field(init=False)

    include_usage: bool = False
    include_obfuscation: bool = False  # it only pads the chunks, so it is ignored


class Body(_Object):
    """What both routes take. The sampler checks the ranges of its own settings."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=-1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int = Field(-1, ge=-(1 << 63), lt=1 << 64)  # -1 is random, as in llama.cpp and vLLM
    stop: Annotated[
        _List[_Stop], Field(max_length=16), BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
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
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields: dict[str, Any] = {}
        for name, value in given.items():
            key: str = _ALIASES.get(name) or name
            if value is None or key in _IGNORED or (key == "best_of" and value == given.get("n")):
                continue
            if key in cls.model_fields:
                if fields.setdefault(key, value) is not value and fields[key] != value:
                    raise ApiError(400, f"{key} is given under two names, with different values", key)
            elif value not in _NEUTRAL.get(key, ()):
                allowed = f" other than {_NEUTRAL[key][0]!r}" if key in _NEUTRAL else ""
                raise ApiError(400, f"castref does not support {key!r:.80}{allowed}", key[:80], "unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None


class CompletionBody(Body):
    prompt: str | _List[int] | _List[str | _List[int]]
    echo: bool = False
    logprobs: _TopLogprobs | None = None


class ChatBody(Body):
    messages: _List[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: _List[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


def _first_fault(error: ValidationError) -> ApiError:
    """A union fails once for each of its members. The one that got deepest is likeliest to be what was meant."""
    faults = error.errors(include_url=False)
    param = faults[0]["loc"][0]
    fault = max((each for each in faults if each["loc"][0] == param), key=lambda each: len(each["loc"]))
    keys = [str(part)[:80] for part in fault["loc"]]
    path = ".".join(key for key in keys if not _UNION_MEMBER.match(key))
    got = "" if fault["type"] in ("value_error", "missing") else f"; got {fault['input']!r:.80}"
    return ApiError(400, f"{path}: {fault['msg'].removeprefix('Value error, ')}{got}", str(param))
