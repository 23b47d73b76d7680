"""Splits a reply, as it is generated, into the model's thinking, its answer and its tool calls."""

import json
import re
import secrets
import string
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from castref.interop.server.chat.grammar import ReplyFormat
from castref.interop.server.chat.templates import ARGUMENTS_MARK, ID_MARK, JSON_CALL_START
from castref.interop.server.protocol import CALL_ID_LENGTH, TOOL_NAME

_BLANK = " \t\r\n"
_BARE_STARTS = ('{"name"', '{"type":"function","name"')  # `JSON_CALL_START` without its gaps
# A call up to its arguments, in any format. The grammar has seen to it that nothing else stands between calls.
_CALL_HEAD = re.compile(
    rf'"name"\s*:\s*"(?P<json>{TOOL_NAME})"\s*,\s*"\w+"\s*:\s*(?=\{{)'
    rf"|(?P<named>{TOOL_NAME})(?:{re.escape(ID_MARK)}\w+)?{re.escape(ARGUMENTS_MARK)}\s*(?=\{{)"
    rf"|<function=(?P<xml>{TOOL_NAME})>"
)
_XML_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_XML_END = "</function>"


class ReplyParser:
    """Gives OpenAI's deltas. Each state takes what it can of the held text, and says whether another state is next."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply = reply
        self._state: Callable[[], bool] = self._answer_start
        if reply.thinking:
            self._state = self._thinking if reply.thinking.started else self._reply_start
        self._held, self._final = "", False
        self._texts = {"content": "", "reasoning_content": ""}
        self._calls: list[dict[str, Any]] = []
        self._delta: dict[str, Any] = {}
        self._has_thought = False
        self._depth, self._in_string, self._escaped = 0, False, False  # within a call's arguments

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add(self, piece: str, final: bool) -> dict[str, Any]:
        """What the piece adds to the message. With the ``final`` one, nothing is held back."""
        self._held += piece
        self._final, self._delta = final, {"content": ""}
        while self._state():
            pass
        return self._delta

    def message(self) -> dict[str, Any]:
        """All that was added."""
        message: dict[str, Any] = {key: text for key, text in self._texts.items() if text}
        if self._calls:
            return {"content": None, **message, "tool_calls": self._calls}
        return {"content": "", **message}

    def _reply_start(self) -> bool:
        assert self._reply.thinking
        opening, text = self._reply.thinking.opening, self._held.lstrip(_BLANK)
        if text.startswith(opening):
            self._held = text.removeprefix(opening)
            return self._go(self._thinking)
        return (self._final or not opening.startswith(text)) and self._go(self._answer_start)

    def _thinking(self) -> bool:
        assert self._reply.thinking
        self._has_thought = True
        if not self._texts["reasoning_content"]:
            self._held = self._held.lstrip(_BLANK)
        return self._give_until("reasoning_content", self._reply.thinking.closing) and self._go(self._answer_start)

    def _answer_start(self) -> bool:
        reply, text = self._reply, self._held.lstrip(_BLANK)
        if self._has_thought:
            self._held = text
        if not text and not self._final:
            return False
        if reply.tool_choice is None:
            return self._go(self._answer)
        if text.startswith(reply.calls.opening) or (reply.allows_bare_call and re.match(JSON_CALL_START, text)):
            return self._go(self._call_head)
        packed = "".join(text.split())
        may_be_bare = reply.allows_bare_call and any(start.startswith(packed) for start in _BARE_STARTS)
        if (may_be_bare or reply.calls.opening.startswith(text)) and not self._final:
            return False
        return self._go(self._prose if reply.allows_prose else self._answer)

    def _answer(self) -> bool:
        self._give("content", self._take(len(self._held)))
        return False

    def _prose(self) -> bool:
        return self._give_until("content", self._reply.calls.opening) and self._go(self._call_head)

    def _call_head(self) -> bool:
        if not (head := _CALL_HEAD.search(self._held)):
            return False
        self._take(head.end())
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
        name = head["json"] or head["named"] or head["xml"]
        self._calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}})
        opened = {"index": len(self._calls) - 1, "id": call_id, "type": "function"}
        self._delta.setdefault("tool_calls", []).append(opened | {"function": {"name": name, "arguments": ""}})
        return self._go(self._xml_arguments if head["xml"] else self._json_arguments)

    def _json_arguments(self) -> bool:
        for place, character in enumerate(self._held):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._give_arguments(self._take(place + 1))
                    return self._go(self._call_head)
        self._give_arguments(self._take(len(self._held)))
        return False

    def _xml_arguments(self) -> bool:
        body, found, rest = self._held.partition(_XML_END)
        if not found:
            return False
        assert self._reply.tool_choice
        self._held, name = rest, self._calls[-1]["function"]["name"]
        schemas = next(tool for tool in self._reply.tool_choice.tools if tool.name == name).parameters.get("properties")
        arguments = {
            key: _xml_value(text, schemas.get(key) if isinstance(schemas, dict) else None)
            for key, text in _XML_PARAMETER.findall(body)
        }
        self._give_arguments(json.dumps(arguments, ensure_ascii=False))
        return self._go(self._call_head)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _give(self, key: str, text: str) -> None:
        if text:
            self._texts[key] += text
            self._delta[key] = self._delta.get(key, "") + text

    def _give_until(self, key: str, mark: str) -> bool:
        """Give the text up to the mark, less the blanks before it. Returns whether the mark has come."""
        text, found, rest = self._held.partition(mark)
        if found:
            self._give(key, text.rstrip(_BLANK))
            self._held = rest
            return True
        if not self._final:
            begun = next((size for size in range(len(mark), 0, -1) if text.endswith(mark[:size])), 0)
            text = text[: len(text) - begun].rstrip(_BLANK)
        self._give(key, self._take(len(text)))
        return False

    def _give_arguments(self, text: str) -> None:
        if not text:
            return
        index, entries = len(self._calls) - 1, self._delta.setdefault("tool_calls", [])
        self._calls[index]["function"]["arguments"] += text
        if not entries or entries[-1]["index"] != index:
            entries.append({"index": index, "function": {"arguments": ""}})
        entries[-1]["function"]["arguments"] += text


def _xml_value(text: str, schema: Any) -> Any:
    """XML does not say whether 12 is a number or a string, so the parameter's schema does."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if not any(isinstance(option, dict) and "string" in str(option.get("type")) for option in options):
        with suppress(ValueError, RecursionError):
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
            json.dumps(value, allow_nan=False)
            return value
    return text
