"""Makes up for what a chat template would drop or refuse: tools, calls, their results and system messages.

What a template does is found by rendering small conversations. Messages that it handles are left as they are. They
must be shielded already, since the marks that are written here are the model's own tokens.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from castref.text.call_formats import CALL_ID_LENGTH, DESCRIBED, MISTRAL, CallFormat, as_json, format_in
from castref.text.messages import REASONING_KEYS, Message, text_of
from castref.text.template import TemplateFailed, chosen_template, render
from castref.text.thinking import thinking_marks
from castref_engine.checkpoint.base import TextAssets

_PROBE = "castref_probe"
_USER, _ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_UNPROBED = ("tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template")
_INSTRUCTION = """You can call these functions:
{tools}

To call one, reply with only this:
{opening}
{{"name": "the function's name", "arguments": {{its arguments}}}}
{closing}
You will then get its result. If no function is needed, answer in plain text."""


class _Habits:
    """What a template shows to the model."""

    def __init__(self, source: str, variables: str) -> None:
        self._assets, self._variables = TextAssets(None, source), json.loads(variables)
        self.format, self.marks = format_in(source), thinking_marks(self._assets)

    def _rendered(self, *messages: Message, tool: str | None = None) -> str:
        function = {"name": tool, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = {"tools": [{"type": "function", "function": function}]} if tool else {}
        try:
            return render(self._assets, messages, self._variables | tools)
        except TemplateFailed:
            return ""

    def _round(self, *arguments: Any, result: str = "c", thought: str = "", speech: str = "") -> str:
        ids = [str(number) * CALL_ID_LENGTH for number in range(len(arguments))]
        calls = [
            {"id": id_, "type": "function", "function": {"name": "f", "arguments": own}}
            for id_, own in zip(ids, arguments, strict=True)
        ]
        asking = {**_ASSISTANT, "content": speech, "tool_calls": calls} if calls else _ASSISTANT
        asking = {**asking, "reasoning_content": thought, "thinking": thought} if thought else asking
        results = [{"role": "tool", "name": "f", "tool_call_id": id_, "content": result} for id_ in ids or ["0" * 9]]
        return self._rendered(_USER, asking, *results, tool="f")

    @cached_property
    def works(self) -> bool:
        return bool(self._rendered(_USER) or self._rendered(_USER, tool="f"))

    @cached_property
    def tools(self) -> bool:
        return _PROBE in self._rendered(_USER, tool=_PROBE)

    @cached_property
    def calls(self) -> bool:
        return _PROBE in self._round({"a": _PROBE})

    @cached_property
    def calls_as_text(self) -> bool:
        """Whether it shows a call only if its arguments are JSON text."""
        return not self.calls and _PROBE in self._round(as_json({"a": _PROBE}))

    @cached_property
    def several_calls(self) -> bool:
        arguments = [{"a": "b"}, {"a": _PROBE}]
        return _PROBE in self._round(*(map(as_json, arguments) if self.calls_as_text else arguments))

    @cached_property
    def results(self) -> bool:
        arguments: list[Any] = [{}] if self.calls else ["{}"] if self.calls_as_text else []
        return _PROBE in self._round(*arguments, result=_PROBE)

    @cached_property
    def thoughts(self) -> bool:
        """Whether it shows the thinking that led to a call."""
        return _PROBE in self._round("{}" if self.calls_as_text else {}, thought=_PROBE)

    @cached_property
    def lone_results(self) -> bool:
        """Whether it shows a result that no call precedes."""
        return _PROBE in self._round(result=_PROBE)

    @cached_property
    def late_speech(self) -> bool:
        """Whether it puts what was said with a call after the result, as if that were the answer."""
        return f"{_PROBE}1" in self._round({}, result=f"{_PROBE}0", speech=f"{_PROBE}1").partition(f"{_PROBE}0")[2]

    @cached_property
    def empty_answers(self) -> bool:
        return bool(self._rendered(_USER, {**_ASSISTANT, "content": ""}, _USER))

    @cached_property
    def first_system(self) -> bool:
        return _PROBE in self._rendered({"role": "system", "content": _PROBE}, _USER)

    @cached_property
    def later_system(self) -> bool:
        return _PROBE in self._rendered(_USER, _ASSISTANT, {"role": "system", "content": _PROBE}, _USER)


_cached_habits = lru_cache(16)(_Habits)


def _habits(assets: TextAssets, variables: Mapping[str, Any]) -> _Habits:
    """Only short variables can be switches, and only those are kept."""
    switches = {name: value for name, value in variables.items() if name not in _UNPROBED and len(repr(value)) < 100}
    return _cached_habits(chosen_template(assets, variables), json.dumps({**assets.special_tokens, **switches}))


def readable_format(assets: TextAssets, variables: Mapping[str, Any]) -> CallFormat:
    """The format of the model's calls, for a prompt that was adapted with ``readable``."""
    habits = _habits(assets, variables)
    return habits.format if habits.format and habits.tools else DESCRIBED


def adapted(
    assets: TextAssets, messages: Sequence[Message], variables: Mapping[str, Any], readable: bool
) -> tuple[list[Message], dict[str, Any]]:
    """Messages and variables of which the template shows everything.

    With ``readable``, a format of calls that castref cannot read gives way to one that it can.
    """
    habits, variables, own = _habits(assets, variables), dict(variables), [dict(message) for message in messages]
    uses_tools = variables.get("tools") or any(m["role"] == "tool" or m.get("tool_calls") for m in own)
    empty = [m for m in own[:-1] if m["role"] == "assistant" and not (m.get("content") or m.get("tool_calls"))]
    if not (uses_tools or empty or any(message["role"] == "system" for message in own)) or not habits.works:
        return list(messages), variables
    for message in empty if empty and not habits.empty_answers else ():  # as after a reply that ended in its thought
        message["content"] = " "
    if uses_tools:
        _link_results(own, short_ids=habits.format is not None and habits.format.opening == MISTRAL.opening)
        if readable:
            native = habits.tools and habits.format is not None
        else:
            native = habits.tools or habits.calls or habits.calls_as_text
        if native and own[-1]["role"] == "tool" and habits.late_speech and habits.thoughts:
            _move_speech_to_thought(own)
        own = _with_results_shown([_with_calls_shown(message, habits, native) for message in own], habits, native)
        if variables.get("tools") and not (native and habits.tools):
            listed = "\n".join(as_json(tool.get("function", tool)) for tool in variables.pop("tools"))
            instruction = _INSTRUCTION.format(tools=listed, opening=DESCRIBED.opening, closing=DESCRIBED.closing)
            own.insert(int(own[0]["role"] == "system"), _Moved(role="system", content=instruction))
    return _joined(_with_system_shown(own, habits)), variables


class _Moved(dict[str, Any]):
    """A message whose role or place is castref's doing. It joins a neighbour of that role, as some templates insist."""


def _link_results(messages: list[dict[str, Any]], short_ids: bool) -> None:
    """Some templates show a result under its function's name, and some take ids of only one form."""

    def shortened(given: Any) -> str:
        if isinstance(given, str) and re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", given):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]

    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call["id"]): call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call}
        if message["role"] == "tool" and str(message.get("tool_call_id")) in names:
            message.setdefault("name", names[str(message["tool_call_id"])])
        if short_ids and message["role"] == "tool":
            message["tool_call_id"] = shortened(message.get("tool_call_id"))
        elif short_ids and message.get("tool_calls"):
            message["tool_calls"] = [{**call, "id": shortened(call.get("id"))} for call in message["tool_calls"]]


def _move_speech_to_thought(messages: list[dict[str, Any]]) -> None:
    """For the calls since the user spoke, or the template would close the model's turn and prompt for no other."""
    for message in takewhile(lambda message: message["role"] != "user", reversed(messages)):
        if message.get("tool_calls") and (speech := text_of(message)):
            thought = "\n\n".join(filter(None, [message.get("reasoning_content"), speech.strip()]))
            message.update(dict.fromkeys(REASONING_KEYS, thought), content="")


def _with_calls_shown(message: dict[str, Any], habits: _Habits, native: bool) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    if message.get("reasoning_content") and (marks := habits.marks) and not habits.thoughts:
        # Shown a call with no thought before it, a model may go on to put its answer inside one.
        message["content"] = f"{marks.beginning}{message['reasoning_content']}{marks.ending}{text_of(message)}"
    if native and (habits.calls or habits.calls_as_text) and (len(calls) == 1 or habits.several_calls):
        if habits.calls_as_text:
            texts = ({**call["function"], "arguments": as_json(call["function"]["arguments"])} for call in calls)
            message["tool_calls"] = [{**call, "function": text} for call, text in zip(calls, texts, strict=True)]
        return message
    written = ((native and habits.format) or DESCRIBED).written(
        [call["function"] for call in message.pop("tool_calls")]
    )
    return message | {"content": "\n".join(filter(None, [text_of(message), written]))}


def _with_results_shown(messages: list[dict[str, Any]], habits: _Habits, native: bool) -> list[dict[str, Any]]:
    shown, follows_call = [], False
    for message in messages:
        if message["role"] != "tool":
            follows_call = bool(message.get("tool_calls"))
        elif not (native and habits.results and (follows_call or habits.lone_results)):
            message = _result_as_text(message)
        shown.append(message)
    return shown


def _result_as_text(message: Message) -> dict[str, Any]:
    return _Moved(role="user", content=f"The result of {message.get('name', 'the function')}:\n{text_of(message)}")


def _with_system_shown(messages: list[dict[str, Any]], habits: _Habits) -> list[dict[str, Any]]:
    """A later system message stays in its place, so that the prompt before it can still come from a cache."""
    shown, leading = list[dict[str, Any]](), True
    for message in messages:
        leading &= message["role"] == "system"
        if message["role"] != "system" or (habits.later_system if shown else habits.first_system):
            shown.append(message)
        else:
            shown.append(_Moved(role="system" if leading and habits.first_system else "user", content=text_of(message)))
    return shown


def _joined(messages: Sequence[dict[str, Any]]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if message["role"] == last.get("role") and _Moved in (type(message), type(last)):
            joined[-1] = type(message)({**last, "content": f"{text_of(last)}\n\n{text_of(message)}"})
        else:
            joined.append(message)
    return [dict(message) for message in joined]
