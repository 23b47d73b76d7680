"""The ways in which model families write a tool call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

ARGUMENTS_MARK, ID_MARK = "[ARGS]", "[CALL_ID]"
FUNCTION_START, FUNCTION_END = "<function=", "</function>"
CALL_PREFIX, QUOTE = "call:", '<|"|>'
CALL_ID_LENGTH = 9  # in letters and digits: Mistral's templates refuse any other


class CallFormat(NamedTuple):
    opening: str
    closing: str = ""
    # "json" is {"name": ..., "arguments": ...}, and "list" is a list of those. "named" is name[ARGS]{...}, and "xml" is
    # <function=name><parameter=key>value</parameter></function>. "quoted" is call:name{key:<|"|>text<|"|>}.
    body: Literal["json", "list", "named", "xml", "quoted"] = "json"
    bare: bool = False  # whether a call that no prose precedes may leave out the opening
    parallel: bool = True  # whether the model writes several calls in a turn
    handover: str = ""  # the token with which the model asks for the results, if not the one that ends its turn

    @property
    def marks(self) -> list[str]:
        inner = {"named": [ARGUMENTS_MARK, ID_MARK], "quoted": [QUOTE]}.get(self.body, [])
        return list(filter(None, [self.opening, self.closing, *inner]))

    def written(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Calls as the model would write them. Each function has a ``name`` and ``arguments``."""
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        if self.body == "list":
            return self.opening + as_json(calls)
        if self.body == "named":
            return "".join(f"{self.opening}{c['name']}{ARGUMENTS_MARK}{as_json(c['arguments'])}" for c in calls)
        if self.body == "quoted":
            return "".join(
                f"{self.opening}{CALL_PREFIX}{c['name']}{_as_quoted(c['arguments'])}{self.closing}" for c in calls
            )
        bodies = map(_as_xml if self.body == "xml" else as_json, calls)
        return "\n".join(f"{self.opening}\n{body}\n{self.closing}" if self.closing else body for body in bodies)


HERMES = CallFormat("<tool_call>", "</tool_call>")  # Qwen2.5, Qwen3, SmolLM3 and Granite 4 too
QWEN_CODER = HERMES._replace(body="xml")  # Qwen3.5 too
GEMMA = CallFormat("<|tool_call>", "<tool_call|>", body="quoted", handover="<|tool_response>")
MISTRAL = CallFormat("[TOOL_CALLS]", body="list")
MISTRAL_NAMED = MISTRAL._replace(body="named")
GRANITE = CallFormat("<|tool_call|>", body="list", bare=True)
LLAMA = CallFormat("<|python_tag|>", bare=True, parallel=False)
DESCRIBED = HERMES._replace(bare=True)  # which castref describes to any other model

# What a template's source has if it writes a format. The first that is found counts.
_SIGNS = {
    GEMMA.opening: GEMMA,
    FUNCTION_START: QWEN_CODER,
    HERMES.opening: HERMES,
    ARGUMENTS_MARK: MISTRAL_NAMED,
    MISTRAL.opening: MISTRAL,
    GRANITE.opening: GRANITE,
    "ipython": LLAMA,
}


def format_in(template: str) -> CallFormat | None:
    return next((format for sign, format in _SIGNS.items() if sign in template), None)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_quoted(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_quoted(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_quoted, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else as_json(value)


def _as_xml(call: Mapping[str, Any]) -> str:
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else as_json(value)}\n</parameter>\n"
        for key, value in call["arguments"].items()
    )
    return f"{FUNCTION_START}{call['name']}>\n{parameters}{FUNCTION_END}"
