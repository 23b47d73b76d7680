"""Renders a model's chat template. The template comes with the checkpoint, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError


def checked_messages(messages: Sequence[Any]) -> list[dict[str, str]]:
    for message in messages or [None]:
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise CastrefError(f'each message needs a "role" and a "content" string; got {message!r:.80}')
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def render(assets: TextAssets, messages: list[dict[str, str]]) -> str:
    """The conversation, up to where the assistant's next turn starts."""
    if assets.chat_template is None:
        raise CastrefError("the model has no chat template; use a plain prompt, or an instruction-tuned model")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    try:
        template = environment.from_string(assets.chat_template)
        return template.render(messages=messages, add_generation_prompt=True, **assets.special_tokens)
    except Exception as error:  # a template is a program, and can fail in any way
        raise CastrefError(f"the model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
