"""Sampling settings: the caller's win, then those of the model's generation_config.json, then castref's defaults."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from castref_engine.errors import CastrefError, CastrefWarning, check_integer
from castref_engine.sampling import LogitBias, Sampling

SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# castref's keyword for each setting of generation_config.json that it has.
_KEYWORDS = {key: key for key in SAMPLING_KEYS} | {"max_new_tokens": "max_tokens", "stop_strings": "stop"}


def settle(generation: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for a `Completion`. A model's ``generation`` settings replace each None in ``given``."""
    stated = {keyword: generation[key] for key, keyword in _KEYWORDS.items() if key in generation}
    if generation.get("do_sample") is False:
        stated["temperature"] = 0
    if stated.get("top_k") == -1:  # as other engines spell "all"
        stated["top_k"] = 0
    options = {keyword: value for keyword, value in given.items() if value is not None}
    for keyword, value in stated.items():
        if keyword not in options:
            _check_stated(keyword, value)
            options[keyword] = value
    return options


def checked_stops(stop: Any) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise CastrefError(f"stop strings must be text, and not empty; got {stop!r:.80}")
    return stops


def checked_bias(logit_bias: Any) -> LogitBias | None:
    """Token ids may be given as text, since JSON's keys are."""
    if isinstance(logit_bias, LogitBias | None):
        return logit_bias
    if not isinstance(logit_bias, Mapping):
        raise CastrefError(f"""logit_bias must map token ids to numbers, as {{"42": -100}}; got {logit_bias!r:.80}""")
    biases = {
        int(token) if isinstance(token, str) and re.fullmatch("[0-9]{1,10}", token) else token: bias
        for token, bias in logit_bias.items()
    }
    return LogitBias(biases) if biases else None


def warn_of_unsupported(generation: Mapping[str, Any], context: int) -> None:
    """Warn of the settings that change transformers' text and that castref lacks."""
    lacking = {key: value for key, value in generation.items() if key not in (*_KEYWORDS, "do_sample")}
    limit = lacking.get("max_length")
    if "max_new_tokens" in generation or (isinstance(limit, int) and limit >= context):
        lacking.pop("max_length", None)
    if lacking:
        listed = ", ".join(f"{key}={value!r:.40}" for key, value in lacking.items())
        message = f"the model's generation_config.json sets {listed}, which castref does not apply"
        warnings.warn(f"{message}, so its text may differ from that of transformers", CastrefWarning, stacklevel=3)


def _check_stated(keyword: str, value: Any) -> None:
    try:
        if keyword == "stop":
            checked_stops(value)
        elif keyword == "max_tokens":
            check_integer("max_new_tokens", value, 1)
        else:
            Sampling(**{keyword: value})
    except CastrefError as error:
        flag = keyword.replace("_", "-")
        raise CastrefError(f"in the model's generation_config.json, {error}; mend it, or give --{flag}") from None
