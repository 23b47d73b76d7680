"""Reads the body of an OpenAI-style request. A parameter that castref cannot honour is refused."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from castref.model import Model
from castref.text.generation import Completion
from castref.text.messages import checked_variables, starts_a_reply
from castref.text.settings import SAMPLING_KEYS, checked_stops, settle
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.sampling import Sampling

_MAX_LOGPROBS, _MAX_STOPS, _MAX_STOP_CHARACTERS = 20, 16, 256
_SHARED = {"model", "max_tokens", "seed", "stop", "stream", "stream_options", "logprobs", "ignore_eos", "user"}
_SHARED |= set(SAMPLING_KEYS)
# By whether it is a chat.
_OWN = {False: {"prompt"}, True: {"messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"}}
# These are accepted at the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none"],
    "response_format": [{"type": "text"}],
    "store": [False],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        error = {"message": message, "type": "server_error" if status >= 500 else kind, "param": param, "code": code}
        self.status, self.body = status, {"error": error}


class Asked(NamedTuple):
    completion: Completion
    top_logprobs: int | None  # None asks for no log-probabilities at all
    stream: bool
    stream_usage: bool


def read_request(
    body: Any, model: Model, names: Collection[str], chat: bool, variables: Mapping[str, Any] | None = None
) -> Asked:
    """``variables`` are the server's own for the chat template. Those of the request win."""
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    given = {key: value for key, value in body.items() if value is not None}
    for key in given.keys() - _SHARED - _OWN[chat]:
        if given[key] not in _NEUTRAL.get(key, ()):
            allowed = f" other than {_NEUTRAL[key][0]!r}" if key in _NEUTRAL else ""
            raise ApiError(400, f"castref does not support {key!r:.80}{allowed}", key, "unsupported_parameter")
    if "model" in given and given["model"] not in list(names):
        message = f"this server has the model {next(iter(names))!r}, not {given['model']!r:.80}"
        raise ApiError(404, message, "model", "model_not_found")
    for key in ("stream", "ignore_eos", *["logprobs"] * chat):
        if not isinstance(given.setdefault(key, False), bool):
            raise ApiError(400, f"{key} must be true or false", key)
    with _blaming("stream_options"):
        usage = given.get("stream_options", {})
        check_choice("stream_options", usage, [{}, {"include_usage": False}, {"include_usage": True}])
    with _blaming("chat_template_kwargs"):
        variables = {**(variables or {}), **checked_variables(given.get("chat_template_kwargs"))}
    with _blaming("messages" if chat else "prompt"):
        if chat:
            prompt = model.encode(_messages(given.get("messages")), chat_template_kwargs=variables)
        else:
            prompt = _prompt(model, given.get("prompt"))
    if len(prompt) >= (context := model.decoder.context):
        message = f"the prompt has {len(prompt):,} tokens, which leaves no room in the context of {context:,}"
        raise ApiError(400, message, "messages" if chat else "prompt", "context_length_exceeded")
    with _blaming("stop"):
        options: dict[str, Any] = {"temperature": 1.0, "max_tokens": context if chat else 16}  # OpenAI's defaults
        options |= settle(model.generation_config, _options(given))
        completion = Completion(model.tokenizer, prompt, context, reply=chat and starts_a_reply(variables), **options)
    return Asked(completion, _top_logprobs(given, chat), given["stream"], bool(usage.get("include_usage")))


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except CastrefError as error:
        raise ApiError(400, str(error), param) from None


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords for a `Completion` that the request gives."""
    limits = [given[key] for key in ("max_completion_tokens", "max_tokens") if key in given]
    if limits[:1] != limits[-1:]:
        raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
    sampling = {key: given[key] for key in SAMPLING_KEYS if key in given}
    for key, value in sampling.items():
        with _blaming(key):
            Sampling(**{key: value})
    options = sampling | {"max_tokens": limits[0] if limits else None}
    options |= {key: given.get(key) for key in ("ignore_eos", "seed", "stop")}
    for key, low, high in (("max_tokens", 1, 1 << 63), ("top_k", 0, 1 << 63), ("seed", -(1 << 63), (1 << 64) - 1)):
        with _blaming(key):
            check_integer(key, low if options.get(key) is None else options[key], low, high)
    with _blaming("temperature"):
        check_number("temperature", options.get("temperature", 0), 0, 2)
    stops = checked_stops(options["stop"])
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARACTERS for stop in stops):
        raise CastrefError(f"give at most {_MAX_STOPS} stop strings, of at most {_MAX_STOP_CHARACTERS} characters")
    return options | {"seed": given["seed"] % (1 << 64) if "seed" in given else None}


def _top_logprobs(given: dict[str, Any], chat: bool) -> int | None:
    key = "top_logprobs" if chat else "logprobs"
    with _blaming(key):
        check_integer(key, given.get(key, 0), 0, _MAX_LOGPROBS)
    if chat and given.get(key) and not given["logprobs"]:
        raise ApiError(400, "top_logprobs needs logprobs to be true", key)
    return (given.get(key, 0) if given["logprobs"] else None) if chat else given.get(key)


def _prompt(model: Model, prompt: Any) -> list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return model.encode(prompt)
    if not isinstance(prompt, list) or not prompt or not isinstance(prompt[0], int):
        raise CastrefError("give one prompt, as text or as a list of token ids")
    for token in prompt:
        check_integer("a token id", token, 0, model.tokenizer.size - 1)
    return prompt


def _messages(messages: Any) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise CastrefError("messages must be a list of objects")
    result = []
    for message in messages:
        if others := [key for key, value in message.items() if value and key not in ("role", "content")]:
            raise CastrefError(f"castref does not support {others[0]!r:.80} in a message")
        check_choice("role", message.get("role"), _ROLES)
        content: Any = message.get("content")
        if isinstance(content, list):
            texts = [
                part.get("text") if isinstance(part, dict) and part.get("type") == "text" else 0 for part in content
            ]
            if not all(isinstance(text, str) for text in texts):
                raise CastrefError("a message's parts must all be text")
            content = "".join(map(str, texts))
        result.append({"role": _ROLES[message["role"]], "content": content})
    return result
