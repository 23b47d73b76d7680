"""Reads the body of an OpenAI-style request. A parameter that castref cannot honour is refused."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from castref.interop.api_errors import ApiError, blaming
from castref.interop.chat.request import read_chat
from castref.interop.chat.shape import Shape
from castref.interop.openai_fields import OPENAI_PENALTIES, read_fields, wants_usage
from castref.model import Model
from castref.text.generation import Completion
from castref.text.grammar import json_grammar
from castref.text.schemas import asked_schema
from castref.text.settings import SAMPLING_KEYS, checked_bias, checked_stops, settle
from castref.text.tokenizer import TooLong
from castref_engine.errors import CastrefError, check_integer, check_number
from castref_engine.sampling import Sampling

_MAX_LOGPROBS, _MAX_STOPS, _MAX_STOP_CHARACTERS = 20, 16, 256
_MAX_CHOICES = 128  # prompts times n
_MAX_LOGPROB_ENTRIES = 500_000  # with echo or several choices; each takes some hundred bytes until the reply is sent
_SEEDS = 1 << 64


class Order(NamedTuple):
    """All that a request asks for."""

    completions: list[Completion]  # `n` for the first prompt, then `n` for the next
    n: int
    echoes: list[str] | None  # for each prompt, if the reply is to start with it
    shape: Shape | None  # of a chat's replies
    top_logprobs: int | None  # None asks for no log-probabilities at all
    stream: bool
    stream_usage: bool


class Asked(NamedTuple):
    """A request for one completion."""

    completion: Completion
    top_logprobs: int | None
    stream: bool
    stream_usage: bool


def read_order(
    body: Any,
    model: Model,
    names: Collection[str] | None,
    chat: bool,
    variables: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Order:
    """With no ``names``, the request may name any model. ``variables`` are the server's own for the chat template."""
    fields, context = read_fields(body, chat), context or model.decoder.context
    if names is not None and "model" in fields and fields["model"] not in list(names):
        message = f"this server has the model {next(iter(names))!r}, not {fields['model']!r:.80}"
        raise ApiError(404, message, "model", "model_not_found")
    usage, top_logprobs = wants_usage(fields.get("stream_options", {})), _top_logprobs(fields, chat)
    with blaming("n"):
        check_integer("n", n := fields.get("n", 1), 1, _MAX_CHOICES)
    options: dict[str, Any] = {"temperature": 1.0, "max_tokens": context if chat else 16}  # OpenAI's defaults
    options |= settle(model.generation_config, _options(fields, model, chat, context))
    schema_field = "response_format" if "response_format" in fields else "json_schema"
    with blaming(schema_field):
        schema = asked_schema(fields.get("response_format"), fields.get("json_schema"))

    shape = echoes = None
    if chat:
        prompt, shape, options["reply"] = read_chat(fields, model, variables or {}, schema, context)
        with blaming("messages"):
            prompts = [_with_room(prompt, context)]
        with blaming("tools" if shape.offer else schema_field):
            options |= {"grammar": shape.grammar(model.tokenizer), "shown": shape.mark_tokens(model.tokenizer)}
    else:
        with blaming("prompt"):
            given = _listed(fields.get("prompt"), _MAX_CHOICES // n)
            prompts = [_prompt(model, each, context) for each in given]
        if fields.get("echo"):
            echoes = [each if isinstance(each, str) else model.tokenizer.decode(each, special=True) for each in given]
        with blaming(schema_field):
            options["grammar"] = None if schema is None else json_grammar(model.tokenizer, schema)

    seeds = [(fields["seed"] + index) % _SEEDS if "seed" in fields else None for index in range(n)]
    with blaming("ignore_eos"):  # every other field has been checked
        completions = [
            Completion(model.tokenizer, prompt, context, seed=seed, **options) for prompt in prompts for seed in seeds
        ]
    order = Order(completions, n, echoes, shape, top_logprobs, fields.get("stream", False), usage)
    _check_logprob_entries(order)
    return order


def read_request(
    body: Any, model: Model, names: Collection[str], chat: bool, variables: Mapping[str, Any] | None = None
) -> Asked:
    """Like `read_order`, for a caller that can answer only with the text of one completion."""
    order = read_order(body, model, names, chat, variables)
    if len(order.completions) > 1 or order.echoes or (order.shape and order.shape.offer):
        param = "n" if order.n > 1 else "echo" if order.echoes else "tools" if chat else "prompt"
        raise ApiError(400, f"this {param} needs read_order", param, "unsupported_parameter")
    return Asked(order.completions[0], order.top_logprobs, order.stream, order.stream_usage)


def _options(fields: dict[str, Any], model: Model, chat: bool, context: int) -> dict[str, Any]:
    """The keywords for a `Completion` that the request gives."""
    options = {key: fields[key] for key in (*SAMPLING_KEYS, *OPENAI_PENALTIES) if key in fields}
    if options.get("top_k") == -1:  # as vLLM spells "all"
        options["top_k"] = 0
    with blaming("logit_bias"):
        options["logit_bias"] = checked_bias(fields.get("logit_bias"))
    for key, value in options.items():
        with blaming(key):
            Sampling(vocabulary=model.tokenizer.size, **{key: value})
    options |= {key: fields[key] for key in ("max_tokens", "ignore_eos", "stop") if key in fields}
    if options.get("max_tokens") == -1:  # as llama.cpp spells "no limit"
        options["max_tokens"] = context
    for key, value, low, high in (
        ("max_tokens", options.get("max_tokens", 1), 1 if chat else 0, 1 << 63),
        ("top_k", options.get("top_k", 0), 0, 1 << 63),
        ("seed", fields.get("seed", 0), -(1 << 63), _SEEDS - 1),
    ):
        with blaming(key):
            check_integer(key, value, low, high)
    with blaming("temperature"):
        check_number("temperature", options.get("temperature", 0), 0, 2)
    with blaming("stop"):
        stops = checked_stops(options.get("stop"))
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARACTERS for stop in stops):
            raise CastrefError(f"give at most {_MAX_STOPS} stop strings, of at most {_MAX_STOP_CHARACTERS} characters")
    return options


def _top_logprobs(fields: dict[str, Any], chat: bool) -> int | None:
    key = "top_logprobs" if chat else "logprobs"
    with blaming(key):
        check_integer(key, fields.get(key, 0), 0, _MAX_LOGPROBS)
    if not chat:
        return fields.get(key)
    if fields.get(key) and not fields.get("logprobs"):
        raise ApiError(400, "top_logprobs needs logprobs to be true", key)
    return fields.get(key, 0) if fields.get("logprobs") else None


def _check_logprob_entries(order: Order) -> None:
    if order.top_logprobs is None or (len(order.completions) == 1 and not order.echoes):
        return
    tokens = sum(each.limit + (len(each.prompt) if order.echoes else 0) for each in order.completions)
    if (entries := tokens * (order.top_logprobs + 1)) > _MAX_LOGPROB_ENTRIES:
        message = f"the reply could have {entries:,} log-probabilities, and the limit is {_MAX_LOGPROB_ENTRIES:,}"
        raise ApiError(400, f"{message}; ask for fewer prompts, choices or tokens at a time", "logprobs")


def _listed(prompt: Any, most: int) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if several and len(prompt) > most:
        raise CastrefError(f"the number of prompts, times n, must be at most {_MAX_CHOICES}")
    return prompt if several else [prompt]


def _prompt(model: Model, prompt: Any, context: int) -> list[int]:
    if isinstance(prompt, str):
        return _with_room(model.encode(prompt, context=context), context)
    if not isinstance(prompt, list) or not prompt:
        raise CastrefError(f"a prompt must be text or a list of token ids; got {prompt!r:.80}")
    for token in _with_room(prompt, context):
        check_integer("a token id", token, 0, model.tokenizer.size - 1)
    return prompt


def _with_room(prompt: list[int], context: int) -> list[int]:
    if len(prompt) >= context:
        raise TooLong(f"the prompt has {len(prompt):,} tokens, which leaves no room in the context of {context:,}")
    return prompt
