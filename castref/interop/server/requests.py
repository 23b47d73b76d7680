"""From a request's body to its prompts and completions, for one model."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from castref.interop.server.bodies import ApiError, blaming
from castref.interop.server.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody, Tool
from castref.model import Model
from castref.text.adapt import readable_format
from castref.text.generation import Completion
from castref.text.messages import checked_variables, starts_a_reply
from castref.text.replies import format
from castref.text.replies.format import ReplyFormat, ToolChoice, thinking_of
from castref.text.replies.grammar import reply_grammar
from castref.text.settings import SAMPLING_KEYS, checked_bias, settle
from castref.text.structured.rules import json_grammar
from castref.text.structured.schemas import Asked, asked_schema
from castref.text.thinking import chosen_budget, for_effort
from castref.text.tokenizer import TooLong
from castref_engine.errors import CastrefError, check_integer
from castref_engine.sampling import Sampling

_MAX_LOGPROB_ENTRIES = 500_000  # with echo or several choices; each takes some hundred bytes until the reply is sent


class Defaults(NamedTuple):
    """The server's own settings of a chat, where a request has none."""

    variables: Mapping[str, Any] = {}  # of the chat template
    thinking_budget: int | None = None
    think: bool | None = None


class Request(NamedTuple):
    """A request that is ready to run."""

    completions: list[Completion]  # `n` for the first prompt, then `n` for the next
    n: int
    echoes: list[str] | None  # for each prompt, if the reply is to start with it
    is_chat: bool
    top_logprobs: int | None  # None asks for no log-probabilities at all
    stream: bool
    stream_usage: bool
    cache_scope: bytes | None  # shared by the requests that may reuse each other's KV caches; None shares nothing
    grammar_field: str  # the field at fault if the grammar fails


def prepare(body: Body, model: Model, context: int, defaults: Defaults, client: object) -> Request:
    """``client`` is what is known of the sender."""
    grammar_field = "json_schema" if body.response_format is None else "response_format"
    with blaming(grammar_field):
        schema = asked_schema(body.response_format, body.json_schema)
    options = _completion_options(body, model, context, structured=schema is not None)

    echoes = None
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        top_logprobs = body.top_logprobs if body.logprobs else None
        prompt, variables = chat_prompt(body, model, context, defaults)
        limit = min(options["max_tokens"], context - len(prompt))
        reply_format = _reply_format(body, model, prompt, variables, schema, _budget(body, model, defaults, limit))
        prompts, grammar_field = [prompt], "tools" if reply_format.tool_choice else grammar_field
        with blaming(grammar_field):
            options["grammar"] = reply_grammar(reply_format, model.tokenizer)
        options |= {"format": reply_format, "reply": starts_a_reply(variables)}
    else:
        assert isinstance(body, CompletionBody)
        top_logprobs = body.logprobs
        several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        given: Any = body.prompt if several else [body.prompt]
        with blaming("prompt"):
            check_integer("the number of prompts, times n,", len(given) * body.n, 1, MAX_CHOICES)
            prompts = [_text_prompt(each, model, context) for each in given]
        if body.echo:
            echoes = [each if isinstance(each, str) else model.tokenizer.decode(each, special=True) for each in given]
        with blaming(grammar_field):
            options["grammar"] = None if schema is None else json_grammar(model.tokenizer, schema)

    seeds = [None if body.seed == -1 else (body.seed + index) % (1 << 64) for index in range(body.n)]
    with blaming("ignore_eos"):  # every other field has been checked
        completions = [
            Completion(model.tokenizer, prompt, context, seed=seed, **options) for prompt in prompts for seed in seeds
        ]
    if top_logprobs is not None and (len(completions) > 1 or echoes):
        tokens = sum(each.limit + (len(each.prompt) if echoes else 0) for each in completions)
        if (entries := tokens * (top_logprobs + 1)) > _MAX_LOGPROB_ENTRIES:
            message = f"the reply could have {entries:,} log-probabilities, and the limit is {_MAX_LOGPROB_ENTRIES:,}"
            raise ApiError(400, f"{message}; ask for fewer prompts, choices or tokens at a time", "logprobs")
    sender = (client, body.user, body.safety_identifier, body.prompt_cache_key, body.cache_salt)
    scope = hashlib.sha256(ascii(sender).encode()).digest() if body.cache_prompt else None
    is_chat, usage = isinstance(body, ChatBody), body.stream_options.include_usage
    return Request(completions, body.n, echoes, is_chat, top_logprobs, body.stream, usage, scope, grammar_field)


def _completion_options(body: Body, model: Model, context: int, structured: bool) -> dict[str, Any]:
    """The keywords for a `Completion`: the request's, then the model's, then OpenAI's defaults.

    No default cuts a ``structured`` reply short, since its JSON would be invalid.
    """
    chat = isinstance(body, ChatBody)
    given = body.model_dump(include={*SAMPLING_KEYS, "frequency_penalty", "presence_penalty"}, exclude_none=True)
    if body.top_k == -1:  # as vLLM spells "all"
        given["top_k"] = 0
    with blaming("logit_bias"):
        given["logit_bias"] = checked_bias(body.logit_bias)
    for key, value in given.items():
        with blaming(key):
            Sampling(vocabulary=model.tokenizer.size, **{key: value})
    if chat and body.max_tokens == 0:
        raise ApiError(400, "max_tokens must be 1 or more in a chat", "max_tokens")
    unlimited = body.max_tokens == -1 or (structured and body.max_tokens is None)  # llama.cpp spells "no limit" as -1
    given["max_tokens"] = context if unlimited else body.max_tokens
    given |= body.model_dump(include={"stop", "ignore_eos"}, exclude_unset=True)
    return {"temperature": 1.0, "max_tokens": context if chat else 16} | settle(model.generation_config, given)


def _text_prompt(prompt: str | list[int], model: Model, context: int) -> list[int]:
    if isinstance(prompt, str):
        return _with_room(model.encode(prompt, context=context), context)
    if not prompt:
        raise CastrefError("a prompt of token ids must have at least one")
    for token in _with_room(prompt, context):
        check_integer("a token id", token, 0, model.tokenizer.size - 1)
    return prompt


def chat_prompt(
    body: ChatBody, model: Model, context: int | None, defaults: Defaults
) -> tuple[list[int], dict[str, Any]]:
    """The prompt, and the template's variables. With no ``context``, its length is not checked."""
    variables = dict(defaults.variables)
    if body.reasoning_effort is not None:
        with blaming("reasoning_effort"):
            variables |= for_effort(model.tokenizer.assets, body.reasoning_effort)[0]
    variables |= body.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
    with blaming("chat_template_kwargs"):
        variables |= checked_variables(body.chat_template_kwargs)
    if _tool_choice(body):
        variables["tools"] = [{"type": "function", "function": tool.function.for_template()} for tool in body.tools]
    messages = [message.for_template() for message in body.messages]
    with blaming("messages"):
        prompt = model.encode(messages, chat_template_kwargs=variables, context=context, readable_calls=True)
        return prompt if context is None else _with_room(prompt, context), variables


def _budget(body: ChatBody, model: Model, defaults: Defaults, limit: int) -> int | None:
    """One that the client did not give in tokens leaves at least half of the reply's ``limit`` to the answer."""
    if body.thinking_budget is not None:
        return None if body.thinking_budget == -1 else body.thinking_budget
    is_switched = (body.chat_template_kwargs or {}).get("enable_thinking")
    budget = chosen_budget(is_switched or defaults.think, defaults.thinking_budget)
    if body.reasoning_effort is not None:
        budget = for_effort(model.tokenizer.assets, body.reasoning_effort)[1]
    return budget and min(budget, limit // 2)


def _reply_format(
    body: ChatBody, model: Model, prompt: list[int], variables: Any, schema: Asked | None, budget: int | None
) -> ReplyFormat:
    thinking = thinking_of(model.tokenizer, prompt, [body.messages[-1].for_template()], variables, budget)
    if tool_choice := _tool_choice(body):
        return ReplyFormat(thinking, schema, tool_choice, readable_format(model.tokenizer.assets, variables))
    return ReplyFormat(thinking, schema)


def _tool_choice(body: ChatBody) -> ToolChoice | None:
    """What ``tool_choice`` leaves of the tools, or None if none can be called."""
    names = [tool.function.name for tool in body.tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ApiError(400, f"two tools have the name {repeated[0]!r}", "tools")
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        mode, allowed = choice, body.tools
    elif isinstance(choice, Tool):
        mode, allowed, parallel = "required", [choice], False
    else:
        mode, allowed = choice.allowed_tools.mode, choice.allowed_tools.tools
    wanted = {tool.function.name for tool in allowed}
    if unknown := wanted.difference(names):
        raise ApiError(400, f"tool_choice names {min(unknown)!r}, which is not among the tools", "tool_choice")
    if mode == "required" and not wanted:
        raise ApiError(400, "tool_choice requires a call, but there are no tools", "tool_choice")
    functions = (tool.function for tool in body.tools if tool.function.name in wanted)
    tools = [format.Tool(function.name, function.arguments_schema, function.strict) for function in functions]
    return ToolChoice(tools, mode == "required", parallel) if tools and mode != "none" else None


def _with_room(prompt: list[int], context: int) -> list[int]:
    if len(prompt) >= context:
        raise TooLong(f"the prompt has {len(prompt):,} tokens, which leaves no room in the context of {context:,}")
    return prompt
