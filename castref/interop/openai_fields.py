"""The fields of a request: which castref applies, which cannot change an answer, and which it refuses."""

from typing import Any

from castref.interop.api_errors import ApiError
from castref.text.settings import SAMPLING_KEYS

OPENAI_PENALTIES = ("frequency_penalty", "presence_penalty")
TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")

_SHARED = {"model", "max_tokens", "n", "seed", "stop", "stream", "stream_options", "logprobs", "ignore_eos"}
_SHARED |= {*SAMPLING_KEYS, *OPENAI_PENALTIES, "logit_bias", "response_format", "json_schema"}
_OF_COMPLETIONS = {"prompt", "echo"}
_OF_CHATS = {"messages", "top_logprobs", "chat_template_kwargs", "reasoning_effort", *TEMPLATE_SWITCHES}
_OF_CHATS |= {"tools", "tool_choice", "parallel_tool_calls"}
_SWITCHES = ("stream", "ignore_eos", "echo", "parallel_tool_calls", *TEMPLATE_SWITCHES)

# Other names for a field. The first is OpenAI's, the next two llama.cpp's, and the last vLLM's.
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
}

# These are about billing, records, caching or speed, so no value of theirs can change an answer.
_IGNORED = {"user", "metadata", "service_tier", "store", "safety_identifier", "prediction"}  # OpenAI's
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_IGNORED |= {"cache_prompt", "id_slot", "request_id", "priority"}  # llama.cpp's and vLLM's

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


def read_fields(body: Any, chat: bool) -> dict[str, Any]:
    """The fields that castref applies, under its names for them. A null is as if the field were not there."""
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    applied = _SHARED | (_OF_CHATS if chat else _OF_COMPLETIONS)
    fields: dict[str, Any] = {}
    for given, value in body.items():
        key: str = _ALIASES.get(given) or given
        if value is None or key in _IGNORED or (key == "best_of" and value == body.get("n")):
            continue
        if key in applied:
            if fields.setdefault(key, value) is not value and fields[key] != value:
                raise ApiError(400, f"{key} is given under two names, with different values", key)
        elif value not in _NEUTRAL.get(key, ()):
            allowed = f" other than {_NEUTRAL[key][0]!r}" if key in _NEUTRAL else ""
            raise ApiError(400, f"castref does not support {key!r:.80}{allowed}", key[:80], "unsupported_parameter")
    for key in (*_SWITCHES, "logprobs") if chat else _SWITCHES:
        if not isinstance(fields.get(key, False), bool):
            raise ApiError(400, f"{key} must be true or false", key)
    return fields


def wants_usage(stream_options: Any) -> bool:
    """Obfuscation only pads the chunks, so it is ignored."""
    if not isinstance(stream_options, dict):
        raise ApiError(400, "stream_options must be a JSON object", "stream_options")
    for key, value in stream_options.items():
        if not isinstance(value, bool | None) or (value and key not in ("include_usage", "include_obfuscation")):
            raise ApiError(
                400, f"castref does not support {key!r:.80}: {value!r:.80} in stream_options", "stream_options"
            )
    return bool(stream_options.get("include_usage"))
