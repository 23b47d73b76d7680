"""Finds the text or the conversation in a record, in each of the layouts that datasets use."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from castref.data.files import check_text
from castref.text.messages import Message, checked_calls
from castref_engine.errors import CastrefError

# A layout is the columns that it needs: one of text or of messages, or a prompt's and then the reply's.
Layout = tuple[str, ...]
TEXT: Layout = ("text",)
_MESSAGES = [("messages",), ("conversations",), ("conversation",)]
_EXCHANGES = [
    ("instruction", "input", "output"),
    ("instruction", "input", "response"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
]
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant")
_FOR_THE_TEMPLATE = ("name", "tool_calls", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_MESSAGES_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")


class Chat(NamedTuple):
    """A conversation from a dataset."""

    messages: list[Message]
    tools: list[Any] | None
    place: str  # its file and line

    @property
    def text(self) -> str:
        """The roles and contents as plain text, without a chat template."""
        return "".join(f"{message['role']}:\n{message['content']}\n" for message in self.messages)


def columns_read(column: str | None) -> set[str]:
    """All the columns that `read_record` may look at."""
    layouts = [TEXT, *_MESSAGES, *_EXCHANGES] if column is None else [(column, *column.split(","))]
    return {"system", "history", "tools"}.union(*layouts)


def layouts_of(record: Any, column: str | None, place: str) -> list[Layout]:
    """The layouts that a record fits, in order of preference. ``column`` is the value of ``--column``."""
    if not isinstance(record, dict):
        raise CastrefError(f'{place} is {record!r:.40}, and not an object; write each record as {{"text": ...}}')
    known = [TEXT, *_MESSAGES, *_EXCHANGES] if column is None else [(column,), tuple(column.split(","))]
    found = [layout for layout in known if all(key in record for key in layout)]
    if not found:
        wanted = '"text" and no conversation' if column is None else f'"{column}"'
        cure = "name the text's with --column, or a prompt's and a reply's as in --column question,answer"
        if len(record) == 1 and any(mark in next(iter(record)) for mark in ";\t|"):
            cure = "save it with commas between cells, or with tabs as .tsv"
        raise CastrefError(f"{place} has no {wanted}, but the columns {list(record)!s:.200}; {cure}")
    # A table that joins several layouts has every column in every row.
    filled = [layout for layout in found if record[layout[-1]] not in (None, "")]
    return filled or found


def read_record(record: Mapping[str, Any], layout: Layout, place: str) -> str | Chat:
    """The text or the conversation that a record holds in that layout."""
    *prompt, last = layout
    listed = layout in _MESSAGES or (layout != TEXT and len(prompt) < 2 and _holds_messages(record[layout[0]]))
    if not prompt and not listed:
        return _string(record[last], f'{place}: "{last}"')
    messages = _history(record.get("history") or [], place)
    if listed:
        messages += _messages(record[layout[0]], f'{place}: "{layout[0]}"')
    else:
        messages.append(_turn("user", record, prompt, place))
    if prompt and listed and _holds_messages(record[last]):
        messages += _messages(record[last], f'{place}: "{last}"')
    elif prompt:
        messages.append(_turn("assistant", record, [last], place))
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, _turn("system", record, ["system"], place))
    tools = _list(record.get("tools") or [], f'{place}: "tools"')
    return Chat(messages, tools or None, place)


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_IN_A_CELL.match(value)))


def _turn(role: str, record: Mapping[str, Any], keys: Sequence[str], place: str) -> Message:
    """One message that joins those columns, of which all but the first may be empty."""
    parts = [_string(record[key], f'{place}: "{key}"') for key in keys if key == keys[0] or record[key] is not None]
    return {"role": role, "content": "\n\n".join(filter(None, parts))}


def _history(pairs: Any, place: str) -> list[Message]:
    """Alpaca's earlier exchanges."""
    where = f'{place}: "history"'
    messages: list[Message] = []
    for pair in _list(pairs, where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise CastrefError(f"{where} holds {pair!r:.40}; write it as a list of [prompt, reply] pairs")
        for role, content in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": _string(content, where)})
    return messages


def _messages(value: Any, where: str) -> list[Message]:
    return [_message(each, f"{where} message {number}") for number, each in enumerate(_list(value, where), 1)]


def _message(message: Any, where: str) -> Message:
    """A message as a template takes it. A dataset's own keys, such as a time or a rating, are dropped."""
    given = {key: value for key, value in message.items() if value is not None} if isinstance(message, dict) else {}
    role = given.get("role", given.get("from"))
    content = given.get("content", given.get("value", "" if given.get("tool_calls") else None))
    if role is None or content is None:
        raise CastrefError(f'{where} is {message!r:.80}; give it "role" and "content", or "from" and "value"')
    if str(role).lower() not in _ROLES:
        raise CastrefError(f"{where} has the role {role!r:.40}; use system, user, assistant or tool")
    if (role := _ROLES[role.lower()]) == "assistant" and given.get("weight", 1) != 1:
        raise CastrefError(f"{where} has a weight, but every reply counts alike; remove the weight, or the record")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_string(part.get("text"), where) for part in content)
    others = {key: given[key] for key in _FOR_THE_TEMPLATE if key in given}
    if "tool_calls" in others:
        calls = _list(others["tool_calls"] or [], f'{where}: "tool_calls"')
        try:
            others["tool_calls"] = checked_calls(calls)
        except CastrefError as error:
            raise CastrefError(f"{where}: {error}; mend or remove that record") from None
    return {"role": role, "content": _string(content, where)} | others


def _list(value: Any, where: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise CastrefError(f"{where} is {value!r:.60}, and not a list; write it as one, in JSON")
    return found


def _string(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise CastrefError(f"{where} is {value!r:.60}, and not text; give it a string, or remove the record")
    return check_text(value, where).replace("\r\n", "\n").replace("\r", "\n")
