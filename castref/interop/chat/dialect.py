"""Finds out from a model's chat template how the model calls tools, and how it marks its thinking."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from castref.text.template import TemplateFailed, chosen_template, render
from castref_engine.checkpoint.base import TextAssets

# What may stand between the parts of a call, and how a call in JSON starts. Lark and Python read these alike.
GAP = r"[ \t\n]{0,12}"
JSON_CALL_START = rf'\{{{GAP}("type": ?"function",{GAP})?"name"'
NAME = r"[A-Za-z0-9_.:/-]{1,128}"  # of a tool
ARGUMENTS_MARK, ID_MARK = "[ARGS]", "[CALL_ID]"

_PROBE = "castref_probe"


class CallFormat(NamedTuple):
    opening: str
    closing: str = ""
    # "json" is {"name": ..., "arguments": ...}, and "list" is a list of those. "named" is name[ARGS]{...}, and "xml" is
    # <function=name><parameter=key>value</parameter></function>.
    body: Literal["json", "list", "named", "xml"] = "json"
    bare: bool = False  # whether a reply that starts with a call may leave out the opening
    parallel: bool = True  # whether the template can take several calls in a turn
    native: bool = True  # whether the template describes the tools itself


HERMES = CallFormat("<tool_call>", "</tool_call>")  # Qwen2.5 and Qwen3 too
QWEN_CODER = HERMES._replace(body="xml")
MISTRAL = CallFormat("[TOOL_CALLS]", body="list")
MISTRAL_NAMED = MISTRAL._replace(body="named")
LLAMA = CallFormat("<|python_tag|>", bare=True, parallel=False)
DESCRIBED = HERMES._replace(bare=True, native=False)  # for any other template; see prompts.py

# What a template's source has if it writes a format. The first that is found counts.
_SIGNS = {
    "<function=": QWEN_CODER,
    HERMES.opening: HERMES,
    ARGUMENTS_MARK: MISTRAL_NAMED,
    MISTRAL.opening: MISTRAL,
    "ipython": LLAMA,
}


class Thinking(NamedTuple):
    opening: str
    closing: str
    started: bool = False  # whether the prompt ends with the opening


_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


def call_format(assets: TextAssets, variables: Mapping[str, Any]) -> CallFormat:
    """The template's own format, if it has one that castref reads and it does show tools to the model."""
    parameters = {"type": "object", "properties": {}}
    tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": parameters}}
    variables = {**variables, "tools": [tool], "continue_final_message": False}
    source = chosen_template(assets, variables)
    for sign, format in _SIGNS.items():
        if sign in source:
            return format if _shows_probe(assets, [{"role": "user", "content": "a"}], variables) else DESCRIBED
    return DESCRIBED


def has_system_role(assets: TextAssets, variables: Mapping[str, Any]) -> bool:
    return _shows_probe(assets, [{"role": "system", "content": _PROBE}, {"role": "user", "content": "a"}], variables)


def thinking_marks(assets: TextAssets) -> Thinking | None:
    sources = assets.chat_templates.values()
    return next((marks for marks in _THINKING if any(marks.opening in s or marks.closing in s for s in sources)), None)


def thinking_after(assets: TextAssets, prompt_end: str, new_reply: bool) -> Thinking | None:
    """How the model may think after a prompt that ends so, or None if it will not."""
    marks, prompt_end = thinking_marks(assets), prompt_end.rstrip()
    if marks and prompt_end.endswith(marks.opening):
        return marks._replace(started=True)
    return marks if marks and new_reply and not prompt_end.endswith(marks.closing) else None


def _shows_probe(assets: TextAssets, messages: list[Any], variables: Mapping[str, Any]) -> bool:
    with suppress(TemplateFailed):
        return _PROBE in render(assets, messages, variables)
    return False
