"""Splits a reply, as it is generated, into the model's thinking, its answer and its tool calls.

It reads only what `grammar` lets a model write.
"""

import re
from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple

from castref.text.call_formats import ARGUMENTS_MARK, CALL_PREFIX, FUNCTION_END, FUNCTION_START, ID_MARK, as_json
from castref.text.replies.format import ARGUMENTS_KEY, GAP, SPACES, TYPE_KEY, ReplyFormat
from castref.text.replies.quoted import QuotedArguments
from castref.text.replies.xml import xml_arguments
from castref.text.streaming import from_stop

Kind = Literal["thinking", "answer", "markup", "call", "arguments"]
_Reading = Generator[None, None, None]  # which yields when it needs more text

_BLANK = " \t\r\n"
_NAME = r'"name"\s*:\s*"(?P<name>[^"]*)"'


class Part(NamedTuple):
    """A call's text is its tool's name. Markup is the marks of thinking, with the blanks beside them."""

    kind: Kind
    text: str


class ReplyParser:
    """``stops`` end the reply, but only in its answer."""

    def __init__(self, reply: ReplyFormat, stops: Sequence[str] = ()) -> None:
        self._reply, self._stops = reply, stops
        self._tools = {tool.name: tool for tool in reply.tool_choice.tools} if reply.tool_choice else {}
        self._held, self._final = "", False
        self._unsure = ""  # of the answer, which may start a stop string
        self._parts: list[Part] = []
        self.is_thinking = self.owes_answer = self.in_call = False
        self.stopped_by: str | None = None
        self._reading = self._read() if reply.marks else None
        if self._reading:
            next(self._reading)

    def add(self, piece: str, final: bool) -> list[Part]:
        """What the piece adds. With the ``final`` one, nothing is held back."""
        self._held, self._final, self._parts = self._held + piece, final, []
        if self._reading:
            next(self._reading)
        else:
            self._give("answer", self._take(len(self._held)))
        if final:
            self._end_answer()
        if self._reading and (final or self.stopped_by):
            self._reading.close()  # or the garbage collector would, at a time when Python swallows Ctrl-C
        return self._parts

    def _read(self) -> _Reading:
        yield from self._thought()
        may_be_bare, closing = self._reply.allows_bare_call, self._reply.calls.closing
        while self._tools:
            if not (is_bare := may_be_bare and (yield from self._is_bare_call())):
                yield from self._prose()
            self.in_call = True
            yield from self._calls()
            self.in_call = False
            if is_bare and closing and self._reply.allows_prose:  # to the grammar, a stray closing starts prose
                may_be_bare = not (yield from self._starts(closing))
            else:
                may_be_bare = self._reply.allows_bare_call
            yield from self._skip(closing)
        yield from self._rest()

    def _thought(self) -> _Reading:
        if not (marks := self._reply.thinking):
            return
        if marks.state == "closed":
            if not (yield from self._starts(marks.opening)):
                return
            self._give_mark(marks.opening)
            if marks.label and (yield from self._starts(marks.label)):
                self._give_mark(marks.label)
        self.is_thinking = True
        if marks.state != "continued":
            yield from self._blanks()
        while (end := self._held.find(marks.closing)) < 0:
            self._give("thinking", self._take(self._certain([marks.closing])))
            yield
        self.is_thinking = False
        self._give("thinking", self._take(len(self._held[:end].rstrip(_BLANK))))
        self._give_mark(marks.closing)
        self.owes_answer = True
        yield from self._blanks()
        self.owes_answer = False

    def _rest(self) -> _Reading:
        while True:
            self._give("answer", self._take(len(self._held)))
            yield

    def _prose(self) -> _Reading:
        """Give the answer up to the next call, and drop the call's opening."""
        reply, opening = self._reply, self._reply.calls.opening
        if not reply.allows_prose:
            yield from self._skip(opening) if (yield from self._starts(opening)) else self._rest()
            return
        following = {"named": "", "quoted": "", "list": r"[\n{\[]"}.get(reply.calls.body, r"[\n{]")
        functions = [f"{FUNCTION_START}{name}>" for name in self._tools] if reply.calls.body == "xml" else []
        functions = [] if any(tool.strict for tool in self._tools.values()) else functions
        start = re.escape(opening) + (f"{SPACES}(?={following})" if following else "")
        start += "".join(f"|(?:{re.escape(opening)}{SPACES})?(?={re.escape(each)})" for each in functions)
        pattern, undecided = re.compile(start), re.compile(re.escape(opening) + r"\s*\Z")
        while not (found := pattern.search(self._held)):
            certain = self._certain([opening, *functions])
            if not self._final and (last := undecided.search(self._held[:certain])):
                certain = len(self._held[: last.start()].rstrip(_BLANK))
            self._give("answer", self._take(certain))
            yield
        self._give("answer", self._take(found.end())[: found.start()].rstrip(_BLANK))
        self._end_answer()

    def _is_bare_call(self) -> Generator[None, None, bool]:
        """Whether the text starts as a call of an offered tool."""
        bracket = "[" * (self._reply.calls.body == "list")
        names = "|".join(map(re.escape, self._tools))
        head = rf'\{{{GAP}{TYPE_KEY}"name"{GAP}:{GAP}"({names})"{GAP},{GAP}{ARGUMENTS_KEY}'
        pattern = re.compile(rf"[{_BLANK}]*{f'{re.escape(bracket)}{GAP}' if bracket else ''}{head}")
        packed = [
            f'{bracket}{{{kind}"name":"{name}","{key}":'
            for kind in ("", '"type":"function",')
            for name in self._tools
            for key in ("arguments", "parameters")
        ]
        while not pattern.match(self._held):
            so_far = "".join(self._held.split())
            if self._final or not any(each.startswith(so_far) for each in packed):
                return False
            yield
        return True

    def _calls(self) -> _Reading:
        if self._reply.calls.body == "named":
            marks = f"(?:{re.escape(ID_MARK)}[^[]*)?{re.escape(ARGUMENTS_MARK)}"
            self._give("call", (yield from self._expect(rf"([^[]+){marks}\s*(?=\{{)"))[1])
            yield from self._arguments(None)
        elif self._reply.calls.body == "quoted":
            yield from self._quoted_call()
        elif (first := (yield from self._expect(r"\s*(?=(\S))"))[1]) == "<":
            yield from self._xml_call()
        elif first == "[":
            while (yield from self._expect(r"\s*([\[,\]])"))[1] != "]":
                yield from self._json_call()
        else:
            yield from self._json_call()

    def _json_call(self) -> _Reading:
        yield from self._expect(rf'\s*\{{\s*{TYPE_KEY}(?="[nap])')
        arguments: list[str] = []
        if name_is_last := not self._held.startswith('"n'):
            yield from self._expect(rf"{ARGUMENTS_KEY}\s*(?=\{{)")
            yield from self._arguments(arguments)
        self._give("call", (yield from self._expect(rf"[\s,]*{_NAME}"))["name"])
        if name_is_last:
            self._give("arguments", "".join(arguments))
        elif (yield from self._expect(rf'\s*,\s*({ARGUMENTS_KEY})\s*(?=\{{)|(?=\s*\}}|\s*,\s*"id")'))[1]:
            yield from self._arguments(None)
        else:
            self._give("arguments", "{}")
        yield from self._expect(r"[^}]*\}")

    def _arguments(self, kept: list[str] | None) -> _Reading:
        """Give a JSON object as it comes, or else add it to ``kept``."""
        depth, in_string, escaped = 0, False, False
        while True:
            end = len(self._held)
            for place, character in enumerate(self._held):
                if escaped:
                    escaped = False
                elif character == '"':
                    in_string = not in_string
                elif in_string:
                    escaped = character == "\\"
                elif character in "{}" and not (depth := depth + (1 if character == "{" else -1)):
                    end = place + 1
                    break
            if kept is None:
                self._give("arguments", self._take(end))
            else:
                kept.append(self._take(end))
            if not depth:
                return
            yield

    def _xml_call(self) -> _Reading:
        name = (yield from self._expect(f"{FUNCTION_START}([^>]*)>"))[1]
        self._give("call", name)
        body = (yield from self._expect(f"(?s:(.*?))(?:{FUNCTION_END}|{re.escape(self._reply.calls.closing)})"))[1]
        self._give("arguments", as_json(xml_arguments(body, self._tools[name].schema)))

    def _quoted_call(self) -> _Reading:
        self._give("call", (yield from self._expect(rf"{CALL_PREFIX}([^{{]+)(?=\{{)"))[1])
        arguments = QuotedArguments()
        while True:
            count, text = arguments.read(self._held)
            self._take(count)
            self._give("arguments", text)
            if arguments.is_whole:
                return
            yield

    def _expect(self, pattern: str) -> Generator[None, None, re.Match[str]]:
        while not (found := re.match(pattern, self._held)):
            yield
        self._take(found.end())
        return found

    def _starts(self, mark: str) -> Generator[None, None, bool]:
        """Whether the mark comes next, after any blanks."""
        while not (text := self._held.lstrip(_BLANK)).startswith(mark):
            if self._final or not mark.startswith(text):
                return False
            yield
        return True

    def _skip(self, mark: str) -> _Reading:
        """Drop the mark if it comes next, or as much of it as the reply has, and the blanks round it."""
        found = yield from self._starts(mark)
        text = self._held.lstrip(_BLANK)
        self._held = text[len(mark) :] if found or mark.startswith(text) else text
        while not (text := self._held.lstrip(_BLANK)) and not self._final:
            yield
        self._held = text

    def _blanks(self) -> _Reading:
        while True:
            self._give("markup", self._take(len(self._held) - len(self._held.lstrip(_BLANK))))
            if self._held or self._final:
                return
            yield

    def _certain(self, marks: Sequence[str]) -> int:
        """How much of the text can be neither the start of a mark nor blanks before one."""
        if self._final:
            return len(self._held)
        held = self._held
        places = range(max(len(held) - max(map(len, marks)), 0), len(held))
        begun = next((place for place in places if any(mark.startswith(held[place:]) for mark in marks)), len(held))
        return len(held[:begun].rstrip(_BLANK))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _give_mark(self, mark: str) -> None:
        self._give("markup", self._take(self._held.index(mark) + len(mark)))

    def _give(self, kind: Kind, text: str) -> None:
        if self.stopped_by is not None:
            return
        if kind == "answer" and self._stops:
            both = self._unsure + text
            self._unsure, found = from_stop(self._unsure, text, self._stops)
            text = both.removesuffix(self._unsure)
            if found:
                self.stopped_by = next(stop for stop in self._stops if self._unsure.startswith(stop))
        if text:
            self._parts.append(Part(kind, text))

    def _end_answer(self) -> None:
        if self._unsure and self.stopped_by is None:
            self._parts.append(Part("answer", self._unsure))
        self._unsure = ""
