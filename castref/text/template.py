"""Renders a model's chat template as transformers does. It comes with the checkpoint, so it runs in Jinja's sandbox."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from castref.text.messages import SHIELD, Message
from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError, check_choice

PLACE = "\ufdd0"  # a noncharacter, which marks a place in the rendered text

_SECONDS, _MAX_PRODUCT = 5.0, 100_000  # the second in items or bits
_GENERATION_MARK = "generation mark"  # the space keeps it apart from any variable of a template


class TemplateFailed(CastrefError):
    """The template refused the conversation, or is broken."""


def render(
    assets: TextAssets, messages: Sequence[Message], variables: Mapping[str, Any], mark_generation: bool = False
) -> str:
    """The conversation, by default up to where the assistant's next turn starts.

    ``variables`` are the keywords of transformers' ``apply_chat_template``; its ``chat_template`` can only be a name.
    ``mark_generation`` puts `PLACE` at both ends of each ``{% generation %}`` block.
    """
    source, continued = chosen_template(assets, variables), variables.get("continue_final_message")
    context = {"tools": None, "documents": None, "add_generation_prompt": not continued, **assets.special_tokens}
    context |= {**variables, _GENERATION_MARK: PLACE if mark_generation else ""}
    if not continued:
        return _run(source, context | {"messages": messages})
    *earlier, last = messages
    if context["add_generation_prompt"] or not isinstance(last.get("content"), str):
        raise CastrefError("continue_final_message needs a last message of plain text, and no add_generation_prompt")
    # The space after the mark shows whether the template trims a message.
    text = _run(source, context | {"messages": [*earlier, {**last, "content": f"{last['content']}{PLACE} "}]})
    text, found, rest = text.rpartition(PLACE)
    if not found:
        raise CastrefError("the model's chat template leaves out the last message, so it cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()


def chosen_template(assets: TextAssets, variables: Mapping[str, Any]) -> str:
    """The template that ``variables`` name, else the one for tools if they have any, or the default."""
    templates = assets.chat_templates
    if not templates:
        raise CastrefError("the model has no chat template; use a plain prompt, or an instruction-tuned model")
    usual = "tool_use" if variables.get("tools") is not None and "tool_use" in templates else "default"
    name = variables.get("chat_template") or usual
    check_choice("chat_template in chat_template_kwargs:", name, templates)
    return templates[name]


def _run(source: str, context: Mapping[str, Any]) -> str:
    try:
        return _render_within(_SECONDS, _compiled(source), context)
    except Exception as error:  # a template is a program, and can fail in any way
        raise TemplateFailed(f"the model's chat template failed: {error}") from None


@lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


class _GenerationTag(Extension):
    """``{% generation %}`` encloses what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares its type)

    def parse(self, parser: Any) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_enclose", [nodes.ContextReference()]), [], [], body, lineno=line)

    def _enclose(self, context: Any, caller: Any) -> str:
        return context[_GENERATION_MARK] + caller() + context[_GENERATION_MARK]


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox guards attributes, but not time or memory. No deadline can end one huge power or product."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if not isinstance(left, int | float) or not isinstance(right, int | float):
            items, times = (right, left) if isinstance(left, int) else (left, right)
            size: float = len(items) * times
        elif operator == "**":
            size = int(left).bit_length() * right
        else:
            size = int(left).bit_length() + int(right).bit_length()
        if size > _MAX_PRODUCT:
            raise ValueError(f"it makes a power or a product of more than {_MAX_PRODUCT:,} bits or items")
        return super().call_binop(context, operator, left, right)


def _render_within(seconds: float, template: jinja2.Template, context: Mapping[str, Any]) -> str:
    """A tracer stops the template when its time is up. Ctrl-C in a context manager's own code would leave it set."""
    earliest, end, before = time.monotonic() + seconds, time.thread_time() + seconds, sys.gettrace()

    def watch(*event: Any) -> Any:
        if time.monotonic() > earliest and time.thread_time() > end:  # only the second clock costs a system call
            raise TimeoutError(f"it ran for more than {seconds:g} s")
        return watch

    try:
        sys.settrace(watch)
        return template.render(context)
    finally:
        sys.settrace(before)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys, and models were not trained on that."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return text.replace(json.dumps(SHIELD).strip('"'), SHIELD) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
