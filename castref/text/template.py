"""Renders a model's chat template. The template comes with the checkpoint, so it runs in Jinja's sandbox."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError

_SECONDS, _MAX_REPEAT = 5.0, 10_000


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox guards attributes, but not time or memory. No deadline can end one huge power or product."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(side) if isinstance(side, int | float) else len(side) for side in (left, right)]
        if operator == "**" or max(sizes) > _MAX_REPEAT:
            raise ValueError(f"it takes a power, or multiplies by more than {_MAX_REPEAT:,}")
        return super().call_binop(context, operator, left, right)


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Stops this thread's Python code when its time is up."""
    end, before = time.thread_time() + seconds, sys.gettrace()

    def watch(*event: Any) -> Any:
        if time.thread_time() > end:
            raise TimeoutError(f"it ran for more than {seconds:g} s")
        return watch

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(before)


def checked_messages(messages: Sequence[Any]) -> list[dict[str, str]]:
    for message in messages or [None]:
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise CastrefError(f'each message needs a "role" and a "content" string; got {message!r:.80}')
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def render(assets: TextAssets, messages: list[dict[str, str]]) -> str:
    """The conversation, up to where the assistant's next turn starts."""
    if assets.chat_template is None:
        raise CastrefError("the model has no chat template; use a plain prompt, or an instruction-tuned model")
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    try:
        template = environment.from_string(assets.chat_template)
        with _deadline(_SECONDS):
            return template.render(messages=messages, add_generation_prompt=True, **assets.special_tokens)
    except Exception as error:  # a template is a program, and can fail in any way
        raise CastrefError(f"the model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
