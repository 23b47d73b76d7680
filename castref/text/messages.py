"""Checks what a caller gives a chat template, and keeps special tokens' names in it from being read as those tokens."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from castref_engine.errors import CastrefError

Message = Mapping[str, Any]

SHIELD = "\U0010fffd"  # a private-use character, put inside a special token's name so that the name is not found
# What the tokenizer deletes after it has found the special tokens. A run of the caller's own is made one longer.
LAST_SHIELD = f"{SHIELD}(?!{SHIELD})"

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read the first or the second


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """The messages as transformers hands them to a template: with every key that is not None."""
    checked: list[Message] = []
    for message in messages or [None]:
        if not _is_message(message):
            raise CastrefError(
                f'each message needs a "role", and a "content" of text or "tool_calls"; got {message!r:.80}'
            )
        kept = {key: value for key, value in message.items() if value is not None}
        if reasoning := [kept[key] for key in REASONING_KEYS if key in kept]:
            kept.setdefault("thinking", kept.setdefault("reasoning_content", reasoning[0]))
        if "tool_calls" in kept:
            kept["tool_calls"] = checked_calls(kept["tool_calls"])
        checked.append(kept)
    return checked


def checked_calls(calls: Any) -> list[dict[str, Any]]:
    """Tool calls as templates take them: each has a ``function``, whose ``arguments`` are not text but an object."""
    checked = []
    listed: Any = calls if isinstance(calls, list | tuple) else [None]
    for call in listed:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise CastrefError(f'"tool_calls" must list functions, each with a "name"; got {calls!r:.80}')
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if not isinstance(arguments, Mapping):
            raise CastrefError(f"the arguments of {function['name']!r:.80} are not a JSON object: {arguments!r:.80}")
        own = {**function, "arguments": arguments}
        checked.append({**(call if "function" in call else own), "function": own})
    return checked


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return bool(message.get("tool_calls")) if content is None else isinstance(content, str)


def checked_variables(chat_template_kwargs: Any, tools: Any = None) -> dict[str, Any]:
    """The caller's variables for a template, with the tools among them."""
    given = {} if chat_template_kwargs is None else chat_template_kwargs
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name != "messages" for name in given):
        raise CastrefError(f"chat_template_kwargs must map names other than 'messages' to values; got {given!r:.80}")
    variables = dict(given) if tools is None else {**given, "tools": tools}
    for name in ("tools", "documents"):
        items = variables.get(name) or []
        if not isinstance(items, list | tuple) or not all(isinstance(item, Mapping) for item in items):
            raise CastrefError(f"{name} must be a list of JSON objects; got {items!r:.80}")
    return variables


def starts_a_reply(chat_template_kwargs: Mapping[str, Any] | None) -> bool:
    """Whether what follows the rendered conversation is a new message, and not more of the last one."""
    return not (chat_template_kwargs or {}).get("continue_final_message")


class Shield:
    """Escapes special tokens' names in JSON values, by putting `SHIELD` after each name's first character."""

    def __init__(self, names: Iterable[str]) -> None:
        longer = [name for name in names if len(name) > 1]
        # A tokenizer may have thousands of names, so the first character is tried alone.
        firsts, wholes = ("|".join(map(re.escape, each)) or "(?!)" for each in ({name[0] for name in longer}, longer))
        self._places = re.compile(f"{SHIELD}+|(?={firsts})(?={wholes}).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        try:
            return self._copy(value)
        except RecursionError:
            raise CastrefError("a message or a template's variable is nested too deeply") from None

    def _copy(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._places.sub(lambda match: match[0] + SHIELD, value)
        if isinstance(value, Mapping):
            return {self._copy(key): self._copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._copy, value))
        if isinstance(value, int | float | None):
            return value
        # A template could call any other object's methods.
        raise CastrefError(f"a chat template takes only what JSON can hold; got a {type(value).__name__}")
